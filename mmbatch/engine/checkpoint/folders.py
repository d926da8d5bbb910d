"""Makes a run the only one that writes to its work folder, and to its folder in an ``out_dir``."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.fileio import FileClient, get_file_backend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmbatch.distributed import on_rank_0
from mmbatch.errors import InputError
from mmbatch.storage.folder_lock import FolderLock, lock_folder

#: The file, beside the checkpoints in an ``out_dir``, that holds the path of their work folder.
_OWNER_FILE = '.work_dir'


def lock_work_dir(work_dir: str) -> FolderLock | None:
    """Lock the folder on rank 0, or refuse on all ranks. All ranks must call this."""
    locks: list[FolderLock | None] = []
    on_rank_0(
        lambda: locks.append(lock_folder(work_dir)),
        f"Can't write to the work folder {work_dir}: {{}}. Give another --work-dir. To resume "
        'there from a checkpoint in this one, add --resume FILE.',
    )
    return locks.pop() if locks else None


@contextmanager
def explain_deleted_work_dir(runner: Runner) -> Iterator[None]:
    """Say so if a run fails because its work folder is gone."""
    try:
        yield
    except OSError as error:
        # A save makes the work folder again, but not the log's folder in it.
        if isinstance(error, InputError) or os.path.isdir(runner.log_dir):
            raise
        raise InputError(
            f'The work folder {runner.work_dir}, or the folder of the log in it, was deleted or '
            'moved during the run. If its checkpoints are still somewhere, go on with '
            '--work-dir FOLDER --resume.'
        ) from error


def output_folders(runner: Runner) -> dict[str, CheckpointHook]:
    """Return the folders where the hooks will save. Hooks know these only when training begins."""
    work_dir, folders = runner.work_dir, {}
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            if hook.out_dir in (None, work_dir):
                folders[work_dir] = hook
            elif hasattr(hook, 'file_backend'):  # Its before_train has added the name.
                folders[hook.out_dir] = hook
            else:
                folders[f'{str(hook.out_dir).rstrip("/")}/{Path(work_dir).name}'] = hook
    return folders


def take_out_dir(
    folder: str, hook: CheckpointHook, work_dir: str, moved_from: str, resumes_from_it: bool
) -> FolderLock | None:
    """Record that a folder in an ``out_dir`` is this work folder's, unless it is another's.

    MMEngine names that folder by the last part of the work folder's path, which runs may share.

    Args:
        moved_from: The path that the work folder had when it last listed its checkpoints.
        resumes_from_it: Whether the run resumes from a checkpoint in ``folder``.
    """
    if hook.file_client_args is None:
        backend = get_file_backend(folder, backend_args=hook.backend_args)
    else:
        backend = FileClient.infer_client(hook.file_client_args, folder)
    is_local = backend.name in ('LocalBackend', 'HardDiskBackend')
    lock = lock_folder(folder) if is_local else None
    path = f'{folder}/{_OWNER_FILE}'
    owner = os.fsdecode(bytes(backend.get(path))) if backend.isfile(path) else ''
    if os.path.isdir(owner):
        is_ours = os.path.samefile(owner, work_dir)
    else:  # That folder has moved, has been deleted, or is on another machine.
        is_ours = owner in ('', moved_from) or resumes_from_it
    if not is_ours:
        raise InputError(
            f'{folder} holds the checkpoints of the work folder {owner}, which this run would '
            "overwrite. Give this run's work folder another name, or another out_dir. If those "
            f'checkpoints may be overwritten, delete {path}.'
        )
    if owner != work_dir:
        backend.put(os.fsencode(work_dir), path)
    return lock
