"""The table and the workarounds for mmcv."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mmbatch.hosts.host import Host

HOST = Host(
    'mmcv',
    containers='Compose RandomApply RandomChoice',
    color_transforms='Normalize RandomGrayscale',
    trace_modes={
        'loading': 'LoadImageFromFile',
        'traced': 'Resize RandomResize RandomChoiceResize RandomFlip Pad',
        'container': 'Compose RandomApply RandomChoice',
    },
    augmentations='RandomFlip',
)
#: The compiled operators that ``mmbatch.hosts.mmcv_operators`` replaces, on the CPU and CUDA.
_REPLACED_OPERATORS = (
    'nms', 'roi_align_forward', 'roi_align_backward', 'sigmoid_focal_loss_forward',
    'sigmoid_focal_loss_backward', 'ms_deform_attn_forward', 'ms_deform_attn_backward',
)  # fmt: skip


def mmcv_is_compiled() -> bool:
    """Return whether mmcv is installed with its compiled operators, without importing it."""
    mmcv = find_spec('mmcv')
    folders = mmcv.submodule_search_locations if mmcv else None
    return bool(folders and PathFinder.find_spec('_ext', folders))


def replace_missing_operators(error: type[Exception]) -> None:
    """Let the hosts' models be imported with mmcv-lite 2.x, which has no compiled operators.

    All the models import all the operators, but most call only those in ``_REPLACED_OPERATORS``.
    A call of any other raises ``error``.
    """
    if find_spec('mmcv') is not None and not mmcv_is_compiled():
        sys.modules.setdefault('mmcv._ext', ReplacedOperators(error))


class ReplacedOperators(ModuleType):
    """Takes the place of ``mmcv._ext``, the module of mmcv's compiled operators."""

    def __init__(self, error: type[Exception]) -> None:
        super().__init__('mmcv._ext')
        self._error = error
        # With no loader in the spec, MMEngine's mmcv_full_available() still answers False.
        self.__spec__ = ModuleSpec(self.__name__, loader=None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('__'):
            raise AttributeError(name)

        def operator(*args: Any, **kwargs: Any) -> Any:
            # Imported here, because `mmbatch doctor` loads this module without torch.
            from mmbatch.hosts import mmcv_operators

            if name not in _REPLACED_OPERATORS:
                raise self._missing(repr(name))
            if args[0].device.type not in ('cpu', 'cuda'):
                raise self._missing(f'{name!r} on {args[0].device.type}')
            try:
                return getattr(mmcv_operators, name)(*args, **kwargs)
            except mmcv_operators.UnmatchedOptionError as option:
                raise self._missing(f'{name!r} with {option}') from None

        return operator

    def _missing(self, operator: str) -> Exception:
        return self._error(
            f"This model calls mmcv's compiled operator {operator}, but the installed mmcv has "
            'no compiled operators. Use an environment with a full build:\n'
            "  micromamba create -n mm -c conda-forge python=3.10 'mmcv=2.1.0' torchvision pip"
        )


def fix_negative_hues(mmcv: ModuleType) -> None:
    """With mmcv 2.x and NumPy 2, keep ``adjust_hue`` from overflowing uint8 at a negative hue."""
    import numpy as np

    def adjust_hue(img: np.ndarray, hue_factor: float, backend: str | None = None) -> np.ndarray:
        return mmcv.image.adjust_hue(img, np.float64(hue_factor), backend)

    if not np.__version__.startswith('1.'):
        vars(mmcv)['adjust_hue'] = adjust_hue
