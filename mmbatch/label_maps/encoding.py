"""What a map of format 2 keeps of a teacher's logits, and its bytes.

A crop's opinion is the softmax of its cells' mean logits. So the classes that matter to the image
are kept in every cell, also where they are low, and each cell adds its own likeliest few.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mmbatch.label_maps.manifest import Manifest

IMAGE_CLASSES = 12
#: How far the logit of the classes that are left out follows a cell's own. At 1 it would be right
#: for single cells but not for crops, and at 0 the reverse.
_CELL_WEIGHT = 0.2


def kept_classes(num_classes: int, top_k: int) -> tuple[int, int]:
    """How many classes a map keeps for the image, and how many more for each cell."""
    # A cell's own class takes an id as well as a score.
    return (num_classes, 0) if num_classes <= IMAGE_CLASSES + 2 * top_k else (IMAGE_CLASSES, top_k)


def reduce_logits(logits: Tensor, image_classes: int, cell_classes: int) -> tuple[Tensor, Tensor]:
    """The scores and class ids, both (B, k, H, W), to keep of (B, C, H, W) logits.

    The scores are shifted so that 0 stands for each class that a cell leaves out.
    """
    logits = logits.float()
    _, count, rows, cols = logits.shape
    if image_classes == count:
        ids = torch.arange(count, device=logits.device)[:, None, None].expand_as(logits)
        return logits - logits.mean(1, keepdim=True), ids
    whole = logits.mean((2, 3), keepdim=True)
    crops = functional.avg_pool2d(logits, (rows // 2 + 1, cols // 2 + 1), stride=1)
    chances = whole.softmax(1) + crops.softmax(1).mean((2, 3), keepdim=True)
    chosen = chances.topk(image_classes, dim=1).indices
    shared = chosen.expand(-1, -1, rows, cols)
    others = logits.scatter(1, shared, -torch.inf)
    own = others.topk(cell_classes, dim=1).indices
    # On average it is the logit that gives the other classes their share of the whole image.
    level = whole.scatter(1, chosen, -torch.inf).logsumexp(1, keepdim=True)
    level = level - math.log(count - image_classes)
    typical = logits.scatter(1, shared, 0).sum(1, keepdim=True) / (count - image_classes)
    relief = typical.lerp(others.scatter(1, own, -torch.inf).logsumexp(1, True), _CELL_WEIGHT)
    rest = level + relief - relief.mean((2, 3), keepdim=True)
    ids = torch.cat([shared, own], 1)
    return logits.gather(1, ids) - rest, ids


class MapBytes:
    """Turns a folder's maps into records of one length, and back."""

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
        """Both are (k, H, W)."""
        fields = scores, ids[: self.shared, :1, :1], ids[self.shared :]
        return np.array(fields, self.record).tobytes()

    def unpack(self, data: np.ndarray) -> np.ndarray:
        """The (2, k, H, W) float32 scores and class ids in a record's bytes."""
        record = np.frombuffer(data, self.record)
        label_map = np.empty(self.shape, np.float32)
        label_map[0] = record['scores']
        label_map[1, : self.shared] = record['image_classes']
        label_map[1, self.shared :] = record['cell_classes']
        return label_map
