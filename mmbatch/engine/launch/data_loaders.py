"""Puts ``Sources`` into a config's loaders and hooks, and sets the sampler and the evaluators."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from mmbatch.engine.launch.changes import Changes, Node, nodes_of, refusal
from mmbatch.engine.launch.config import nested_dicts, option_keys, type_name

SOURCES = 'mmbatch.Sources'
_SAMPLER = 'mmbatch.MultiSourceSampler'
_METRIC = 'mmbatch.CocoMetric'
#: The options of a replaced dataset that ``Sources`` takes over.
_KEPT_OPTIONS = ('_scope_', 'pipeline', 'data_mode', 'filter_cfg', 'indices', 'max_refetch')
#: The dataset options that give a model something that ``Sources`` doesn't have.
_REFUSED_OPTIONS = {
    'proposal_file': 'The model needs proposals that were computed beforehand. Use Faster R-CNN.',
    'return_classes': 'The model needs a text prompt with each image.',
}
#: The samplers that ``MultiSourceSampler`` can replace, and the options that make it do the same.
_SAMPLERS: dict[str, Node] = {
    'DefaultSampler': {},
    'InfiniteSampler': {},
    'MultiSourceSampler': {},
    'GroupMultiSourceSampler': {'group_by_aspect': True},
    'RepeatAugSampler': {'num_repeats': 3},
    'ClassAwareSampler': {'balance': 1.0},
    'DistributedBalancedSampler': {'balance': 1.0},
}
_HOSTS_SAMPLER_OPTIONS = ('num_sample_class', 'selected_round')
#: The sampler's options that describe the datasets which it was written for.
_OPTIONS_OF_DATASETS = ('source_ratio', 'epoch_size', 'labels', 'aspect_ratios')
_METRIC_OPTIONS = (
    'proposal_nums', 'score_mode', 'keypoint_score_thr', 'nms_mode', 'nms_thr',
    'prefix', 'collect_device',
)  # fmt: skip
_LOST_METRIC_OPTIONS = ('format_only', 'outfile_prefix', 'iou_thrs', 'metric_items')
_PIPELINE_KEYS = ('pipeline', 'switch_pipeline', 'new_train_pipeline')
_LOADERS = ('train_dataloader', 'val_dataloader', 'test_dataloader')


def dataset_layers(dataset: Mapping[str, Any], where: str) -> list[Node]:
    """Return the configs of a dataset's wrappers, the outermost first, and then its own.

    A concatenation counts as one dataset, whose pipeline is its parts' and then its own.
    """
    if isinstance(dataset.get('dataset'), Mapping):
        wrapper = {key: value for key, value in dataset.items() if key != 'dataset'}
        return [wrapper, *dataset_layers(dataset['dataset'], f'{where}.dataset')]
    pipeline = _without_converters(dataset.get('pipeline') or [])
    if not dataset.get('datasets'):
        return [{**dataset, 'pipeline': pipeline}]
    parts = [dataset_layers(part, where) for part in dataset['datasets']]
    # Repeating one part sets its share, which is now the data file's business.
    first, *others = [
        [layer for layer in part if type_name(layer.get('type')) != 'RepeatDataset']
        for part in parts
    ]
    if any(transforms_of(other) != transforms_of(first) for other in others):
        raise refusal(
            where,
            'Its datasets have different pipelines, and there is no telling which one suits your '
            'sources. Give the loader one dataset, or give all of them the same pipeline.',
        )
    outermost = next(layer for layer in first if 'pipeline' in layer)
    outermost['pipeline'] = [*outermost['pipeline'], *pipeline]
    return first


def transforms_of(layers: Sequence[Node]) -> list[Node]:
    """Return the transforms of a dataset's layers, in the order in which they run."""
    return [transform for layer in reversed(layers) for transform in layer.get('pipeline', ())]


def with_sources(dataset: Mapping[str, Any], where: str, sources: Node) -> Node:
    """Return a dataset's config with ``sources`` inside its wrappers, and with its pipeline."""
    *wrappers, old = dataset_layers(dataset, where)
    for option, reason in _REFUSED_OPTIONS.items():
        if old.get(option):
            raise refusal(f'{where}, which has {option}', reason)
    new = {**{key: old[key] for key in _KEPT_OPTIONS if key in old}, **sources}
    for wrapper in reversed(wrappers):
        new = {**wrapper, 'dataset': new}
    return new


def set_dataset(node: Node, where: str, key: str, new: Node, changes: Changes) -> None:
    """Replace the dataset ``node[key]``, and log what is lost with the old one."""
    old = [part for _, part in nested_dicts(node[key], '')]
    notes = []
    if 'KeypointConverter' in map(_name_of, old):
        notes.append('keypoints are matched by name, in place of KeypointConverter')
    if any(part.get('bbox_file') for part in old):
        notes.append('it uses the annotated boxes, in place of bbox_file')
    changes.set(node, where, key, new, '; '.join(notes))


def set_sampler(cfg: Config, sources: Node, sets_draws: bool, changes: Changes) -> None:
    """Give the train loader mmbatch's sampler. Call this before its dataset is replaced.

    Args:
        sources: The config of the new dataset.
        sets_draws: Whether the data file has shares or a balance, which the sampler must follow.
    """
    where, sampler = 'train_dataloader.sampler', cfg.train_dataloader.get('sampler')
    if not isinstance(sampler, dict) or _name_of(sampler) not in _SAMPLERS:
        if sets_draws:
            raise refusal(
                f'{where}, which is {_name_of(sampler)}',
                "It wouldn't follow the data file's shares or balance. Remove those, or use "
                f'{_SAMPLER}.',
            )
        return
    for key, value in _SAMPLERS[type_name(sampler['type'])].items():
        changes.set(sampler, where, key, sampler.get(key, value))
    changes.set(sampler, where, 'type', _SAMPLER)
    for key in _HOSTS_SAMPLER_OPTIONS:
        changes.remove(sampler, where, key, f'{_SAMPLER} has no such option')
    old = [node for _, node in nested_dicts(cfg.train_dataloader.dataset, '')]
    is_same_mix = _shares_of(sources) in map(_shares_of, old)  # The files may have moved.
    if not is_same_mix and any(node.get('datasets') or node.get('data') for node in old):
        for key in _OPTIONS_OF_DATASETS:
            if f'{where}.{key}' not in option_keys(cfg):
                changes.remove(sampler, where, key, 'it was meant for the replaced datasets')


def _shares_of(dataset: Mapping[str, Any]) -> list[tuple[str, float | None]]:
    """Return each source's name and share, if ``--data`` has written this dataset."""
    if not (isinstance(data := dataset.get('data'), str) and data.startswith('{"')):
        return []
    return [(name, entry.get('share')) for name, entry in json.loads(data)['sources'].items()]


def adapt_pipelines(cfg: Config, changes: Changes) -> None:
    """Remove what the replaced datasets needed from all pipelines."""
    for where, node in nodes_of(cfg, *_LOADERS, 'custom_hooks'):
        if node.get('with_seg'):
            changes.set(node, where, 'with_seg', False, 'the sources have no semantic maps')
        for key in _PIPELINE_KEYS:
            old = node.get(key)
            if isinstance(old, (list, tuple)) and len(kept := _without_converters(old)) < len(old):
                changes.rewrite(node, where, key, kept, 'loses KeypointConverter')


def metric_names(evaluator: object, has_masks: bool) -> list[str]:
    """Return which of 'bbox' and 'segm' a detector's evaluator scores."""
    named = str([node.get('metric') for _, node in nested_dicts(evaluator, '')])
    return [name for name in ('bbox', 'segm') if name in named] or ['bbox', 'segm'][: 1 + has_masks]


def set_coco_metric(cfg: Config, key: str, metric: list[str], changes: Changes) -> None:
    """Replace the evaluator ``cfg[key]`` of a detector or a pose model with mmbatch's."""
    old = [node for _, node in nodes_of(cfg, key) if 'type' in node]
    if any(node['type'] == _METRIC for node in old):
        return
    stock = next((node for node in old if type_name(node['type']) == 'CocoMetric'), {})
    options = {name: stock[name] for name in _METRIC_OPTIONS if name in stock}
    lost = ', '.join(name for name in _LOST_METRIC_OPTIONS if stock.get(name))
    note = lost and f'it has no {lost}'
    changes.set(cfg, '', key, {'type': _METRIC, 'metric': metric, **options}, note)
    if key == 'val_evaluator' and len(old) > bool(stock):
        prefix = options.get('prefix') or 'coco'
        _follow_metric(cfg, prefix, 'AP' if 'keypoints' in metric else f'{metric[0]}_mAP', changes)


def _follow_metric(cfg: Config, prefix: str, name: str, changes: Changes) -> None:
    """Point the hooks and schedulers that watched a replaced metric at the new one."""
    for where, node in nodes_of(cfg, 'default_hooks', 'custom_hooks', 'param_scheduler'):
        for key in ('save_best', 'monitor'):
            watched = node.get(key)
            if watched and 'loss' not in watched and not str(watched).startswith(f'{prefix}/'):
                changes.set(node, where, key, f'{prefix}/{name}')
                changes.set(node, where, 'rule', 'greater')


def _without_converters(pipeline: Sequence[Any]) -> list[Any]:
    """``Sources`` maps keypoints by name, so a mapping of their indices would misplace them."""
    return [transform for transform in pipeline if _name_of(transform) != 'KeypointConverter']


def _name_of(part: object) -> str:
    return type_name(part.get('type') if isinstance(part, Mapping) else type(part))
