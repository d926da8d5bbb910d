"""Computes which samples go into each batch, from the seed, the epoch and the step. NumPy only.

Start with ``batches.Planner``. These terms are used throughout the package:

- The *global batch* is the samples of all ranks at one training step.
- A *source* is one part of a concatenated dataset. An *item* is a sample's number within its
  source, and an *index* is its number in the whole dataset.
- A *pool* is a set of items that is shuffled and drawn from as a unit: a source, or a class.
- A *draw* takes the next item from a source. A source's draws are numbered through the whole run.
- A *quota* is the number of draws that a source gives to a batch, or a class to an epoch.
- A *cell* is one entry of a (steps, sources) table, and so one source's part of one global batch.
- A *key* is a 64-bit hash that serves as a random number (see ``hashing``).
"""
