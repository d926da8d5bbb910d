"""Compares each operator on a device with its result on the CPU, for ``mmbatch doctor``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import CPU
from mmbatch.ops.devices import move
from mmbatch.ops.mixing.images import mix_batch
from mmbatch.ops.mixing.mixer import Mixer
from mmbatch.ops.resizing.image import MODES, resize_images, resize_nearest
from mmbatch.ops.roi.align import choose_backend, roi_align
from mmbatch.ops.roi.backends import candidates, why_unusable
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.ops.tokens.targets import TokenTargets, token_cross_entropy

#: Returns a seeded random tensor of a shape, on the device and in the dtype being checked.
TensorFactory = Callable[..., Tensor]
Operation = Callable[[TensorFactory], list[Tensor]]
#: The largest difference allowed, as a fraction of the largest value.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class DeviceCheck(NamedTuple):
    """The result for one operator. ``detail`` says which dtypes passed, or what went wrong."""

    name: str
    ok: bool
    detail: str


def check_device(device: str | torch.device) -> list[DeviceCheck]:
    """Compare mmbatch's operators on a device with their results on the CPU.

    The check covers resizing, mixing, token targets, the token loss and each RoIAlign back end that
    the device has. Values and gradients must be within 0.1% of the largest value in float32, 1% in
    float16 and 5% in bfloat16. A 16-bit dtype that the device lacks is skipped.

    Args:
        device: The device to check, such as ``'cuda:0'`` or ``'npu:0'``.

    Returns:
        A named tuple ``(name, ok, detail)`` for each operator. An operator that raises an error on
        the device gets ``ok=False``, with the error in ``detail``.

    Example:
        >>> from mmbatch.ops.device_check import check_device
        >>> results = check_device('cpu')
        >>> results[0].name, all(result.ok for result in results)
        ('resize', True)
    """
    device = torch.device(device)
    dtypes = [
        dtype for dtype in TOLERANCES if dtype == torch.float32 or _supports_dtype(device, dtype)
    ]
    checks = [_compare(name, run, run, device, dtypes) for name, run in OPERATIONS.items()]
    portable = partial(_roi_align, backend='matrix')
    for backend in candidates(device):
        # Only mmcv's and torchvision's kernels may be missing from a working installation.
        if backend in ('torch_npu', 'sparse', 'matrix') or why_unusable(backend, device) is None:
            run = partial(_roi_align, backend=backend)
            check = _compare(f'RoIAlign ({backend})', run, portable, device, dtypes)
            in_use = check.ok and backend == choose_backend(device).backend
            checks.append(check._replace(detail=check.detail + '; in use' * in_use))
    return checks


def tensor_factory(device: torch.device, dtype: torch.dtype) -> TensorFactory:
    generator = torch.Generator().manual_seed(0)

    def make(*shape: int) -> Tensor:
        # Sixteenths are exact in every dtype, so all start from the same values.
        values = torch.randint(-64, 64, shape, generator=generator) / 16
        return move(values.to(dtype), device)

    return make


def _supports_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        torch.ones(1, dtype=dtype).to(device).add(1)
    except (RuntimeError, TypeError):
        return False
    return True


def _compare(
    name: str,
    run: Operation,
    reference: Operation,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
) -> DeviceCheck:
    expected = reference(tensor_factory(CPU, torch.float32))
    labels = [str(dtype).removeprefix('torch.') for dtype in dtypes]
    for dtype, label in zip(dtypes, labels, strict=True):
        try:
            results = [
                result.detach().cpu().float() for result in run(tensor_factory(device, dtype))
            ]
        except Exception as error:  # A vendor's kernel can raise anything.
            reason = f'{type(error).__name__}: {error}'.splitlines()[0]
            return DeviceCheck(name, False, f'fails in {label}: {reason}')
        for result, wanted in zip(results, expected, strict=True):
            if result.shape != wanted.shape:
                shapes = f'{tuple(result.shape)} for {tuple(wanted.shape)}'
                return DeviceCheck(name, False, f'gives the shape {shapes} in {label}')
            gap = ((result - wanted).abs().max() / wanted.abs().max()).item()
            if not gap <= TOLERANCES[dtype]:
                return DeviceCheck(name, False, f'differs from the CPU by {gap:.1%} in {label}')
    return DeviceCheck(name, True, f'equals the CPU in {", ".join(labels)}')


def _resize(make: TensorFactory) -> list[Tensor]:
    images = make(2, 3, 12, 20)
    results = [resize_images(images, (16, 14), mode) for mode in MODES]
    return [*results, torch.as_tensor(resize_nearest(images, (7, 33)))]


def _mix(make: TensorFactory) -> list[Tensor]:
    results = []
    for mode, cutmix in (('batch', 0), ('batch', 1), ('elem', 0), ('elem', 0.5)):
        images = make(7, 3, 12, 20)
        mixer = Mixer(1, 1, switch_prob=cutmix, mode=mode, num_classes=5)
        mix = mixer.draw(1, len(images), images)
        mix_batch(images, mix.blends)
        results += [images, mixer.build_targets(torch.arange(7) % 5, mix)]
    return results  # type: ignore[return-value]


def _targets(make: TensorFactory, num_classes: int, dense: bool = False) -> TokenTargets:
    scores = make(3, num_classes if dense else 2, 6, 8)
    classes = None if dense else torch.arange(scores.numel()).view(scores.shape) % 11 % num_classes
    boxes = torch.tensor([[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.6], [0.5, 0.4, 0.55, 0.9]])
    mixer = Mixer(1, 1, mode='elem', num_classes=num_classes, label_size=(3, 4))
    mix = mixer.draw(1, 3, make(3, 1, 12, 20))
    return mixer.token_targets(LabelMaps(scores, classes, boxes, torch.arange(3)), mix)


def _token_targets(make: TensorFactory) -> list[Tensor]:
    return [_targets(make, *case).dense() for case in ((200,), (50,), (6,), (6, True))]


def _loss(make: TensorFactory) -> list[Tensor]:
    results = []
    for num_classes in (200, 6):
        targets, logits = _targets(make, num_classes), make(3, 12, num_classes).requires_grad_()
        loss = token_cross_entropy(logits, targets, targets.crops)
        results += [loss.detach(), *torch.autograd.grad(loss, logits)]
    return results


def _roi_align(make: TensorFactory, backend: str | None = None) -> list[Tensor]:
    rois = torch.tensor([[0, 1, 2, 17, 9], [1, -6, -3, 9.5, 31], [1, 7, 5, 7.6, 6.2]])
    results = []
    for aligned, samples in ((False, 2), (True, 2), (False, -1), (True, -1)):
        maps = make(2, 3, 7, 10).requires_grad_()
        pooled = roi_align(maps, rois, (2, 5), 0.5, samples, aligned, backend=backend)
        results += [pooled.detach(), *torch.autograd.grad(pooled, maps, make(*pooled.shape))]
    return results


OPERATIONS: dict[str, Operation] = {
    'resize': _resize,
    'mixing': _mix,
    'token targets': _token_targets,
    'token loss': _loss,
}
