"""Gives sources their names, and writes each sample's source into its metainfo."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from mmengine.registry import DATASETS as ALL_DATASETS
from mmengine.structures import BaseDataElement
from torch.utils.data import Dataset

from mmbatch.datasets.wrappers import find_layout, given_name, source_name, sources_of
from mmbatch.errors import InputError
from mmbatch.registry import DATASETS

#: The metainfo keys under which a data sample holds its source's number and name.
SOURCE_INDEX, SOURCE_NAME = 'source_index', 'source_name'


@DATASETS.register_module()
def named_source(dataset_type: str | Callable[..., Any], source_name: str, **options: Any) -> Any:
    """Build a dataset and give it a name, by which ratios, logs and metrics refer to it.

    Under ``mmbatch train``, write ``source_name='lab'`` in the dataset's config instead. Use
    ``type='mmbatch.named_source'`` where another script builds the config.

    Args:
        dataset_type: The dataset's class, or its name in MMEngine's ``DATASETS`` registry.
        source_name: The name. It must not be a number, and must have no slash.
        **options: The dataset's arguments.

    Returns:
        The dataset, with the attribute ``source_name``.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch import ImageFolder, named_source
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> draw_shapes(Path('night'), 'night', count=6)
        >>> dataset = named_source(ImageFolder, 'night', data_root='night')
        >>> dataset.source_name, len(dataset)
        ('night', 6)
    """
    if not is_source_name(source_name):
        raise InputError(
            f"source_name must be a text such as 'lab', which is no number and has no slash, but "
            f'got {source_name!r}.'
        )
    dataset = ALL_DATASETS.build({'type': dataset_type, **options})
    dataset.source_name = source_name
    return dataset


def is_source_name(name: object) -> bool:
    """Return whether a source may have this name. Metrics' keys and ``--source`` contain it."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        return False
    return not name.strip().isdecimal() and '/' not in name


def given_names(dataset: object) -> list[str | None]:
    """Return the name that the user gave each source, or None where there is none."""
    names = [given_name(source) for source in sources_of(dataset)]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f'Two sources have the source_name {name!r}. Give each its own.')
    return names


def shown_names(dataset: object) -> list[str]:
    """Return a unique name for each source, to show in logs and reports."""
    names = [source_name(dataset, number) for number in range(len(given_names(dataset)))]
    counts = Counter(names)
    return [name + f' #{number}' * (counts[name] > 1) for number, name in enumerate(names)]


def find_source(dataset: object, wanted: str) -> int:
    """Return the number of the source whose name or number is ``wanted``."""
    names = shown_names(dataset)
    if wanted in names:
        return names.index(wanted)
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    known = ', '.join(f'{name!r} ({number})' for number, name in enumerate(names[:20]))
    raise InputError(f'There is no source {wanted!r}. Give the name or the number of one: {known}.')


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class SourceMarker:
    """Writes a sample's source into its metainfo, if the dataset has several or a named one."""

    def __init__(self, dataset: object) -> None:
        self._names: dict[int, str] = {}
        self._dataset, self._layout = dataset, None
        if len(names := given_names(dataset)) > 1 or any(names):
            with suppress(InputError):  # A wrapper that only mmbatch's samplers refuse.
                self._layout = find_layout(dataset)

    def mark(self, sample: object, index: int) -> None:
        if self._layout is None or not isinstance(sample, Mapping):
            return
        source = int(self._layout.source_of(np.array([index]))[0])
        if source not in self._names:
            self._names[source] = source_name(self._dataset, source)
        for element in iter_data_samples(sample.get('data_samples')):
            element.set_field(source, SOURCE_INDEX, field_type='metainfo')
            element.set_field(self._names[source], SOURCE_NAME, field_type='metainfo')


def iter_data_samples(packed: object) -> Iterator[BaseDataElement]:
    """Yield the data sample, or the data samples of its branches or views."""
    if isinstance(packed, BaseDataElement):
        yield packed
    elif isinstance(packed, (Mapping, list, tuple)):
        for inner in packed.values() if isinstance(packed, Mapping) else packed:
            yield from iter_data_samples(inner)


class MarkedDataset(Dataset[object]):
    """Wrapper that marks each sample's source, for a loader that has no plan.

    All other attributes are the wrapped dataset's.
    """

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset, self._marker = dataset, SourceMarker(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        self._marker.mark(sample := self.dataset[index], index)
        return sample

    def __getattr__(self, name: str) -> object:
        if name == 'dataset' or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.dataset, name)
