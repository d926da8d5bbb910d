import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import MessageHub
from mmengine.registry import MODELS, TRANSFORMS
from mmengine.structures import BaseDataElement

from mmbatch.errors import InputError
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.tokens.label_maps import LabelMaps
from tests.ops import definitions
from tests.ops.definitions import assert_close, random_maps

MODES = ['batch', 'pair', 'elem']
RULES = [
    dict(mixup_alpha=1.0),
    dict(mixup_alpha=0, cutmix_alpha=1.0),
    dict(mixup_alpha=0, cutmix_alpha=1.0, correct_lam=False),
    dict(mixup_alpha=0.8, cutmix_minmax=(0.2, 0.9), prob=0.7),
    dict(mixup_alpha=0),
]
pairs = st.tuples(st.integers(1, 20), st.integers(1, 20))


def next_mix(mixup, images):
    return copy.deepcopy(mixup).mix_images(images.clone())


@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 5),
    num_classes=st.sampled_from([3, 10, 91, 300, 1000]),
    shape=pairs,
    grid=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    mode=st.sampled_from(MODES),
    rule=st.sampled_from(RULES),
    smoothing=st.sampled_from([0, 0.1]),
    dense=st.booleans(),
)
def test_images_and_targets_equal_the_definition(
    seed, count, num_classes, shape, grid, mode, rule, smoothing, dense
):
    maps = random_maps(seed, count, num_classes, shape)
    if dense:
        maps = maps._replace(scores=definitions.full_map(maps, num_classes), classes=None)
    before = copy.deepcopy(maps)
    mixup = TokenLabelMixup(
        **rule, mode=mode, label_smoothing=smoothing, num_classes=num_classes, seed=seed
    )
    images = torch.rand(count, 2, 13, 22)
    mix, given_images = next_mix(mixup, images), images.clone()
    mixed, targets = mixup(given_images, maps, label_size=grid)
    assert mixed is given_images
    assert_close(mixed, definitions.mixed_images(images, mix.blends))
    unmixed = definitions.targets(maps, num_classes, grid, smoothing)
    assert_close(targets.dense(), definitions.mixed_targets(unmixed, mix, grid))
    assert targets.grid == grid
    assert all(a is b is None or torch.equal(a, b) for a, b in zip(maps, before, strict=True))


@pytest.mark.parametrize(
    ('count', 'num_classes', 'shape', 'grid', 'spread'),
    [
        (3, 21843, (5, 7), (3, 4), 4),
        (2, 70000, (3, 3), (2, 2), 4),
        (33, 1000, (18, 18), (14, 14), 4),  # Several blocks.
        (9, 1000, (40, 60), (3, 5), 4),  # Each token touches more entries than there are classes.
        (19, 55, (14, 14), (20, 20), 4),
        (3, 500, (14, 28), (14, 14), 300),  # Logits that overflow a plain exponential.
    ],
)
def test_large_inputs_equal_the_definition(count, num_classes, shape, grid, spread):
    maps = random_maps(1, count, num_classes, shape, spread=spread)
    mixup = TokenLabelMixup(1, 1, mode='elem', num_classes=num_classes, seed=0)
    mix = mixup.mix_images(torch.zeros(count, 1, 16, 16))
    expected = definitions.mixed_targets(definitions.targets(maps, num_classes, grid), mix, grid)
    assert_close(mixup.build_targets(maps, mix, grid).dense(), expected, 1e-4)


@pytest.mark.parametrize('mode', MODES)
@pytest.mark.parametrize('size', [1, 4])
def test_every_kind_of_target_gets_the_same_mix(mode, size):
    maps, images = random_maps(3, 5, 200, (8, 8)), torch.rand(5, 3, 16, 16)
    mixup = TokenLabelMixup(1, 1, mode=mode, num_classes=200, label_size=size, seed=3)
    unmixed = definitions.targets(maps, 200, (size, size))
    expected = definitions.mixed_targets(unmixed, next_mix(mixup, images), (size, size))

    def targets_of(targets):
        return copy.deepcopy(mixup)(images.clone(), targets)[1]

    packed = definitions.pack(maps)
    assert_close(targets_of(packed), expected)
    assert torch.equal(packed, definitions.pack(maps))
    one_hot = torch.nn.functional.one_hot(maps.labels, 200)
    for labels in (maps.labels, maps.labels[:, None], maps.labels.tolist(), one_hot):
        assert_close(targets_of(labels), expected[:, :, 0])


@pytest.mark.parametrize('mode', MODES)
@pytest.mark.parametrize(
    ('dtype', 'tolerance'),
    [(torch.float64, 1e-4), (torch.float16, 0.07), (torch.bfloat16, 0.51), (torch.uint8, 0.501)],
)
@pytest.mark.parametrize(
    'shape', [(9, 1, 1, 2), (9, 3, 10, 12), (7, 3, 200, 200), (4, 3, 300, 300)]
)
def test_images_keep_their_dtype_and_layout(mode, dtype, tolerance, shape):
    mixup = TokenLabelMixup(1, 1, mode=mode, seed=1)
    images = torch.randint(256, shape).to(dtype)
    for layout in (torch.contiguous_format, torch.channels_last):
        mixed = images.clone(memory_format=layout)
        expected = definitions.mixed_images(images, mixup.mix_images(mixed).blends)
        assert (mixed - expected).abs().max() <= tolerance


@pytest.mark.parametrize('mode', MODES)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize('shape', [(2, 3, 1, 2), (7, 3, 9, 14), (13, 3, 150, 200)])
def test_cutmix_moves_pixels_exactly_in_any_layout(mode, dtype, shape):
    mixup = TokenLabelMixup(0, 1, prob=0.8, mode=mode, seed=0)
    images = torch.randint(256, shape).to(dtype)
    wider = torch.cat([images, images], 3)[..., : shape[3]]
    for mixed in (images.clone(), images.clone(memory_format=torch.channels_last), wider):
        expected = definitions.mixed_images(images, mixup.mix_images(mixed).blends)
        assert torch.equal(mixed.float(), expected)


@pytest.mark.parametrize('rule', RULES[:2])
def test_autograd_refuses_a_gradient_that_needs_the_unmixed_images(rule):
    images = torch.rand(4, 3, 16, 16)
    loss = torch.nn.Conv2d(3, 1, 1)(images).sum()
    TokenLabelMixup(**rule, seed=0).mix_images(images)
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        loss.backward()


@pytest.mark.parametrize('mode', MODES)
def test_each_token_names_the_colour_that_it_shows_after_cutmix(mode):
    colours = torch.randint(500, (6, 1, 4, 6), generator=torch.Generator().manual_seed(0))
    whole = torch.tensor([[0.0, 0, 1, 1]] * 6)
    maps = LabelMaps(torch.full(colours.shape, 30.0), colours, whole, torch.zeros(6))
    mixup = TokenLabelMixup(0, 1, mode=mode, label_smoothing=0, num_classes=500, patch_size=8)
    for _ in range(4):
        images = colours.repeat_interleave(8, 2).repeat_interleave(8, 3).float()
        images, targets = mixup(images, maps)
        shown = torch.nn.functional.one_hot(images[:, 0].long(), 500).movedim(3, 1).float()
        assert_close(targets.dense()[:, :, 2:], torch.nn.functional.avg_pool2d(shown, 8).flatten(2))


def test_targets_agree_with_tlt_on_a_crop_where_its_faults_do_not_show():
    tlt = definitions.tlt_module('data/mixup.py')
    maps = random_maps(0, 4, 1000, (18, 18))._replace(
        boxes=torch.tensor([[0.1, 0.1, 0.8, 0.8]] * 4)
    )
    mixup = TokenLabelMixup(label_size=14, seed=0)
    mix = mixup.mix_images(torch.zeros(4, 1, 4, 4))
    lam = 1 - mix.blends[0].share
    theirs = tlt.mixup_target(definitions.pack(maps), 1000, lam, 0.1, 'cpu', 14)
    assert_close(mixup.build_targets(definitions.pack(maps), mix), theirs, 1e-4)


def test_draws_depend_on_the_seed_the_rank_and_the_iteration_alone(monkeypatch):
    hub, images = MessageHub.get_instance('mixing'), torch.zeros(2, 1, 4, 4)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()

    def draw(mixup, iteration):
        hub.update_info('iter', iteration)
        return mixup.mix_images(images).blends

    running = TokenLabelMixup(seed=5)
    run = [draw(running, iteration) for iteration in range(4)]
    assert len(set(run)) == 4
    assert draw(pickle.loads(pickle.dumps(TokenLabelMixup(seed=5))), 3) == run[3]
    assert draw(TokenLabelMixup(seed=6), 2) not in run
    monkeypatch.setattr('mmengine.dist.get_rank', lambda: 1)
    assert draw(TokenLabelMixup(seed=5), 2) not in run
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()


def test_it_only_builds_targets_when_disabled_or_in_eval_mode():
    disabled = TokenLabelMixup(num_classes=2, label_smoothing=0)
    evaluating = copy.deepcopy(disabled).eval()
    disabled.mixup_enabled = False
    for mixup in (disabled, evaluating):
        images = torch.rand(2, 1, 3, 3)
        mixed, targets = mixup(images.clone(), torch.tensor([0, 1]))
        assert torch.equal(mixed, images) and torch.equal(targets, torch.eye(2))
    assert not disabled.state_dict()


def test_as_a_transform_it_takes_a_collated_batch_and_redirects_a_single_sample():
    config = dict(type='mmbatch.TokenLabelMixup', num_classes=3, label_smoothing=0, seed=0)
    transform = TRANSFORMS.build(config)
    assert type(MODELS.build(config)) is type(transform)
    samples = [BaseDataElement(gt_label=torch.tensor([label])) for label in (0, 1)]
    batch = transform(
        dict(inputs=[torch.zeros(3, 4, 4), torch.ones(3, 4, 4)], data_samples=samples)
    )
    assert batch['data_samples'] is samples
    assert_close(batch['targets'][:, 1], batch['inputs'].mean((1, 2, 3)))
    packed = dict(inputs=torch.zeros(3, 4, 4), data_samples=samples[0])
    for single in (dict(img=np.zeros((4, 4, 3)), gt_label=0), packed):
        with pytest.raises(InputError, match='token_label_collate'):
            transform(single)


def test_a_stock_mmpretrain_classifier_gets_the_mixed_labels():
    pytest.importorskip('mmpretrain')
    from mmengine import DefaultScope
    from mmpretrain.structures import DataSample

    with DefaultScope.overwrite_default_scope('mmpretrain'):
        augment = dict(type='mmbatch.TokenLabelMixup', cutmix_alpha=1.0, num_classes=4, mode='elem')
        config = dict(
            type='ImageClassifier',
            backbone=dict(type='LeNet5'),
            neck=dict(type='GlobalAveragePooling'),
            head=dict(type='LinearClsHead', num_classes=4, in_channels=120),
            data_preprocessor=dict(num_classes=4),
            train_cfg=dict(augments=[augment]),
        )
        model = MODELS.build(config)
    inputs = torch.arange(4.0)[:, None, None, None].repeat(1, 1, 32, 32)
    samples = [DataSample().set_gt_label(label) for label in range(4)]
    data = model.data_preprocessor(dict(inputs=inputs, data_samples=samples), True)
    scores = torch.stack([sample.gt_score for sample in data['data_samples']])
    assert_close((scores - 0.025) / 0.9 @ torch.arange(4.0), data['inputs'].mean((1, 2, 3)), 1e-4)
    assert scores.max(1).values.min() < 0.925


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(mode='half'), 'FastCollateTokenLabelMixup'),
        (dict(mode='Batch'), "mode must be one of 'batch'"),
        (dict(mixup_alpha=-1), 'mixup_alpha'),
        (dict(prob=1.5), 'prob must be from 0 to 1'),
        (dict(cutmix_minmax=(0.8, 0.2)), r'\(low, high\)'),
        (dict(cutmix_minmax=0.5), r'\(low, high\)'),
        (dict(label_size=0), 'label_size must be from 1 to 4,096'),
        (dict(label_size=(1, 2, 3)), r'\(height, width\)'),
        (dict(label_size=14, patch_size=16), 'not both'),
        (dict(num_classes='10'), 'num_classes must be a whole number'),
    ],
)
def test_wrong_options_are_refused_when_it_is_built(options, message):
    with pytest.raises(InputError, match=message):
        TokenLabelMixup(**options)


MAPS = random_maps(0, 2, 10)


@pytest.mark.parametrize(
    ('options', 'targets', 'message'),
    [
        ({}, torch.tensor([0, 10]), 'label must be a whole number from 0 to 9, but got 10'),
        ({}, torch.tensor([-1, 0]), 'but got -1'),
        ({}, torch.tensor([0.5, 0]), 'but got 0.5'),
        ({}, torch.tensor([0, 1, 2]), 'got 3 for 2 images'),
        ({}, [], 'got 0 for 2 images'),
        ({}, None, 'must be numbers'),
        ({}, torch.zeros(2, 11), r'soft labels \(B, 10\)'),
        ({}, torch.zeros(2, 10, 4, 4), r'LabelMaps\(maps, None, boxes, labels\)'),
        ({}, torch.zeros(2, 2, 5, 8, 8), r'\(B, 3, k, H, W\)'),
        ({}, torch.zeros(2, 3, 5, 8, 8), 'x1 < x2'),
        ({}, MAPS._replace(classes=MAPS.classes + 1), 'class id must be .* but got 10'),
        ({}, MAPS._replace(scores=MAPS.classes, classes=MAPS.scores.abs()), 'whole number'),
        ({}, MAPS._replace(classes=None), 'classes=None'),
        ({}, MAPS._replace(scores=MAPS.scores / 0), 'NaN or infinite'),
        ({}, MAPS._replace(boxes=MAPS.boxes * 224), 'Divide pixels'),
        ({}, MAPS._replace(boxes=MAPS.boxes[:, [2, 1, 0, 3]]), 'x1 < x2'),
        ({}, MAPS._replace(boxes=MAPS.boxes[:1]), 'got 1 for 2 images'),
        (dict(num_classes=3000), definitions.pack(MAPS).half(), 'as float32'),
        (dict(patch_size=3), MAPS, 'multiples'),
    ],
)
def test_wrong_targets_are_refused_before_the_images_change(options, targets, message):
    images = torch.rand(2, 3, 8, 8)
    before = images.clone()
    with pytest.raises(InputError, match=message):
        TokenLabelMixup(**dict(num_classes=10) | options)(images, targets)
    assert torch.equal(images, before)
