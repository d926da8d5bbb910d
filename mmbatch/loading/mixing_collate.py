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

Batch = tuple[Tensor, Tensor | TokenTargets] | dict[str, Any]
Sample = Sequence[Any] | Mapping[str, Any]

_function_calls = itertools.count()


@dataclass(frozen=True)
class MixedMaps:
    """The label maps of a mixed batch, so that a model can build the targets again.

    A model does that if it needs another token grid or temperature than the collate function used.
    """

    maps: list[Any]
    mix: MixDraw
    label_smoothing: float
    num_classes: int

    def targets(self, inputs: Tensor, label_size: Size, temperature: float) -> TokenTargets:
        """Build the targets of the mixed images ``inputs``, on their device."""
        builder = Mixer(0.0, label_smoothing=self.label_smoothing, num_classes=self.num_classes)
        mix = replace(self.mix, device=inputs.device)
        targets = builder.token_targets(LabelMaps.stack(self.maps), mix, label_size, temperature)
        return targets if len(inputs) == len(self.maps) else targets.head(len(inputs))


class FastCollateTokenLabelMixup(Mixer):
    """A ``collate_fn`` that applies Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019).

    It does what ``TokenLabelMixup`` does, but on uint8 images in the loader's workers. Sample i of
    B is mixed with sample B − 1 − i. It takes (C, H, W) images of one shape, and returns a uint8
    batch (B, C, H, W) with soft labels (B, num_classes), or with ``TokenTargets`` for label maps.

    Under a planned loader, the draws depend on the batch's step. Otherwise they depend on the
    worker's seed. Set the attribute ``mixup_enabled`` to False to stop the mixing.

    Args:
        mixup_alpha: Mixup draws λ from Beta(α, α). 0 turns Mixup off. Default: ``1.0``.
        cutmix_alpha: CutMix draws λ from Beta(α, α). 0 turns CutMix off. Default: ``0.0``.
        cutmix_minmax: The (low, high) fractions of each side that CutMix's patch covers. If set, it
            is used instead of ``cutmix_alpha``. Default: ``None``.
        prob: The probability of mixing a batch, a pair or a sample. Default: ``1.0``.
        switch_prob: The probability of CutMix if both methods are on. Default: ``0.5``.
        mode: Draw once for the ``'batch'``, for each ``'pair'``, or for each sample (``'elem'``).
            ``'half'`` returns only the first half of the batch, mixed with the second half.
            Default: ``'batch'``.
        correct_lam: Compute λ from the patch after it is clipped at the border. Default: ``True``.
        label_smoothing: The probability that is spread over all classes. None means 0.1, or 0 if a
            host's loss smooths the labels. Default: ``None``.
        num_classes: The number of classes. Default: ``1000``.
        label_size: The token grid, as an int or (rows, columns). Default: ``1``.
        patch_size: The size of a token in pixels, as an int or (height, width). Give it instead of
            ``label_size`` if the image size changes. Default: ``None``.
        seed: Seeds the draws. None means the run's seed. Default: ``None``.

    Example:
        >>> import torch
        >>> from mmbatch import FastCollateTokenLabelMixup
        >>> samples = [(torch.zeros(3, 8, 8, dtype=torch.uint8), label) for label in range(4)]
        >>> images, targets = FastCollateTokenLabelMixup(num_classes=10)(samples)
        >>> images.shape, targets.shape
        (torch.Size([4, 3, 8, 8]), torch.Size([4, 10]))
    """

    target_of = staticmethod(class_target)

    def _init_state(self) -> None:
        self._enabled = torch.empty((), dtype=torch.bool, device='cpu')
        if get_worker_info() is None:
            self._enabled.share_memory_()
        self.mixup_enabled = True
        self.rank = dist.get_rank()  # A spawned worker has no process group to ask.
        self.calls = 0

    @property
    def mixup_enabled(self) -> bool:
        """Whether to mix. The flag is in shared memory, so that persistent workers see a change."""
        return bool(self._enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._enabled.fill_(bool(enabled))

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        """Collate and mix ``samples``, without changing them.

        Samples of the form (image, target) give (images, targets). Dicts of ``inputs`` and
        ``data_samples`` give such a dict, which also holds the built ``targets``.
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
            # Store the maps in a sample, because a model gets each key of the batch as an argument.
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
def token_label_collate(samples: Sequence[Sample], **options: Any) -> Batch:
    """Collate and mix a batch. This is ``FastCollateTokenLabelMixup`` as a function, for configs.

    In a config, write ``collate_fn=dict(type='mmbatch.token_label_collate', num_classes=...)``.

    Args:
        samples: Pairs of a uint8 (C, H, W) image and its target, or dicts of ``inputs`` and
            ``data_samples``.
        **options: The arguments of ``FastCollateTokenLabelMixup``.

    Returns:
        (images, targets) for pairs. For dicts, a dict of ``inputs``, ``data_samples`` and
        ``targets``.

    Example:
        >>> import torch
        >>> from mmbatch import token_label_collate
        >>> samples = [(torch.zeros(3, 8, 8, dtype=torch.uint8), label) for label in range(4)]
        >>> images, targets = token_label_collate(samples, cutmix_alpha=1.0, num_classes=10)
        >>> targets.shape
        torch.Size([4, 10])
    """
    collate = FastCollateTokenLabelMixup(**options)
    collate.calls = next(_function_calls)
    return collate(samples)


def _read_samples(samples: Sequence[object]) -> tuple[list[np.ndarray], list[object]]:
    if not len(samples):
        raise InputError('There are no samples to collate.')
    pairs = [_read_sample(sample) for sample in samples]
    images = [np.asarray(image) for image, _ in pairs]
    distinct = {(image.shape, image.dtype): image for image in images}
    for image in distinct.values():
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] <= 4 < image.shape[0]:
            raise InputError(
                f'Mixing in the workers needs uint8 images (channels, H, W), but got '
                f'{describe(image)}. Normalise after collating, or use TokenLabelMixup.'
            )
    if len(distinct) > 1:
        (first, _), (second, _), *_ = distinct
        raise InputError(
            f'Mixing needs images of one shape, but got {first} and {second}. Resize or crop them '
            'in the pipeline.'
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
    """Return copies with the mixed label in ``gt_score``, which is where mmpretrain reads it."""
    scores = targets.labels if isinstance(targets, TokenTargets) else targets
    copies = []
    for sample, score in zip(data_samples, scores, strict=False):
        copied = copy_element(sample)
        copied.pop('label_maps', None)
        copied.gt_score = score
        copies.append(copied)
    return copies
