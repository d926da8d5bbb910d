"""Resizes a batch's targets to match a resize of its images."""

from typing import Any

import numpy as np
from mmengine.structures import BaseDataElement, PixelData
from torch import Tensor

from mmbatch.errors import InputError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import copy_element, data_names
from mmbatch.ops.resizing.image import Shape, is_tv_tensor
from mmbatch.ops.resizing.targets import Stretch, keep_square, resize_maps
from mmbatch.transforms.target_resizer import TargetResizer, may_be_coordinates

_ENCODED_FIELDS = {name for name, kind in FIELD_KINDS.items() if kind == 'encoded'}


def resize_samples(samples: Any, old: Shape, new: Shape) -> Any:
    """Return the targets of a batch that was resized from (height, width) ``old`` to ``new``.

    Args:
        samples: A list of data samples, or anything that ``TargetResizer`` takes. Class labels,
            soft labels and label maps are returned unchanged.
    """
    if _is_labels(samples, old):
        return samples
    # Check the targets even if the size stays, so that the first step fails and not a later one.
    resizer = TargetResizer('BatchSyncRandomResize', Stretch(old, new), check_only=old == new)
    if isinstance(samples, (list, tuple)) and any(isinstance(s, BaseDataElement) for s in samples):
        resized = [_resize_sample(sample, resizer, new) for sample in samples]
    else:
        resized = resizer.resize(samples)
    return samples if resizer.check_only else resized


def _is_labels(targets: object, shape: Shape) -> bool:
    """Return whether these are labels (B,), soft labels (B, C) or LV-ViT's packed label maps.

    A tuple such as (labels, weights) counts too. Its arrays differ in dtype or in their number of
    axes, unlike those in a list with one target for each sample.
    """
    if isinstance(targets, (list, tuple)):
        if all(isinstance(target, (int, float, str)) for target in targets):
            return True
        if not all(_is_labels(target, shape) for target in targets):
            return False
        return len({(getattr(t, 'dtype', None), getattr(t, 'ndim', None)) for t in targets}) > 1
    if not isinstance(targets, (Tensor, np.ndarray)) or is_tv_tensor(targets):
        return isinstance(targets, (int, float, str))
    if targets.ndim == 5:
        return targets.shape[1] == 3 and targets.shape[-2:] != shape
    return targets.ndim < 2 or (targets.ndim == 2 and not may_be_coordinates(targets))


def _resize_sample(sample: object, resizer: TargetResizer, new: Shape) -> object:
    """Resize a data sample, and update the sizes in its metainfo."""
    if not isinstance(sample, BaseDataElement):
        return resizer.resize(sample)
    resized, stretch = _resize_element(sample, resizer), resizer.stretch
    if resizer.check_only:
        return sample
    fields = vars(resized)
    for name in ('img_shape', 'pad_shape'):
        if name in fields:
            fields[name] = (*stretch.shape(fields[name]), *fields[name][2:])
    if 'padding_size' in fields:  # mmseg sets this. It pads at the right and the bottom.
        height, width = fields['img_shape'][:2]
        fields['padding_size'] = (0, new[1] - width, 0, new[0] - height)
    if 'input_size' in fields:
        fields['input_size'] = stretch.shape(fields['input_size'][::-1])[::-1]
    if isinstance(factor := fields.get('scale_factor'), tuple) and len(factor) == 2:
        fields['scale_factor'] = (factor[0] * stretch.x, factor[1] * stretch.y)
    if 'homography_matrix' in fields:
        fields['homography_matrix'] = stretch.homography(fields['homography_matrix'])
    resized.set_field(new, 'batch_input_shape', field_type='metainfo')
    return resized


def _resize_element(element: BaseDataElement, resizer: TargetResizer) -> BaseDataElement:
    """Return a copy of a data element in which its data and the nested elements are resized."""
    resized = element if resizer.check_only else copy_element(element)
    fields = vars(resized)
    keys = fields.keys() & data_names(element)
    nested = {key for key in keys if isinstance(fields[key], BaseDataElement)}
    resizer.resize_fields(fields, keys - nested)
    for key in nested:
        name, child = key.lstrip('_'), fields[key]
        # mmpose trains on gt_instance_labels, and keeps gt_instances in the original's pixels.
        if name == 'gt_instances' and (
            hasattr(type(element), 'gt_instance_labels') or 'gt_instance_labels' in nested
        ):
            continue
        if encoded := _ENCODED_FIELDS & data_names(child):
            raise InputError(
                f'BatchSyncRandomResize cannot rescale {name}.{min(encoded)}, which was encoded '
                'for one input size. Remove BatchSyncRandomResize from batch_augments, and change '
                'the size in the pipeline, before the targets are generated.'
            )
        if not isinstance(child, PixelData) and name != 'gt_fields':
            fields[key] = _resize_element(child, resizer)
        elif not resizer.check_only:
            fields[key] = _resize_pixel_data(name, child, resizer.stretch)
    return resized


def _resize_pixel_data(title: str, maps: BaseDataElement, stretch: Stretch) -> BaseDataElement:
    resized = maps.__class__()
    resized.set_metainfo(maps.metainfo)
    for name, value in maps.items():
        is_discrete = any(word in title + name for word in ('mask', 'weight', 'seg', 'depth'))
        resized.set_field(resize_maps(name, value, stretch, not is_discrete), name)
    if maps.keys() == ['heatmap_mask']:
        mask = keep_square(maps.get('heatmap_mask'), resized.get('heatmap_mask'))
        resized.set_field(mask, 'heatmap_mask')
    return resized
