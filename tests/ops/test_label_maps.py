import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement
from torch.utils.data import default_collate

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import class_target
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.tokens.label_maps import LabelMaps, stack_targets
from tests.ops import definitions
from tests.ops.definitions import assert_close, random_maps


def pooled(maps, count, num_classes, grid):
    mixup = TokenLabelMixup(0, num_classes=num_classes, label_size=grid)
    return mixup(torch.zeros(count, 1, 4, 4), maps)[1].dense()


def first(maps):
    return LabelMaps(*(part[0] for part in maps))


@pytest.mark.parametrize('num_classes', [2, 1000])
def test_tokens_follow_a_crop_of_the_left_quarter_and_a_mirror(num_classes):
    classes = np.repeat([[[0] * 4 + [1] * 4]], 8, 1)
    scores = np.full((1, 8, 8), 12, np.float16)
    quarter = LabelMaps(scores, classes, (0, 0, 0.25, 1), 0)
    mirrored = LabelMaps(scores[..., ::-1], classes[..., ::-1], (0, 0, 1, 1), 0)
    said = pooled([quarter, mirrored], 2, num_classes, 4)[:, :, 2:].argmax(1).view(2, 4, 4)
    assert said.tolist() == [[[0, 0, 0, 0]] * 4, [[1, 1, 0, 0]] * 4]


@pytest.mark.parametrize('num_classes', [20, 400])
def test_maps_of_different_sizes_and_depths_share_a_batch_exactly(num_classes):
    layouts = [((14, 14), 5), ((18, 15), 3), ((7, 21), 1), ((1, 1), 2), ((9, 7), 5)]
    alone = [random_maps(seed, 2, num_classes, *layout) for seed, layout in enumerate(layouts)]
    expected = torch.stack([definitions.targets(maps, num_classes, (7, 7))[0] for maps in alone])
    assert_close(pooled([first(maps) for maps in alone], 5, num_classes, 7), expected)


@pytest.mark.parametrize('num_classes', [20, 400])
def test_a_class_listed_twice_in_a_cell_gets_the_sum(num_classes):
    maps = random_maps(0, 2, num_classes)
    halves = maps.scores.repeat(1, 2, 1, 1) / 2
    twice = maps._replace(scores=halves, classes=maps.classes.repeat(1, 2, 1, 1))
    assert_close(pooled(twice, 2, num_classes, 4), definitions.targets(maps, num_classes, (4, 4)))


def test_samples_may_be_arrays_in_data_samples_or_collated_by_torch():
    maps = random_maps(0, 3, 300)
    samples = [
        LabelMaps(scores.numpy(), classes.numpy().astype(np.uint16), box.numpy(), int(label))
        for scores, classes, box, label in zip(*maps, strict=True)
    ]
    in_data_sample = [BaseDataElement(label_maps=sample, gt_label=0) for sample in samples]
    collated = default_collate([LabelMaps(*parts) for parts in zip(*maps, strict=True)])
    for targets in (samples, in_data_sample, collated):
        assert_close(pooled(targets, 3, 300, 3), definitions.targets(maps, 300, (3, 3)))


def test_labels_stack_however_a_dataset_gives_them():
    in_data_sample = class_target(BaseDataElement(gt_label=torch.tensor([4])))
    assert stack_targets([1, np.int32(2), torch.tensor(3), in_data_sample]).tolist() == [1, 2, 3, 4]
    assert stack_targets([in_data_sample, in_data_sample]).flatten().tolist() == [4, 4]


@pytest.mark.parametrize(
    ('samples', 'message'),
    [
        ([first(random_maps(0, 1, 9)), 3], 'Sample 1 of the batch has no label map'),
        ([random_maps(0, 2, 9)], r'one shape \(k, H, W\)'),
        ([BaseDataElement(other=1)], 'label_maps, gt_score or gt_label'),
        (['cat'], "must be numbers, but got 'cat'"),
        ([np.zeros(3), np.zeros(4)], r'one shape, but got \(3,\) and \(4,\)'),
    ],
)
def test_samples_that_make_no_batch_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        stack_targets([class_target(sample) for sample in samples])
