"""Loads a trained classifier from a checkpoint, to predict with it or to export it."""
