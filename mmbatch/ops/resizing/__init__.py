"""Resizing images, batches and coordinates."""
