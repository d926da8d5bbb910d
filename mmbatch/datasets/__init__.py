"""Folders and lists of images, and what they say of their samples."""
