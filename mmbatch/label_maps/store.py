"""Finding an image's map in a folder of format 2."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmbatch.label_maps.encoding import MapBytes
from mmbatch.label_maps.image_keys import content_key, name_key, stamp_key
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.parts import Part, find_parts


class MapStore:
    """The maps that ``folder`` holds now. A map belongs to an image's bytes, under any name.

    Maps are numbered through all parts. The index is arrays, which forked workers share.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._opened, self._bytes = (folder, manifest), MapBytes(manifest)
        self._parts = [Part(path, manifest) for path in find_parts(folder)]
        self._starts = [0, *itertools.accumulate(len(part.keys) for part in self._parts)]
        self._contents, self._stamps = _Index(self._column(0)), _Index(self._column(1))

    def __reduce__(self) -> tuple[type, tuple[Path, Manifest]]:
        """A spawned worker opens the files for itself."""
        return MapStore, self._opened

    def find(self, path: str, name: str) -> int | None:
        """The number of the map of the file ``path``, which is ``name`` in its image folder."""
        number = self._stamps.find(stamp_key(path, name))
        return self._contents.find(content_key(path)) if number is None else number

    def read(self, number: int) -> np.ndarray:
        """The (2, k, H, W) float32 scores and class ids."""
        place = bisect.bisect_right(self._starts, number) - 1
        return self._bytes.unpack(self._parts[place].read(number - self._starts[place]))

    def strangers(self, names: Sequence[str]) -> list[str]:
        """The names under which no image was labelled. No image is touched."""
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
