"""The arguments of commands that run a model on images without a Runner."""

import argparse
import os

from mmbatch.errors import InputError, check_int


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--device`` and ``--workers``, which ``read_device`` reads."""
    add = parser.add_argument
    add('--device', help='such as cpu, cuda:1 or npu (default: an accelerator if there is one)')
    add('--workers', type=int, help='decoding processes (default: 0 on the CPU, else up to 8)')


def read_device(args: argparse.Namespace) -> tuple[str, int]:
    """A device that works, and the number of workers."""
    import torch
    from mmengine.device import get_device

    device = args.device or get_device()
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each back end fails in its own way.
        raise InputError(
            f"--device {device} can't be used here: {str(error).splitlines()[0]:.200}. "
            'Try --device cpu.'
        ) from error
    usual = 0 if device == 'cpu' else min(8, os.cpu_count() or 1)
    return device, usual if args.workers is None else check_int('--workers', args.workers, 0)
