"""Keeps labels from being smoothed both by our mixing and by a host's loss."""

from functools import partial

from torch import nn

from mmbatch.errors import InputError
from mmbatch.hosts import has_role
from mmbatch.ops.mixing.mixer import Mixer


def smooth_once(model: nn.Module, *mixers: object) -> None:
    """If the model's loss smooths labels, turn off the mixing's default smoothing, or raise.

    Args:
        model: The model, bare or wrapped. Its batch augments are found.
        mixers: What else may mix its batches: the loader's ``collate_fn``, before workers copy it.
    """
    parts = list(model.modules())
    losses = (part for part in parts if has_role(part, 'smoothing_losses'))
    if (loss := next((one for one in losses if one.label_smooth_val), None)) is None:
        return
    # mmpretrain holds its augments in an object that is not a module.
    held = [getattr(getattr(part, 'batch_augments', None), 'augments', ()) for part in parts]
    for mixer in (*mixers, *parts, *(augment for group in held for augment in group)):
        given = None
        if isinstance(mixer, Mixer):
            given = mixer.label_smoothing = mixer.given_smoothing or 0
        elif (
            isinstance(mixer, partial)
            and getattr(mixer.func, '__name__', '') == 'token_label_collate'
        ):
            given = mixer.keywords['label_smoothing'] = mixer.keywords.get('label_smoothing') or 0
        if given:
            raise InputError(
                f'The labels would be smoothed twice: by the mixing, with label_smoothing={given}, '
                f'and by {type(loss).__name__}. Leave label_smoothing out, or use '
                'CrossEntropyLoss with use_soft=True.'
            )
