"""Samplers, dataset adapters, transforms, collate functions and label-map files."""
