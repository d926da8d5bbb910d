"""Importing this module applies the workarounds in ``mmbatch.compat``.

A config for a host's own ``tools/train.py`` names it in ``custom_imports``.
"""

from mmbatch import compat

compat.apply()
