"""Makes a pipeline's partners follow the sampler's shares.

A partner is an extra sample that a mixing transform, such as Mosaic or MixUp, fetches by itself.
"""

from collections.abc import Callable, MutableMapping
from functools import partial
from inspect import getattr_static
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS as ALL_TRANSFORMS

from mmbatch.context import SampleContext, current_sample
from mmbatch.datasets.pipelines import has_results_cache, own_transforms, with_nested
from mmbatch.datasets.unlabelled import class_sets_of, current_parts, maskable_classes
from mmbatch.datasets.wrappers import (
    concat_parts,
    inner_index,
    is_same_dataset,
    iter_datasets,
    leaf_at,
    wrapper_chain,
)
from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import PARTNER_METHODS, has_class_name, has_role
from mmbatch.hosts.private_names import require_private_names
from mmbatch.plan.shares import Partners, Shares
from mmbatch.registry import TRANSFORMS
from mmbatch.samplers.recent import any_index

_SUPPORTED = (
    'Use MultiImageMixDataset around the joined sources, or give a ConcatDataset subclass a '
    "Compose named `pipeline` and set results['dataset'] = self."
)
#: How often to draw a partner that labels the sample's classes: a recent one, and then any.
_RECENT_TRIES, _TRIES = 32, 10_000


@TRANSFORMS.register_module()
class PlannedPartners:
    """Makes your own mixing transform pick its partners by the sampler's source ratio.

    A mixing transform, such as a mosaic, fetches extra samples (its partners) uniformly from the
    dataset, so the ratio would apply to only one image in four. Under this wrapper, each index that
    the transform asks for is replaced by a draw that follows the ratio and the class balance. The
    hosts' own Mosaic and MixUp need no wrapper.

    The transform must fetch its partners from ``results['dataset']``, or name them in a
    ``get_indexes`` or ``get_indices`` method. The sampler must see the sources of that dataset.
    A call takes a sample's dict, and returns what the transform returns.

    Args:
        transform: The mixing transform, or its config.

    Example:
        >>> from mmengine.dataset import Compose
        >>> from torch.utils.data import ConcatDataset
        >>> from mmbatch import MultiSourceSampler, PlannedLoader, PlannedPartners
        >>> def add_partner(results):
        ...     return results['name'], results['dataset'].get_data_info(0)
        >>> class Mixed(ConcatDataset):
        ...     pipeline = Compose([PlannedPartners(add_partner)])
        ...     def get_data_info(self, index):
        ...         return super().__getitem__(index)
        ...     def __getitem__(self, index):
        ...         return self.pipeline(dict(name=self.get_data_info(index), dataset=self))
        >>> dataset = Mixed([['cat'] * 90, ['dog'] * 10])
        >>> sampler = MultiSourceSampler(dataset, 2, source_ratio=[0, 1], seed=0)
        >>> next(iter(PlannedLoader(dataset, sampler, collate_fn=list)))
        [('dog', 'dog'), ('dog', 'dog')]
    """

    def __init__(self, transform: dict[str, Any] | Callable[[dict[str, Any]], Any]) -> None:
        is_config = isinstance(transform, dict)
        self.transform: Any = ALL_TRANSFORMS.build(transform) if is_config else transform
        if not callable(self.transform):
            raise InputTypeError(
                f"PlannedPartners wraps one transform, such as dict(type='Mosaic'), but got "
                f'{transform!r:.80}.'
            )
        if has_results_cache(self.transform):
            raise InputError(
                f'{type(self.transform).__name__} takes its partners from recent samples, which '
                'follow the plan already. Use it without PlannedPartners.'
            )
        self._mix = _PlannedMethod(self.transform, '__call__', is_required=True)
        for name in PARTNER_METHODS:
            if hasattr(self.transform, name):
                setattr(self, name, _PlannedMethod(self.transform, name, is_required=True))

    def __call__(self, results: dict[str, Any]) -> dict[str, Any] | None:
        if 'dataset' not in results and not any(m.was_called for m in planned_methods(self)):
            self._mix.check_unplanned(None, current_sample.get() or self._mix.context)
        return self._mix(results)

    def __repr__(self) -> str:
        return f'PlannedPartners({self.transform!r})'


def unwrapped(transform: object) -> object:
    """Return the transform inside a ``PlannedPartners``, or the argument itself."""
    return transform.transform if isinstance(transform, PlannedPartners) else transform


def follow_shares(dataset: Any, shares: Shares | None, takes_recent: bool = False) -> bool:
    """Make the transforms that mix across ``dataset`` follow ``shares``. Return whether any do.

    A source that mixes only its own samples can't change the shares, so it is left alone. If the
    sources label different classes, partners are also kept to those that label the sample's.

    Args:
        takes_recent: Whether all mixing transforms, also those of a single source, take their
            partners from the rank's recent draws.
    """
    context = SampleContext(None, dataset=dataset, partners=Partners(shares) if shares else None)
    is_planned = has_class_name(dataset, 'PlannedDataset')
    by_classes = is_planned and maskable_classes(dataset) is not None
    if is_planned and (shares or by_classes):
        dataset.partners = context.partners
        require_private_names('planned partners')
        if hasattr(core := wrapper_chain(dataset)[-1], '_rand_another'):
            core._rand_another = _Refetch(core)
    found, owners = False, iter_datasets(dataset) if takes_recent else wrapper_chain(dataset)
    for transform in with_nested([t for owner in owners for t in own_transforms(owner)]):
        name = _fetching_method(transform)
        if name and (takes_recent or by_classes or (shares and not shares.is_natural)):
            # Don't wrap the transform: hooks find it by its class, and change its options.
            vars(transform).setdefault(name, _PlannedMethod(transform, name))
        for method in planned_methods(transform):
            method.context, found = context, True
    for wrapper in (one for one in iter_datasets(dataset) if has_role(one, 'mixing_wrappers')):
        for index, transform in enumerate(wrapper.pipeline):
            if isinstance(transform, PlannedPartners):
                # A mode-switch hook turns transforms off by these names.
                wrapper.pipeline_types[index] = type(transform.transform).__name__
    return found


def planned_methods(transform: object) -> list['_PlannedMethod']:
    """Return the transform's methods that fetch partners by the plan."""
    attributes = getattr(transform, '__dict__', {}).values()
    return [value for value in attributes if isinstance(value, _PlannedMethod)]


def _fetching_method(transform: object) -> str | None:
    """Return the name of the method by which a transform fetches partners from its dataset."""
    if has_results_cache(transform):
        return None
    partner_method = next((name for name in PARTNER_METHODS if hasattr(transform, name)), None)
    return partner_method or ('transform' if has_role(transform, 'mixing_transforms') else None)


class _PlannedMethod:
    """Wraps a transform's method, and gives it a ``_PartnerSource`` in place of the dataset.

    Attributes:
        is_required: Whether the user asked for planned partners, so that others are an error.
        context: Used if no planned loader has set ``current_sample``.
    """

    def __init__(self, transform: object, name: str, is_required: bool = False) -> None:
        self.transform, self.name, self.is_required = transform, name, is_required
        self.context: SampleContext | None = None
        self.was_called = False

    def __call__(self, argument: Any, method: Any = None) -> Any:
        """Call the wrapped method, or ``method`` in its place, with a dataset or a sample."""
        self.was_called = True
        method = method or getattr(self.transform, self.name)
        if method is self:
            cls = type(self.transform)
            method = getattr_static(cls, self.name).__get__(self.transform, cls)
        picks_indices = self.name in PARTNER_METHODS
        dataset = argument if picks_indices else argument.get('dataset')
        context = current_sample.get() or self.context
        is_planned = context is not None and _has_shares_over(context, dataset)
        if not is_planned and dataset is not None:
            self.check_unplanned(dataset, context)
        if context is None or not (is_planned or _takes_recent(context) or current_parts.get()):
            return method(argument)
        source = _PartnerSource(dataset, context)
        if picks_indices:
            return [source.planned(index) for index in np.ravel(method(source))]
        argument['dataset'] = source
        if isinstance(mixed := method(argument), MutableMapping):
            mixed['dataset'] = dataset
        return mixed

    def check_unplanned(self, dataset: object, context: SampleContext | None) -> None:
        """Raise if partners that the plan does not choose would break the sampler's shares.

        Args:
            dataset: Where the partners come from, or None if that is unknown.
        """
        if context is None:
            # A dataset of an unknown class may keep its sources in any attribute.
            attributes = getattr(dataset, '__dict__', {}).values() if self.is_required else ()
            if dataset is None or any(map(_joins_sources, [dataset, *attributes])):
                raise InputError(
                    "PlannedPartners can't see the plan. Give the loader one of mmbatch's "
                    f"samplers, built on the loader's own dataset. {_SUPPORTED}"
                )
        elif (
            self.is_required
            and context.partners is not None
            and (dataset is None or _joins_sources(dataset) or not _joins_sources(context.dataset))
            and not any(is_same_dataset(seen, dataset) for seen in iter_datasets(context.dataset))
            and not context.partners.shares.is_natural
        ):
            raise InputError(
                f'{type(self.transform).__name__} takes its partners from a dataset that the '
                f"sampler can't see, so they would not follow its shares. {_SUPPORTED}"
            )


class _PartnerSource:
    """Replaces the dataset for a mixing transform, and answers any index with a planned draw."""

    def __init__(self, dataset: BaseDataset, context: SampleContext) -> None:
        self._dataset, self._context = dataset, context
        self._inspected: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        # mmdet's MixUp looks at candidates until one has boxes, and then names it by its index.
        self._inspected[index] = self._draw()
        return self._dataset[self._inspected[index]]

    def get_data_info(self, index: int) -> object:
        return self._dataset.get_data_info(self.planned(index))

    def planned(self, index: int) -> int:
        """Return the draw that answered ``index`` before, or else a new draw."""
        return self._inspected[index] if index in self._inspected else self._draw()

    def _draw(self) -> int:
        context, dataset = self._context, self._dataset
        return recent_index(dataset) if _takes_recent(context) else _new_index(context, dataset)


class _Refetch:
    """Replaces a dataset's ``_rand_another``, to replace a rejected sample from its own source."""

    def __init__(self, dataset: BaseDataset) -> None:
        self._dataset = dataset

    def __call__(self) -> int:
        context, dataset = current_sample.get(), self._dataset
        if context is None or not _has_shares_over(context, dataset):
            return _first_admitted(dataset, partial(type(dataset)._rand_another, dataset))
        return _draw(context, dataset, same_source=True)


def _joins_sources(dataset: object) -> bool:
    return bool(concat_parts(wrapper_chain(dataset)[-1]))


def _has_shares_over(context: SampleContext, dataset: object) -> bool:
    """Return whether the plan's shares are over the samples of ``dataset``."""
    outer = wrapper_chain(context.dataset)
    return context.partners is not None and any(is_same_dataset(one, dataset) for one in outer)


def _takes_recent(context: SampleContext) -> bool:
    return context.recent is not None and context.recent.serves_all


def recent_index(dataset: BaseDataset) -> int:
    """Return one of the rank's recent draws. While there are too few, draw by the shares."""
    context = current_sample.get()
    if context is None:
        return any_index(dataset, dataset)
    index, recent = None, context.recent
    for _ in range(_RECENT_TRIES):
        if recent is None or (index := recent.draw(dataset, context.index)) is None:
            break
        if _admits(dataset, index):
            return index
    # With spares, a new draw could leave the training fold. The sample masks more classes instead.
    return index if index is not None and recent and recent.spares else _new_index(context, dataset)


def _new_index(context: SampleContext, dataset: BaseDataset) -> int:
    """Return a partner, drawn by the shares if the plan has any over ``dataset``."""
    if _has_shares_over(context, dataset):
        return _first_admitted(dataset, partial(_draw, context, dataset))
    return _first_admitted(dataset, partial(any_index, context.dataset, dataset))


def _first_admitted(dataset: object, draw: Callable[[], int]) -> int:
    """Draw until a partner labels the sample's classes. If none does, return the last draw."""
    for _ in range(_TRIES):
        if _admits(dataset, index := draw()):
            break
    return index


def _admits(dataset: object, index: int) -> bool:
    parts = current_parts.get()
    return parts is None or parts.admit(class_sets_of(leaf_at(dataset, index)))


def _draw(context: SampleContext, dataset: object, same_source: bool = False) -> int:
    """Return a draw by the plan's shares, as an index of ``dataset``."""
    partners, source = context.partners, None
    assert partners is not None
    if same_source or partners.shares.single_source:
        source = int(partners.shares.layout.source_of(np.array([context.index]))[0])
    index = partners.draw(context.epoch, np.random.random, source)
    for layer in wrapper_chain(context.dataset):
        if is_same_dataset(layer, dataset):
            break
        index = inner_index(layer, index)
    return index
