"""Training experiments on Fashion-MNIST. ``docs/experiments.md`` has the method and results."""
