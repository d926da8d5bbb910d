"""Tensor maths: resizing, mixing, token targets and RoIAlign."""

from mmbatch.ops.roi.align import roi_align

__all__ = ['roi_align']
