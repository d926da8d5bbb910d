"""Checks of annotations that read no image."""
