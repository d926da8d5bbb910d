"""Mixup and CutMix."""
