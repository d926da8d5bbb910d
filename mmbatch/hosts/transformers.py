"""Lets transformers' Trainer train on a ``PlannedLoader``."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from mmbatch.context import BatchInfo, Training
from mmbatch.patching import replaced

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object
_FILE = 'mmbatch_loader.pt'


class Resumable(Protocol):
    def seek(self, epoch: int, step: int) -> None: ...
    def state_dict(self) -> Mapping[str, object]: ...
    def load_state_dict(self, state: Mapping[str, object]) -> None: ...


class PlannedTrainerMixin(_Trainer):
    """Goes before ``Trainer`` among a class's bases.

    Args:
        train_loader: A ``PlannedLoader``, whose state goes into each checkpoint.
    """

    def __init__(self, *args: object, train_loader: Resumable, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.train_loader = train_loader
        self._waiting: deque[BatchInfo] = deque()

    def train(self, *args: object, **kwargs: object) -> object:
        if hasattr(super(), 'get_resumed_dataloader'):
            return super().train(*args, **kwargs)
        # An older Trainer has no such method, and calls Accelerate's function itself.
        module = sys.modules['transformers.trainer']
        with replaced(module, 'skip_first_batches', self.get_resumed_dataloader):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Resumable:
        return self.train_loader

    def get_resumed_dataloader(self, dataloader: Resumable, num_batches: int) -> Resumable:
        dataloader.seek(int(self.state.epoch), num_batches)
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[object], *args: object) -> object:
        """Trainer takes all of an accumulation's batches before it trains on the first."""

        def noted() -> Iterator[object]:
            while (data := next(epoch_iterator, None)) is not None and Training.current:
                self._waiting.append(replace(Training.current))
                Training.current.scale_owed = False
                yield data

        self._waiting.clear()
        return super().get_batch_samples(noted(), *args)

    def training_step(self, *args: object, **kwargs: object) -> object:
        latest, Training.current = Training.current, self._waiting.popleft()
        try:
            loss = super().training_step(*args, **kwargs)
            Training.current.settle()
        finally:
            Training.current = latest
        return loss

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.train_loader.state_dict(), Path(output_dir, _FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and not self.args.ignore_data_skip and Path(checkpoint, _FILE).exists():
            self.train_loader.load_state_dict(
                torch.load(Path(checkpoint, _FILE), weights_only=True)
            )
