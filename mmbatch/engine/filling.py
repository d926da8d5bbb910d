"""Finds, with a trained detector, the objects of the classes that a source doesn't label."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.logging import print_log
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, init_default_scope
from mmengine.structures import InstanceData
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import box_iou, nms

from mmbatch.datasets.filled import Filled, FoundBox
from mmbatch.datasets.sources.dataset import Sources
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.launch.data import apply_data, sources_config
from mmbatch.engine.launch.data_key import recorded_data
from mmbatch.engine.launch.data_loaders import dataset_layers
from mmbatch.errors import InputError
from mmbatch.hosts.mmdet import fix_ssd_heads
from mmbatch.loading.damaged_files import damaged_file

#: A box that overlaps another by this much is taken to show the same object.
SAME_OBJECT_IOU = 0.5
_LOG_INTERVAL = 5000


def build_detector(cfg: Config, checkpoint: str) -> tuple[BaseModel, Sources]:
    """Return the trained model, and the training images under the config's test pipeline."""
    if recorded_data(cfg) is None:
        raise InputError('There are no sources to fill. Give the data file with --data.')
    apply_data(cfg, checkpoint)
    init_default_scope(cfg.get('default_scope') or 'mmengine')
    if not cfg.get('test_dataloader'):
        raise InputError(f'To fill, the config {cfg.filename} must set test_dataloader.')
    task = dataset_layers(cfg.train_dataloader.dataset, 'train_dataloader.dataset')[-1]['task']
    if task not in ('boxes', 'masks'):
        raise InputError(f'`fill` is for detectors, but {cfg.filename} is a config for {task}.')
    pipeline = cfg.test_dataloader.dataset.pipeline
    dataset = DATASETS.build(sources_config(cfg, 'train', pipeline, task=task, test_mode=True))
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    fix_ssd_heads(model)
    _load_weights(model, checkpoint)
    return model.eval(), dataset


def find_missing_boxes(
    model: BaseModel, dataset: Sources, min_score: float, batch_size: int, workers: int
) -> Iterator[Filled]:
    """Yield what the model finds in each source that leaves a class unlabelled."""
    start = 0
    for source in dataset.datasets:
        indices, start = range(start, start + len(source)), start + len(source)
        if source.labelled.all():
            continue
        filled, images = Filled(source), _Images(dataset, indices)
        batches = DataLoader(images, batch_size, num_workers=workers, collate_fn=list)
        for number, batch in enumerate(batches):
            if number * batch_size % _LOG_INTERVAL < batch_size:
                done = f'{number * batch_size:,} of {len(source):,} images'
                print_log(f'{source.source_name}: {done}', 'current')
            filled.damaged += [sample for _, sample in batch if isinstance(sample, str)]
            if loaded := {at: sample for at, sample in batch if not isinstance(sample, str)}:
                with torch.no_grad():
                    outputs = model.test_step(pseudo_collate(list(loaded.values())))
                for at, output in zip(loaded, outputs, strict=True):
                    add_boxes(filled, int(source.images[at]), output.pred_instances, min_score)
        yield filled


def add_boxes(filled: Filled, image: int, predicted: InstanceData, min_score: float) -> None:
    """Add an image's predictions of unlabelled classes, but none for an object that has a label."""
    source = filled.source
    labels, scores, boxes = (predicted[key].cpu() for key in ('labels', 'scores', 'bboxes'))
    is_wanted = torch.tensor(~source.labelled)[labels] & (scores >= min_score)
    is_wanted &= (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
    found = is_wanted.nonzero()[:, 0]
    # A detector may give one object several classes. Only the likeliest counts.
    found = found[nms(boxes[found].float(), scores[found].float(), SAME_OBJECT_IOU)]
    given, rows = source.annotations, list(source.annotations.rows(image))
    is_kept = np.append(source.class_map, -1)[given.classes[rows]] >= 0  # `rename` drops some.
    known = torch.tensor(given.boxes[rows][is_kept], dtype=boxes.dtype)
    is_known = (box_iou(boxes[found], known) >= SAME_OBJECT_IOU).any(1)
    filled.already_labelled.update(labels[found[is_known]].tolist())
    for at in found[~is_known].tolist():
        polygons = None
        if 'masks' in predicted and not (polygons := _polygons(predicted.masks[at].cpu().numpy())):
            continue
        box = FoundBox(image, int(labels[at]), float(scores[at]), boxes[at].tolist(), polygons)
        filled.boxes.append(box)


def _polygons(mask: np.ndarray) -> list[list[float]]:
    """Return a mask's outlines. Some pipelines take no run-length mask, but all take polygons."""
    outlines, _ = cv2.findContours(mask.astype('u1'), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(outline.ravel() + 0.5).tolist() for outline in outlines if len(outline) >= 3]


def _load_weights(model: BaseModel, checkpoint: str) -> None:
    stored = read_checkpoint(checkpoint)
    weights = {k.removeprefix('module.'): v for k, v in stored.get('state_dict', stored).items()}
    shapes = {name: getattr(value, 'shape', None) for name, value in model.state_dict().items()}
    missing = [
        name for name in shapes.keys() & weights.keys() if weights[name].shape != shapes[name]
    ]
    if missing := sorted(missing) or model.load_state_dict(weights, strict=False).missing_keys:
        raise InputError(
            f"The checkpoint {checkpoint} doesn't fit the config's model: it lacks {missing[0]}, "
            'or has it in another shape. Give the config and options that it was trained with.'
        )


@dataclass(eq=False)
class _Images(Dataset[tuple[int, Mapping[str, Any] | str]]):
    """Gives each index of one source with its sample, or with its path if the file is damaged."""

    dataset: Sources
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[int, Mapping[str, Any] | str]:
        try:
            return index, self.dataset[self.indices[index]]
        except Exception as error:
            if (path := damaged_file(error)) is None:
                raise
            return index, path
