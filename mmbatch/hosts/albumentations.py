"""Lets the hosts' wrappers of Albumentations, and their configs, work with its later releases.

The hosts were written for Albumentations 1.3. Later releases renamed classes and arguments, and
changed defaults. They ignore an argument that they don't know, so an old config would train with
another augmentation.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

from mmbatch.errors import InputError

Options = Mapping[str, Any]
#: The hosts' wrappers, by their module.
WRAPPERS = {
    'mmdet.datasets.transforms.transforms': 'Albu',
    'mmpose.datasets.transforms.common_transforms': 'Albumentation',
    'mmpretrain.datasets.transforms.processing': 'Albumentations',
    'mmseg.datasets.transforms.transforms': 'Albu',
}
_RENAMED_CLASSES = {'JpegCompression': 'ImageCompression'}
#: Each new argument, with the old ones that it replaces. A pair of old ones becomes a tuple.
_RENAMED_ARGUMENTS = {
    'fill': ['fill_value', 'value'],
    'fill_mask': ['mask_fill_value', 'mask_value'],
    'num_holes_range': ['min_holes max_holes'],
    'hole_height_range': ['min_height max_height'],
    'hole_width_range': ['min_width max_width'],
    'unit_size_range': ['unit_size_min unit_size_max'],
    'quality_range': ['quality_lower quality_upper'],
    'scale_range': ['scale_min scale_max'],
    'size': ['height width'],
    'std_range': ['var_limit'],
}
#: Release 1.4.24 still takes these old arguments, but ignores or misreads some of them.
_MISREAD = {'fill_value', 'mask_fill_value', 'value', 'mask_value', 'var_limit'}
_REFLECTS = {'border_mode': 4}  # cv2.BORDER_REFLECT_101
#: The defaults of release 1.3 that later releases changed or renamed.
_OLD_DEFAULTS: dict[str, Options] = {
    'CoarseDropout': {'max_holes': 8, 'max_height': 8, 'max_width': 8},
    'ColorJitter': {'hue': 0.2},
    'Downscale': {'scale_min': 0.25, 'scale_max': 0.25},
    'GaussianBlur': {'blur_limit': (3, 7)},
    'GaussNoise': {'var_limit': (10, 50)},
    'GridDistortion': {**_REFLECTS, 'normalized': False},
    'GridDropout': {'random_offset': False},
    'ImageCompression': {'quality_lower': 99, 'quality_upper': 100},
    'OpticalDistortion': _REFLECTS,
    'PadIfNeeded': _REFLECTS,
    'RandomRotate90': {'p': 0.5},
    'Rotate': _REFLECTS,
    'SafeRotate': _REFLECTS,
    'ShiftScaleRotate': _REFLECTS,
    'SomeOf': {'replace': True},
}


def fix_wrapper(module: ModuleType) -> None:
    """Patch the wrapper in one of the modules of ``WRAPPERS``."""
    wrapper = getattr(module, WRAPPERS[module.__name__], None)
    if wrapper is None or hasattr(wrapper.__init__, 'translates_config'):
        return
    wrapper.__init__ = _with_translation(wrapper.__init__)
    if hasattr(wrapper, '_postprocess_results'):
        wrapper._preprocess_results = _without_empty_masks(wrapper._preprocess_results)
        wrapper._postprocess_results = _with_lost_boxes(wrapper._postprocess_results)


def _with_translation(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def patched(wrapper: Any, transforms: Sequence[Options], *args: Any, **kwargs: Any) -> None:
        try:
            import albumentations
        except ImportError as error:
            raise InputError(
                f"The pipeline's {type(wrapper).__name__} needs Albumentations, which can't be "
                f'imported: {error}. Run `pip install albumentations`.'
            ) from error
        is_old = any(_removed_names(albumentations, transforms))
        init(wrapper, [_translate(albumentations, t, is_old) for t in transforms], *args, **kwargs)
        wrapper.transforms = transforms
        if getattr(wrapper.aug, 'strict', False):
            wrapper.aug.strict = False  # Release 1.4 would refuse the sample's other keys.
        if getattr(wrapper, 'bbox_params', None):
            _add_no_reflected_boxes(wrapper.aug)

    vars(patched)['translates_config'] = True
    return patched


def _removed_names(library: ModuleType, transforms: Sequence[Options]) -> Iterator[str]:
    """Yield the names in a config that the installed release lacks."""
    for config in transforms:
        name = config['type']
        if (cls := getattr(library, name, None) if isinstance(name, str) else name) is None:
            yield name
        else:
            yield from _unknown_arguments(cls, config)
        yield from _removed_names(library, config.get('transforms', ()))


def _unknown_arguments(cls: Any, options: Options) -> list[str]:
    known = inspect.signature(cls.__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return []
    return [name for name in options if name not in (*known, 'type', 'strict')]


def _translate(library: ModuleType, config: Options, is_old: bool) -> dict[str, Any]:
    """Return a transform's config for the installed release, or refuse it.

    Its ``type`` is then a class, as mmpose looks for a name in a module that release 2 lacks.

    Args:
        is_old: Whether the wrapper's config was written for an earlier release, and so means that
            release's defaults.
    """
    options, release = dict(config), f'Albumentations {library.__version__}'
    cls = name = options['type']
    if isinstance(name, str):
        name = name if hasattr(library, name) else _RENAMED_CLASSES.get(name, name)
        if (cls := getattr(library, name, None)) is None:
            raise InputError(
                f'{release} has no transform {name}. Correct the name, or install the release '
                "that the config was written for. The hosts' configs are for albumentations==1.3.1."
            )
    if is_old and options.keys().isdisjoint(_RENAMED_ARGUMENTS):
        options = {**_OLD_DEFAULTS.get(name, {}), **options}
    _rename_arguments(cls, options)
    if unknown := _unknown_arguments(cls, options):
        raise InputError(
            f'In {release}, {cls.__name__} has no argument {", ".join(unknown)}. Use the arguments '
            'of that release, or install the one that the config was written for. '
            "The hosts' configs are for albumentations==1.3.1."
        )
    if 'transforms' in options:
        options['transforms'] = [_translate(library, t, is_old) for t in options['transforms']]
    return {**options, 'type': cls}


def _rename_arguments(cls: Any, options: dict[str, Any]) -> None:
    unknown = {*_unknown_arguments(cls, options), *options.keys() & _MISREAD}
    if 'always_apply' in unknown and options.pop('always_apply'):
        options['p'] = 1.0
    for new, choices in _RENAMED_ARGUMENTS.items():
        for old in (choice.split() for choice in choices):
            if old[-1] not in unknown or new in options or _unknown_arguments(cls, {new: None}):
                continue
            values = [options.pop(name, None) for name in old]
            if (last := values[-1]) is None:
                continue
            if new == 'std_range':  # It was a variance, in grey levels.
                limits = last if isinstance(last, Sequence) else (0, last)
                options[new] = tuple(math.sqrt(variance) / 255 for variance in limits)
            elif len(old) == 1:
                options[new] = last
            else:
                options[new] = (last if values[0] is None else values[0], last)


def _add_no_reflected_boxes(transform: Any) -> None:
    """Stop later releases from adding a box for each object's reflection in the border.

    mmdet would give that box the mask of the object itself.
    """
    for inner in getattr(transform, 'transforms', ()):
        _add_no_reflected_boxes(inner)
    if getattr(transform, 'border_mode', 0) and 'bboxes' in getattr(transform, '_key2func', ()):
        unreflected = copy.copy(transform)
        unreflected.border_mode = 0  # cv2.BORDER_CONSTANT
        transform._key2func['bboxes'] = unreflected.apply_to_bboxes


def _without_empty_masks(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Hide an empty list of masks from Albumentations, which fails on it before release 2."""

    @wraps(preprocess)
    def patched(wrapper: Any, results: dict[str, Any]) -> Any:
        results, masks = preprocess(wrapper, results)
        if masks is not None and not len(masks):
            del results['masks']
        return results, masks

    return patched


def _with_lost_boxes(postprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Let mmdet's ``Albu`` take a sample that has no box left. It reads the first mask's size."""
    import numpy as np

    @wraps(postprocess)
    def patched(wrapper: Any, results: dict[str, Any], ori_masks: Any = None) -> Any:
        empty = {}
        if 'idx_mapper' in results:  # Later releases return these indices as floats.
            results['idx_mapper'] = np.asarray(results['idx_mapper'], np.int64)
            if not len(results['idx_mapper']):
                empty = {key: np.asarray(results[key])[:0] for key in wrapper.origin_label_fields}
                results.pop('masks', None)
        if ori_masks is not None and 'masks' not in results:
            empty['masks'] = type(ori_masks)([], *results['image'].shape[:2])
        processed = postprocess(wrapper, results, ori_masks)
        return processed and {**processed, **empty}

    return patched
