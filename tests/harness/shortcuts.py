"""Turns off three of MMEngine's chores, which take longer than the tests' runs and decide nothing.

A new interpreter whose config doesn't import the harness still does them.
"""

import ast
from types import SimpleNamespace

from mmengine.config import config
from mmengine.dataset import base_dataset
from mmengine.runner import runner


def _unformatted(text, **style):
    ast.parse(text)
    return text, False


# yapf lays out the config for the log, for the work folder and for each checkpoint.
config.FormatCode = _unformatted
# Each dataset runs the garbage collector over all of torch and the hosts.
base_dataset.gc = SimpleNamespace(collect=int)
# Each Runner starts compilers to log their versions.
runner.collect_env = dict
