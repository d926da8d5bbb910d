"""Datasets, the readers of their label files, and functions that look inside any dataset."""
