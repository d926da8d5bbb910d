"""Saving a run, and going on from a checkpoint."""
