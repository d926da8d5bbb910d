"""Checkpoints that a kill can't spoil.

MMEngine's hook deletes an old checkpoint before it writes the new one, and writes that and the
``last_checkpoint`` pointer in place. Here each file appears whole, and the old one goes last.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mmengine import dist
from mmengine import hooks as stock
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.runner import Runner

from mmbatch.engine.resume.run_state import RunStateHook

_PARTIAL = '.partial'


class CheckpointHook(stock.CheckpointHook):
    """Takes the place of MMEngine's under mmbatch's loops."""

    file_backend: Any

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        expired = None
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            if len(self.keep_ckpt_ids) == self.max_keep_ckpts:
                expired = self._path_of(self.keep_ckpt_ids.popleft())
            self.keep_ckpt_ids.append(step)
            runner.message_hub.update_info('keep_ckpt_ids', list(self.keep_ckpt_ids))
        self.last_ckpt = self._path_of(step)
        runner.message_hub.update_info('last_ckpt', self.last_ckpt)
        runner = getattr(runner, 'real', runner)
        _save_last(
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
        # A filename_tmpl with no number in it gives every checkpoint the same path.
        is_old = expired not in (None, self.last_ckpt) and runner.rank == 0
        if is_old and self.file_backend.isfile(expired):
            self.file_backend.remove(expired)

    def _save_best_checkpoint(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        backend = self.file_backend
        expired: list[str] = []
        kept = {name: getattr(backend, name) for name in ('join_path', 'isfile', 'isdir')}
        self.file_backend = SimpleNamespace(**kept, remove=expired.append)
        try:
            super()._save_best_checkpoint(_SavingWhole(runner), metrics)
        finally:
            self.file_backend = backend
        best = getattr(self, 'best_ckpt_path_dict', {}).values()
        for path in set(expired).difference(best, [getattr(self, 'best_ckpt_path', None)]):
            backend.remove(path)

    def _path_of(self, step: int) -> str:
        return self.file_backend.join_path(self.out_dir, self.filename_tmpl.format(step))


def use_safe_checkpoint_hooks(runner: Runner) -> None:
    """Swap ours in for MMEngine's class. A subclass of that keeps its own methods."""
    for hook in runner.hooks:
        if isinstance(hook, stock.CheckpointHook) and not isinstance(hook, CheckpointHook):
            kind = type(hook)
            is_stock = kind is stock.CheckpointHook
            hook.__class__ = (
                CheckpointHook if is_stock else type(kind.__name__, (kind, CheckpointHook), {})
            )


def save_now(runner: Runner) -> str:
    """Save all that a resume needs after the step that has just ended. Returns the path."""
    hook = next((hook for hook in runner.hooks if isinstance(hook, CheckpointHook)), None)
    name = f'iter_{runner.iter}.pth'
    path = os.path.join(hook.out_dir if hook else runner.work_dir, name)
    _save_last(
        runner,
        path,
        save_param_scheduler=runner.param_schedulers is not None,
        meta={'epoch': runner.epoch, 'iter': runner.iter},
        backend_args=hook and hook.backend_args,
    )
    # A launcher kills the other ranks as soon as one exits.
    dist.barrier()
    return path


class _SavingWhole:
    """A Runner whose ``save_checkpoint`` is ``_save_whole``."""

    def __init__(self, real: Runner) -> None:
        self.real, self.save_checkpoint = real, partial(_save_whole, real)

    def __getattr__(self, name: str) -> object:
        return getattr(self.real, name)


def _save_last(runner: Runner, path: str, **options: Any) -> None:
    """Save with every rank's state, and point ``last_checkpoint`` there."""
    with next(hook for hook in runner.hooks if isinstance(hook, RunStateHook)).gathering(runner):
        _save_whole(runner, *os.path.split(path), **options)
    if runner.rank == 0:
        written = Path(runner.work_dir, _PARTIAL)
        written.write_text(path)
        _commit(written, written.with_name('last_checkpoint'))


def _save_whole(runner: Runner, out_dir: str, filename: str, **options: Any) -> None:
    backend = get_file_backend(out_dir, backend_args=options.get('backend_args'))
    # An object store shows a file only once its upload is complete.
    if runner.rank != 0 or not isinstance(backend, LocalBackend):
        runner.save_checkpoint(out_dir, filename, **options)
        return
    target = Path(out_dir, filename)
    runner.save_checkpoint(str(target.parent), _PARTIAL, **options)
    _commit(target.with_name(_PARTIAL), target)


def _commit(written: Path, target: Path) -> None:
    with written.open('r+b') as file:
        os.fsync(file.fileno())
    written.replace(target)
