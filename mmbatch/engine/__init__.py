"""What runs: the launcher and the labelling of images."""
