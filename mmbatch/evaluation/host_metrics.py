"""Prepares mmdet's ``CocoMetric`` for annotation files on which it would miscount or crash."""

from itertools import count
from typing import Any

from mmengine.runner import BaseLoop
from torch import nn

from mmbatch.datasets.pipelines import pipeline_transforms, with_nested
from mmbatch.evaluation.by_source import SourceEvaluator
from mmbatch.hosts import has_class_name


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
        else:
            _number_annotations(metric._coco_api)
            _add_missing_classes(metric, loop.runner.model)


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
