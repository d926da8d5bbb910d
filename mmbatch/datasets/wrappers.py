"""Looks inside dataset wrappers and concatenations.

A source is one of the datasets that the outermost concatenation joins. A leaf is a dataset that
holds samples itself.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset, ClassBalancedDataset, RepeatDataset
from torch.utils.data import Subset

from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name, has_role
from mmbatch.hosts.private_names import require_private_names
from mmbatch.plan.layout import Layout, ListedLayout, RepeatedLayout
from mmbatch.plan.ragged import Ragged


def concat_parts(dataset: Any) -> list[Any]:
    """Return the datasets that ``dataset`` concatenates, or [] if it is no concatenation."""
    joins = has_role(dataset, 'concat_datasets') and hasattr(dataset, 'datasets')
    return list(dataset.datasets) if joins else []


def wrapper_chain(dataset: Any) -> list[Any]:
    """Return ``dataset`` and the datasets that it wraps, down to a concatenation or a leaf."""
    found = [dataset]
    while has_role(dataset, 'dataset_wrappers') and hasattr(dataset, 'dataset'):
        found.append(dataset := dataset.dataset)
    return found


def is_same_dataset(dataset: object, other: object) -> bool:
    """Return whether the two are one dataset, or proxies that share its attributes."""
    return getattr(dataset, '__dict__', dataset) is getattr(other, '__dict__', other)


def iter_datasets(dataset: object) -> Iterator[Any]:
    """Yield ``dataset`` and all the datasets inside it."""
    found = wrapper_chain(dataset)
    yield from found
    for part in concat_parts(found[-1]):
        yield from iter_datasets(part)


def leaf_datasets(dataset: object) -> list[Any]:
    """Return the datasets inside ``dataset`` that hold samples themselves."""
    inner = wrapper_chain(dataset)[-1]
    return [leaf for part in concat_parts(inner) for leaf in leaf_datasets(part)] or [inner]


def inner_index(wrapper: object, index: int) -> int:
    """Return the index in ``wrapper.dataset`` of the wrapper's sample ``index``."""
    if isinstance(wrapper, RepeatDataset):
        return index % len(wrapper.dataset)
    indices = _selected_indices(wrapper)
    return index if indices is None else int(indices[index])


def leaf_at(dataset: object, index: int) -> Any:
    """Return the leaf that holds the sample ``index`` of ``dataset``."""
    for layer in wrapper_chain(dataset):
        index = inner_index(layer, index)
    for part in concat_parts(layer):
        if index < len(part):
            return leaf_at(part, index)
        index -= len(part)
    return layer


def find_layout(dataset: Any) -> Layout:
    """Return which indices of ``dataset`` belong to which source."""
    if has_class_name(dataset, '_SlicedDataset'):
        raise InputError(
            'num_batch_per_epoch would train on the first samples of the dataset only. Remove it '
            'and give the sampler epoch_size=, the number of samples in an epoch.'
        )
    *wrappers, inner = wrapper_chain(dataset)
    if not concat_parts(inner):
        return Layout([len(dataset)])
    layout = Layout(_part_sizes(inner))
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, RepeatDataset):
            layout = RepeatedLayout(layout, wrapper.times)
        elif (indices := _selected_indices(wrapper)) is not None:
            layout = ListedLayout(layout, np.asarray(indices, np.int64))
    return layout


def sources_of(dataset: object) -> list[Any]:
    """Return the parts of the outermost concatenation or, without one, ``[dataset]``."""
    return concat_parts(wrapper_chain(dataset)[-1]) or [dataset]


def given_name(source: object) -> str | None:
    """Return the ``source_name`` of a dataset, or of one that it wraps."""
    names = (getattr(layer, 'source_name', None) for layer in wrapper_chain(source))
    return next((name for name in names if isinstance(name, str)), None)


def source_name(dataset: object, source: int) -> str:
    """Return the source's given name, or else its class with its annotation file or folder."""
    part = sources_of(dataset)[source]
    if name := given_name(part):
        return name
    part = wrapper_chain(part)[-1]
    for attribute in ('ann_file', 'data_root', 'root'):
        if isinstance(path := getattr(part, attribute, None), (str, os.PathLike)) and path:
            return f'{type(part).__name__}({os.path.basename(os.path.normpath(path))})'
    return type(part).__name__


def per_sample(dataset: object, read: Callable[[Any], Ragged], needed_by: str) -> Ragged:
    """Call ``read`` on each leaf, and return its rows in the order of ``dataset``'s indices.

    ``needed_by`` names the feature that needs the rows, for an error message.
    """
    *wrappers, inner = wrapper_chain(dataset)
    if not (joined := concat_parts(inner)):
        rows = read(inner) if len(inner) else Ragged(np.zeros(0, np.int64))
    elif _part_sizes(inner) != [len(part) for part in joined]:
        raise InputError(
            f'{needed_by} must know which sample an index is, but with sample_ratio_factor, '
            'CombinedDataset picks that at random. Remove sample_ratio_factor and give the '
            'sampler a source_ratio.'
        )
    else:
        rows = Ragged.join([per_sample(part, read, needed_by) for part in joined])
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, RepeatDataset):
            rows = rows.take(np.tile(np.arange(len(rows)), wrapper.times))
        elif (indices := _selected_indices(wrapper)) is not None:
            rows = rows.take(np.asarray(indices, np.int64))
    return rows


def data_info(dataset: Any, index: int) -> dict[str, Any]:
    """Return a sample's entry in the data list, or {} if the dataset has no data list."""
    if not hasattr(dataset, 'get_data_info'):
        return {}
    # mmpose's method only adds deep copies of the skeleton, which take most of its time.
    if dataset.get_data_info.__module__.startswith('mmpose.'):
        return BaseDataset.get_data_info(dataset, index)
    return dataset.get_data_info(index)


def sampled_data_infos(dataset: Any, most: int = 64) -> Iterator[dict[str, Any]]:
    """Yield the ``data_info`` of up to ``most`` samples, evenly spread over the dataset."""
    return (data_info(dataset, i) for i in range(0, len(dataset), len(dataset) // most + 1))


def _part_sizes(inner: Any) -> list[int]:
    require_private_names('reading datasets', inner)
    # CombinedDataset's own lengths include sample_ratio_factor.
    return list(getattr(inner, '_lens', None) or map(len, inner.datasets))


def _selected_indices(wrapper: object) -> Sequence[int] | None:
    if isinstance(wrapper, ClassBalancedDataset):
        wrapper.full_init()
        return wrapper.repeat_indices
    return wrapper.indices if isinstance(wrapper, Subset) else None


def metainfo_of(dataset: object) -> Mapping[str, object]:
    """Return the dataset's metainfo, or {}. If mmdet gives one for each source, the first."""
    metainfo = getattr(dataset, 'metainfo', None) or {}
    return metainfo[0] if isinstance(metainfo, list) else metainfo


def class_names_of(dataset: object) -> list[str]:
    """Return the class names of the first dataset inside ``dataset`` that has any."""
    for one in iter_datasets(dataset):
        names = metainfo_of(one).get('classes', getattr(one, 'classes', None))
        if isinstance(names, (list, tuple)) and names:
            return [str(name) for name in names]
    return []
