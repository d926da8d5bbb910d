"""Finds the image file of a sample before it is loaded, so that it can be read ahead.

This is done only if all the code up to the loading transform is tested code. Other code might
notice the extra call of ``get_data_info``, change the path, or write the file just in time.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from numbers import Integral
from pathlib import PurePath
from typing import Any

from mmbatch.datasets.pipelines import own_transforms, with_nested
from mmbatch.datasets.wrappers import concat_parts, data_info, inner_index, wrapper_chain
from mmbatch.hosts import has_class_name
from mmbatch.storage.cached_images import ImageLoader
from mmbatch.storage.pil_images import RGB_LOADER, read_image
from mmbatch.tracing.dataset import DATASET_METHODS, swap_reasons
from mmbatch.tracing.image_loading import image_loader_of
from mmbatch.tracing.tested import why_untested
from mmbatch.tracing.transforms import trace_mode

File = tuple[str, ImageLoader]


class UpcomingFiles:
    """Maps a dataset's indices to their image files.

    Args:
        swap: Whether the hosts' loading transforms are swapped. If not, they read their own files.

    Attributes:
        knows_all: Whether the files of all sources are known.
    """

    def __init__(self, dataset: object, swap: bool) -> None:
        self.knows_all = True
        reasons = swap_reasons(dataset) if swap else {}
        self._swapped = {name for name, reason in reasons.items() if not reason}
        self._find = self._finder(dataset, [])
        self._last: dict[Integral, File | None] = {}

    def of(self, indices: Sequence[Any]) -> list[File]:
        """Return the files of those samples for which they are known."""
        found = dict.fromkeys(index for index in indices if isinstance(index, Integral))
        for index in found:
            with suppress(Exception):  # Loading the sample will raise the error.
                found[index] = self._last[index] if index in self._last else self._find(int(index))
        self._last = found  # The next call asks for about half of them again.
        return [file for i in indices if isinstance(i, Integral) and (file := found[i])]

    def _finder(self, dataset: Any, later: list[Any]) -> Callable[[int], File | None]:
        """Return the map for ``dataset``. The datasets around it run the transforms ``later``."""
        if why_untested(dataset, *DATASET_METHODS):
            return self._unknown()
        transforms = [*own_transforms(dataset), *later]
        if len(wrapper_chain(dataset)) > 1:
            find_inner = self._finder(dataset.dataset, transforms)
            return lambda index: find_inner(inner_index(dataset, index))
        if parts := concat_parts(dataset):
            starts = [0, *accumulate(map(len, parts))]
            if starts[-1] != len(dataset):  # CombinedDataset then picks its samples at random.
                return self._unknown()
            finders = [self._finder(part, transforms) for part in parts]

            def find_in_part(index: int) -> File | None:
                part = bisect_right(starts, index) - 1
                return finders[part](index - starts[part])

            return find_in_part
        if has_class_name(dataset, 'DatasetFolder') and dataset.loader is read_image:
            return lambda index: (str(dataset.samples[index][0]), RGB_LOADER)
        if (loader := self._loader(transforms)) is None:
            return self._unknown()

        def find(index: int) -> File | None:
            info = data_info(dataset, index)
            is_file = 'img' not in info and isinstance(info.get('img_path'), (str, PurePath))
            return (str(info['img_path']), loader) if is_file else None

        return find

    def _loader(self, transforms: list[Any]) -> ImageLoader | None:
        for transform in with_nested(transforms):
            if (mode := trace_mode(transform)) is None:
                break
            if mode == 'loading' and hasattr(transform, 'image_loader'):  # mmbatch's own.
                return transform.image_loader(transform.min_side)
            if mode == 'loading':
                is_swapped = type(transform).__name__ in self._swapped
                return image_loader_of(transform) if is_swapped else None
        return None

    def _unknown(self) -> Callable[[int], None]:
        self.knows_all = False
        return lambda index: None
