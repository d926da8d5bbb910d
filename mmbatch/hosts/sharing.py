"""What ranks tell each other through the process group's store.

No rank ever waits for another here. A collective call would hang if only some ranks made it, and
time out if one of them had a long job.
"""

from collections.abc import Callable

from torch import distributed


def group_store() -> 'distributed.Store | None':
    """None until there is a process group."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    return None


def share_out(name: str, count: int, work: Callable[[int], bytes]) -> list[bytes]:
    """``work(0)`` to ``work(count - 1)``, each done by the first rank that comes to it.

    All ranks that ask get the same results, and get them at about the same time.

    Args:
        name: The same on all ranks, and that of no other job.
    """
    if (store := group_store()) is None:
        return [work(part) for part in range(count)]
    keys = [f'mmbatch/{name}/{part}' for part in range(count)]

    def finish(part: int) -> None:
        store.compare_set(keys[part], '', work(part))  # type: ignore[arg-type]
        store.add(f'{keys[part]}/done', 1)

    while (part := store.add(f'mmbatch/{name}/taken', 1) - 1) < count:
        finish(part)
    # The rank that took a part may be slow, or may have failed.
    for part, key in enumerate(keys):
        if not store.add(f'{key}/done', 0):
            finish(part)
    return [store.get(key) for key in keys]
