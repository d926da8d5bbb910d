"""Training experiments. ``docs/experiments.md`` has the method and results."""
