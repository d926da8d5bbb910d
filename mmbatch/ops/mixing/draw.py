"""Draws the random values of Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from mmbatch.errors import check_choice, check_flag, check_number
from mmbatch.ops.checks import check_range

Patch = tuple[int, int, int, int]


class Blend(NamedTuple):
    """How one sample is mixed with its partner.

    Attributes:
        share: The partner's share of the label, 1 − λ.
        patch: CutMix's x1, y1, x2, y2 in pixels, or None to blend all pixels by ``share``.
    """

    share: float = 0.0
    patch: Patch | None = None


UNMIXED = Blend()


@dataclass(frozen=True)
class MixDraw:
    """The mixing of one batch of B samples. Sample i takes ``blends[i]`` from B − 1 − i."""

    blends: tuple[Blend, ...]
    shape: tuple[int, int]
    device: torch.device

    def shares(self) -> np.ndarray:
        """Return each sample's ``share``, as (B,) float32."""
        return np.array([one.share for one in self.blends], np.float32)


def common_blend(blends: Sequence[Blend]) -> Blend | None:
    """Return the blend that all samples have, or None if their blends differ."""
    return blends[0] if blends.count(blends[0]) == len(blends) else None


class MixRule:
    """Checks timm's mixing options, which ``TokenLabelMixup`` documents, and draws by them."""

    def __init__(
        self,
        mixup_alpha: float,
        cutmix_alpha: float,
        cutmix_minmax: Sequence[float] | None,
        prob: float,
        switch_prob: float,
        mode: str,
        correct_lam: bool,
    ) -> None:
        self.mixup_alpha = check_number('mixup_alpha', mixup_alpha, 0, 1e9)
        self.cutmix_alpha = check_number('cutmix_alpha', cutmix_alpha, 0, 1e9)
        self.cutmix_minmax = (
            None if cutmix_minmax is None else check_range('cutmix_minmax', cutmix_minmax, 0, 1)
        )
        self.prob = check_number('prob', prob, 0, 1)
        self.switch_prob = check_number('switch_prob', switch_prob, 0, 1)
        self.mode = check_choice('mode', mode, ('batch', 'pair', 'elem', 'half'))
        self.correct_lam = check_flag('correct_lam', correct_lam)

    def draw(self, key: int, count: int, shape: tuple[int, int]) -> tuple[Blend, ...]:
        """Draw the blends of ``count`` images whose (height, width) is ``shape``."""
        random, pairs = Random(key), count // 2

        def draw_half() -> list[Blend]:
            return [self._draw_one(random, shape) for _ in range(pairs)]

        front = [self._draw_one(random, shape)] * pairs if self.mode == 'batch' else draw_half()
        if self.mode == 'half':
            back = [UNMIXED] * pairs
        else:
            back = draw_half() if self.mode == 'elem' else front[::-1]
        return (*front, *[UNMIXED] * (count % 2), *back)

    def _draw_one(self, random: Random, shape: tuple[int, int]) -> Blend:
        can_cut = bool(self.cutmix_alpha or self.cutmix_minmax)
        if not (can_cut or self.mixup_alpha) or random.random() >= self.prob:
            return UNMIXED
        if not can_cut or (self.mixup_alpha and random.random() >= self.switch_prob):
            return Blend(random.betavariate(self.mixup_alpha, self.mixup_alpha))
        if self.cutmix_minmax:
            patch = _patch_inside(random, shape, *self.cutmix_minmax)
        else:
            share = random.betavariate(self.cutmix_alpha, self.cutmix_alpha)
            patch = _clipped_patch(random, shape, share)
            if not self.correct_lam:
                return Blend(share, patch)
        x1, y1, x2, y2 = patch
        return Blend((x2 - x1) * (y2 - y1) / math.prod(shape), patch)


def draw_patch(key: int, shape: tuple[int, int]) -> Patch:
    """Draw the x1, y1, x2, y2 that partners swap on a (rows, columns) grid, as CutMix does."""
    random = Random(key)
    return _clipped_patch(random, shape, random.betavariate(1.0, 1.0))


def _clipped_patch(random: Random, shape: tuple[int, int], area: float) -> Patch:
    def span(size: int) -> tuple[int, int]:
        center, reach = int(random.random() * size), int(size * math.sqrt(area)) // 2
        return max(center - reach, 0), min(center + reach, size)

    (y1, y2), (x1, x2) = map(span, shape)
    return x1, y1, x2, y2


def _patch_inside(random: Random, shape: tuple[int, int], low: float, high: float) -> Patch:
    def span(size: int) -> tuple[int, int]:
        shortest = int(size * low)
        length = shortest + int(random.random() * (int(size * high) - shortest))
        start = int(random.random() * (size - length))
        return start, start + length

    (y1, y2), (x1, x2) = map(span, shape)
    return x1, y1, x2, y2
