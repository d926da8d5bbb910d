"""Lets transformers' Trainer train on a ``PlannedLoader``."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mmbatch.context import BatchInfo
from mmbatch.hosts.private_names import require_private_names
from mmbatch.patching import replaced

if TYPE_CHECKING:
    from mmbatch.loading.loader import PlannedLoader

    _Trainer = Any
else:
    _Trainer = object
_STATE_FILE = 'mmbatch_loader.pt'


class PlannedTrainerMixin(_Trainer):
    """Mixin that makes transformers' ``Trainer`` train on a ``PlannedLoader`` and resume exactly.

    List it before ``Trainer`` among the bases of your class. The loader sets the batch size and
    the workers for training, and its state is saved in each checkpoint.

    Args:
        *args: Passed on to ``Trainer``.
        train_loader: The loader to train on.
        **kwargs: Passed on to ``Trainer``.

    Example:
        >>> import mmbatch
        >>> def build_trainer(model, args, dataset):
        ...     import transformers
        ...
        ...     class Trainer(mmbatch.PlannedTrainerMixin, transformers.Trainer):
        ...         pass
        ...
        ...     sampler = mmbatch.MultiSourceSampler(dataset, 32, seed=0)
        ...     return Trainer(model, args, train_loader=mmbatch.PlannedLoader(dataset, sampler))
    """

    def __init__(self, *args: Any, train_loader: PlannedLoader, **kwargs: Any) -> None:
        require_private_names('PlannedTrainerMixin', self)
        super().__init__(*args, **kwargs)
        self.train_loader = train_loader
        self._waiting: deque[BatchInfo] = deque()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(super(), 'get_resumed_dataloader'):
            return super().train(*args, **kwargs)
        # An older Trainer has no such method, and calls Accelerate's function itself.
        module = sys.modules['transformers.trainer']
        with replaced(module, 'skip_first_batches', self.get_resumed_dataloader):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> PlannedLoader:
        return self.train_loader

    def get_resumed_dataloader(self, dataloader: PlannedLoader, num_batches: int) -> PlannedLoader:
        dataloader.seek(int(self.state.epoch), num_batches)
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[object], *args: Any) -> Any:
        """Remember each batch's step, as Trainer takes a whole accumulation before it trains."""

        def batches() -> Iterator[object]:
            for data in epoch_iterator:
                if (info := self.train_loader.batch_info) is not None:
                    self._waiting.append(replace(info))
                    info.needs_resize = False
                yield data

        self._waiting.clear()
        return super().get_batch_samples(batches(), *args)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loader, info = self.train_loader, self._waiting.popleft()
        latest, loader.batch_info = loader.batch_info, info
        try:
            loss = super().training_step(*args, **kwargs)
            info.check_resized()
        finally:
            loader.batch_info = latest
        return loss

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.train_loader.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        file = Path(checkpoint or '', _STATE_FILE)
        if checkpoint and not self.args.ignore_data_skip and file.exists():
            self.train_loader.load_state_dict(torch.load(file, weights_only=True))
