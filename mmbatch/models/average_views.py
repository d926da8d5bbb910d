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
    """Runs all views of a batch through ``module`` together, and averages each image's scores.

    The pipeline ends with ``MultiCropViews`` and mmpretrain's ``PackInputs``.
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
