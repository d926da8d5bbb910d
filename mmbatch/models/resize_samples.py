"""Makes a batch's data samples follow a resize of its images."""

from collections.abc import Mapping

from mmengine.structures import BaseDataElement, PixelData
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError
from mmbatch.hosts import FIELD_KINDS
from mmbatch.hosts.mmengine.structures import copy_element, data_names
from mmbatch.ops.resizing.targets import Stretch
from mmbatch.transforms.target_fields import keep_square, resize_fields, resize_maps
from mmbatch.transforms.unknown_fields import refuse_unknown_geometry

_ENCODED = {name for name, kind in FIELD_KINDS.items() if kind == 'encoded'}


def resize_samples(samples: object, old: tuple[int, int], new: tuple[int, int]) -> object:
    """The targets of a batch that went from shape ``old`` to ``new``, as new data samples.

    Targets that no resize changes (class labels, label maps, None) come back as they are.
    """
    stretch = Stretch(old, new)
    if isinstance(samples, Tensor) and samples.dim() > 2 and samples.shape[-2:] == old:
        return stretch.field(samples)
    if isinstance(samples, Mapping):
        raise _unknown_targets(samples)
    if not isinstance(samples, (list, tuple)):
        return samples
    # Also when the size stays, so that the first step fails and not a later one.
    for sample in samples:
        _check_sample(sample, old)
    if old == new:
        return samples
    return [
        _resize_sample(sample, stretch, new) if isinstance(sample, BaseDataElement) else sample
        for sample in samples
    ]


def _unknown_targets(targets: object) -> InputTypeError:
    return InputTypeError(
        f'BatchSyncRandomResize cannot tell which parts of a {type(targets).__name__} are '
        'coordinates. Give it a list of OpenMMLab data samples, a tensor of class labels, or None.'
    )


def _check_sample(sample: object, shape: tuple[int, int]) -> None:
    if not isinstance(sample, BaseDataElement):
        if isinstance(sample, (Mapping, list, tuple)) or getattr(sample, 'ndim', 0) > 1:
            raise _unknown_targets(sample)
        return
    parts, others = _split(sample)
    refuse_unknown_geometry('BatchSyncRandomResize', vars(sample), others, shape)
    for name, part in parts.items():
        if encoded := _ENCODED & data_names(part):
            raise InputError(
                f'BatchSyncRandomResize cannot rescale {name.lstrip("_")}.{min(encoded)}, which '
                'was encoded for one input size. Remove BatchSyncRandomResize from batch_augments, '
                'and change the size in the pipeline, before the targets are generated.'
            )
        if not _holds_maps(name, part):
            _check_sample(part, shape)


def _split(element: BaseDataElement) -> tuple[dict[str, BaseDataElement], list[str]]:
    """The elements inside it that follow a resize, and the names of its other data."""
    fields = vars(element)
    parts, others = {}, []
    for name in fields.keys() & data_names(element):
        if isinstance(fields[name], BaseDataElement):
            parts[name] = fields[name]
        else:
            others.append(name)
    # mmpose trains on gt_instance_labels, and keeps gt_instances in the original image's pixels.
    if parts and (hasattr(type(element), 'gt_instance_labels') or 'gt_instance_labels' in parts):
        parts = {name: part for name, part in parts.items() if name.lstrip('_') != 'gt_instances'}
    return parts, others


def _holds_maps(name: str, part: BaseDataElement) -> bool:
    return isinstance(part, PixelData) or name.lstrip('_') == 'gt_fields'


def _resize_element(element: BaseDataElement, stretch: Stretch) -> BaseDataElement:
    resized = copy_element(element)
    fields = vars(resized)
    parts, others = _split(element)
    resize_fields(fields, others, stretch)
    for name, part in parts.items():
        if _holds_maps(name, part):
            fields[name] = _resize_maps(name.lstrip('_'), part, stretch)
        else:
            fields[name] = _resize_element(part, stretch)
    return resized


def _resize_sample(sample: BaseDataElement, stretch: Stretch, new: tuple[int, int]) -> object:
    resized = _resize_element(sample, stretch)
    fields = vars(resized)
    for name in ('img_shape', 'pad_shape'):
        if name in fields:
            fields[name] = (*stretch.shape(fields[name]), *fields[name][2:])
    if 'padding_size' in fields:  # mmseg's, which pads at the right and the bottom.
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


def _resize_maps(title: str, maps: BaseDataElement, stretch: Stretch) -> BaseDataElement:
    resized = maps.__class__()
    resized.set_metainfo(maps.metainfo)
    for name, value in maps.items():
        is_discrete = any(word in title + name for word in ('mask', 'weight', 'seg', 'depth'))
        resized.set_field(resize_maps(name, value, stretch, not is_discrete), name)
    if maps.keys() == ['heatmap_mask']:
        mask = keep_square(maps.get('heatmap_mask'), resized.get('heatmap_mask'))
        resized.set_field(mask, 'heatmap_mask')
    return resized
