"""Mixup and CutMix in the loader's workers, on uint8 images."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmengine import dist
from torch import Tensor
from torch.utils.data import get_worker_info

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import class_target, copy_element
from mmbatch.ops.buffer_pool import empty, empty_shared
from mmbatch.ops.checks import Size, describe
from mmbatch.ops.mixing.draw import MixDraw
from mmbatch.ops.mixing.images import mix_into
from mmbatch.ops.mixing.mixer import Mixer
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.ops.tokens.targets import TokenTargets
from mmbatch.plan.hashing import make_key
from mmbatch.registry import FUNCTIONS

_function_calls = itertools.count()


@dataclass(frozen=True)
class MixedMaps:
    """A mixed batch's label maps, for a model that wants another grid or temperature."""

    maps: list[Any]
    mix: MixDraw
    label_smoothing: float
    num_classes: int

    def targets(self, inputs: Tensor, label_size: Size, temperature: float) -> TokenTargets:
        """Those of the mixed images ``inputs``, on their device."""
        builder = Mixer(0.0, label_smoothing=self.label_smoothing, num_classes=self.num_classes)
        mix = replace(self.mix, device=inputs.device)
        targets = builder.token_targets(LabelMaps.stack(self.maps), mix, label_size, temperature)
        return targets if len(inputs) == len(self.maps) else targets.head(len(inputs))


class FastCollateTokenLabelMixup(Mixer):
    """A ``collate_fn`` that does what ``TokenLabelMixup`` does, with the arguments of ``Mixer``.

    It adds ``mode='half'``, which returns the first half of the batch, mixed with the second.
    Draws are keyed on the batch's place in the plan or, outside one, on the worker's seed.
    """

    target_of = staticmethod(class_target)

    def _finish_init(self) -> None:
        self.rank = dist.get_rank()  # A spawned worker has no process group to ask.
        self.calls = 0
        if get_worker_info() is None:
            self._enabled.share_memory_()

    @property
    def mixup_enabled(self) -> bool:
        """It lies in shared memory, as workers that persist would never see a change otherwise."""
        return bool(self._enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if not hasattr(self, '_enabled'):
            self._enabled = torch.empty((), dtype=torch.bool, device='cpu')
        self._enabled.fill_(bool(enabled))

    def __call__(self, samples: Sequence[object]) -> Any:
        """Collate and mix ``samples``, which are not changed.

        Samples of (uint8 CHW image, target) give (images, targets). Dicts of ``inputs`` and
        ``data_samples`` give such a dict, with the finished ``targets`` as well.
        """
        images, given = _read_samples(samples)
        kept = (len(images) + 1) // 2 if self.rule.mode == 'half' else len(images)
        shape = (kept, *images[0].shape)
        batch = empty(shape, torch.uint8) if get_worker_info() is None else empty_shared(shape)
        mix = self.draw(self._next_key(samples), len(images), batch)
        targets = self.build_targets(given, mix)
        mix_into(batch.numpy(), images, mix.blends)
        if kept < len(images):
            targets = targets[:kept].clone() if isinstance(targets, Tensor) else targets.head(kept)
        if not isinstance(samples[0], Mapping):
            return batch, targets
        copies = _with_scores(given, targets)
        if isinstance(targets, TokenTargets):
            # Not a key of the batch, which a model would get as an argument.
            maps = list(map(class_target, given))
            copies[0].mixed_maps = MixedMaps(maps, mix, self.label_smoothing, self.num_classes)
        return {'inputs': batch, 'data_samples': copies, 'targets': targets}

    def _next_key(self, samples: Sequence[object]) -> int:
        seed = () if self.seed is None else (self.seed,)
        if (planned := getattr(samples, 'key', None)) is not None:
            return make_key(planned, 'mix', *seed)
        self.calls += 1
        if (worker := get_worker_info()) is not None:
            return make_key(worker.seed, 'mix', *seed, self.rank, self.calls)
        return make_key(*seed or (torch.initial_seed(),), 'mix', self.rank, self.calls)


@FUNCTIONS.register_module()
def token_label_collate(samples: Sequence[object], **options: Any) -> Any:
    """``FastCollateTokenLabelMixup(**options)(samples)``, as a config's ``collate_fn`` needs it."""
    collate = FastCollateTokenLabelMixup(**options)
    collate.calls = next(_function_calls)
    return collate(samples)


def _read_samples(samples: Sequence[object]) -> tuple[list[np.ndarray], list[object]]:
    if not len(samples):
        raise InputError('There are no samples to collate.')
    pairs = [_read_sample(sample) for sample in samples]
    images = [np.asarray(image) for image, _ in pairs]
    kinds = {(image.shape, image.dtype): image for image in images}
    for image in kinds.values():
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] <= 4 < image.shape[0]:
            raise InputError(
                f'Mixing in the workers needs uint8 images (channels, H, W), but got '
                f'{describe(image)}. Normalise after collating, or use TokenLabelMixup.'
            )
    if len(kinds) > 1:
        (one, _), (other, _), *_ = kinds
        raise InputError(
            f'Mixing needs images of one shape, but got {one} and {other}. Resize or crop them in '
            'the pipeline.'
        )
    return images, [target for _, target in pairs]


def _read_sample(sample: object) -> tuple[object, object]:
    if isinstance(sample, Mapping) and {'inputs', 'data_samples'} <= sample.keys():
        return sample['inputs'], sample['data_samples']
    if isinstance(sample, (tuple, list)) and len(sample) == 2:
        return sample[0], sample[1]
    raise InputError(
        "A sample must be (image, target), or a dict of 'inputs' and 'data_samples', but got "
        f'{describe(sample)}.'
    )


def _with_scores(data_samples: Sequence[Any], targets: Tensor | TokenTargets) -> list[Any]:
    """Copies that hold the mixed label: mmpretrain ignores ``targets``, and reads ``gt_score``."""
    scores = targets.labels if isinstance(targets, TokenTargets) else targets
    copies = []
    for sample, score in zip(data_samples, scores, strict=False):
        copied = copy_element(sample)
        copied.pop('label_maps', None)
        copied.gt_score = score
        copies.append(copied)
    return copies
