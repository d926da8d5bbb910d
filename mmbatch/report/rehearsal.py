"""A run with no model: the real loop, loader and hooks, taken from epoch to epoch."""

import copy
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any
from unittest.mock import MagicMock

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmbatch import compat
from mmbatch.engine.launch.checks import check_host
from mmbatch.engine.launch.errors import explaining_mistakes
from mmbatch.engine.launcher import build_runner
from mmbatch.engine.loops.feed import NO_BATCH
from mmbatch.engine.loops.planned_loop import PlannedLoop
from mmbatch.engine.loops.train import IterBasedTrainLoop
from mmbatch.engine.resume.replay import hooks_to_replay
from mmbatch.errors import InputError, check_int
from mmbatch.hosts.wrappers import pipeline_steps
from mmbatch.report.recorded_run import RecordedRun
from mmbatch.report.stand_ins import NoModel, pretended_ranks
from mmbatch.samplers.planned_batch import PlannedBatch

MAX_WORLD_SIZE = 2**16
_KNOWN_PACKAGES = ('mmbatch', 'mmdet', 'mmengine', 'mmpose', 'mmpretrain')
_OTHER_STAGES = (
    'before_run',
    'before_train',
    'before_train_iter',
    'after_train_iter',
    'after_train_epoch',
    'after_val_epoch',
)


@dataclass(frozen=True)
class Span:
    """Steps in which no hook acts: an epoch, or the whole of a run by iteration.

    Attributes:
        first: The number of steps before it.
        switches: The hooks that changed the data at its start.
    """

    epoch: int
    first: int
    steps: int
    switches: tuple[str, ...]


class Rehearsal(Runner):
    """A Runner that writes nothing, and calls only the hooks that a resume would replay.

    Attributes:
        unfollowed: For each hook that may do more in a real run, phrases that say why.
    """

    _rank: int
    loop: Any
    group: MagicMock
    recorded: RecordedRun | None
    unfollowed: dict[str, dict[str, str]]

    def spans(self) -> Iterator[Span]:
        """Go through the run. At each yield, the loader is as the hooks have left it."""
        loop, first, recorded = self.loop, 0, self.recorded
        by_iteration = isinstance(loop, IterBasedTrainLoop)
        for epoch in range(1 if by_iteration else loop.max_epochs):
            self._switches: list[str] = []
            loop._epoch, loop._iter = epoch, first
            self.message_hub.update_info_dict({'epoch': epoch, 'iter': first})
            loop.begin_epoch()
            if not (length := len(loop.feed)):
                raise InputError(NO_BATCH)
            steps = loop.max_iters if by_iteration else length
            if recorded and first < recorded.steps <= first + steps:
                recorded.check(loop, epoch, recorded.steps - first)
            yield Span(epoch, first, steps, tuple(self._switches))
            first += steps

    def model_arguments(self, batch: PlannedBatch, iteration: int, rank: int) -> Any:
        """Load ``batch`` and preprocess it, as ``rank`` does after ``iteration`` steps."""
        if self._randomness_cfg.get('diff_rank_seed'):
            self._seed += rank - self._rank
        self._rank = self.group.get_rank.return_value = rank
        loop, loader = self.loop, self.loop.dataloader
        data = loader.collate_fn(loader.dataset.__getitems__(batch))
        loop.batch, loop._iter = batch, iteration
        self.message_hub.update_info('iter', iteration)
        loop.enter_step()
        return self.model.data_preprocessor(data, True)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        for hook in hooks_to_replay(self):
            name, before = type(hook).__name__, self._data_parts()
            try:
                getattr(hook, fn_name)(self, **kwargs)
            except (InputError, FileNotFoundError):
                raise
            except Exception as error:
                # A pipeline that can't be built would end the run too. Else the model is missed.
                if any(
                    f.f_code.co_name == 'build_from_cfg' for f, _ in walk_tb(error.__traceback__)
                ):
                    raise
                told = f'failed here without a model ({type(error).__name__}: {error!s:.200})'
                self.unfollowed.setdefault(name, {}).setdefault('failed', told)
            if list(map(id, before)) != list(map(id, self._data_parts())):
                self._switches.append(name)

    def build_model(self, model: Any) -> Any:
        return NoModel(model)

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
        return model

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        return Visualizer.get_instance(self.experiment_name)  # With no back end to write to.

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        return MMLogger.get_instance(self.experiment_name, log_level='WARNING')

    def dump_config(self) -> None:
        pass

    def _log_env(self, env_cfg: Any) -> None:
        pass

    def _data_parts(self) -> list[Any]:
        augments = getattr(self.model.data_preprocessor, 'batch_augments', None)
        return [self.loop.feed, augments, *pipeline_steps(self.loop.dataloader.dataset)]


@contextmanager
def rehearse(
    cfg: Config, world_size: int | None = None, checkpoint: str | None = None, rank: int = 0
) -> Iterator[Rehearsal]:
    """Build the datasets and the loop of ``cfg``, as ``rank`` would. No seed means seed 0."""
    if missing := [key for key in ('train_dataloader', 'train_cfg') if cfg.get(key) is None]:
        raise InputError(f'The config {cfg.filename} trains nothing: it sets no {missing[0]}.')
    recorded = None if checkpoint is None else RecordedRun.read(checkpoint)
    if world_size is None:
        world_size = recorded.world_size if recorded else 1
    check_int('--world-size', world_size, 1, MAX_WORLD_SIZE)
    check_int('--rank', rank, 0, world_size - 1)
    check_host(cfg)
    cfg = copy.deepcopy(cfg)
    seed = recorded.seed if recorded else configured_seed(cfg) or 0
    cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': seed, 'deterministic': False}
    cfg.model, cfg.optim_wrapper = cfg.get('model') or {}, cfg.get('optim_wrapper') or {}
    cfg.runner_type, cfg.launcher = Rehearsal, 'none'
    # MMEngine hands a Runner the logger and the message hub of an earlier one of the same name.
    cfg.experiment_name = f'inspect_{secrets.token_hex(4)}'
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        pretended_ranks(world_size, rank) as group,
        explaining_mistakes(),
        compat.reading_json(),
    ):
        run: Any = build_runner(cfg)
        run.group, run.recorded, run.loop = group, recorded, _checked(run.train_loop)
        run.unfollowed = dict(_unfollowed(run))
        run.optim_wrapper = MagicMock()
        if recorded:
            run.loop.feed.plan.set_seeds(recorded.state['seeds'])
        try:
            yield run
        finally:
            # A last iteration left in the hub would stop the clock of later batch augments.
            run.message_hub.runtime_info.clear()


def configured_seed(cfg: Config) -> int | None:
    return (cfg.get('randomness') or {}).get('seed')


def _checked(loop: Any) -> PlannedLoop:
    if not isinstance(loop, PlannedLoop):
        raise InputError(
            f"The config's train loop is {type(loop).__name__}, whose batches mmbatch doesn't "
            'plan. Use EpochBasedTrainLoop, IterBasedTrainLoop or a subclass of those of mmbatch.'
        )
    check_int("The run's number of steps", loop.max_iters)
    return loop


def _unfollowed(run: Runner) -> Iterator[tuple[str, dict[str, str]]]:
    for hook in run.hooks:
        stages = [stage for stage in _OTHER_STAGES if _is_foreign(getattr(hook, stage))]
        if not getattr(hook, 'replay_on_resume', True) and _is_foreign(hook.before_train_epoch):
            stages.append('before_train_epoch')
        if stages:
            yield type(hook).__name__, {'skipped': f'is not called here at {", ".join(stages)}'}


def _is_foreign(method: Any) -> bool:
    return method.__module__.partition('.')[0] not in _KNOWN_PACKAGES
