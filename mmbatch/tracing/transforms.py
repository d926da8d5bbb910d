"""Runs a pipeline's steps on a sample whose image is a picture for as long as they allow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from mmbatch.hosts import PARTNER_METHODS, TraceMode, find_host, listed_trace_mode
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import MOST_HUE_GAIN, Recoloured
from mmbatch.samplers.partners import PlannedPartners, mixes_by_plan, recent_index, unwrapped
from mmbatch.storage.images import channels_first
from mmbatch.tracing.image_loading import Loading
from mmbatch.tracing.lazy_ops import quick_copy
from mmbatch.tracing.proxy import make_proxy, seen_as, stand_in, traced_methods
from mmbatch.tracing.results_cache import PlannedMemory
from mmbatch.tracing.sample import (
    Results,
    as_real,
    make_picture,
    make_stencils,
    with_pixels,
)

Step = Callable[[Results], Any]
_MOST_REJECTED = 1000
_IN_FLIGHT = ('img', 'gt_bboxes', 'gt_masks')


def trace_mode(step: object) -> TraceMode | None:
    """How a step is run on pictures. None leaves it alone, and gives it pixels."""
    if isinstance(step, PlannedPartners):
        return 'traced' if trace_mode(step.transform) == 'traced' else None
    kind = type(step)
    if (way := listed_trace_mode(kind)) is None:
        return None
    own = getattr(kind, 'transform', kind.__call__)
    is_patched = any(isinstance(value, FunctionType) for value in vars(step).values())
    if is_patched or not find_host(own.__module__):
        return None
    codecs = getattr(step, 'encoder', ())
    for codec in codecs if isinstance(codecs, (list, tuple)) else [codecs]:
        if 'img' in getattr(codec, 'auxiliary_encode_keys', ()):
            return None
    # A random resize holds the step that resizes.
    return None if hasattr(step, 'resize') and not trace_mode(step.resize) else way


class Swapper:
    """Gives each step of one dataset its equivalent on pictures.

    Args:
        hides_images: Whether a whole image may end up out of sight, as in a mosaic.
    """

    def __init__(self, dataset: Any, hides_images: bool) -> None:
        self._dataset, self._hides_images = dataset, hides_images
        self._swapped: dict[int, tuple[object, Step]] = {}
        self._caught: list[Results] | None = None

    def run(self, steps: Sequence[object], results: Any, is_nested: bool = False) -> Any:
        """As a ``Compose`` of ``steps`` does. The result may hold pictures."""
        if self._caught is not None:
            self._caught.append(results)
            raise _Caught
        for place, step in enumerate(steps):
            results = self.apply(step, results, None if is_nested else steps[:place])
            if results is None:
                break
        return results

    def apply(self, step: object, results: Results, before: Sequence[object] | None = None) -> Any:
        """Run one step. ``before`` are the steps that the sample has been through."""
        swapped = self.swapped(step)
        if before is not None and isinstance(swapped, _Remembering):
            return swapped(results, partial(self._earlier_sample, before))
        return swapped(results)

    def swapped(self, step: Any) -> Step:
        if id(step) not in self._swapped:
            self._swapped[id(step)] = step, self._swap(step)
        return self._swapped[id(step)][1]

    def is_left_alone(self, step: object) -> bool:
        return isinstance(self.swapped(step), _LeftAlone)

    def _swap(self, step: Any) -> Any:
        way = trace_mode(step)
        if way == 'container' and type(step).__name__ == 'Compose':
            return lambda results: self.run(step.transforms, results, is_nested=True)
        if way == 'container':
            return make_proxy(step, {'transforms': seen_as('transforms', self._nested)})
        if way in ('traced', 'cached'):
            return (_Traced if way == 'traced' else _Remembering)(step, self._twin)
        if way == 'ignores_image':
            return step
        if way is None:
            return _LeftAlone(step)
        if way == 'loading':
            return getattr(step, 'shared', None) or Loading(step, self._hides_images)
        return partial(_recolour if way == 'hsv' else _pack, step)

    def _nested(self, steps: object) -> object:
        if isinstance(steps, list):
            return [self._nested(step) for step in steps]
        swapped = steps and self.swapped(steps)
        return swapped.twin if type(swapped) is _Traced else swapped

    def _twin(self, step: object, **more: object) -> Any:
        views = {name: seen_as(name, self._nested) for name in ('pre_transform', 'resize')}
        partials = [name for name, value in vars(step).items() if isinstance(value, partial)]
        views |= {name: seen_as(name, stand_in) for name in partials}
        return make_proxy(step, {**traced_methods(type(step)), **views, **more})

    def _earlier_sample(self, steps: Sequence[object]) -> Results:
        """A recent draw, taken through ``steps``."""
        for _ in range(_MOST_REJECTED):
            for info in self._given_to_pipeline(recent_index(self._dataset)):
                if (results := self.run(steps, info)) is not None:
                    return results
        raise RuntimeError(f'The pipeline rejected {_MOST_REJECTED} partners in a row.')

    def _given_to_pipeline(self, index: int) -> list[Results]:
        """A dataset may add to a sample's record, change it or reject it before its pipeline."""
        caught = self._caught = []
        try:
            with suppress(_Caught):
                self._dataset.prepare_data(index)
        finally:
            self._caught = None
        return caught


class _Caught(BaseException):
    """Leaves a dataset's ``prepare_data`` where it calls its pipeline."""


class _LeftAlone:
    def __init__(self, step: Step) -> None:
        self.step = step

    def __call__(self, results: Results) -> Any:
        return self.step(with_pixels(results))


class _Traced:
    """A host's step, by its own code."""

    def __init__(self, step: Any, make_twin: Callable[..., Any], **more: object) -> None:
        self.step = step
        self.twin = make_twin(unwrapped(step), **more)
        self._transform = partial(type(self.twin).transform, self.twin)

    def __call__(self, results: Results) -> Any:
        if 'img' in results and not make_picture(results):
            return self.step(with_pixels(results))
        for by_plan in mixes_by_plan(self.step):
            if by_plan.name not in PARTNER_METHODS:
                return by_plan(results, self._transform)
        return self._transform(results)


class _Remembering(_Traced):
    """A step that mixes in the samples that it has seen."""

    def __init__(self, step: Any, make_twin: Callable[..., Any]) -> None:
        self._memory = PlannedMemory(step.max_cached_images)
        super().__init__(step, make_twin, results_cache=property(lambda _: self._memory))

    def __call__(self, results: Results, earlier: Callable[[], Results] | None = None) -> Any:
        if earlier is None:
            return self.step(with_pixels(results))
        if make_picture(results):
            results['img'].settle()  # Once, for this sample and those that mix it in.
        make_stencils(results)  # An image of floats too is mixed with the plan's partners.
        with self._memory.opened(earlier):
            return self._transform(results)


def _recolour(step: Any, results: Results) -> Any:
    if step.hue_delta > MOST_HUE_GAIN or not make_picture(results):
        return step(with_pixels(results))
    # Even with no gains, the way through HSV and back moves a colour by several levels.
    gains = tuple(step._get_hsv_gains().tolist())
    results['img'] = LazyImage(Recoloured(results['img'].layer, gains))
    return results


def _pack(step: Any, results: Results) -> Any:
    picture, kept = results.get('img'), {*step.meta_keys, *getattr(step, 'algorithm_keys', ())}
    is_usual = getattr(step, 'input_key', 'img') == 'img' and kept.isdisjoint(_IN_FLIGHT)
    if type(picture) is not LazyImage or not is_usual:
        return step(with_pixels(results))
    # The host's own way transposes slowly, and copies all the metainfo deeply.
    bare = object.__new__(type(step))
    vars(bare).update(vars(step), meta_keys=())
    packed = bare({**results, 'img': np.empty((1, 1, 3), np.uint8)})
    packed['inputs'], sample = channels_first(picture.view()), packed['data_samples']
    for key in step.meta_keys:
        if key in results:
            sample.set_field(quick_copy(results[key], 1), key, field_type='metainfo')
    for part in sample.values():
        fields = getattr(part, '__dict__', {})
        fields.update({name: as_real(fields[name]) for name in fields.keys() & {'bboxes', 'masks'}})
    return packed
