"""Metrics, overall and by source."""
