"""Mixup and CutMix in the loader's workers, on uint8 images."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine import dist
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from mmbatch.errors import InputError
from mmbatch.ops.label_maps import as_tensor
from mmbatch.ops.mix_images import mix_halves
from mmbatch.ops.mixer import Mixer
from mmbatch.ops.roi import describe
from mmbatch.ops.token_targets import TokenTargets
from mmbatch.plan.hashing import make_key
from mmbatch.registry import FUNCTIONS

_function_calls = itertools.count()


class FastCollateTokenLabelMixup(Mixer):
    """A ``collate_fn`` that does what ``TokenLabelMixup`` does, with the arguments of ``Mixer``.

    It adds ``mode='half'``, which returns the first half of the batch, mixed with the second.
    Draws are keyed on the batch's place in the plan or, outside one, on the worker's seed.
    """

    def _finish_init(self) -> None:
        self.rank = dist.get_rank()  # A spawned worker has no process group to ask.
        self.calls = 0

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Collate and mix ``samples``, which are not changed.

        Samples of (uint8 CHW image, target) give (images, targets). Dicts of ``inputs`` and
        ``data_samples`` give such a dict, with the finished ``targets`` as well.
        """
        images, given = _read_samples(samples)
        count, pairs = len(images), len(images) // 2
        kept = count - pairs if self.rule.mode == 'half' else count
        batch = default_collate(images[:kept])  # In a worker, straight into shared memory.
        mix = self.draw(self._next_key(samples), count, batch)
        targets = self.build_targets(given, mix)
        if kept == count:
            mix_halves(batch[:pairs], batch[count - pairs :], mix.blends)
        else:
            mix_halves(batch[:pairs], torch.stack(images[kept:]), mix.blends)
            compact = isinstance(targets, TokenTargets)
            targets = targets.head(kept) if compact else targets[:kept].clone()  # type: ignore
        if not isinstance(samples[0], Mapping):
            return batch, targets
        return {'inputs': batch, 'data_samples': _with_scores(given, targets), 'targets': targets}

    def _next_key(self, samples: Sequence[Any]) -> int:
        seed = () if self.seed is None else (self.seed,)
        if (planned := getattr(samples, 'key', None)) is not None:
            return make_key(planned, 'mix', *seed)
        self.calls += 1
        if (worker := get_worker_info()) is not None:
            return make_key(worker.seed, 'mix', *seed, self.rank, self.calls)
        return make_key(*seed or (torch.initial_seed(),), 'mix', self.rank, self.calls)


@FUNCTIONS.register_module()
def token_label_collate(samples: Sequence[Any], **options: Any) -> Any:
    """``FastCollateTokenLabelMixup(**options)(samples)``, as a config's ``collate_fn`` needs it."""
    collate = FastCollateTokenLabelMixup(**options)
    collate.calls = next(_function_calls)
    return collate(samples)


def _read_samples(samples: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    if not len(samples):
        raise InputError('There are no samples to collate.')
    images, targets = [], []
    for sample in samples:
        if isinstance(sample, Mapping) and {'inputs', 'data_samples'} <= sample.keys():
            sample = (sample['inputs'], sample['data_samples'])
        if not isinstance(sample, (tuple, list)) or len(sample) != 2:
            raise InputError(
                "A sample must be (image, target), or a dict of 'inputs' and 'data_samples', but "
                f'got {describe(sample)}.'
            )
        images.append(image := as_tensor('images', sample[0]))
        targets.append(sample[1])
        channels_last = image.ndim == 3 and image.shape[2] <= 4 < image.shape[0]
        if image.dtype != torch.uint8 or image.ndim != 3 or channels_last:
            raise InputError(
                f'Mixing in the workers needs uint8 images (channels, H, W), but got '
                f'{describe(image)}. Normalise after collating, or use TokenLabelMixup.'
            )
        if image.shape != images[0].shape:
            raise InputError(
                f'Mixing needs images of one shape, but got {tuple(images[0].shape)} and '
                f'{tuple(image.shape)}. Resize or crop them in the pipeline.'
            )
    return images, targets


def _with_scores(data_samples: Sequence[Any], targets: Tensor | TokenTargets) -> list[Any]:
    """Copies that hold the mixed label: mmpretrain ignores ``targets``, and reads ``gt_score``."""
    scores = targets.labels if isinstance(targets, TokenTargets) else targets
    copies = []
    for sample, score in zip(data_samples, scores, strict=False):
        copied = copy.copy(sample)
        # A data sample lists its fields in sets, which a plain copy would share.
        vars(copied).update({k: v.copy() for k, v in vars(sample).items() if isinstance(v, set)})
        copied.pop('label_maps', None)
        copied.gt_score = score
        copies.append(copied)
    return copies
