"""The table and the workarounds for torch."""

import time
from contextlib import nullcontext
from typing import Any

from mmbatch.hosts.host import Host

HOST = Host('torch', dataset_wrappers='Subset', concat_datasets='ConcatDataset')


def reduce_unused_parameters(model: Any) -> None:
    """Before torch 2.4, make DDP with ``find_unused_parameters`` reduce gradients at every step.

    Under gradient accumulation, a parameter that only the unsynchronised steps used would keep each
    rank's own gradient, so a head for one dataset would drift apart between the ranks. Reducing at
    every step gives the same sum.
    """
    import torch

    if torch.__version__ < '2.4.0a0' and getattr(model, 'find_unused_parameters', False):
        model.no_sync = nullcontext


def let_gloo_settle() -> None:
    """Wait for gloo's thread to free the tensors of its last collective call (torch 2.1 to 2.14).

    The thread needs the GIL for that. If it is still waiting when the process group is destroyed,
    the process hangs. If Python has begun to exit, the process aborts. torch doesn't report when
    the thread is done, so this waits for a fixed time.
    """
    from torch import distributed

    if distributed.is_initialized() and distributed.get_backend() == 'gloo':
        time.sleep(0.5)
