"""Batch augments, preprocessors, losses and the token-label classifier."""
