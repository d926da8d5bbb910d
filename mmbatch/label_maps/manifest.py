"""Reads and writes ``manifest.json``, which records how a folder's label maps were made."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from mmbatch.errors import InputError
from mmbatch.storage.atomic import atomic_write

FORMAT_VERSION = 2
MANIFEST = 'manifest.json'
#: When a folder of format 1 is labelled again, its old manifest is kept under this name.
OLD_MANIFEST = 'manifest-v1.json'
#: A writer's temporary file. The name is fixed, so the next run reuses what a killed run left.
DRAFT = 'draft-{}.tmp'
#: The fields that identify a teacher. Its name is not among them, as its file may be renamed.
_TEACHER = ('weights_sha256', 'classes')
_OPTIONS = ('scale', 'map_shape', 'image_classes')


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The teacher and the options that made a folder's maps.

    Attributes:
        scale: The [width, height] that images were resized to.
        map_shape: [2, k, H, W], for k scores and k class ids in each cell.
        classes: The teacher's class names, or None if it has none.
        image_classes: How many of the k classes, from the first, are the same in every cell.
    """

    teacher: str
    weights_sha256: str
    scale: list[int]
    map_shape: list[int]
    num_classes: int
    classes: list[str] | None
    image_classes: int
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> 'Manifest | None':
        """Return the folder's manifest, or None if it has none, as with the published maps."""
        path = Path(folder, MANIFEST)
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_text('utf-8-sig'))
            if stored['format_version'] == 1:
                stored['image_classes'] = 0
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
        """Write this manifest to a new ``folder``, or check that the folder's manifest matches.

        A folder of format 1 from the same teacher gets the new manifest, and keeps its old files.
        ``writer`` is this process's number among those that write to the folder.
        """
        present = Manifest.read(folder)
        if present is not None:
            is_current = present.format_version == FORMAT_VERSION
            self._check_matches(present, _TEACHER + _OPTIONS * is_current, folder)
            if is_current:
                return
            present._write(folder / OLD_MANIFEST, writer)
        elif any(folder.glob('*.safetensors')) or any(folder.rglob('*.pt')):
            if (folder / MANIFEST).exists():  # Another shard wrote it after the read above.
                return self.claim(folder, writer)
            raise InputError(
                f'{folder} holds .pt or .safetensors files but no {MANIFEST}, so their teacher is '
                'unknown. Label into a new folder.'
            )
        self._write(folder / MANIFEST, writer)

    def identity(self) -> str:
        """Return a hash of all the settings that an image's map depends on."""
        values = json.dumps([getattr(self, name) for name in _TEACHER + _OPTIONS])
        return hashlib.sha256(values.encode()).hexdigest()

    def class_difference(self, classes: Sequence[str]) -> str | None:
        """Describe how a dataset's classes differ from the teacher's, or return None."""
        if len(classes) != self.num_classes:
            return f'the teacher has {self.num_classes} classes and the dataset {len(classes)}'
        for i, (expected, name) in enumerate(zip(self.classes or (), classes, strict=False)):
            if expected != name:
                return f'class {i} is {expected!r} to the teacher and {name!r} in the dataset'
        return None

    def _check_matches(self, present: 'Manifest', names: Sequence[str], folder: Path) -> None:
        for name in names:
            was, now = getattr(present, name), getattr(self, name)
            if was != now:
                raise InputError(
                    f'{folder} was started by the teacher {present.teacher} with {name} '
                    f'{was!s:.60}, but this run ({self.teacher}) has {now!s:.60}. Use the same '
                    'teacher and options, or a new folder.'
                )

    def _write(self, path: Path, writer: int) -> None:
        text = json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False) + '\n'
        with atomic_write(path, DRAFT.format(writer)) as draft:
            draft.write_bytes(text.encode())
