"""What a component learns from the run around it: the seed, the iteration and the epoch."""

import inspect
import secrets
from collections.abc import Iterator
from typing import Any

from mmengine import dist
from mmengine.logging import MessageHub

from mmbatch.errors import InputError, check_seed

#: The message hub's key for the plan's epoch, which also advances in a run by iteration.
PLAN_EPOCH = 'mmbatch_epoch'
#: The metainfo key under which a data sample holds its batch's planned (width, height).
PLANNED_SCALE = 'planned_scale'


def calling_runner() -> Any:
    """The Runner from which this call descends, or None.

    MMEngine gives no seed to batch samplers, to models or to a loader that a hook rebuilds, and
    its message hub has none until the loaders are built. Only the call stack leads to it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get('__name__', '').startswith(('mmengine.runner.', 'mmbatch.report.')):
            owner = frame.f_locals.get('self')
            if hasattr(owner, '_randomness_cfg'):
                return owner
        frame = frame.f_back
    return None


def calling_objects() -> Iterator[Any]:
    """The objects from whose methods this call descends, the innermost first.

    MMEngine hands a transform neither its pipeline nor its dataset, but both are among these.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if (owner := frame.f_locals.get('self')) is not None:
            yield owner
        frame = frame.f_back


def is_mid_run() -> bool:
    """Whether this call comes from a training run that has its loop already, as a hook's does."""
    runner = calling_runner()
    return runner is not None and hasattr(runner._train_loop, 'dataloader')


def runner_seed(runner: Any) -> int:
    """Rank 0's seed, on any rank."""
    return int(runner.seed) - (runner.rank if runner._randomness_cfg.get('diff_rank_seed') else 0)


def resolve_seed(seed: int | None, num_replicas: int = 1) -> int:
    """Return ``seed``, else rank 0's Runner seed, else fresh entropy that all ranks share.

    The last is a collective call. A model's part calls this at its first training step, as a
    resume restores the Runner's seed only after the model is built.
    """
    if seed is not None:
        return check_seed(seed)
    if (runner := calling_runner()) is not None:
        return runner_seed(runner)
    if num_replicas > 1 and not dist.is_distributed():
        raise InputError(
            f'num_replicas={num_replicas} needs a seed that all replicas share, and there is no '
            'process group to agree on one. Pass seed=, the same on every rank.'
        )
    shared = [secrets.randbits(31)]
    dist.broadcast_object_list(shared)
    return shared[0]


class StepClock:
    """The running Runner's iteration and epoch or, without one, a count of calls."""

    def __init__(self) -> None:
        self.calls = 0
        self.own_epoch = 0

    def tick(self) -> int:
        """This training step's iteration, from 0. Call it once a step."""
        self.calls += 1
        return int(_run_info().get('iter', self.calls - 1))

    @property
    def epoch(self) -> int:
        info = _run_info()
        return int(info.get(PLAN_EPOCH, info.get('epoch', self.own_epoch)))


def _run_info() -> dict[str, Any]:
    info = MessageHub.get_current_instance().runtime_info
    # A finished run leaves its last iteration in the hub, which would stop the clock for good.
    finished = 'max_iters' in info and 'loop_stage' not in info
    return {} if finished else info
