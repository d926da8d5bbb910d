"""Builds a config's datasets so that each sample comes once, and as plainly as it can."""

import copy
import gc
from collections.abc import Mapping
from typing import cast

from mmengine.config import Config
from mmengine.registry import DATASETS

from mmbatch.datasets.checks.coco_file import no_search_for_cycles
from mmbatch.datasets.source_marker import Indexed
from mmbatch.engine.launch.nodes import nested_dicts, type_name
from mmbatch.hosts import HOSTS, names_with_role

Options = dict[str, object]
_LEFT_OUT = names_with_role('augmentations') | names_with_role('color_transforms') - {'Normalize'}
_ONCE = {name: value for host in HOSTS for name, value in host.no_repeat_options.items()}
_CALMED = {name: options for host in HOSTS for name, options in host.deterministic_options.items()}


@no_search_for_cycles()
def build_dataset(config: Mapping[str, object]) -> Indexed:
    """Build it with each sample once, however often its wrappers would repeat it."""
    config = copy.deepcopy(config)
    for _, node in nested_dicts(config, ''):
        cast(Options, node).pop('with_sizes', None)  # It would stop at the first damaged file.
        if 'dataset' in node or 'datasets' in node:
            cast(Options, node).update({name: _ONCE[name] for name in _ONCE.keys() & node.keys()})
    gc.freeze()  # Each dataset calls the collector, which would go through all of torch.
    try:
        dataset = DATASETS.build(config)
        if hasattr(dataset, 'full_init'):
            dataset.full_init()
    finally:
        gc.unfreeze()
    return dataset


def plain_training_data(cfg: Config) -> Mapping[str, object]:
    """The training dataset's config without mixing or augmentation, which would blur a loss."""
    config = copy.deepcopy(cfg.train_dataloader.dataset)
    nodes = [cast(Options, node) for _, node in nested_dicts(config, '') if node.get('pipeline')]
    held_out = classifiers_view(cfg)
    for node in nodes:
        steps = cast(list[Options], node['pipeline'])
        if (
            held_out
            and _name(steps[-1]) in names_with_role('class_packers')
            and _name(steps[0]).startswith('Load')
        ):
            node['pipeline'] = copy.deepcopy(held_out)
        else:
            kept = (step for step in steps if _name(step) not in _LEFT_OUT)
            node['pipeline'] = [_calmed(step) for step in kept]
    return config


def classifiers_view(cfg: Config) -> list[Options] | None:
    """A classifier's validation pipeline, which gives all that its loss needs."""
    for _, node in nested_dicts(cfg.get('val_dataloader'), ''):
        names = [_name(step) for step in cast(list[object], node.get('pipeline') or ())]
        if (
            names
            and names[-1] in names_with_role('class_packers')
            and 'MultiCropViews' not in names
        ):
            return cast(list[Options], node['pipeline'])
    return None


def _calmed(step: Options) -> Options:
    return {**step, **_CALMED[_name(step)]} if _name(step) in _CALMED else step


def _name(step: object) -> str:
    return type_name(step.get('type') if isinstance(step, Mapping) else type(step))
