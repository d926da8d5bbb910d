"""What differs between ranks, and so is missing from rank 0's checkpoint.

That is the buffers of the model and of its moving averages, and gradients that have been
accumulated but not yet applied.
"""

import hashlib
from collections.abc import Sequence

import torch
from mmengine import dist
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor

from mmbatch.distributed import from_rank_0
from mmbatch.engine.checkpoint.optimizers import is_accumulating, moving_averages
from mmbatch.hosts.mmengine.runner import unwrapped_model

RankState = dict[str, Tensor]
#: Past this size over all ranks, only the mean gradient is stored. A gather passes through one GPU.
MAX_GRADIENT_BYTES = 2**28


def gather_rank_states(runner: Runner) -> list[RankState]:
    """Every rank's state, on rank 0. All ranks must call this."""
    own = _buffers_unlike_rank_0s(runner) if runner.world_size > 1 else {}
    means = {}
    if is_accumulating(runner):
        parameters = _parameters(runner)
        size = sum(p.numel() * p.element_size() for p in parameters.values())
        if runner.world_size == 1 or size * runner.world_size <= MAX_GRADIENT_BYTES:
            own |= {f'gradient/{n}': p.grad for n, p in parameters.items() if p.grad is not None}
        else:
            means = _mean_gradients(parameters)
    own = {name: value.cpu() for name, value in own.items()}
    states = dist.gather_object(own)
    return [states[0] | means, *states[1:]] if states else []


@torch.no_grad()
def restore_rank_state(runner: Runner, states: Sequence[RankState]) -> None:
    """On another number of ranks, each keeps rank 0's buffers and takes the mean gradient."""
    if not states:
        return
    same_ranks = len(states) == runner.world_size
    # DDP would not reduce the gradient of a parameter that was used only before the checkpoint.
    own_gradient = same_ranks and not getattr(runner.model, 'find_unused_parameters', False)
    givers = [states[runner.rank]] if own_gradient else states
    for name, parameter in _parameters(runner).items():
        if (mean := states[0].get(f'mean gradient/{name}')) is not None:
            parameter.grad = mean.to(parameter, copy=True)
        elif found := [state[key] for state in givers if (key := f'gradient/{name}') in state]:
            parameter.grad = (torch.stack(found).sum(0) / len(givers)).to(parameter)
    if same_ranks:
        for name, buffer in _buffers(runner).items():
            if name in states[runner.rank]:
                buffer.copy_(states[runner.rank][name])


def weigh_gradients(wrapper: OptimWrapper, weight: float) -> None:
    """Scale what has been accumulated but not yet applied."""
    for group in wrapper.optimizer.param_groups:
        for parameter in group['params']:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * weight if weight else None


def _parameters(runner: Runner) -> dict[str, Tensor]:
    return {name: p for name, p in unwrapped_model(runner).named_parameters() if p.requires_grad}


def _mean_gradients(parameters: dict[str, Tensor]) -> RankState:
    used = torch.tensor([float(p.grad is not None) for p in parameters.values()])
    dist.all_reduce(used)
    means = {}
    for (name, parameter), users in zip(parameters.items(), used.tolist(), strict=True):
        if users:
            mean = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            mean = mean.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(mean, 'mean')
            if dist.is_main_process():
                means[f'mean gradient/{name}'] = mean.cpu()
    return means


def _buffers(runner: Runner) -> RankState:
    found: RankState = {}
    for number, module in enumerate([unwrapped_model(runner), *moving_averages(runner)]):
        saved = module.state_dict()
        found |= {f'buffer/{number}/{n}': b for n, b in module.named_buffers() if n in saved}
    return found


def _buffers_unlike_rank_0s(runner: Runner) -> RankState:
    buffers = {name: buffer.detach().cpu() for name, buffer in _buffers(runner).items()}
    digests = {
        name: hashlib.sha256(buffer.contiguous().view(-1).view(torch.uint8).numpy().data).digest()
        for name, buffer in buffers.items()
    }
    first = from_rank_0(digests)
    return {name: buffer for name, buffer in buffers.items() if digests[name] != first.get(name)}
