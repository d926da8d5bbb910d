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

from mmbatch.datasets.source_marker import SOURCE_INDEX, iter_data_samples
from mmbatch.evaluation.ground_truth import joined_id
from mmbatch.hosts.mmengine.structures import copy_element

Metrics = dict[str, object]


@dataclass(frozen=True)
class SourcePart:
    """A source with its own evaluator. Its metrics' names begin with ``prefix``."""

    prefix: str
    dataset: object
    size: int
    evaluator: Evaluator


class SourceEvaluator(Evaluator):
    """Evaluator that reports the overall metrics under their usual names, then each source's.

    Args:
        overall: The evaluator of all samples. None if the host has one for each source only.
        parts: Each source with its evaluator, by the source's number.
        size: The number of samples in the whole dataset.
        files: If ``overall`` knows images by ``joined_id``, the number of each source's file.
    """

    def __init__(
        self,
        overall: Evaluator | None,
        parts: Mapping[int, SourcePart],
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
                compute = partial(_try_compute, metric.compute_metrics, part.prefix)
                vars(metric)['compute_metrics'] = compute

    def process(self, data_samples: Sequence[BaseDataElement], data_batch: object = None) -> None:
        sources = _source_numbers(data_samples, data_batch)
        rank, ranks = get_dist_info()
        # MMEngine repeats samples at the end, so that all ranks have as many. Those are left out.
        is_real = (self._seen + np.arange(len(sources))) * ranks + rank < self._size
        self._seen += len(sources)
        for source in sorted(self.parts.keys() & set(sources)):
            if indices := np.flatnonzero(is_real & (np.array(sources) == source)).tolist():
                batch = _select(data_batch, indices, len(sources))
                self.parts[source].evaluator.process([data_samples[p] for p in indices], batch)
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


def _source_numbers(outputs: Sequence[BaseDataElement], batch: object) -> list[int]:
    """Return each output's source, or -1. The batch comes first: a model may drop the marks."""
    given = batch.get('data_samples') if isinstance(batch, Mapping) else None
    for samples in (list(iter_data_samples(given)), outputs):
        found = [getattr(sample, SOURCE_INDEX, None) for sample in samples[: len(outputs)]]
        if len(found) == len(outputs) and None not in found:
            return found  # type: ignore[return-value]
    return [-1] * len(outputs)


def _select(batch: object, indices: list[int], size: int) -> object:
    if isinstance(batch, Mapping):
        return {key: _select(value, indices, size) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)) and len(batch) == size:
        return [batch[index] for index in indices]
    return batch[indices] if isinstance(batch, Tensor) and batch.shape[:1] == (size,) else batch


def _try_compute(compute: Callable[[list[object]], Metrics], source: str, results: list) -> Metrics:
    """Compute a source's metrics, or warn and return {}.

    The hosts' metrics fail if nothing was detected, and one small source must not end a run.
    """
    try:
        return compute(results)
    except Exception as error:
        message = f'The source {source} has no metrics this time: {type(error).__name__}: {error}'
        print_log(message, 'current', logging.WARNING)
        return {}
