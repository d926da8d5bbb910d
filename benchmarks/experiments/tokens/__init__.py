"""The token-label experiment. ``docs/experiments.md`` has the method and results."""
