"""The plan: (seed, epoch, step) -> the global batch. NumPy only."""
