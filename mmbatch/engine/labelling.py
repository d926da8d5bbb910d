"""Runs a teacher over a folder of images, and stores its label maps.

``choose_scale`` picks the image size on a small sample, and ``label_images`` makes the maps.
"""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mmbatch.context import Scale
from mmbatch.engine.teacher import Teacher, require_finite
from mmbatch.errors import InputError
from mmbatch.label_maps.encoding import kept_classes, reduce_logits
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.store import (
    ImageKeys,
    MapStore,
    PartWriter,
    remove_damaged_parts,
    stamp_key,
)
from mmbatch.ops.resizing.image import resize_image
from mmbatch.storage.image_files import walk_images
from mmbatch.storage.images import channels_first, read_bgr

_TRIAL_IMAGES = 64
#: A teacher whose ``PredictionStats.strength`` is below this teaches little.
MIN_STRENGTH = 0.3
#: The multiples of the teacher's training size to try.
_SIZE_FACTORS = (1.25, 1.5, 2)
#: At a larger size, a teacher must keep this fraction of its strength at its training size.
_MIN_RELATIVE_STRENGTH = 0.85
#: A map with this many cells a side has one for each token of a usual ViT.
_ENOUGH_CELLS = 14


class PredictionStats:
    """Records how confident and how accurate a teacher's predictions for whole images are.

    Attributes:
        top: For each image, the probability of the top class.
        true_class: For each image whose class is known, the probability of that class.
        correct: For each image whose class is known, whether that class is the top one.
    """

    def __init__(self) -> None:
        self.top: list[float] = []
        self.true_class: list[float] = []
        self.correct: list[bool] = []
        self._chance = 0.0

    def add(self, probabilities: np.ndarray, label: int | None) -> None:
        self._chance = 1 / len(probabilities)
        self.top.append(float(probabilities.max()))
        if label is not None:
            self.true_class.append(float(probabilities[label]))
            self.correct.append(int(probabilities.argmax()) == label)

    def strength(self) -> float:
        """Return the mean probability of the true class, rescaled so that chance gives 0.

        If no image's class is known, the top class is used.
        """
        if not self.top or self._chance == 1:
            return 0.0
        return (statistics.fmean(self.true_class or self.top) - self._chance) / (1 - self._chance)

    def __str__(self) -> str:
        text = f"the top class's median probability is {statistics.median(self.top):.2f}"
        if not self.true_class:
            return text
        return (
            f"{text}; the folder's class has {statistics.median(self.true_class):.2f}, and is the "
            f'top one in {statistics.fmean(self.correct):.0%}'
        )


@dataclass
class LabellingResult:
    """The result of ``label_images``.

    Attributes:
        written: The number of maps that were made.
        skipped: The number of images that already had a map.
        unreadable: An error message for each image that could not be read.
        removed: The damaged files of maps that were deleted.
        stats: Statistics of the new maps, as they are stored.
    """

    written: int = 0
    skipped: int = 0
    unreadable: list[str] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    stats: PredictionStats = field(default_factory=PredictionStats)


def find_images(folder: str | os.PathLike[str]) -> list[str]:
    """List the images at any depth of a folder, without hidden and system files.

    Args:
        folder: The folder to search. It must hold at least one image.

    Returns:
        The sorted paths, relative to ``folder`` and with forward slashes.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from mmbatch.engine.labelling import find_images
        >>> Path('photos/cat').mkdir(parents=True)
        >>> Image.new('RGB', (8, 8)).save('photos/cat/1.png')
        >>> find_images('photos')
        ['cat/1.png']
    """
    if not os.path.isdir(folder):
        raise InputError(f'The image folder {folder} does not exist.')
    if not (images := list(walk_images(os.fspath(folder)))):
        raise InputError(f'{folder} holds no image (JPEG, PNG, BMP, WebP, TIFF or PPM).')
    return images


class _Batch(NamedTuple):
    """Resized images. ``loaded`` maps each filled row of ``pixels`` to its name and keys."""

    pixels: Tensor | None
    loaded: dict[int, tuple[str, ImageKeys]]
    unreadable: list[str]
    done: int


@dataclass(eq=False)
class _ImageBatches(Dataset):
    """Batches of resized images. An image that is already labelled or unreadable stays black.

    Each image thus keeps its batch and its row from run to run. A kernel's rounding may depend on
    them, and a resumed run must give the same maps as an unbroken one.
    """

    folder: str
    batches: Sequence[Sequence[str]]
    scale: tuple[int, int]
    done: MapStore | None = None

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> _Batch:
        names = self.batches[index]
        pixels, loaded, unreadable = None, {}, []
        for place, name in enumerate(names):
            path = os.path.join(self.folder, name)
            try:
                if self.done and self.done.find(path, name) is not None:
                    continue
                keys, img = ImageKeys.of(path, name), read_bgr(path, 2 * max(self.scale))
                if keys.stamp != stamp_key(path, name):
                    raise InputError(f'The image {path} changed while it was read.')
            except InputError as error:
                unreadable.append(str(error))
                continue
            if pixels is None:
                pixels = torch.zeros(len(names), 3, *self.scale[::-1], dtype=torch.uint8)
            pixels[place] = channels_first(resize_image(img, self.scale, 'bicubic'))
            loaded[place] = name, keys
        return _Batch(pixels, loaded, unreadable, len(names) - len(loaded) - len(unreadable))


def _in_batches(images: list[str], size: int) -> list[list[str]]:
    return [images[start : start + size] for start in range(0, len(images), size)]


def try_teacher(
    teacher: Teacher, folder: str, images: list[str], scale: tuple[int, int], batch_size: int
) -> PredictionStats:
    """Run the teacher on the readable ``images`` at ``scale``, without storing maps."""
    stats = PredictionStats()
    dataset = _ImageBatches(folder, _in_batches(images, batch_size), scale)
    for batch in DataLoader(dataset, batch_size=None):
        if batch.pixels is not None:
            probabilities = teacher.logits(batch.pixels).mean((2, 3)).softmax(1).cpu().numpy()
            for place, (name, _) in batch.loaded.items():
                stats.add(probabilities[place], teacher.class_of(name))
    return stats


def label_images(
    teacher: Teacher,
    folder: str | os.PathLike[str],
    images: list[str],
    output: str | os.PathLike[str],
    *,
    scale: tuple[int, int] | None = None,
    top_k: int = 5,
    batch_size: int = 16,
    workers: int = 0,
    shard: tuple[int, int] = (0, 1),
    progress: Callable[[int, int], None] | None = None,
) -> LabellingResult:
    """Make a label map for each image that has none in ``output``, as ``mmbatch label`` does.

    A label map holds the teacher's scores for each cell of a grid over the image ("Re-labeling
    ImageNet", Yun et al. 2021). ``LoadLabelMap`` reads the maps in training. Call this function
    again to continue after a stop, to label new or changed images, or to replace damaged maps.

    Args:
        teacher: The model to run.
        folder: The folder of images.
        images: The images to label, as paths relative to ``folder``. See ``find_images``.
        output: The folder for the maps. It must be new, or come from the same teacher and options.
        scale: The (width, height) to resize images to. None means ``teacher.scale``. Default:
            ``None``.
        top_k: How many classes each cell keeps, beside the 12 that are kept for the whole image.
            Default: ``5``.
        batch_size: The number of images in each forward pass. Default: ``16``.
        workers: The number of processes that decode images. Default: ``0``.
        shard: (this process's number, the number of processes that share the work). All of them
            need the same ``images`` and ``batch_size``. Default: ``(0, 1)``.
        progress: Called with (images done, images in this shard) at the start and after each batch.
            Default: ``None``.

    Returns:
        The numbers of maps that were ``written`` and ``skipped``, and a message for each
        ``unreadable`` image.

    Example:
        >>> from pathlib import Path
        >>> import mmbatch
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.engine.labelling import find_images, label_images
        >>> from mmbatch.engine.teacher import Teacher
        >>> draw_shapes(Path('shapes'), 'day', count=6)
        >>> model = mmbatch.TokenLabelClassifier(mmbatch.SmallCNN(), num_classes=6).eval()
        >>> teacher = Teacher('example', model, classes=None, scale=(32, 32))
        >>> label_images(teacher, 'shapes', find_images('shapes'), 'maps').written
        6
        >>> label_images(teacher, 'shapes', find_images('shapes'), 'maps').skipped
        6
    """
    folder, output, scale = os.fspath(folder), Path(output), scale or teacher.scale
    progress = progress or (lambda done, total: None)
    kept = kept_classes(teacher.num_classes, top_k)
    manifest = Manifest(
        teacher=teacher.name,
        weights_sha256=teacher.fingerprint(),
        scale=list(scale),
        map_shape=[2, sum(kept), *teacher.grid(scale)],
        num_classes=teacher.num_classes,
        classes=teacher.classes,
        image_classes=kept[0],
    )
    manifest.claim(output, shard[0])
    result = LabellingResult(removed=remove_damaged_parts(output, manifest))
    batches = _in_batches(images, batch_size)[shard[0] :: shard[1]]
    total, writer = sum(map(len, batches)), PartWriter(output, manifest, shard[0])
    progress(0, total)
    try:
        dataset = _ImageBatches(folder, batches, scale, MapStore(output, manifest))
        for batch in DataLoader(dataset, batch_size=None, num_workers=workers):
            _write_maps(teacher, batch, kept, writer, result.stats)
            result.written += len(batch.loaded)
            result.skipped += batch.done
            result.unreadable += batch.unreadable
            progress(result.skipped + result.written + len(result.unreadable), total)
    finally:
        writer.save()
    return result


def _write_maps(
    teacher: Teacher, batch: _Batch, kept: Sequence[int], writer: PartWriter, stats: PredictionStats
) -> None:
    if batch.pixels is None:
        return
    scores, ids = reduce_logits(teacher.logits(batch.pixels), *kept)
    scores, ids = scores.half().cpu(), ids.cpu()
    whole = torch.zeros(len(ids), teacher.num_classes)
    whole.scatter_add_(1, ids.flatten(1), scores.float().flatten(1) / ids[0, 0].numel())
    probabilities = whole.softmax(1).numpy()
    for place, (name, keys) in batch.loaded.items():
        require_finite(scores[place], name)
        writer.add(keys, scores[place].numpy(), ids[place].numpy())
        stats.add(probabilities[place], teacher.class_of(name))


def trial_images(images: list[str]) -> list[str]:
    """Return evenly spaced images of the sorted list, so that many classes are among them."""
    count = min(_TRIAL_IMAGES, len(images))
    return [images[place * len(images) // count] for place in range(count)]


def choose_scale(teacher: Teacher, trial: Callable[[Scale], PredictionStats]) -> Scale:
    """Return the largest (width, height) at which the teacher keeps its strength.

    A larger size gives a finer map, but the teacher's probabilities may go flat. ``trial`` runs the
    teacher at one size. A weak teacher keeps its training size.
    """
    chosen, strength = teacher.scale, trial(teacher.scale).strength()
    if strength >= MIN_STRENGTH:
        for scale in _larger_scales(teacher):
            if trial(scale).strength() < _MIN_RELATIVE_STRENGTH * strength:
                break
            chosen = scale
    return chosen


def _larger_scales(teacher: Teacher) -> Iterator[Scale]:
    """Yield larger sizes that the teacher accepts, in whole cells, until the map is fine enough."""
    rows, cols = grid = teacher.grid(teacher.scale)
    width, height = teacher.scale
    across, down = round(width / cols), round(height / rows)
    for factor in _SIZE_FACTORS:
        if min(grid) >= _ENOUGH_CELLS:
            return
        scale = round(cols * factor) * across, round(rows * factor) * down
        try:
            finer = teacher.grid(scale)
        except InputError:  # The model takes only one input size.
            return
        if finer != grid:
            yield scale
        grid = finer
