"""Finds the checkpoint that a run goes on from, and the earlier files that are that run's."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from mmbatch.engine.checkpoint.index import (
    BEST,
    POINTER,
    CheckpointIndex,
    Entry,
    absolute,
    digest_of,
    lies_in,
)
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.errors import InputError

Meta = Mapping[str, object]


def find_last(ledger: CheckpointIndex, folders: list[str]) -> tuple[str, bool]:
    """The path of the run's newest sound checkpoint, and whether that is its last one.

    Args:
        folders: Where the run's hooks save now.
    """
    last = ledger.last or ''
    if '://' in last:
        return last, True
    entries = [entry for entry in ledger.entries if entry.series != BEST]
    listed = [number for number, entry in enumerate(entries) if entry.path == last]
    if last:
        entries = entries[: listed[-1] + 1] if listed else []
        if lies_in(last, ledger.work_dir):
            if digest_of(last, verify=True):
                return last, True
        elif not listed and (path := next(_unlisted_places(ledger, last, folders), None)):
            return path, True
    for entry in reversed(entries):
        for path in _places(entry.path, folders):
            if digest_of(path, verify=True) == entry.digest:
                return path, entry.path == last
    if last and not listed and (path := _unlisted_previous(last, folders)):
        return path, False
    raise InputError(
        f"Can't resume: the last checkpoint of {ledger.work_dir}, {last or 'which has no name'}, "
        "is cut short, gone or another run's, and no earlier one is known to be this run's. Name "
        f'one with --resume FILE or, to start afresh, delete {Path(ledger.work_dir, POINTER)}.'
    )


def entries_up_to(ledger: CheckpointIndex, path: str, folders: list[str]) -> list[Entry] | None:
    """The run's files as of the checkpoint ``path``, each where it is now. None if unlisted."""
    digest = None if '://' in path else digest_of(path)
    for number, entry in reversed(list(enumerate(ledger.entries))):
        if entry.digest == digest and (digest or entry.path == path):
            found = (_located(earlier, folders) for earlier in ledger.entries[: number + 1])
            return [earlier for earlier in found if earlier is not None]
    return None


def came_before(path: str, resumed: Meta) -> bool:
    """Whether an unlisted file that the resumed checkpoint remembers is still that file."""
    meta = meta_of(path)
    same_seed = 'time' in meta and meta.get('seed') == resumed.get('seed')
    return same_seed and str(meta['time']) <= str(resumed.get('time', ''))


def meta_of(path: str) -> Meta:
    try:
        return read_checkpoint(path).get('meta') or {}
    except InputError:
        return {}


def _located(entry: Entry, folders: list[str]) -> Entry | None:
    if entry.digest is None:
        return entry
    moved = (replace(entry, path=path) for path in _places(entry.path, folders))
    return next(filter(Entry.is_intact, moved), None)


def _places(path: str, folders: list[str]) -> list[str]:
    """Where a file is now if its folder has moved with the run, and last ``path`` itself."""
    *_, parent, name = '', *Path(path).parts
    # A filename_tmpl may name a subfolder.
    moved = [Path(folder, *tail) for tail in ([parent, name], [name]) for folder in folders]
    return [*(absolute(place) for place in moved if place.is_file()), path]


def _unlisted_places(ledger: CheckpointIndex, last: str, folders: list[str]) -> Iterator[str]:
    """For a pointer that MMEngine or an earlier release wrote, and that leads out of the folder."""
    for path in _places(last, folders):
        if _is_in_another_work_folder(ledger, path) or not digest_of(path, verify=True):
            continue
        is_where_it_saves = path == last and any(lies_in(path, folder) for folder in folders)
        if lies_in(path, ledger.work_dir) or is_where_it_saves or _has_its_log(ledger, path):
            yield path


def _unlisted_previous(last: str, folders: list[str]) -> str | None:
    """The latest sound file of the experiment whose name the damaged one begins with."""
    damaged = Path(_places(last, folders)[0])
    if not damaged.is_file() or not any(lies_in(str(damaged), folder) for folder in folders):
        return None
    with damaged.open('rb') as file:
        beginning = file.read(2**22)
    steps = {}
    for path in map(str, damaged.parent.glob(f'*{damaged.suffix}')):
        if not Path(path).name.startswith('best_') and digest_of(path, verify=True):
            meta = meta_of(path)
            if (name := meta.get('experiment_name')) and str(name).encode() in beginning:
                steps[path] = int(str(meta['iter']))
    return max(steps, key=steps.__getitem__, default=None)


def _is_in_another_work_folder(ledger: CheckpointIndex, path: str) -> bool:
    return not lies_in(path, ledger.work_dir) and Path(path).with_name(POINTER).exists()


def _has_its_log(ledger: CheckpointIndex, path: str) -> bool:
    """Whether the work folder has the checkpoint's logs, which are named by its run's start."""
    started = str(meta_of(path).get('experiment_name', ''))[-len('YYYYmmdd_HHMMSS') :]
    return bool(started) and os.path.isdir(os.path.join(ledger.work_dir, started))
