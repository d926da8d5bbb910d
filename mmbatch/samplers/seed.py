"""The seed and the step of a part that was given none: under MMEngine's own loops, or no loop."""

import os
import secrets
from dataclasses import replace

from mmengine import dist
from mmengine.logging import MessageHub

from mmbatch.context import BatchInfo, Step, Training
from mmbatch.distributed import group_store
from mmbatch.errors import check_seed
from mmbatch.hosts.call_stack import calling_runner
from mmbatch.hosts.mmengine.runner import run_seed

# A step that is read more often than this belongs to a pass that someone left unfinished.
_MOST_READS = 64


class Seed:
    """The given seed, else rank 0's Runner seed, else ``seed_everything``'s, else fresh entropy.

    The last two may differ by rank. Users build their parts before the process group exists, so
    the ranks agree on such a seed when it is first read with a group.
    """

    def __init__(self, given: int | None = None) -> None:
        if given is None and (runner := calling_runner()) is not None:
            given = run_seed(runner)
        self.is_shared = given is not None
        if given is None and (lightnings := os.environ.get('PL_GLOBAL_SEED', '')).isdecimal():
            given = int(lightnings)
        self.is_entropy = given is None
        self._value = secrets.randbits(31) if given is None else check_seed(given)

    def __int__(self) -> int:
        if not self.is_shared and (store := group_store()) is not None:
            # The first rank to ask decides.
            self._value = int(store.compare_set('mmbatch/seed', '', str(self._value)))
            self.is_shared = True
        return self._value


class StepReader:
    """Gives a batch augment the loader's step, else the Runner's, else a count of its calls.

    Attributes:
        seed: The augment's own, which replaces the step's.
        epoch: The epoch where the calls are counted.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = None if seed is None else check_seed(seed)
        self.epoch = self._calls = self._reads = 0
        self._last: BatchInfo | None = None
        self._run_seed: Seed | None = None

    def read(self) -> Step:
        """Call it once for each batch."""
        batch = Training.current
        self._reads = self._reads + 1 if batch is self._last else 1
        self._last = batch
        step = self._counted() if batch is None or self._reads > _MOST_READS else batch.step
        return step if self.seed is None else replace(step, seed=self.seed)

    def _counted(self) -> Step:
        # Not before the first step, as a resume restores the seed after the model is built.
        self._run_seed = self._run_seed or Seed(self.seed)
        info = MessageHub.get_current_instance().runtime_info
        if 'max_iters' in info and 'loop_stage' not in info:
            info = {}  # A finished run leaves its last iteration in the hub.
        iteration, epoch = info.get('iter', self._calls), info.get('epoch', self.epoch)
        self._calls += 1
        return Step(int(self._run_seed), epoch, iteration, iteration, dist.get_rank())
