"""Makes the samples that a pipeline fetches for itself follow the plan."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mmengine.registry import TRANSFORMS as ALL_TRANSFORMS

from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts.records import is_a
from mmbatch.hosts.wrappers import every_dataset, has_a_memory, inner_index, layers, parts
from mmbatch.registry import TRANSFORMS
from mmbatch.step import SampleContext, current_sample


@TRANSFORMS.register_module()
class PlannedPartners:
    """Makes Mosaic or MixUp, mmpose's or mmdet's, pick partners by the sampler's shares.

    Args:
        transform: The transform or its config.
    """

    def __init__(self, transform: dict[str, Any] | Callable[..., Any]) -> None:
        self.transform: Any = (
            ALL_TRANSFORMS.build(transform) if isinstance(transform, dict) else transform
        )
        if not callable(self.transform):
            raise InputTypeError(
                f"PlannedPartners wraps one transform, such as dict(type='Mosaic'), but got "
                f'{transform!r:.80}.'
            )
        if has_a_memory(self.transform):
            raise InputError(
                f'{type(self.transform).__name__} takes its partners from recent samples, which '
                'follow the plan already. Use it without PlannedPartners.'
            )
        if hasattr(self.transform, 'get_indexes'):
            # mmdet's MultiImageMixDataset fetches partners for transforms that have this method.
            self.get_indexes = self._get_indexes

    def __call__(self, results: dict[str, Any]) -> dict[str, Any] | None:
        dataset = results.get('dataset')
        if dataset is None or (context := _partner_context(dataset)) is None:
            return self.transform(results)
        results['dataset'] = _PartnerSource(dataset, context)
        mixed = self.transform(results)
        if mixed is not None:
            mixed['dataset'] = dataset
        return mixed

    def __repr__(self) -> str:
        return f'PlannedPartners({self.transform!r})'

    def _get_indexes(self, dataset: Any) -> Any:
        if (context := _partner_context(dataset)) is None:
            return self.transform.get_indexes(dataset)
        source = _PartnerSource(dataset, context)
        return [source.planned(index) for index in np.ravel(self.transform.get_indexes(source))]


class _PartnerSource:
    """Stands in for the dataset, and answers a request for any index with a planned draw."""

    def __init__(self, dataset: Any, context: SampleContext) -> None:
        self._dataset, self._context = dataset, context
        self._looked_at: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        # mmdet's MixUp looks at candidates until one has boxes, and then names it by its index.
        self._looked_at[index] = _draw(self._context, self._dataset)
        return self._dataset[self._looked_at[index]]

    def get_data_info(self, index: int) -> Any:
        return self._dataset.get_data_info(self.planned(index))

    def planned(self, index: int) -> int:
        looked_at = self._looked_at.get(index)
        return _draw(self._context, self._dataset) if looked_at is None else looked_at


class _Refetch:
    """Stands in for a dataset's ``_rand_another``, which would pick from any source."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __call__(self) -> int:
        context = current_sample.get()
        if context is None or not _governs(context, self._dataset):
            return type(self._dataset)._rand_another(self._dataset)
        return _draw(context, self._dataset, same_source=True)


def refetch_in_source(dataset: Any) -> None:
    """Have a sample that the pipeline rejects replaced from its own source."""
    core = layers(dataset)[-1]
    if hasattr(core, '_rand_another'):
        core._rand_another = _Refetch(core)


def name_wrapped_transforms(dataset: Any) -> None:
    """List wrapped transforms under the names by which mmdet's mode switch turns them off."""
    for inner in every_dataset(dataset):
        if is_a(inner, 'MultiImageMixDataset'):
            for position, transform in enumerate(inner.pipeline):
                if isinstance(transform, PlannedPartners):
                    inner.pipeline_types[position] = type(transform.transform).__name__


def _partner_context(dataset: Any) -> SampleContext | None:
    """The sample being loaded, if the plan decides its partners in ``dataset``."""
    context = current_sample.get()
    if context is None and parts(layers(dataset)[-1]):
        raise InputError(
            "PlannedPartners can't see the plan. Launch with `mmbatch train`, set train_cfg.type "
            "to mmbatch's loop, or wrap the dataset in mmbatch.PlannedDataset."
        )
    return context if context is not None and _governs(context, dataset) else None


def _governs(context: SampleContext, dataset: Any) -> bool:
    # A source that mixes within itself is below the layers, and can't change the shares.
    planned = context.dataset
    return planned.partners is not None and any(layer is dataset for layer in layers(planned))


def _draw(context: SampleContext, dataset: Any, same_source: bool = False) -> int:
    """A planned draw, as an index of ``dataset``."""
    partners, source = context.dataset.partners, None
    if same_source or partners.shares.single_source:
        source = int(partners.shares.layout.source_of(np.array([context.index]))[0])
    index = partners.draw(context.epoch, np.random.random, source)
    for layer in layers(context.dataset):
        if layer is dataset:
            break
        index = inner_index(layer, index)
    return index
