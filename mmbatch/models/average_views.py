"""Lets an mmpretrain classifier be tested on several views of each image."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmbatch.errors import InputError
from mmbatch.registry import MODELS

Samples = Sequence[BaseDataElement]


@MODELS.register_module()
class AverageViews(BaseTTAModel):
    """Wraps a classifier for testing, and averages its scores over the views of each image.

    The test pipeline must end with ``MultiCropViews`` and mmpretrain's ``PackInputs``, which give
    (views, H, W, C) for each image. All views of a batch go through the classifier together. Each
    data sample gets ``pred_score`` (C,) and ``pred_label`` (1,).

    Args:
        module: The classifier, or its config.
        data_preprocessor: If ``module`` is a config, this replaces its data preprocessor.
            Default: ``None``.

    Example:
        >>> import torch
        >>> from mmengine.structures import BaseDataElement
        >>> from mmbatch import AverageViews, SmallCNN, TokenLabelClassifier
        >>> model = AverageViews(TokenLabelClassifier(SmallCNN(), num_classes=5)).eval()
        >>> views = torch.zeros(12, 32, 32, 3, dtype=torch.uint8)
        >>> [sample] = model.test_step(dict(inputs=[views], data_samples=[BaseDataElement()]))
        >>> sample.pred_score.shape
        torch.Size([5])
    """

    def test_step(self, data: dict[str, Any]) -> Samples:
        images, samples = data['inputs'], list(data['data_samples'])
        if not all(isinstance(views, Tensor) and views.dim() == 4 for views in images):
            raise InputError(
                'AverageViews needs the views of each image. Put mmbatch.MultiCropViews before '
                'PackInputs in the test pipeline.'
            )
        # PackInputs leaves an array of four dimensions as it is: (views, H, W, C).
        inputs = torch.cat(list(images)).permute(0, 3, 1, 2).contiguous()
        predictions = iter(self.module.test_step({'inputs': inputs}))
        return self.merge_preds([[next(predictions) for _ in views] for views in images], samples)

    def merge_preds(self, data_samples_list: list[Samples], samples: Samples = ()) -> Samples:
        """Give each of ``samples`` the mean score of its views' predictions, and the best class."""
        for sample, views in zip(samples, data_samples_list, strict=True):
            sample.pred_score = torch.stack([view.pred_score for view in views]).mean(0)
            sample.pred_label = sample.pred_score.argmax(0, keepdim=True)
        return samples
