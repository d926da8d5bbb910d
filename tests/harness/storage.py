"""File back ends that are slow, fail, come back short or never return, and data to read by them."""

import errno
import os
import signal
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.fileio import BaseStorageBackend, FileClient, register_backend
from mmengine.registry import TRANSFORMS

PREFIX = 'toy://'


class ToyStorage(BaseStorageBackend):
    """Serves ``toy://<local path>`` from one buffer, as memcached's back end does.

    It appends each request to the file ``requests``, beside the image's folder. A file named as the
    image plus ``.faults`` lists, a word for each, what the next requests for the image do.
    """

    def __init__(self, seconds=0):
        self.seconds, self.buffer, self.thread = seconds, bytearray(100_000), None

    def get(self, filepath):
        self.thread = self.thread or threading.current_thread()
        assert self.thread is threading.current_thread()
        path = Path(str(filepath).removeprefix(PREFIX))
        with open(path.parents[1] / 'requests', 'a') as file:
            print(path.name, self.thread.name, file=file)
        data = misread(path)
        self.buffer[: len(data)] = data
        time.sleep(self.seconds)
        return memoryview(self.buffer)[: len(data)]

    def get_text(self, filepath):
        raise NotImplementedError


register_backend('toy', ToyStorage, force=True, prefixes='toy')
FileClient.register_backend('toy', ToyStorage, force=True)


def misread(path):
    """Return the file's bytes, or commit its next fault."""
    data, listed = path.read_bytes(), Path(f'{path}.faults')
    fault, *later = (listed.read_text().split() if listed.exists() else []) or ['none']
    if listed.exists():
        listed.write_text(' '.join(later))
    if fault == 'eio':
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if fault == 'refused':
        raise RuntimeError('503 Slow Down')
    if fault in ('stuck', 'deaf'):
        Path(f'{path}.stuck').touch()
        if fault == 'deaf':  # As in a read from NFS, no handler runs.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Event().wait()
    return {'half': data[: len(data) * 3 // 4], 'empty': b''}.get(fault, data)


def set_faults(path, *faults):
    Path(f'{path}.faults').write_text(' '.join(faults))


def take_requests(folder):
    """Return the (file name, thread name) of each request since the last call."""
    (log := Path(folder, 'requests')).touch()
    lines = log.read_text().splitlines()
    log.unlink()
    return [tuple(line.split(' ', 1)) for line in lines]


def write_images(folder, count, suffix='.jpg'):
    """Write different images into ``folder/images``, and return their paths."""
    Path(folder, 'images').mkdir(parents=True)
    paths = [Path(folder, 'images', f'{number:03}{suffix}') for number in range(count)]
    for number, path in enumerate(paths):
        cv2.imwrite(
            str(path), np.random.default_rng(number).integers(0, 256, (32, 40, 3), np.uint8)
        )
    return paths


def image_items(paths, pipeline, prefix=PREFIX):
    fields = dict(img_path=[f'{prefix}{path}' for path in paths])
    return dict(type='Items', size=len(paths), fields=fields, pipeline=pipeline)


@TRANSFORMS.register_module()
class PixelsAsInputs:
    """Turns a loaded image into a sample for TinyNet."""

    def __call__(self, results):
        inputs = torch.tensor(results['img'].reshape(4, -1).mean(1) / 255).float()
        return {'inputs': inputs + torch.rand(4), 'id': results['id'], 'scale': [0, 0]}
