"""Gives a pose model's loss and assigner the keypoints' sigmas, without a skeleton file."""

from collections.abc import Sequence

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from mmbatch.errors import check_number
from mmbatch.hosts import has_class_name
from mmbatch.registry import HOOKS


@HOOKS.register_module()
class KeypointSigmasHook(Hook):
    """Hook that sets the sigmas of mmpose's ``OKSLoss`` and ``PoseOKS`` before training.

    Those classes can read their sigmas only from a file, and the model's config would then need
    that file wherever it is loaded. ``--data`` sets their ``metainfo`` to None and adds this hook.

    Args:
        sigmas: For each keypoint, how far a prediction may miss, relative to the object's size.

    Example:
        >>> import torch
        >>> from mmbatch import KeypointSigmasHook
        >>> class OKSLoss(torch.nn.Linear):
        ...     pass
        >>> loss = OKSLoss(1, 1)
        >>> KeypointSigmasHook([0.025, 0.05]).apply_to(loss)
        >>> loss.sigmas
        tensor([0.0250, 0.0500])
    """

    def __init__(self, sigmas: Sequence[float]) -> None:
        self.sigmas = [check_number('A sigma', sigma) for sigma in sigmas]

    def before_train(self, runner: Runner) -> None:
        self.apply_to(runner.model)

    def apply_to(self, model: nn.Module) -> None:
        """Set the sigmas in a model that is already on its device."""
        sigmas = torch.tensor(self.sigmas, device=next(model.parameters()).device)
        for module in model.modules():
            calculator = getattr(getattr(module, 'assigner', None), 'oks_calculator', None)
            for owner in (module, calculator):
                if has_class_name(owner, 'OKSLoss', 'PoseOKS'):
                    # Not a buffer, which fine-tuning would overwrite with the checkpoint's sigmas.
                    owner.sigmas = sigmas  # type: ignore[union-attr]
