"""Making a folder of label maps."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mmbatch.engine.teacher import Teacher, require_finite
from mmbatch.errors import InputError
from mmbatch.label_maps.encoding import kept_classes, reduce_logits
from mmbatch.label_maps.image_keys import ImageKeys, stamp_key
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.opinions import Opinions
from mmbatch.label_maps.parts import PartWriter, remove_damaged_parts
from mmbatch.label_maps.store import MapStore
from mmbatch.ops.resizing.image import resize_image
from mmbatch.storage.image_files import walk_images
from mmbatch.storage.images import channels_first, read_image


@dataclass
class Outcome:
    """What a run did.

    Attributes:
        written, skipped: How many maps it made, and how many it found done.
        unreadable: Why each image that has no map has none.
        removed: The damaged files of maps that it deleted.
        opinions: Those of the new maps, as they are stored.
    """

    written: int = 0
    skipped: int = 0
    unreadable: list[str] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    opinions: Opinions = field(default_factory=Opinions)


def find_images(folder: str) -> list[str]:
    """The images to label, as paths relative to ``folder``."""
    if not os.path.isdir(folder):
        raise InputError(f'The image folder {folder} does not exist.')
    if not (images := list(walk_images(folder))):
        raise InputError(f'{folder} holds no image (JPEG, PNG, BMP, WebP, TIFF or PPM).')
    return images


class _Batch(NamedTuple):
    """``loaded`` has the name and the keys of each place in ``pixels`` that holds an image."""

    pixels: Tensor | None
    loaded: dict[int, tuple[str, ImageKeys]]
    unreadable: list[str]
    done: int


@dataclass(eq=False)
class _Batches(Dataset):
    """Batches of stretched images, in which one that is done or unreadable is left black.

    An image keeps its batch and its place in it from run to run, as a kernel's rounding may
    depend on them.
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
                keys, img = ImageKeys.of(path, name), read_image(path, 2 * max(self.scale))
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

    def load(self, workers: int) -> Iterator[_Batch]:
        return iter(DataLoader(self, None, num_workers=workers))


def _in_batches(images: list[str], size: int) -> list[list[str]]:
    return [images[start : start + size] for start in range(0, len(images), size)]


def try_teacher(
    teacher: Teacher, folder: str, images: list[str], scale: tuple[int, int], batch_size: int
) -> Opinions:
    """The teacher's opinions of the readable ``images`` at ``scale``. Nothing is stored."""
    opinions = Opinions()
    for batch in _Batches(folder, _in_batches(images, batch_size), scale).load(0):
        if batch.pixels is not None:
            chances = teacher.logits(batch.pixels).mean((2, 3)).softmax(1).cpu().numpy()
            for place, (name, _) in batch.loaded.items():
                opinions.add(chances[place], teacher.class_of(name))
    return opinions


def label_images(
    teacher: Teacher,
    folder: str,
    images: list[str],
    output: Path,
    *,
    scale: tuple[int, int] | None = None,
    top_k: int = 5,
    batch_size: int = 16,
    workers: int = 0,
    shard: tuple[int, int] = (0, 1),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    """Make the maps that ``output`` lacks for the present content of ``images``.

    ``shard`` is (this process's number, the number of processes that share the work).
    """
    scale = scale or teacher.scale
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
    outcome = Outcome(removed=remove_damaged_parts(output, manifest))
    mine = _in_batches(images, batch_size)[shard[0] :: shard[1]]
    total, writer = sum(map(len, mine)), PartWriter(output, manifest, shard[0])
    progress(0, total)
    try:
        for batch in _Batches(folder, mine, scale, MapStore(output, manifest)).load(workers):
            if batch.pixels is not None:
                maps = reduce_logits(teacher.logits(batch.pixels), *kept)
                _store(teacher, batch, *maps, writer, outcome.opinions)
            outcome.written += len(batch.loaded)
            outcome.skipped += batch.done
            outcome.unreadable += batch.unreadable
            progress(outcome.skipped + outcome.written + len(outcome.unreadable), total)
    finally:
        writer.save()
    return outcome


def _store(
    teacher: Teacher,
    batch: _Batch,
    scores: Tensor,
    ids: Tensor,
    writer: PartWriter,
    opinions: Opinions,
) -> None:
    scores, ids = scores.half().cpu(), ids.cpu()
    whole = torch.zeros(len(ids), teacher.num_classes)
    whole.scatter_add_(1, ids.flatten(1), scores.float().flatten(1) / ids[0, 0].numel())
    chances = whole.softmax(1).numpy()
    for place, (name, keys) in batch.loaded.items():
        require_finite(scores[place], name)
        writer.add(keys, scores[place].numpy(), ids[place].numpy())
        opinions.add(chances[place], teacher.class_of(name))
