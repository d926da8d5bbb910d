"""Checks a run's labels and built parts, where a mistake would silently give wrong results."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from torch import nn

from mmbatch.datasets.checks.annotations import check_datasets
from mmbatch.datasets.checks.labels import KINDS, TEST, TRAINING, VALIDATION, DatasetCheck
from mmbatch.datasets.checks.pipelines import Hooks
from mmbatch.datasets.checks.rules import explain_wrong_size
from mmbatch.datasets.class_ids import FIX_FOR_DETECTORS, check_class_ids, detector_classes
from mmbatch.datasets.pipelines import pipeline_transforms
from mmbatch.datasets.sources.dataset import check_train_loop, find_sources
from mmbatch.datasets.wrappers import iter_datasets
from mmbatch.distributed import on_rank_0
from mmbatch.engine.launch.pose_checks import check_pose_evaluation, check_pose_training
from mmbatch.errors import InputError
from mmbatch.evaluation.by_source import SourceEvaluator
from mmbatch.evaluation.host_metrics import check_file_holds
from mmbatch.hosts import has_class_name
from mmbatch.hosts.mmengine.runner import unwrapped_model

#: The class names, in the order of their ids, for each dataset or checkpoint.
ClassLists = dict[str, Sequence[str]]


class TrainChecks(Hook):
    """Hook that checks the labels, the model's head and the evaluator before the first step."""

    priority = 'HIGHEST'

    def before_train(self, runner: Runner) -> None:
        dataset = _dataset(runner.train_loop)
        check_train_loop(runner.train_loop)
        validates = runner.cfg.get('val_cfg') is not None
        held_out = {VALIDATION: _dataset(runner.val_loop)} if validates else {}
        _check_labels(
            {TRAINING: dataset, **held_out}, runner.logger, runner.cfg.get('custom_hooks') or ()
        )
        check_pose_training(dataset, unwrapped_model(runner), runner.hooks)
        class_lists = _class_lists(dataset)
        _check_head(unwrapped_model(runner), class_lists)
        if validates:
            _check_evaluation(runner.val_loop, class_lists)
        else:
            check_class_ids(class_lists)


class EvaluationChecks(Hook):
    """Hook that checks that the checkpoint fits the model, and has the dataset's class ids."""

    priority = 'HIGHEST'

    def __init__(self, allow_missing_weights: bool = False) -> None:
        self.allow_missing_weights = allow_missing_weights
        self._trained_on: ClassLists = {}
        self._versions: dict[str, int] = {}

    def after_load_checkpoint(
        self, runner: Runner, checkpoint: Mapping[str, Mapping[str, ClassLists]]
    ) -> None:
        known = (checkpoint.get('meta') or {}).get('dataset_meta') or {}
        self._trained_on = {'the checkpoint': known.get('classes') or ()}
        # This runs before the weights are copied. Hosts rename and resize weights as they load
        # them, so only a tensor's version counter tells whether it was loaded.
        self._versions = _weight_versions(unwrapped_model(runner))

    def before_test(self, runner: Runner) -> None:
        if not self.allow_missing_weights:
            self._check_weights(unwrapped_model(runner), runner.cfg)
        _check_head(unwrapped_model(runner), _class_lists(_dataset(runner.test_loop)))
        _check_labels({TEST: _dataset(runner.test_loop)}, runner.logger)
        _check_evaluation(runner.test_loop, self._trained_on)
        tested_on = detector_classes(_dataset(runner.test_loop))
        check_class_ids(self._trained_on, tested_on, fix=FIX_FOR_DETECTORS)

    def _check_weights(self, model: nn.Module, cfg: Config) -> None:
        now = _weight_versions(model)
        if unset := [name for name, version in self._versions.items() if now.get(name) == version]:
            raise InputError(
                f"The checkpoint {cfg.get('load_from')} doesn't fit the config's model: it lacks "
                f'{len(unset):,} of the {len(now):,} weights, such as {unset[0]}, or has them in '
                'another shape. Give the config and options that it was trained with or, to '
                'evaluate it as it is, --allow-missing-weights.'
            )
        if has_class_name(model, 'TokenLabelClassifier') and not cfg.get('load_from'):
            net = getattr(model.backbone, 'net', None)
            published = getattr(net, 'pretrained_cfg', {}).get('num_classes')
            if published not in (None, model.num_classes):
                raise InputError(
                    f"timm's weights are for {published:,} classes, so this model's head for "
                    f'{model.num_classes:,} is untrained. Give a checkpoint after the config.'
                )


def _check_labels(datasets: Mapping[str, object], logger: MMLogger, hooks: Hooks = ()) -> None:
    """Check the labels of each split's dataset. All ranks must call this. Rank 0 does the work."""

    def check() -> None:
        try:
            _log_findings(check_datasets(datasets, folders=False, hooks=hooks), logger)
        except InputError:
            raise
        except Exception as error:  # A dataset of the user's may list its samples in any way.
            logger.warning(f"The labels couldn't be checked: {type(error).__name__}: {error}")

    on_rank_0(check)


def _log_findings(sources: list[DatasetCheck], logger: MMLogger) -> None:
    for source in sources:
        for finding in source.labels.findings:
            if finding.kind == 'not_finite' and (finding.stops or source.split == TEST):
                harm = 'the metrics wrong' if source.split == TEST else 'the loss NaN'
                raise InputError(
                    f'In {source.labels.origin}, {finding.text}, for '
                    f'{source.labels.file_of(finding)}. That would make {harm}. Mend or remove it; '
                    '`mmbatch check` lists all such values.'
                )
            if finding.stops and finding.kind == 'missing_file':
                raise InputError(
                    f'{source.labels.origin} names {source.labels.file_of(finding)}, which does '
                    "not exist. Add the image, remove its entry, or correct the source's `images`. "
                    '`mmbatch check` lists all such images.'
                )
            if finding.stops and finding.kind == 'wrong_size':
                file = source.labels.file_of(finding)
                raise InputError(explain_wrong_size(file, finding, source.labels.origin))
            if finding.stops:
                raise InputError(f'In {source.labels.origin}, {finding.text}')
    lines = [line for source in sources if source.labels.files for line in _describe_labels(source)]
    levels = {finding.level for source in sources for finding in source.labels.findings}
    if levels:
        lines.append('`mmbatch check CONFIG` lists them all, and reads the images too.')
    if lines:
        level = logging.WARNING if 'fault' in levels else logging.INFO
        logger.log(level, '\n'.join(['The labels, checked without decoding an image:', *lines]))


def _describe_labels(source: DatasetCheck) -> list[str]:
    labels = source.labels
    counts = Counter((finding.level, finding.kind) for finding in labels.findings)
    first = {(f.level, f.kind): f for f in reversed(labels.findings)}
    lines = [f'  {source.source}, {source.split}: {labels.used.sum():,} images']
    for (level, kind), count in sorted(counts.items(), key=lambda item: item[0][0] != 'fault'):
        example = first[level, kind]
        where = labels.file_of(example) + f': {example.text}' * (example.image is None)
        lines.append(f'    {count:,} × {KINDS[kind]} ({level}), as in {where}')
    for noun, dropped in (('annotation', labels.dropped), ('image', labels.dropped_images)):
        lines += [f'    {len(at):,} × {noun} dropped: {why}' for why, at in dropped.items()]
    return lines


def _dataset(loop: object) -> object:
    return getattr(getattr(loop, 'dataloader', None), 'dataset', None)


def _weight_versions(model: nn.Module) -> dict[str, int]:
    # Frozen parts, which come from elsewhere, are often left out of a checkpoint.
    return {name: p._version for name, p in model.named_parameters() if p.requires_grad}


def _class_lists(dataset: object) -> ClassLists:
    if (sources := find_sources(dataset)) is not None:
        return {f'the {sources.split} sources': sources.catalog.classes}
    folders = (part for part in iter_datasets(dataset) if has_class_name(part, 'ImageFolder'))
    return {
        part.ann_file or part.folder: part.metainfo.get('classes', ())
        for part in folders
        if hasattr(part, 'folder')  # torchvision has a class of the same name.
    }


def _check_head(model: nn.Module, class_lists: ClassLists) -> None:
    """Refuse one class name too many. It is often a class file's title, which shifts every id."""
    count = getattr(getattr(model, 'head', model), 'num_classes', None)
    for source, classes in class_lists.items():
        if isinstance(count, int) and len(classes) == count + 1 and count > 1:
            raise InputError(
                f'The model has {count} classes, but {source} has {len(classes)}, from '
                f'{classes[0]!r} to {classes[-1]!r}. If one is no class, such as the title of a '
                f"class file, remove it. Otherwise set the model's num_classes={len(classes)}."
            )


def _check_evaluation(loop: object, trained_on: ClassLists) -> None:
    dataset = _dataset(loop)
    evaluator = getattr(loop, 'evaluator', None)
    if isinstance(evaluator, SourceEvaluator):
        for part in evaluator.parts.values():
            check_pose_evaluation(part.dataset, part.evaluator.metrics)
            if not evaluator.files:  # The overall metric's file must then hold every source.
                check_pose_evaluation(part.dataset, evaluator.metrics)
                on_rank_0(partial(check_file_holds, part.dataset, evaluator.metrics))
    else:
        check_pose_evaluation(dataset, getattr(evaluator, 'metrics', ()))
    check_class_ids(trained_on, _class_lists(dataset))
    _check_views(loop, dataset)


def _check_views(loop: Any, dataset: object) -> None:
    """Refuse views that one of mmpretrain's classifiers would take for a single image."""
    names = [type(transform).__name__ for transform in pipeline_transforms(dataset)]
    if ('MultiCropViews', 'PackInputs') not in pairwise(names):
        return
    model, hooks = unwrapped_model(loop.runner), loop.runner.hooks
    parts = model, getattr(model, 'data_preprocessor', None)
    is_wrapped = has_class_name(loop, 'TestLoop') and any(
        has_class_name(hook, 'PrepareTTAHook') for hook in hooks
    )
    if not is_wrapped and all(type(part).__module__.startswith('mmpretrain.') for part in parts):
        raise InputError(
            f"{type(model).__name__} can't take the views of MultiCropViews. Validate on one crop. "
            "To test on views, add dict(type='PrepareTTAHook', tta_cfg=dict("
            "type='mmbatch.AverageViews')) to custom_hooks."
        )
