"""The base class of Mixup and CutMix, in the training step and in the loader's workers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmbatch.errors import InputError, check_int, check_number, check_seed
from mmbatch.ops.checks import Size, check_grid, describe
from mmbatch.ops.devices import at_least_float32, move, softmax
from mmbatch.ops.mixing.draw import UNMIXED, MixDraw, MixRule, common_blend
from mmbatch.ops.mixing.images import partner_shares
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.tokens.label_maps import LabelMaps, as_tensor, boxes_in_cells, stack_targets
from mmbatch.ops.tokens.pooling import crop_logits, full_maps, has_few_classes, token_probabilities
from mmbatch.ops.tokens.targets import TokenTargets, blend, label_targets, smooth

#: The largest number of classes whose ids each float dtype represents exactly.
_EXACT_IDS = {torch.bfloat16: 2**8 + 1, torch.float16: 2**11 + 1}


class Mixer:
    """Draws how a batch is mixed, and builds the matching targets.

    ``TokenLabelMixup`` and ``FastCollateTokenLabelMixup`` describe the arguments.
    """

    #: Returns a sample's target, if the targets are given as a list of samples.
    target_of = staticmethod(lambda sample: sample)

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        cutmix_minmax: Sequence[float] | None = None,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        mode: str = 'batch',
        correct_lam: bool = True,
        label_smoothing: float | None = None,
        num_classes: int = 1000,
        label_size: Size = 1,
        *,
        patch_size: Size | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.rule = MixRule(
            mixup_alpha, cutmix_alpha, cutmix_minmax, prob, switch_prob, mode, correct_lam
        )
        self.given_smoothing = label_smoothing
        smoothing = 0.1 if label_smoothing is None else label_smoothing
        self.label_smoothing = check_number('label_smoothing', smoothing, 0, 1)
        self.num_classes = check_int('num_classes', num_classes, 1, 2**24)
        self.label_size = label_size
        self.patch_size = None if patch_size is None else check_grid('patch_size', patch_size)
        if check_grid('label_size', label_size) != (1, 1) and self.patch_size:
            raise InputError(
                f'Give label_size or patch_size, but not both: got {label_size} and {patch_size}.'
            )
        self.seed = None if seed is None else check_seed(seed)
        self._init_state()

    def _init_state(self) -> None:
        """Set the attributes that change during a run."""
        self.mixup_enabled = True

    def draw(self, key: int | None, count: int, images: Tensor) -> MixDraw:
        """Draw the mix of ``count`` images with the shape and the device of ``images``.

        ``key`` seeds the draw. If it is None, nothing is mixed.
        """
        shape = (images.shape[-2], images.shape[-1])
        if key is None or not self.mixup_enabled:
            return MixDraw((UNMIXED,) * count, shape, images.device)
        return MixDraw(self.rule.draw(key, count, shape), shape, images.device)

    @uncompiled
    def build_targets(
        self, targets: object, mix: MixDraw, label_size: Size | None = None, temperature: float = 1
    ) -> Tensor | TokenTargets:
        """Return the float32 targets of the images that ``mix`` mixed, on the images' device.

        The token logits of a label map are divided by ``temperature``.
        """
        if isinstance(targets, (list, tuple)) and not isinstance(targets, LabelMaps):
            _check_count(len(targets), mix)
            targets = stack_targets(list(map(self.target_of, targets)))
        if isinstance(targets, LabelMaps):
            return self.token_targets(targets, mix, label_size, temperature)
        targets = as_tensor('targets', targets)
        if targets.ndim == 5:
            maps = LabelMaps.unpack(targets)
            return self.token_targets(maps, mix, label_size, temperature).dense()
        if targets.shape[1:] == (self.num_classes,) and self.num_classes > 1:
            _check_count(len(targets), mix)
            soft = smooth(move(targets.float(), mix.device), self.label_smoothing)
            return blend(soft, _label_shares(mix))
        if not targets.ndim or targets.shape[1:] not in ((), (1,)):
            raise InputError(
                f'With num_classes={self.num_classes}, targets must be labels (B,), soft labels '
                f'(B, {self.num_classes}), packed maps (B, 3, k, H, W) or mmbatch.LabelMaps, but '
                f"got {describe(targets)}. Give a teacher's (B, C, H, W) maps as "
                'LabelMaps(maps, None, boxes, labels).'
            )
        return self._from_labels(targets, mix)

    def _from_labels(self, labels: Tensor, mix: MixDraw) -> Tensor:
        _check_count(labels.numel(), mix)
        ids = self._class_ids('label', labels.flatten(), mix.device)
        return label_targets(ids, mix.shares(), self.num_classes, self.label_smoothing)

    def token_targets(
        self, maps: LabelMaps, mix: MixDraw, label_size: Size | None = None, temperature: float = 1
    ) -> TokenTargets:
        """Return the targets for a batch of label maps, as ``build_targets`` does."""
        scores, classes = self._read_maps(maps, mix)
        boxes = boxes_in_cells(as_tensor('boxes', maps.boxes), [scores.shape[2:]])
        _check_count(len(boxes), mix)
        labels = self._from_labels(as_tensor('labels', maps.labels), mix)
        grid = self._grid(mix.shape, label_size)
        if classes is not None and has_few_classes(scores.shape, grid, self.num_classes):
            scores, classes = full_maps(scores, classes, self.num_classes), None
        crops = softmax(crop_logits(scores, classes, boxes, self.num_classes)).contiguous()
        crops = blend(smooth(crops, self.label_smoothing), _label_shares(mix))
        if grid == (1, 1):
            return TokenTargets(labels, crops)
        cover = None
        if common_blend(mix.blends) != UNMIXED:
            cover = partner_shares(mix.blends, mix.shape, grid, mix.device)[..., None]
        if check_number('temperature', temperature, 0.01, 100) != 1:
            scores = scores / temperature
        tokens = token_probabilities(
            scores, classes, boxes, grid, self.num_classes, self.label_smoothing, cover
        )
        return TokenTargets(labels, crops, *tokens)

    def _read_maps(self, maps: LabelMaps, mix: MixDraw) -> tuple[Tensor, Tensor | None]:
        scores = as_tensor('scores', maps.scores)
        classes = None if maps.classes is None else as_tensor('classes', maps.classes)
        dense = classes is None and scores.shape[1:2] == (self.num_classes,)
        listed = classes is not None and classes.shape == scores.shape
        if scores.ndim != 4 or not scores.numel() or not (dense or listed):
            raise InputError(
                'LabelMaps needs scores and classes of one shape (B, k, H, W), or scores of '
                f'(B, {self.num_classes}, H, W) and classes=None, but got {describe(scores)} and '
                f'{describe(classes)}. LabelMaps.stack makes a batch of samples.'
            )
        _check_count(len(scores), mix)
        if classes is None:
            return move(scores, mix.device), None
        scores = scores.detach().float()
        if scores.is_cpu and not math.isfinite(scores.sum()):
            raise InputError('A label map holds a score that is NaN or infinite. Make it again.')
        return move(scores, mix.device), self._class_ids('class id', classes, mix.device)

    def _class_ids(self, name: str, values: Tensor, device: torch.device) -> Tensor:
        """Return the ids as int64 on ``device``. Only ids on the CPU are checked, for speed."""
        if self.num_classes > _EXACT_IDS.get(values.dtype, self.num_classes):
            raise InputError(
                f"{values.dtype} can't hold the ids of {self.num_classes:,} classes. "
                'Store label maps as float32.'
            )
        ids = values.long()
        if ids.is_cpu:
            # As unsigned numbers, negative ids are too large as well.
            wrong = ids.numpy().view(np.uint64) >= self.num_classes
            if values.is_floating_point():
                floats = at_least_float32(values.detach()).numpy()
                wrong |= np.rint(floats) != floats
            if np.count_nonzero(wrong):
                raise InputError(
                    f'A {name} must be a whole number from 0 to {self.num_classes - 1}, but got '
                    f'{values[torch.from_numpy(wrong)][0].item()}. Check num_classes='
                    f'{self.num_classes} against the dataset and the teacher.'
                )
        return move(ids, device)

    def _grid(self, shape: tuple[int, int], label_size: Size | None) -> tuple[int, int]:
        if label_size is not None or self.patch_size is None:
            return check_grid('label_size', self.label_size if label_size is None else label_size)
        if shape[0] % self.patch_size[0] or shape[1] % self.patch_size[1]:
            raise InputError(
                f"Tokens of patch_size={self.patch_size} don't tile images of {shape}, so their "
                'targets would be misplaced. Use image sides that are multiples of it.'
            )
        return shape[0] // self.patch_size[0], shape[1] // self.patch_size[1]


def _label_shares(mix: MixDraw) -> Tensor:
    return move(torch.from_numpy(mix.shares()[:, None]), mix.device)


def _check_count(count: int, mix: MixDraw) -> None:
    if count != len(mix.blends):
        raise InputError(
            f'Mixing needs one target for each image, but got {count} for {len(mix.blends)} images.'
        )
