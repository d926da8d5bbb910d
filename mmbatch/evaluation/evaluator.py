"""An evaluator that scores each source of the validation data, and all of them together."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from mmengine.dist import get_dist_info
from mmengine.evaluator import Evaluator
from mmengine.logging import MessageHub, print_log
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmbatch.datasets.source_marker import SOURCE_INDEX, elements_in
from mmbatch.evaluation.ground_truth import joined_id
from mmbatch.hosts.mmengine.structures import copy_element

Metrics = dict[str, object]


@dataclass(frozen=True)
class Part:
    """A source with its own evaluator. Its metrics' names begin with ``prefix``."""

    prefix: str
    dataset: object
    size: int
    evaluator: Evaluator


class SourceEvaluator(Evaluator):
    """Gives the overall metrics first, under their usual names.

    Args:
        overall: The evaluator of all samples. None if the host has one for each source only.
        parts: By the source's number.
        size: The samples in the whole dataset.
        files: If ``overall`` knows images by ``joined_id``, the number of each source's file.
    """

    def __init__(
        self,
        overall: Evaluator | None,
        parts: Mapping[int, Part],
        size: int,
        files: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__([])
        if overall is not None:
            self.dataset_meta, self.metrics = overall.dataset_meta, overall.metrics
        self.overall, self.parts = overall, parts
        self._size, self.files, self._seen = size, files, 0
        for part in parts.values():
            for metric in part.evaluator.metrics:
                compute = partial(_or_nothing, metric.compute_metrics, part.prefix)
                vars(metric)['compute_metrics'] = compute

    def process(self, data_samples: Sequence[BaseDataElement], data_batch: object = None) -> None:
        sources = _sources(data_samples, data_batch)
        rank, ranks = get_dist_info()
        # MMEngine's rule for the samples that are repeated to give all ranks as many.
        is_own = (self._seen + np.arange(len(sources))) * ranks + rank < self._size
        self._seen += len(sources)
        for source in sorted(self.parts.keys() & set(sources)):
            if places := np.flatnonzero(is_own & (np.array(sources) == source)).tolist():
                own = _taken(data_batch, places, len(sources))
                self.parts[source].evaluator.process([data_samples[p] for p in places], own)
        if self.overall is not None:
            pairs = zip(data_samples, sources, strict=True)
            self.overall.process([self._renumbered(*pair) for pair in pairs], data_batch)

    def evaluate(self, size: int) -> Metrics:
        self._seen, by_source = 0, {}
        metrics = self.overall.evaluate(size) if self.overall else {}
        for part in self.parts.values():
            print_log(f'Evaluating the source {part.prefix}', 'current')
            for name, value in part.evaluator.evaluate(part.size).items():
                by_source[f'{part.prefix}/{name}'] = value
                if self.overall is None:
                    metrics.setdefault(name, value)
        # The log would average a name with 'time' or 'loss' in it over past evaluations, and keep
        # the last figures of a source that has since been named.
        scalars = MessageHub.get_current_instance().log_scalars
        for key in [key for key in scalars if key.startswith(('val/', 'test/'))]:
            if (name := key.partition('/')[2]) in by_source or re.match(r'source_\d+/', name):
                del scalars[key]
        return {**metrics, **by_source}

    def _renumbered(self, sample: BaseDataElement, source: int) -> BaseDataElement:
        if not self.files:
            return sample
        new = joined_id(sample.img_id, self.files[source], max(self.files.values()) + 1)
        (copied := copy_element(sample)).set_field(new, 'img_id', field_type='metainfo')
        return copied


def _sources(outputs: Sequence[BaseDataElement], batch: object) -> list[int]:
    """Each output's source, or -1. The batch is asked first, as a model may drop the marks."""
    given = batch.get('data_samples') if isinstance(batch, Mapping) else None
    for samples in (list(elements_in(given)), outputs):
        found = [getattr(sample, SOURCE_INDEX, None) for sample in samples[: len(outputs)]]
        if len(found) == len(outputs) and None not in found:
            return found  # type: ignore[return-value]
    return [-1] * len(outputs)


def _taken(batch: object, places: list[int], size: int) -> object:
    if isinstance(batch, Mapping):
        return {key: _taken(value, places, size) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)) and len(batch) == size:
        return [batch[place] for place in places]
    return batch[places] if isinstance(batch, Tensor) and batch.shape[:1] == (size,) else batch


def _or_nothing(compute: Callable[[list[object]], Metrics], source: str, results: list) -> Metrics:
    """Hosts' metrics fail where nothing was detected. One small source must not end a run."""
    try:
        return compute(results)
    except Exception as error:
        told = f'The source {source} has no metrics this time: {type(error).__name__}: {error}'
        print_log(told, 'current', logging.WARNING)
        return {}
