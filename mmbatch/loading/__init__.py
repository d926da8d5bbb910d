"""From a plan to batches: the loader, seeding and collate functions."""
