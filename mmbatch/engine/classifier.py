"""Loads a checkpoint's classifier with its test pipeline, and predicts the classes of images."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import SampleContext, Scale, current_sample
from mmbatch.engine.labelling import find_images
from mmbatch.engine.launch.config import nested_dicts
from mmbatch.engine.teacher import host_scope, is_safe_to_build, require_finite, trained_teacher
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.storage.images import check_scale

Settings = Mapping[str, object]


@dataclass(frozen=True)
class Classifier:
    """A classifier in eval mode, and what is needed to prepare images for it.

    Attributes:
        settings: The model's config.
        classes: The class names, or the class ids if the checkpoint has no names.
        transforms: The test pipeline, which turns an ``img_path`` into the model's inputs.
        scale: The first scale that the config's pipelines name, or else the backbone's.
        planned_scale: The scale of the test loader's ``MultiScaleSampler``, if it has one.
        notes: Messages for the user about what had to be assumed.
    """

    model: TokenLabelClassifier
    settings: Settings
    classes: list[str]
    transforms: list[Callable[[Results], Results]]
    scale: Scale
    planned_scale: Scale | None
    notes: list[str]

    @classmethod
    def read(cls, path: str, config: Settings | None = None) -> 'Classifier':
        """Load a checkpoint. Without ``config``, use its stored config, which is never run."""
        teacher, notes = trained_teacher(path, config), []
        model, classes, cfg = teacher.model, teacher.classes or [], teacher.config or {}
        if len(classes) != model.num_classes:
            classes = list(map(str, range(model.num_classes)))
            notes.append(f"{path} doesn't name the model's {len(classes):,} classes. Ids are used.")
        loader = cfg.get('test_dataloader') or cfg.get('val_dataloader')
        transforms = _find_list(loader, 'pipeline')
        if not transforms:
            crop = {'type': 'mmbatch.CenterCrop', 'scale': teacher.scale}
            transforms = [{'type': 'mmbatch.LoadImage'}, crop, {'type': 'mmbatch.PackClsInputs'}]
            notes.append(
                'The config has no test or validation pipeline, so images get a centre crop of '
                f'{teacher.scale[0]} × {teacher.scale[1]}. For another, give --config.'
            )
        if config is None and not is_safe_to_build(transforms):
            raise InputError(
                f"The test pipeline in {path} names code to import, which isn't done for a "
                'checkpoint. Give the config that it was trained with as --config.'
            )
        transforms = [one for one in transforms if 'LoadLabelMap' not in str(_type_of(one))]
        with DefaultScope.overwrite_default_scope(host_scope(cfg)):
            built = Compose(transforms).transforms
        scales = _find_list(loader, 'scales')
        scale = check_scale('A scale', scales[0]) if scales else None
        return cls(model, cfg['model'], classes, built, teacher.scale, scale, notes)


def _find_list(config: object, key: str) -> list[object]:
    """Return the first non-empty list under ``key``, at any depth of ``config``."""
    values = (part.get(key) for _, part in nested_dicts(config, ''))
    return next((list(value) for value in values if value and isinstance(value, (list, tuple))), [])


def _type_of(transform: object) -> object:
    return transform.get('type') if isinstance(transform, Mapping) else type(transform)


def list_images(given: Sequence[str]) -> list[str]:
    """Return the files among ``given``, and the images at any depth of its folders."""
    paths = []
    for path in given:
        if os.path.isfile(path):
            paths.append(path)
        elif os.path.isdir(path):
            paths += [os.path.join(path, name) for name in find_images(path)]
        else:
            raise InputError(f'There is no image file or folder at {path}.')
    return paths


def predict(
    classifier: Classifier,
    paths: Sequence[str],
    batch_size: int,
    workers: int,
    on_unreadable: Callable[[str], None],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each readable image's path and (classes,) scores, as ``mmbatch test`` computes them."""
    images = _Images(paths, classifier.transforms, classifier.planned_scale)
    for batch in DataLoader(images, batch_size, num_workers=workers, collate_fn=list):
        loaded = []
        for path, sample in batch:
            if isinstance(sample, str):
                on_unreadable(sample)
            else:
                loaded.append((path, sample))
        if not loaded:
            continue
        with torch.no_grad():
            outputs = classifier.model.test_step(pseudo_collate([sample for _, sample in loaded]))
        scores = torch.stack([output.pred_score for output in outputs]).cpu()
        for (path, _), image_scores in zip(loaded, scores, strict=True):
            require_finite(image_scores, path)
            yield path, image_scores


@dataclass(eq=False)
class _Images(Dataset[tuple[str, Results | str]]):
    """Gives each path with its sample, or with an error message if the file is unreadable."""

    paths: Sequence[str]
    transforms: Sequence[Callable[[Results], Results]]
    scale: Scale | None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, Results | str]:
        path = self.paths[index]
        sample: Results = {'img_path': path, 'sample_idx': index}
        token = current_sample.set(SampleContext(self.scale))
        try:
            for transform in self.transforms:
                sample = transform(sample)
        except InputError as error:
            if path not in str(error):  # The pipeline is at fault, and not the file.
                raise
            return path, str(error)
        finally:
            current_sample.reset(token)
        return path, sample
