"""Writes small sources. Each image has its own grey, so a sample's pixels tell its files."""

import cv2
import numpy as np

from tests.datasets.formats.exports import HEIGHT, WIDTH, write

PERSON = ['nose', 'left_eye', 'right_eye']


def coco(folder, images, categories=None, keypoints=None, name='train.json', **fields):
    """Write a COCO file. ``images`` has the class names of each image's objects."""
    categories = categories or list(dict.fromkeys(name for names in images for name in names))
    content = dict(images=[], annotations=[], categories=[])
    for number, category in enumerate(categories):
        more = dict(keypoints=keypoints) if keypoints else {}
        content['categories'].append(dict(id=number + 5, name=category, **more))
    for number, (file, names) in enumerate(zip(pictures(folder, len(images)), images, strict=True)):
        content['images'].append(dict(id=number, file_name=file, width=WIDTH, height=HEIGHT))
        for place, category in enumerate(names):
            label = dict(id=len(content['annotations']), image_id=number, **fields)
            label |= dict(category_id=categories.index(category) + 5, bbox=[8 + place, 8, 40, 30])
            if keypoints:  # The x of a keypoint is 10 plus its position in this file.
                label['keypoints'] = [v for k in range(len(keypoints)) for v in (10 + k, 20, 2)]
            content['annotations'].append(label)
    return str(write(folder, {name: content}) / name)


def pictures(folder, count, first_grey=0):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f'{folder.name}_{number}.png' for number in range(count)]
    for grey, name in enumerate(names, first_grey):
        cv2.imwrite(str(folder / name), np.full((HEIGHT, WIDTH, 3), grey, np.uint8))
    return names


def background(folder, count=4, **keys):
    pictures(folder, count)
    return dict(train=str(folder), background=True, **keys)


def class_names(dataset):
    """Return the names of each sample's classes."""
    classes = dataset.metainfo['classes']
    return [[classes[i] for i in dataset.get_cat_ids(index)] for index in range(len(dataset))]


def rtmdet_pipeline(mixes=True):
    mosaic = dict(type='CachedMosaic', img_scale=(32, 32), max_cached_images=5, random_pop=False)
    return [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True),
        *[mosaic] * mixes,
        dict(type='RandomCrop', crop_size=(64, 64)),
        dict(type='Pad', size=(64, 64)),
        dict(type='PackDetInputs'),
    ]
