"""Finds the aspect ratios of a dataset's samples without loading any."""

from collections.abc import Sized
from functools import partial

import numpy as np
from mmengine.fileio import load

from mmbatch.datasets.derived import derived
from mmbatch.datasets.wrappers import data_info, per_sample
from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import has_class_name
from mmbatch.plan.ragged import Ragged


def find_aspect_ratios(dataset: Sized | None, given: object) -> np.ndarray:
    """Return each sample's width / height: ``given`` or, if that is None, the data list's."""
    if given is None and dataset is None:
        raise InputError(
            "group_by_aspect can't find the sampler's dataset, to read its fields 'width' and "
            "'height'. Pass aspect_ratios=, the width / height of each sample."
        )
    if given is None:
        given = per_sample(dataset, _read, 'group_by_aspect').values
    ratios = np.asarray(given)
    if ratios.dtype.kind not in 'iuf' or ratios.ndim != 1:
        raise InputTypeError(
            f'aspect_ratios must be a list of width / height numbers, but got {given!r:.80}.'
        )
    if dataset is not None and len(ratios) != len(dataset):
        raise InputError(
            f'aspect_ratios has {len(ratios):,} values, but there are {len(dataset):,} samples.'
        )
    if len(wrong := np.flatnonzero(~(np.isfinite(ratios) & (ratios > 0)))):
        raise InputError(
            f'Sample {wrong[0]} has the aspect ratio {ratios[wrong[0]]}. Every width and height '
            'must be above 0.'
        )
    return ratios.astype(np.float64)


def _read(dataset: Sized) -> Ragged:
    if hasattr(dataset, 'get_aspect_ratios'):
        return Ragged(dataset.get_aspect_ratios())
    files = []
    if has_class_name(dataset, 'BaseCocoStyleDataset') and 'width' not in data_info(dataset, 0):
        files = [vars(dataset)['ann_file']]  # mmpose leaves the sizes out of its data list.
    return derived(dataset, 'aspect ratios', partial(_read_sizes, dataset, *files), files)


def _read_sizes(dataset: Sized, ann_file: str | None = None) -> Ragged:
    images = {}
    if ann_file is not None:
        coco = load(ann_file, file_format='json')
        images = {image['id']: image for image in coco['images']} if 'images' in coco else {}
    sizes = np.empty((len(dataset), 2))
    for index in range(len(sizes)):
        info = data_info(dataset, index)
        if 'width' not in info:
            info = images.get(info.get('img_id'), {})
        if info.get('width') is None or info.get('height') is None:
            raise InputError(
                f"group_by_aspect needs the fields 'width' and 'height' in the dataset's data "
                f'list, and sample {index} of {type(dataset).__name__} lacks them. Add them, or '
                'pass aspect_ratios=, the width / height of each sample.'
            )
        sizes[index] = info['width'], info['height']
    with np.errstate(all='ignore'):
        return Ragged(sizes[:, 0] / sizes[:, 1])
