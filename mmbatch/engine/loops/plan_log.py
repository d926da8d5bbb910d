"""Sends the sources' shares and the scale to MMEngine's log and visualiser back ends."""

from typing import Any

import numpy as np
from mmengine.hooks import Hook, LoggerHook
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from mmbatch.engine.loops.loader import index_sampler
from mmbatch.engine.loops.model_parts import resizing_modules
from mmbatch.hosts.wrappers import source_name, transforms_with_a_memory
from mmbatch.plan.shares import Shares

_SHARE = 'train/share_'


class PlanLogHook(Hook):
    """``share_<source>`` covers this rank's batches since the last line of the log.

    ``scale_w`` and ``scale_h`` are those of the latest batch.
    """

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._feed: Any = None
        self._shares: Shares | None = None
        self._indices: list[int] = []
        self._resized: tuple[int, int] | None = None
        self._handles: list[Any] = []
        self._interval = 1
        self._warned = False

    def before_train(self, runner: Any) -> None:
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval = min(intervals, default=50)
        if resizing_modules(runner.model):
            modules = runner.model.modules()
            preprocessors = [m for m in modules if isinstance(m, BaseDataPreprocessor)]
            self._handles = [m.register_forward_hook(self._note_size) for m in preprocessors[:1]]

    def after_train(self, runner: Any) -> None:
        for handle in self._handles:
            handle.remove()

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        feed, batch = self.loop.feed, self.loop.batch
        if feed is not self._feed:
            self._introduce(runner, feed)
        if self._shares is not None:
            self._indices += batch
        # Each scalar's whole history is copied at an update, so update only for a line of the log.
        if (batch_idx + 1) % self._interval and batch_idx + 1 != len(feed):
            return
        if self._shares is not None:
            sources = self._shares.layout.source_of(np.array(self._indices))
            counts = np.bincount(sources, minlength=len(self._shares.layout.sizes))
            for source, count in enumerate(counts.tolist()):
                runner.message_hub.update_scalar(f'{_SHARE}{source}', count / len(sources))
            self._indices = []
        if scale := self._resized or batch.scale:
            runner.message_hub.update_scalars(
                {'train/scale_w': scale[0], 'train/scale_h': scale[1]}
            )

    def _note_size(self, module: Any, arguments: Any, output: Any) -> None:
        if isinstance(output, dict) and isinstance(inputs := output.get('inputs'), Tensor):
            self._resized = inputs.shape[-1], inputs.shape[-2]

    def _introduce(self, runner: Any, feed: Any) -> None:
        dataset, sampler = self.loop.dataloader.dataset, index_sampler(feed.plan)
        self._feed, self._indices = feed, []
        self._shares = sampler.shares if sampler and len(sampler.shares.layout.sizes) > 1 else None
        sizes = self._shares.layout.sizes.tolist() if self._shares else []
        scalars = runner.message_hub.log_scalars
        for name in [name for name in scalars if name.startswith(_SHARE)][len(sizes) :]:
            del scalars[name]
        if self._shares is not None:
            shares = self._shares.at(self.loop.batch.epoch)
            lines = [
                f'  share_{source}: {source_name(dataset, source)}, {size:,} samples, '
                f'{shares[source]:.1%}'
                for source, size in enumerate(sizes)
            ]
            runner.logger.info('\n'.join(['The sources and their planned shares:', *lines]))
        if not self._warned and (names := transforms_with_a_memory(dataset)):
            self._warned = True
            runner.logger.warning(
                f'{" and ".join(names)} mix in earlier samples, which a resume cannot replay. It '
                'will have the same indices and scales, but other pixels.'
            )
