"""Top-k accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from mmbatch.errors import InputError, check_int
from mmbatch.registry import METRICS


@METRICS.register_module()
class Accuracy(BaseMetric):
    """The percentage of samples whose ``gt_label`` is among the k best of their ``pred_score``.

    Args:
        topk: Each k to report, as ``accuracy/top1`` and so on.
        **kwargs: ``prefix`` and ``collect_device``, as in MMEngine.
    """

    default_prefix = 'accuracy'

    def __init__(self, topk: int | Sequence[int] = (1, 5), **kwargs: str | None) -> None:
        super().__init__(**kwargs)
        given = topk if isinstance(topk, (list, tuple)) and topk else [topk]
        self.topk = [check_int('topk', k) for k in given]

    def process(
        self, data_batch: object, data_samples: Sequence[Mapping[str, torch.Tensor]]
    ) -> None:
        scores = torch.stack([sample['pred_score'] for sample in data_samples]).cpu()
        labels = torch.tensor([int(sample['gt_label']) for sample in data_samples])
        num_classes, worst = scores.shape[1], max(self.topk)
        if labels.max() >= num_classes:
            raise InputError(
                f'A sample has the label {int(labels.max())}, but the model has {num_classes} '
                'classes, numbered from 0.'
            )
        hits = scores.topk(min(worst, num_classes)).indices == labels[:, None]
        # A model that has diverged to NaN gets nothing right.
        found = hits.any(1) & ~scores.isnan().any(1)
        self.results.extend(torch.where(found, hits.byte().argmax(1), worst).tolist())

    def compute_metrics(self, results: list[int]) -> dict[str, float]:
        places = np.array(results)
        return {f'top{k}': float(100 * (places < k).mean()) for k in self.topk}
