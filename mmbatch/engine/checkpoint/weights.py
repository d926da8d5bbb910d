"""Refuses to resume from weights that don't fit the model, where MMEngine only warns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from mmbatch.errors import InputError


def check_resumed_weights(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Raise if a resume would leave a part of the model with fresh weights."""
    saved = _without_wrapper(checkpoint.get('state_dict', checkpoint))
    present = _without_wrapper(model.state_dict(keep_vars=True))
    unused = [name for name in saved if name not in present]
    # Frozen parts that come from elsewhere are often left out of a checkpoint. Such a part was
    # renamed only if the checkpoint has weights that are left over.
    faults = [
        f'it lacks {name}'
        for name, value in present.items()
        if name not in saved and (unused or getattr(value, 'requires_grad', False))
    ]
    faults += [
        f'its {name} has the shape {tuple(saved[name].shape)}, not {tuple(value.shape)}'
        for name, value in present.items()
        if type(value) is nn.Parameter and name in saved and saved[name].shape != value.shape
    ]
    if faults:
        more = f', and {len(faults) - 1:,} more' * (len(faults) > 1)
        left_over = f' The model has no {unused[0]}.' if unused else ''
        raise InputError(
            f"Can't resume, as the checkpoint doesn't fit the model: {faults[0]}{more}.{left_over} "
            'Resume with the code and the config that saved it. To take only the weights that '
            'fit, start a new run with load_from.'
        )


def _without_wrapper(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix('module.'): value for name, value in weights.items()}
