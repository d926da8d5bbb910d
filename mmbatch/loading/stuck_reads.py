"""Tells from a thread's call stack whether it waits for a batch, and for which file.

Nothing is recorded while a run is well, and the answer is as good for a user's own dataset.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from mmengine.logging import print_log
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mmbatch.loading.damaged_files import image_paths_in

#: The variables in which mmbatch, mmcv and MMEngine's back ends keep a key that has no suffix.
_PATH_VARIABLES = ('filepath', 'filename', 'path')
_STILL_SECONDS = 0.2


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def waiting_for_batch(frame: FrameType | None) -> FrameType | None:
    """Return the call of a ``DataLoader``'s ``__next__`` that ``frame`` is in, if there is one."""
    code = _BaseDataLoaderIter.__next__.__code__
    return next((one for one in _outwards(frame) if one.f_code is code), None)


def log_stuck_file() -> None:
    """Log the file that this process's main thread waits for, if it stands still in a sample."""
    before = main_frame()
    time.sleep(_STILL_SECONDS)
    if main_frame() is not before:
        return
    for frame in _outwards(before):
        if frame.f_globals.get('__name__') == 'torch.utils.data._utils.fetch':
            break
    else:
        return
    if path := next(_paths_in(before, frame), None):
        print_log(f'The read of {path} has not returned.', 'current', logging.ERROR)


def _paths_in(innermost: FrameType | None, end: FrameType) -> Iterator[str]:
    for frame in _outwards(innermost):
        if frame is end:
            return
        yield from image_paths_in(frame)
        if str(frame.f_globals.get('__name__')).startswith(('mmbatch.', 'mmcv.', 'mmengine.')):
            named = map(frame.f_locals.get, _PATH_VARIABLES)
            yield from (path for path in named if isinstance(path, str))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    return (one for one, _ in (traceback.walk_stack(frame) if frame else ()))
