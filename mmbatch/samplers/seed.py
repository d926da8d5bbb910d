"""Finds the seed of a sampler or a batch augment that was given none."""

import os
import secrets

from mmbatch.context import current_runner
from mmbatch.distributed import group_store
from mmbatch.errors import check_seed
from mmbatch.hosts.mmengine.runner import run_seed


class Seed:
    """The given seed, else rank 0's Runner seed, else ``seed_everything``'s, else a random one.

    The last two may differ by rank. Users build their samplers before the process group exists, so
    the ranks agree on such a seed the first time that it is read with a group.
    """

    def __init__(self, given: int | None = None) -> None:
        if given is None and (runner := current_runner()) is not None:
            given = run_seed(runner)
        self.is_shared = given is not None
        if given is None and (lightning_seed := os.environ.get('PL_GLOBAL_SEED', '')).isdecimal():
            given = int(lightning_seed)
        self.is_random = given is None
        self._value = secrets.randbits(31) if given is None else check_seed(given)

    def __int__(self) -> int:
        if not self.is_shared and (store := group_store()) is not None:
            # The first rank to ask decides.
            self._value = int(store.compare_set('mmbatch/seed', '', str(self._value)))
            self.is_shared = True
        return self._value
