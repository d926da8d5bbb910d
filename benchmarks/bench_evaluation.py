"""Evaluation.

One run's CPU time from a detector's outputs to the figures, for 5,000 made-up images with 80
classes, 37,000 boxes and 490,000 detections. pycocotools gets them as a list, and gives only the
overall AP. `mmbatch.CocoMetric` gets data samples, and also scores 3 sources and each class.
"""

import contextlib
import io
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.harness import Figure
from mmbatch import CocoMetric, Sources

IMAGES, OBJECTS, DETECTIONS, CLASSES, SOURCES = 5000, 37_000, 98, 80, 3


def made_up(rng):
    """Return the annotations, and each image's detections as rows of box, score and class."""
    boxes = np.hstack(
        [rng.uniform(0, 400, (OBJECTS, 2)), np.exp(rng.uniform(2, 5.4, (OBJECTS, 2)))]
    )
    images, labels = rng.integers(IMAGES, size=OBJECTS), rng.integers(CLASSES, size=OBJECTS)
    annotations = [
        dict(id=n + 1, image_id=image, category_id=label, bbox=box, area=box[2] * box[3], iscrowd=0)
        for n, (image, label, box) in enumerate(
            zip(images.tolist(), labels.tolist(), boxes.round(2).tolist(), strict=True)
        )
    ]
    detections = []
    for image in range(IMAGES):
        own = np.flatnonzero(images == image)
        rows = np.concatenate([own, own, rng.integers(OBJECTS, size=DETECTIONS)])[:DETECTIONS]
        near = boxes[rows] + rng.normal(0, 0.06, (DETECTIONS, 4)) * np.tile(boxes[rows, 2:], 2)
        scores = rng.random(DETECTIONS) * np.where(images[rows] == image, 1, 0.4)
        detections.append(np.column_stack([near, scores, labels[rows]]).astype(np.float32))
    return annotations, detections


def write_coco(path, images, annotations):
    coco = dict(
        info={},
        images=[dict(id=n, file_name=f'{n}.jpg', width=640, height=640) for n in images],
        categories=[dict(id=n, name=f'class {n}') for n in range(CLASSES)],
        annotations=[each for each in annotations if each['image_id'] in images],
    )
    path.write_text(json.dumps(coco))
    return str(path)


def cases():
    annotations, detections = made_up(np.random.default_rng(0))
    with TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        folder, listed = Path(scratch), {}
        for image in range(IMAGES):
            (folder / f'{image}.jpg').touch()
        for n in range(SOURCES):
            images = range(n * IMAGES // SOURCES, (n + 1) * IMAGES // SOURCES)
            path = write_coco(folder / f'{n}.json', images, annotations)
            listed[f'source{n}'] = dict(train=path, val=path, images=scratch)
        names = [f'class {n}' for n in range(CLASSES)]
        metric = CocoMetric('bbox')
        dataset = Sources(dict(classes=names, sources=listed), 'val', task='boxes')
        metric.set_dataset(dataset)
        records = map(dataset.get_data_info, range(IMAGES))
        img_ids = {int(Path(record['img_path']).stem): record['img_id'] for record in records}
        truth = COCO(write_coco(folder / 'all.json', range(IMAGES), annotations))
    samples = []
    for image, rows in enumerate(map(torch.tensor, detections)):
        corners = torch.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        found = dict(bboxes=corners, scores=rows[:, 4], labels=rows[:, 5].long())
        samples.append(dict(img_id=img_ids[image], pred_instances=found))
    results = [
        dict(image_id=image, bbox=box, score=score, category_id=int(label))
        for image, rows in enumerate(detections)
        for *box, score, label in rows.tolist()
    ]

    with contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        evaluation = COCOeval(truth, truth.loadRes(results), 'bbox')
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        theirs = time.process_time() - start
        metric.process(None, samples)
        metrics = metric.evaluate(IMAGES)
        ours = time.process_time() - start - theirs
    assert round(evaluation.stats[0], 3) == metrics['coco/bbox_mAP']
    cells = f'{theirs:.1f} s', f'{ours:.1f} s, {theirs / ours:.0f}×', '10×'
    yield Figure('Box AP of 5,000 images', 'pycocotools', *cells, theirs >= 10 * ours)
