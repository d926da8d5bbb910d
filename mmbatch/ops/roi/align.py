"""RoIAlign (He et al. 2017) on any device."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.errors import (
    InputError,
    InputTypeError,
    check_choice,
    check_flag,
    check_int,
    check_number,
)
from mmbatch.ops.checks import Size, check_grid, describe
from mmbatch.ops.devices import at_least_float32, move
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.roi.backends import BACKENDS, candidates, why_unusable
from mmbatch.ops.roi.sparse import RoIOptions, is_worthwhile


@uncompiled
def roi_align(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    backend: str | None = None,
) -> Tensor:
    """Pool a fixed-size grid of features from each box, by bilinear sampling.

    This is RoIAlign from "Mask R-CNN" (He et al. 2017). It gives the results of
    ``torchvision.ops.roi_align`` and its gradient for ``input``, on any device.

    Args:
        input: Feature maps, (B, C, H, W), in any float dtype.
        rois: (R, 5) rows of image index, x1, y1, x2, y2, or a (R_i, 4) tensor for each image. They
            may be on the CPU, where their values are checked.
        output_size: The size of the grid, as an int or (height, width).
        spatial_scale: The factor from the boxes' coordinates to cells of the map. Default: ``1.0``.
        sampling_ratio: The number of samples along each side of a bin. With -1 or 0, the number
            adapts to the bin's size. Default: ``-1``.
        aligned: Shift boxes by half a cell, so that they are measured from the map's corner and not
            from its first cell's centre. Default: ``False``.
        backend: ``'mmcv'``, ``'torch_npu'``, ``'torchvision'``, ``'sparse'`` or ``'matrix'``. None
            chooses one that works on the device. Default: ``None``.

    Returns:
        A tensor of shape (R, C, height, width), in the dtype of ``input``.

    Example:
        >>> import torch
        >>> from mmbatch.ops import roi_align
        >>> maps = torch.arange(16.0).view(1, 1, 4, 4)
        >>> rois = torch.tensor([[0.0, 0, 0, 4, 4]])
        >>> roi_align(maps, rois, 2, aligned=True).tolist()
        [[[[2.5, 4.5], [10.5, 12.5]]]]
    """
    opts = check_pooling(output_size, spatial_scale, sampling_ratio, aligned, backend)
    if not isinstance(input, Tensor) or input.ndim != 4 or not input.is_floating_point():
        raise InputTypeError(f'roi_align needs float maps (B, C, H, W), but got {describe(input)}.')
    if 0 in input.shape[2:]:
        raise InputError(f'roi_align needs maps of at least one cell, but got {describe(input)}.')
    maps = at_least_float32(input)
    table = _roi_table(rois, maps.dtype)
    if table.is_cpu:
        _check_rois(table.numpy(), len(input), opts)
    table = move(table, input.device)
    if not len(table) or not input.shape[1]:
        # Kernels disagree on empty input. The slice keeps the result in the graph, as DDP needs.
        return input[:0].sum().expand(len(table), input.shape[1], *opts.grid).clone()
    name = choose_backend(input.device, backend).backend
    if backend is None and input.is_cpu and is_worthwhile(maps, table, opts):
        name = 'sparse'
    return BACKENDS[name](maps, table, opts).to(input.dtype)


class BackendChoice(NamedTuple):
    backend: str
    explanation: str


def choose_backend(device: torch.device, wanted: str | None = None) -> BackendChoice:
    """Return the first back end that works on ``device``, and log the choice once."""
    if wanted is None and device.type != 'cpu' and torch.are_deterministic_algorithms_enabled():
        # The kernels' gradients vary from run to run, and torchvision would compile a substitute.
        wanted = 'matrix'
    return _first_that_works(device, wanted)


@cache
def _first_that_works(device: torch.device, wanted: str | None) -> BackendChoice:
    reasons: list[str] = []
    for backend in [wanted] if wanted else candidates(device):
        if (reason := why_unusable(backend, device)) is None:
            large = ', and sparse for large jobs' * (device.type == 'cpu' and not wanted)
            text = ' Not '.join([f'RoIAlign on {device} uses {backend}{large}.', *reasons])
            logging.getLogger('mmbatch').info(text)
            return BackendChoice(backend, text)
        reasons.append(f'{backend} ({reason}).')
    fix = 'Leave out backend= to have one chosen.' if wanted else 'Run `mmbatch doctor`.'
    raise InputError(f"RoIAlign on {device} can't use {' Nor '.join(reasons)} {fix}")


def check_pooling(
    output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool, backend: str | None
) -> RoIOptions:
    if backend is not None:
        check_choice('backend', backend, BACKENDS)
    return RoIOptions(
        check_grid('output_size', output_size),
        check_number('spatial_scale', spatial_scale),
        max(check_int('sampling_ratio', sampling_ratio, -1), 0),
        check_flag('aligned', aligned),
    )


def _roi_table(rois: Tensor | Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    listed = isinstance(rois, (list, tuple))
    parts: Sequence[Tensor] = rois if listed else [rois]  # type: ignore[assignment,list-item]
    for part in parts:
        if not isinstance(part, Tensor) or part.shape[1:] != (4 if listed else 5,):
            raise InputError(
                'rois must be (R, 5) rows of image index, x1, y1, x2, y2, or a list with one '
                f'(R, 4) tensor for each image, but got {describe(part)}.'
            )
    parts = [part.detach().to(dtype) for part in parts]
    if listed:
        numbered = [torch.nn.functional.pad(part, (1, 0), value=i) for i, part in enumerate(parts)]
        parts = [torch.cat(numbered or [torch.empty(0, 5, dtype=dtype)])]
    return parts[0]


def _check_rois(table: np.ndarray, images: int, opts: RoIOptions) -> None:
    """Refuse the rows on which kernels read outside the maps' memory, or crash."""
    wrong = (table[:, 0] < 0) | (table[:, 0] >= images) | ~np.isfinite(table).all(1)
    if opts.aligned and not opts.samples:
        wrong |= (table[:, 3:] < table[:, 1:3]).any(1)
    if wrong.any():
        raise InputError(
            f'A roi needs an image index from 0 to {images - 1}, then finite x1, y1, x2, y2 with '
            f'x1 <= x2 and y1 <= y2, but got {table[wrong][0].tolist()}.'
        )
