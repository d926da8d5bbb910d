"""Copies data samples to a device, in one transfer for each dtype."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmbatch.hosts.mmengine.structures import copy_element, data_names
from mmbatch.ops import devices

# A larger tensor is worth a transfer of its own, which saves a copy on the host.
_JOINED_VALUES = 2**14


def move_samples(
    samples: Sequence[BaseDataElement], device: torch.device, non_blocking: bool
) -> list[BaseDataElement]:
    """What ``sample.to(device)`` gives for each, but sharing the values of the metainfo."""
    waiting: dict[torch.dtype, list[tuple[dict[str, Tensor], str]]] = defaultdict(list)

    def move(element: BaseDataElement) -> BaseDataElement:
        if type(element).to is not BaseDataElement.to:
            return element.to(device, non_blocking=non_blocking)
        moved = copy_element(element)
        fields = vars(moved)
        for name in fields.keys() & data_names(moved):
            value = fields[name]
            if type(value) is not Tensor or value.layout != torch.strided:
                if hasattr(type(value), 'to'):
                    fields[name] = move(value)
            elif value.device != device:
                if value.is_cpu and not value.requires_grad and value.numel() < _JOINED_VALUES:
                    waiting[value.dtype].append((fields, name))
                else:
                    fields[name] = devices.move(value, device, non_blocking)
        return moved

    moved = [move(sample) for sample in samples]
    for places in waiting.values():
        tensors = [fields[name] for fields, name in places]
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        joined = devices.move(joined, device, non_blocking)
        parts = joined.split([tensor.numel() for tensor in tensors])
        for (fields, name), part in zip(places, parts, strict=True):
            # Views share a version counter: a head that edits one in place would spoil the
            # backward pass of all the others. ``data`` gives each a counter of its own.
            fields[name] = part.view(fields[name].shape).data
    return moved
