"""What a checkpoint says of the run that saved it."""

from dataclasses import dataclass

from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.checkpoint.run_state import KEY
from mmbatch.errors import InputError
from mmbatch.loading.loader import PlannedLoader, State
from mmbatch.samplers.state import check_version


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
    state: State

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

    def check(self, loader: PlannedLoader, epoch: int, step: int) -> None:
        """Refuse a config whose run is not this one. ``loader`` is at the same step."""
        changes = loader.changes_since(self.state)
        stored = self.state['epoch'] * len(loader) + self.state['step']
        if not changes and stored != epoch * len(loader) + step:
            changes = '  the run changed its plan on the way, so its steps are numbered otherwise'
        if changes:
            raise InputError(
                f"The config's plan is not that of {self.path}:\n{changes}\nGive the config that "
                'the run saved in its work folder, and leave --world-size out.'
            )
