"""Drawn data for mmseg."""

import cv2
import numpy as np

CLASSES = ['ground', 'road', 'tree']


def draw_masks(folder, count, pipeline=()):
    """Images of one block on a ground, with their masks. Returns their dataset's config."""
    rng = np.random.default_rng(count)
    for part in ('images', 'masks'):
        (folder / part).mkdir(parents=True)
    for number in range(count):
        mask, (x, y) = np.zeros((48, 64), np.uint8), rng.integers(0, 24, 2)
        mask[y : y + 20, x : x + 30] = 1 + number % 2
        image = rng.integers(0, 60, (48, 64, 3), np.uint8) + 90 * mask[..., None]
        cv2.imwrite(str(folder / 'images' / f'{number}.png'), image)
        cv2.imwrite(str(folder / 'masks' / f'{number}.png'), mask)
    steps = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), *pipeline]
    return dict(
        type='BaseSegDataset',
        data_root=str(folder),
        data_prefix=dict(img_path='images', seg_map_path='masks'),
        img_suffix='.png',
        metainfo=dict(classes=CLASSES),
        pipeline=[*steps, dict(type='PackSegInputs')],
        serialize_data=False,
    )
