"""Finds the transforms in a dataset's pipelines, and binds them to the dataset."""

from collections.abc import Iterator
from typing import Any

from mmbatch.datasets.wrappers import concat_parts, iter_datasets, wrapper_chain
from mmbatch.hosts import has_class_name, has_role
from mmbatch.hosts.private_names import require_private_names


def pipeline_owners(dataset: object) -> list[Any]:
    """Return the outermost datasets that run a pipeline, such as a ``ConcatDataset``'s parts."""
    found = wrapper_chain(dataset)
    owner = next((layer for layer in found if hasattr(layer, 'pipeline')), None)
    if owner is None and (joined := concat_parts(found[-1])):
        return [owner for part in joined for owner in pipeline_owners(part)]
    return [found[-1] if owner is None else owner]


def own_transforms(dataset: Any) -> list[Any]:
    """Return the transforms that this dataset itself runs, except those that a hook turned off."""
    if has_role(dataset, 'mixing_wrappers'):
        require_private_names('reading datasets', dataset)
        skipped = dataset._skip_type_keys or ()
        named = zip(dataset.pipeline, dataset.pipeline_types, strict=False)
        return [transform for transform, name in named if name not in skipped]
    if has_class_name(dataset, 'PlannedDataset'):  # Its ``pipeline`` is the wrapped dataset's.
        return []
    return _children(getattr(dataset, 'pipeline', None))


def pipeline_transforms(dataset: object) -> list[Any]:
    """Return the transforms of ``dataset`` and of all datasets inside it."""
    return [transform for inner in iter_datasets(dataset) for transform in own_transforms(inner)]


def bind_transforms(dataset: object) -> None:
    """Call ``bind_to(pipeline, dataset)`` on each transform that has this method."""
    for inner in iter_datasets(dataset):
        for transform in own_transforms(inner):
            if hasattr(transform, 'bind_to') and hasattr(inner.pipeline, 'transforms'):
                transform.bind_to(inner.pipeline, inner)


def with_nested(transforms: list[Any]) -> Iterator[Any]:
    """Yield the transforms, and all transforms inside them."""
    for transform in transforms:
        yield transform
        yield from with_nested(_children(transform))


def has_results_cache(transform: object) -> bool:
    """Return whether a transform mixes in earlier samples, as mmdet's ``CachedMosaic`` does."""
    return hasattr(transform, 'results_cache') and getattr(transform, 'use_cached', True)


def _children(container: object) -> list[Any]:
    transforms = getattr(container, 'transforms', None)
    if transforms is None:
        return []
    return list(transforms) if isinstance(transforms, (list, tuple)) else [transforms]
