"""The arguments of commands that run a model on images without a Runner."""

import argparse

from mmbatch.errors import InputError, check_int


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--device`` and ``--workers``, which ``read_device`` reads."""
    add = parser.add_argument
    add('--device', help='such as cpu, cuda:1 or npu (default: an accelerator if there is one)')
    add('--workers', type=int, help='decoding processes (default: 0 on the CPU, else up to 8)')


def read_device(args: argparse.Namespace) -> tuple[str, int]:
    """Check ``--device`` and ``--workers``, and return them with their defaults filled in."""
    from mmengine.device import get_device

    from mmbatch.loading.workers import usable_cores

    device = args.device or get_device()
    if reason := why_unusable(device):
        raise InputError(f"--device {device} can't be used here: {reason}. Try --device cpu.")
    default = 0 if device == 'cpu' else min(8, usable_cores())
    return device, default if args.workers is None else check_int('--workers', args.workers, 0)


def why_unusable(device: str) -> str | None:
    """Return the reason why torch can't compute on a device, or None if it can."""
    import torch

    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each back end fails in its own way.
        return (str(error).strip() or repr(error)).splitlines()[0][:200]
    return None
