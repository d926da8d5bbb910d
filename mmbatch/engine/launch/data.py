"""Adapts a config to the sources that ``--data`` names.

``load_config`` only records the data file in the config (``data_key.py``). The config is adapted
when it is run, because a test or a resume takes the class list from its checkpoint. Adapting it
again changes nothing, so a saved config takes the same path as a stock one.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS

from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.data_file import read_data_file
from mmbatch.datasets.sources.names import NameIndex
from mmbatch.datasets.sources.tasks import task_of_pipeline
from mmbatch.engine.launch.changes import Changes, Node, nodes_of, refusal
from mmbatch.engine.launch.config import nested_dicts, type_name, work_dir_of
from mmbatch.engine.launch.data_key import KEY, Names, read_names, read_resumed_names, recorded_data
from mmbatch.engine.launch.data_loaders import (
    SOURCES,
    adapt_pipelines,
    dataset_layers,
    metric_names,
    set_coco_metric,
    set_dataset,
    set_sampler,
    transforms_of,
    with_sources,
)
from mmbatch.engine.launch.data_model import adapt_model, refuse_partial_poses
from mmbatch.errors import InputError

#: The keys of a data file that describe the model's skeleton.
_SKELETON_KEYS = ('keypoints', 'flip_pairs', 'sigmas')


class Adaptation(NamedTuple):
    """Paragraphs for the log: the changes to the config, and the tables of names by source."""

    notes: list[str]
    tables: list[str]


def apply_data(cfg: Config, checkpoint: str | None = None, trains: bool = True) -> Adaptation:
    """Adapt a config in place to the data that it has recorded, if any.

    Args:
        checkpoint: The checkpoint whose classes or keypoints the model has. By default that is the
            one which the config tests or resumes. One to fine-tune gives only their order.
        trains: Whether to adapt the parts for training and validation. Otherwise only the model
            and the parts for testing are adapted, and no training data is needed.
    """
    if (stored := recorded_data(cfg)) is None:
        return Adaptation([], [])
    key = 'train_dataloader' if trains else 'test_dataloader'
    task, data_mode = _task_of(cfg, key)
    if task == 'keypoints' and 'skeleton' not in stored:
        skeleton = _skeleton_of(cfg)
        is_text = isinstance(skeleton, str)
        stored['skeleton'] = (
            skeleton if is_text else json.dumps(skeleton, default=np.ndarray.tolist)
        )
    changes, trained = Changes(), _trained_names(cfg, checkpoint, trains)
    notes = [] if trains else _test_on_whole_export(stored, task)
    catalog = _catalog(stored, task, data_mode, trained)
    if trained and (trained.classes or trained.keypoints):
        notes.append("The data is matched by name to the checkpoint's classes or keypoints.")
    elif _take_order_for_fine_tuning(cfg, stored, catalog):
        catalog = _catalog(stored, task, data_mode, trained)
        notes.append('The classes or keypoints keep the order that they have in load_from.')
    stored['classes'] = list(catalog.classes)
    if catalog.skeleton:
        stored['keypoints'] = list(catalog.skeleton.names)
    if cfg.get('model'):
        adapt_model(cfg, catalog, changes)
    if trains:
        refuse_partial_poses(cfg, catalog)
        _adapt_training(cfg, catalog, task, changes)
        if cfg.get('val_dataloader') and not catalog.has_split('val'):
            cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
            notes.append('No source has a validation split, so the run has no validation.')
        if cfg.get('val_dataloader'):
            dataset = _evaluated_dataset(cfg, 'val')
            set_dataset(cfg.val_dataloader, 'val_dataloader', 'dataset', dataset, changes)
            _set_evaluator(cfg, 'val', changes)
    if cfg.get('test_dataloader'):
        dataset = _dataset_for_inferencers(cfg, task)
        note = 'it keeps the pipeline for the inferencers, and mmbatch tests on the sources'
        changes.set(cfg.test_dataloader, 'test_dataloader', 'dataset', dataset, note)
        _set_evaluator(cfg, 'test', changes)
    adapt_pipelines(cfg, changes)
    if changes.lines:
        notes.insert(0, '\n'.join(['--data changes these parts of the config:', *changes.lines]))
    tables = catalog.tables(('train', 'val') if trains else ('test',))
    return Adaptation(notes, list(map(str, tables)))


def sources_config(
    cfg: Config, split: str, pipeline: Sequence[object] = (), **options: Any
) -> Node:
    """Return the config of a ``Sources`` that has the adapted model's classes and keypoints."""
    stored = cfg[KEY]
    names = {key: stored[key] for key in ('classes', 'keypoints', 'skeleton') if key in stored}
    given = {'pipeline': list(pipeline)} if pipeline else {}
    return {'type': SOURCES, 'data': stored['content'], 'split': split, **names, **given, **options}


def dataset_to_test(cfg: Config) -> Node:
    """Return the config of the dataset that an adapted config is tested on."""
    return _evaluated_dataset(cfg, 'test')


def config_without_model(data: str) -> Config:
    """Return a config that has only the sources' training and validation datasets."""
    content = read_data_file(data)
    catalog, cfg = Catalog(content), Config()
    for split in filter(catalog.has_split, ('train', 'val')):
        dataset = {'type': SOURCES, 'data': json.dumps(content.to_dict()), 'split': split}
        cfg[f'{split}_dataloader'] = {'dataset': {**dataset, 'task': catalog.task}}
    return cfg


def _task_of(cfg: Config, key: str) -> tuple[Any, str | None]:
    """Return the task of a loader's pipeline and, for pose, whether it is top-down."""
    where = f'{key}.dataset'
    if not isinstance(dataset := (cfg.get(key) or {}).get('dataset'), Mapping):
        raise refusal(f'the config {cfg.filename}', f'It has no {where}.')
    layers = dataset_layers(dataset, where)
    transforms, what = transforms_of(layers), f'{where}, a {type_name(layers[-1].get("type"))}'
    names = [type_name(node['type']) for _, node in nested_dicts(transforms, '') if 'type' in node]
    task, data_mode = task_of_pipeline(transforms)
    if task is None or {'LoadPanopticAnnotations', 'MultiBranch'} & set(names):
        raise refusal(
            what,
            f'Its pipeline ({", ".join(dict.fromkeys(names)) or "which is empty"}) is not one for '
            'boxes, instance masks, 2-D keypoints or classification.',
        )
    if not any('Load' in name and 'Annotations' not in name for name in names):
        raise refusal(what, 'Its pipeline loads no image file. Use a config for ImageNet or COCO.')
    return task, layers[-1].get('data_mode', data_mode)


def _skeleton_of(cfg: Config) -> Mapping[str, object] | str:
    """Return the ``metainfo`` of the config's first pose dataset, or that of its class."""
    for where, node in nodes_of(cfg, 'train_dataloader', 'test_dataloader'):
        if where.endswith('.dataset') and 'dataset' not in node:
            if given := node.get('metainfo') or node.get('skeleton'):
                return given
            part = (node.get('datasets') or [node])[0]
            cls = part.get('dataset_type') or part.get('type')
            scope = part.get('_scope_') or cfg.get('default_scope')
            with DATASETS.switch_scope_and_registry(scope) as registry:
                cls = registry.get(cls) if isinstance(cls, str) else cls
            return part.get('metainfo') or getattr(cls, 'METAINFO', {})
    return {}


def _trained_names(cfg: Config, checkpoint: str | None, trains: bool) -> Names | None:
    if checkpoint is None and cfg.get('resume'):
        return read_resumed_names(cfg.get('load_from'), str(work_dir_of(cfg)))
    if checkpoint is None and not trains:
        checkpoint = cfg.get('load_from')
    return None if checkpoint is None else read_names(str(checkpoint))


def _test_on_whole_export(stored: Node, task: Any) -> list[str]:
    """Make the one file that a test was given its test split, and return a note about that."""
    content = json.loads(stored['content'])
    source, *others = content['sources'].values()
    # A config that has its classes was saved by a run, and this is the data that it trained on.
    is_lone_export = 'classes' not in stored and not others and source.keys() == {'path'}
    if not is_lone_export or Catalog(read_data_file(content), task).has_split('test'):
        return []
    source['test'] = source['path']
    stored['content'] = json.dumps(content)
    return [f'{source["path"]} has no test or validation split, so all of it is tested.']


def _catalog(stored: Node, task: Any, data_mode: str | None, trained: Names | None) -> Catalog:
    """Resolve the names. A checkpoint's come first, then a saved config's, then the data's."""
    content = json.loads(stored['content'])
    if trained:
        content |= _skeleton_left_out(content, trained)
        stored['content'] = json.dumps(content)
    classes = (trained and trained.classes) or stored.get('classes')
    keypoints = (trained and trained.keypoints) or stored.get('keypoints')
    catalog = Catalog(
        read_data_file(content),
        task,
        classes=None if data_mode == 'topdown' else classes,  # A top-down head has no classes.
        keypoints=keypoints,
        skeleton=stored.get('skeleton'),
    )
    kind, names = ('keypoints', keypoints) if task == 'keypoints' else ('classes', classes)
    if trained and not (names or content.get(kind)):
        raise InputError(
            f"The checkpoint doesn't name its {kind}, so the data can't be matched to them. List "
            f"them in the model's order under `{kind}` in the data file."
        )
    return catalog


def _skeleton_left_out(content: Node, trained: Names) -> Node:
    """Return what the run's own data file said of the skeleton, and this one doesn't."""
    keys = [key for key in _SKELETON_KEYS if key in trained.content and key not in content]
    found = {key: trained.content[key] for key in keys}
    if isinstance(sigmas := found.get('sigmas'), list):  # This file may have another order.
        found['sigmas'] = dict(zip(trained.keypoints or (), sigmas, strict=False))
    return found


def _take_order_for_fine_tuning(cfg: Config, stored: Node, catalog: Catalog) -> bool:
    """If ``load_from`` has the data's names in another order, record that order and return True.

    Its last layers would fit, so each class would start with the weights of another.
    """
    path = os.path.expanduser(cfg.get('load_from') or '')
    if 'classes' in stored or not os.path.isfile(path):
        return False
    try:
        trained = read_names(path)
    except InputError:  # The Runner reports that, and `inspect` doesn't need the file.
        return False
    own = {'classes': catalog.classes, 'keypoints': catalog.skeleton and catalog.skeleton.names}
    reordered = {}
    for key, names in own.items():
        if names and getattr(catalog.data, key) is None:
            order = list(map(NameIndex(names).find, getattr(trained, key) or ()))
            if order != sorted(order) == list(range(len(names))):
                reordered[key] = [names[position] for position in order]
    if isinstance(catalog.data.sigmas, list):  # They are in the data's order.
        reordered.pop('keypoints', None)
    stored.update(reordered)
    return bool(reordered)


def _adapt_training(cfg: Config, catalog: Catalog, task: str, changes: Changes) -> None:
    sources, loader = sources_config(cfg, 'train', task=task), cfg.train_dataloader
    set_sampler(cfg, sources, bool(catalog.shares or catalog.data.balance), changes)
    places = [('train_dataloader', loader, 'dataset')]
    places += [(where, hook, 'new_train_dataset') for where, hook in nodes_of(cfg, 'custom_hooks')]
    data_mode = dataset_layers(loader.dataset, 'train_dataloader.dataset')[-1].get('data_mode')
    sources |= {'data_mode': data_mode} if data_mode else {}
    for where, node, key in places:
        if node.get(key):
            set_dataset(
                node, where, key, with_sources(node[key], f'{where}.{key}', sources), changes
            )


def _metric_of(cfg: Config, split: str) -> list[str]:
    """Return what ``CocoMetric`` scores on a split, or nothing for a classifier."""
    task = _task_of(cfg, f'{split}_dataloader')[0]
    if task in ('boxes', 'masks'):
        return metric_names(cfg.get(f'{split}_evaluator'), task == 'masks')
    return ['keypoints'] if task == 'keypoints' else []


def _evaluated_dataset(cfg: Config, split: str) -> Node:
    key = f'{split}_dataloader'
    task = 'masks' if 'segm' in _metric_of(cfg, split) else _task_of(cfg, key)[0]
    return with_sources(cfg[key].dataset, f'{key}.dataset', sources_config(cfg, split, task=task))


def _set_evaluator(cfg: Config, split: str, changes: Changes) -> None:
    if cfg.get(f'{split}_evaluator') and (metric := _metric_of(cfg, split)):
        set_coco_metric(cfg, f'{split}_evaluator', metric, changes)


def _dataset_for_inferencers(cfg: Config, task: str) -> Node:
    """Return a test dataset of the host's own type, with the pipeline and the classes but no files.

    The hosts' inferencers read its pipeline, and mmdet's builds it to find the palette.
    """
    layers = dataset_layers(cfg.test_dataloader.dataset, 'test_dataloader.dataset')
    kept = ('_scope_', 'data_mode', 'indices')  # `dataset_to_test` takes its options from here.
    dataset = {key: layers[-1][key] for key in kept if key in layers[-1]}
    dataset |= {'pipeline': transforms_of(layers), 'test_mode': True}
    if task == 'keypoints':  # The skeleton is in the checkpoint.
        return {'type': 'mmpose.CocoDataset', **dataset}
    classes = cfg[KEY]['classes']
    if task == 'classification':
        is_hosts = cfg.get('default_scope') == 'mmpretrain'
        name = 'mmpretrain.CustomDataset' if is_hosts else 'mmbatch.ImageFolder'
        return {'type': name, 'classes': classes, **dataset}
    # COCO's palette has 80 colours, and the visualizer needs one for each class.
    metainfo = {'classes': classes} | ({'palette': None} if len(classes) > 80 else {})
    return {'type': 'mmdet.CocoDataset', 'metainfo': metainfo, **dataset}
