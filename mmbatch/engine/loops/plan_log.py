"""Logs the sources' shares, the scale, the swapped transforms and the image cache of a run."""

import numpy as np
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import Runner

from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.wrappers import source_name
from mmbatch.loading.loader import PlannedLoader
from mmbatch.plan.shares import Shares
from mmbatch.tracing.dataset import swap_reasons, untested_classes
from mmbatch.tracing.transforms import NOT_LISTED

_SHARE = 'train/share_'


class PlanLogHook(Hook):
    """Hook that sends the shares and the scale to MMEngine's log and visualiser back ends.

    ``share_<source>`` and ``cache_hit_rate`` cover this rank's batches since the last line of the
    log. ``scale_w`` and ``scale_h`` are the size of the latest batch.
    """

    def __init__(self) -> None:
        self._loader: PlannedLoader | None = None
        self._shares: Shares | None = None
        self._keys: list[str] = []
        self._indices: list[int] = []
        self._interval, self._steps = 1, 0
        self._swapped: dict[str, str | None] | None = None
        self._warned = self._has_logged_cap = False

    def before_train(self, runner: Runner) -> None:
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval = min(intervals, default=50)

    def after_train_iter(self, runner: Runner, batch_idx: int, *_: object, **__: object) -> None:
        loader, batch = runner.train_dataloader, runner.train_loop.batch_info
        if loader is not self._loader:
            self._log_sources(runner, loader, batch.step.epoch)
        if loader.speed_settings.swap and not (batch.step.step and self._swapped is not None):
            self._log_swaps(runner, loader.dataset)
        if self._shares is not None:
            self._indices += batch.indices
        # An update copies the scalar's whole history, so update only when a line is logged.
        if (batch_idx + 1) % self._interval and batch_idx + 1 != self._steps:
            return
        if self._shares is not None:
            sources = self._shares.layout.source_of(np.array(self._indices))
            counts = np.bincount(sources, minlength=len(self._shares.layout.sizes))
            for key, count in zip(self._keys, counts.tolist(), strict=True):
                if 'time' in key or 'loss' in key:  # The log would average it over past lines.
                    runner.message_hub.log_scalars.pop(_SHARE + key, None)
                runner.message_hub.update_scalar(_SHARE + key, count / len(sources))
            self._indices = []
        if (rate := loader.image_cache.take_hit_rate()) is not None:
            runner.message_hub.update_scalar('train/cache_hit_rate', rate)
            if not self._has_logged_cap:  # By now the other ranks have added their shares.
                self._has_logged_cap = True
                runner.logger.info(loader.image_cache.describe())
        if scale := batch.resized_to or batch.step.scale:
            runner.message_hub.update_scalars(
                {'train/scale_w': scale[0], 'train/scale_h': scale[1]}
            )

    def _log_swaps(self, runner: Runner, dataset: object) -> None:
        """Log the table again whenever it changes, as a hook may switch the pipeline."""
        reasons = swap_reasons(dataset)
        if has_known_transform := any(reason != NOT_LISTED for reason in reasons.values()):
            reasons |= untested_classes(dataset)
        if has_known_transform and reasons != self._swapped:
            lines = ["The pipeline's transforms (--no-swap leaves all alone):"]
            for name, reason in reasons.items():
                lines.append(f'  {name:<42} {"left alone" if reason else "swapped"}')
                lines += [f'      {reason}'] if reason else []
            runner.logger.info('\n'.join(lines))
        self._swapped = reasons

    def _log_sources(self, runner: Runner, loader: PlannedLoader, epoch: int) -> None:
        shares = loader.sampler.shares
        self._loader, self._steps, self._indices = loader, len(loader), []
        self._shares = shares if shares and len(shares.layout.sizes) > 1 else None
        names = given_names(loader.dataset) if self._shares else []
        self._keys = [name or str(source) for source, name in enumerate(names)]
        scalars = runner.message_hub.log_scalars
        for name in [name for name in scalars if name.startswith(_SHARE)]:
            if name.removeprefix(_SHARE) not in self._keys:
                del scalars[name]
        if self._shares is not None:
            lines = [
                f'  share_{self._keys[source]}: {source_name(loader.dataset, source)}, '
                f'{self._shares.layout.sizes[source]:,} samples, {share:.1%}'
                for source, share in enumerate(self._shares.at(epoch))
            ]
            runner.logger.info('\n'.join(['The sources and their planned shares:', *lines]))
        if not self._warned and (cached := loader.planned_dataset.unreplayable_transforms()):
            self._warned = True
            runner.logger.warning(
                f'{" and ".join(cached)} mix in earlier samples, which a resume cannot replay. It '
                'will have the same indices and scales, but other pixels.'
            )
