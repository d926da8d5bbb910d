"""Tensor maths: resizing, mixing, token targets and RoIAlign."""

from mmbatch.ops.roi import roi_align

__all__ = ['roi_align']
