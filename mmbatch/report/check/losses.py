"""Computes a trained model's loss on each training sample by itself, without augmentation."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import SampleContext, Scale, current_sample
from mmbatch.datasets.checks.labels import DatasetCheck, Finding
from mmbatch.datasets.pipelines import bind_transforms
from mmbatch.datasets.source_names import MapDataset, iter_data_samples
from mmbatch.datasets.sources.source import Source
from mmbatch.datasets.wrappers import data_info
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.launch.config import nested_dicts, type_name
from mmbatch.engine.sigmas_hook import KeypointSigmasHook
from mmbatch.errors import InputError
from mmbatch.hosts import HOSTS, has_class_name, names_with_role
from mmbatch.loading.seeding import seed_cpu_generators
from mmbatch.samplers.multi_scale import MultiScaleSampler

#: If this many samples fail before any gives a loss, the cause is not in the samples.
_MAX_FAILURES = 50
Options = dict[str, object]
_COLOR_CHANGES = names_with_role('color_transforms') - {'Normalize'}
_AUGMENTATIONS = names_with_role('augmentations') | _COLOR_CHANGES
_CLASS_PACKERS = names_with_role('class_packers')
_DETERMINISTIC = dict(item for host in HOSTS for item in host.deterministic_options.items())


@dataclass(frozen=True)
class Losses:
    """The loss of each sample of one dataset.

    Attributes:
        values: The losses. NaN where the pipeline rejected the sample, or it gave no finite loss.
        images: The index of each sample's image in ``Labels.files``, or -1.
        annotations: The annotation's id by the sample's index, where a sample is one annotation.
    """

    check: DatasetCheck
    values: np.ndarray
    images: np.ndarray
    annotations: dict[int, object]


def load_model(cfg: Config, checkpoint: str) -> BaseModel:
    """Build the config's model without batch augments, and load the checkpoint's weights."""
    stored = read_checkpoint(checkpoint)
    config = copy.deepcopy(cfg.model)
    if cfg.get('data_preprocessor'):
        config.setdefault('data_preprocessor', cfg.data_preprocessor)
    if config.get('pretrained') is True:
        config['pretrained'] = False  # Spares a download.
    for _, node in list(nested_dicts(config, '')):
        cast(dict[str, object], node).pop('batch_augments', None)
    if 'augments' in (config.get('train_cfg') or {}):  # mmpretrain's place for them.
        config['train_cfg'] = None
    model = MODELS.build(config)
    weights = {k.removeprefix('module.'): v for k, v in stored.get('state_dict', stored).items()}
    try:
        missing = model.load_state_dict(weights, strict=False).missing_keys
    except RuntimeError as error:
        missing = [str(error).strip().splitlines()[-1].strip()]
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if unset := [name for name in missing if name in trainable or ' ' in name]:
        raise InputError(
            f"The checkpoint {checkpoint} doesn't fit the config's model, as at {unset[0]}. Give "
            'the config and options that it was trained with.'
        )
    model.to(get_device()).eval()
    for hook in cfg.get('custom_hooks') or ():
        if type_name(hook.get('type')) == 'KeypointSigmasHook':
            KeypointSigmasHook(hook['sigmas']).apply_to(model)
    if not has_class_name(model, *(host.classifier for host in HOSTS)):
        # Some heads compute what their loss needs only in training mode. Norm and dropout layers,
        # which have no children, stay in eval mode.
        for module in model.modules():
            is_attention = isinstance(module, torch.nn.MultiheadAttention)
            module.training = bool(list(module.children())) and not is_attention
    return model


def measure_losses(
    model: BaseModel,
    dataset: MapDataset,
    checks: Sequence[DatasetCheck],
    loader: Mapping[str, Any],
    workers: int,
    advance: Callable[[int], object],
) -> list[Losses]:
    """Return the losses of each dataset in ``checks``.

    ``dataset`` is their concatenation, and ``loader`` is the config of its data loader.
    """
    if sum(len(check.dataset) for check in checks) != len(dataset):
        raise InputError(
            f"--checkpoint can't tell which file each sample of {type(dataset).__name__} is."
        )
    bind_transforms(dataset)
    workers = min(workers - 1, loader.get('num_workers', 0))
    samples = _SamplesOrErrors(dataset, _planned_scale(loader))
    batches = iter(DataLoader(samples, None, num_workers=workers, collate_fn=_identity))
    found, failures, has_any_loss = [], 0, False
    for check in checks:
        count = len(check.dataset)
        image_indices = {file: i for i, file in enumerate(check.labels.files)}
        losses = Losses(check, np.full(count, np.nan), np.full(count, -1), {})
        for index, sample in zip(range(count), batches, strict=False):
            info = data_info(check.dataset, index)
            losses.images[index] = image_indices.get(file := str(info.get('img_path')), -1)
            if getattr(check.dataset, 'data_mode', None) == 'topdown':
                losses.annotations[index] = _id_in_file(check.dataset, info.get('id'))
            seed_cpu_generators(index)
            if isinstance(loss := _loss(model, sample, file), str):
                failures += 1
                _add_failure(check, int(losses.images[index]), loss)
            else:
                losses.values[index] = loss
                has_any_loss |= math.isfinite(loss)
            advance(1)
            if failures == min(_MAX_FAILURES, len(dataset)) and not has_any_loss:
                raise InputError(f"--checkpoint can't compute any sample's loss: {loss}")
        found.append(losses)
    return found


def _id_in_file(dataset: object, id_: Any) -> object:
    """Return a record's annotation id as its file has it. ``Sources`` gives them new ones."""
    if isinstance(dataset, Source):
        return dataset.annotations.ids[id_ - dataset.first_ann_id].item()
    return id_


def _add_failure(check: DatasetCheck, image: int, failure: str) -> None:
    """Add a finding for a sample that gave no loss, unless its image has a fault already."""
    findings = check.labels.findings
    if image >= 0 and not any(f.image == image and f.level == 'fault' for f in findings):
        findings.append(Finding('no_loss', 'doubt', f'gives no loss: {failure:.300}', image))


def _identity(sample: object) -> object:
    return sample


class _SamplesOrErrors(Dataset[object]):
    """Dataset that returns the error's text in place of a sample that fails to load."""

    def __init__(self, dataset: MapDataset, scale: Scale | None) -> None:
        self._dataset, self._scale = dataset, scale

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        seed_cpu_generators(index)
        token = current_sample.set(SampleContext(self._scale, 0, index, self._dataset))
        try:
            return self._dataset[index]
        except Exception as error:
            return f'{type(error).__name__}: {error}'
        finally:
            current_sample.reset(token)


def _planned_scale(loader: Mapping[str, Any]) -> Scale | None:
    """Return the largest scale of the loader's batch sampler, rounded as for training, or None."""
    given = loader.get('batch_sampler') or {}
    if not given.get('scales'):
        return None
    options = {name: given[name] for name in ('scales', 'divided_factor') if name in given}
    return max(MultiScaleSampler(range(1), 1, **options).scales, key=math.prod)


@torch.no_grad()
def _loss(model: BaseModel, sample: object, file: str) -> float | str:
    """Return the sample's loss, NaN if the pipeline rejected it, or the text of an error."""
    if isinstance(sample, str):
        return sample
    if any(name != file for name in _files_of(sample)):
        return math.nan  # The pipeline rejected it, and the dataset gave another.
    try:
        data = model.data_preprocessor(pseudo_collate([sample]), True)
        parts = model(**data, mode='loss') if isinstance(data, dict) else model(*data, mode='loss')
        # RTMO also gives a count, which is a plain number where a lone image has few matches.
        parts = {name: part for name, part in parts.items() if not isinstance(part, (int, float))}
        loss = float(model.parse_losses(parts)[0])
        return loss if math.isfinite(loss) else f'it is {loss}'
    except Exception as error:
        return f'{type(error).__name__}: {error}'


def _files_of(sample: object) -> Iterator[str]:
    packed = sample.get('data_samples') if isinstance(sample, Mapping) else None
    return (os.fspath(one.img_path) for one in iter_data_samples(packed) if one.get('img_path'))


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
