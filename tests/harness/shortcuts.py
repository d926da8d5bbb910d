"""Turns off the chores of a run that take longer than the tests' steps, and decide nothing.

A new interpreter whose config doesn't import the harness still does them.
"""

import ast
import os
from functools import cache, partial
from types import SimpleNamespace

from mmengine.config import config
from mmengine.dataset import base_dataset
from mmengine.hooks import runtime_info_hook
from mmengine.runner import runner
from mmengine.visualization import Visualizer

from mmbatch.storage import file_reading

# It is made at its first use, because `make check-device` has no matplotlib.
_figure = cache(partial(Visualizer._initialize_fig, None, {'frameon': False}))


def _unformatted(text, **style):
    ast.parse(text)
    return text, False


# yapf lays out the config for the log, for the work folder and for each checkpoint.
config.FormatCode = _unformatted
# Each dataset runs the garbage collector over all of torch and the hosts.
base_dataset.gc = SimpleNamespace(collect=int)
# Each Runner starts compilers to log their versions, and each checkpoint starts git.
runner.collect_env = dict
runner.get_git_hash = runtime_info_hook.get_git_hash = str
# Each Runner's visualiser makes a figure, which it clears before it draws.
Visualizer._initialize_fig = lambda visualiser, options: _figure()
# Each checkpoint waits for the disk three times. That guards against a power cut, not a kill.
os.fsync = lambda file: None
# A read that fails is tried again after pauses of up to ten seconds.
file_reading.LONG_PAUSES = (0,) * len(file_reading.LONG_PAUSES)
file_reading.SHORT_PAUSES = (0,) * len(file_reading.SHORT_PAUSES)
