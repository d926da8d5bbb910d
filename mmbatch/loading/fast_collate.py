"""``pseudo_collate``, with the batch carried from the worker in one block of shared memory.

Sent as it is, each of a batch's hundreds of tensors gets a block of its own, and the training
process fetches each block's handle from the worker over a socket.
"""

import copyreg
import pickle
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import get_worker_info

from mmbatch.loading.shared_blocks import open_block, take_block
from mmbatch.registry import FUNCTIONS

# An image of this many bytes arrives as a view of the block. All else is copied out, because a
# label that a metric keeps would otherwise keep the whole block, and its open file, alive.
_VIEWED_BYTES = 2**14
_ALIGNMENT = 64


@FUNCTIONS.register_module()
def fast_collate(data_batch: Sequence[object]) -> Any:
    """Collate as MMEngine's ``pseudo_collate`` does, and hand the batch over faster.

    In a worker the result is a parcel, which becomes the batch as it leaves the loader's queue.
    """
    batch = pseudo_collate(list(data_batch))
    return batch if get_worker_info() is None else _Parcel(batch)


class _Parcel:
    """A packed batch, which unpickles as the batch itself.

    It is packed at once, as the loader reports an error raised in ``collate_fn``, but waits for
    ever after one raised while its queue pickles.
    """

    def __init__(self, batch: object) -> None:
        stream, images = _serialise(batch)
        self.length = sum(len(chunk) for chunk in stream)
        self.spans: list[tuple[int, int]] = []
        end = self.length
        for image in images:
            start = end + -end % _ALIGNMENT
            end = start + len(image)
            self.spans.append((start, end))
        self.block = take_block(end)
        memory = self.block.numpy()
        np.concatenate([np.frombuffer(c, np.uint8) for c in stream], out=memory[: self.length])
        for (start, end), image in zip(self.spans, images, strict=True):
            memory[start:end] = image

    def __reduce__(self) -> tuple[object, ...]:
        return _unpack, (self.block, self.length, self.spans)


def _serialise(batch: object) -> tuple[list[memoryview], list[memoryview]]:
    """The pickle of ``batch`` in chunks, and the bytes of the images that were left out of it."""
    image_ids = {id(image) for image in _large_tensors(batch)}
    left_out: dict[int, pickle.PickleBuffer] = {}
    stream: list[memoryview] = []
    images: list[memoryview] = []

    def reduce_tensor(tensor: Tensor) -> Any:
        plain = tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_quantized
        if not plain or tensor.requires_grad or not tensor.numel() or vars(tensor):
            return tensor.__reduce_ex__(5)
        flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        buffer = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
        if id(tensor) in image_ids:
            left_out[id(buffer)] = buffer
        return _rebuild_tensor, (buffer, tensor.dtype, tuple(tensor.shape))

    def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in left_out:
            images.append(buffer.raw())
        return id(buffer) not in left_out

    file = SimpleNamespace(write=lambda chunk: stream.append(pickle.PickleBuffer(chunk).raw()))
    pickler = pickle.Pickler(file, 5, buffer_callback=stays_in_stream)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        Tensor: reduce_tensor,
        np.ndarray: _reduce_array,
    }
    pickler.dump(batch)
    return stream, images


def _large_tensors(batch: object) -> Iterator[Tensor]:
    """The large tensors that lie outside the data samples."""
    if isinstance(batch, Tensor):
        if batch.numel() * batch.element_size() >= _VIEWED_BYTES:
            yield batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _large_tensors(item)


def _reduce_array(array: np.ndarray) -> Any:
    # Through a loader's queue every array arrives writable. Protocol 5 would keep the flag.
    return (array if array.flags.writeable else array.copy()).__reduce_ex__(5)


def _rebuild_tensor(buffer: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def _unpack(block: Tensor, length: int, spans: list[tuple[int, int]]) -> object:
    """Only ever reads what a worker of this same run wrote."""
    memory = open_block(block)
    return pickle.loads(memory[:length].data, buffers=[memory[a:b] for a, b in spans])
