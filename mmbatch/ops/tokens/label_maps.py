"""Label maps, and the stacking of samples' targets into a batch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.errors import InputError, InputTypeError
from mmbatch.ops.checks import describe
from mmbatch.ops.devices import at_least_float32, move

# A crop's far edge, summed in float16, can pass 1 by this much.
_BOX_SLACK = 2e-3


class LabelMaps(NamedTuple):
    """A batch of label maps: a teacher's class scores for each region of B images.

    Label maps come from "Re-labeling ImageNet" (Yun et al. 2021). Each map is a grid over the whole
    original image, and its box says which part of the image the model's input shows.
    ``TokenLabelMixup`` pools the maps into targets. For a single sample, leave out the B axis.

    Args:
        scores: (B, k, H, W) logits of the k classes that each cell lists. A class that a cell
            doesn't list has the logit 0, and a class that it lists twice has the sum.
        classes: (B, k, H, W) class ids, or None if ``scores`` is (B, C, H, W) with every class.
        boxes: (B, 4), each crop's x1, y1, x2, y2 as fractions of the map's width and height.
        labels: (B,) true class ids.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> scores, classes = torch.ones(2, 4, 4), torch.zeros(2, 4, 4, dtype=torch.int64)
        >>> left_half = torch.tensor([0, 0, 0.5, 1])
        >>> samples = [mmbatch.LabelMaps(scores, classes, left_half, label) for label in (3, 7)]
        >>> batch = mmbatch.LabelMaps.stack(samples)
        >>> tuple(batch.scores.shape), batch.labels.tolist()
        ((2, 2, 4, 4), [3, 7])
    """

    scores: Tensor | np.ndarray
    classes: Tensor | np.ndarray | None
    boxes: Tensor | np.ndarray | Sequence[float]
    labels: Tensor | np.ndarray | int

    @classmethod
    def stack(cls, samples: Sequence['LabelMaps']) -> 'LabelMaps':
        """Stack single samples into a batch. They may differ in k, H and W."""
        scores, classes, boxes, labels = zip(*samples, strict=True)
        dense = classes[0] is None
        for score, ids in zip(scores, classes, strict=True):
            if np.ndim(score) != 3 or not (ids is None if dense else np.shape(ids) == score.shape):
                raise InputError(
                    "A sample's label map needs scores and classes of one shape (k, H, W), but "
                    f'got {describe(score)} and {describe(ids)}.'
                )
        crops = stack_arrays('boxes', boxes)
        shapes = [tuple(score.shape) for score in scores]
        if len(set(shapes)) > 1:
            depth, height, width = map(max, zip(*shapes, strict=True))
            crops = boxes_in_cells(crops, [shape[1:] for shape in shapes]).double()
            crops /= crops.new_tensor([width, height] * 2)
            scores = tuple(_pad(one, 0 if dense else depth, height, width) for one in scores)
            classes = classes if dense else tuple(_pad(i, depth, height, width) for i in classes)
        ids = None if dense else stack_arrays('classes', classes)
        return cls(stack_arrays('scores', scores), ids, crops, _stack_labels(labels))

    @classmethod
    def unpack(cls, packed: Tensor) -> 'LabelMaps':
        """Read LV-ViT's (B, 3, k, H, W) tensor, whose third plane holds the crop and the label."""
        if packed.shape[1] != 3 or packed.shape[4] < 6:
            raise InputError(
                'Packed label maps must be (B, 3, k, H, W) with W of 6 or more, to hold the crop '
                f'and the label, but got {describe(packed)}. mmbatch.LabelMaps takes any size.'
            )
        top, left, height, width = at_least_float32(packed[:, 2, 0, 0, :4]).unbind(1)
        boxes = torch.stack([left, top, left + width, top + height], 1)
        return cls(packed[:, 0], packed[:, 1], boxes, packed[:, 2, 0, 0, 5])


def stack_targets(targets: Sequence[Any]) -> Tensor | LabelMaps:
    """Stack labels, soft labels, packed maps, ``LabelMaps``, or data samples that have maps."""
    if set(map(type, targets)) == {int}:
        return _stack_labels(targets)
    targets = [getattr(target, 'label_maps', target) for target in targets]
    maps = [isinstance(target, LabelMaps) for target in targets]
    if all(maps):
        return LabelMaps.stack(targets)
    if any(maps):
        raise InputError(
            f'Sample {maps.index(False)} of the batch has no label map, but others have. '
            'Load label maps in the pipeline of every source.'
        )
    return stack_arrays('targets', targets) if np.ndim(targets[0]) else _stack_labels(targets)


def boxes_in_cells(boxes: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """Convert (B, 4) boxes from fractions to cells. Boxes on the CPU are also checked.

    ``shapes`` has each map's (H, W), or one (H, W) for all maps.
    """
    if boxes.shape[1:] != (4,):
        raise InputError(f'Crop boxes must be (B, 4), but got {describe(boxes)}.')
    boxes = at_least_float32(boxes.detach())
    if boxes.is_cpu:
        values = boxes.numpy()
        valid = (abs(values - 0.5) <= 0.5 + _BOX_SLACK).all(1)
        valid &= (values[:, :2] < values[:, 2:]).all(1)
        if not valid.all():
            raise InputError(
                'A crop box must be x1, y1, x2, y2 from 0 to 1, with x1 < x2 and y1 < y2, but got '
                f'{values[~valid][0].tolist()}. Divide pixels by the size of the whole image.'
            )
    sizes = torch.tensor([[width, height] * 2 for height, width in shapes], dtype=boxes.dtype)
    return (boxes.clamp(0, 1) * move(sizes, boxes.device)).float()


def as_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in 'biuf':
        raise InputTypeError(f'{name} must be numbers, but got {value!r:.80}.')
    # torch has no wide unsigned types, and takes no mirrored or read-only array.
    wide = array.dtype.kind == 'u' and array.itemsize > 1
    return torch.from_numpy(np.require(array, np.int64 if wide else array.dtype, ['C', 'W']))


def stack_arrays(name: str, values: Sequence[Any]) -> Tensor:
    # One call for a list of arrays, as turning each into a tensor costs more than the copy.
    are_arrays = set(map(type, values)) == {np.ndarray}
    parts = values if are_arrays else [as_tensor(name, value) for value in values]
    if len(shapes := list(dict.fromkeys(tuple(part.shape) for part in parts))) > 1:
        raise InputError(
            f'The {name} of a batch must have one shape, but got {shapes[0]} and {shapes[1]}.'
        )
    return as_tensor(name, np.array(parts)) if are_arrays else torch.stack(list(parts))


def _stack_labels(labels: Sequence[object]) -> Tensor:
    if all(issubclass(klass, (int, np.signedinteger)) for klass in set(map(type, labels))):
        return torch.from_numpy(np.array(labels, np.int64))
    return stack_arrays('labels', [as_tensor('labels', label).squeeze() for label in labels])


def _pad(plane: object, depth: int, height: int, width: int) -> Tensor:
    """Repeat the last row and column, as RoIAlign does at an edge, and add scores of 0."""
    tensor = as_tensor('label maps', plane)
    rows = torch.arange(height).clamp(max=tensor.shape[1] - 1)
    columns = torch.arange(width).clamp(max=tensor.shape[2] - 1)
    filler = tensor.new_zeros(max(depth - len(tensor), 0), height, width)
    return torch.cat([tensor[:, rows[:, None], columns], filler])
