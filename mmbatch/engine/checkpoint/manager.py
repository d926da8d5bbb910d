"""Chooses the checkpoint file that a run resumes from, and writes the run's new files.

A file's name doesn't say which run wrote it: folders are renamed and copied, and runs share them.
So each work folder has an index of the checkpoints that its run has written. A run removes a file,
or falls back to it, only if its content still matches the index.
"""

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mmengine import dist
from mmengine.fileio import LocalBackend, get_file_backend
from mmengine.runner import Runner

from mmbatch.distributed import on_rank_0
from mmbatch.engine.checkpoint.folders import lock_work_dir, output_folders, take_out_dir
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import has_train_loop, is_resuming
from mmbatch.storage.atomic import atomic_write
from mmbatch.storage.folder_lock import FolderLock, wait_for_stopping_holder

#: The file that holds the path of the last checkpoint.
POINTER = 'last_checkpoint'
#: The name of a checkpoint, and the suffix of any other file, while it is being written.
PARTIAL = '.partial'
#: The series of the best checkpoints, which hold no optimiser.
BEST = 'best'
_INDEX_FILE = '.checkpoints.json'


@dataclass(frozen=True)
class Entry:
    """One checkpoint file.

    Attributes:
        path: An absolute path or a URL.
        digest: The result of ``digest_of``. None in an object store, where files aren't read back.
        series: The ``filename_tmpl`` of the hook that may remove it, ``BEST``, or empty.
    """

    path: str
    digest: str | None
    series: str

    def is_intact(self) -> bool:
        return self.digest is None or self.digest == digest_of(self.path)


@dataclass
class CheckpointIndex:
    """The content of a work folder's ``.checkpoints.json`` and ``last_checkpoint``.

    Attributes:
        entries: The run's checkpoints, the oldest first.
        last: The path that ``read`` found in ``last_checkpoint``, or None without that file.
        written_in: The path that the work folder had when the index was written.
    """

    work_dir: str
    entries: list[Entry]
    last: str | None = None
    written_in: str = ''

    @classmethod
    def read(cls, work_dir: str) -> 'CheckpointIndex':
        """Read both files. If the work folder has moved, the paths inside it move too."""
        old_dir, entries, last = work_dir, [], None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(Path(work_dir, _INDEX_FILE).read_bytes())
            old_dir, entries = stored['work_dir'], [Entry(**e) for e in stored['checkpoints']]

        def moved(path: str) -> str:
            if not is_inside(path, old_dir):
                return path
            return str(Path(work_dir, Path(path).relative_to(old_dir)))

        with suppress(FileNotFoundError):
            text = os.fsdecode(Path(work_dir, POINTER).read_bytes()).strip().strip('\0')
            last = text and moved(absolute(text))
        return cls(work_dir, [replace(e, path=moved(e.path)) for e in entries], last, old_dir)

    def write(self) -> None:
        stored = {'work_dir': self.work_dir, 'checkpoints': list(map(asdict, self.entries))}
        self._write(_INDEX_FILE, json.dumps(stored, indent=1))

    def point_to(self, path: str) -> None:
        """Write ``last_checkpoint``. MMEngine reads it too, so it holds nothing but the path."""
        self._write(POINTER, path)

    def _write(self, name: str, text: str) -> None:
        with atomic_write(Path(self.work_dir, name), name + PARTIAL) as partial:
            partial.write_bytes(os.fsencode(text))


def digest_of(path: str | Path, verify: bool = False) -> str:
    """Return a hash of the checksums in a checkpoint's archive, or '' if it is damaged or gone.

    Args:
        verify: Also read the whole file, and compare it with those checksums.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            sums = [(member.CRC, member.file_size) for member in archive.infolist()]
            # torch can be told to write no checksums.
            if verify and archive.infolist()[0].CRC and archive.testzip() is not None:
                return ''
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile, EOFError, zlib.error):
        return ''
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:32]


def absolute(path: str | Path) -> str:
    return str(path) if '://' in str(path) else os.path.abspath(os.path.expanduser(path))


def is_inside(path: str, folder: str) -> bool:
    return Path(absolute(path)).is_relative_to(absolute(folder))


class CheckpointManager:
    """Keeps track of which checkpoint files belong to a run.

    Attributes:
        index: The run's files. It has entries on rank 0 alone.
    """

    def __init__(self, work_dir: str) -> None:
        self.index = CheckpointIndex(work_dir, [])
        self._resumed_path: str | None = None
        self._resumed_is_indexed = False
        self._loaded_meta: dict[str, object] = {}
        self._locks: list[FolderLock | None] = []
        self._has_chosen = self._has_started = False
        self._replaced_index: CheckpointIndex | None = None

    @contextmanager
    def running(self, runner: Runner) -> Iterator[None]:
        """Lock the run's folders, and make it the run that a bare ``--resume`` continues there.

        A resume that is refused before its first step leaves them to their earlier run. All ranks
        must enter this context, which may be nested.
        """
        if not self._locks:
            self._locks.append(lock_work_dir(runner.work_dir))
        try:
            if not self._has_started:
                self.choose_checkpoint(runner)
                failure = f"Can't start the run in {runner.work_dir}: {{}}."
                on_rank_0(lambda: self._start(runner), failure)
                self._has_started = True
            yield
        except InputError:
            first = self._loaded_meta.get('iter')
            has_trained = has_train_loop(runner) and runner.iter not in (0, first)
            if (earlier := self._replaced_index) and earlier.last and not has_trained:
                with suppress(OSError):
                    earlier.write()
                    earlier.point_to(earlier.last)
            raise
        finally:
            self._replaced_index = None
            self._locks.clear()

    def announce_stop(self) -> None:
        """Let the next job wait for this run's last save, where it would be refused."""
        for lock in filter(None, self._locks):
            lock.name_holder(is_stopping=True)

    def choose_checkpoint(self, runner: Runner) -> None:
        """Tell a resuming Runner which file to load. All ranks call this before it loads one."""
        if is_resuming(runner) and not runner._has_loaded and not self._has_chosen:
            self._has_chosen = True
            failure = f"Can't resume in {runner.work_dir}: {{}}."
            path = on_rank_0(lambda: self._choose(runner, runner._load_from), failure)
            runner._load_from = self._resumed_path = path

    def record_loaded(self, checkpoint: Mapping[str, Any]) -> None:
        """Remember which run and step the loaded checkpoint comes from."""
        meta = checkpoint.get('meta') or {}
        keys = ('experiment_name', 'seed', 'time', 'iter')
        self._loaded_meta = {key: meta.get(key) for key in keys}

    def adopt(self, folder: str, remembered: dict[str, str], last: str | None) -> None:
        """Index the files that a checkpoint of MMEngine or the first release knows only by name.

        Args:
            folder: The folder of those files. They count as the run's only if the resumed
                checkpoint is in it too.
            remembered: The series of each path, the oldest first.
            last: The checkpoint's own path, for a script that has called ``Runner.resume``.
        """
        loaded = self._loaded_meta
        if self._resumed_is_indexed or not loaded or not dist.is_main_process():
            return
        resumed = self._resumed_path and absolute(self._resumed_path)
        if resumed is None and last and loaded.items() <= _read_meta(last).items():
            resumed = last
        if resumed is None or not is_inside(resumed, folder):
            return
        found = [
            Entry(path, None if '://' in path else digest_of(path), series)
            for path, series in remembered.items()
            if path == resumed or '://' in path or _is_earlier_save(_read_meta(path), loaded)
        ]
        paths = {entry.path for entry in found}
        self.index.entries = found + [e for e in self.index.entries if e.path not in paths]

    def write(self, runner: Runner, path: str, series: str, options: dict[str, object]) -> None:
        """Write a checkpoint on this rank, whole or not at all, and add it to the index."""
        folder, name = os.path.split(path)
        index, backend = self.index, options.get('backend_args')
        self._replaced_index = None
        others = [entry for entry in index.entries if entry.path != path]
        if isinstance(get_file_backend(folder, backend_args=backend), LocalBackend):
            with atomic_write(Path(path), PARTIAL) as partial:
                runner.save_checkpoint(folder, PARTIAL, **options)
                entry = Entry(path, digest_of(partial), series)
                # A kill may leave the old file or the new one at this path, so index both.
                replace(index, entries=[*(e for e in index.entries if e != entry), entry]).write()
        else:
            # An object store shows a file only once its upload is complete.
            runner.save_checkpoint(folder, name, **options)
            entry = Entry(path, None, series)
            replace(index, entries=[*others, entry]).write()
        index.entries = [*others, entry]
        if series != BEST:
            index.point_to(path)

    def _choose(self, runner: Runner, requested: str | None) -> str | None:
        wait_for_stopping_holder(runner.work_dir)  # A host's script takes the lock only later.
        stored = CheckpointIndex.read(runner.work_dir)
        folders = list(output_folders(runner)) or [runner.work_dir]
        path = requested
        if path is None:
            if stored.last is None:
                return None
            path, is_last = _find_newest(stored, folders)
            if not is_last:
                runner.logger.warning(
                    f'The last checkpoint, {stored.last or "which has no name"}, is cut short, '
                    f"gone or another run's. The run goes on from its previous one, {path}."
                )
        entries = _entries_up_to(stored, absolute(path), folders)
        self._resumed_is_indexed = entries is not None
        if entries is None and Path(absolute(path)).is_file():
            entries = [Entry(absolute(path), digest_of(absolute(path)), '')]
        self.index.entries = entries or []
        return path

    def _start(self, runner: Runner) -> None:
        work_dir, folders = runner.work_dir, output_folders(runner)
        stored = CheckpointIndex.read(work_dir)
        resumed = self._resumed_path and absolute(self._resumed_path)
        for folder, hook in folders.items():
            if folder != work_dir:
                is_resumed = bool(resumed and is_inside(resumed, folder))
                lock = take_out_dir(absolute(folder), hook, work_dir, stored.written_in, is_resumed)
                self._locks.append(lock)
        if not self._locks[0]:
            runner.logger.info(f"{work_dir} can't be locked, so a second job is not kept out.")
        if resumed and ('://' in resumed or digest_of(resumed)):
            # The run's own files that no index lists are found by `adopt`, also after a kill.
            is_own = any(is_inside(resumed, folder) for folder in [work_dir, *folders])
            is_listed = self._resumed_is_indexed or not is_own
            (self.index if is_listed else CheckpointIndex(work_dir, [])).write()
            self.index.point_to(resumed)
            self._replaced_index = stored
        # A script may have called Runner.resume. Reading runner.iter would build a missing loop.
        elif not resumed and not (has_train_loop(runner) and runner.iter):
            forget_last_checkpoint(runner)


def forget_last_checkpoint(runner: Runner) -> None:
    """Keep a bare ``--resume`` of a new run from taking the folder's earlier run."""
    stored = CheckpointIndex.read(runner.work_dir)
    Path(runner.work_dir, POINTER).unlink(missing_ok=True)
    if last := stored.last or next((e.path for e in stored.entries[::-1] if e.series != BEST), ''):
        runner.logger.warning(
            "This run starts from its beginning, and may overwrite the checkpoints of the folder's "
            f'earlier run. To go on with that run, stop this one and use --resume {last}'
        )


def _find_newest(index: CheckpointIndex, folders: list[str]) -> tuple[str, bool]:
    """Return the run's newest undamaged checkpoint, and whether it is the last one saved."""
    last = index.last or ''
    if '://' in last:
        return last, True
    entries = [entry for entry in index.entries if entry.series != BEST]
    if last:
        matches = [number for number, entry in enumerate(entries) if entry.path == last]
        entries = entries[: matches[-1] + 1] if matches else []
        if is_inside(last, index.work_dir):
            if digest_of(last, verify=True):
                return last, True
        elif not matches and (path := next(_unindexed_paths(index.work_dir, last, folders), None)):
            return path, True
    for entry in reversed(entries):
        for path in _possible_paths(entry.path, folders):
            if digest_of(path, verify=True) == entry.digest:
                return path, entry.path == last
    raise InputError(
        f"Can't resume: the last checkpoint of {index.work_dir}, {last or 'which has no name'}, "
        "is cut short, gone or another run's, and no earlier one is known to be this run's. Name "
        f'one with --resume FILE or, to start afresh, delete {Path(index.work_dir, POINTER)}.'
    )


def _entries_up_to(index: CheckpointIndex, path: str, folders: list[str]) -> list[Entry] | None:
    """Return the run's files up to the checkpoint ``path``, or None if that is not indexed."""
    digest = None if '://' in path else digest_of(path)
    for number, entry in reversed(list(enumerate(index.entries))):
        if entry.digest == digest and (digest or entry.path == path):
            found = (_locate(earlier, folders) for earlier in index.entries[: number + 1])
            return [earlier for earlier in found if earlier is not None]
    return None


def _locate(entry: Entry, folders: list[str]) -> Entry | None:
    """Return the entry with its file's present path, or None if the file is gone or changed."""
    if entry.digest is None:
        return entry
    moved = (replace(entry, path=path) for path in _possible_paths(entry.path, folders))
    return next(filter(Entry.is_intact, moved), None)


def _possible_paths(path: str, folders: list[str]) -> list[str]:
    """Return the paths that a file may have after its run was moved, and then ``path`` itself."""
    *_, parent, name = '', *Path(path).parts
    # A filename_tmpl may name a subfolder.
    moved = [Path(folder, *tail) for tail in ([parent, name], [name]) for folder in folders]
    return [*(absolute(place) for place in moved if place.is_file()), path]


def _unindexed_paths(work_dir: str, last: str, folders: list[str]) -> Iterator[str]:
    """Yield the files that ``last`` may mean, if it is not indexed and not in the work folder.

    MMEngine and the first release wrote no index. The folder may since have been moved or copied,
    and ``last`` may now be a file of another run.
    """
    for path in _possible_paths(last, folders):
        is_in_work_dir = is_inside(path, work_dir)
        is_in_other_work_dir = not is_in_work_dir and Path(path).with_name(POINTER).exists()
        if is_in_other_work_dir or not digest_of(path, verify=True):
            continue
        is_in_out_dir = path == last and any(is_inside(path, folder) for folder in folders)
        if is_in_work_dir or is_in_out_dir or _has_logs_of(work_dir, path):
            yield path


def _has_logs_of(work_dir: str, path: str) -> bool:
    """Return whether the folder holds the logs of the run that saved the checkpoint ``path``."""
    # The log folder is named by the run's start time, with which the experiment's name ends.
    started = str(_read_meta(path).get('experiment_name', ''))[-len('YYYYmmdd_HHMMSS') :]
    return bool(started) and os.path.isdir(os.path.join(work_dir, started))


def _is_earlier_save(meta: Mapping[str, object], resumed: Mapping[str, object]) -> bool:
    """Return whether a checkpoint has the resumed one's seed, and was saved no later."""
    same_seed = 'time' in meta and meta.get('seed') == resumed.get('seed')
    return same_seed and str(meta['time']) <= str(resumed.get('time', ''))


def _read_meta(path: str) -> Mapping[str, object]:
    try:
        return read_checkpoint(path).get('meta') or {}
    except InputError:
        return {}
