"""mmbatch's child registries of MMEngine's ``MODELS``, ``DATASETS``, ``TRANSFORMS`` and others.

MMEngine imports this module when it meets ``type='mmbatch.Name'``.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from mmengine import registry as root

import mmbatch

T = TypeVar('T')


class _OnDemandRegistry(root.Registry):
    """Imports the one module that defines a name, so that a sampler doesn't load the models."""

    # MMEngine's own annotation would hide a registered class from editors and type checkers.
    if TYPE_CHECKING:

        def register_module(self) -> Callable[[T], T]: ...

    def __init__(self, parent: root.Registry) -> None:
        super().__init__(parent.name, parent=parent, scope='mmbatch')

    def get(self, key: str) -> Any:
        name = key.removeprefix('mmbatch.')
        if name in mmbatch._MODULES:
            getattr(mmbatch, name)
        return super().get(key)


DATA_SAMPLERS = _OnDemandRegistry(root.DATA_SAMPLERS)
DATASETS = _OnDemandRegistry(root.DATASETS)
FUNCTIONS = _OnDemandRegistry(root.FUNCTIONS)
HOOKS = _OnDemandRegistry(root.HOOKS)
LOOPS = _OnDemandRegistry(root.LOOPS)
METRICS = _OnDemandRegistry(root.METRICS)
MODELS = _OnDemandRegistry(root.MODELS)
TRANSFORMS = _OnDemandRegistry(root.TRANSFORMS)
