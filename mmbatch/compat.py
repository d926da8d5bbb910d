"""Applies the workarounds that let the hosts run with current torch, NumPy and mmcv-lite.

Each workaround is in ``mmbatch.hosts``, in the module of the package that needs it. Importing this
module changes nothing. mmbatch's commands call ``apply``. A config for a host's own
``tools/train.py`` opts in with ``custom_imports = dict(imports=['mmbatch.apply_compat'])``.
"""

import multiprocessing
import os
from collections.abc import Callable

from mmbatch.errors import InputError
from mmbatch.hosts import albumentations, mmcv, mmpose
from mmbatch.hosts.mmengine import checkpoints, files
from mmbatch.patching import when_imported


class MissingOperatorError(InputError, RuntimeError):
    """A model called one of mmcv's compiled operators, which mmbatch can't replace in mmcv-lite."""


def apply() -> None:
    """Apply the workarounds that this environment needs. A second call changes nothing.

    Call it before importing a host's models. The workarounds let most of those run without mmcv's
    compiled operators, let ``torch.load`` read MMEngine's checkpoints safely, fix two faults under
    NumPy 2, accept annotation files with a byte order mark, let one-stage pose models train on a
    batch with nobody in it, and let the hosts' configs use later releases of Albumentations.
    Spawned workers apply them too.

    Example:
        >>> import torch
        >>> from mmengine.logging import HistoryBuffer
        >>> from mmbatch import compat
        >>> compat.apply()
        >>> torch.save({'loss': HistoryBuffer([3.0, 1.0], [1, 1])}, 'log.pth')
        >>> float(torch.load('log.pth')['loss'].mean())
        2.0
    """
    mmcv.replace_missing_operators(MissingOperatorError)
    checkpoints.allow_mmengine_checkpoints()
    mmpose.fix_xtcocotools_masks()
    when_imported('mmcv', mmcv.fix_negative_hues)
    when_imported('mmpose.models.heads.hybrid_heads', mmpose.allow_batches_without_people)
    # Otherwise each rank asks the network for Albumentations' latest release as it imports a host.
    os.environ.setdefault('NO_ALBUMENTATIONS_UPDATE', '1')
    for module in albumentations.WRAPPERS:
        when_imported(module, albumentations.fix_wrapper)
    for reader in files.JSON_READERS:
        when_imported(reader, files.accept_byte_order_marks)
    # A spawned process gets a copy of these settings, and unpickles it before anything else.
    vars(multiprocessing.current_process())['_config']['mmbatch'] = _AppliedWhenUnpickled()


class _AppliedWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return apply, ()
