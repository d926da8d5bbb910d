"""Replacements for the compiled operators of mmcv that mmdet's common detectors call.

Each function has the name and the arguments of its original in ``mmcv._ext`` and, like it, writes
its results into the tensors that it is given. A backward function runs the forward pass again, so
that a training step keeps no more tensors than it does with the compiled operator.
"""

from collections.abc import Callable
from importlib import import_module

import torch
import torchvision.ops
from torch import Tensor

_AVERAGE_POOLING = 1
_SIZES = 'mmbatch_sizes'


class UnmatchedOptionError(Exception):
    """An operator was called with an option that its replacement doesn't have."""


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    # With an offset of 1, a box includes its last row and column of pixels.
    boxes = _full_precision(boxes)
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    maps: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **options: float
) -> None:
    output.copy_(_roi_align(maps, rois, options))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_maps: Tensor,
    **options: float,
) -> None:
    # RoIAlign is linear, so its gradient is the same for any maps of this shape.
    _write_gradients(
        lambda maps: _roi_align(maps, rois, options), [grad_maps], grad_output, [grad_maps]
    )


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(logits, labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_logits: Tensor, gamma: float, alpha: float
) -> None:
    # mmcv multiplies the result by the incoming gradient itself.
    _write_gradients(
        lambda logits: _focal_loss(logits, labels, weight, gamma, alpha),
        [logits],
        torch.ones_like(logits),
        [grad_logits],
    )


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # This waits for the device, as mmcv's check of the shapes has just done. The backward pass
    # gets the same tensor, and need not wait again.
    sizes = vars(shapes)[_SIZES] = shapes.tolist()
    return _deformable_attention(value, sizes, locations, weights).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *grad_inputs: Tensor,
    im2col_step: int,
) -> None:
    sizes = vars(shapes).get(_SIZES) or shapes.tolist()
    _write_gradients(
        lambda value, locations, weights: _deformable_attention(value, sizes, locations, weights),
        [value, locations, weights],
        grad_output,
        list(grad_inputs),
    )


def _roi_align(maps: Tensor, rois: Tensor, options: dict[str, float]) -> Tensor:
    if options['pool_mode'] != _AVERAGE_POOLING:
        raise UnmatchedOptionError("pool_mode='max'")
    maps = _full_precision(maps)
    return torchvision.ops.roi_align(
        maps,
        rois.to(maps.dtype),
        (options['aligned_height'], options['aligned_width']),
        options['spatial_scale'],
        options['sampling_ratio'],
        options['aligned'],
    )


def _focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    if weight.numel():
        raise UnmatchedOptionError('class weights')
    logits = _full_precision(logits)
    # The background's label is the number of classes, so its row is all zeros.
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)


def _deformable_attention(
    value: Tensor, sizes: list[list[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Run the version that mmcv itself uses on the CPU."""
    module = import_module('mmcv.ops.multi_scale_deform_attn')
    value, locations, weights = map(_full_precision, (value, locations, weights))
    return module.multi_scale_deformable_attn_pytorch(value, sizes, locations, weights)


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _write_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad_output: Tensor, into: list[Tensor]
) -> None:
    """Copy the gradients of ``function`` at ``inputs`` into the tensors ``into``."""
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*inputs)
    gradients = torch.autograd.grad(output, inputs, grad_output.to(output.dtype))
    for target, gradient in zip(into, gradients, strict=True):
        target.copy_(gradient)
