"""How much memory is free, on the machine and under the limits of a container or a Slurm job."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ROOT = Path('/')
#: For cgroups v2 and v1: the files with the limits, the file with the usage, and the entries of
#: ``memory.stat`` that the kernel can reclaim. Shared memory is in none of these.
_CGROUP_FILES = {
    '': (
        ('memory.max', 'memory.high'),
        'memory.current',
        ('active_file', 'inactive_file', 'slab_reclaimable'),
    ),
    'memory': (
        ('memory.limit_in_bytes',),
        'memory.usage_in_bytes',
        ('total_active_file', 'total_inactive_file'),
    ),
}


class Limit(NamedTuple):
    """A limit on memory, and the bytes that are free under it. The page cache counts as free."""

    total: int
    free: int


def memory_limits() -> list[Limit]:
    """Return the machine's memory, and each lower limit of a control group around this process."""
    total, free = _read_numbers(_ROOT / 'proc/meminfo', 'MemTotal:', 'MemAvailable:')
    machine = Limit(total * 1024, free * 1024)
    limits = [machine]
    for line in _read(_ROOT / 'proc/self/cgroup').splitlines():
        _, controller, group = line.split(':', 2)
        if controller in _CGROUP_FILES:
            limits += _cgroup_limits(controller, Path(group[1:]), machine.total)
    return limits


def slurm_limits() -> list[Limit]:
    """Return the memory that Slurm gave this job here. Not every cluster enforces it by cgroups."""
    with suppress(KeyError, ValueError):
        megabytes = int(
            os.environ.get('SLURM_MEM_PER_NODE')
            or int(os.environ['SLURM_MEM_PER_CPU']) * int(os.environ['SLURM_CPUS_ON_NODE'])
        )
        if megabytes:  # 0 stands for all of the machine's memory.
            return [Limit(megabytes * 2**20, megabytes * 2**20)]
    return []


def mappable_bytes() -> list[int]:
    """Return the largest file to map under ``ulimit -f`` and under ``ulimit -v``, if they are set.

    The file takes a quarter of the unused address space at most.
    """
    import resource  # Windows lacks it.

    file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    unused = space - _read_numbers(_ROOT / 'proc/self/status', 'VmSize:')[0] * 1024
    sizes = (file, file), (space, unused // 4)
    return [size for limit, size in sizes if limit != resource.RLIM_INFINITY]


def _cgroup_limits(controller: str, group: Path, machine_total: int) -> list[Limit]:
    limit_files, usage_file, reclaimable = _CGROUP_FILES[controller]
    limits = []
    for each in (group, *group.parents):
        folder = _ROOT / 'sys/fs/cgroup' / controller / each
        texts = [_read(folder / name).strip() for name in limit_files]
        # Without a limit, v2 has 'max' here, and v1 a huge number.
        total = min((int(text) for text in texts if text.isdigit()), default=machine_total)
        if total < machine_total:
            used = int(_read(folder / usage_file) or 0)
            used -= sum(_read_numbers(folder / 'memory.stat', *reclaimable))
            limits.append(Limit(total, total - max(used, 0)))
    return limits


def _read_numbers(path: Path, *names: str) -> list[int]:
    words = _read(path).split()
    return [int(words[words.index(name) + 1]) if name in words else 0 for name in names]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ''
