"""COCO's AP on a ``Sources`` dataset: overall, for each source and for each class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmbatch.context import call_stack_module
from mmbatch.datasets.sources.dataset import Sources, find_sources
from mmbatch.errors import InputError, check_choice, check_int, check_number
from mmbatch.evaluation.coco_eval import (
    CocoScores,
    IouType,
    Predictions,
    evaluate_coco,
    refuse_forked_process,
)
from mmbatch.evaluation.predictions import (
    NMS_MODES,
    SCORE_MODES,
    detections_of,
    kept_poses,
    poses_of,
)
from mmbatch.hosts.mmengine.runner import forget_logged_metrics
from mmbatch.registry import METRICS

#: The tasks of ``Sources`` whose labels each IoU type can be scored on.
_TASKS = {'bbox': ('boxes', 'masks', 'keypoints'), 'segm': ('masks',), 'keypoints': ('keypoints',)}
#: COCO's limits on the predictions of one class in one image.
_MAX_BOXES, _MAX_POSES = 100, 20


@METRICS.register_module()
class CocoMetric(BaseMetric):
    """COCO's average precision on a ``Sources`` dataset, which gives it the ground truth.

    It reports the names that mmdet's and mmpose's ``CocoMetric`` do, such as ``coco/bbox_mAP`` and
    ``coco/AP``. With several sources it adds each one's, such as ``shop/coco/bbox_mAP``. With
    several classes it adds each one's, such as ``coco/cat_precision``, and logs a table.

    A class is scored only on the images of the sources that label it. Where all sources label all
    classes, the figures are those of pycocotools, or of xtcocotools for keypoints.

    Args:
        metric: ``'bbox'``, ``'segm'`` or ``'keypoints'``, or a list of the first two. A class's
            figure is that of the last one. Default: ``'bbox'``.
        proposal_nums: As in mmdet. The last number limits the boxes of a class in an image, except
            for ``mAP``, whose limit is always 100. Default: ``(100, 300, 1000)``.
        score_mode: How a pose's score is made, as in mmpose: ``'bbox'``, ``'bbox_keypoint'``,
            ``'bbox_rle'`` or ``'keypoint'``. Default: ``'bbox_keypoint'``.
        keypoint_score_thr: With ``'bbox_keypoint'``, only keypoints with a higher score count
            towards the pose's score. Default: ``0.2``.
        nms_mode: How repeated poses are dropped: ``'oks_nms'``, ``'soft_oks_nms'`` or ``'none'``.
            Default: ``'oks_nms'``.
        nms_thr: The OKS above which a pose repeats another. Default: ``0.9``.
        **kwargs: ``prefix``, ``collect_device`` and ``collect_dir``, as in MMEngine's
            ``BaseMetric``.

    Example:
        >>> from pathlib import Path
        >>> import torch
        >>> from mmbatch import CocoMetric, Sources
        >>> from mmbatch.demo.stick_figures import draw_sets
        >>> draw_sets(Path('people'), {'day': (1, 0)})
        >>> day = {'train': 'people/day.json', 'val': 'people/day.json', 'images': 'people/day'}
        >>> dataset = Sources({'sources': {'day': day}}, 'val', task='boxes')
        >>> metric = CocoMetric('bbox')
        >>> metric.set_dataset(dataset)
        >>> record = dataset.get_data_info(0)
        >>> box = record['instances'][0]['bbox']
        >>> found = {'bboxes': torch.tensor([box]), 'scores': [0.9], 'labels': [0]}
        >>> metric.process(None, [{'img_id': record['img_id'], 'pred_instances': found}])
        >>> metric.evaluate(size=1)['coco/bbox_mAP']
        1.0
    """

    default_prefix = 'coco'
    prefix: str | None

    def __init__(
        self,
        metric: str | Sequence[str] = 'bbox',
        proposal_nums: Sequence[int] = (100, 300, 1000),
        score_mode: str = 'bbox_keypoint',
        keypoint_score_thr: float = 0.2,
        nms_mode: str = 'oks_nms',
        nms_thr: float = 0.9,
        **kwargs: str | None,
    ) -> None:
        super().__init__(**kwargs)
        names = metric if isinstance(metric, (list, tuple)) and metric else [metric]
        self.metrics: list[Any] = [check_choice('metric', name, _TASKS) for name in names]
        self.max_boxes = max(check_int('proposal_nums', number) for number in proposal_nums)
        self.score_mode = check_choice('score_mode', score_mode, SCORE_MODES)
        self.keypoint_score_thr = check_number('keypoint_score_thr', keypoint_score_thr)
        self.nms_mode = check_choice('nms_mode', nms_mode, NMS_MODES)
        self.nms_thr = check_number('nms_thr', nms_thr)
        # BaseMetric would put the prefix first, but a source's name goes before it.
        self.name, self.prefix = self.prefix, None
        self._dataset: Sources | None = None

    def set_dataset(self, dataset: object) -> None:
        """Take the ground truth from ``dataset``. Under a Runner, you need not call this."""
        if (sources := find_sources(dataset)) is None:
            raise InputError(
                'mmbatch.CocoMetric takes its ground truth from an mmbatch.Sources dataset, but '
                f"got {type(dataset).__name__}. For other datasets, use the host's CocoMetric."
            )
        for name in self.metrics:
            if sources.task not in _TASKS[name]:
                raise InputError(
                    f"mmbatch.CocoMetric can't score {name!r} on a dataset of {sources.task}."
                )
        refuse_forked_process()
        self._dataset = sources

    def process(self, data_batch: object, data_samples: Sequence[Mapping[str, Any]]) -> None:
        if self._dataset is None:
            self.set_dataset(call_stack_module().calling_loop_dataset())
        self.results += [
            {name: self._predictions_of(sample, name) for name in self.metrics}
            for sample in data_samples
        ]

    def _predictions_of(self, sample: Mapping[str, Any], iou_type: IouType) -> object:
        if iou_type == 'keypoints':
            return poses_of(sample, self.score_mode, self.keypoint_score_thr)
        return detections_of(sample, with_masks=iou_type == 'segm')

    def evaluate(self, size: int) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(size)
        forget_logged_metrics(metrics.__contains__)
        return metrics

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        assert self._dataset is not None
        classes = self._dataset.catalog.classes
        sources = [source.source_name for source in self._dataset.datasets]
        metrics: dict[str, float] = {}
        for iou_type in self.metrics:
            overall, by_source = self._evaluate([each[iou_type] for each in results], iou_type)
            figures = {f'{self.name}/{key}': value for key, value in overall.summary().items()}
            if len(classes) > 1:
                for name, value in zip(classes, overall.by_class(), strict=True):
                    figures[f'{self.name}/{name}_precision'] = value if value >= 0 else np.nan
            for source, scores in zip(sources, by_source, strict=True) if len(sources) > 1 else ():
                figures |= {f'{source}/{self.name}/{k}': v for k, v in scores.summary().items()}
            # mmdet rounds its figures, and mmpose doesn't.
            is_rounded = iou_type != 'keypoints'
            metrics |= {key: round(v, 3) if is_rounded else v for key, v in figures.items()}
            columns = list(zip(sources, by_source, strict=True)) if len(sources) > 1 else []
            if len(classes) > 1 or columns:
                print_log(_table(classes, [('all sources', overall), *columns]), 'current')
        return metrics

    def _evaluate(
        self, samples: list[Any], iou_type: IouType
    ) -> tuple[CocoScores, list[CocoScores]]:
        assert self._dataset is not None
        sources = self._dataset.datasets
        if iou_type != 'keypoints':
            limits = sorted({min(_MAX_BOXES, self.max_boxes), self.max_boxes})
            return evaluate_coco(sources, Predictions.join(samples), iou_type, limits)
        sigmas = np.asarray(self._dataset.metainfo['sigmas'])
        poses = kept_poses(samples, self.nms_mode, self.nms_thr, sigmas)
        return evaluate_coco(sources, poses, iou_type, [_MAX_POSES], sigmas.tolist())


def _table(classes: Sequence[str], columns: Sequence[tuple[str, CocoScores]]) -> str:
    """Return each class's AP in each column, with a dash where there is nothing to score."""
    title = f'{columns[0][1].iou_type} AP'
    cells = [[title, *classes, 'all classes']]
    for name, scores in columns:
        values = *scores.by_class(), next(iter(scores.summary().values()))
        cells.append([name, *(f'{value:.3f}' if value >= 0 else '-' for value in values)])
    widths = [max(map(len, column)) for column in cells]
    lines = [
        '  '.join([name.ljust(widths[0]), *map(str.rjust, row, widths[1:])])
        for name, *row in zip(*cells, strict=True)
    ]
    return '\n  '.join(['', *lines])
