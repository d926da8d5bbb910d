"""SIGTERM, which a cluster sends before it takes the machine, ends the run at a step's end."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from mmengine import dist

#: One sum carries two counts: of signalled ranks in its low bits, and of those with news above.
_NEWS = 2**32
# The handlers that listeners have replaced.
_replaced: list[Callable[[int, FrameType | None], object] | int] = []


def _restore_in_child() -> None:
    # A metric's multiprocessing.Pool ends its processes with SIGTERM, and waits until they have.
    if _replaced:
        signal.signal(signal.SIGTERM, _replaced[0])
        _replaced.clear()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_restore_in_child)


class Preemption:
    """Ranks get the signal at different moments, or only one does. They must stop at one step.

    So they vote at every step. The vote travels while the step is computed.
    """

    def __init__(self) -> None:
        self._signalled = self._has_news = False
        self._vote: tuple[torch.Tensor, torch.distributed.Work] | None = None
        self._device = dist.get_comm_device() if dist.get_world_size() > 1 else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        _replaced.append(signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, _replaced.pop())

    def begin_step(self, has_news: bool) -> None:
        """Cast this rank's vote. ``has_news`` says that it has met a new damaged file."""
        self._has_news = has_news
        if self._device is not None:
            # A fill, as a copy from the host would wait for the device.
            votes = torch.full((1,), self._signalled + _NEWS * has_news, device=self._device)
            self._vote = votes, torch.distributed.all_reduce(votes, async_op=True)

    def end_step(self) -> tuple[bool, bool]:
        """Whether any rank has news, and whether the run must stop."""
        if self._vote is None:
            return self._has_news, self._signalled
        votes, work = self._vote
        work.wait()
        news, signals = divmod(int(votes.item()), _NEWS)
        return bool(news), bool(signals)

    def _note(self, *_: object) -> None:
        self._signalled = True
