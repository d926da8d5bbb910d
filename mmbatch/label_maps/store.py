"""Reads and writes label maps of format 2.

A folder has a manifest and several *parts*. A part is a safetensors file with two tensors, which
have one row for each map. ``maps`` is (n, bytes) uint8. ``keys`` is (n, 4) int64: the three
``ImageKeys`` of the image, and a checksum of the map.
"""

import bisect
import hashlib
import itertools
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mmbatch.errors import DamagedFileError, InputError
from mmbatch.label_maps.encoding import MapCodec
from mmbatch.label_maps.manifest import DRAFT, Manifest
from mmbatch.storage.atomic import atomic_write
from mmbatch.storage.file_reading import read_image_bytes

PART_BYTES = 2**27
_ADVICE = 'Run `mmbatch label` again, which makes the maps of that file anew.'
#: The loader limits the number of damaged files, so one file must not cost thousands of samples.
_MAX_DAMAGED = 10


class ImageKeys(NamedTuple):
    """The three hashes of an image file.

    Attributes:
        content: The hash of the file's bytes. This alone decides which image a map belongs to.
        stamp: The hash of its name and ``os.stat``, which finds the map without reading the file.
        name: The hash of its name, for a quick check of a whole dataset.
    """

    content: int
    stamp: int
    name: int

    @classmethod
    def of(cls, path: str, name: str) -> 'ImageKeys':
        """Hash the file at ``path``, whose path within its image folder is ``name``."""
        stamp = stamp_key(path, name)  # First, so that a change during the read is noticed.
        return cls(content_key(path), stamp, name_key(name))


def content_key(path: str) -> int:
    return _key(read_image_bytes(path))


def stamp_key(path: str, name: str) -> int:
    """Return a hash that changes when the file is written, replaced, renamed or copied.

    Programs can set a file's time of modification, but not its time of change or its inode.
    """
    try:
        file = os.stat(path)
    except OSError as error:
        raise InputError(f"Can't read the image {path}: {error.strerror}.") from error
    return name_key(f'{name}/{file.st_size}/{file.st_mtime_ns}/{file.st_ctime_ns}/{file.st_ino}')


def name_key(name: str) -> int:
    return _key(name.encode('utf-8', 'surrogatepass'))


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], 'little', signed=True)


class MapStore:
    """Finds and reads the maps that ``folder`` holds when the store is opened.

    A map belongs to an image's bytes, whatever the file's name. Maps are numbered across all parts.
    The index consists of arrays, so forked workers share its memory.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._arguments, self._codec = (folder, manifest), MapCodec(manifest)
        self._parts = [Part(path, manifest) for path in _find_parts(folder)]
        self._starts = [0, *itertools.accumulate(len(part.keys) for part in self._parts)]
        self._contents, self._stamps = _Index(self._column(0)), _Index(self._column(1))

    def __reduce__(self) -> tuple[type, tuple[Path, Manifest]]:
        """Make a spawned worker open the files itself."""
        return MapStore, self._arguments

    def find(self, path: str, name: str) -> int | None:
        """Return the number of an image's map, or None. ``name`` is its path in its folder."""
        number = self._stamps.find(stamp_key(path, name))
        return self._contents.find(content_key(path)) if number is None else number

    def read(self, number: int) -> np.ndarray:
        """Return a map's scores and class ids, as (2, k, H, W) float32."""
        place = bisect.bisect_right(self._starts, number) - 1
        return self._codec.unpack(self._parts[place].read(number - self._starts[place]))

    def unknown_names(self, names: Sequence[str]) -> list[str]:
        """Return the names that no labelled image had. This reads no image."""
        keys = np.fromiter(map(name_key, names), np.int64, len(names))
        return list(itertools.compress(names, ~np.isin(keys, self._column(2))))

    def _column(self, place: int) -> np.ndarray:
        columns = [part.keys[:, place] for part in self._parts]
        return np.concatenate([np.empty(0, np.int64), *columns])


class _Index:
    def __init__(self, keys: np.ndarray) -> None:
        self.order = keys.argsort(kind='stable')
        self.keys = keys[self.order]

    def find(self, key: int) -> int | None:
        place = self.keys.searchsorted(key)
        found = place < len(self.keys) and self.keys[place] == key
        return int(self.order[place]) if found else None


def _find_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob('maps-*.safetensors'))


class Part:
    """One memory-mapped file of maps. Only its keys are loaded."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self._damaged: set[int] = set()
        try:
            path.open('rb').close()  # safetensors reports any refusal as a missing file.
            file = safe_open(path, 'np')
            self.keys, self._maps = file.get_tensor('keys'), file.get_slice('maps')
        except OSError as error:
            raise InputError(f"Can't read the label maps {path}: {error.strerror}.") from error
        except SafetensorError as error:
            raise self._damaged_error('cut short or not a safetensors file') from error
        if (file.metadata() or {}).get('manifest') != manifest.identity():
            raise InputError(
                f"{path} was made with another teacher or other options than its folder's "
                'manifest gives. Remove it, and run `mmbatch label` again.'
            )
        self._file = file

    def read(self, row: int) -> np.ndarray:
        """Return one map's bytes, after verifying its checksum."""
        data = self._maps[row : row + 1]
        content, _, _, checksum = self.keys[row].tolist()
        if _checksum(data.data, content) == checksum:
            return data
        self._damaged.add(row)
        if len(self._damaged) > _MAX_DAMAGED:
            raise InputError(f'Over {_MAX_DAMAGED} maps in {self.path} are damaged. {_ADVICE}')
        raise self._damaged_error(f'as its map {row} fails its checksum')

    def _damaged_error(self, reason: str) -> DamagedFileError:
        return DamagedFileError.of('label map', str(self.path), f'{reason}. {_ADVICE}')


def remove_damaged_parts(folder: Path, manifest: Manifest) -> list[Path]:
    """Read every map, and delete the files in which one is damaged. Returns their paths."""
    removed = []
    for path in _find_parts(folder):
        try:
            part = Part(path, manifest)
            for row in range(len(part.keys)):
                part.read(row)
        except DamagedFileError:
            path.unlink(missing_ok=True)
            removed.append(path)
    return removed


class PartWriter:
    """Adds maps to a folder, in new parts.

    The current part is rewritten from time to time as it grows, so a kill loses little work.
    Processes that write to the same folder need different ``writer`` numbers.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, writer: int = 0, part_bytes: int = PART_BYTES
    ) -> None:
        self.folder, self.writer, self.part_bytes = folder, writer, part_bytes
        self._codec, self._identity = MapCodec(manifest), manifest.identity()
        self._keys: list[tuple[int, ...]] = []
        self._maps = bytearray()
        self._due = time.monotonic() + 1

    def add(self, keys: ImageKeys, scores: np.ndarray, ids: np.ndarray) -> None:
        """Add an image's map. ``scores`` and ``ids`` are (k, H, W)."""
        data = self._codec.pack(scores, ids)
        self._maps += data
        self._keys.append((*keys, _checksum(data, keys.content)))
        if len(self._maps) >= self.part_bytes:
            self.save()
            self._keys, self._maps = [], bytearray()
        elif time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        if not self._keys:
            return
        start, count = time.monotonic(), len(self._keys)
        # An interrupt may have come between a map and its keys.
        maps = np.frombuffer(self._maps, np.uint8).reshape(-1, self._codec.record.itemsize)[:count]
        tensors: dict[str, np.ndarray] = {'keys': np.array(self._keys, np.int64), 'maps': maps}
        # No other part begins with this image: it would not have been labelled again.
        content, _, name, _ = self._keys[0]
        path = self.folder / f'maps-{(content ^ name) % 2**64:016x}.safetensors'
        with atomic_write(path, DRAFT.format(self.writer)) as draft:
            draft.write_bytes(save(tensors, {'manifest': self._identity}))
        # Wait long enough that saving takes at most a thirtieth of the run's time.
        self._due = time.monotonic() + max(1, 30 * (time.monotonic() - start))


def _checksum(data: bytes | memoryview, content: int) -> int:
    return zlib.crc32(data, zlib.crc32(content.to_bytes(8, 'little', signed=True)))
