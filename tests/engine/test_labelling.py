import numpy as np
import pytest

from mmbatch.engine.labelling import PredictionStats, choose_scale, trial_images
from tests.harness.token_runs import colour_teacher


def stats_of(*pairs):
    found = PredictionStats()
    for probabilities, label in pairs:
        found.add(np.array(probabilities), label)
    return found


@pytest.mark.parametrize(
    ('trained_at', 'chances', 'chosen'),
    [
        ((64, 32), {64: 0.9, 80: 0.9, 96: 0.85, 128: 0.7}, (96, 48)),
        ((64, 32), {64: 0.9, 80: 0.6}, (64, 32)),
        ((64, 32), {64: 0.55}, (64, 32)),
        ((96, 96), {96: 0.9, 120: 0.9}, (120, 120)),
    ],
    ids=['until it weakens', 'weaker at once', 'weak at its own size', 'until it is fine enough'],
)
def test_the_size_grows_while_the_teacher_keeps_its_strength(trained_at, chances, chosen):
    def trial(scale):
        return stats_of(([chances[scale[0]], 1 - chances[scale[0]]], 0))

    assert choose_scale(colour_teacher(8, trained_at), trial) == chosen


def test_a_teacher_that_is_sure_and_wrong_has_no_strength():
    assert stats_of(([1, 0], 1), ([1, 0], 0)).strength() == 0
    assert stats_of(([1, 0], None)).strength() == 1


def test_the_stats_report_confidence_and_accuracy_separately():
    found = stats_of(([0.4, 0.3, 0.3], 0), ([0.5, 0.4, 0.1], 2), ([0.2, 0.6, 0.2], 1))
    assert str(found) == (
        "the top class's median probability is 0.50; the folder's class has 0.40, and is the top "
        'one in 67%'
    )


def test_the_trial_takes_images_from_every_part_of_the_list():
    assert trial_images(list(range(640))) == list(range(0, 640, 10))
    assert trial_images(['a', 'b']) == ['a', 'b']
