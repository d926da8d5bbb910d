"""Synthetic data, and the demos that train on it."""
