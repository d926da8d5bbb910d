"""A ``pseudo_collate`` that sends each batch from its worker in one block of shared memory.

Normally each of a batch's hundreds of tensors gets its own block, and the training process fetches
each block's handle from the worker over a socket.
"""

import copyreg
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import get_worker_info

from mmbatch.errors import InputError
from mmbatch.ops.buffer_pool import ALIGNMENT, open_shared_block, take_shared_block
from mmbatch.registry import FUNCTIONS

# An image of at least this many bytes arrives as a view of the block. Everything else is copied
# out. Otherwise a label that a metric keeps would keep the whole block and its open file alive.
_MIN_VIEW_BYTES = 2**14
# An array of at least this many bytes that are all 0 or 1 is sent as bits.
_MIN_MASK_BYTES = 2**16


@FUNCTIONS.register_module()
def fast_collate(data_batch: Sequence[object]) -> Any:
    """Collate as MMEngine's ``pseudo_collate`` does, and send the batch from the worker faster.

    A worker packs the whole batch into one block of shared memory, which it reuses once the
    training process has dropped the batch. The loader's queue unpacks the block, so nothing in the
    worker may use the result: pass this function itself as ``collate_fn``.

    Args:
        data_batch: The samples of one batch: dicts, tuples or any other picklable values.

    Returns:
        The batch, with the structure of one sample and a list of B values in place of each value.
        Tensors are not stacked, so they may differ in shape.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader
        >>> import mmbatch
        >>> samples = [dict(inputs=torch.zeros(3, 8, side), label=side) for side in (8, 12)]
        >>> batch = next(iter(DataLoader(samples, 2, collate_fn=mmbatch.fast_collate)))
        >>> [tuple(image.shape) for image in batch['inputs']], batch['label']
        ([(3, 8, 8), (3, 8, 12)], [8, 12])
    """
    batch = pseudo_collate(list(data_batch))
    return batch if get_worker_info() is None else _PackedBatch(batch)


class _PackedBatch:
    """A batch in a block of shared memory. Unpickling this object gives the batch itself.

    The batch is packed at once and not in ``__reduce__``. A ``DataLoader`` reports an error that is
    raised in ``collate_fn``, but hangs after one that is raised while its queue pickles.
    """

    def __init__(self, batch: object) -> None:
        stream, images = _serialize(batch)
        self.length = sum(len(chunk) for chunk in stream)
        self.spans: list[tuple[int, int]] = []
        end = self.length
        for image in images:
            start = end + -end % ALIGNMENT
            end = start + len(image)
            self.spans.append((start, end))
        self.block = take_shared_block(end)
        memory = self.block.numpy()
        np.concatenate([np.frombuffer(c, np.uint8) for c in stream], out=memory[: self.length])
        for (start, end), image in zip(self.spans, images, strict=True):
            memory[start:end] = image

    def __getitem__(self, *_: object) -> NoReturn:
        raise InputError(
            "In a worker, fast_collate's result is packed for the loader's queue. A collate "
            "function that goes on to use the batch must call MMEngine's pseudo_collate instead."
        )

    __setitem__ = get = items = keys = pop = update = values = __getitem__

    def __reduce__(self) -> tuple[object, ...]:
        return _unpack, (self.block, self.length, self.spans)


def _serialize(batch: object) -> tuple[list[memoryview], list[memoryview]]:
    """Return the pickle of ``batch`` in chunks, and the images' bytes, which it leaves out."""
    image_ids = {id(image) for image in _large_tensors(batch)}
    out_of_band: dict[int, pickle.PickleBuffer] = {}
    stream: list[memoryview] = []
    images: list[memoryview] = []

    def reduce_tensor(tensor: Tensor) -> Any:
        plain = tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_quantized
        if not plain or tensor.requires_grad or vars(tensor):
            return tensor.__reduce_ex__(5)
        if not tensor.numel():  # Each mmdet sample has some, and torch's own way is slow.
            return partial(torch.empty, dtype=tensor.dtype, device='cpu'), (tuple(tensor.shape),)
        flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
        buffer = pickle.PickleBuffer(flat.view(torch.uint8).numpy().data)
        if id(tensor) in image_ids:
            out_of_band[id(buffer)] = buffer
        return _rebuild_tensor, (buffer, tensor.dtype, tuple(tensor.shape))

    def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in out_of_band:
            images.append(buffer.raw())
        return id(buffer) not in out_of_band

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
    """Yield the large tensors that lie outside the data samples."""
    if isinstance(batch, Tensor):
        if batch.numel() * batch.element_size() >= _MIN_VIEW_BYTES:
            yield batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _large_tensors(item)


def _reduce_array(array: np.ndarray) -> Any:
    # Instance masks are most of a batch's bytes, and make its size vary too much to reuse a block.
    is_large = array.dtype == np.uint8 and array.size >= _MIN_MASK_BYTES
    if is_large and array.flags.c_contiguous and array.max() <= 1:
        return _rebuild_masks, (np.packbits(array), array.shape)
    # A loader's queue makes every array writable, but protocol 5 would keep a read-only flag.
    return (array if array.flags.writeable else array.copy()).__reduce_ex__(5)


def _rebuild_masks(bits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.unpackbits(bits, count=math.prod(shape)).reshape(shape)


def _rebuild_tensor(buffer: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def _unpack(block: Tensor, length: int, spans: list[tuple[int, int]]) -> object:
    """Unpickle a batch. The block always comes from a worker of this run, so it is trusted."""
    memory = open_shared_block(block)
    return pickle.loads(memory[:length].data, buffers=[memory[a:b] for a, b in spans])
