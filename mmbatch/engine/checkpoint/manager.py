"""The hook that stands between a run and its checkpoints' files."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from mmengine import dist
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from mmbatch.distributed import on_rank_0
from mmbatch.engine.checkpoint.divergence import Divergence
from mmbatch.engine.checkpoint.finding import Meta, came_before, entries_up_to, find_last, meta_of
from mmbatch.engine.checkpoint.index import (
    BEST,
    CheckpointIndex,
    Entry,
    absolute,
    digest_of,
    lies_in,
)
from mmbatch.engine.checkpoint.optimizers import optimisers_gathered
from mmbatch.engine.checkpoint.run_state import RunStateHook
from mmbatch.engine.checkpoint.writing import write_checkpoint
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import is_resuming, unwrapped_model


class CheckpointManager(Hook):
    """Chooses the checkpoint that a run resumes, knows which files are the run's, and saves.

    Attributes:
        ledger: The run's own files. It has entries on rank 0 alone.
    """

    priority = 'HIGHEST'
    replay_on_resume = False

    def __init__(self, work_dir: str) -> None:
        self.ledger = CheckpointIndex(work_dir, [])
        self._divergence = Divergence()
        self._has_begun = False
        self._resumed: str | None = None
        self._meta: Meta = {}
        self._is_listed = False

    def before_run(self, runner: Runner) -> None:
        """This comes before ``Runner.load_or_resume``, which then has nothing left to choose."""
        if self._has_begun:
            return
        self._has_begun = True
        self._divergence.note_as_built(unwrapped_model(runner))
        if is_resuming(runner) and not runner._has_loaded:
            failure = f"Can't resume in {runner.work_dir}: {{}}."
            path = on_rank_0(lambda: self._choose(runner, runner._load_from), failure)
            runner._load_from = self._resumed = path

    def after_load_checkpoint(self, runner: Runner, checkpoint: Mapping[str, Meta]) -> None:
        meta = checkpoint.get('meta') or {}
        self._meta = {key: meta.get(key) for key in ('experiment_name', 'seed', 'time', 'iter')}

    def before_train(self, runner: Runner) -> None:
        self._divergence.note_as_started(unwrapped_model(runner))

    def adopt(self, folder: str, remembered: dict[str, str], last: str | None) -> None:
        """List the files that a checkpoint of MMEngine or an earlier release knows by name alone.

        Args:
            folder: Where they would be. They are the run's only if that checkpoint is there too.
            remembered: The series of each path, the oldest first.
            last: The checkpoint's own path, for a script that has called ``Runner.resume``.
        """
        if self._is_listed or not self._meta or not dist.is_main_process():
            return
        resumed = self._resumed and absolute(self._resumed)
        if resumed is None and last and self._meta.items() <= meta_of(last).items():
            resumed = last
        if resumed is None or not lies_in(resumed, folder):
            return
        found = [
            Entry(path, None if '://' in path else digest_of(path), series)
            for path, series in remembered.items()
            if path == resumed or '://' in path or came_before(path, self._meta)
        ]
        paths = {entry.path for entry in found}
        self.ledger.entries = found + [e for e in self.ledger.entries if e.path not in paths]

    def save(self, runner: Runner, path: str, series: str, options: dict[str, object]) -> None:
        """All ranks must call this. Unless it is a best one, ``last_checkpoint`` points to it."""
        path = absolute(path)
        self._refuse_divergence(runner, path)

        def write() -> None:
            write_checkpoint(runner, self.ledger, path, series, options)
            if series != BEST:
                self.ledger.point_to(path)

        with ExitStack() as stack:
            for hook in runner.hooks:
                if isinstance(hook, RunStateHook) and series != BEST:
                    stack.enter_context(hook.gathering(runner))
            if options.get('save_optimizer', True):
                stack.enter_context(optimisers_gathered(runner))
            on_rank_0(
                write,
                f"Can't save {path}: {{}}. The earlier checkpoints are kept. Once there is room "
                'and the folder can be written, go on with --resume.',
            )

    def _refuse_divergence(self, runner: Runner, path: str) -> None:
        for rank, what in enumerate(dist.all_gather_object(self._divergence.find(runner))):
            if what is not None:
                where = f' on rank {rank}' * (runner.world_size > 1)
                raise InputError(
                    f'The run has diverged: {what} is not finite{where}. So {Path(path).name} is '
                    'not saved, and the earlier checkpoints are kept. Check the data, or lower the '
                    'learning rate or set optim_wrapper.clip_grad, and go on with --resume.'
                )

    def _choose(self, runner: Runner, given: str | None) -> str | None:
        stored, folders = CheckpointIndex.read(runner.work_dir), _folders(runner)
        path = given
        if path is None:
            if stored.last is None:
                return None
            path, is_last = find_last(stored, folders)
            if not is_last:
                runner.logger.warning(
                    f'The last checkpoint, {stored.last or "which has no name"}, is cut short, '
                    f"gone or another run's. The run goes on from its previous one, {path}."
                )
        entries = entries_up_to(stored, absolute(path), folders)
        self._is_listed = entries is not None
        if entries is None and Path(absolute(path)).is_file():
            entries = [Entry(absolute(path), digest_of(absolute(path)), '')]
        self.ledger.entries = entries or []
        if given is None:
            if self._is_listed:
                self.ledger.write()
            self.ledger.point_to(path)
        return path


def _folders(runner: Runner) -> list[str]:
    """Where the hooks will save. They work that out only when training begins."""
    work_dir, folders = runner.work_dir, []
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            is_own = hook.out_dir in (None, work_dir)
            folders.append(work_dir if is_own else f'{hook.out_dir}/{Path(work_dir).name}')
    return folders or [work_dir]
