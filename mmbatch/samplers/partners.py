"""Makes the samples that a pipeline fetches for itself follow the plan."""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS as ALL_TRANSFORMS

from mmbatch.context import SampleContext, current_sample
from mmbatch.datasets.pipelines import has_results_cache, own_transforms, with_nested
from mmbatch.datasets.wrappers import (
    concat_parts,
    inner_index,
    is_same_dataset,
    iter_datasets,
    wrapper_chain,
)
from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import PARTNER_METHODS, has_class_name, has_role
from mmbatch.plan.partners import Partners
from mmbatch.plan.shares import Shares
from mmbatch.registry import TRANSFORMS


@TRANSFORMS.register_module()
class PlannedPartners:
    """Makes a mixing step of your own pick partners by the sampler's shares, as the hosts' do.

    Args:
        transform: The transform or its config.
    """

    def __init__(self, transform: dict[str, object] | Callable[..., object]) -> None:
        self.transform = (
            ALL_TRANSFORMS.build(transform) if isinstance(transform, dict) else transform
        )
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
        self._mix = _ByPlan(self.transform, '__call__')
        for name in PARTNER_METHODS:
            if hasattr(self.transform, name):
                setattr(self, name, _ByPlan(self.transform, name))

    def __call__(self, results: dict[str, object]) -> object:
        return self._mix(results)

    def __repr__(self) -> str:
        return f'PlannedPartners({self.transform!r})'


def unwrapped(step: object) -> object:
    return step.transform if isinstance(step, PlannedPartners) else step


def follow_shares(dataset: Any, shares: Shares | None, takes_recent: bool = False) -> bool:
    """Bind the steps that mix across ``dataset`` to ``shares``. Returns whether there are any.

    A source that mixes within itself can't change the shares. It is left alone, unless every step
    ``takes_recent`` draws as its partners.
    """
    context = SampleContext(None, dataset=dataset, partners=Partners(shares) if shares else None)
    if shares and has_class_name(dataset, 'PlannedDataset'):
        dataset.partners = context.partners
        if hasattr(core := wrapper_chain(dataset)[-1], '_rand_another'):
            core._rand_another = _Refetch(core)
    found, owners = False, iter_datasets(dataset) if takes_recent else wrapper_chain(dataset)
    for step in with_nested([step for owner in owners for step in own_transforms(owner)]):
        if (name := _fetching_method(step)) and (
            takes_recent or (shares and not shares.is_natural)
        ):
            # The step itself stays, as hooks look for it by its class and change its options.
            vars(step).setdefault(name, _ByPlan(step, name))
        for method in mixes_by_plan(step):
            method.context, found = context, True
    for inner in iter_datasets(dataset):
        # A mode switch turns steps off by these names.
        for place, step in enumerate(inner.pipeline if has_role(inner, 'mixing_wrappers') else ()):
            if isinstance(step, PlannedPartners):
                inner.pipeline_types[place] = type(step.transform).__name__
    return found


def mixes_by_plan(step: object) -> list['_ByPlan']:
    """Those of the step's methods that fetch partners by the plan."""
    return [value for value in getattr(step, '__dict__', {}).values() if isinstance(value, _ByPlan)]


def _fetching_method(step: object) -> str | None:
    if has_results_cache(step):
        return None
    asking = next((name for name in PARTNER_METHODS if hasattr(step, name)), None)
    return asking or ('transform' if has_role(step, 'mixing_transforms') else None)


class _ByPlan:
    """A step's method, which is shown a stand-in for the dataset.

    Attributes:
        context: Used where no planned loader has set ``current_sample``.
    """

    def __init__(self, step: object, name: str) -> None:
        self.step, self.name = step, name
        self.context: SampleContext | None = None

    def __call__(self, given: Any, method: Any = None) -> object:
        """``method`` takes the place of the step's own."""
        method = method or getattr(self.step, self.name)
        if method is self:
            method = getattr_static(type(self.step), self.name).__get__(self.step, type(self.step))
        asks = self.name in PARTNER_METHODS
        dataset = given if asks else given.get('dataset')
        context = current_sample.get() or self.context
        if context is None and concat_parts(wrapper_chain(dataset)[-1]):
            raise InputError(
                "PlannedPartners can't see the plan. Give the loader one of mmbatch's samplers."
            )
        if context is None or not (_governs(context, dataset) or _takes_recent(context)):
            return method(given)
        source = _PartnerSource(dataset, context)
        if asks:
            return [source.planned(index) for index in np.ravel(method(source))]
        given['dataset'] = source
        if (mixed := method(given)) is not None:
            mixed['dataset'] = dataset
        return mixed


class _PartnerSource:
    """Stands in for the dataset, and answers a request for any index with a planned draw."""

    def __init__(self, dataset: BaseDataset, context: SampleContext) -> None:
        self._dataset, self._context = dataset, context
        self._looked_at: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        # mmdet's MixUp looks at candidates until one has boxes, and then names it by its index.
        self._looked_at[index] = self._draw()
        return self._dataset[self._looked_at[index]]

    def get_data_info(self, index: int) -> object:
        return self._dataset.get_data_info(self.planned(index))

    def planned(self, index: int) -> int:
        looked_at = self._looked_at.get(index)
        return self._draw() if looked_at is None else looked_at

    def _draw(self) -> int:
        if _takes_recent(self._context):
            return recent_index(self._dataset)
        return _draw(self._context, self._dataset)


class _Refetch:
    """Stands in for a dataset's ``_rand_another``, which would pick from any source."""

    def __init__(self, dataset: BaseDataset) -> None:
        self._dataset = dataset

    def __call__(self) -> int:
        context = current_sample.get()
        if context is None or not _governs(context, self._dataset):
            return type(self._dataset)._rand_another(self._dataset)
        return _draw(context, self._dataset, same_source=True)


def _governs(context: SampleContext, dataset: object) -> bool:
    outer = wrapper_chain(context.dataset)
    return context.partners is not None and any(is_same_dataset(one, dataset) for one in outer)


def _takes_recent(context: SampleContext) -> bool:
    return context.recent is not None and context.recent.serves_all


def recent_index(dataset: BaseDataset) -> int:
    """One of the rank's recent draws or, while there are too few, any draw by the shares."""
    context = current_sample.get()
    if (
        context
        and context.recent
        and (index := context.recent.draw(dataset, context.index)) is not None
    ):
        return index
    if context and _governs(context, dataset):
        return _draw(context, dataset)
    return np.random.randint(len(dataset))


def _draw(context: SampleContext, dataset: object, same_source: bool = False) -> int:
    """A planned draw, as an index of ``dataset``."""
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
