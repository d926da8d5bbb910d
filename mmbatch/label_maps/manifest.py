"""The file that says what made a folder's label maps."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from mmbatch.errors import InputError

FORMAT_VERSION = 2
MANIFEST = 'manifest.json'
#: Where a folder's manifest of format 1 is kept when the folder is labelled again.
OLD_MANIFEST = 'manifest-v1.json'
#: The teacher is known by its weights, as its file may have moved.
_TEACHER = ('weights_sha256', 'classes')
_OPTIONS = ('scale', 'map_shape', 'image_classes')


@dataclasses.dataclass(frozen=True)
class Manifest:
    """``classes`` is None if the teacher doesn't name its classes.

    ``map_shape`` is [2, k, H, W]. The first ``image_classes`` of the k are the same in every cell.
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
        """The folder's manifest. The published maps have none."""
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
        """Start ``folder`` with this manifest, or check that it was started with an equal one.

        A folder of format 1 from the same teacher is started again. Its files are left in place.
        """
        present = Manifest.read(folder)
        if present is not None:
            is_current = present.format_version == FORMAT_VERSION
            self._refuse_another(present, _TEACHER + _OPTIONS * is_current, folder)
            if is_current:
                return
            present._write(folder / OLD_MANIFEST, writer)
        elif any(folder.glob('*.safetensors')) or any(folder.rglob('*.pt')):
            if (folder / MANIFEST).exists():  # Another shard has begun since the look above.
                return self.claim(folder, writer)
            raise InputError(
                f'{folder} holds .pt or .safetensors files but no {MANIFEST}, so their teacher is '
                'unknown. Label into a new folder.'
            )
        self._write(folder / MANIFEST, writer)

    def identity(self) -> str:
        """A hash of all that decides an image's map."""
        values = json.dumps([getattr(self, name) for name in _TEACHER + _OPTIONS])
        return hashlib.sha256(values.encode()).hexdigest()

    def class_difference(self, classes: Sequence[str]) -> str | None:
        """In words, how a dataset's classes differ from the teacher's, if they do."""
        if len(classes) != self.num_classes:
            return f'the teacher has {self.num_classes} classes and the dataset {len(classes)}'
        for place, (taught, name) in enumerate(zip(self.classes or (), classes, strict=False)):
            if taught != name:
                return f'class {place} is {taught!r} to the teacher and {name!r} in the dataset'
        return None

    def _refuse_another(self, present: 'Manifest', names: Sequence[str], folder: Path) -> None:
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
        write_atomically(path, text.encode(), writer)


def write_atomically(path: Path, data: bytes, writer: int) -> None:
    """``writer`` numbers the processes that write to one folder."""
    # A fixed name, so that the next run takes over what a killed one left.
    draft = path.with_name(f'draft-{writer}.tmp')
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(data)
    draft.replace(path)
