"""What a checkpoint says of the run that saved it."""

from dataclasses import dataclass
from typing import Any

from mmbatch.engine.resume.reading import read_checkpoint
from mmbatch.engine.resume.run_state import KEY, fingerprint
from mmbatch.errors import InputError
from mmbatch.samplers.state import check_version, plan_changes


@dataclass(frozen=True)
class RecordedRun:
    """A run as it stood at a save.

    Attributes:
        steps: The steps that it had taken.
        state: The plan's state, as the loops store it.
    """

    path: str
    seed: int
    steps: int
    state: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> 'RecordedRun':
        stored = read_checkpoint(path)
        if KEY not in stored:
            raise InputError(
                f"{path} holds no plan: mmbatch's loops didn't save it, or it was stripped for "
                "publishing. Give one of the run's own checkpoints or, if its log has the seed, "
                'use --cfg-options randomness.seed=SEED.'
            )
        check_version(stored[KEY])
        return cls(path, int(stored['meta']['seed']), stored['meta']['iter'], stored[KEY])

    @property
    def world_size(self) -> int:
        return len(self.state['ranks']) or 1

    def check(self, loop: Any, epoch: int, step: int) -> None:
        """Refuse a config whose run is not this one. ``loop`` has just taken as many steps."""
        changes = plan_changes(self.state['fingerprint'], fingerprint(loop))
        stored = self.state['epoch'] * len(loop.feed) + self.state['step']
        if not changes and stored != epoch * len(loop.feed) + step:
            changes = '  the run changed its plan on the way, so its steps are numbered otherwise'
        if changes:
            raise InputError(
                f"The config's plan is not that of {self.path}:\n{changes}\nGive the config that "
                'the run saved in its work folder, and leave --world-size out.'
            )
