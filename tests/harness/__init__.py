"""Small runs for tests. Importing this registers the toys and hooks that their configs name."""

from pathlib import Path

from tests.harness import hooks, recorder, shortcuts, toys

__all__ = ['ROOT', 'hooks', 'recorder', 'shortcuts', 'toys']

ROOT = Path(__file__).resolve().parents[2]
