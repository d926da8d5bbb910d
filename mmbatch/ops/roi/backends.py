"""RoIAlign's back ends. Each takes float32 or float64 maps and at least one box of that dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmbatch.ops.devices import move
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.roi.matrix import box_weights, pool
from mmbatch.ops.roi.sparse import RoIOptions, SparsePool


def _with_mmcv(maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
    from mmcv.ops import roi_align

    # mmcv's CPU kernel reads its arguments as if they were contiguous.
    maps, rois = maps.contiguous(), rois.contiguous()
    return roi_align(maps, rois, opts.grid, opts.scale, opts.samples, 'avg', opts.aligned)


def _with_torchvision(maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
    from torchvision.ops import roi_align

    return roi_align(maps, rois, opts.grid, opts.scale, opts.samples, opts.aligned)


def _with_matrices(maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
    boxes = rois[:, 1:] * opts.scale
    weights = box_weights(
        boxes, maps.shape, opts.grid, sampling_ratio=opts.samples, aligned=opts.aligned
    )
    return pool(maps, *weights, rois[:, 0].long()).contiguous()


class _Ascend(torch.autograd.Function):
    """Adds autograd to torch_npu's forward and backward operators."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
        import torch_npu

        ctx.save_for_backward(rois)
        ctx.shape, ctx.opts, ctx.end_mode = list(maps.shape), opts, 2 if opts.aligned else 0
        height, width = opts.grid
        return torch_npu.npu_roi_align(
            maps, rois, opts.scale, height, width, opts.samples, ctx.end_mode
        )

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        import torch_npu

        (rois,), (height, width), opts = ctx.saved_tensors, ctx.opts.grid, ctx.opts
        # Unlike the forward operator, this one takes the width first.
        result = torch_npu.npu_roi_alignbk(
            gradient.contiguous(), rois, ctx.shape, width, height, opts.scale, opts.samples,
            ctx.end_mode,
        )  # fmt: skip
        return result, None, None


def _with_torch_npu(maps: Tensor, rois: Tensor, opts: RoIOptions) -> Tensor:
    return _Ascend.apply(maps.float().contiguous(), rois.float().contiguous(), opts)


BACKENDS: dict[str, Callable[[Tensor, Tensor, RoIOptions], Tensor]] = {
    'mmcv': _with_mmcv,
    'torch_npu': _with_torch_npu,
    'torchvision': _with_torchvision,
    'sparse': SparsePool.apply,
    'matrix': _with_matrices,
}


def candidates(device: torch.device) -> tuple[str, ...]:
    """Return the back ends to try on ``device``, best first."""
    if device.type == 'npu':
        # torch_npu would run torchvision's kernel by copying everything to the host and back.
        return 'mmcv', 'torch_npu', 'matrix'
    if device.type in ('cpu', 'cuda'):
        # The two kernels are the same algorithm, and mmcv takes seconds to import.
        return 'torchvision', 'mmcv', *['sparse'] * (device.type == 'cpu'), 'matrix'
    return ('matrix',) if device.type == 'meta' else ('mmcv', 'torchvision', 'matrix')


def why_unusable(backend: str, device: torch.device) -> str | None:
    """Try one tiny call and its gradient. Returns the reason why it failed, or None."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            maps = torch.ones(1, 1, 2, 2, dtype=torch.float32, device=device, requires_grad=True)
            rois = move(torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.float32), device)
            result = BACKENDS[backend](maps, rois, RoIOptions((1, 1), 1.0, 0, True))
            torch.autograd.grad(result.sum(), maps)
    except Exception as error:  # A package that is missing or built wrongly can raise anything.
        return f'{type(error).__name__}: {error}'.splitlines()[0]
    return None
