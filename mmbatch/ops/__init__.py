"""Tensor and pixel maths: resizing, mixing, lazy images, token targets and RoIAlign."""

from mmbatch.ops.roi.align import roi_align

__all__ = ['roi_align']
