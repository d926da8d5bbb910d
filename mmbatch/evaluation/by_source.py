"""Builds an evaluator for each source, from the config of the one for all."""

import copy
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop, Runner, TestLoop
from torch.utils.data import DataLoader

from mmbatch.datasets.source_marker import MarkedDataset
from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.wrappers import (
    find_layout,
    leaf_datasets,
    metainfo_of,
    sources_of,
    wrapper_chain,
)
from mmbatch.evaluation.evaluator import Part, SourceEvaluator
from mmbatch.evaluation.ground_truth import Source, converters_of, write_joined
from mmbatch.hosts import has_class_name

Options = dict[str, object]
#: Where metrics write their results, which a source's would overwrite.
_OUTPUTS = ('outfile_prefix', 'output_dir')


def evaluate_by_source(loop: BaseLoop) -> None:
    """Give a validation or test loop over several sources a ``SourceEvaluator``."""
    loader, stock, runner = loop.dataloader, getattr(loop, 'evaluator', None), loop.runner
    dataset = loader.dataset
    config = runner.cfg.get('test_evaluator' if isinstance(loop, TestLoop) else 'val_evaluator')
    # mmdet's MultiDatasetsEvaluator does the same job.
    is_done = has_class_name(stock, 'SourceEvaluator', 'MultiDatasetsEvaluator')
    if len(sources := sources_of(dataset)) < 2 or is_done or not isinstance(stock, Evaluator):
        return
    if not all(hasattr(source, 'metainfo') for source in sources):
        return  # Only MMEngine's datasets give data samples, which can be marked.
    sizes = find_layout(dataset).sizes.tolist()
    filled = {number: source for number, source in enumerate(sources) if sizes[number]}
    overall: Evaluator | None = None
    files = None
    if has_class_name(
        stock, 'MultiDatasetEvaluator'
    ):  # mmpose's, which tells sources apart by their format.
        if not (own := _by_format(stock, filled)):
            return
    elif _is_plain(config, stock):
        builder = _Builder(runner, config, stock, dataset)
        own = {number: builder.of_source(source) for number, source in filled.items()}
        overall, files = builder.overall(filled)
    else:
        return
    names = given_names(dataset)
    parts = {
        number: Part(names[number] or f'source_{number}', sources[number], sizes[number], evaluator)
        for number, evaluator in own.items()
    }
    loop.evaluator = SourceEvaluator(overall, parts, len(dataset), files)
    if isinstance(loader, DataLoader):
        vars(loader)['dataset'] = MarkedDataset(dataset)


def _by_format(stock: Evaluator, sources: Mapping[int, object]) -> dict[int, Evaluator]:
    """Each source takes the next metric of its format. Empty unless they pair up."""
    left, paired = list(stock.metrics), {}
    for number, source in sources.items():
        name = metainfo_of(source).get('dataset_name')
        if alike := [metric for metric in left if metric.dataset_meta['dataset_name'] == name]:
            left.remove(alike[0])
            paired[number] = Evaluator(alike[:1])
    return paired if not left and len(paired) == len(sources) else {}


def _metrics_in(config: object) -> list[Options]:
    listed = config.get('metrics', config) if isinstance(config, Mapping) else config
    return list(listed) if isinstance(listed, (list, tuple)) else [cast(Options, listed)]


def _is_plain(config: object, stock: Evaluator) -> bool:
    """Whether the config describes the metrics, and any of them gives figures."""
    options = _metrics_in(config)
    described = len(options) == len(stock.metrics) and all(isinstance(o, dict) for o in options)
    return described and not all(map(_only_writes, stock.metrics))


def _only_writes(metric: object) -> bool:
    return bool(getattr(metric, 'format_only', False)) or has_class_name(metric, 'DumpResults')


class _Builder:
    def __init__(self, runner: Runner, config: object, stock: Evaluator, dataset: object) -> None:
        self._runner, self._config, self._stock = runner, config, stock
        self._whole = wrapper_chain(dataset)[-1]
        pairs = list(zip(_metrics_in(config), stock.metrics, strict=True))
        # Given no file, mmpose's metric takes that of the source which was built last.
        self._reads = [bool(o.get('ann_file')) or hasattr(m, 'ann_file') for o, m in pairs]
        self._named = {os.path.abspath(str(o['ann_file'])) for o, _ in pairs if o.get('ann_file')}
        self._converts = any(o.get('gt_converter') or o.get('pred_converter') for o, _ in pairs)

    def of_source(self, source: object) -> Evaluator:
        # The sources of a CombinedDataset are all converted to its skeleton.
        meta = metainfo_of(
            self._whole if has_class_name(self._whole, 'CombinedDataset') else source
        )
        files = list(_by_file([source]).values())
        evaluator = None
        if len(files) == 1 and converters_of(source) and not self._converts:
            evaluator = self._on_joined(files, meta, alone=True)
        if evaluator is None:
            file = files[0].ann_file if len(files) == 1 else None
            evaluator = self._build(file, meta, alone=True)
        return evaluator

    def overall(self, sources: Mapping[int, object]) -> tuple[Evaluator, dict[int, int] | None]:
        """The stock evaluator, unless it would mix up the images of two files that share an id."""
        by_file = _by_file(list(sources.values()))
        own = {number: list(_by_file([source])) for number, source in sources.items()}
        has_ids = any(self._reads) or any(
            has_class_name(m, 'CocoMetric') for m in self._stock.metrics
        )
        is_joined_already = bool(self._named) and not self._named & by_file.keys()
        if not has_ids or is_joined_already or len(by_file) < 2 or {*map(len, own.values())} != {1}:
            return self._stock, None
        files = {number: list(by_file).index(file) for number, (file,) in own.items()}
        if not any(self._reads):
            return self._stock, files
        joined = self._on_joined(list(by_file.values()), metainfo_of(self._whole), alone=False)
        return (self._stock, None) if joined is None else (joined, files)

    def _on_joined(self, sources: Sequence[Source], meta: object, alone: bool) -> Evaluator | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, 'joined.json')
            is_written = any(self._reads) and write_joined(sources, path)
            return self._build(str(path), meta, alone) if is_written else None

    def _build(self, file: str | None, meta: object, alone: bool) -> Evaluator:
        config = copy.deepcopy(self._config)
        for options, reads in zip(_metrics_in(config), self._reads, strict=True):
            if reads and file:
                options['ann_file'] = file
            for name in _OUTPUTS if alone and not options.get('format_only') else ():
                options.pop(name, None)
        evaluator = self._runner.build_evaluator(config)
        if alone:
            evaluator.metrics = [each for each in evaluator.metrics if not _only_writes(each)]
        evaluator.dataset_meta = copy.deepcopy(meta)
        return evaluator


def _by_file(sources: Sequence[object]) -> dict[str, Source]:
    inner = (holder for source in sources for holder in leaf_datasets(source))
    return {os.path.abspath(one.ann_file): one for one in inner if getattr(one, 'ann_file', None)}
