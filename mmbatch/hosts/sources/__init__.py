"""The names of sources, and their metrics."""
