"""Computes how much memory a rank's image cache may take."""

import os
from contextlib import suppress
from pathlib import Path

from mmengine.dist import get_world_size

#: The fraction of the free memory that the caches of a machine's ranks may take together.
_MEMORY_FRACTION = 0.25
#: For cgroups v2 and v1: the files with the limit and the usage, and the name of the page cache.
_CGROUP_FILES = {
    '': ('memory.max', 'memory.current', 'inactive_file'),
    'memory': ('memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_inactive_file'),
}


def default_cap(root: Path = Path('/')) -> int:
    """Return a rank's default cache size in bytes, within a container's or Slurm job's limits."""
    free = [_read_stat(root / 'proc/meminfo', 'MemAvailable:') * 1024]
    with suppress(OSError):
        for line in (root / 'proc/self/cgroup').read_text().splitlines():
            _, controller, group = line.split(':', 2)
            if controller in _CGROUP_FILES:
                free += _cgroup_free(root, controller, Path(group[1:]))
    ranks = int(os.environ.get('LOCAL_WORLD_SIZE') or min(get_world_size(), 16))
    return max(min([int(min(free) * _MEMORY_FRACTION) // ranks, *_process_caps(root)]), 0)


def _process_caps(root: Path) -> list[int]:
    """Return the caps from ``ulimit -f`` and ``-v``, as the cache is one memory-mapped file."""
    import resource  # Windows lacks it.

    file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    unmapped = space - _read_stat(root / 'proc/self/status', 'VmSize:') * 1024
    caps = (file, file), (space, int(unmapped * _MEMORY_FRACTION))
    return [cap for limit, cap in caps if limit != resource.RLIM_INFINITY]


def _cgroup_free(root: Path, controller: str, group: Path) -> list[int]:
    """Return the free bytes under the limit of a control group, and of each group above it."""
    limit, use, cached = _CGROUP_FILES[controller]
    free = []
    for folder in (root / 'sys/fs/cgroup' / controller / each for each in (group, *group.parents)):
        with suppress(OSError, ValueError):  # The limit may be 'max'.
            taken = int((folder / use).read_text()) - _read_stat(folder / 'memory.stat', cached)
            free.append(int((folder / limit).read_text()) - taken)
    return free


def _read_stat(path: Path, name: str) -> int:
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(name) + 1]) if name in words else 0
