"""The table and the workarounds for mmcv."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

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


def mmcv_is_compiled() -> bool:
    """Return whether mmcv is installed with its compiled operators, without importing it."""
    mmcv = find_spec('mmcv')
    folders = mmcv.submodule_search_locations if mmcv else None
    return bool(folders and PathFinder.find_spec('_ext', folders))


def mock_missing_operators(error: type[Exception]) -> None:
    """Let the hosts' models be imported with mmcv-lite 2.x, which has no compiled operators.

    All the models import the operators, but few call them. A call raises ``error``.
    """
    if find_spec('mmcv') is not None and not mmcv_is_compiled():
        sys.modules.setdefault('mmcv._ext', _MissingOperators(error))


class _MissingOperators(ModuleType):
    def __init__(self, error: type[Exception]) -> None:
        super().__init__('mmcv._ext')
        self._error = error
        # With no loader in the spec, MMEngine's mmcv_full_available() still answers False.
        self.__spec__ = ModuleSpec(self.__name__, loader=None)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('__'):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise self._error(
                f"This model calls mmcv's compiled operator {name!r}, but the installed mmcv has "
                'no compiled operators. Use an environment with a full build:\n'
                "  micromamba create -n mm -c conda-forge python=3.10 'mmcv=2.1.0' torchvision pip"
            )

        return missing


def fix_negative_hues(mmcv: ModuleType) -> None:
    """With mmcv 2.x and NumPy 2, keep ``adjust_hue`` from overflowing uint8 at a negative hue."""
    import numpy as np

    def adjust_hue(img: np.ndarray, hue_factor: float, backend: str | None = None) -> np.ndarray:
        return mmcv.image.adjust_hue(img, np.float64(hue_factor), backend)

    if not np.__version__.startswith('1.'):
        vars(mmcv)['adjust_hue'] = adjust_hue
