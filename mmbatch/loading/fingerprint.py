"""A digest that changes if a dataset's samples, labels or order do, but not if its folder moves."""

import hashlib
import marshal
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice

import numpy as np
from mmengine.dataset import BaseDataset

from mmbatch.datasets.derived import index_key
from mmbatch.datasets.sources.source import Source
from mmbatch.datasets.wrappers import iter_datasets, leaf_datasets, sampled_data_infos
from mmbatch.hosts import LABEL_FIELDS
from mmbatch.samplers.state import SAMPLES, Fingerprint
from mmbatch.storage.index import cached_value

# Stored fingerprints depend on these numbers.
_FILES_CHECKED, _CHUNK = 64, 500
_FILE_FIELDS = ('img_name', 'img_path')


def dataset_fingerprint(dataset: Sized) -> Fingerprint:
    sampled = hashlib.sha256()
    for leaf in leaf_datasets(dataset):
        for info in sampled_data_infos(leaf, _FILES_CHECKED):
            sampled.update(os.fsencode(os.path.basename(str(info.get('img_path', '')))))
    inners = list(iter_datasets(dataset))
    if any(keys := [index_key(inner) for inner in inners]):
        keys = [key or _digest([inner]) for key, inner in zip(keys, inners, strict=True)]
        complete = cached_value(('fingerprint', keys), lambda: _digest(inners))
    else:
        complete = _digest(inners)
    digests = {'file names': sampled.hexdigest()[:16], SAMPLES: complete}
    return {'dataset size': len(dataset), **digests}


def _digest(datasets: Sequence[object]) -> str:
    digest = hashlib.sha256()
    for dataset in datasets:
        for column in _columns(dataset):
            digest.update(_as_bytes(column))
    return digest.hexdigest()[:16]


def _columns(dataset: object) -> Iterator[object]:
    """Yield the file names and labels that this dataset lists, without those of inner datasets."""
    if isinstance(dataset, Source):
        yield from dataset.fingerprint_columns()
        return
    attributes = getattr(dataset, '__dict__', {})
    if not isinstance(dataset, BaseDataset):
        # torch's and torchvision's datasets keep them in these attributes.
        listed = attributes.get('samples')
        if isinstance(listed, list) and listed and isinstance(listed[0], tuple):
            yield _file_names([sample[0] for sample in listed if isinstance(sample[0], str)])
        for name in ('targets', 'indices'):
            if isinstance(attributes.get(name), (list, np.ndarray)):
                yield attributes[name]
        return
    infos = _data_list(dataset)
    while chunk := list(islice(infos, _CHUNK)):
        for field in (*_FILE_FIELDS, *LABEL_FIELDS):
            if field in chunk[0]:
                column = [info.get(field) for info in chunk]
                yield _file_names(column) if field in _FILE_FIELDS else column


def _data_list(dataset: BaseDataset) -> Iterator[Mapping[str, object]]:
    """Return the entries as they are stored. ``get_data_info`` takes ten times as long."""
    if not hasattr(dataset, 'data_bytes'):
        return iter(getattr(dataset, 'data_list', ()))
    ends = dataset.data_address.tolist()
    stored = map(dataset.data_bytes.data.__getitem__, map(slice, [0, *ends], ends))
    return map(pickle.loads, stored)


def _file_names(paths: Sequence[object]) -> str:
    return '\0'.join([str(path).rpartition('/')[2] for path in paths])


def _as_bytes(values: object) -> bytes:
    if isinstance(values, np.ndarray):
        # The bytes of an array of objects, such as pandas' strings, are their addresses.
        values = values.tolist() if values.dtype.hasobject else np.ascontiguousarray(values)
    try:
        # Unlike a pickle, this version depends on the values alone, in any Python and NumPy.
        return marshal.dumps(values, 2)  # type: ignore[arg-type]
    except ValueError:  # Objects that have no stable form.
        return b''
