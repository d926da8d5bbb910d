"""Tells from a pipeline which records it expects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, get_args

from mmbatch.datasets.formats.annotations import Task
from mmbatch.datasets.pipelines import with_nested
from mmbatch.hosts import HOSTS, names_with_role

#: mmpose's word for whether a sample is one person ('topdown') or a whole image ('bottomup').
DataMode = Literal['topdown', 'bottomup']


def task_of_pipeline(pipeline: Iterable[object]) -> tuple[Task | None, DataMode | None]:
    """Return the task of transforms or of their configs, and for keypoints the mode.

    Both are None if the pipeline doesn't show them.
    """
    names, loads_masks = set(), False
    for class_names, options in _described(pipeline):
        names |= class_names
        loads_masks |= bool(options.get('with_mask'))
    for mode in get_args(DataMode):
        if any(names.intersection(host.pose_modes.get(mode, '').split()) for host in HOSTS):
            return 'keypoints', mode
    if names & names_with_role('box_transforms'):
        return 'masks' if loads_masks else 'boxes', None
    return 'classification' if names & names_with_role('class_packers') else None, None


def _described(pipeline: Iterable[object]) -> Iterator[tuple[set[str], Mapping[str, object]]]:
    """Yield the names of each transform's class and of its bases, with its options."""
    for transform in with_nested(list(pipeline)):
        if isinstance(transform, (list, tuple)):
            yield from _described(transform)
        elif isinstance(transform, Mapping):
            kind = transform.get('type')
            yield {getattr(kind, '__name__', str(kind)).rpartition('.')[2]}, transform
            yield from _described([transform.get('transforms') or ()])
        else:
            names = {base.__name__ for base in type(transform).__mro__}
            yield names, getattr(transform, '__dict__', {})
