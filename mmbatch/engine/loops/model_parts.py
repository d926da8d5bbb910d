"""Finds the parts of a Runner's model that the loops and the checks need."""

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn


def bare_model(runner: Any) -> nn.Module:
    """The model, without a wrapper such as ``DistributedDataParallel``."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def resizing_modules(model: Any) -> list[Any]:
    """The modules that resize a batch to its planned scale."""
    return [module for module in model.modules() if getattr(module, 'takes_planned_scale', False)]
