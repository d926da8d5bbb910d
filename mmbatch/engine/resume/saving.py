"""Checkpoints that a kill can't spoil.

MMEngine's hook deletes an old checkpoint before it writes the new one, and writes that and the
``last_checkpoint`` pointer in place. Here each file appears whole, and the old one goes last.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mmengine import dist
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.hooks import CheckpointHook

#: Sets up what a save needs from all ranks.
Gathering = Callable[[], Any]
_PARTIAL = '.partial'


@contextmanager
def safe_saves(runner: Any, gathering: Gathering) -> Iterator[None]:
    """Make the saves of ``runner`` and its checkpoint hooks safe, for the length of a run."""
    stock = CheckpointHook._save_checkpoint_with_step
    hooks = [hook for hook in _hooks(runner) if type(hook)._save_checkpoint_with_step is stock]
    original = runner.save_checkpoint
    runner.save_checkpoint = partial(_save_whole, original, runner.rank)
    for hook in hooks:
        hook._save_checkpoint_with_step = partial(_save_step, hook, gathering)
        hook._save_best_checkpoint = partial(_save_best, hook)
    try:
        yield
    finally:
        runner.save_checkpoint = original
        for hook in hooks:
            del hook._save_checkpoint_with_step, hook._save_best_checkpoint


def save_now(runner: Any, gathering: Gathering) -> str:
    """Save all that a resume needs after the step that has just ended. Returns the path."""
    hook = next(iter(_hooks(runner)), None)
    folder = hook.out_dir if hook else runner.work_dir
    name = f'iter_{runner.iter}.pth'
    path = hook.file_backend.join_path(folder, name) if hook else os.path.join(folder, name)
    with gathering():
        runner.save_checkpoint(
            folder,
            name,
            save_param_scheduler=runner.param_schedulers is not None,
            meta={'epoch': runner.epoch, 'iter': runner.iter},
            backend_args=hook and hook.backend_args,
        )
    _point_to(runner, path)
    # A launcher kills the other ranks as soon as one exits.
    dist.barrier()
    return path


def _hooks(runner: Any) -> list[Any]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def _save_step(
    hook: Any, gathering: Gathering, runner: Any, step: int, meta: dict[str, int]
) -> None:
    def path_of(number: int) -> str:
        return hook.file_backend.join_path(hook.out_dir, hook.filename_tmpl.format(number))

    expired = None
    if hook.max_keep_ckpts > 0 and step not in hook.keep_ckpt_ids:
        if len(hook.keep_ckpt_ids) == hook.max_keep_ckpts:
            expired = path_of(hook.keep_ckpt_ids.popleft())
        hook.keep_ckpt_ids.append(step)
        runner.message_hub.update_info('keep_ckpt_ids', list(hook.keep_ckpt_ids))
    hook.last_ckpt = path_of(step)
    runner.message_hub.update_info('last_ckpt', hook.last_ckpt)
    with gathering():
        runner.save_checkpoint(
            hook.out_dir,
            hook.filename_tmpl.format(step),
            hook.file_client_args,
            save_optimizer=hook.save_optimizer,
            save_param_scheduler=hook.save_param_scheduler,
            meta=dict(meta),
            by_epoch=hook.by_epoch,
            backend_args=hook.backend_args,
            **hook.args,
        )
    _point_to(runner, hook.last_ckpt)
    # A filename_tmpl with no number in it gives every checkpoint the same path.
    if (
        expired not in (None, hook.last_ckpt)
        and runner.rank == 0
        and hook.file_backend.isfile(expired)
    ):
        hook.file_backend.remove(expired)


def _save_best(hook: Any, runner: Any, metrics: dict[str, float]) -> None:
    backend = hook.file_backend
    expired: list[str] = []
    kept = {name: getattr(backend, name) for name in ('join_path', 'isfile', 'isdir')}
    hook.file_backend = SimpleNamespace(**kept, remove=expired.append)
    try:
        type(hook)._save_best_checkpoint(hook, runner, metrics)
    finally:
        hook.file_backend = backend
    best = [
        getattr(hook, 'best_ckpt_path', None),
        *getattr(hook, 'best_ckpt_path_dict', {}).values(),
    ]
    for path in set(expired).difference(best):
        backend.remove(path)


def _save_whole(
    save: Callable[..., None], rank: int, out_dir: str, filename: str, *args: Any, **kwargs: Any
) -> None:
    backend = get_file_backend(out_dir, backend_args=kwargs.get('backend_args'))
    # An object store shows a file only once its upload is complete.
    if rank != 0 or not isinstance(backend, LocalBackend):
        save(out_dir, filename, *args, **kwargs)
        return
    target = Path(out_dir, filename)
    save(str(target.parent), _PARTIAL, *args, **kwargs)
    _commit(target.with_name(_PARTIAL), target)


def _point_to(runner: Any, path: str) -> None:
    if runner.rank == 0:
        written = Path(runner.work_dir, _PARTIAL)
        written.write_text(path)
        _commit(written, written.with_name('last_checkpoint'))


def _commit(written: Path, target: Path) -> None:
    with written.open('r+b') as file:
        os.fsync(file.fileno())
    written.replace(target)
