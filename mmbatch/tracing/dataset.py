"""A twin of a dataset, whose pipelines run on pictures."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from mmengine.dataset import BaseDataset

from mmbatch.datasets.pipelines import own_transforms
from mmbatch.datasets.wrappers import concat_parts, iter_datasets, wrapper_chain
from mmbatch.hosts import PARTNER_METHODS, find_host, has_role
from mmbatch.samplers.partners import unwrapped
from mmbatch.tracing.proxy import make_proxy, seen_as, traced_methods
from mmbatch.tracing.sample import with_pixels
from mmbatch.tracing.transforms import Swapper, trace_mode


def swapped_dataset(dataset: Any, gives_pictures: bool = False, hides_images: bool = False) -> Any:
    """It shares all attributes with ``dataset``, so it follows a hook that changes the pipeline.

    Args:
        gives_pictures: Whether the reader of its samples takes pictures.
        hides_images: Whether that reader may leave a whole image out of sight.
    """
    if not any(
        trace_mode(step) for inner in iter_datasets(dataset) for step in own_transforms(inner)
    ):
        return dataset
    kind, mixes = type(dataset), has_role(dataset, 'mixing_wrappers')
    is_stock = _is_stock(kind)
    gives_pictures &= is_stock
    hides_images |= any('Mosaic' in name for name in swap_table(dataset))
    own: dict[str, object] = {}
    if len(wrapper_chain(dataset)) > 1:
        inner = swapped_dataset(
            dataset.dataset, gives_pictures or (mixes and is_stock), hides_images
        )
        own['dataset'] = seen_as('dataset', lambda _: inner)
    elif joined := concat_parts(dataset):
        # One that has a pipeline of its own takes its parts' samples through that.
        passes_on = gives_pictures and not hasattr(dataset, 'pipeline')
        twins = [swapped_dataset(part, passes_on, hides_images) for part in joined]
        own['datasets'] = seen_as('datasets', lambda _: twins)
    if mixes and is_stock:
        own |= traced_methods(kind, '__getitem__')
        own['pipeline'] = seen_as('pipeline', lambda steps: [asking(step) for step in steps])
        if not gives_pictures:
            read: Any = own['__getitem__']
            own['__getitem__'] = lambda self, index: with_pixels(read(self, index))
    elif isinstance(dataset, BaseDataset):
        if kind.get_data_info.__module__.startswith('mmpose.datasets.'):  # It copies the skeleton.
            own |= traced_methods(kind, 'get_data_info')
        own['pipeline'] = seen_as(
            'pipeline', lambda steps: _swapped(swapper, steps, gives_pictures)
        )
    twin = make_proxy(dataset, own)
    swapper = Swapper(twin, hides_images)
    asking = partial(_Asking, swapper, dataset)
    return twin


def swap_table(dataset: object) -> dict[str, bool]:
    """The names of the dataset's steps, and whether each runs on pictures."""
    table: dict[str, bool] = {}
    replayed = replayed_transforms(dataset)
    for inner in iter_datasets(dataset):
        is_swapped = _is_swapped(inner)
        for step in _reached(own_transforms(inner)):
            name = type(unwrapped(step)).__name__
            if name != 'Compose' and not type(step).__module__.startswith('mmbatch.transforms.'):
                has_way = step in replayed or trace_mode(step) not in (None, 'cached')
                table[name] = table.get(name, True) and is_swapped and has_way
    return table


def replayed_transforms(dataset: object) -> list[object]:
    """The steps with a memory that take the plan's recent draws in its place."""
    owners = (d for d in iter_datasets(dataset) if isinstance(d, BaseDataset) and _is_swapped(d))
    return [
        step for inner in owners for step in own_transforms(inner) if trace_mode(step) == 'cached'
    ]


def _reached(steps: Any) -> Iterator[object]:
    """The steps, and those in their containers. What lies in any other step is left alone."""
    for step in steps if isinstance(steps, (list, tuple)) else [steps]:
        yield step
        if trace_mode(step) == 'container' and step.transforms is not None:
            yield from _reached(step.transforms)


def _is_stock(kind: type) -> bool:
    """Whether only a host's code sees what its pipeline gives."""
    methods = (getattr(kind, name, None) for name in ('__getitem__', 'prepare_data'))
    return all(find_host(method.__module__) for method in methods if method)


def _is_swapped(dataset: object) -> bool:
    """Whether its twin runs its own steps on pictures."""
    if has_role(dataset, 'mixing_wrappers'):
        return _is_stock(type(dataset))
    return isinstance(dataset, BaseDataset) and _is_compose(getattr(dataset, 'pipeline', None))


def _is_compose(pipeline: object) -> bool:
    return type(pipeline).__name__ == 'Compose' and trace_mode(pipeline) == 'container'


def _swapped(swapper: Swapper, pipeline: object, gives_pictures: bool) -> object:
    return _Pipeline(swapper, pipeline, gives_pictures) if _is_compose(pipeline) else pipeline


class _Pipeline:
    def __init__(self, swapper: Swapper, compose: Any, gives_pictures: bool) -> None:
        self._swapper, self.transforms = swapper, compose.transforms
        self._gives_pictures = gives_pictures

    def __call__(self, results: object) -> object:
        results = self._swapper.run(self.transforms, results)
        return results if self._gives_pictures else with_pixels(results)


class _Asking:
    """A step as a mixing wrapper needs it: with the method by which it asks for partners."""

    def __init__(self, swapper: Swapper, wrapper: Any, step: Any) -> None:
        self._step, self._swapper, self._wrapper = step, swapper, wrapper

    def __call__(self, results: Any) -> object:
        if self._swapper.is_left_alone(self._step):
            # The wrapper tries again with the same sample, of which it made only a quick copy.
            return self._step(deepcopy(with_pixels(results)))
        return self._swapper.apply(self._step, results)

    def __getattr__(self, name: str) -> object:
        found = getattr(self._step, name)
        if name in PARTNER_METHODS and self._swapper.is_left_alone(self._step):
            return lambda twin: found(self._wrapper.dataset)  # The twin gives pictures.
        return found
