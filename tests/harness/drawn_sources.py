"""Draws small sources in COCO's format, and returns the content of their data file."""

import json

import cv2
import numpy as np

#: BGR.
COLOURS = {'red': (0, 0, 255), 'green': (0, 255, 0), 'blue': (255, 0, 0)}
#: Where each keypoint lies in its box.
PLACES = {
    'nose': (0.5, 0.1),
    'left_ear': (0.8, 0.3),
    'right_ear': (0.2, 0.3),
    'belly': (0.5, 0.6),
    'tail': (0.5, 0.9),
}


def draw_source(folder, classes, count=2, keypoints=()):
    """Draw ``count`` images, each with a triangle of each class. Both splits have all of them."""
    folder.mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(count):
        image = np.full((128, 128, 3), 114, np.uint8)
        for label, name in enumerate(classes, 1):
            x, y = 40 * label - 38, int(rng.integers(8, 50))
            w, h = 38, int(rng.integers(48, 70))
            outline = [x + w // 2, y, x + w, y + h, x, y + h]
            cv2.fillPoly(image, [np.reshape(outline, (-1, 2))], COLOURS[name])
            found = dict(id=len(annotations) + 1, image_id=number, category_id=label, iscrowd=0)
            found |= dict(bbox=[x, y, w, h], area=w * h / 2, segmentation=[outline])
            if points := [(x + w * PLACES[k][0], y + h * PLACES[k][1], 2) for k in keypoints]:
                found |= dict(keypoints=np.ravel(points).tolist(), num_keypoints=len(points))
            annotations.append(found)
        cv2.imwrite(str(folder / f'{number}.png'), image)
        images.append(dict(id=number, file_name=f'{number}.png', width=128, height=128))
    named = dict(keypoints=list(keypoints)) if keypoints else {}
    categories = [dict(id=label, name=name, **named) for label, name in enumerate(classes, 1)]
    file = folder / 'labels.json'
    file.write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))
    return dict(train=str(file), val=str(file))


def draw_objects(folder, count=2):
    """Two sources that list the same three classes in different orders."""
    lab = draw_source(folder / 'lab', ['red', 'green', 'blue'], count)
    field = draw_source(folder / 'field', ['blue', 'red', 'green'], count)
    return dict(sources=dict(lab=lab, field=field))


def draw_mice(folder, count=2, second=('tail', 'right_ear', 'left_ear')):
    """Two sources. The first has five keypoints, and the other only those in ``second``."""
    lab = draw_source(folder / 'lab', ['red'], count, list(PLACES))
    field = draw_source(folder / 'field', ['red'], count, second)
    return dict(sources=dict(lab=lab, field=field))
