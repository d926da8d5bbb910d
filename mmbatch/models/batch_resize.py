"""Multi-scale training by resizing whole batches, as in YOLOX (Ge et al. 2021)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.logging import print_log
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from mmbatch.context import PLANNED_SCALE, Scale, Step
from mmbatch.errors import InputError, InputTypeError, check_choice, check_int
from mmbatch.loading.loader import PlannedLoader
from mmbatch.models.resize_samples import resize_samples
from mmbatch.models.step_reader import StepReader
from mmbatch.ops.checks import check_range, describe
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.resizing.image import MAX_SIDE, MODES, Shape, resize_images
from mmbatch.plan.hashing import extend_keys, make_key, uniform_ints
from mmbatch.plan.progressive import heights_in_use
from mmbatch.registry import MODELS

# Rounding a width to the divisor changes the aspect ratio by less than this at usual sizes.
_NOTABLE_DISTORTION = 1.25


@MODELS.register_module()
class BatchSyncRandomResize(nn.Module):
    """Resizes each training batch and its targets to a random size that all ranks share.

    This is the multi-scale training of YOLOX (Ge et al. 2021). The height is computed from the
    seed and the iteration, so no rank waits for another. The width keeps the aspect ratio. Under
    ``MultiScaleSampler`` the batch's planned scale is used instead, and no sizes have to be given.

    The input is a (B, C, H, W) tensor with its targets. The output is the same pair at the new
    size. In eval mode, nothing changes.

    Args:
        random_size_range: The lowest and the highest height, both included. Default: ``None``.
        interval: The number of iterations for which a height is kept. Default: ``10``.
        size_divisor: Heights from the range, and all widths, are multiples of this.
            Default: ``32``.
        random_sizes: The heights to draw from, in place of a range. Default: ``None``.
        interpolations: A mode of ``F.interpolate``, or a list to draw from at each iteration.
            Default: ``'bilinear'``.
        progressive: ``{epoch: (low, high)}``, the range of heights in use from each epoch on.
            Default: ``None``.
        seed: The seed of the sizes. None takes the loader's or the Runner's seed, or else a random
            one that all ranks share. Default: ``None``.
        loader: The ``PlannedLoader`` whose batches this module gets. You need it only if you
            iterate over several loaders at the same time. Default: ``None``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> resize = mmbatch.BatchSyncRandomResize(random_sizes=[64])
        >>> targets = [dict(boxes=torch.tensor([[0.0, 0.0, 16.0, 8.0]]))]
        >>> images, targets = resize(torch.rand(1, 3, 32, 32), targets)
        >>> images.shape, targets[0]['boxes'].tolist()
        (torch.Size([1, 3, 64, 64]), [[0.0, 0.0, 32.0, 16.0]])
    """

    #: Tells this class from the hosts' classes of the same name.
    takes_planned_scale = True

    def __init__(
        self,
        random_size_range: Sequence[int] | None = None,
        interval: int = 10,
        size_divisor: int = 32,
        *,
        random_sizes: Sequence[int] | None = None,
        interpolations: str | Sequence[str] = 'bilinear',
        progressive: Mapping[int, Sequence[int]] | Mapping[str, Sequence[int]] | None = None,
        seed: int | None = None,
        loader: PlannedLoader | None = None,
    ) -> None:
        super().__init__()
        self.interval = check_int('interval', interval)
        self.size_divisor = check_int('size_divisor', size_divisor, 1, MAX_SIDE)
        self.heights = _heights(random_size_range, random_sizes, self.size_divisor)
        modes = [interpolations] if isinstance(interpolations, str) else interpolations
        self.interpolations = tuple(
            check_choice('interpolations', mode, MODES) for mode in _items('interpolations', modes)
        )
        if progressive is not None and not self.heights:
            raise InputError(
                'progressive needs heights to choose from. Give random_size_range or random_sizes, '
                'or give progressive to MultiScaleSampler.'
            )
        self.in_use = heights_in_use(progressive, self.heights)
        self._steps = StepReader(seed, loader)
        self.seed = self._steps.seed
        self._warned = False

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch for ``progressive``, if no loader or Runner gives one."""
        self._steps.epoch = check_int('epoch', epoch, 0)

    @uncompiled
    def forward(self, inputs: Tensor, data_samples: Any = None) -> tuple[Tensor, Any]:
        """Resize ``inputs`` (B, C, H, W) and their targets. In eval mode, change nothing."""
        if not self.training:
            return inputs, data_samples
        if not isinstance(inputs, Tensor) or inputs.dim() != 4 or 0 in inputs.shape[2:]:
            raise InputTypeError(
                f'BatchSyncRandomResize takes a (B, C, H, W) tensor, but got {describe(inputs)}. '
                "It belongs in the data preprocessor's batch_augments, which get stacked images."
            )
        shape, mode, data_samples = self.prepare((inputs.shape[2], inputs.shape[3]), data_samples)
        return resize_images(inputs, shape, mode), data_samples

    def prepare(self, shape: Shape, data_samples: object) -> tuple[Shape, str, object]:
        """Return the new (height, width), the interpolation mode and the resized targets.

        This is all of a training call except the resizing of the pixels.
        """
        step, batch, repeats = self._steps.read(data_samples)
        if repeats >= self.interval and self.heights:
            # The user has kept an iterator of the loader, and this batch comes from elsewhere.
            step = replace(step, iteration=step.iteration + repeats, scale=None)
        new = _planned_shape(shape, data_samples, step.scale) or self._drawn_shape(shape, step)
        if batch is not None:
            batch.needs_resize, batch.resized_to = False, (new[1], new[0])
        self._note_distortion(shape, new)
        choice = make_key(step.seed, 'interpolation', step.iteration) % len(self.interpolations)
        return new, self.interpolations[choice], resize_samples(data_samples, shape, new)

    def drawn_heights(self, seed: int, epoch: int, iterations: np.ndarray) -> np.ndarray:
        """Return the random height for each of ``iterations``, which lie in ``epoch``."""
        in_use = np.array([self.heights[place] for place in self.in_use.at(epoch)])
        keys = extend_keys(make_key(seed, 'height'), iterations // self.interval)
        return in_use[uniform_ints(keys, len(in_use))]

    def extra_repr(self) -> str:
        return f'heights={list(self.heights) or "planned"}, interval={self.interval}'

    def _drawn_shape(self, shape: Shape, step: Step) -> Shape:
        if not self.heights:
            raise InputError(
                'BatchSyncRandomResize has no sizes, and the batch has no planned scale. Give it '
                'random_size_range=(low, high) or random_sizes=[...], or give the loader '
                "batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=...)."
            )
        height = int(self.drawn_heights(step.seed, step.epoch, np.array([step.iteration]))[0])
        multiples = int(height * shape[1] / (shape[0] * self.size_divisor) + 0.5)
        return height, max(1, multiples) * self.size_divisor

    def _note_distortion(self, old: Shape, new: Shape) -> None:
        change = new[1] * old[0] / (new[0] * old[1])
        if not self._warned and max(change, 1 / change) > _NOTABLE_DISTORTION:
            self._warned = True
            print_log(
                f'BatchSyncRandomResize stretches a batch of {old[1]}×{old[0]} (w×h) to '
                f'{new[1]}×{new[0]}. The targets follow. To keep the aspect ratio, lower '
                'size_divisor or, for a planned scale, use ResizeToPlan(keep_ratio=True).',
                'current',
                logging.WARNING,
            )


def pop_first_resize(
    augments: list[nn.Module], shape: Shape, samples: object
) -> tuple[Shape, str, object]:
    """If the first of ``augments`` is our resize, remove it and return what its ``prepare`` does.

    The caller then resizes the pixels itself, in the same pass in which it normalises them.
    """
    first = augments[0] if augments else None
    is_hooked = first is not None and (first._forward_hooks or first._forward_pre_hooks)
    if type(first) is BatchSyncRandomResize and first.training and not is_hooked:
        del augments[0]
        return first.prepare(shape, samples)
    return shape, 'bilinear', samples


def _items(name: str, given: object) -> Sequence[object]:
    if not isinstance(given, (list, tuple, range)) or not given:
        raise InputTypeError(f'{name} must be a list that is not empty, but got {given!r}.')
    return given


def _heights(limits: Sequence[int] | None, sizes: object, divisor: int) -> tuple[int, ...]:
    if limits is not None and sizes is not None:
        raise InputError('Give random_size_range or random_sizes, not both.')
    if sizes is not None:
        name = 'A height in random_sizes'
        return tuple(check_int(name, size, 1, MAX_SIDE) for size in _items('random_sizes', sizes))
    if limits is None:
        return ()
    check_range('random_size_range', limits, 1, MAX_SIDE)
    low, high = (check_int('An end of random_size_range', end) for end in limits)
    heights = tuple(range(low + -low % divisor, high + 1, divisor))
    if not heights:
        raise InputError(
            f'random_size_range={limits!r} holds no multiple of size_divisor={divisor}. Widen it '
            f'to include {low + -low % divisor}, or lower size_divisor.'
        )
    return heights


def _planned_shape(shape: Shape, samples: object, scale: Scale | None) -> Shape | None:
    """Return the planned (height, width) of a batch that now has ``shape``, if one is planned."""
    listed = samples if isinstance(samples, (list, tuple)) else ()
    fields = [vars(sample) for sample in listed if isinstance(sample, BaseDataElement)]
    scales = {tuple(sample.get(PLANNED_SCALE) or ()) for sample in fields}
    if len(scales) > 1:
        raise InputError(
            f'The samples of one batch have different planned scales: {sorted(scales)}. Let '
            'MultiScaleSampler make the batches, and do not merge or regroup them.'
        )
    if not (planned := scale or next(iter(scales), None)):
        return None
    width, height = planned
    # If the pipeline resized the images already, a larger batch is only padded and stays as it is.
    is_done = fields and all(
        tuple(sample.get('img_shape', ())[:2]) == (height, width)
        and tuple(sample.get('input_size', (width, height))) == (width, height)
        for sample in fields
    )
    return shape if is_done and shape[0] >= height and shape[1] >= width else (height, width)
