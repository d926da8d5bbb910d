"""Goes through a run's epochs with the real loop, loader and hooks, and with a mock model."""

import copy
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import MODELS
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import nn

from mmbatch.context import use_runner
from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.checkpoint.replay import allows_replay, hooks_to_replay
from mmbatch.engine.checkpoint.save_and_restore import KEY
from mmbatch.engine.launch.checks import check_host
from mmbatch.engine.launch.errors import explain_errors, failed_to_build
from mmbatch.engine.launcher import build_runner
from mmbatch.engine.loops.train import IterBasedTrainLoop, PlannedLoop
from mmbatch.errors import InputError, check_int
from mmbatch.hosts import find_host
from mmbatch.hosts.mmengine.runner import set_rank
from mmbatch.hosts.private_names import require_private_names
from mmbatch.loading.fetching import NO_BATCH
from mmbatch.loading.loader import PlannedLoader, State
from mmbatch.patching import replaced
from mmbatch.samplers.state import check_version

MAX_WORLD_SIZE = 2**16
_NO_WORKERS = {
    'num_workers': 0,
    'persistent_workers': False,
    'pin_memory': False,
    'timeout': 0,
    'prefetch_factor': None,
    'multiprocessing_context': None,
}
_SKIPPED_STAGES = (
    'before_run',
    'before_train',
    'before_train_iter',
    'after_train_iter',
    'after_train_epoch',
    'after_val_epoch',
)


class NullObject:
    """Mock on which a hook may read, set or call anything, with no effect."""

    def __getattr__(self, name: str) -> 'NullObject':
        if name == 'module' or name.startswith('__'):
            raise AttributeError(name)
        return vars(self).setdefault(name, NullObject())

    def __call__(self, *args: object, **kwargs: object) -> 'NullObject':
        return NullObject()

    __getitem__ = __call__

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[object]:
        return iter(())


class MockModel(NullObject):
    """Mock of a model. Only its data preprocessor is real."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.data_preprocessor: nn.Module = MODELS.build(_preprocessor_config(config))
        self._container = nn.ModuleDict({'data_preprocessor': self.data_preprocessor})

    def modules(self) -> Iterator[nn.Module]:
        return self._container.modules()


class MockProcessGroup(NullObject):
    """Mock of ``torch.distributed`` for MMEngine, with a chosen rank and world size."""

    def __init__(self, world_size: int, rank: int) -> None:
        self.world_size, self.rank = world_size, rank

    def get_world_size(self, group: object = None) -> int:
        return self.world_size

    def get_rank(self, group: object = None) -> int:
        return self.rank


@dataclass(frozen=True)
class RecordedRun:
    """The state of a run when it saved a checkpoint.

    Attributes:
        steps: The number of steps that it had taken.
        state: The checkpoint's ``mmbatch`` entry.
    """

    path: str
    seed: int
    steps: int
    state: State

    @classmethod
    def read(cls, path: str) -> 'RecordedRun':
        stored = read_checkpoint(path)
        if KEY not in stored:
            raise InputError(
                f"{path} holds no plan: mmbatch's loops didn't save it, or it was stripped for "
                "publishing. Give one of the run's own checkpoints or, if its log has the seed, "
                'use --cfg-options randomness.seed=SEED.'
            )
        check_version(stored[KEY])
        return cls(path, int(stored['meta']['seed']), stored['meta']['iter'], stored[KEY])

    @property
    def world_size(self) -> int:
        return len(self.state['ranks']) or 1

    def check(self, loader: PlannedLoader, epoch: int, step: int) -> None:
        """Refuse a config whose plan is not this run's. ``loader`` must be at the saved step."""
        changes = loader.changes_since(self.state)
        stored = self.state['epoch'] * len(loader) + self.state['step']
        if not changes and stored != epoch * len(loader) + step:
            changes = '  the run changed its plan on the way, so its steps are numbered otherwise'
        if changes:
            raise InputError(
                f"The config's plan is not that of {self.path}:\n{changes}\nGive the config that "
                'the run saved in its work folder, and leave --world-size out.'
            )


@dataclass(frozen=True)
class Span:
    """The steps between two calls of the epoch hooks: an epoch, or a whole iteration-based run.

    Attributes:
        first: The number of steps before it.
        switches: The hooks that changed the data at its start.
    """

    epoch: int
    first: int
    steps: int
    switches: tuple[str, ...]


class DryRun(Runner):
    """A Runner that writes nothing, and calls only the hooks that a resume would replay.

    Attributes:
        unfollowed: For each hook that may do more in a real run than here, the reasons.
    """

    loop: PlannedLoop
    group: MockProcessGroup
    recorded: RecordedRun | None
    unfollowed: dict[str, dict[str, str]]

    def spans(self) -> Iterator[Span]:
        """Yield the run's spans in order, each with the loader as the hooks have set it up."""
        loop, first, recorded = self.loop, 0, self.recorded
        by_iteration = isinstance(loop, IterBasedTrainLoop)
        for epoch in range(1 if by_iteration else loop.max_epochs):
            self._switches: list[str] = []
            self.message_hub.update_info('iter', first)
            loop.seek(epoch, 0, first)
            loop.begin_epoch()
            if not (length := len(loop.dataloader)):
                raise InputError(NO_BATCH)
            steps = loop.max_iters if by_iteration else length
            if recorded and first < recorded.steps <= first + steps:
                recorded.check(loop.dataloader, epoch, recorded.steps - first)
            yield Span(epoch, first, steps, tuple(self._switches))
            first += steps

    def model_arguments(self, epoch: int, step: int, iteration: int, rank: int) -> object:
        """Load a step's batch in this process and preprocess it, as ``rank`` does."""
        set_rank(self, rank)
        self.group.rank, loader = rank, self.loop.dataloader
        vars(loader).update(_NO_WORKERS)
        self.message_hub.update_info('iter', iteration)
        # A host's batch sampler keeps its half-filled batches, which the next rank must not get.
        with replaced(loader, 'sampler', loader.sampler.on_rank(rank)):
            self.loop.seek(epoch, step, iteration)
            for batch_info, data in loader.take():
                self.loop.enter_step(batch_info)
                arguments = self.model.data_preprocessor(data, True)
                batch_info.check_resized()
                return arguments
        raise InputError(NO_BATCH)

    def call_hook(self, fn_name: str, **kwargs: object) -> None:
        for hook in hooks_to_replay(self):
            name, before = type(hook).__name__, self._data_parts()
            try:
                getattr(hook, fn_name)(self, **kwargs)
            except (InputError, FileNotFoundError):
                raise
            except Exception as error:
                # A real run would fail to build it too. Other errors are due to the missing model.
                if failed_to_build(error):
                    raise
                reason = f'failed here without a model ({type(error).__name__}: {error!s:.200})'
                self.unfollowed.setdefault(name, {}).setdefault('failed', reason)
            if list(map(id, before)) != list(map(id, self._data_parts())):
                self._switches.append(name)

    def build_model(self, model: Mapping[str, object]) -> MockModel:
        return MockModel(model)

    def wrap_model(self, model_wrapper_cfg: object, model: MockModel) -> MockModel:
        return model

    def build_visualizer(self, visualizer: object = None) -> Visualizer:
        # It has no back end, so it writes nothing.
        return Visualizer.get_instance(self.experiment_name)

    def build_logger(self, *args: object, **kwargs: object) -> MMLogger:
        return MMLogger.get_instance(self.experiment_name, log_level='WARNING')

    def dump_config(self) -> None:
        pass

    def _log_env(self, env_cfg: object) -> None:
        pass

    def _data_parts(self) -> list[object]:
        augments = getattr(self.model.data_preprocessor, 'batch_augments', None)
        return [self.loop.dataloader, augments, *pipeline_transforms(self.loop.dataloader.dataset)]


@contextmanager
def dry_run(
    cfg: Config, world_size: int | None = None, checkpoint: str | None = None, rank: int = 0
) -> Iterator[DryRun]:
    """Build the datasets and the loop of ``cfg``, as ``rank`` would. The default seed is 0."""
    require_private_names('inspecting')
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
    cfg.runner_type, cfg.launcher = DryRun, 'none'
    # MMEngine hands a Runner the logger and the message hub of an earlier one of the same name.
    cfg.experiment_name = f'inspect_{secrets.token_hex(4)}'
    group = MockProcessGroup(world_size, rank)
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        # MMEngine then reports the mock's ranks, and its collective calls do nothing.
        replaced(import_module('mmengine.dist.utils'), 'torch_dist', group),
        replaced(import_module('mmengine.dist.dist'), 'get_world_size', lambda group=None: 1),
        explain_errors(),
    ):
        run: Any = build_runner(cfg)
        run.group, run.recorded, run.loop = group, recorded, run.train_loop
        if not isinstance(run.loop, PlannedLoop):
            raise InputError(
                f"The config's train loop is {type(run.loop).__name__}, whose batches mmbatch "
                "doesn't plan. Use EpochBasedTrainLoop, IterBasedTrainLoop or a subclass of those "
                'of mmbatch.'
            )
        run.unfollowed = dict(_skipped_hooks(run))
        run.optim_wrapper = NullObject()
        if recorded:
            run.loop.dataloader.sampler.set_seeds(recorded.state['seeds'])
        try:
            with use_runner(run):
                yield run
        finally:
            # A last iteration left in the hub would stop the clock of later batch augments.
            run.message_hub.runtime_info.clear()


def configured_seed(cfg: Config) -> int | None:
    return (cfg.get('randomness') or {}).get('seed')


def _skipped_hooks(run: Runner) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each of the user's hooks that has methods which a dry run doesn't call."""
    for hook in run.hooks:
        stages = [
            stage for stage in _SKIPPED_STAGES if not find_host(getattr(hook, stage).__module__)
        ]
        if not (allows_replay(hook) or find_host(hook.before_train_epoch.__module__)):
            stages.append('before_train_epoch')
        if stages:
            yield type(hook).__name__, {'skipped': f'is not called here at {", ".join(stages)}'}


def _preprocessor_config(model: Mapping[str, Any]) -> dict[str, object]:
    """Return the data preprocessor's config, with the defaults that the model would fill in."""
    config = dict(model.get('data_preprocessor') or {})
    cls = model.get('type')
    with MODELS.switch_scope_and_registry(model.get('_scope_')) as registry:
        cls = registry.get(cls) if isinstance(cls, str) else cls
    for base in getattr(cls, '__mro__', ()):
        if (host := find_host(base.__module__)) and base.__name__ == host.classifier:
            default_type = f'{host.package}.{host.preprocessor}'
            config.setdefault('type', default_type)
            if host.package != 'mmbatch':
                config.setdefault('batch_augments', model.get('train_cfg'))
            elif config['type'] == default_type:
                config = {**_timm_statistics(model.get('backbone')), **config}
    if '_scope_' in model:
        config.setdefault('_scope_', model['_scope_'])
    return {'type': 'BaseDataPreprocessor', **config}


def _timm_statistics(backbone: object) -> dict[str, list[float]]:
    if not isinstance(backbone, str):
        return {}
    from timm.models import get_pretrained_cfg

    known = get_pretrained_cfg(backbone)
    return {k: [255 * value for value in getattr(known, k)] for k in ('mean', 'std') if known}
