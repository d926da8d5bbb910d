"""Swaps each transform of a pipeline for a replacement that keeps the sample's image lazy.

A host's table (``trace_modes`` in ``mmbatch.hosts``) gives each known transform a ``TraceMode``:

- ``'loading'``: it reads an image file. It runs through the image cache (``image_loading``).
  It must have the options of mmcv's ``LoadImageFromFile``.
- ``'traced'``: its ``transform`` method runs on a proxy, with lazy image operations (``lazy_ops``).
- ``'cached'``: it is traced, and its ``results_cache`` follows the plan (``results_cache``).
- ``'accepts_lazy'``: it does not read the image, or accepts a lazy one. It runs as it is.
- ``'hsv'``: ``YOLOXHSVRandomAug``. It draws its gains, and a lazy layer applies them.
- ``'packing'``: it is traced, but mmbatch packs the image and the metainfo (``packing``).
  It must have ``meta_keys``, and return ``inputs`` and ``data_samples``.
- ``'container'``: it only runs other transforms, which are swapped one by one.

Any other transform is *left alone*: it gets real arrays, and runs as it is. So is a known
transform that would run untested code (``why_left_alone``).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.fileio import get_file_backend

from mmbatch.context import current_sample
from mmbatch.hosts import PARTNER_METHODS, TraceMode, listed_trace_mode
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.ops.lazy.layers import MAX_HUE_GAIN, Recolored
from mmbatch.samplers.partners import PlannedPartners, planned_methods, recent_index, unwrapped
from mmbatch.tracing.image_loading import load_image
from mmbatch.tracing.lazy_ops import replacement_for, traced_methods
from mmbatch.tracing.packing import pack
from mmbatch.tracing.proxy import attribute_view, make_proxy
from mmbatch.tracing.results_cache import PlannedResultsCache
from mmbatch.tracing.sample import FAST_KEYS, Results, make_lazy, make_real
from mmbatch.tracing.tested import why_untested

Transform = Callable[[Results], Any]
#: The methods by which a pipeline or a dataset calls a transform.
TRANSFORM_METHODS = ('__call__', *PARTNER_METHODS)
NOT_LISTED = 'mmbatch has no faster version of it.'
_RECENT_TRIES, _MAX_REJECTED = 100, 1100
# A dataset may build new transforms for each sample.
_MAX_REMEMBERED = 1000


def why_left_alone(transform: Any) -> str | None:
    """Return why a transform can't be swapped, or None if it can."""
    inner: Any = unwrapped(transform)
    mode = listed_trace_mode(type(inner))
    if mode is None or (isinstance(transform, PlannedPartners) and mode != 'traced'):
        return NOT_LISTED
    codecs = getattr(inner, 'encoder', ())
    for codec in codecs if isinstance(codecs, (list, tuple)) else [codecs]:
        if keys := {*FAST_KEYS, 'dataset'} & {*getattr(codec, 'auxiliary_encode_keys', ())}:
            return f'Its codec reads {min(keys)!r}.'
    reason = why_untested(transform, '__call__') or why_untested(inner, *TRANSFORM_METHODS)
    if not reason and mode == 'loading':
        reason = why_untested(get_file_backend('a/local/path', enable_singleton=True), 'get')
    if not reason and hasattr(inner, 'resize'):  # RandomResize runs another transform.
        reason = why_left_alone(inner.resize)
    return reason


def trace_mode(transform: object) -> TraceMode | None:
    """Return how a transform is swapped, or None if it is left alone."""
    return None if why_left_alone(transform) else listed_trace_mode(type(unwrapped(transform)))


@dataclass
class Shortcuts:
    """What the swappers of one dataset, and of all datasets inside it, may skip.

    Attributes:
        only_tested_code: Whether no untested transform or dataset method runs. Such code could
            change a file before it is decoded, or change metainfo that was not copied deeply.
        may_skip_decoding: Whether a whole image may be cropped away, as in a mosaic. Only then
            does it pay to decode files late.
        may_render_late: Whether there is a mosaic, and no transform keeps earlier samples. If
            rendering fails, the loader can then load that one sample again.
    """

    only_tested_code: bool
    may_skip_decoding: bool
    may_render_late: bool


class Swapper:
    """Runs the transforms of one dataset through their replacements.

    Args:
        partner_source: The dataset from which ``'cached'`` transforms load their partners. With
            None, they are left alone.
    """

    def __init__(self, shortcuts: Shortcuts, partner_source: BaseDataset | None) -> None:
        self._shortcuts, self._partner_source = shortcuts, partner_source
        self._replacements: dict[int, tuple[object, object, Transform]] = {}

    def run(self, transforms: Sequence[object], results: Any, is_nested: bool = False) -> Any:
        """Do what ``Compose(transforms)(results)`` does. The result may hold fast forms."""
        for index, transform in enumerate(transforms):
            results = self.apply(transform, results, None if is_nested else transforms[:index])
            if results is None:
                break
        return results

    def apply(self, transform: object, results: Results, before: Sequence[object] | None) -> Any:
        """Run one transform. ``before`` are the transforms before it, or None if it is nested."""
        if 'inputs' in results and (context := current_sample.get()):
            context.render()  # The sample is packed, and this transform may read its tensor.
        replacement = self.replacement(transform)
        if before is not None and isinstance(replacement, _Cached):
            return replacement.mix(results, partial(self._load_partner, before))
        return replacement(results)

    def replacement(self, transform: Any) -> Transform:
        """Return what runs in place of a transform. Options are read from it at each call."""
        # A hook may give the transform a method, a codec or an inner transform of another class.
        types = type(transform), *map(type, getattr(transform, '__dict__', {}).values())
        entry = self._replacements.get(id(transform))
        if entry is None or entry[1] != types:
            if len(self._replacements) >= _MAX_REMEMBERED:
                self._replacements.clear()
            entry = self._replacements[id(transform)] = transform, types, self._swap(transform)
        return entry[2]

    def _swap(self, transform: Any) -> Any:
        mode = trace_mode(transform)
        if mode == 'container' and type(transform).__name__ == 'Compose':
            return lambda results: self.run(transform.transforms, results, is_nested=True)
        if mode == 'container':
            return make_proxy(transform, {'transforms': attribute_view('transforms', self._nested)})
        if mode == 'traced':
            return _Traced(transform, self._traced_proxy(unwrapped(transform)))
        if mode == 'cached' and self._partner_source is not None:
            cache = PlannedResultsCache()
            proxy = self._traced_proxy(transform, results_cache=property(lambda _: cache))
            return _Cached(transform, proxy)
        if mode == 'accepts_lazy':
            return transform
        if mode == 'loading':  # mmbatch's own LoadImage uses the cache by itself.
            return getattr(transform, 'shared', None) or partial(self._load, transform)
        if mode == 'hsv':
            return partial(_recolor, transform)
        if mode == 'packing':
            proxy = self._traced_proxy(transform, meta_keys=property(lambda _: ()))
            return partial(self._pack, transform, proxy)
        self._shortcuts.only_tested_code = False
        return LeftAlone(transform)

    def _traced_proxy(self, transform: object, **overrides: object) -> Any:
        views = {name: attribute_view(name, self._nested) for name in ('pre_transform', 'resize')}
        partials = [name for name, value in vars(transform).items() if isinstance(value, partial)]
        views |= {name: attribute_view(name, replacement_for) for name in partials}
        cls: type = type(transform)
        return make_proxy(transform, {**traced_methods(cls), **views, **overrides})

    def _nested(self, inner: object) -> object:
        """Return the replacement for the transform, or list of them, inside another transform."""
        if isinstance(inner, list):
            return [self._nested(transform) for transform in inner]
        replacement = inner and self.replacement(inner)
        return replacement.proxy if type(replacement) is _Traced else replacement

    def _load(self, transform: Any, results: Results) -> Any:
        defer = self._shortcuts.only_tested_code and self._shortcuts.may_skip_decoding
        return load_image(transform, results, defer)

    def _load_partner(self, transforms: Sequence[object]) -> Results:
        """Run one of the plan's recent draws through ``transforms``.

        They may reject all recent draws. The dataset then picks others, as for any rejected sample.
        """
        dataset: Any = self._partner_source
        for attempt in range(_MAX_REJECTED):
            index = recent_index(dataset) if attempt < _RECENT_TRIES else dataset._rand_another()
            if (results := self.run(transforms, dataset.get_data_info(index))) is not None:
                return results
        raise RuntimeError(f'The pipeline rejected {_MAX_REJECTED} partners in a row.')

    def _pack(self, transform: Any, traced: Any, results: Results) -> Any:
        is_tested = self._shortcuts.only_tested_code
        render_late = is_tested and self._shortcuts.may_render_late
        return pack(transform, traced, results, copy_deeply=not is_tested, render_late=render_late)


@dataclass
class LeftAlone:
    """Runs a transform as it is, on real arrays."""

    transform: Transform

    def __call__(self, results: Results) -> Any:
        return self.transform(make_real(results))


class _Traced:
    """Runs a transform's traced proxy, or the transform itself if the image can't be lazy."""

    def __init__(self, transform: Any, proxy: Any) -> None:
        self.transform, self.proxy = transform, proxy
        # follow_shares may have set `transform` on the instance, so take the class's method.
        self._traced_call = partial(type(proxy).transform, proxy)

    def __call__(self, results: Results) -> Any:
        if 'img' in results and not make_lazy(results):
            return self.transform(make_real(results))
        for method in planned_methods(self.transform):
            if method.name not in PARTNER_METHODS:
                return method(results, self._traced_call)
        return self._traced_call(results)


@dataclass
class _Cached(LeftAlone):
    """Runs ``CachedMosaic`` or ``CachedMixUp``. Inside another transform, it is left alone."""

    proxy: Any

    def mix(self, results: Results, load_partner: Callable[[], Results]) -> Any:
        # An image that can't be lazy, such as one of floats, still gets the plan's partners.
        if make_lazy(results, force=True):
            # Render it once, for this sample and for all samples that mix it in.
            results['img'] = results['img'].flattened()
        with self.proxy.results_cache.for_sample(self.proxy.max_cached_images, load_partner):
            return self.proxy.transform(results)


def _recolor(transform: Any, results: Results) -> Any:
    if transform.hue_delta > MAX_HUE_GAIN or not make_lazy(results):
        return transform(make_real(results))
    # Gains of 0 are applied too, as the conversion to HSV and back changes colours slightly.
    gains = tuple(transform._get_hsv_gains().tolist())
    results['img'] = LazyImage(Recolored(results['img'].layer, gains))
    return results
