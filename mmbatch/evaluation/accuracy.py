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
    """Top-k accuracy, in percent.

    A sample counts as correct if its ``gt_label`` is among the k classes with the highest
    ``pred_score``, which has the shape (num_classes,). A sample with a NaN score counts as wrong.

    Args:
        topk: Each k to report, as ``accuracy/top1`` and so on. Default: ``(1, 5)``.
        by_class: Whether to also report ``accuracy/by_class``, the top-1 accuracy of each class
            that has samples, and their mean, ``accuracy/class_mean``. Default: ``False``.
        **kwargs: ``prefix``, ``collect_device`` and ``collect_dir``, as in MMEngine's
            ``BaseMetric``.

    Example:
        >>> import torch
        >>> from mmbatch import Accuracy
        >>> scores = torch.tensor([0.1, 0.7, 0.2])
        >>> samples = [{'pred_score': scores, 'gt_label': torch.tensor(label)} for label in (1, 2)]
        >>> metric = Accuracy(topk=(1, 2))
        >>> metric.process(None, samples)
        >>> metric.evaluate(size=2)
        {'accuracy/top1': 50.0, 'accuracy/top2': 100.0}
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
        num_classes, max_k = scores.shape[1], max(self.topk)
        if labels.max() >= num_classes:
            raise InputError(
                f'A sample has the label {int(labels.max())}, but the model has {num_classes} '
                'classes, numbered from 0.'
            )
        hits = scores.topk(min(max_k, num_classes)).indices == labels[:, None]
        # A model that has diverged to NaN gets nothing right.
        found = hits.any(1) & ~scores.isnan().any(1)
        ranks = torch.where(found, hits.byte().argmax(1), max_k)
        self.results.extend(zip(ranks.tolist(), labels.tolist(), strict=True))

    def compute_metrics(self, results: list[tuple[int, int]]) -> Metrics:
        ranks, labels = np.array(results).reshape(-1, 2).T
        metrics: Metrics = {f'top{k}': float(100 * (ranks < k).mean()) for k in self.topk}
        if self.by_class:
            present, rows = np.unique(labels, return_inverse=True)
            accuracies = 100 * np.bincount(rows, ranks == 0) / np.bincount(rows)
            names = dict(enumerate((self.dataset_meta or {}).get('classes') or ()))
            metrics['class_mean'] = float(accuracies.mean())
            # The classes share one entry. As a key of its own, a name such as 'blossom' would be
            # averaged over epochs by the log, because it contains 'loss'.
            metrics['by_class'] = {
                str(names.get(label, label)): round(value, 2)
                for label, value in zip(present.tolist(), accuracies.tolist(), strict=True)
            }
        return metrics
