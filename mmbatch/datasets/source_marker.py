"""Writes into each sample's metainfo which source it comes from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Protocol

import numpy as np
from mmengine.structures import BaseDataElement
from torch.utils.data import Dataset

from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.wrappers import find_layout, source_name
from mmbatch.errors import InputError

#: The metainfo keys under which a data sample holds its source's number and name.
SOURCE_INDEX, SOURCE_NAME = 'source_index', 'source_name'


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
