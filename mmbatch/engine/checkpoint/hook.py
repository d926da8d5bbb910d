"""A ``CheckpointHook`` that leaves a usable checkpoint whenever the run is killed.

MMEngine's hook deletes an old checkpoint before it writes the new one, and it deletes any file
with a name that it remembers. This hook deletes the old file last, and only if this run wrote it.
It decides when to save and what to remove. The save itself is in ``save_and_restore.py``.
"""

import os
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from mmengine import hooks as stock
from mmengine.runner import Runner

from mmbatch.distributed import barrier, from_rank_0, on_rank_0
from mmbatch.engine.checkpoint.manager import BEST, Entry, absolute, is_inside
from mmbatch.engine.checkpoint.save_and_restore import SaveAndRestoreHook
from mmbatch.hosts.private_names import require_private_names
from mmbatch.patching import replaced


class CheckpointHook(stock.CheckpointHook):
    """Replaces MMEngine's ``CheckpointHook``. See ``use_safe_checkpoint_hooks``."""

    file_backend: Any
    best_ckpt_path: str | None

    def before_train(self, runner: Runner) -> None:
        """Keep only those of a resumed checkpoint's remembered files that are this run's."""
        hub, manager = runner.message_hub, _saver(runner).manager
        steps = list(hub.get_info('keep_ckpt_ids') or ())
        if self.max_keep_ckpts > 0:
            hub.update_info('keep_ckpt_ids', [])  # MMEngine would remove those past the limit.
        super().before_train(runner)

        def in_out_dir(path: str) -> str:
            return absolute(self.file_backend.join_path(self.out_dir, os.path.basename(path)))

        best_paths = self._best_paths()
        remembered = {in_out_dir(path): BEST for path in best_paths.values() if path}
        for path in [*map(self._path_of, steps), in_out_dir(_name_at_stop(runner))]:
            remembered[absolute(path)] = self.filename_tmpl
        last = hub.get_info('last_ckpt')
        manager.adopt(self.out_dir, remembered, last and in_out_dir(last))

        indexed = {os.path.basename(entry.path): entry.path for entry in manager.index.entries}
        for key, path in {**best_paths, 'last_ckpt': last}.items():
            if path is not None:
                hub.update_info(key, indexed.get(os.path.basename(path)))
        if hasattr(self, 'best_ckpt_path'):
            self.best_ckpt_path = hub.get_info('best_ckpt')
        for name in getattr(self, 'best_ckpt_path_dict', ()):
            self.best_ckpt_path_dict[name] = hub.get_info(f'best_ckpt_{name}')
        if self.max_keep_ckpts > 0:
            paths = indexed.values()
            self.keep_ckpt_ids.extend(s for s in steps if absolute(self._path_of(s)) in paths)
            hub.update_info('keep_ckpt_ids', list(self.keep_ckpt_ids))

    def save(self, runner: Runner, path: str, **options: object) -> None:
        """Save a checkpoint that a run can resume, then remove those past ``max_keep_ckpts``."""
        _saver(runner).save(runner, path, self.filename_tmpl, options)
        if self.max_keep_ckpts > 0:
            self._remove(runner, self._entries(runner, self.filename_tmpl)[: -self.max_keep_ckpts])

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            self.keep_ckpt_ids.append(step)
            runner.message_hub.update_info('keep_ckpt_ids', list(self.keep_ckpt_ids))
        self.last_ckpt = self._path_of(step)
        runner.message_hub.update_info('last_ckpt', self.last_ckpt)
        self.save(
            runner,
            self.last_ckpt,
            file_client_args=self.file_client_args,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=dict(meta),
            by_epoch=self.by_epoch,
            backend_args=self.backend_args,
            **self.args,
        )

    def _save_best_checkpoint(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        if not self.save_best:
            return
        # A validation loss differs between ranks, but all ranks must agree on whether to save.
        metrics = from_rank_0(metrics)
        before = list(self._best_paths().values())
        # MMEngine removes the previous best file first, unless it sees no such file.
        no_files = SimpleNamespace(
            join_path=self.file_backend.join_path, isfile=lambda _: False, isdir=lambda _: False
        )
        # MMEngine ends by saving the last checkpoint again, which needs the real back end.
        deferred: list[tuple[Runner, int, dict[str, int]]] = []
        with (
            replaced(self, 'file_backend', no_files),
            replaced(self, '_save_checkpoint_with_step', lambda *call: deferred.append(call)),
        ):
            super()._save_best_checkpoint(_BestCheckpointRunner(runner), metrics)
        for _, step, meta in deferred:
            self._save_checkpoint_with_step(runner, step, meta)
        beaten = {absolute(p) for p in before if p and p not in self._best_paths().values()}
        self._remove(runner, [e for e in self._entries(runner, BEST) if e.path in beaten])

    def _publish_model(self, runner: Runner, ckpt_path: str | None) -> None:
        if ckpt_path is not None:
            super()._publish_model(runner, ckpt_path)

    def _best_paths(self) -> dict[str, str | None]:
        """Return the best checkpoints' paths, by their keys in the message hub."""
        if hasattr(self, 'best_ckpt_path'):
            return {'best_ckpt': self.best_ckpt_path}
        paths = getattr(self, 'best_ckpt_path_dict', {})
        return {f'best_ckpt_{name}': path for name, path in paths.items()}

    def _entries(self, runner: Runner, series: str) -> list[Entry]:
        entries = _saver(runner).manager.index.entries
        return [e for e in entries if e.series == series and is_inside(e.path, self.out_dir)]

    def _remove(self, runner: Runner, entries: Iterable[Entry]) -> None:
        def remove() -> None:
            for entry in entries:
                if entry.is_intact() and self.file_backend.isfile(entry.path):
                    self.file_backend.remove(entry.path)
                _saver(runner).manager.index.entries.remove(entry)

        on_rank_0(remove, f"Can't remove an old checkpoint from {self.out_dir}: {{}}.")

    def _path_of(self, step: int) -> str:
        return self.file_backend.join_path(self.out_dir, self.filename_tmpl.format(step))


def use_safe_checkpoint_hooks(runner: Runner) -> SaveAndRestoreHook:
    """Replace the Runner's checkpoint hooks with ours, and return its ``SaveAndRestoreHook``.

    A user's subclass of MMEngine's hook keeps its own methods. Call this before
    ``Runner.load_or_resume``. A later call replaces the hooks that were added since.
    """
    require_private_names('checkpoints')
    if not any(isinstance(hook, SaveAndRestoreHook) for hook in runner.hooks):
        runner.register_hook(SaveAndRestoreHook(runner.work_dir))
    for hook in runner.hooks:
        if isinstance(hook, stock.CheckpointHook) and not isinstance(hook, CheckpointHook):
            if (cls := type(hook)) is stock.CheckpointHook:
                hook.__class__ = CheckpointHook
            else:
                hook.__class__ = type(cls.__name__, (cls, CheckpointHook), {})
    return _saver(runner)


def save_now(runner: Runner) -> str:
    """Save a checkpoint before the run stops, and return its path."""
    _saver(runner).manager.announce_stop()
    hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    name = _name_at_stop(runner)
    # Prefer a hook that has just saved this file, and then one whose max_keep_ckpts counts it.
    hooks.sort(key=lambda h: (os.path.basename(h.last_ckpt or '') != name, h.max_keep_ckpts <= 0))
    hook = hooks[0] if hooks else None
    path = os.path.join(hook.out_dir if hook else runner.work_dir, name)
    options: dict[str, object] = {
        'save_param_scheduler': runner.param_schedulers is not None,
        'meta': {'epoch': runner.epoch, 'iter': runner.iter},
    }
    if hook is None:
        _saver(runner).save(runner, path, '', options)
    else:
        hook.save(runner, path, backend_args=hook.backend_args, **options)
    # A launcher kills the other ranks as soon as one exits.
    barrier()
    return path


class _BestCheckpointRunner:
    """Proxy for a Runner whose ``save_checkpoint`` goes through ``SaveAndRestoreHook.save``."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def save_checkpoint(self, out_dir: str, filename: str, **options: object) -> None:
        _saver(self._runner).save(self._runner, os.path.join(out_dir, filename), BEST, options)

    def __getattr__(self, name: str) -> object:
        return getattr(self._runner, name)


def _name_at_stop(runner: Runner) -> str:
    return f'iter_{runner.iter}.pth'


def _saver(runner: Runner) -> SaveAndRestoreHook:
    return next(hook for hook in runner.hooks if isinstance(hook, SaveAndRestoreHook))
