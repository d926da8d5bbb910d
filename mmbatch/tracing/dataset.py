"""Builds a dataset's proxy, whose pipelines run on lazy images, and reports what is swapped."""

import sys
from abc import ABCMeta
from collections import UserList
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from mmengine.dataset import BaseDataset

from mmbatch.datasets.pipelines import own_transforms
from mmbatch.datasets.sources.dataset import Sources
from mmbatch.datasets.wrappers import concat_parts, iter_datasets, wrapper_chain
from mmbatch.hosts import PARTNER_METHODS, has_role, listed_trace_mode
from mmbatch.samplers.partners import unwrapped
from mmbatch.tracing.boxes import BOX_METHODS
from mmbatch.tracing.lazy_ops import traced_methods
from mmbatch.tracing.masks import MASK_METHODS
from mmbatch.tracing.proxy import attribute_view, make_proxy, unproxied
from mmbatch.tracing.sample import make_real
from mmbatch.tracing.tested import forget_if_patched, why_untested
from mmbatch.tracing.transforms import LeftAlone, Shortcuts, Swapper, trace_mode, why_left_alone

#: The methods by which a loader or a mixing transform reads a dataset.
DATASET_METHODS = ('__getitem__', 'get_data_info')
#: The host classes that have fast forms: the module, the class and the methods that are replaced.
REPLACED_CLASSES = (
    ('mmdet.structures.bbox', 'HorizontalBoxes', BOX_METHODS),
    ('mmdet.structures.mask', 'BitmapMasks', MASK_METHODS),
)


def swapped_dataset(dataset: Any) -> Any:
    """Return a proxy of ``dataset`` that gives the same samples faster, or ``dataset`` itself.

    The proxy shares all attributes with ``dataset``, so it follows a hook that changes them.
    """
    verdicts = _verdicts(dataset)
    if all(reason for _, reason in verdicts):
        return dataset
    untested_classes(dataset)  # Hash them now, and not in each worker that is forked later.
    has_mosaic = any('Mosaic' in _name(transform) for transform, _ in verdicts)
    shortcuts = Shortcuts(
        only_tested_code=not any(reason for _, reason in verdicts)
        and not any(why_untested(inner, *DATASET_METHODS) for inner in iter_datasets(dataset)),
        may_skip_decoding=has_mosaic,
        may_render_late=has_mosaic and all(trace_mode(one) != 'cached' for one, _ in verdicts),
    )
    return _make_dataset_proxy(dataset, shortcuts, returns_lazy=False, in_tested_wrappers=True)


def swap_table(dataset: object) -> dict[str, bool]:
    """Return the class names of the dataset's transforms, each with whether it is swapped."""
    return {name: not reason for name, reason in swap_reasons(dataset).items()}


def swap_reasons(dataset: object) -> dict[str, str | None]:
    """Return the class names of the transforms, each with why it is left alone, or with None."""
    reasons: dict[str, str | None] = {}
    for transform, reason in _verdicts(dataset):
        name = _name(transform)
        is_ours = type(transform).__module__.startswith('mmbatch.transforms.')
        if not is_ours and (name != 'Compose' or reason):
            reasons[name] = reasons.get(name) or reason
    return reasons


def untested_classes(dataset: object) -> dict[str, str]:
    """Return the dataset, box and mask classes whose methods are left alone, each with why."""
    found = {_name(d): why_untested(d, *DATASET_METHODS) for d in iter_datasets(dataset)}
    for module, name, methods in REPLACED_CLASSES:
        if cls := getattr(sys.modules.get(module), name, None):
            found[name] = why_untested(cls, *methods)
    return {name: reason for name, reason in found.items() if reason}


def planned_cache_transforms(dataset: object) -> list[object]:
    """Return the transforms whose ``results_cache`` the swap replaces by the plan's recent draws.

    This also hashes the dataset's code, so workers that are forked later need not do that.
    """
    swapped = (transform for transform, reason in _verdicts(dataset) if not reason)
    return [transform for transform in swapped if trace_mode(transform) == 'cached']


def _name(instance: object) -> str:
    return type(unwrapped(instance)).__name__


def _verdicts(dataset: object) -> list[tuple[object, str | None]]:
    """Return each transform in ``dataset``, with why it is left alone or with None."""
    forget_if_patched()
    return list(_dataset_verdicts(dataset, None, None))


def _dataset_verdicts(
    dataset: Any, no_proxy: str | None, no_partners: str | None
) -> Iterator[tuple[object, str | None]]:
    """Yield the verdicts for ``dataset`` and the datasets inside it.

    Args:
        no_proxy: Why a wrapper around ``dataset`` can't have a proxy, if that is so.
        no_partners: Why partners can't bypass a wrapper's ``__getitem__``, if that is so.
    """
    no_proxy = no_proxy or _why_no_proxy(dataset)
    no_partners = no_partners or _why_reading_is_untested(dataset)
    for inner in wrapper_chain(dataset)[1:2] or concat_parts(dataset):
        yield from _dataset_verdicts(inner, no_proxy, no_partners)
    if transforms := own_transforms(dataset):
        if no_swap := no_proxy or _why_pipeline_is_left_alone(dataset):
            yield from ((transform, no_swap) for transform in transforms)
        else:
            yield from _transform_verdicts(transforms, no_partners or _why_no_partners(dataset))


def _transform_verdicts(
    transforms: Any, no_partners: str | None
) -> Iterator[tuple[object, str | None]]:
    for transform in transforms if isinstance(transforms, (list, tuple)) else [transforms]:
        mode = trace_mode(transform)
        yield transform, no_partners if mode == 'cached' else why_left_alone(transform)
        for name in ('transforms', 'pre_transform') if mode else ():
            if (inner := getattr(unwrapped(transform), name, None)) is not None:
                yield from _transform_verdicts(inner, 'It is inside another transform.')


def _why_no_proxy(dataset: object) -> str | None:
    """Return why ``dataset`` can't have a proxy, which subclasses it and shares ``__dict__``."""
    cls = type(dataset)
    for name in ('pipeline', 'dataset', 'datasets'):
        if hasattr(cls, name):
            return f'{cls.__name__}.{name} is a property or a class attribute.'
    has_slots = any(vars(base).get('__slots__') for base in cls.__mro__)
    if has_slots or type(cls) not in (type, ABCMeta) or not hasattr(dataset, '__dict__'):
        return f'{cls.__name__} has slots or a metaclass.'
    return why_untested(dataset)


def _why_reading_is_untested(dataset: object) -> str | None:
    """Check the code that could map an index, or see what the pipeline takes and returns.

    ``get_data_info`` is not part of it: that runs before the pipeline, and for partners too.
    """
    return why_untested(dataset, '__getitem__', skip='get_data_info')


def _why_pipeline_is_left_alone(dataset: Any) -> str | None:
    if has_role(dataset, 'mixing_wrappers'):
        return _why_reading_is_untested(dataset)
    if not isinstance(dataset, BaseDataset):
        return f"{_name(dataset)} is not a subclass of MMEngine's BaseDataset."
    return _why_not_compose(getattr(dataset, 'pipeline', None))


def _why_not_compose(pipeline: object) -> str | None:
    if _name(pipeline) == 'Compose' and listed_trace_mode(type(pipeline)):
        return why_left_alone(pipeline)
    return "The pipeline is not MMEngine's or mmcv's Compose."


def _why_no_partners(dataset: object) -> str | None:
    """Return why partners can't go straight from ``get_data_info`` to the pipeline, or None."""
    prepare_data = getattr(type(dataset), 'prepare_data', None)
    if prepare_data not in (BaseDataset.prepare_data, Sources.prepare_data):
        return f"{_name(dataset)} does not use BaseDataset's prepare_data."
    return None


def _make_dataset_proxy(
    dataset: Any, shortcuts: Shortcuts, returns_lazy: bool, in_tested_wrappers: bool
) -> Any:
    """Return the proxy of one dataset, and make those of its transforms and inner datasets.

    Making them now saves memory, as workers that are forked later share them. Whatever a hook adds
    afterwards gets its proxy on first use.

    Args:
        returns_lazy: Whether the code that reads this dataset accepts samples in fast forms.
        in_tested_wrappers: Whether all wrappers around this dataset read it by tested code.
    """
    if why_untested(dataset, *DATASET_METHODS):
        shortcuts.only_tested_code = False
    if _why_no_proxy(dataset):
        return dataset
    cls: Any = type(dataset)
    is_tested = not _why_reading_is_untested(dataset)
    is_mixing = is_tested and has_role(dataset, 'mixing_wrappers')
    returns_lazy, in_tested_wrappers = returns_lazy and is_tested, in_tested_wrappers and is_tested
    has_partners = in_tested_wrappers and not _why_no_partners(dataset)
    swapper = Swapper(shortcuts, dataset if has_partners else None)

    # A dataset with a pipeline of its own passes the samples of its parts through that.
    accepts_lazy = is_mixing or (returns_lazy and 'pipeline' not in vars(dataset))
    proxy_of = _by_identity(
        lambda inner: _make_dataset_proxy(inner, shortcuts, accepts_lazy, in_tested_wrappers)
    )
    methods: dict[str, Any] = {}
    if len(wrapper_chain(dataset)) > 1:
        methods['dataset'] = attribute_view('dataset', proxy_of)
    elif concat_parts(dataset):
        methods['datasets'] = attribute_view('datasets', lambda parts: _Parts(parts, proxy_of))
    if is_mixing:
        read: Any = traced_methods(cls, '__getitem__')['__getitem__']
        methods['__getitem__'] = read if returns_lazy else lambda *args: make_real(read(*args))
        methods['pipeline'] = attribute_view(
            'pipeline', lambda pipeline: [_InMixingWrapper(t, swapper) for t in pipeline]
        )
    elif isinstance(dataset, BaseDataset) and 'pipeline' in vars(dataset):
        # mmpose's method copies the skeleton deeply for each sample.
        is_pose = cls.get_data_info.__module__.startswith('mmpose.datasets.')
        if is_pose and not why_untested(dataset, 'get_data_info'):
            methods |= traced_methods(cls, 'get_data_info')
        swap = _by_identity(lambda p: _make_pipeline_proxy(p, swapper, returns_lazy), limit=16)
        methods['pipeline'] = attribute_view('pipeline', swap)
        swap(dataset.pipeline)
    for inner in wrapper_chain(dataset)[1:2] or concat_parts(dataset):
        proxy_of(inner)
    for transform in own_transforms(dataset) if 'pipeline' in methods else ():
        swapper.replacement(transform)
    return make_proxy(dataset, methods) if methods else dataset


def _make_pipeline_proxy(pipeline: Any, swapper: Swapper, returns_lazy: bool) -> object:
    def call(self: Any, data: object) -> object:
        results = swapper.run(self.transforms, data)
        return results if returns_lazy else make_real(results)

    return pipeline if _why_not_compose(pipeline) else make_proxy(pipeline, {'__call__': call})


def _by_identity(make: Callable[[Any], Any], limit: float = float('inf')) -> Callable[[Any], Any]:
    """Return ``make`` with a cache of up to ``limit`` results, for arguments that may not hash."""
    made: dict[int, tuple[object, object]] = {}

    def cached(original: object) -> object:
        if id(original) not in made:
            if len(made) >= limit:
                made.clear()
            made[id(original)] = original, make(unproxied(original))
        return made[id(original)][1]

    return cached


class _Parts(UserList[Any]):
    """The parts of a concatenated dataset. Reading gives proxies, and writing changes the list."""

    def __init__(self, parts: list[Any], proxy_of: Callable[[Any], Any] = unproxied) -> None:
        self.data, self._proxy_of = parts, proxy_of

    def __getitem__(self, index: Any) -> Any:
        found = self.data[index]
        return found if isinstance(index, slice) else self._proxy_of(found)


class _InMixingWrapper:
    """A transform as ``MultiImageMixDataset`` calls it, with its method that picks partners."""

    def __init__(self, transform: Any, swapper: Swapper) -> None:
        self._transform, self._swapper = transform, swapper

    def __call__(self, results: Any) -> object:
        if self._is_left_alone():
            # If the transform rejects the sample, the wrapper tries again with the same one. It
            # made only a quick copy, and this transform could change any part.
            results = deepcopy(make_real(results))
        return self._swapper.apply(self._transform, results, None)

    def __getattr__(self, name: str) -> object:
        found = getattr(self._transform, name)
        if name in PARTNER_METHODS and self._is_left_alone():
            return lambda dataset: found(unproxied(dataset))  # The proxy would give lazy images.
        return found

    def _is_left_alone(self) -> bool:
        return isinstance(self._swapper.replacement(self._transform), LeftAlone)
