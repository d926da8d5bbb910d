"""Tells a batch augment which training step its batch belongs to."""

import copy
import threading
from dataclasses import replace

from mmengine import dist
from mmengine.logging import MessageHub

from mmbatch.context import BatchInfo, Step
from mmbatch.errors import InputTypeError, check_seed
from mmbatch.loading.loader import PlannedLoader, active_loader
from mmbatch.samplers.seed import Seed

_MAX_VIEWS = 4


class StepReader:
    """Reads the step from a ``PlannedLoader``, else from the Runner, else counts its own calls.

    Args:
        seed: The augment's own seed, which replaces the run's.
        loader: The loader whose batches the augment gets. None leaves that to ``active_loader``.

    Attributes:
        epoch: The epoch to use when neither a loader nor a Runner gives one.
    """

    def __init__(self, seed: int | None, loader: PlannedLoader | None) -> None:
        if not isinstance(loader, PlannedLoader | None):
            raise InputTypeError(
                f'loader must be an mmbatch.PlannedLoader, but got {loader!r:.80}.'
            )
        self.seed = None if seed is None else check_seed(seed)
        self.epoch = self._calls = 0
        self._loader = loader
        self._run_seed: Seed | None = None

    def __deepcopy__(self, memo: object) -> 'StepReader':
        return copy.copy(self)  # A copy of the model, such as a moving average, shares the loader.

    def read(self, targets: object) -> tuple[Step, BatchInfo | None, int]:
        """Return the step, the loader's batch if any, and the number of calls since that batch.

        The number is 0 for the loader's batch itself. A higher one means that the user has kept an
        iterator of this loader, and now takes batches from elsewhere. A few calls with the same
        ``targets`` count as the loader's batch. So does every call under mmbatch's train loops.
        """
        loader = active_loader() if self._loader is None else self._loader
        if loader is None or (batch := loader.batch_info) is None:
            return self._count_step(), None, 0
        caller = id(self), threading.get_ident()  # DataParallel's replicas share this object.
        calls, last_targets = batch.calls.get(caller, (0, targets))
        batch.calls[caller] = calls + 1, targets
        is_view = loader.in_train_loop or (targets is last_targets and calls < _MAX_VIEWS)
        step = batch.step if self.seed is None else replace(batch.step, seed=self.seed)
        return step, batch, 0 if is_view else calls

    def _count_step(self) -> Step:
        # Wait until the first step, as a resume restores the seed after the model is built.
        self._run_seed = self._run_seed or Seed(self.seed)
        info = MessageHub.get_current_instance().runtime_info
        if 'max_iters' in info and 'loop_stage' not in info:
            info = {}  # A finished run leaves its last iteration in the hub.
        iteration, epoch = info.get('iter', self._calls), info.get('epoch', self.epoch)
        self._calls += 1
        return Step(int(self._run_seed), epoch, iteration, iteration, dist.get_rank())
