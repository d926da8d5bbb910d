"""What differs between ranks, and so is missing from rank 0's checkpoint.

That is the buffers of the model and of its moving averages, and gradients that have been
accumulated but not yet applied.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine import dist
from mmengine.model import is_model_wrapper
from torch import Tensor

RankState = dict[str, Tensor]


def gather_rank_states(runner: Any) -> list[RankState]:
    """Every rank's state, on rank 0. All ranks must call this."""
    own = _buffers(runner) if runner.world_size > 1 else {}
    if _is_accumulating(runner.optim_wrapper):
        own |= {name: p.grad for name, p in _parameters(runner).items() if p.grad is not None}
    states = dist.gather_object({name: value.cpu() for name, value in own.items()})
    if not states:
        return []
    # The checkpoint has rank 0's buffers already.
    first = {name: value for name, value in states[0].items() if name.startswith('buffer')}
    return [
        {n: value for n, value in state.items() if n not in first or not value.equal(first[n])}
        for state in states
    ]


@torch.no_grad()
def restore_rank_state(runner: Any, states: Sequence[RankState]) -> None:
    """On another number of ranks, each keeps rank 0's buffers and takes the mean gradient."""
    same_ranks = len(states) == runner.world_size
    givers = [states[runner.rank]] if same_ranks else states
    for name, parameter in _parameters(runner).items():
        if gradients := [state[name] for state in givers if name in state]:
            parameter.grad = (torch.stack(gradients).sum(0) / len(givers)).to(parameter)
    if same_ranks:
        for name, buffer in _buffers(runner).items():
            if name in givers[0]:
                buffer.copy_(givers[0][name])


def _is_accumulating(optim_wrapper: Any) -> bool:
    wrappers = optim_wrapper.values() if hasattr(optim_wrapper, 'values') else [optim_wrapper]
    return not all(wrapper.should_update() for wrapper in wrappers)


def _bare_model(runner: Any) -> torch.nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def _parameters(runner: Any) -> dict[str, Tensor]:
    return {f'gradient/{name}': value for name, value in _bare_model(runner).named_parameters()}


def _buffers(runner: Any) -> RankState:
    averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
    found: RankState = {}
    for number, module in enumerate([_bare_model(runner), *averages]):
        saved = module.state_dict()
        found |= {
            f'buffer/{number}/{n}': value for n, value in module.named_buffers() if n in saved
        }
    return found
