"""The padding of detectors' batches under mmdet's samplers and mmbatch's, on COCO's image sizes."""

from itertools import islice

import numpy as np
from mmengine.dataset import DefaultSampler
from torch.utils.data import ConcatDataset

from mmbatch import MultiSourceSampler, compat


class Sizes:
    def __init__(self, sizes):
        self.sizes = sizes.tolist()

    def __len__(self):
        return len(self.sizes)

    def get_data_info(self, index):
        return dict(zip(('width', 'height'), self.sizes[index], strict=True))


def coco_sizes(data):
    return np.load(data / 'image-sizes' / 'coco2014_trainvalno5k_wh.npy').astype(int)


def padding(branches):
    """The share of padding in arrays of (steps, images, 2) sizes. Each has its short sides' range.

    The short side is drawn, the long one is at most 1333, and a batch is padded to multiples of 32.
    """
    rng, image, whole = np.random.default_rng(0), 0, 0
    for sizes, shorts in branches:
        short = rng.integers(*shorts, sizes.shape[:2], endpoint=True)
        sizes = np.rint(sizes * np.minimum(1333 / sizes.max(2), short / sizes.min(2))[..., None])
        image += sizes.prod(2).sum()
        whole += (np.ceil(sizes.max(1) / 32) * 32).prod(1).sum() * sizes.shape[1]
    return 1 - image / whole


def mask_rcnn(sizes, batch_size=2):
    """(mmdet's, ours), over an epoch."""
    dataset = Sizes(sizes[: len(sizes) // batch_size * batch_size])
    theirs = _mmdet().AspectRatioBatchSampler(DefaultSampler(dataset, seed=0), batch_size)
    ours = MultiSourceSampler(dataset, batch_size, seed=0, group_by_aspect=True)
    orders = (np.reshape(list(side), (-1, batch_size)) for side in (theirs, ours))
    return tuple(padding([(sizes[order], (800, 800))]) for order in orders)


def soft_teacher(sizes):
    """(mmdet's, ours), with a tenth of the images labelled. Each branch is padded by itself."""
    dataset = ConcatDataset([Sizes(part) for part in np.split(sizes, [len(sizes) // 10])])
    np.random.seed(0)  # mmdet's draws the groups from it.
    theirs = _mmdet().GroupMultiSourceSampler(dataset, 5, [1, 4], seed=0)
    ours = MultiSourceSampler(dataset, 5, [1, 4], seed=0, group_by_aspect=True)
    shares = []
    for side in (theirs, ours):
        batches = sizes[np.sort(np.reshape(list(islice(side, len(ours))), (-1, 5)))]
        branches = batches[:, :1], batches[:, 1:], batches[:, 1:]
        shares.append(padding((branch, (400, 1200)) for branch in branches))
    return tuple(shares)


def _mmdet():
    compat.apply()
    from mmdet.datasets import samplers

    return samplers
