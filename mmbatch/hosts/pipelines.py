"""Finds the steps of a dataset's pipelines, and binds them to it."""

from collections.abc import Iterator
from typing import Any

from mmbatch.hosts.records import is_a, is_among
from mmbatch.hosts.wrappers import every_dataset, layers, parts


def pipeline_owners(dataset: object) -> list[object]:
    """The outermost datasets that run a pipeline. A ``ConcatDataset`` leaves that to its parts."""
    found = layers(dataset)
    owner = next((layer for layer in found if hasattr(layer, 'pipeline')), None)
    if owner is None and (joined := parts(found[-1])):
        return [owner for part in joined for owner in pipeline_owners(part)]
    return [found[-1] if owner is None else owner]


def own_steps(dataset: Any) -> list[Any]:
    """The steps that this very dataset runs, less any that a switch turned off."""
    if is_among(dataset, 'mixing_wrappers'):
        named = zip(dataset.pipeline, dataset.pipeline_types, strict=False)
        return [step for step, name in named if name not in (dataset._skip_type_keys or ())]
    return [] if is_a(dataset, 'PlannedDataset') else _inside(getattr(dataset, 'pipeline', None))


def pipeline_steps(dataset: object) -> list[Any]:
    """The steps of ``dataset`` and of those inside it."""
    return [step for inner in every_dataset(dataset) for step in own_steps(inner)]


def bind_steps(dataset: object) -> None:
    """Call ``bind_to(pipeline, dataset)`` on each step that has it, with the step's own dataset."""
    for inner in every_dataset(dataset):
        for step in own_steps(inner):
            if hasattr(step, 'bind_to') and hasattr(inner.pipeline, 'transforms'):
                step.bind_to(inner.pipeline, inner)


def with_nested(steps: list[Any]) -> Iterator[Any]:
    """The steps, and those that any of them runs."""
    for step in steps:
        yield step
        yield from with_nested(_inside(step))


def has_a_memory(step: object) -> bool:
    """Whether a transform mixes in earlier samples, as mmdet's ``CachedMosaic`` does."""
    return hasattr(step, 'results_cache') and getattr(step, 'use_cached', True)


def transforms_with_a_memory(dataset: object) -> list[str]:
    """The names of the steps that mix in earlier samples, where a resume can't replay them."""
    steps = with_nested(pipeline_steps(dataset))
    replays = getattr(dataset, 'replays', lambda step: False)
    return sorted({type(s).__name__ for s in steps if has_a_memory(s) and not replays(s)})


def _inside(container: object) -> list[Any]:
    steps = getattr(container, 'transforms', None)
    if steps is None:
        return []
    return list(steps) if isinstance(steps, (list, tuple)) else [steps]
