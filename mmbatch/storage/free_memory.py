"""How much memory a rank's cache of images may take."""

import os
from contextlib import suppress
from pathlib import Path

from mmengine.dist import get_world_size

#: The part of the free memory that all ranks of a machine take together.
_PART = 0.25
#: A control group's limit and its use, in versions 2 and 1, and the cached files within that use.
_GROUP_FILES = {
    '': ('memory.max', 'memory.current', 'inactive_file'),
    'memory': ('memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_inactive_file'),
}


def default_cap(root: Path = Path('/')) -> int:
    """In bytes. It heeds the limits of a container or a Slurm job."""
    free = [_entry(root / 'proc/meminfo', 'MemAvailable:') * 1024]
    with suppress(OSError):
        for line in (root / 'proc/self/cgroup').read_text().splitlines():
            _, controller, group = line.split(':', 2)
            if controller in _GROUP_FILES:
                free += _free_in(root / 'sys/fs/cgroup' / controller, Path(group[1:]), controller)
    ranks = int(os.environ.get('LOCAL_WORLD_SIZE') or min(get_world_size(), 16))
    return max(min([int(min(free) * _PART) // ranks, *_process_caps(root)]), 0)


def _process_caps(root: Path) -> list[int]:
    """The cache is one file, all of which is mapped, so ``ulimit -f`` and ``-v`` bound it too."""
    import resource  # Windows lacks it.

    file, space = (resource.getrlimit(of)[0] for of in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS))
    unmapped = space - _entry(root / 'proc/self/status', 'VmSize:') * 1024
    caps = (file, file), (space, int(unmapped * _PART))
    return [cap for limit, cap in caps if limit != resource.RLIM_INFINITY]


def _free_in(top: Path, group: Path, controller: str) -> list[int]:
    """Under the limit of the group, and of each group above it."""
    limit, use, cached = _GROUP_FILES[controller]
    free = []
    for folder in (top / each for each in (group, *group.parents)):
        with suppress(OSError, ValueError):  # The limit may be 'max'.
            taken = int((folder / use).read_text()) - _entry(folder / 'memory.stat', cached)
            free.append(int((folder / limit).read_text()) - taken)
    return free


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(name) + 1]) if name in words else 0
