"""The transforms of a dataset's pipeline."""
