"""Runs a host's packing transform, such as ``PackDetInputs``, on a sample in its fast forms.

The host's code packs the annotations. mmbatch renders the image and copies the metainfo, as the
hosts transpose the image slowly and copy all metainfo deeply.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement, InstanceData

from mmbatch.context import current_sample
from mmbatch.hosts.mmengine.structures import data_names
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.storage.images import channels_first
from mmbatch.tracing.sample import FAST_KEYS, Results, as_real, is_lazy, make_real, quick_copy


class QuickInstanceData(InstanceData):
    """Replaces ``InstanceData``, which lists all its fields twice for each one that it gets."""

    def __len__(self) -> int:
        return next((len(getattr(self, name)) for name in data_names(self)), 0)


def pack(
    transform: Any, traced: Any, results: Results, copy_deeply: bool, render_late: bool
) -> Any:
    """Do what ``transform(results)`` does.

    Args:
        traced: The transform's traced proxy, which has no ``meta_keys``.
        copy_deeply: Whether untested code could change the inner parts of the metainfo.
        render_late: Whether the loader may render the image after the pipeline has returned.
    """
    kept_keys = {*transform.meta_keys, *getattr(transform, 'algorithm_keys', ())}
    is_usual = getattr(transform, 'input_key', 'img') == 'img'
    if not (is_usual and is_lazy(results.get('img')) and kept_keys.isdisjoint(FAST_KEYS)):
        return transform(make_real(results))
    packed = traced({**results, 'img': np.empty((1, 1, 3), np.uint8)})
    packed['inputs'], sample = _as_tensor(results['img'], render_late), packed['data_samples']
    for part in vars(sample).values():
        if isinstance(part, BaseDataElement):
            vars(part).update({name: as_real(value) for name, value in vars(part).items()})
        if type(part) is QuickInstanceData:
            object.__setattr__(part, '__class__', InstanceData)
    for key in transform.meta_keys:
        if key in results:
            value = deepcopy(results[key]) if copy_deeply else quick_copy(results[key], 1)
            sample.set_field(value, key, field_type='metainfo')
    return packed


def _as_tensor(image: LazyImage, render_late: bool) -> torch.Tensor:
    context = current_sample.get()
    if not render_late or context is None or context.pending_renders is None:
        return channels_first(image.render())
    planes = np.empty((3, *image.shape[:2]), np.uint8)
    context.pending_renders.append(lambda: channels_first(image.render(), planes))
    return torch.from_numpy(planes)
