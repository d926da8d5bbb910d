"""Workarounds for loading MMEngine's checkpoints, safely and on any version of torch."""

import argparse
import pickle
from types import SimpleNamespace
from typing import Any

_TENSOR_GLOBALS = {
    'collections.OrderedDict',
    'torch._utils._rebuild_tensor_v2',
    'torch._utils._rebuild_parameter',
}


def allow_mmengine_checkpoints() -> None:
    """From torch 2.6, let ``torch.load`` read the checkpoints of MMEngine up to 0.10.7.

    They hold the log's history, NumPy arrays, a config's dicts and a one-cycle schedule's curve,
    which torch's safe loader refuses. This allows only those, so ``weights_only`` stays on.
    """
    import numpy as np
    import torch
    from mmengine.config import ConfigDict
    from mmengine.logging import HistoryBuffer

    if torch.__version__ < '2.6.0a0':
        return
    allowed: list[Any] = [HistoryBuffer, ConfigDict, (_restricted_getattr, 'builtins.getattr')]
    allowed.append((_OneCycle, 'mmengine.optim.scheduler.param_scheduler.OneCycleParamScheduler'))
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in '?bBhHiIlLqQefdSU'}]
    allowed.append(bytes)  # An empty array needs it, such as a skeleton's colours of no links.
    constructors = {'_reconstruct': np.empty(0), 'scalar': np.float64()}
    for package in ('numpy.core', 'numpy._core'):  # as NumPy 1 and NumPy 2 name it
        for name, example in constructors.items():
            allowed.append((example.__reduce__()[0], f'{package}.multiarray.{name}'))
    torch.serialization.add_safe_globals(allowed)


class _OneCycle:
    """Placeholder for the one-cycle scheduler, which a checkpoint names but must never build."""


def _restricted_getattr(owner: object, name: str) -> object:
    """``getattr`` for checkpoints. The real one could reach any code from any allowed class."""
    from mmengine.logging import HistoryBuffer

    if owner is _OneCycle and name in ('_annealing_cos', '_annealing_linear'):
        from mmengine.optim import OneCycleParamScheduler

        return getattr(OneCycleParamScheduler, name)
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise pickle.UnpicklingError(f'Unsupported attribute: {name!r} of {owner!r}')
    return getattr(HistoryBuffer, name)


def load_plain_values(path: str) -> Any:
    """Load a ``torch.save`` file to the CPU, without running any code from it.

    Before torch 2.6, the safe loader can't be extended, and refuses MMEngine's log. There, every
    object but tensors and plain values is skipped.
    """
    import torch

    if torch.__version__ >= '2.6.0a0':
        allow_mmengine_checkpoints()
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm stores its arguments.
            return torch.load(path, map_location='cpu', weights_only=True)
    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorsOnly,
        load=lambda file, **options: _TensorsOnly(file, **options).load(),
    )
    return torch.load(path, map_location='cpu', pickle_module=pickle_module)


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_allowed = f'{module}.{name}' in _TENSOR_GLOBALS
        return super().find_class(module, name) if is_allowed else _Skipped


class _Skipped(dict[object, object]):
    """Placeholder for any other class or function. It does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def move_step_counts_to_cpu(optimizer: object) -> None:
    """Move Adam's step counts back to the CPU after a resume (MMEngine up to 0.10.7).

    MMEngine loads them onto the accelerator. torch leaves them there, and would then wait for the
    device twice for each parameter at every step.
    """
    from torch import is_tensor, optim

    if not isinstance(optimizer, (optim.Adam, optim.AdamW)):
        return
    for group in optimizer.param_groups:
        if not (group.get('fused') or group.get('capturable')):
            for state in (optimizer.state.get(parameter, {}) for parameter in group['params']):
                if is_tensor(state.get('step')):
                    state['step'] = state['step'].cpu()
