"""Prepares mmdet's ``CocoMetric``: it miscounts some files, and parses each on every rank."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from functools import partial, wraps
from itertools import count
from pathlib import PurePath
from types import ModuleType
from typing import Any

from mmengine.dist import is_main_process
from mmengine.runner import BaseLoop
from torch import nn

from mmbatch.datasets.pipelines import pipeline_transforms, with_nested
from mmbatch.datasets.wrappers import leaf_datasets, sampled_data_infos
from mmbatch.errors import InputError
from mmbatch.evaluation.by_source import SourceEvaluator
from mmbatch.hosts import has_class_name
from mmbatch.patching import replaced, when_imported


def parse_only_on_rank_0() -> None:
    """Let the other ranks put off parsing the metric's file. Only rank 0 computes the scores."""
    when_imported('mmdet.evaluation.metrics.coco_metric', _wrap_constructor)


def _wrap_constructor(module: ModuleType) -> None:
    cls, stock = module.CocoMetric, module.CocoMetric.__init__
    if stock.__globals__ is globals():
        return

    @wraps(stock)
    def construct(self: object, *args: Any, **kwargs: Any) -> None:
        if is_main_process() or type(self) is not cls or not hasattr(module, 'COCO'):
            return stock(self, *args, **kwargs)
        with replaced(module, 'COCO', partial(_UnparsedCoco, module.COCO)):
            return stock(self, *args, **kwargs)

    cls.__init__ = construct


class _UnparsedCoco:
    """Turns into ``cls(path)`` when it is first used, as an edited metric or a hook may use it."""

    def __init__(self, cls: type, path: str) -> None:
        # The file may be a temporary one, so it is kept open.
        self.pending = cls, open(path, 'rb')  # noqa: SIM115
        weakref.finalize(self, self.pending[1].close)

    def __getattr__(self, name: str) -> Any:
        cls, file = self.pending
        with tempfile.NamedTemporaryFile(suffix='.json') as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            parsed = cls(copy.name)
        self.__class__, self.__dict__ = type(parsed), vars(parsed)
        return getattr(self, name)


def prepare_host_metrics(loop: BaseLoop) -> None:
    """Prepare mmdet's COCO metrics in a validation or test loop, also those of each source."""
    evaluators = [evaluator := getattr(loop, 'evaluator', None)]
    if isinstance(evaluator, SourceEvaluator):
        evaluators += [part.evaluator for part in evaluator.parts.values()]
    for metric in (metric for each in evaluators for metric in getattr(each, 'metrics', ())):
        if not (has_class_name(metric, 'CocoMetric') and hasattr(metric, '_coco_api')):
            continue
        if metric._coco_api is None:
            _pack_instances(loop.dataloader.dataset)
        elif not isinstance(metric._coco_api, _UnparsedCoco):
            _number_annotations(metric._coco_api)
            _add_missing_classes(metric, loop.runner.model)


def check_file_holds(source: object, metrics: Iterable[Any]) -> None:
    """Refuse a ``CocoMetric`` whose file lacks the source's images, or gives them other ids."""
    for metric in metrics:
        # A subclass may translate the ids.
        coco = getattr(metric, '_coco_api', None) if type(metric).__name__ == 'CocoMetric' else None
        if coco is None or metric.format_only:
            continue
        names = {id_: str(image.get('file_name', '')) for id_, image in coco.imgs.items()}
        for info in (info for leaf in leaf_datasets(source) for info in sampled_data_infos(leaf)):
            path, listed = str(info.get('img_path')), names.get(id_ := info.get('img_id'))
            if id_ is not None and (listed is None or _is_another_image(listed, path, names)):
                raise InputError(
                    f"The evaluator's ann_file doesn't have {path} as image {id_}, so it can't "
                    "score all sources. Set its ann_file=None, and each source's own file is used."
                )


def _is_another_image(listed: str, path: str, names: dict[object, str]) -> bool:
    """The file may name other folders than the disk's, unless ``path`` fits another entry."""
    if path.endswith(listed):
        return False
    return PurePath(listed).stem != PurePath(path).stem or path.endswith(tuple(names.values()))


def _pack_instances(dataset: object) -> None:
    """Without a file, the metric takes its ground truth from each data sample's ``instances``."""
    for transform in with_nested(pipeline_transforms(dataset)):
        if has_class_name(transform, 'PackDetInputs') and 'instances' not in transform.meta_keys:
            transform.meta_keys = (*transform.meta_keys, 'instances')


def _number_annotations(coco: Any) -> None:
    """Number the annotations from 1. COCOeval stores a match as an id, and reads 0 as no match."""
    annotations = coco.dataset.get('annotations', ())
    for number, annotation in enumerate(annotations, 1):
        annotation['id'] = number
        annotation['iscrowd'] = annotation.get('iscrowd') or 0  # COCOeval fails without one.
    coco.anns = dict(enumerate(annotations, 1))


def _add_missing_classes(metric: Any, model: nn.Module) -> None:
    """Give a category to each class of the model that comes after those which the file lists.

    The metric looks up each prediction's category. A category with no annotation is not scored.
    """
    names = (metric.dataset_meta or {}).get('classes')
    if not names or metric.cat_ids is not None:
        return
    coco = metric._coco_api
    ids = coco.get_cat_ids(cat_names=names)
    counts = [getattr(module, 'num_classes', None) for module in model.modules()]
    classes = max([len(names), *(number for number in counts if isinstance(number, int))])
    if not ids or len(ids) >= classes or not all(isinstance(id_, int) for id_ in coco.cats):
        return
    for label, id_ in zip(range(len(ids), classes), count(max(coco.cats) + 1)):
        coco.cats[id_] = {'id': id_, 'name': names[label] if label < len(names) else str(label)}
        ids.append(id_)
    metric.cat_ids = ids
