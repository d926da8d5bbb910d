"""Tensor maths: resizing, mixing, token targets and RoIAlign."""
