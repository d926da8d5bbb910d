"""Saves and restores the tensors that differ between ranks, which MMEngine's checkpoint lacks.

These are the buffers of the model and of its EMA copies, and the gradients that have been
accumulated but not yet applied. Each rank packs its tensors into one, because rank 0 would take
seconds to receive and write tens of thousands.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from mmengine import dist
from mmengine.runner import Runner
from torch import Tensor

from mmbatch.distributed import from_rank_0, gather_object
from mmbatch.engine.checkpoint.optimizers import ema_models, is_accumulating
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import unwrapped_model

RankState = dict[str, Tensor]
#: A ``RankState`` as a checkpoint holds it.
PackedState = dict[str, Any]
#: Above this size, summed over all ranks, only the mean gradient is stored, because gathering
#: every rank's gradient would take too long after SIGTERM.
MAX_GRADIENT_BYTES = 2**28
#: The mean is computed on the device, for this many values at a time.
_REDUCED_VALUES = 2**20
#: Version 1 has no number, and packs nothing.
_VERSION = 2
_PACKED_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64)


def gather_rank_states(runner: Runner) -> list[PackedState]:
    """Return every rank's state on rank 0, and [] elsewhere. All ranks must call this."""
    local = _buffers_differing_from_rank_0(runner) if runner.world_size > 1 else {}
    means = {}
    if is_accumulating(runner):
        parameters = _parameters(runner)
        size = sum(p.numel() * p.element_size() for p in parameters.values())
        if runner.world_size == 1 or size * runner.world_size <= MAX_GRADIENT_BYTES:
            local |= {f'gradient/{n}': p.grad for n, p in parameters.items() if p.grad is not None}
        else:
            means = _mean_gradients(parameters)
    states = gather_object(pack_state(local))
    return [states[0] | means, *states[1:]] if states else []


def pack_state(state: RankState) -> PackedState:
    """Copy the tensors to the host, and join the usual ones in the safetensors format."""
    usual, others = {}, {}
    for name, tensor in state.items():
        if tensor.dtype in _PACKED_DTYPES and tensor.layout == torch.strided and tensor.numel():
            usual[name] = tensor.detach().to('cpu', copy=True).contiguous()
        else:
            others[name] = tensor.cpu()
    if not usual:
        return others
    packed = torch.frombuffer(bytearray(safetensors.torch.save(usual)), dtype=torch.uint8)
    return {'version': _VERSION, 'packed': packed, **others}


def unpack_state(stored: PackedState) -> RankState:
    """Undo ``pack_state``."""
    state = dict(stored)
    if (version := state.pop('version', 1)) not in (1, _VERSION):
        raise InputError(
            f"The checkpoint holds each rank's state in version {version!r}, and this mmbatch "
            f'reads up to version {_VERSION}. Upgrade mmbatch.'
        )
    if (packed := state.pop('packed', None)) is not None:
        state |= safetensors.torch.load(packed.cpu().numpy().tobytes())
    return state


@torch.no_grad()
def restore_rank_state(runner: Runner, states: Sequence[PackedState]) -> None:
    """Load this rank's buffers and gradients.

    If the number of ranks has changed, each rank keeps rank 0's buffers and gets the mean gradient.
    """
    if not states:
        return
    same_ranks = len(states) == runner.world_size
    # DDP would not reduce the gradient of a parameter that was used only before the checkpoint.
    use_local_gradient = same_ranks and not getattr(runner.model, 'find_unused_parameters', False)
    sources = [unpack_state(s) for s in ([states[runner.rank]] if use_local_gradient else states)]
    for name, parameter in _parameters(runner).items():
        if (mean := states[0].get(f'mean gradient/{name}')) is not None:
            parameter.grad = mean.to(parameter, copy=True)
        elif found := [state[key] for state in sources if (key := f'gradient/{name}') in state]:
            parameter.grad = (torch.stack(found).sum(0) / len(sources)).to(parameter)
    if same_ranks:
        own = sources[0 if use_local_gradient else runner.rank]
        for name, buffer in _buffers(runner).items():
            if name in own:
                buffer.copy_(own[name])


def _parameters(runner: Runner) -> dict[str, Tensor]:
    return {name: p for name, p in unwrapped_model(runner).named_parameters() if p.requires_grad}


def _mean_gradients(parameters: dict[str, Tensor]) -> RankState:
    used = torch.tensor([float(p.grad is not None) for p in parameters.values()])
    dist.all_reduce(used)
    means = {}
    for (name, parameter), users in zip(parameters.items(), used.tolist(), strict=True):
        if users:
            mean = torch.zeros(parameter.shape, dtype=parameter.dtype, device='cpu')
            if parameter.grad is not None:
                mean.copy_(parameter.grad)
            for part in mean.view(-1).split(_REDUCED_VALUES):
                dist.all_reduce(part, 'mean')  # It copies the part to the device, and back.
            if dist.is_main_process():
                means[f'mean gradient/{name}'] = mean
    return means


def _buffers(runner: Runner) -> RankState:
    found: RankState = {}
    for number, module in enumerate([unwrapped_model(runner), *ema_models(runner)]):
        saved = module.state_dict()
        found |= {f'buffer/{number}/{n}': b for n, b in module.named_buffers() if n in saved}
    return found


def _buffers_differing_from_rank_0(runner: Runner) -> RankState:
    buffers = {name: buffer.detach().cpu() for name, buffer in _buffers(runner).items()}
    digests = {
        name: hashlib.sha256(buffer.contiguous().view(-1).view(torch.uint8).numpy().data).digest()
        for name, buffer in buffers.items()
    }
    first = from_rank_0(digests)
    return {name: buffer for name, buffer in buffers.items() if digests[name] != first.get(name)}
