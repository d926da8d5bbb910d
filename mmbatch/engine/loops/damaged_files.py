"""Counts a run's damaged files over all ranks."""

from collections.abc import Sequence
from itertools import chain

from mmengine import dist
from mmengine.runner import Runner

from mmbatch.engine.checkpoint.hook import save_now
from mmbatch.errors import InputError


def count_damaged_files(runner: Runner, met: Sequence[str]) -> None:
    """All ranks call this after a step. Past the limit, they save and stop."""
    loader = runner.train_dataloader
    # After a resume, a machine with its own copy of the data may have kept fewer than another.
    known = dist.all_gather_object([*loader.damaged.files, *met])
    loader.damaged.add(chain(*known), runner.logger.warning)
    if loader.damaged.are_too_many(loader.dataset):
        path = save_now(runner)
        raise InputError(f'{loader.damaged.refusal()} Saved {path}; go on with --resume.')


def list_damaged_files(runner: Runner) -> None:
    if (damaged := runner.train_dataloader.damaged).files:
        runner.logger.warning(damaged.listed())
