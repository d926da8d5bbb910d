"""Keeps what is derived from a dataset's records in the index, so that it is computed once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mmbatch.storage.index import cached_value

T = TypeVar('T')


def index_key(dataset: object) -> str | None:
    """Return a value that changes whenever the dataset's records do, or None if there is none.

    mmbatch's own datasets have it as ``index_key``. For a host's dataset,
    ``mmbatch.loading.indexed_datasets`` attaches it to the array of records.
    """
    if type(dataset).__module__.startswith('mmbatch.'):
        return getattr(dataset, 'index_key', None)
    key_of = getattr(getattr(dataset, 'data_bytes', None), 'index_key_of', None)
    return key_of(dataset) if key_of else None


def derived(dataset: object, key: object, compute: Callable[[], T], files: Sequence[str] = ()) -> T:
    """Return ``compute()``, which is stored if the dataset's records came from the index.

    Args:
        dataset: A dataset that holds samples itself.
        key: A name for the result, with all that affects it other than the records.
        compute: Returns a picklable result.
        files: The files that ``compute`` reads. They may have changed since the records were read.
    """
    records = index_key(dataset)
    return compute() if records is None else cached_value((key, records), compute, files)
