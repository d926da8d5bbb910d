"""Lazy images and masks: they record pending operations, and compute their pixels once."""
