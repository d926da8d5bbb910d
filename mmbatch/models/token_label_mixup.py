"""Mixup and CutMix in the training step, with labels or label maps."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mmbatch.context import current_runner
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import class_target
from mmbatch.loading.loader import PlannedLoader
from mmbatch.models.label_smoothing import prevent_double_smoothing
from mmbatch.models.step_reader import StepReader
from mmbatch.ops.checks import Size, describe
from mmbatch.ops.mixing.draw import MixDraw
from mmbatch.ops.mixing.images import mix_batch
from mmbatch.ops.mixing.mixer import Mixer
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.tokens.label_maps import stack_arrays
from mmbatch.plan.hashing import make_key
from mmbatch.registry import MODELS, TRANSFORMS

_USAGE_HINT = (
    "It mixes whole batches, so it can't be a transform in a dataset's pipeline. Put it in the "
    "data preprocessor or in mmpretrain's train_cfg.augments, or mix in the workers with "
    "collate_fn=dict(type='mmbatch.token_label_collate')."
)


@MODELS.register_module()
@TRANSFORMS.register_module()
class TokenLabelMixup(Mixer, nn.Module):
    """Applies Mixup or CutMix to a batch, and builds its class targets and token targets.

    See Zhang et al. 2018 for Mixup, Yun et al. 2019 for CutMix, and Jiang et al. 2021 for token
    labels. Sample i of B is mixed with sample B - 1 - i. The random draws are computed from the
    seed, the rank and the iteration, so a resumed run repeats them. In eval mode, or with
    ``mixup_enabled`` set to False, the module only builds the targets.

    The input is images (B, channels, H, W), which are changed in place, and their targets. Labels
    (B,) or (B, C) become soft labels (B, C). ``LabelMaps`` become ``TokenTargets``.

    Args:
        mixup_alpha: Mixup draws its weight λ from Beta(α, α). 0 turns Mixup off. Default: ``1.0``.
        cutmix_alpha: The same for CutMix. Default: ``0.0``.
        cutmix_minmax: The least and the greatest side of CutMix's patch, as fractions of the
            image's side. This replaces ``cutmix_alpha``. Default: ``None``.
        prob: The probability that a batch, a pair or a sample is mixed. Default: ``1.0``.
        switch_prob: The probability of CutMix when both are on. Default: ``0.5``.
        mode: Whether to draw once for the ``'batch'``, for each ``'pair'``, or for each sample
            (``'elem'``). Default: ``'batch'``.
        correct_lam: Whether to compute λ from the part of the patch that lies inside the image.
            Default: ``True``.
        label_smoothing: The probability that is spread over all classes. None means 0.1, or 0 if
            a host's loss smooths the labels itself. Default: ``None``.
        num_classes: The number of classes, C. Default: ``1000``.
        label_size: The token grid, as one number or (rows, columns). Default: ``1``.
        patch_size: The pixels in one token, as one number or (height, width). The grid then
            follows the size of the images, in place of ``label_size``. Default: ``None``.
        seed: The seed of the draws. None takes the loader's or the Runner's. Default: ``None``.
        loader: The ``PlannedLoader`` whose batches this module gets. You need it only if you
            iterate over several loaders at the same time. Default: ``None``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> mixup = mmbatch.TokenLabelMixup(cutmix_alpha=1.0, num_classes=10, seed=0)
        >>> images, targets = mixup(torch.rand(4, 3, 32, 32), torch.tensor([0, 1, 2, 3]))
        >>> targets.shape
        torch.Size([4, 10])
    """

    target_of = staticmethod(class_target)

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        cutmix_minmax: Sequence[float] | None = None,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        mode: str = 'batch',
        correct_lam: bool = True,
        label_smoothing: float | None = None,
        num_classes: int = 1000,
        label_size: Size = 1,
        *,
        patch_size: Size | None = None,
        seed: int | None = None,
        loader: PlannedLoader | None = None,
    ) -> None:
        draws = mixup_alpha, cutmix_alpha, cutmix_minmax, prob, switch_prob, mode, correct_lam
        super().__init__(
            *draws, label_smoothing, num_classes, label_size, patch_size=patch_size, seed=seed
        )
        if self.rule.mode == 'half':
            raise InputError(
                "mode='half' drops samples, which only FastCollateTokenLabelMixup can do. "
                "Use 'batch', 'pair' or 'elem'."
            )
        self._steps = StepReader(self.seed, loader)
        self._is_first_call = True

    @uncompiled
    def forward(self, inputs: Any, targets: object = None, label_size: Size | None = None) -> Any:
        """Mix ``inputs`` in place, and return them with their targets.

        Args:
            inputs: Images (B, channels, H, W). Or a collated batch, a dict of ``inputs`` and either
                ``targets`` or ``data_samples``: it comes back with the finished ``targets``.
            targets: Labels (B,), soft labels (B, C), ``LabelMaps``, LV-ViT's packed maps, or a list
                of samples' targets or of data samples.
            label_size: This call's token grid, an int or (rows, columns).
        """
        if isinstance(inputs, Mapping):
            images, targets = self.forward(*_read_batch(inputs), label_size)
            return {**inputs, 'inputs': images, 'targets': targets}
        mix = self._draw_next(inputs, targets)
        # Targets come first, so that images are untouched if the targets are refused.
        targets = self.build_targets(targets, mix, label_size)
        mix_batch(inputs, mix.blends)
        return inputs, targets

    @uncompiled
    def mix_images(self, inputs: Tensor) -> MixDraw:
        """Mix ``inputs`` in place. Give the result to ``build_targets`` once the grid is known."""
        mix = self._draw_next(inputs)
        mix_batch(inputs, mix.blends)
        return mix

    def _draw_next(self, inputs: object, targets: object = None) -> MixDraw:
        if not isinstance(inputs, Tensor) or inputs.ndim != 4 or not inputs.numel():
            raise InputError(
                f'TokenLabelMixup needs a tensor of images (B, channels, H, W), but got '
                f'{describe(inputs)}. {_USAGE_HINT}'
            )
        key = None
        if self.training:
            # mmbatch's loops check this at the start, but MMEngine's don't, and a hook may add
            # this module later.
            if self._is_first_call and (runner := current_runner()) is not None:
                prevent_double_smoothing(runner.model, self)
            self._is_first_call = False
            step, _, repeats = self._steps.read(targets)
            key = make_key(step.seed, 'mix', step.rank, step.iteration)
            key = make_key(key, repeats) if repeats else key
        return self.draw(key, len(inputs), inputs)


def _read_batch(batch: Mapping[str, Any]) -> tuple[Tensor, object]:
    images, targets = batch.get('inputs'), batch.get('targets', batch.get('data_samples'))
    if images is None or targets is None:
        raise InputError(
            "TokenLabelMixup needs a batch with 'inputs' and either 'targets' or 'data_samples', "
            f'but got the keys {list(batch)}. {_USAGE_HINT}'
        )
    return stack_arrays('images', images) if isinstance(images, (list, tuple)) else images, targets
