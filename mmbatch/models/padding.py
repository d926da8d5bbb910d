"""Stops a model's data preprocessor from changing the scales that a sampler plans."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from mmbatch.context import Scale
from mmbatch.errors import InputError
from mmbatch.hosts import has_class_name, has_role
from mmbatch.loading.loader import active_loader


def fit_preprocessor(model: nn.Module, scales: Iterable[Sequence[int]]) -> None:
    """Make sure that ``model`` trains at the planned scales. Calling it again is safe.

    It turns off any padding to a fixed size. Any other change of the size raises an error: at once
    if the preprocessor's settings show the change, and otherwise at the first such batch.

    Args:
        model: The model, which may be wrapped.
        scales: The planned (width, height) pairs, before grouping by aspect ratio. If there are
            none, nothing is done.
    """
    planned = {(int(width), int(height)) for width, height in scales}
    owner = next((m for m in model.modules() if hasattr(m, 'data_preprocessor')), None)
    if not planned or owner is None:
        return
    preprocessor = owner.get_submodule('data_preprocessor')
    resizes = any(getattr(module, 'takes_planned_scale', False) for module in model.modules())
    for module in preprocessor.modules():
        if has_role(module, 'batch_resizers') and not hasattr(module, 'takes_planned_scale'):
            raise InputError(
                f"The host's {type(module).__name__} would replace the scales that "
                'MultiScaleSampler plans. Remove it from batch_augments, or use '
                "'mmbatch.BatchSyncRandomResize'."
            )
        _stop_fixed_padding(module)
        if not resizes:
            _check_divisor(module, planned)
    if not hasattr(preprocessor, 'planned_scales'):
        preprocessor.register_forward_hook(_check_batch, with_kwargs=True)
    vars(preprocessor)['planned_scales'] = planned


def _stop_fixed_padding(module: nn.Module) -> None:
    settings = vars(module)
    if has_class_name(module, 'SegDataPreProcessor') and settings['size'] is not None:
        settings.update(size=None, size_divisor=1)
    for pad in module.modules() if 'pad_mask' in settings else ():
        if pad is not module and has_class_name(pad, 'BatchFixedSizePad'):
            pad_settings = vars(pad)
            pad_settings['size'] = (0, 0)
            # The preprocessor now pads the masks, which must still cover a batch of unequal images.
            for flag, value in (('pad_mask', 'mask_pad_value'), ('pad_seg', 'seg_pad_value')):
                if pad_settings[flag]:
                    settings.update({flag: True, value: pad_settings[value]})


def _check_divisor(module: nn.Module, planned: set[Scale]) -> None:
    for name in ('pad_size_divisor', 'size_divisor'):
        divisor = getattr(module, name, None) or 1
        if indivisible := [scale for scale in planned if scale[0] % divisor or scale[1] % divisor]:
            raise InputError(
                f'{type(module).__name__} has {name}={divisor}, so it would pad the planned scale '
                f'{min(indivisible)}. Plan sides that are multiples of {divisor}: give '
                f'MultiScaleSampler divided_factor={divisor}.'
            )


def _check_batch(
    preprocessor: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], output: object
) -> None:
    training = args[1] if len(args) > 1 else kwargs.get('training')
    inputs = output.get('inputs') if isinstance(output, Mapping) else None
    if training and isinstance(inputs, Tensor) and inputs.ndim == 4:
        scale = (int(inputs.shape[3]), int(inputs.shape[2]))
        loader = active_loader()
        batch_scale = loader.batch_info.step.scale if loader and loader.batch_info else None
        if scale not in ([batch_scale] if batch_scale else vars(preprocessor)['planned_scales']):
            raise InputError(
                f'The model got a batch of {scale[0]}×{scale[1]} (w×h), which MultiScaleSampler '
                'did not plan. Remove the Pad, crop or resize that follows the resize to the '
                'planned scale, in the pipeline or in the data preprocessor.'
            )
