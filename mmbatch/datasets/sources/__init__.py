"""``Sources``: a dataset made of named sources, whose classes and keypoints are matched by name."""
