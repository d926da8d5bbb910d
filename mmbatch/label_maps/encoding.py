"""Chooses which of a teacher's logits a map of format 2 keeps, and encodes them as bytes.

A crop's target is the softmax of its cells' mean logits. The classes that matter to the whole image
are therefore kept in every cell, even where they are low. Each cell then adds a few of its own most
likely classes.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mmbatch.label_maps.manifest import Manifest

IMAGE_CLASSES = 12
#: All classes that a cell leaves out share one logit. This weight says how closely that logit
#: follows the cell. 1 would be right for single cells but not for crops, and 0 the reverse.
_CELL_WEIGHT = 0.2


def kept_classes(num_classes: int, top_k: int) -> tuple[int, int]:
    """Return how many classes a map keeps for the image, and how many more for each cell."""
    # A class that is kept for one cell takes twice the room, as it needs an id beside its score.
    return (num_classes, 0) if num_classes <= IMAGE_CLASSES + 2 * top_k else (IMAGE_CLASSES, top_k)


def reduce_logits(logits: Tensor, image_classes: int, cell_classes: int) -> tuple[Tensor, Tensor]:
    """Reduce (B, C, H, W) logits to the scores and class ids to store, both (B, k, H, W).

    The scores are shifted so that 0 stands for each class that a cell leaves out.
    """
    logits = logits.float()
    _, count, rows, cols = logits.shape
    if image_classes == count:
        ids = torch.arange(count, device=logits.device)[:, None, None].expand_as(logits)
        return logits - logits.mean(1, keepdim=True), ids
    whole = logits.mean((2, 3), keepdim=True)
    crops = functional.avg_pool2d(logits, (rows // 2 + 1, cols // 2 + 1), stride=1)
    probabilities = whole.softmax(1) + crops.softmax(1).mean((2, 3), keepdim=True)
    chosen = probabilities.topk(image_classes, dim=1).indices
    shared = chosen.expand(-1, -1, rows, cols)
    others = logits.scatter(1, shared, -torch.inf)
    cell_ids = others.topk(cell_classes, dim=1).indices
    # The mean of ``rest`` is the logit that gives the other classes their share of the whole image.
    level = whole.scatter(1, chosen, -torch.inf).logsumexp(1, keepdim=True)
    level = level - math.log(count - image_classes)
    typical = logits.scatter(1, shared, 0).sum(1, keepdim=True) / (count - image_classes)
    offset = typical.lerp(others.scatter(1, cell_ids, -torch.inf).logsumexp(1, True), _CELL_WEIGHT)
    rest = level + offset - offset.mean((2, 3), keepdim=True)
    ids = torch.cat([shared, cell_ids], 1)
    return logits.gather(1, ids) - rest, ids


class MapCodec:
    """Converts a folder's maps to records of a fixed length, and back."""

    def __init__(self, manifest: Manifest) -> None:
        _, depth, rows, cols = self.shape = manifest.map_shape
        self.shared = manifest.image_classes
        ids = '<u2' if manifest.num_classes <= 2**16 else '<u4'
        self.record = np.dtype(
            [
                ('scores', '<f2', (depth, rows, cols)),
                ('image_classes', ids, (self.shared, 1, 1)),
                ('cell_classes', ids, (depth - self.shared, rows, cols)),
            ]
        )

    def pack(self, scores: np.ndarray, ids: np.ndarray) -> bytes:
        """Return the record of one map. ``scores`` and ``ids`` are (k, H, W)."""
        fields = scores, ids[: self.shared, :1, :1], ids[self.shared :]
        return np.array(fields, self.record).tobytes()

    def unpack(self, data: np.ndarray) -> np.ndarray:
        """Return the scores and class ids in a record, as (2, k, H, W) float32."""
        record = np.frombuffer(data, self.record)
        label_map = np.empty(self.shape, np.float32)
        label_map[0] = record['scores']
        label_map[1, : self.shared] = record['image_classes']
        label_map[1, self.shared :] = record['cell_classes']
        return label_map
