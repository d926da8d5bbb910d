"""Finds the steps of a dataset's pipelines, and binds them to it."""

from collections.abc import Iterator
from typing import Any

from mmbatch.datasets.wrappers import concat_parts, iter_datasets, wrapper_chain
from mmbatch.hosts import has_class_name, has_role


def pipeline_owners(dataset: object) -> list[object]:
    """The outermost datasets that run a pipeline. A ``ConcatDataset`` leaves that to its parts."""
    found = wrapper_chain(dataset)
    owner = next((layer for layer in found if hasattr(layer, 'pipeline')), None)
    if owner is None and (joined := concat_parts(found[-1])):
        return [owner for part in joined for owner in pipeline_owners(part)]
    return [found[-1] if owner is None else owner]


def own_transforms(dataset: Any) -> list[Any]:
    """The steps that this very dataset runs, less any that a switch turned off."""
    if has_role(dataset, 'mixing_wrappers'):
        named = zip(dataset.pipeline, dataset.pipeline_types, strict=False)
        return [step for step, name in named if name not in (dataset._skip_type_keys or ())]
    return (
        []
        if has_class_name(dataset, 'PlannedDataset')
        else _inside(getattr(dataset, 'pipeline', None))
    )


def pipeline_transforms(dataset: object) -> list[Any]:
    """The steps of ``dataset`` and of those inside it."""
    return [step for inner in iter_datasets(dataset) for step in own_transforms(inner)]


def bind_transforms(dataset: object) -> None:
    """Call ``bind_to(pipeline, dataset)`` on each step that has it, with the step's own dataset."""
    for inner in iter_datasets(dataset):
        for step in own_transforms(inner):
            if hasattr(step, 'bind_to') and hasattr(inner.pipeline, 'transforms'):
                step.bind_to(inner.pipeline, inner)


def with_nested(steps: list[Any]) -> Iterator[Any]:
    """The steps, and those that any of them runs."""
    for step in steps:
        yield step
        yield from with_nested(_inside(step))


def has_results_cache(step: object) -> bool:
    """Whether a transform mixes in earlier samples, as mmdet's ``CachedMosaic`` does."""
    return hasattr(step, 'results_cache') and getattr(step, 'use_cached', True)


def transforms_with_results_cache(dataset: object) -> list[str]:
    """The names of the steps that mix in earlier samples, where a resume can't replay them."""
    steps = with_nested(pipeline_transforms(dataset))
    replays = getattr(dataset, 'replays', lambda step: False)
    return sorted({type(s).__name__ for s in steps if has_results_cache(s) and not replays(s)})


def _inside(container: object) -> list[Any]:
    steps = getattr(container, 'transforms', None)
    if steps is None:
        return []
    return list(steps) if isinstance(steps, (list, tuple)) else [steps]
