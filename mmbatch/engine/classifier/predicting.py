"""Scoring images that have no labels."""

import os
from collections.abc import Callable, Iterator, Sequence

import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import SampleContext, current_sample
from mmbatch.engine.classifier.trained import Trained
from mmbatch.engine.labelling import find_images
from mmbatch.engine.teacher import require_finite
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results


def list_images(given: Sequence[str]) -> list[str]:
    """The files among ``given``, and the images at any depth of its folders."""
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
    trained: Trained,
    paths: Sequence[str],
    batch_size: int,
    workers: int,
    on_unreadable: Callable[[str], None],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each readable image's path and its (classes,) scores, as a test would give them."""
    images = _Images(trained, paths)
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
            outputs = trained.model.test_step(pseudo_collate([sample for _, sample in loaded]))
        scores = torch.stack([output.pred_score for output in outputs]).cpu()
        for (path, _), own in zip(loaded, scores, strict=True):
            require_finite(own, path)
            yield path, own


class _Images(Dataset[tuple[str, Results | str]]):
    """Each path with its sample, or with the reason why there is none."""

    def __init__(self, trained: Trained, paths: Sequence[str]) -> None:
        self.steps, self.scale, self.paths = trained.steps, trained.planned_scale, paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, Results | str]:
        path = self.paths[index]
        sample: Results = {'img_path': path, 'sample_idx': index}
        token = current_sample.set(SampleContext(self.scale))
        try:
            for step in self.steps:
                sample = step(sample)
        except InputError as error:
            if path not in str(error):  # The pipeline is at fault, and not the file.
                raise
            return path, str(error)
        finally:
            current_sample.reset(token)
        return path, sample
