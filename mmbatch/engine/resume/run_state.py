"""The plan's state in a checkpoint: writing it, and finding from it where to go on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook

from mmbatch.engine.resume.rank_state import RankState, gather_rank_states
from mmbatch.errors import InputError
from mmbatch.hosts.wrappers import holders, spread_infos
from mmbatch.plan.batches import PLAN_VERSION
from mmbatch.samplers.state import RANKS, check_version, plan_changes

#: The checkpoint's key.
KEY = 'mmbatch'
# Stored fingerprints depend on this number.
_FILES_CHECKED = 64


class RunStateHook(Hook):
    """Adds the state to each checkpoint, and keeps that of a checkpoint that is loaded."""

    priority = 'LOWEST'

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.loaded: dict[str, Any] | None = None
        self._ranks: list[RankState] = []

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Wraps a save that all ranks take part in. Hooks see a save on rank 0 alone."""
        self._ranks = gather_rank_states(self.loop.runner)
        try:
            yield
        finally:
            self._ranks = []

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        epoch, step = self.loop.position
        if checkpoint['meta']['epoch'] > epoch:
            epoch, step = checkpoint['meta']['epoch'], 0
        checkpoint[KEY] = {
            'version': PLAN_VERSION,
            'seeds': self.loop.feed.plan.seeds,
            'epoch': epoch,
            'step': step,
            'validated': self.loop.validated,
            'fingerprint': fingerprint(self.loop),
            'ranks': self._ranks,
        }

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        self.loaded = checkpoint.get(KEY)

    def take_loaded(self) -> dict[str, Any] | None:
        """The state to resume from. A checkpoint that only gave its weights has none."""
        state, self.loaded = self.loaded, None
        if state is None or not self.loop.iter:
            return None
        check_version(state)
        return state


def fingerprint(loop: Any) -> dict[str, Any]:
    dataset = loop.dataloader.dataset
    return {
        'dataset size': len(dataset),
        'file names': _names_digest(dataset),
        **loop.feed.plan.fingerprint(),
    }


def plan_has_changed(loop: Any, state: dict[str, Any]) -> bool:
    """Whether it has, in a run that allows it. Otherwise a change is an error."""
    present = fingerprint(loop)
    if state['step'] in (0, len(loop.feed)):
        # Between epochs, nothing has been split among the ranks yet.
        present[RANKS] = state['fingerprint'].get(RANKS)
    if not (changes := plan_changes(state['fingerprint'], present)):
        return False
    message = f'The plan has changed since the checkpoint was saved:\n{changes}\n'
    if loop.on_plan_change == 'error':
        raise InputError(
            f'{message}Undo the change to go on exactly. To start the new plan from the next '
            'epoch, add --cfg-options train_cfg.on_plan_change=next_epoch'
        )
    loop.runner.logger.warning(f'{message}The new plan starts from the next epoch.')
    return True


def _names_digest(dataset: Any) -> str:
    """Tells a replaced or reordered dataset by some of its file names. Folders may move."""
    hashed = hashlib.sha256()
    for holder in holders(dataset):
        for info in spread_infos(holder, _FILES_CHECKED):
            hashed.update(os.fsencode(os.path.basename(str(info.get('img_path', '')))))
    return hashed.hexdigest()[:16]
