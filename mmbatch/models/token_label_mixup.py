"""Mixup and CutMix in the training step, with labels or label maps."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mmbatch.errors import InputError
from mmbatch.hosts.call_stack import calling_runner
from mmbatch.hosts.mmengine.structures import class_target
from mmbatch.models.label_smoothing import smooth_once
from mmbatch.ops.checks import Size, describe
from mmbatch.ops.eager import uncompiled
from mmbatch.ops.mixing.draw import MixDraw
from mmbatch.ops.mixing.images import mix_batch
from mmbatch.ops.mixing.mixer import Mixer
from mmbatch.ops.tokens.label_maps import stack_arrays
from mmbatch.plan.hashing import make_key
from mmbatch.registry import MODELS, TRANSFORMS
from mmbatch.samplers.seed import StepReader

_ELSEWHERE = (
    "It mixes whole batches, so it can't be a step of a dataset's pipeline. Put it in the data "
    "preprocessor or in mmpretrain's train_cfg.augments, or mix in the workers with "
    "collate_fn=dict(type='mmbatch.token_label_collate')."
)


@MODELS.register_module()
@TRANSFORMS.register_module()
class TokenLabelMixup(Mixer, nn.Module):
    """Mixes sample i of B with sample B − 1 − i, and builds the targets of the result.

    It takes the arguments of ``Mixer``. Draws are a function of the seed, the rank and the
    iteration. In eval mode, or with ``mixup_enabled`` set to False, it only builds targets.
    """

    target_of = staticmethod(class_target)

    def _finish_init(self) -> None:
        if self.rule.mode == 'half':
            raise InputError(
                "mode='half' drops samples, which only FastCollateTokenLabelMixup can do. "
                "Use 'batch', 'pair' or 'elem'."
            )
        self._steps = StepReader(self.seed)
        self._is_new = True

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
        mix = self._draw_next(inputs)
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

    def _draw_next(self, inputs: object) -> MixDraw:
        if not isinstance(inputs, Tensor) or inputs.ndim != 4 or not inputs.numel():
            raise InputError(
                f'TokenLabelMixup needs a tensor of images (B, channels, H, W), but got '
                f'{describe(inputs)}. {_ELSEWHERE}'
            )
        key = None
        if self.training:
            # MMEngine's own loops tell it nothing, nor does a hook that switches it in mid-run.
            if self._is_new and (runner := calling_runner()) is not None:
                smooth_once(runner.model, self)
            self._is_new = False
            step = self._steps.read()
            key = make_key(step.seed, 'mix', step.rank, step.iteration)
        return self.draw(key, len(inputs), inputs)


def _read_batch(batch: Mapping[str, Any]) -> tuple[Tensor, object]:
    images, targets = batch.get('inputs'), batch.get('targets', batch.get('data_samples'))
    if images is None or targets is None:
        raise InputError(
            "TokenLabelMixup needs a batch with 'inputs' and either 'targets' or 'data_samples', "
            f'but got the keys {list(batch)}. {_ELSEWHERE}'
        )
    return stack_arrays('images', images) if isinstance(images, (list, tuple)) else images, targets
