"""Builds a config's datasets for a check: without repeats and, for losses, without augmentation."""

import copy
import gc
from collections.abc import Mapping
from typing import cast

from mmengine.config import Config
from mmengine.registry import DATASETS

from mmbatch.datasets.checks.coco_file import gc_paused
from mmbatch.datasets.source_marker import MapDataset
from mmbatch.engine.launch.nodes import nested_dicts, type_name
from mmbatch.hosts import HOSTS, names_with_role

Options = dict[str, object]
_COLOR_CHANGES = names_with_role('color_transforms') - {'Normalize'}
_AUGMENTATIONS = names_with_role('augmentations') | _COLOR_CHANGES
_CLASS_PACKERS = names_with_role('class_packers')
_NO_REPEATS = {name: value for host in HOSTS for name, value in host.no_repeat_options.items()}
_DETERMINISTIC = dict(item for host in HOSTS for item in host.deterministic_options.items())


@gc_paused()
def build_dataset(config: Mapping[str, object]) -> MapDataset:
    """Build the dataset with each sample once, however often its wrappers would repeat it."""
    config = copy.deepcopy(config)
    for _, node in nested_dicts(config, ''):
        cast(Options, node).pop('with_sizes', None)  # It would stop at the first damaged file.
        if 'dataset' in node or 'datasets' in node:
            cast(Options, node).update({k: v for k, v in _NO_REPEATS.items() if k in node})
    gc.freeze()  # Each dataset runs the garbage collector, which would scan all of torch.
    try:
        dataset = DATASETS.build(config)
        if hasattr(dataset, 'full_init'):
            dataset.full_init()
    finally:
        gc.unfreeze()
    return dataset


def plain_training_data(cfg: Config) -> Mapping[str, object]:
    """Return the training dataset's config without mixing or augmentation, which disturb a loss."""
    config = copy.deepcopy(cfg.train_dataloader.dataset)
    nodes = [cast(Options, node) for _, node in nested_dicts(config, '') if node.get('pipeline')]
    val_pipeline = _classifier_val_pipeline(cfg)
    for node in nodes:
        transforms = cast(list[Options], node['pipeline'])
        is_classifier = _name(transforms[-1]) in _CLASS_PACKERS
        if val_pipeline and is_classifier and _name(transforms[0]).startswith('Load'):
            node['pipeline'] = copy.deepcopy(val_pipeline)
        else:
            kept = (transform for transform in transforms if _name(transform) not in _AUGMENTATIONS)
            node['pipeline'] = [_make_deterministic(transform) for transform in kept]
    return config


def _classifier_val_pipeline(cfg: Config) -> list[Options] | None:
    """Return a classifier's validation pipeline, which gives all that its loss needs, or None."""
    for _, node in nested_dicts(cfg.get('val_dataloader'), ''):
        names = [_name(transform) for transform in cast(list[object], node.get('pipeline') or ())]
        if names and names[-1] in _CLASS_PACKERS and 'MultiCropViews' not in names:
            return cast(list[Options], node['pipeline'])
    return None


def _make_deterministic(transform: Options) -> Options:
    options = _DETERMINISTIC.get(_name(transform))
    return {**transform, **options} if options else transform


def _name(transform: object) -> str:
    return type_name(transform.get('type') if isinstance(transform, Mapping) else type(transform))
