"""Making a folder of label maps."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from mmbatch.datasets.images import channels_first, read_image, walk_images
from mmbatch.datasets.typed_text import normal_name
from mmbatch.engine.teacher import Teacher
from mmbatch.errors import InputError
from mmbatch.label_maps.files import Manifest, encode_maps, map_name, map_names, write_map
from mmbatch.ops.resizing.image import resize_image


@dataclass
class Outcome:
    """How many maps a run wrote and found done, and why each unreadable image is.

    ``agreed`` has an entry for each new map whose folder is one of the teacher's classes: whether
    that class is the top one for the whole image.
    """

    written: int = 0
    skipped: int = 0
    unreadable: list[str] = field(default_factory=list)
    agreed: list[bool] = field(default_factory=list)


def find_images(folder: str) -> list[str]:
    """The images to label, as paths relative to ``folder``."""
    if not os.path.isdir(folder):
        raise InputError(f'The image folder {folder} does not exist.')
    if not (images := list(map_names(walk_images(folder)).values())):
        raise InputError(f'{folder} holds no image (JPEG, PNG, BMP, WebP, TIFF or PPM).')
    return images


class _Batches(Dataset):
    """Batches of stretched images, in which one that is done or unreadable is left black.

    An image keeps its batch and its place in it from run to run, as a kernel's rounding may
    depend on them.
    """

    def __init__(self, folder: str, batches: list[list[str | None]], scale: tuple[int, int]):
        self.folder, self.batches, self.scale = folder, batches, scale

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[int, str], list[str]]:
        batch = self.batches[index]
        pixels = torch.zeros(len(batch), 3, *self.scale[::-1], dtype=torch.uint8)
        loaded, unreadable = {}, []
        for place, name in enumerate(batch):
            if name is None:
                continue
            try:
                img = read_image(os.path.join(self.folder, name), 2 * max(self.scale))
            except InputError as error:
                unreadable.append(str(error))
                continue
            pixels[place] = channels_first(resize_image(img, self.scale, 'bicubic'))
            loaded[place] = name
        return pixels, loaded, unreadable


@torch.no_grad()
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
    """Write the maps of ``images`` that are missing or stale, on the teacher's device.

    ``shard`` is (this process's number, the number of processes that share the work).
    """
    model = teacher.model
    scale = scale or teacher.scale
    Manifest(
        teacher=teacher.name,
        weights_sha256=teacher.fingerprint(),
        scale=list(scale),
        map_shape=[2, min(top_k, model.num_classes), *teacher.grid(scale)],
        num_classes=model.num_classes,
        classes=teacher.classes,
    ).claim(output, shard[0])
    starts = range(0, len(images), batch_size)[shard[0] :: shard[1]]
    mine = [
        [
            None if _is_done(os.path.join(folder, name), output / map_name(name)) else name
            for name in images[start : start + batch_size]
        ]
        for start in starts
    ]
    total = sum(map(len, mine))
    outcome = Outcome(skipped=sum(batch.count(None) for batch in mine))
    batches = _Batches(folder, [batch for batch in mine if any(batch)], scale)
    ids = {name: place for place, name in enumerate(teacher.classes or ())}
    progress(outcome.skipped, total)
    for pixels, loaded, unreadable in DataLoader(batches, None, num_workers=workers):
        inputs = model.data_preprocessor({'inputs': pixels})['inputs']
        inputs = inputs.contiguous(memory_format=torch.channels_last)  # Quicker for CNNs.
        maps = encode_maps(model.dense_logits(inputs), top_k).cpu()
        tops = _top_classes(maps, model.num_classes)
        for place, name in loaded.items():
            if not maps[place].isfinite().all():
                raise InputError(
                    f'The teacher {teacher.name} gives scores that are not finite for {name}. Its '
                    'training has probably diverged: use an earlier checkpoint.'
                )
            write_map(output / map_name(name), maps[place])
            if (own := ids.get(normal_name(name.partition('/')[0]))) is not None:
                outcome.agreed.append(tops[place] == own)
        outcome.written += len(loaded)
        outcome.unreadable += unreadable
        progress(outcome.skipped + outcome.written + len(outcome.unreadable), total)
    return outcome


def _is_done(image: str, label_map: Path) -> bool:
    """An image that is newer than its map has been replaced or edited since."""
    try:
        return label_map.stat().st_mtime >= os.stat(image).st_mtime
    except OSError:
        return False


def _top_classes(maps: torch.Tensor, num_classes: int) -> list[int]:
    scores, classes = maps.float().flatten(2).unbind(1)
    totals = scores.new_zeros(len(maps), num_classes).scatter_add_(1, classes.long(), scores)
    return totals.argmax(1).tolist()
