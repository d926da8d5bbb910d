"""Every workaround for another package, each with the versions that it serves.

Importing this module changes nothing. The launcher calls ``apply``; a config for a host's own
``tools/train.py`` opts in with ``custom_imports = dict(imports=['mmbatch.apply_compat'])``.
"""

import argparse
import json
import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import IO, Any, NoReturn

from mmbatch.errors import InputError
from mmbatch.patching import replaced, when_imported

_JSON_READERS = ('mmengine.fileio', 'mmpose.datasets', 'pycocotools.coco', 'xtcocotools.coco')
_TENSOR_PARTS = {
    'collections.OrderedDict',
    'torch._utils._rebuild_tensor_v2',
    'torch._utils._rebuild_parameter',
}


class MissingOperatorError(InputError, RuntimeError):
    """A model called one of mmcv's compiled operators, and this mmcv has none."""


def apply() -> None:
    """Apply the workarounds that this environment needs. A second call changes nothing."""
    stand_in_for_mmcv_operators()
    allow_mmengine_checkpoints()
    mend_xtcocotools_masks()
    when_imported('mmcv', _mend_negative_hues)
    for reader in _JSON_READERS:
        when_imported(reader, _read_byte_order_marks)
    # A spawned process gets a copy of these settings, and unpickles it before all else.
    vars(multiprocessing.current_process())['_config']['mmbatch'] = _AppliedWhenUnpickled()


class _AppliedWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return apply, ()


def mmcv_is_compiled() -> bool:
    """Whether mmcv is installed with its compiled operators. It imports nothing."""
    mmcv = find_spec('mmcv')
    folders = mmcv.submodule_search_locations if mmcv else None
    return bool(folders and PathFinder.find_spec('_ext', folders))


def stand_in_for_mmcv_operators() -> None:
    """mmcv-lite 2.x: importing a host's models needs operators that few of them call."""
    if find_spec('mmcv') is not None and not mmcv_is_compiled():
        sys.modules.setdefault('mmcv._ext', _MissingOperators())


class _MissingOperators(ModuleType):
    def __init__(self) -> None:
        super().__init__('mmcv._ext')
        # With no loader in the spec, MMEngine's mmcv_full_available() still answers False.
        self.__spec__ = ModuleSpec(self.__name__, loader=None)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('__'):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise MissingOperatorError(
                f"This model calls mmcv's compiled operator {name!r}, but the installed mmcv has "
                'no compiled operators. Use an environment with a full build:\n'
                "  micromamba create -n mm -c conda-forge python=3.10 'mmcv=2.1.0' torchvision pip"
            )

        return missing


def allow_mmengine_checkpoints() -> None:
    """torch 2.6 and later, MMEngine up to 0.10.7: safe loading refuses MMEngine's checkpoints.

    They hold the log's history, NumPy arrays, a config's dicts and a one-cycle schedule's curve.
    This allows those alone, so ``weights_only`` stays on.
    """
    import numpy as np
    import torch
    from mmengine.config import ConfigDict
    from mmengine.logging import HistoryBuffer

    if torch.__version__ < '2.6.0a0':
        return
    allowed: list[Any] = [HistoryBuffer, ConfigDict, (_stored_function, 'builtins.getattr')]
    allowed.append((_OneCycle, 'mmengine.optim.scheduler.param_scheduler.OneCycleParamScheduler'))
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdSU'}]
    constructors = {'_reconstruct': np.empty(0), 'scalar': np.float64()}
    for package in ('numpy.core', 'numpy._core'):  # as NumPy 1 and NumPy 2 name it
        for name, example in constructors.items():
            allowed.append((example.__reduce__()[0], f'{package}.multiarray.{name}'))
    torch.serialization.add_safe_globals(allowed)


class _OneCycle:
    """Takes the scheduler's name in a checkpoint, which has no need to build one."""


def _stored_function(owner: object, name: str) -> object:
    """``getattr`` for checkpoints. The real one would reach any code from any allowed class."""
    from mmengine.logging import HistoryBuffer

    if owner is _OneCycle and name in ('_annealing_cos', '_annealing_linear'):
        from mmengine.optim import OneCycleParamScheduler

        return getattr(OneCycleParamScheduler, name)
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise pickle.UnpicklingError(f'Unsupported attribute: {name!r} of {owner!r}')
    return getattr(HistoryBuffer, name)


def load_plain_values(path: str) -> Any:
    """torch before 2.6: its safe loader can't be taught MMEngine's log, and refuses the file.

    On any version, this loads a ``torch.save`` file to the CPU without running any of it.
    """
    import torch

    if torch.__version__ >= '2.6.0a0':
        allow_mmengine_checkpoints()
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm stores its arguments.
            return torch.load(path, map_location='cpu', weights_only=True)
    only = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorsOnly,
        load=lambda file, **options: _TensorsOnly(file, **options).load(),
    )
    return torch.load(path, map_location='cpu', pickle_module=only)


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(module, name) if f'{module}.{name}' in _TENSOR_PARTS else _Skipped


class _Skipped(dict[object, object]):
    """Stands in for any other class or function, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def reduce_unused_parameters(model: Any) -> None:
    """torch before 2.4: DDP with ``find_unused_parameters`` mishandles gradient accumulation.

    A parameter that only the unsynchronised steps used keeps each rank's own gradient, so a head
    for one dataset drifts apart between ranks. Reducing at every step gives the same sum.
    """
    import torch

    if torch.__version__ < '2.4.0a0' and getattr(model, 'find_unused_parameters', False):
        model.no_sync = nullcontext


def return_step_counts(optimiser: object) -> None:
    """MMEngine up to 0.10.7: a resume loads Adam's step counts onto the accelerator.

    torch leaves them there, and would wait for the device twice for each parameter at every step.
    """
    from torch import is_tensor, optim

    if not isinstance(optimiser, (optim.Adam, optim.AdamW)):
        return
    for group in optimiser.param_groups:
        if not (group.get('fused') or group.get('capturable')):
            for state in (optimiser.state.get(parameter, {}) for parameter in group['params']):
                if is_tensor(state.get('step')):
                    state['step'] = state['step'].cpu()


def let_gloo_settle() -> None:
    """torch 2.1 to 2.14: a gloo thread needs the GIL to free its last collective's tensors.

    If it is still waiting for that when the group is freed, the process hangs; if Python has begun
    to exit, it aborts. Nothing tells when it is done, so this gives it time.
    """
    from torch import distributed

    if distributed.is_initialized() and distributed.get_backend() == 'gloo':
        time.sleep(0.5)


def _mend_negative_hues(mmcv: ModuleType) -> None:
    """mmcv 2.x with NumPy 2: mmpretrain's ``ColorJitter`` overflows uint8 at a negative hue."""
    import numpy as np

    def adjust_hue(img: np.ndarray, hue_factor: float, backend: str | None = None) -> np.ndarray:
        return mmcv.image.adjust_hue(img, np.float64(hue_factor), backend)

    if not np.__version__.startswith('1.'):
        vars(mmcv)['adjust_hue'] = adjust_hue


def mend_xtcocotools_masks() -> None:
    """xtcocotools 1.14.3 built for NumPy 2: decoding a mask asks NumPy for a flag that is gone.

    RTMO first decodes one at its mode switch, so it would fail near the end of the run.
    """
    import numpy as np

    if find_spec('xtcocotools') is not None and not np.__version__.startswith('1.'):
        vars(np).setdefault('NPY_OWNDATA', 0x0004)  # NPY_ARRAY_OWNDATA in NumPy's C interface


@contextmanager
def reading_configs(find: Callable[[str], tuple[str, str | None]]) -> Iterator[None]:
    """MMEngine up to 0.10.7: let ``find`` turn a base ``package::path`` into a file and a scope.

    MMEngine knows a fixed list of packages, and looks them up with ``pkg_resources``, which
    setuptools no longer has. It also takes a byte order mark for a syntax error.
    """
    from mmengine.config import Config, config

    stock = Config._get_cfg_path

    def get_cfg_path(base: str, filename: str) -> tuple[str, str | None]:
        return find(base) if '::' in base else stock(base, filename)

    def open_text(file: str, mode: str = 'r', encoding: str | None = None) -> IO[str]:
        return open(file, mode, encoding='utf-8-sig' if mode == 'r' else encoding)

    with (
        replaced(Config, '_get_cfg_path', staticmethod(get_cfg_path)),
        replaced(config, 'open', open_text),
    ):
        yield


def _read_byte_order_marks(package: ModuleType) -> None:
    """xtcocotools, pycocotools, mmpose and MMEngine: each refuses annotations that have one."""
    for name, module in list(sys.modules.items()):
        if (
            name.startswith(package.__name__)
            and getattr(module, '__dict__', {}).get('json') is json
        ):
            vars(module)['json'] = SimpleNamespace(**{**vars(json), 'load': _load_json})


def _load_json(file: IO[str], **options: Any) -> object:
    text = file.read()
    return json.loads(text.removeprefix('\ufeff') if isinstance(text, str) else text, **options)
