import pytest
import torch

import mmbatch
from mmbatch.errors import InputError


def accuracy(scores, labels):
    metric = mmbatch.Accuracy()
    metric.process(
        None, [{'pred_score': s, 'gt_label': y} for s, y in zip(scores, labels, strict=True)]
    )
    return metric.evaluate(len(labels))


def test_top_1_and_top_5_are_percentages():
    scores = torch.arange(8.0).expand(4, 8)
    assert accuracy(scores, [7, 6, 3, 2]) == {'accuracy/top1': 25, 'accuracy/top5': 75}


def test_top_5_of_three_classes_is_everything():
    assert accuracy(torch.eye(3)[:2], [0, 2]) == {'accuracy/top1': 50, 'accuracy/top5': 100}


@pytest.mark.parametrize(('value', 'expected'), [(0.1, 10), (torch.nan, 0)])
def test_a_model_that_says_nothing_is_not_right(value, expected):
    assert accuracy(torch.full((10, 10), value), range(10))['accuracy/top1'] == expected


def test_a_label_that_the_model_lacks_is_an_error():
    with pytest.raises(InputError, match='label 3'):
        accuracy(torch.eye(3), [1, 2, 3])


@pytest.mark.parametrize(
    ('meta', 'names'), [({'classes': ['a/b', 'none', 'blossom']}, ['a/b', 'blossom']), (None, '02')]
)
def test_each_class_that_has_samples_gets_its_own_accuracy(meta, names):
    metric = mmbatch.Accuracy(1, by_class=True)
    metric.dataset_meta = meta
    pairs = [(0, 0), (0, 0), (0, 0), (1, 0), (2, 2), (0, 2)]
    metric.process(None, [{'pred_score': torch.eye(3)[said], 'gt_label': y} for said, y in pairs])
    metrics = metric.evaluate(6)
    assert metrics['accuracy/by_class'] == dict(zip(names, (75, 50), strict=True))
    assert metrics['accuracy/class_mean'] == 62.5
