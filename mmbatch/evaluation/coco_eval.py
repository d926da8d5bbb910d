"""Computes COCO's AP and AR for several sources, with hotcoco.

A source is scored only on the classes that it labels. Its other classes may be in its images
without a label, so a prediction of one is neither right nor wrong, and is left out.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mmbatch.datasets.sources.source import Source
from mmbatch.errors import InputError

IouType = Literal['bbox', 'segm', 'keypoints']

#: xtcocotools takes this part of a box as a person's area, for files that give no areas.
_PERSON_AREA = 0.53
#: The positions of 0.5 and 0.75 among COCO's IoU thresholds.
_IOU_50, _IOU_75 = 0, 5
#: The id of the process in which hotcoco has started its threads, if it has.
_threads_owner: int | None = None


@dataclass(frozen=True)
class Predictions:
    """M predictions: boxes, masks or poses.

    Attributes:
        img_ids: (M,), the ``img_id`` of each prediction's record.
        labels: (M,), the model's classes.
        scores: (M,).
        boxes: (M, 4), as x1, y1, x2, y2.
        masks: (M,), run-length masks as dicts.
        keypoints: (M, K, 3), as x, y and score.
    """

    img_ids: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    masks: np.ndarray | None = None
    keypoints: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence['Predictions']) -> 'Predictions':
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def take(self, rows: np.ndarray) -> 'Predictions':
        given = {name: values for name, values in vars(self).items() if values is not None}
        return Predictions(**{name: values[rows] for name, values in given.items()})


@dataclass(frozen=True)
class CocoScores:
    """What COCOeval accumulates. A class or size without ground truth has -1.

    Attributes:
        precision: By IoU threshold, recall level, class, object size and limit on predictions.
        recall: The same, without the recall level.
    """

    iou_type: IouType
    precision: np.ndarray
    recall: np.ndarray

    def summary(self) -> dict[str, float]:
        """Return the figures that mmdet's or mmpose's ``CocoMetric`` reports, under its names."""
        ap, ar = self.precision[..., -1], self.recall[..., -1]
        if self.iou_type == 'keypoints':
            return {**_keypoint_figures('AP', ap), **_keypoint_figures('AR', ar)}
        figures = {
            'mAP': self.precision[..., 0, 0],
            'mAP_50': ap[_IOU_50, ..., 0],
            'mAP_75': ap[_IOU_75, ..., 0],
            **{f'mAP_{name}': ap[..., size] for size, name in enumerate('sml', 1)},
        }
        return {f'{self.iou_type}_{name}': _mean(values) for name, values in figures.items()}

    def by_class(self) -> list[float]:
        return [_mean(values) for values in np.moveaxis(self.precision[..., 0, -1], -1, 0)]


def _keypoint_figures(name: str, values: np.ndarray) -> dict[str, float]:
    return {
        name: _mean(values[..., 0]),
        f'{name} .5': _mean(values[_IOU_50, ..., 0]),
        f'{name} .75': _mean(values[_IOU_75, ..., 0]),
        f'{name} (M)': _mean(values[..., 1]),
        f'{name} (L)': _mean(values[..., 2]),
    }


def _mean(values: np.ndarray) -> float:
    known = values[values > -1]
    return float(known.mean()) if known.size else -1.0


def refuse_forked_process() -> None:
    """Raise where hotcoco would wait for ever: a fork inherits its thread pool, but no threads."""
    if _threads_owner not in (None, os.getpid()):
        raise InputError(
            "mmbatch.CocoMetric can't run in a process that was forked after its parent had "
            "evaluated a model. Start the process with multiprocessing's 'spawn' method."
        )


def evaluate_coco(
    sources: Sequence[Source],
    predictions: Predictions,
    iou_type: IouType,
    max_dets: Sequence[int],
    sigmas: Sequence[float] = (),
) -> tuple[CocoScores, list[CocoScores]]:
    """Return the scores of all sources together, and those of each source.

    Args:
        max_dets: The limits on the predictions of one class in one image, in rising order.
        sigmas: The keypoints' OKS constants.
    """
    from hotcoco import COCO, COCOeval

    global _threads_owner
    refuse_forked_process()
    _threads_owner = os.getpid()
    classes = len(sources[0].labelled)
    truth = COCO(
        {
            'images': [image for source in sources for image in _images(source)],
            'categories': [{'id': label, 'name': str(label)} for label in range(classes)],
            'annotations': [
                {'id': number, **annotation}
                for number, annotation in enumerate(_annotations(sources, iou_type), 1)
            ],
        }
    )
    found = truth.load_res(_results(predictions.take(_scored_rows(sources, predictions))))

    def score(img_ids: np.ndarray) -> CocoScores:
        evaluation = COCOeval(truth, found, iou_type)
        # An empty list would mean all images. None has the id 0.
        evaluation.params.img_ids = img_ids.tolist() or [0]
        evaluation.params.max_dets = list(max_dets)
        if iou_type == 'keypoints':
            evaluation.params.kpt_oks_sigmas = list(sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        accumulated = evaluation.eval
        assert accumulated is not None
        return CocoScores(iou_type, accumulated['precision'], accumulated['recall'])

    # Only the images that the dataset lists are scored, as ``indices`` may have left some out.
    img_ids = [source.first_img_id + np.unique(source.images) for source in sources]
    overall = score(np.concatenate(img_ids))
    return overall, [overall] if len(sources) == 1 else list(map(score, img_ids))


def _images(source: Source) -> Iterator[dict[str, object]]:
    scales = source.annotations.scales.astype(int).tolist()
    for img_id, (width, height) in enumerate(scales, source.first_img_id):
        yield {'id': img_id, 'width': width, 'height': height}


def _annotations(sources: Sequence[Source], iou_type: IouType) -> Iterator[dict[str, object]]:
    """Yield the ground truth. As in COCO, it includes objects that are too small to train on."""
    for source in sources:
        given, labels = source.annotations, source.labels
        is_scored = (given.image >= 0) & (labels >= 0) & source.labelled[labels]
        is_scored &= given.has_box & np.isfinite(given.boxes).all(1) & ~given.is_model_labelled
        if iou_type == 'segm':
            is_scored &= given.has_mask
        rows = np.flatnonzero(is_scored)
        boxes, areas = given.xywh[rows], given.areas[rows]
        box_areas = boxes[:, 2] * boxes[:, 3] * (_PERSON_AREA if iou_type == 'keypoints' else 1)
        columns = {
            'image_id': (source.first_img_id + given.image[rows]).tolist(),
            'category_id': labels[rows].tolist(),
            'bbox': boxes.tolist(),
            'area': np.where(np.isnan(areas), box_areas, areas).tolist(),
            'iscrowd': given.is_crowd[rows].astype(int).tolist(),
        }
        if iou_type == 'segm':
            columns['segmentation'] = [given.segmentation(row) for row in rows.tolist()]
        elif iou_type == 'keypoints':
            points = source.keypoints(rows)
            points = np.where(np.isfinite(points).all(2, keepdims=True), points, 0)
            columns['keypoints'] = [one.ravel().tolist() for one in points]
            columns['num_keypoints'] = (points[..., 2] > 0).sum(1).tolist()
        yield from _as_dicts(columns)


def _scored_rows(sources: Sequence[Source], predictions: Predictions) -> np.ndarray:
    """Return the predictions whose source labels their class, without those that are NaN."""
    labelled = np.stack([source.labelled for source in sources])
    first_ids = [source.first_img_id for source in sources]
    numbers = np.searchsorted(first_ids, predictions.img_ids, 'right') - 1
    # A head may have more classes than the data.
    rows = np.flatnonzero(predictions.labels < labelled.shape[1])
    rows = rows[labelled[numbers[rows], predictions.labels[rows]]]
    return rows[np.isfinite(predictions.scores[rows] + predictions.boxes[rows].sum(1))]


def _results(found: Predictions) -> Any:
    """Return the predictions in a form that ``COCO.load_res`` takes."""
    corners = found.boxes.astype(float)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    if found.masks is not None:  # Without a box, a prediction's size is that of its mask.
        columns = {'segmentation': found.masks}
    elif found.keypoints is not None:
        values = 3 * found.keypoints.shape[1]
        columns = {'bbox': boxes, 'keypoints': found.keypoints.reshape(-1, values)}
    else:
        return np.column_stack([found.img_ids, boxes, found.scores, found.labels])
    columns |= {'image_id': found.img_ids, 'category_id': found.labels, 'score': found.scores}
    return list(_as_dicts({name: values.tolist() for name, values in columns.items()}))


def _as_dicts(columns: dict[str, list[Any]]) -> Iterator[dict[str, object]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
