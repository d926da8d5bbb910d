"""Fits a config's model to the classes or the keypoints of the sources."""

from collections.abc import Iterator, Sequence

import numpy as np
from mmengine.config import Config

from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.names import listed
from mmbatch.datasets.sources.skeleton import Skeleton
from mmbatch.datasets.unlabelled import ANNOTATES_ALL
from mmbatch.engine.launch.changes import Changes, Node, nodes_of, refusal
from mmbatch.engine.launch.config import type_name

#: The parts of a config that may hold the number of classes or of keypoints.
_PARTS = (
    'model', 'data_preprocessor', 'custom_hooks',
    'train_dataloader', 'val_dataloader', 'test_dataloader', 'val_evaluator', 'test_evaluator',
)  # fmt: skip
#: The parts of a model whose ``num_classes`` doesn't count the dataset's classes.
_OWN_CLASSES = {'backbone', 'rpn_head'}
#: The heads whose heatmaps of a whole image have no weight for each keypoint.
_WHOLE_IMAGE_HEADS = ('AssociativeEmbeddingHead', 'CIDHead', 'DEKRHead')
#: The heads that find the objects themselves, but can't tell classes apart.
_ONE_CLASS_HEADS = (*_WHOLE_IMAGE_HEADS, 'RTMOHead')
_SIGMAS_HOOK = 'mmbatch.KeypointSigmasHook'


def adapt_model(cfg: Config, catalog: Catalog, changes: Changes) -> None:
    """Set everything in the config that depends on the classes or on the skeleton."""
    if catalog.skeleton is not None:
        _set_keypoints(cfg, catalog.skeleton, catalog.classes, changes)
        _set_sigmas(cfg, list(map(float, catalog.skeleton.sigmas)), changes)
    else:
        _refuse_other_tasks(cfg, len(catalog.classes))
    for where, node in nodes_of(cfg, 'model'):
        for key in ('semantic_head', 'semantic_roi_extractor'):  # HTC and SCNet can do without.
            changes.remove(node, where, key, 'the sources have no semantic maps')
    _set_classes(cfg, len(catalog.classes), changes)


def refuse_partial_poses(cfg: Config, catalog: Catalog) -> None:
    """Refuse a pose head that would learn what a source doesn't label as background."""
    for where, node in nodes_of(cfg, 'model'):
        name = type_name(node.get('type'))
        if name == 'YOLOXPoseHead':
            _refuse_different_classes(f'{where}, which is {name}', catalog)
        if name in _WHOLE_IMAGE_HEADS and catalog.lacks_keypoints:
            raise refusal(
                f'{where}, which is {name}',
                'Some sources lack some of the keypoints, and this head would learn those as '
                'background. Use RTMO, YOLOX-Pose or a top-down model, or list only the keypoints '
                'that all sources have under `keypoints` in the data file.',
            )


def _refuse_different_classes(head: str, catalog: Catalog) -> None:
    sources = [s for s in catalog.sources_with('train') if not catalog.data.sources[s].background]
    labelled = np.array([catalog.labelled(source, 'train') for source in sources])
    if len(lacking := np.argwhere(~labelled & labelled.any(0))):
        source, label = lacking[0]
        raise refusal(
            head,
            f"The source {sources[source]!r} doesn't label {catalog.classes[label]!r}, and this "
            "head can't keep a class out of its loss. If two names mean the same class, join them "
            f'with `rename`. {ANNOTATES_ALL}',
        )


def _sized_nodes(cfg: Config, *keys: str) -> Iterator[tuple[str, Node, str]]:
    for where, node in nodes_of(cfg, *_PARTS):
        if _OWN_CLASSES.isdisjoint(where.split('.')):
            yield from ((where, node, key) for key in keys if node.get(key) is not None)


def _refuse_other_tasks(cfg: Config, count: int) -> None:
    model = f'the model {type_name(cfg.model.get("type"))}'
    sizes = [
        node[key]
        for where, node, key in _sized_nodes(cfg, 'num_classes', 'num_things_classes')
        if where.startswith('model') and 'data_preprocessor' not in where
    ]
    if any(node.get('num_stuff_classes') for _, node in nodes_of(cfg, 'model')):
        raise refusal(model, 'It learns panoptic segmentation, and the sources have only objects.')
    if not sizes:
        raise refusal(
            model, 'None of its heads has num_classes in the config. Add it, if the head takes it.'
        )
    for where, node in nodes_of(cfg, 'model'):
        if (name := type_name(node.get('type'))).startswith(('MultiLabel', 'MultiTask', 'CSRA')):
            raise refusal(f'{where}, which is {name}', 'The sources give an image only one label.')
    teacher = next((key for key in cfg.model if key.startswith('teacher')), None)
    if teacher and set(sizes) != {count}:
        raise refusal(
            f'model.{teacher}',
            f'The teacher knows {sizes[0]} classes, but the sources have {count}. Train a teacher '
            f'on them first. Then name it in this config, and set each num_classes to {count}.',
        )


def _set_classes(cfg: Config, count: int, changes: Changes) -> None:
    for where, node, key in _sized_nodes(cfg, 'num_classes', 'num_things_classes'):
        for part, loss in node.items() if node[key] != count else ():
            if isinstance(loss, dict) and isinstance(loss.get('class_weight'), (list, tuple)):
                _resize_class_weight(loss, f'{where}.{part}', node[key], count, changes)
        changes.set(node, where, key, count)
    for where, node, key in _sized_nodes(cfg, 'topk'):
        # mmpretrain refuses a top 5 of fewer classes. An assigner's topk counts something else.
        if isinstance(node[key], (list, tuple)) and max(node[key]) > count:
            changes.set(node, where, key, tuple(k for k in node[key] if k <= count) or (1,))


def _resize_class_weight(loss: Node, where: str, old: int, count: int, changes: Changes) -> None:
    """Repeat the classes' common weight. Any weight after theirs is the background's."""
    weights = list(loss['class_weight'])
    if len(weights) >= old and len(set(weights[:old])) == 1:
        changes.set(loss, where, 'class_weight', weights[:1] * count + weights[old:])
    elif len(weights) not in (count, count + 1):
        raise refusal(
            f'{where}.class_weight',
            f"It weighs the config's {old} classes differently. Remove it, or give the weights of "
            f'your {count} classes.',
        )


def _set_keypoints(
    cfg: Config, skeleton: Skeleton, classes: Sequence[str], changes: Changes
) -> None:
    count = len(skeleton.names)
    sizes = list(_sized_nodes(cfg, 'num_keypoints', 'num_joints'))
    for where, node, key in sizes:
        changes.set(node, where, key, count)
    has_head = any(where.startswith('model') for where, _, _ in sizes)
    for where, node in nodes_of(cfg, 'model'):
        # VisPredictHead wraps the real head as its pose_cfg.
        if where in ('model.head', 'model.head.pose_cfg') and 'out_channels' in node:
            has_offsets = (node.get('decoder') or {}).get('heatmap_type') == 'combined'
            changes.set(node, where, 'out_channels', count * (3 if has_offsets else 1))
            has_head = True
        if type_name(node.get('type')) == 'CPM':  # This backbone makes the heatmaps itself.
            changes.set(node, where, 'out_channels', count)
            changes.set(cfg.model.head, 'model.head', 'in_channels', count)
        if len(classes) > 1:
            _set_pose_classes(node, where, classes, changes)
        if node.get('flip_test') and not skeleton.has_flip_pairs:
            changes.set(node, where, 'flip_test', False, 'the data file has no flip_pairs')
        changes.remove(node, where, 'output_keypoint_indices', 'all keypoints are scored')
        if not skeleton.is_configs:
            changes.remove(node, where, 'rescore_cfg', "it was trained on the config's skeleton")
    if not has_head:
        raise refusal(
            f'the model {type_name(cfg.model.get("type"))}',
            'The config gives it no head with num_keypoints, num_joints or out_channels.',
        )
    if not skeleton.is_configs:
        for where, node, key in _sized_nodes(cfg, 'decode_keypoint_order'):
            changes.set(node, where, key, list(range(count)))


def _set_pose_classes(node: Node, where: str, classes: Sequence[str], changes: Changes) -> None:
    if (name := type_name(node.get('type'))) == 'YOLOXPoseHead':
        changes.set(node, where, 'num_classes', len(classes))  # The stock configs leave it out.
    elif name in _ONE_CLASS_HEADS:
        raise refusal(
            f'{where}, which is {name}',
            f'It learns only one class, and the sources have {listed(classes)}. Join them with '
            '`rename` in the data file, or use YOLOX-Pose or a top-down model.',
        )


def _set_sigmas(cfg: Config, sigmas: list[float], changes: Changes) -> None:
    """mmpose reads the sigmas from a file, which the saved config can't have. A hook sets them."""
    readers = [
        (where, node)
        for where, node in nodes_of(cfg, 'model')
        if type_name(node.get('type')) in ('OKSLoss', 'PoseOKS')
    ]
    for where, node in readers:
        changes.set(node, where, 'metainfo', None, f'{_SIGMAS_HOOK} gives it the sigmas')
    if readers:
        hooks = [hook for hook in cfg.get('custom_hooks') or () if hook.get('type') != _SIGMAS_HOOK]
        hooks.append({'type': _SIGMAS_HOOK, 'sigmas': sigmas})
        changes.rewrite(cfg, '', 'custom_hooks', hooks, f'gets {_SIGMAS_HOOK}')
    if cfg.model.get('metainfo'):
        changes.remove(cfg.model, 'model', 'metainfo', 'the samples bring their own skeleton')
