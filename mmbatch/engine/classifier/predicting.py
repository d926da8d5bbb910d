"""Predicts the classes of unlabelled images."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import SampleContext, Scale, current_sample
from mmbatch.engine.classifier.trained import Classifier
from mmbatch.engine.labelling import find_images
from mmbatch.engine.teacher import require_finite
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results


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
