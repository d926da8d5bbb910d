"""The scales of a multi-scale plan: their sizes, their batch sizes and the shape of each batch."""

import numpy as np

from mmbatch.errors import InputError, InputTypeError, check_int, check_sides

Scale = tuple[int, int]
MAX_SIDE, MAX_SCALES = 2**16, 10_000


class Scales:
    """Checks and rounds ``scales``.

    Attributes:
        sizes: Each scale as (width, height).
        batch_sizes: One rank's batch size at each scale.
    """

    def __init__(
        self,
        scales: object,
        batch_size: int,
        fix_bs: bool,
        divided_factor: object,
        max_w: int | None,
        is_training: bool,
    ) -> None:
        scales = scales.tolist() if isinstance(scales, np.ndarray) else scales
        if not isinstance(scales, (list, tuple, range)) or not 0 < len(scales) <= MAX_SCALES:
            raise InputTypeError(
                f'scales must be a list of 1 to {MAX_SCALES:,} sizes or (width, height) pairs, '
                f'such as [224, 256], but got {scales!r:.200}.'
            )
        self.divisors = check_sides('divided_factor', divided_factor, MAX_SIDE)
        given = [check_sides('A scale', scale, MAX_SIDE) for scale in scales]
        self.sizes = [self._round_down(scale) for scale in given] if is_training else given[:1]
        self.fix_bs = fix_bs
        self.max_w = (
            None if max_w is None else check_int('max_w', max_w, self.divisors[0], MAX_SIDE)
        )
        pixels = self.sizes[0][0] * self.sizes[0][1] * batch_size
        self.batch_sizes = [
            batch_size if fix_bs else max(1, pixels // (w * h)) for w, h in self.sizes
        ]

    def steps(self, samples: int) -> int:
        """Return the number of steps in an epoch in which each rank should see ``samples``."""
        if self.fix_bs:
            return -(-samples // self.batch_sizes[0])
        return -(-samples // sum(self.batch_sizes)) * len(self.sizes)

    def shapes(
        self, scales: np.ndarray, widest: np.ndarray | None, keep_height: bool
    ) -> list[Scale]:
        """Return each batch's (width, height), from its scale and its largest aspect ratio.

        With ``keep_height``, a batch that exceeds the pixel budget is made narrower, not lower.
        """
        if widest is None:
            return [self.sizes[scale] for scale in scales.tolist()]
        full_w, h = np.array(self.sizes)[scales].T
        step_w, step_h = self.divisors
        cap = np.maximum((self.max_w or full_w * 3 // 2) // step_w, 1) * step_w
        # The allowance keeps 48 * (4 / 3) at 64, which rounding error would lift to 72.
        w = np.ceil(np.minimum(widest * h, cap) / step_w * (1 - 1e-9)).astype(np.int64) * step_w
        if not self.fix_bs:
            w, h = self._fit(w, h, full_w * h, keep_height)
        return list(zip(w.tolist(), h.tolist(), strict=True))

    def _fit(
        self, w: np.ndarray, h: np.ndarray, area: np.ndarray, keep_height: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shrink shapes to ``area``.

        The height is rounded up or down, whichever lets the widest sample be shown larger.
        """
        step_w, step_h = self.divisors

        def width_at(height: np.ndarray) -> np.ndarray:
            in_proportion = -(-w * height // (h * step_w))
            return np.maximum(np.minimum(in_proportion, area // height // step_w), 1) * step_w

        def size_at(height: np.ndarray) -> np.ndarray:
            return np.minimum(height * w, width_at(height) * h)

        if keep_height:
            return width_at(h), h
        exact = h * np.sqrt(np.minimum(area / (w * h), 1))
        low = np.maximum(exact.astype(np.int64) // step_h, 1) * step_h
        high = np.minimum(low + step_h, h)
        height = np.where(size_at(high) > size_at(low), high, low)
        return width_at(height), height

    def _round_down(self, scale: Scale) -> Scale:
        w, h = (side // step * step for side, step in zip(scale, self.divisors, strict=True))
        if not w or not h:
            raise InputError(
                f'The scale {scale} rounds down to {(w, h)} with divided_factor={self.divisors}. '
                'Use a larger scale or a smaller divided_factor; both are (width, height).'
            )
        return w, h
