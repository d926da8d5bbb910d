import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mmbatch.ops import buffer_pool
from mmbatch.ops.buffer_pool import empty, empty_array

COUNT = 2**19


@pytest.fixture(autouse=True)
def no_spare_blocks():
    buffer_pool._spare.clear()


def filled(value, count=COUNT):
    return empty((count,), torch.float32).fill_(value)


def saved_by_autograd(tensor):
    weight = torch.ones((), requires_grad=True)
    loss = (tensor * weight).mean()
    return lambda: torch.autograd.grad(loss, weight)[0]


HOLDERS = {
    'view': lambda tensor: tensor[5:9].max,
    'detached': lambda tensor: tensor.detach().max,
    'array': lambda tensor: tensor.numpy()[::2].max,
    'dlpack': lambda tensor: torch.from_dlpack(tensor).max,
    'storage': lambda tensor: torch.empty(0).set_(tensor.untyped_storage()).max,
    'parameter': lambda tensor: torch.nn.Parameter(tensor, False).max,
    'shared': lambda tensor: tensor.share_memory_().max,
    'pickled': lambda tensor: pickle.loads(pickle.dumps(tensor)).max,
    'autograd': saved_by_autograd,
}


@pytest.mark.parametrize('holder', HOLDERS)
def test_memory_that_anything_holds_is_not_lent_again(holder):
    read = HOLDERS[holder](filled(1))
    others = [filled(2) for _ in range(3)]
    assert read() == 1 and all(other.min() == 2 for other in others)


def test_a_view_of_a_view_of_an_array_holds_its_memory():
    part = empty_array((COUNT, 2), np.dtype(np.int16))[5:].T[0]
    part[:] = 1
    filled(2)
    assert (part == 1).all()


def test_freed_memory_is_used_again_but_not_for_a_much_smaller_tensor():
    address = filled(1, 8 * COUNT).data_ptr()
    assert address % 64 == 0
    assert filled(1).data_ptr() != address
    assert filled(1, 3 * COUNT).data_ptr() == address


def test_growing_sizes_leave_one_block_behind():
    for extra in range(20):
        empty((COUNT + 1000 * extra,), torch.float32)
    assert len(buffer_pool._spare) == 1


def test_threads_never_share_a_block():
    def work(value):
        sizes = random.Random(value)
        return all(filled(value, sizes.randint(1, 2) * COUNT).eq(value).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_held_tensor_outlasts_work_that_is_done_at_exit():
    script = """
import atexit
atexit.register(lambda: print(empty((2**20,), torch.uint8).fill_(2).max(), kept.max()))
import torch
from mmbatch.ops.buffer_pool import empty
kept = empty((2**20,), torch.uint8).fill_(1)
"""
    done = subprocess.run(
        [sys.executable, '-c', script], capture_output=True, text=True, timeout=99
    )
    assert done.stdout.split()[::2] == ['tensor(2,', 'tensor(1,'], done.stderr
