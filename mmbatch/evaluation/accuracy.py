"""Top-k accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from mmbatch.errors import InputError, check_flag, check_int
from mmbatch.registry import METRICS

Metrics = dict[str, float | dict[str, float]]


@METRICS.register_module()
class Accuracy(BaseMetric):
    """The percentage of samples whose ``gt_label`` is among the k best of their ``pred_score``.

    Args:
        topk: Each k to report, as ``accuracy/top1`` and so on.
        by_class: Also report ``accuracy/by_class``, the top-1 accuracy of each class that has
            samples, and their mean, ``accuracy/class_mean``.
        **kwargs: ``prefix`` and ``collect_device``, as in MMEngine.
    """

    default_prefix = 'accuracy'

    def __init__(
        self, topk: int | Sequence[int] = (1, 5), by_class: bool = False, **kwargs: str | None
    ) -> None:
        super().__init__(**kwargs)
        given = topk if isinstance(topk, (list, tuple)) and topk else [topk]
        self.topk = [check_int('topk', k) for k in given]
        self.by_class = check_flag('by_class', by_class)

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
        places = torch.where(found, hits.byte().argmax(1), worst)
        self.results.extend(zip(places.tolist(), labels.tolist(), strict=True))

    def compute_metrics(self, results: list[tuple[int, int]]) -> Metrics:
        places, labels = np.array(results).reshape(-1, 2).T
        metrics: Metrics = {f'top{k}': float(100 * (places < k).mean()) for k in self.topk}
        if self.by_class:
            present, rows = np.unique(labels, return_inverse=True)
            each = 100 * np.bincount(rows, places == 0) / np.bincount(rows)
            names = dict(enumerate((self.dataset_meta or {}).get('classes') or ()))
            metrics['class_mean'] = float(each.mean())
            # One entry: the log would average over epochs a key such as 'blossom', as a loss.
            metrics['by_class'] = {
                str(names.get(label, label)): round(value, 2)
                for label, value in zip(present.tolist(), each.tolist(), strict=True)
            }
        return metrics
