import copy
from functools import partial

import numpy as np
import pytest
import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader

from mmbatch.errors import InputError
from mmbatch.loading.mixing_collate import FastCollateTokenLabelMixup, token_label_collate
from mmbatch.ops.tokens.label_maps import LabelMaps
from mmbatch.samplers.batch_plan import PlannedBatch
from tests.ops import definitions
from tests.ops.definitions import assert_close, random_maps


class Recording(FastCollateTokenLabelMixup):
    def draw(self, *args):
        self.mix = super().draw(*args)
        return self.mix


def planned(samples, key):
    batch = PlannedBatch(samples)
    batch.key = key
    return batch


def flat_samples(count):
    return [(np.full((3, 8, 8), 200 * (i % 2), np.uint8), i % 2) for i in range(count)]


@pytest.mark.parametrize('mode', ['batch', 'pair', 'elem', 'half'])
@pytest.mark.parametrize('kind', ['labels', 'soft', 'maps', 'packed'])
@pytest.mark.parametrize('count', [1, 6, 7])
def test_batches_equal_the_definition_and_samples_are_unchanged(mode, kind, count):
    maps, grid = random_maps(count, count, 200, (8, 8)), (2, 3)
    images = torch.randint(256, (count, 3, 16, 24), dtype=torch.uint8)
    targets = {
        'labels': maps.labels.tolist(),
        'soft': torch.nn.functional.one_hot(maps.labels, 200).float(),
        'maps': [LabelMaps(*parts) for parts in zip(*maps, strict=True)],
        'packed': definitions.pack(maps),
    }[kind]
    before = images.clone()
    samples = list(zip(images.numpy() if count % 2 else images, targets, strict=True))
    collate = Recording(1, 1, mode=mode, num_classes=200, patch_size=8, seed=count)
    kept = (count + 1) // 2 if mode == 'half' else count
    for _ in range(3):
        mixed, result = collate(samples)
        assert mixed.dtype == torch.uint8 and len(mixed) == kept
        exact = definitions.mixed_images(images, collate.mix.blends)[:kept]
        assert (mixed - exact).abs().max() <= 0.501
        dense = definitions.mixed_targets(definitions.targets(maps, 200, grid), collate.mix, grid)
        expected = dense[:kept] if kind in ('maps', 'packed') else dense[:kept, :, 0]
        assert_close(result.dense() if kind == 'maps' else result, expected)
    assert torch.equal(images, before)


def test_in_a_plan_the_draw_depends_only_on_the_place_of_the_batch():
    collate = FastCollateTokenLabelMixup(num_classes=2)
    shares = [collate(planned(flat_samples(2), key))[1][0, 0].item() for key in (1, 2, 1)]
    assert shares[0] == shares[2] != shares[1]
    assert token_label_collate(planned(flat_samples(2), 2), num_classes=2)[1][0, 0] == shares[1]


@pytest.mark.parametrize('workers', [0, 2])
@pytest.mark.parametrize(
    'collate',
    [
        FastCollateTokenLabelMixup(num_classes=2, seed=0),
        partial(token_label_collate, num_classes=2),
    ],
)
def test_outside_a_plan_workers_and_epochs_never_repeat_a_draw(workers, collate):
    loader = DataLoader(flat_samples(8), 2, num_workers=workers, collate_fn=collate)
    batches = [*loader, *loader]
    assert len({targets[0, 0].item() for _, targets in batches}) == 8
    for images, targets in batches:
        assert_close((targets[:, 1] - 0.05) / 0.9, images.float().mean((1, 2, 3)) / 200, 0.003)


def test_a_config_names_it_and_token_targets_cross_from_a_worker():
    maps = random_maps(0, 4, 300)
    dataset = [
        dict(
            inputs=torch.zeros(3, 16, 32, dtype=torch.uint8),
            data_samples=BaseDataElement(label_maps=LabelMaps(*parts), metainfo=dict(place=i)),
        )
        for i, parts in enumerate(zip(*maps, strict=True))
    ]
    options = dict(num_classes=300, patch_size=8, mixup_alpha=0)
    config = dict(
        dataset=dataset,
        batch_size=4,
        num_workers=1,
        sampler=dict(type='DefaultSampler', shuffle=False),
        collate_fn=dict(type='mmbatch.token_label_collate', **options),
    )
    (batch,) = Runner.build_dataloader(config, seed=0)
    assert_close(batch['targets'].dense(), definitions.targets(maps, 300, (2, 4)))
    assert [sample.place for sample in batch['data_samples']] == [0, 1, 2, 3]
    assert set(batch['data_samples'][0].keys()) == {'gt_score', 'mixed_maps'}
    token_label_collate(dataset, **options)
    assert dataset[0]['data_samples'].keys() == ['label_maps']


def test_mmpretrain_gets_the_mixed_labels():
    pretrain = pytest.importorskip('mmpretrain.models')
    from mmpretrain.structures import DataSample

    samples = [
        dict(inputs=torch.from_numpy(image), data_samples=DataSample().set_gt_label(label))
        for image, label in flat_samples(4)
    ]
    before = copy.deepcopy(samples)
    batch = token_label_collate(samples, num_classes=2, label_smoothing=0)
    data = pretrain.ClsDataPreprocessor()(batch, True)
    scores = torch.stack([sample.gt_score for sample in data['data_samples']])
    assert_close(scores[:, 1], data['inputs'].mean((1, 2, 3)) / 200, 0.003)
    assert samples[0]['data_samples'].keys() == before[0]['data_samples'].keys()


@pytest.mark.parametrize(
    ('samples', 'message'),
    [
        ([], 'no samples'),
        ([(torch.zeros(3, 8, 8), 0)], 'needs uint8 images'),
        ([(np.zeros((8, 8, 3), np.uint8), 0)], r'\(channels, H, W\)'),
        ([*flat_samples(1), (np.zeros((3, 8, 9), np.uint8), 0)], 'Resize or crop'),
        ([dict(img=0)], r'must be \(image, target\)'),
    ],
)
def test_samples_that_cannot_be_mixed_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        FastCollateTokenLabelMixup()(samples)


def test_workers_that_persist_stop_mixing_when_told():
    collate = FastCollateTokenLabelMixup(num_classes=2, label_smoothing=0, seed=0)
    options = dict(collate_fn=collate, num_workers=1, persistent_workers=True)
    loader = torch.utils.data.DataLoader(flat_samples(2), 2, **options)
    assert [targets.max() < 1 for _, targets in loader] == [True]
    collate.mixup_enabled = False
    assert [targets.tolist() for _, targets in loader] == [[[1, 0], [0, 1]]]
