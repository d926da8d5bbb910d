"""Scores each source of the validation data, and all of them together.

Each source gets its own evaluator, which is built from the config of the overall evaluator.
"""

import copy
import logging
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from mmengine.dist import get_dist_info
from mmengine.evaluator import Evaluator
from mmengine.logging import print_log
from mmengine.runner import BaseLoop, Runner, TestLoop
from mmengine.structures import BaseDataElement
from torch import Tensor
from torch.utils.data import DataLoader

from mmbatch.datasets.source_names import (
    SOURCE_INDEX,
    MarkedDataset,
    given_names,
    iter_data_samples,
)
from mmbatch.datasets.wrappers import (
    find_layout,
    leaf_datasets,
    metainfo_of,
    sources_of,
    wrapper_chain,
)
from mmbatch.errors import InputError
from mmbatch.evaluation.coco_metric import CocoMetric
from mmbatch.evaluation.ground_truth import Source, converters_of, joined_id, write_joined
from mmbatch.hosts import has_class_name
from mmbatch.hosts.mmengine.runner import forget_logged_metrics
from mmbatch.hosts.mmengine.structures import copy_element

Metrics = dict[str, object]
Options = dict[str, object]
#: The options that say where a metric writes. A source's metric would overwrite the overall files.
_OUTPUTS = ('outfile_prefix', 'output_dir')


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
        # A source's numbered name may be left from before the user named it.
        forget_logged_metrics(lambda name: name in by_source or re.match(r'source_\d+/', name))
        return {**metrics, **by_source}

    def _renumbered(self, sample: BaseDataElement, source: int) -> BaseDataElement:
        if not self.files:
            return sample
        new = joined_id(sample.img_id, self.files[source], max(self.files.values()) + 1)
        (copied := copy_element(sample)).set_field(new, 'img_id', field_type='metainfo')
        return copied


def evaluate_by_source(loop: BaseLoop) -> None:
    """Give a validation or test loop over several sources a ``SourceEvaluator``."""
    loader, stock, runner = loop.dataloader, getattr(loop, 'evaluator', None), loop.runner
    dataset = loader.dataset
    config = runner.cfg.get('test_evaluator' if isinstance(loop, TestLoop) else 'val_evaluator')
    ours = [metric for metric in getattr(stock, 'metrics', ()) if isinstance(metric, CocoMetric)]
    for metric in ours:
        metric.set_dataset(dataset)
    # mmbatch's CocoMetric and mmdet's MultiDatasetsEvaluator tell the sources apart themselves.
    is_done = ours or has_class_name(stock, 'SourceEvaluator', 'MultiDatasetsEvaluator')
    if len(sources := sources_of(dataset)) < 2 or is_done or not isinstance(stock, Evaluator):
        return
    if not all(hasattr(source, 'metainfo') for source in sources):
        return  # Only MMEngine's datasets give data samples, which can be marked.
    sizes = find_layout(dataset).sizes.tolist()
    non_empty = {number: source for number, source in enumerate(sources) if sizes[number]}
    overall: Evaluator | None = None
    files = None
    # mmpose's evaluator tells sources apart by their format.
    if has_class_name(stock, 'MultiDatasetEvaluator'):
        if not (evaluators := _evaluators_by_format(stock, non_empty)):
            return
    elif _can_rebuild(config, stock):
        builder = _EvaluatorBuilder(runner, config, stock, dataset)
        evaluators = {number: builder.for_source(source) for number, source in non_empty.items()}
        overall, files = builder.overall(non_empty)
    else:
        return
    names = given_names(dataset)
    parts = {}
    for number, evaluator in evaluators.items():
        prefix = names[number] or f'source_{number}'
        parts[number] = SourcePart(prefix, sources[number], sizes[number], evaluator)
    loop.evaluator = SourceEvaluator(overall, parts, len(dataset), files)
    if isinstance(loader, DataLoader):
        vars(loader)['dataset'] = MarkedDataset(dataset)


def _evaluators_by_format(stock: Evaluator, sources: Mapping[int, object]) -> dict[int, Evaluator]:
    """Give each source the next metric of its format. Return {} unless they all pair up."""
    unpaired, paired = list(stock.metrics), {}
    for number, source in sources.items():
        name = metainfo_of(source).get('dataset_name')
        if found := [metric for metric in unpaired if metric.dataset_meta['dataset_name'] == name]:
            unpaired.remove(found[0])
            paired[number] = Evaluator(found[:1])
    return paired if not unpaired and len(paired) == len(sources) else {}


def _metrics_in(config: object) -> list[Options]:
    listed = config.get('metrics', config) if isinstance(config, Mapping) else config
    return list(listed) if isinstance(listed, (list, tuple)) else [cast(Options, listed)]


def _can_rebuild(config: object, stock: Evaluator) -> bool:
    """Return whether the metrics can be rebuilt from the config, and any of them gives a score."""
    options = _metrics_in(config)
    described = len(options) == len(stock.metrics) and all(isinstance(o, dict) for o in options)
    return described and not all(map(_only_writes, stock.metrics))


def _only_writes(metric: object) -> bool:
    return bool(getattr(metric, 'format_only', False)) or has_class_name(metric, 'DumpResults')


class _EvaluatorBuilder:
    """Builds evaluators from the config of the stock one.

    An evaluator that is built with ``alone=True`` scores one source, and writes no result files.
    """

    def __init__(self, runner: Runner, config: object, stock: Evaluator, dataset: object) -> None:
        self._runner, self._config, self._stock = runner, config, stock
        self._dataset = wrapper_chain(dataset)[-1]
        pairs = list(zip(_metrics_in(config), stock.metrics, strict=True))
        # Given no file, mmpose's metric takes that of the source which was built last.
        self._reads_file = [bool(o.get('ann_file')) or hasattr(m, 'ann_file') for o, m in pairs]
        self._files = {os.path.abspath(str(o['ann_file'])) for o, _ in pairs if o.get('ann_file')}
        self._converts = any(o.get('gt_converter') or o.get('pred_converter') for o, _ in pairs)

    def for_source(self, source: object) -> Evaluator:
        # The sources of a CombinedDataset are all converted to its skeleton.
        is_combined = has_class_name(self._dataset, 'CombinedDataset')
        meta = metainfo_of(self._dataset if is_combined else source)
        files = list(_datasets_by_file([source]).values())
        evaluator = None
        if len(files) == 1 and converters_of(source) and not self._converts:
            evaluator = self._build_joined(files, meta, alone=True)
        if evaluator is None:
            file = files[0].ann_file if len(files) == 1 else None
            try:
                evaluator = self._build(file, meta, alone=True)
            except (ValueError, AssertionError) as error:
                if file is None or not any(self._reads_file):
                    raise
                raise InputError(
                    f"The evaluator can't read {file}, the annotation file of one of the sources "
                    f'that it must score ({type(source).__name__}). All those sources must have '
                    "the evaluator's format. Leave this one out, convert it, or give the sources "
                    'in a data file with --data.'
                ) from error
        return evaluator

    def overall(self, sources: Mapping[int, object]) -> tuple[Evaluator, dict[int, int] | None]:
        """Return the evaluator of all sources and, if it joins ids, each source's file number.

        It is the stock evaluator, unless that would mix up the images of two files that share an
        id.
        """
        by_file = _datasets_by_file(list(sources.values()))
        source_files = {
            number: list(_datasets_by_file([source])) for number, source in sources.items()
        }
        is_coco = any(has_class_name(metric, 'CocoMetric') for metric in self._stock.metrics)
        has_ids = is_coco or any(self._reads_file)
        is_joined_already = bool(self._files) and not self._files & by_file.keys()
        has_one_file_each = all(len(files) == 1 for files in source_files.values())
        if not has_ids or is_joined_already or len(by_file) < 2 or not has_one_file_each:
            return self._stock, None
        files = {number: list(by_file).index(file) for number, (file,) in source_files.items()}
        if not any(self._reads_file):
            return self._stock, files
        joined = self._build_joined(list(by_file.values()), metainfo_of(self._dataset), alone=False)
        return (self._stock, None) if joined is None else (joined, files)

    def _build_joined(
        self, sources: Sequence[Source], meta: object, alone: bool
    ) -> Evaluator | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, 'joined.json')
            is_written = any(self._reads_file) and write_joined(sources, path)
            return self._build(str(path), meta, alone) if is_written else None

    def _build(self, file: str | None, meta: object, alone: bool) -> Evaluator:
        config = copy.deepcopy(self._config)
        for options, takes_file in zip(_metrics_in(config), self._reads_file, strict=True):
            if takes_file and file:
                options['ann_file'] = file
            for name in _OUTPUTS if alone and not options.get('format_only') else ():
                options.pop(name, None)
        evaluator = self._runner.build_evaluator(config)
        if alone:
            evaluator.metrics = [each for each in evaluator.metrics if not _only_writes(each)]
        evaluator.dataset_meta = copy.deepcopy(meta)
        return evaluator


def _datasets_by_file(sources: Sequence[object]) -> dict[str, Source]:
    inner = (leaf for source in sources for leaf in leaf_datasets(source))
    return {os.path.abspath(one.ann_file): one for one in inner if getattr(one, 'ann_file', None)}


def _source_numbers(outputs: Sequence[BaseDataElement], batch: object) -> list[int]:
    """Return the number of each output's source, or -1 if it is unknown.

    The numbers are read from the batch if possible, as a model may return new data samples.
    """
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
