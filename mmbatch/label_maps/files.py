"""Reads format 1 and the published label maps, which have one ``torch.save`` file per image."""

import io
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from mmbatch.errors import DamagedFileError, InputError
from mmbatch.label_maps.manifest import Manifest

_REMAKE = 'Restore it, or make new maps with `mmbatch label`.'


def map_name(image: str) -> str:
    """Return a map's path in its folder, from the image's path in the image folder."""
    return f'{image.rpartition(".")[0]}.pt'


def check_maps_exist(root: str, images: Iterable[str], command: str) -> None:
    """Raise unless each image has its own map in ``root``. ``command`` would make the maps."""
    image_of: dict[str, str] = {}
    for image in images:
        if image.startswith('../'):
            raise InputError(
                f'{image} is outside the image folder, so it has no place in {root}. '
                'Set data_root to a folder that holds all the images.'
            )
        if (other := image_of.setdefault(map_name(image), image)) != image:
            raise InputError(
                f'{other} and {image} differ only in their suffix, so they would share the label '
                f'map {map_name(image)}. Rename or remove one.'
            )
    missing = set(image_of)
    for subfolder in {name[: name.rfind('/') + 1] for name in image_of}:
        if os.path.isdir(path := os.path.join(root, subfolder)):
            missing.difference_update(subfolder + name for name in os.listdir(path))
    if missing:
        more = f', and {len(missing) - 1:,} more' if len(missing) > 1 else ''
        raise InputError(
            f'The label map {os.path.join(root, min(missing))} is missing{more}. Restore it, or '
            f'make new maps with `{command}`.'
        )


def read_map(path: str, manifest: Manifest | None = None) -> np.ndarray:
    """Load and check a map. Returns (2, k, H, W) float32."""
    stored = _load(path)
    shape = list(stored.shape) if isinstance(stored, torch.Tensor) else []
    wanted = manifest.map_shape if manifest else None
    if len(shape) != 4 or shape[0] != 2 or 0 in shape or (wanted and shape != wanted):
        raise InputError(
            f'The label map {path} must be a tensor of shape '
            f'{tuple(wanted) if wanted else "(2, k, H, W)"}, but is '
            f'{tuple(shape) or type(stored).__name__}. {_REMAKE}'
        )
    label_map = stored.detach().float().numpy()
    ids, limit = label_map[1], manifest.num_classes if manifest else np.inf
    if not (
        np.isfinite(label_map).all()
        and ids.min() >= 0
        and ids.max() < limit
        and (ids == np.floor(ids)).all()
    ):
        raise InputError(
            f'The label map {path} must hold finite scores and then class ids, but its scores run '
            f'from {label_map[0].min():g} to {label_map[0].max():g} and its ids from '
            f'{ids.min():g} to {ids.max():g}. {_REMAKE}'
        )
    return label_map


def _load(path: str) -> torch.Tensor:
    try:
        data = io.BytesIO(Path(path).read_bytes())
    except FileNotFoundError as error:
        raise InputError(f'The label map {path} is missing. {_REMAKE}') from error
    except OSError as error:
        raise InputError(f"Can't read the label map {path}: {error.strerror}.") from error
    try:
        return torch.load(data, map_location='cpu', weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive fails in many ways.
        if isinstance(error, pickle.UnpicklingError) and _is_intact_archive(data):
            raise InputError(f'The label map {path} holds more than a tensor. {_REMAKE}') from error
        advice = f'cut short, or not a tensor saved by torch ({type(error).__name__}). {_REMAKE}'
        raise DamagedFileError.of('label map', path, advice) from error


def _is_intact_archive(data: io.BytesIO) -> bool:
    try:
        return zipfile.ZipFile(data).testzip() is None
    except zipfile.BadZipFile:
        return False
