"""Importing this module makes MMEngine's Runner take the swaps that ``mmbatch train`` makes.

A config for a host's own ``tools/train.py`` names it in ``custom_imports``.
"""

from mmengine.config import Config
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine.launch.swaps import swap_parts, swaps_table

_from_cfg = vars(Runner)['from_cfg'].__func__


def _swapped_from_cfg(cls: type[Runner], cfg: Config) -> Runner:
    swaps = swap_parts(cfg)
    runner = _from_cfg(cls, cfg)
    if swaps:
        runner.logger.info(swaps_table(swaps))
    return runner


compat.apply()
Runner.from_cfg = classmethod(_swapped_from_cfg)  # type: ignore[assignment, method-assign]
