"""The label-map folder: one ``torch.save`` file an image, and a manifest."""

import dataclasses
import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from mmbatch.errors import DamagedFileError, InputError

FORMAT_VERSION = 1
MANIFEST = 'manifest.json'
#: float16 holds every whole number up to here.
HALF_CLASSES = 2048
_REMAKE = 'Delete it and run `mmbatch label` again, which makes only what is missing.'


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What made a folder's maps. ``classes`` is None if the teacher doesn't name its classes."""

    teacher: str
    weights_sha256: str
    scale: list[int]
    map_shape: list[int]
    num_classes: int
    classes: list[str] | None

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> 'Manifest | None':
        """The folder's manifest. The published maps have none."""
        path = Path(folder, MANIFEST)
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_text('utf-8-sig'))
            if stored['format_version'] <= FORMAT_VERSION:
                return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f'{path} is not a label-map manifest ({error!r}). Restore it, or label the images '
                'again into a new folder.'
            ) from error
        raise InputError(
            f'{path} has format version {stored["format_version"]}, and this mmbatch reads up to '
            f'{FORMAT_VERSION}. Upgrade mmbatch.'
        )

    def claim(self, folder: Path, writer: int = 0) -> None:
        """Start ``folder`` with this manifest, or check that it was started with an equal one."""
        present = Manifest.read(folder)
        if present is None:
            # Another shard may have begun since the look above.
            if any(folder.rglob('*.pt')) and not (folder / MANIFEST).exists():
                raise InputError(
                    f'{folder} holds .pt files but no {MANIFEST}, so their teacher is unknown. '
                    'Label into a new folder.'
                )
            stored = {'format_version': FORMAT_VERSION, **dataclasses.asdict(self)}
            text = json.dumps(stored, indent=1, ensure_ascii=False) + '\n'
            _write_atomically(folder / MANIFEST, text.encode(), f'.part{writer}')
            return
        # The teacher is known by its weights: its file may have moved.
        for name in ('weights_sha256', 'scale', 'map_shape', 'classes'):
            was, now = getattr(present, name), getattr(self, name)
            if was != now:
                raise InputError(
                    f'{folder} was started by the teacher {present.teacher} with {name} '
                    f'{was!s:.60}, but this run ({self.teacher}) has {now!s:.60}. Use the same '
                    'teacher and options, or a new folder.'
                )

    def class_difference(self, classes: Sequence[str]) -> str | None:
        """In words, how a dataset's classes differ from the teacher's, if they do."""
        if len(classes) != self.num_classes:
            return f'the teacher has {self.num_classes} classes and the dataset {len(classes)}'
        for place, (taught, name) in enumerate(zip(self.classes or (), classes, strict=False)):
            if taught != name:
                return f'class {place} is {taught!r} to the teacher and {name!r} in the dataset'
        return None


def map_name(image: str) -> str:
    """A map's path in its folder, from the image's path in the image folder."""
    return f'{image.rpartition(".")[0]}.pt'


def map_names(images: Iterable[str]) -> dict[str, str]:
    """Each map's image. Two images can't share a map."""
    owners: dict[str, str] = {}
    for image in images:
        if (other := owners.setdefault(map_name(image), image)) != image:
            raise InputError(
                f'{other} and {image} differ only in their suffix, so they would share the label '
                f'map {map_name(image)}. Rename or remove one.'
            )
    return owners


def present_maps(folder: str | os.PathLike[str], names: Iterable[str]) -> set[str]:
    """The files in those sub-folders of ``folder`` in which ``names`` lie."""
    present: set[str] = set()
    for inside in {name[: name.rfind('/') + 1] for name in names}:
        if os.path.isdir(path := os.path.join(folder, inside)):
            present.update(inside + name for name in os.listdir(path))
    return present


def encode_maps(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """Turn a teacher's (B, C, H, W) logits into (B, 2, k, H, W): scores, then class ids."""
    logits = logits.float()
    num_classes = logits.shape[1]
    scores, classes = logits.topk(min(top_k, num_classes), dim=1)
    if num_classes > top_k:
        # An absent class counts as 0, so 0 has to stand for the typical one that was left out.
        rest = logits.scatter(1, classes, -torch.inf).logsumexp(1, keepdim=True)
        scores = scores - (rest - float(np.log(num_classes - top_k)))
    maps = torch.stack([scores, classes.float()], dim=1)
    return maps.half() if num_classes <= HALF_CLASSES else maps


def write_map(path: Path, label_map: torch.Tensor) -> None:
    """Store a (2, k, H, W) map. Its bytes depend on its values alone."""
    buffer = io.BytesIO()
    torch.save(label_map.clone(memory_format=torch.contiguous_format), buffer)
    _write_atomically(path, buffer.getvalue(), '.part')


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
        raise missing_map(path) from error
    except OSError as error:
        raise InputError(f"Can't read the label map {path}: {error.strerror}.") from error
    try:
        return torch.load(data, map_location='cpu', weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive fails in many ways.
        if isinstance(error, pickle.UnpicklingError) and _is_sound_archive(data):
            raise InputError(f'The label map {path} holds more than a tensor. {_REMAKE}') from error
        advice = f'cut short, or not a tensor saved by torch ({type(error).__name__}). {_REMAKE}'
        raise DamagedFileError.of('label map', path, advice) from error


def _is_sound_archive(data: io.BytesIO) -> bool:
    try:
        return zipfile.ZipFile(data).testzip() is None
    except zipfile.BadZipFile:
        return False


def missing_map(path: str, others: int = 0, command: str = 'mmbatch label') -> InputError:
    """The error for a map that isn't there."""
    more = f', and {others:,} more' if others else ''
    return InputError(
        f'The label map {path} is missing{more}. Run `{command}` with the same teacher; it makes '
        'only what is missing.'
    )


def _write_atomically(path: Path, data: bytes, suffix: str) -> None:
    # A fixed name, so that the next run takes over what a killed one left.
    part = path.with_suffix(suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    part.write_bytes(data)
    part.replace(path)
