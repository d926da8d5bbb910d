"""Keeps a model's data preprocessor from undoing the scales that a sampler plans."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from mmbatch.context import Scale, Training
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name, has_role


def fit_preprocessor(model: nn.Module, scales: Iterable[Sequence[int]]) -> None:
    """See that ``model`` trains at the planned sizes, or raise. It may be called again.

    Padding to a fixed size is turned off. What else changes the size is an error: now if the
    preprocessor's settings show it, and otherwise at the first such batch.

    Args:
        model: The model, bare or wrapped.
        scales: The plan's (width, height) pairs, before any grouping. With none, nothing is done.
    """
    planned = {(int(width), int(height)) for width, height in scales}
    owner = next((part for part in model.modules() if hasattr(part, 'data_preprocessor')), None)
    if not planned or owner is None:
        return
    preprocessor = owner.get_submodule('data_preprocessor')
    resizes = any(getattr(part, 'takes_planned_scale', False) for part in model.modules())
    for part in preprocessor.modules():
        if has_role(part, 'batch_resizers') and not hasattr(part, 'takes_planned_scale'):
            raise InputError(
                f"The host's {type(part).__name__} would replace the scales that MultiScaleSampler "
                "plans. Remove it from batch_augments, or use 'mmbatch.BatchSyncRandomResize'."
            )
        _stop_fixed_padding(part)
        if not resizes:
            _check_divisor(part, planned)
    if not hasattr(preprocessor, 'planned_scales'):
        preprocessor.register_forward_hook(_check_batch, with_kwargs=True)
    vars(preprocessor)['planned_scales'] = planned


def _stop_fixed_padding(part: nn.Module) -> None:
    settings = vars(part)
    if has_class_name(part, 'SegDataPreProcessor') and settings['size'] is not None:
        settings.update(size=None, size_divisor=1)
    for pad in part.modules() if 'pad_mask' in settings else ():
        if pad is not part and has_class_name(pad, 'BatchFixedSizePad'):
            theirs = vars(pad)
            theirs['size'] = (0, 0)
            # The preprocessor now pads the masks, which must still cover a batch of unequal images.
            for flag, value in (('pad_mask', 'mask_pad_value'), ('pad_seg', 'seg_pad_value')):
                if theirs[flag]:
                    settings.update({flag: True, value: theirs[value]})


def _check_divisor(part: nn.Module, planned: set[Scale]) -> None:
    for name in ('pad_size_divisor', 'size_divisor'):
        divisor = getattr(part, name, None) or 1
        if odd := [scale for scale in planned if scale[0] % divisor or scale[1] % divisor]:
            raise InputError(
                f'{type(part).__name__} has {name}={divisor}, so it would pad the planned scale '
                f'{min(odd)}. Plan sides that are multiples of {divisor}: give MultiScaleSampler '
                f'divided_factor={divisor}.'
            )


def _check_batch(
    preprocessor: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], output: object
) -> None:
    training = args[1] if len(args) > 1 else kwargs.get('training')
    inputs = output.get('inputs') if isinstance(output, Mapping) else None
    if training and isinstance(inputs, Tensor) and inputs.ndim == 4:
        scale = (int(inputs.shape[3]), int(inputs.shape[2]))
        own = Training.current and Training.current.step.scale
        if scale not in ([own] if own else vars(preprocessor)['planned_scales']):
            raise InputError(
                f'The model got a batch of {scale[0]}×{scale[1]} (w×h), which MultiScaleSampler '
                'did not plan. Remove the Pad, crop or resize that follows the resize to the '
                'planned scale, in the pipeline or in the data preprocessor.'
            )
