"""Stops all ranks at the end of the same step when a cluster sends SIGTERM to any of them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from mmengine import dist

#: One all-reduce carries two counts. The bits below this value count the ranks that got SIGTERM,
#: and the bits above count the ranks that met a new damaged file.
_DAMAGE_VOTE = 2**32
# The SIGTERM handlers that ``Preemption.listening`` has replaced.
_previous_handlers: list[Callable[[int, FrameType | None], object] | int] = []


def _restore_in_child() -> None:
    # A metric's multiprocessing.Pool ends its processes with SIGTERM, and waits until they have.
    if _previous_handlers:
        signal.signal(signal.SIGTERM, _previous_handlers[0])
        _previous_handlers.clear()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_restore_in_child)


class Preemption:
    """Lets the ranks agree on when to stop, and on when to share their damaged files.

    Ranks get the signal at different moments, or only one gets it. So they vote at every step, in
    an all-reduce that runs while the step is computed.
    """

    def __init__(self) -> None:
        self._signalled = self._has_new_damage = False
        self._vote: tuple[torch.Tensor, torch.distributed.Work] | None = None
        self._device = dist.get_comm_device() if dist.get_world_size() > 1 else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        _previous_handlers.append(signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, _previous_handlers.pop())

    def begin_step(self, has_new_damage: bool) -> None:
        """Cast this rank's vote. ``has_new_damage`` says that its batch had a new damaged file."""
        self._has_new_damage = has_new_damage
        if self._device is not None:
            # Fill the tensor on the device, as a copy from the CPU would wait for the device.
            votes = torch.full(
                (1,), self._signalled + _DAMAGE_VOTE * has_new_damage, device=self._device
            )
            self._vote = votes, torch.distributed.all_reduce(votes, async_op=True)

    def end_step(self) -> tuple[bool, bool]:
        """Return whether any rank met a new damaged file, and whether the run must stop."""
        if self._vote is None:
            return self._has_new_damage, self._signalled
        votes, work = self._vote
        work.wait()
        damaged, signals = divmod(int(votes.item()), _DAMAGE_VOTE)
        return bool(damaged), bool(signals)

    def _on_sigterm(self, *_: object) -> None:
        self._signalled = True
