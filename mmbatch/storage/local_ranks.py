"""Counts a run's ranks on this machine, and lets them find one file in memory.

No rank ever waits for another. Each lists the address of its file in the process group's key-value
store, and one that comes later opens a listed file instead of making its own.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import distributed

from mmbatch.distributed import group_store
from mmbatch.storage.memory_file import MemoryFile

#: Where torchrun, Open MPI and MPICH give the number of ranks on this machine.
_LOCAL_SIZE_NAMES = ('LOCAL_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_SIZE', 'MPI_LOCALNRANKS')
_MOST_LOCAL_RANKS = 16
# A forked process shares its parent's connection to the store, so it must not use it.
_has_inherited_group = False


def rank_in_group() -> tuple[int, int]:
    """Return the rank and the number of ranks, or (0, 1) without a process group."""
    if _has_group() and not _has_inherited_group:
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def count_local_ranks(world_size: int) -> int:
    """Return the number of ranks on this machine. If no launcher says, rather guess too many."""
    for name in _LOCAL_SIZE_NAMES:
        if (count := os.environ.get(name, '')).isdigit() and int(count):
            return int(count)
    # Slurm gives each machine's number of tasks, where '8(x2),4' stands for 8, 8 and 4.
    listed = re.findall(r'(\d+)(?:\(x(\d+)\))?', os.environ.get('SLURM_STEP_TASKS_PER_NODE', ''))
    tasks = [int(count) for count, repeats in listed for _ in range(int(repeats or 1))]
    if sum(tasks) >= world_size:  # With fewer, each task has started several ranks.
        return tasks[int(os.environ.get('SLURM_NODEID', 0)) % len(tasks)]
    if world_size == 1:
        return 1
    gpus = torch.cuda.device_count()  # A launcher may show each rank only its own GPU.
    return min(world_size, gpus if gpus > 1 else _MOST_LOCAL_RANKS)


def share_file(name: str, create: Callable[[], MemoryFile]) -> MemoryFile:
    """Return the file that another rank of this machine has under ``name``, or else a new one."""
    key, rank = f'mmbatch/{os.uname().nodename}/{name}', str(distributed.get_rank())
    listed, own = '', None
    # The store fails if the process that serves it has ended.
    with suppress(RuntimeError):
        store = group_store()
        while store is not None:
            addresses = json.loads(listed or '{}')
            opened = (MemoryFile.open(*address) for address in addresses.values())
            file = next(filter(None, opened), None) or (own := own or create())
            wanted = json.dumps({**addresses, rank: file.address})
            # This fails, and gives the present list, if another rank has changed the list.
            listed = store.compare_set(key, listed, wanted).decode()
            if listed == wanted:
                return file
    return own or create()


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _after_fork() -> None:
    global _has_inherited_group
    _has_inherited_group = _has_group()


if sys.platform == 'linux':
    os.register_at_fork(after_in_child=_after_fork)
