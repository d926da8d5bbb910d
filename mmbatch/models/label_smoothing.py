"""Prevents labels from being smoothed twice: by mmbatch's mixing and by a host's loss."""

from functools import partial

from torch import nn

from mmbatch.errors import InputError
from mmbatch.hosts import has_role
from mmbatch.ops.mixing.mixer import Mixer


def prevent_double_smoothing(model: nn.Module, *mixers: object) -> None:
    """If the model's loss smooths labels, turn off the default label smoothing of the mixing.

    It raises if the user set ``label_smoothing`` on the mixing as well.

    Args:
        model: The model, which may be wrapped. Its batch augments are found automatically.
        mixers: Other objects that may mix its batches, such as the loader's ``collate_fn``. Pass
            that before the workers copy it.
    """
    modules = list(model.modules())
    losses = [m for m in modules if has_role(m, 'smoothing_losses') and m.label_smooth_val]
    if not losses:
        return
    # mmpretrain keeps its augments in an object that is not a module.
    augment_lists = [getattr(getattr(m, 'batch_augments', None), 'augments', ()) for m in modules]
    for mixer in (*mixers, *modules, *(augment for group in augment_lists for augment in group)):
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
                f'and by {type(losses[0]).__name__}. Leave label_smoothing out, or use '
                'CrossEntropyLoss with use_soft=True.'
            )
