"""Takes classes out of a detector's logits, so that a loss gives them no gradient.

Each ``mask`` broadcasts to the class logits, and is True for a class that is taken out. ``dim`` is
the axis of the classes. No function waits for the device, and all take float16.
"""

import torch
from torch import Tensor

from mmbatch.ops.devices import at_least_float32

_SIGMOID_SHIFT, _SIGMOID_OFF, _SOFTMAX_OFF, _TINY = 1024.0, -20.0, -1e4, 1e-12


def mask_sigmoid(logits: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Give the masked classes a score of 0, for a head with a sigmoid for each class.

    Their logits are shifted and not replaced, so that ``unmask_objects`` can find and restore them
    after the head has reordered its rows. The result is float32, which keeps enough digits for it.
    """
    return at_least_float32(logits) - _SIGMOID_SHIFT * mask


def unmask_objects(logits: Tensor, labels: Tensor) -> Tensor:
    """Undo ``mask_sigmoid`` in the rows of (N, classes) whose label is not the background's.

    An object with a label is known not to be of another class. If the loss never said so, the model
    would give each object a second box for every class that the object's source doesn't label.
    """
    is_object = (labels >= 0) & (labels < logits.shape[1])
    # A constant, because a focal loss with a power below 1 has no gradient at a score of 0.
    restored = torch.where(is_object[:, None], logits + _SIGMOID_SHIFT, _SIGMOID_OFF)
    return torch.where(logits < -_SIGMOID_SHIFT / 2, restored, logits)


def mask_softmax(logits: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Add the masked classes' probability to that of the background, which is the last logit."""
    classes, background = at_least_float32(logits).split([logits.shape[dim] - 1, 1], dim)
    joined = torch.cat([classes.detach().masked_fill(~mask, -torch.inf), background], dim)
    masked = [classes.masked_fill(mask, _SOFTMAX_OFF), joined.logsumexp(dim, keepdim=True)]
    return torch.cat(masked, dim).to(logits.dtype)


def mask_objectness(objectness: Tensor, logits: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Multiply the probability of an object by the unmasked classes' part of the class scores."""
    scores = at_least_float32(logits.detach()).sigmoid()
    kept = scores.masked_fill(mask, 0).sum(dim, keepdim=True) + _TINY
    masked = scores.masked_fill(~mask, 0).sum(dim, keepdim=True)
    part, rest = kept / (kept + masked), masked / (kept + masked)
    # This is logit(sigmoid(objectness) * part), in a form that can't overflow.
    result = part.log() - torch.logaddexp(rest.log(), -at_least_float32(objectness))
    return result.to(objectness.dtype)
