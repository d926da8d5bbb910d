"""The safetensors files that hold the maps of format 2, many to a file.

``maps`` is (n, bytes) uint8. ``keys`` is (n, 4) int64: an image's three keys and a checksum.
"""

import time
import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mmbatch.errors import DamagedFileError, InputError
from mmbatch.label_maps.encoding import MapBytes
from mmbatch.label_maps.image_keys import ImageKeys
from mmbatch.label_maps.manifest import Manifest, write_atomically

PART_BYTES = 2**27
_MEND = 'Run `mmbatch label` again, which makes the maps of that file anew.'
#: The loader counts damaged files, and one part must not hide thousands of samples from it.
_MOST_DAMAGED = 10


def find_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob('maps-*.safetensors'))


class Part:
    """One file, mapped into memory. Only its keys are loaded."""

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
            raise self._damage('cut short or not a safetensors file') from error
        if (file.metadata() or {}).get('manifest') != manifest.identity():
            raise InputError(
                f"{path} was made with another teacher or other options than its folder's "
                'manifest gives. Remove it, and run `mmbatch label` again.'
            )
        self._file = file

    def read(self, row: int) -> np.ndarray:
        """One map's checked bytes."""
        data = self._maps[row : row + 1]
        content, _, _, checksum = self.keys[row].tolist()
        if _checksum(data.data, content) == checksum:
            return data
        self._damaged.add(row)
        if len(self._damaged) > _MOST_DAMAGED:
            raise InputError(f'Over {_MOST_DAMAGED} maps in {self.path} are damaged. {_MEND}')
        raise self._damage(f'as its map {row} fails its checksum')

    def _damage(self, how: str) -> DamagedFileError:
        return DamagedFileError.of('label map', str(self.path), f'{how}. {_MEND}')


def remove_damaged_parts(folder: Path, manifest: Manifest) -> list[Path]:
    """Read every map, and delete the files in which one is damaged. Returns their paths."""
    removed = []
    for path in find_parts(folder):
        if not _is_sound(path, manifest):
            path.unlink(missing_ok=True)
            removed.append(path)
    return removed


def _is_sound(path: Path, manifest: Manifest) -> bool:
    try:
        part = Part(path, manifest)
        for row in range(len(part.keys)):
            part.read(row)
    except DamagedFileError:
        return False
    return True


class PartWriter:
    """Adds maps to a folder, in files of its own. ``writer`` numbers those that run at once.

    The file that is filling is replaced by a longer one now and then, so a kill loses little.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, writer: int = 0, part_bytes: int = PART_BYTES
    ) -> None:
        self.folder, self.writer, self.part_bytes = folder, writer, part_bytes
        self._bytes, self._identity = MapBytes(manifest), manifest.identity()
        self._keys: list[tuple[int, ...]] = []
        self._maps = bytearray()
        self._due = time.monotonic() + 1

    def add(self, keys: ImageKeys, scores: np.ndarray, ids: np.ndarray) -> None:
        """``scores`` and ``ids`` are (k, H, W)."""
        data = self._bytes.pack(scores, ids)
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
        maps = np.frombuffer(self._maps, np.uint8).reshape(-1, self._bytes.record.itemsize)[:count]
        tensors: dict[str, np.ndarray] = {'keys': np.array(self._keys, np.int64), 'maps': maps}
        # No other part begins with this image: it would not have been labelled again.
        content, _, name, _ = self._keys[0]
        path = self.folder / f'maps-{(content ^ name) % 2**64:016x}.safetensors'
        write_atomically(path, save(tensors, {'manifest': self._identity}), self.writer)
        # Saving takes at most a thirtieth of the time.
        self._due = time.monotonic() + max(1, 30 * (time.monotonic() - start))


def _checksum(data: bytes | memoryview, content: int) -> int:
    return zlib.crc32(data, zlib.crc32(content.to_bytes(8, 'little', signed=True)))
