"""Lets a transform find the pipeline that is running it."""

from collections.abc import Iterator

from mmbatch.context import current_sample, foreign
from mmbatch.datasets.wrappers import concat_parts, iter_datasets, wrapper_chain


def find_pipeline(transform: object) -> tuple[object, object]:
    """Return the ``Compose`` and the dataset that are running ``transform``. Either may be None.

    This serves a transform whose ``bind_to`` was never called, for example because its dataset
    keeps the ``Compose`` in an attribute other than ``pipeline``. A planned loader names its
    dataset, so the call stack is read only under other loaders.
    """
    if (sample := current_sample.get()) is None:
        return foreign().calling_pipeline()
    for dataset in iter_datasets(sample.dataset):
        for value in getattr(dataset, '__dict__', {}).values():
            if type(value).__name__ == 'Compose' and transform in _flatten(value):
                return value, dataset
    return None, None


def transforms_after(transform: object, dataset: object) -> list[object] | None:
    """Return the transforms that run after ``transform``, or None if ``dataset`` doesn't run it."""
    outer: list[object] = []
    for wrapper in wrapper_chain(dataset):
        transforms = list(_flatten(getattr(wrapper, 'pipeline', [])))
        if transform in transforms:
            return transforms[transforms.index(transform) + 1 :] + outer
        outer = transforms + outer
    for source in concat_parts(wrapper):
        if (inner := transforms_after(transform, source)) is not None:
            return inner + outer
    return None


def _flatten(transform: object) -> Iterator[object]:
    """Yield a transform, or each one of a list, followed by the transforms that it wraps."""
    if isinstance(transform, list):
        for inner in transform:
            yield from _flatten(inner)
        return
    yield transform
    attributes = getattr(transform, '__dict__', {})
    for name in ('transforms', 'transform', 'step'):
        if name in attributes:
            yield from _flatten(attributes[name])
