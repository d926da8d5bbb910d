"""Gives sources their names, and finds a source by its name."""

from collections import Counter

from mmengine.registry import DATASETS as ALL_DATASETS

from mmbatch.datasets.wrappers import given_name, source_name, sources_of
from mmbatch.errors import InputError
from mmbatch.registry import DATASETS


@DATASETS.register_module()
def named_source(dataset_type: object, source_name: object, **options: object) -> object:
    """Build a dataset of ``dataset_type`` from ``options``, and give it a ``source_name``."""
    is_text = isinstance(source_name, str) and source_name.strip() and source_name.isprintable()
    if not is_text or str(source_name).strip().isdecimal() or '/' in str(source_name):
        raise InputError(
            f"source_name must be a text such as 'lab', which is no number and has no slash, but "
            f'got {source_name!r}.'
        )
    dataset = ALL_DATASETS.build({'type': dataset_type, **options})
    dataset.source_name = source_name
    return dataset


def given_names(dataset: object) -> list[str | None]:
    """The name that the user gave each source, if any."""
    names = [given_name(source) for source in sources_of(dataset)]
    named = list(filter(None, names))
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise InputError(f'Two sources have the source_name {twice!r}. Give each its own.')
    return names


def shown_names(dataset: object) -> list[str]:
    """A name for each source that no other has."""
    names = [source_name(dataset, number) for number in range(len(given_names(dataset)))]
    counts = Counter(names)
    return [name + f' #{number}' * (counts[name] > 1) for number, name in enumerate(names)]


def find_source(dataset: object, wanted: str) -> int:
    """The number of the source that has this name, or this number."""
    names = shown_names(dataset)
    if wanted in names:
        return names.index(wanted)
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    known = ', '.join(f'{name!r} ({number})' for number, name in enumerate(names[:20]))
    raise InputError(f'There is no source {wanted!r}. Give the name or the number of one: {known}.')
