"""Shared memory that a worker fills again once the training process has dropped its batch.

Freeing a batch's pages would take the training step longer than all the rest of receiving it, and
fetching new ones would take the worker longer than filling them.
"""

import os
import weakref
from collections import deque

import numpy as np
import torch.multiprocessing
from torch import Tensor

from mmbatch.ops.buffer_pool import empty_shared

#: A block's last byte tells its worker what has become of it.
_IN_USE, _FREE, _RETIRED = range(3)
_MOST_WASTE = 2
_sent: deque[Tensor] = deque(maxlen=8)
_forks = 0


def take_block(size: int) -> Tensor:
    """In a worker: a block with room for ``size`` bytes. All other free blocks are let go."""
    states = [(block, int(block[-1])) for block in _sent]
    _sent.clear()
    _sent.extend(block for block, state in states if state == _IN_USE)
    fitting = [b for b, state in states if state == _FREE and size < len(b) <= _MOST_WASTE * size]
    block = fitting[0] if fitting else empty_shared((size + 1,))
    block[-1] = _IN_USE
    # A named file would outlast a worker that exits while it holds one.
    if torch.multiprocessing.get_sharing_strategy() == 'file_descriptor':
        _sent.append(block)
    return block


def open_block(block: Tensor) -> np.ndarray:
    """In the training process: the bytes, which go back to the worker when no view is left."""
    memory = block.numpy()
    weakref.finalize(memory, _give_back, block, os.getpid(), _forks).atexit = False
    return memory


def _give_back(block: Tensor, pid: int, forks: int) -> None:
    # After a fork, another process may still be reading the batch.
    block.numpy()[-1] = _FREE if (pid, forks) == (os.getpid(), _forks) else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(before=_count_fork)
