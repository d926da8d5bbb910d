"""Looks at the image cache from outside, and fakes the memory that is free."""

import os
from contextlib import suppress
from pathlib import Path


def cache_files(pid='self'):
    """The bytes of memory in each in-memory file of an image cache that a process has open."""
    files = {}
    with suppress(OSError):
        for link in list(Path(f'/proc/{pid}/fd').iterdir()):
            with suppress(OSError):
                if 'mmbatch-images' in (name := os.readlink(link)):
                    files[name] = link.stat().st_blocks * 512
    return files


def fake_system(monkeypatch, root, free_kb, total_kb, groups='0::/', files=None):
    """Make mmbatch read these numbers, and these files under /sys/fs/cgroup."""
    written = {f'sys/fs/cgroup/{name}': text for name, text in (files or {}).items()}
    written['proc/self/cgroup'] = groups
    written['proc/meminfo'] = f'MemTotal: {total_kb} kB\nMemAvailable: {free_kb} kB'
    for name, text in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'{text}\n')
    monkeypatch.setattr('mmbatch.storage.free_memory._ROOT', root)
    monkeypatch.setattr('mmbatch.storage.image_cache._SECONDS_BETWEEN_MEMORY_CHECKS', 0)
