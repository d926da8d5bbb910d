import copy

import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement
from torch.nn import functional

import mmbatch
from mmbatch import TokenLabelClassifier, compat
from mmbatch.errors import InputError
from mmbatch.models.mix_token import mixed_features
from tests.harness.token_runs import colour_model

CLASSES = 7
SMALL = {'type': 'mmbatch.SmallCNN', 'widths': (8, 8, 8), 'depth': 1}
VIT = {'depth': 1, 'embed_dim': 24, 'img_size': 64}
#: A model's arguments, and its stride.
BACKBONES = {
    'small': ({'backbone': SMALL}, 8),
    'vit': ({'backbone': 'vit_tiny_patch16_224', 'timm_args': VIT}, 16),
    'distilled': ({'backbone': 'deit_tiny_distilled_patch16_224', 'timm_args': VIT}, 16),
    'registers': (
        {'backbone': 'vit_wee_patch16_reg1_gap_256', 'timm_args': {**VIT, 'embed_dim': 32}},
        16,
    ),
    'resnet': ({'backbone': 'test_resnet'}, 32),
    'convnext': ({'backbone': 'test_convnext'}, 32),
    'mobilenet': ({'backbone': 'mobilenetv3_small_050'}, 32),
    'swin': (
        {
            'backbone': 'swin_tiny_patch4_window7_224',
            'timm_args': {
                'embed_dim': 12,
                'depths': (1, 1),
                'num_heads': (1, 1),
                'strict_img_size': False,
            },
        },
        8,
    ),
    'mmpretrain': (
        {
            'backbone': {
                'type': 'mmpretrain.VisionTransformer',
                'arch': {
                    'embed_dims': 16,
                    'num_layers': 1,
                    'num_heads': 2,
                    'feedforward_channels': 16,
                },
                'img_size': 64,
                'out_type': 'raw',
            }
        },
        16,
    ),
}


def build(name, **options):
    if name != 'small':
        pytest.importorskip('mmpretrain' if name == 'mmpretrain' else 'timm')
        compat.apply()
    torch.manual_seed(0)
    usual = {'num_classes': CLASSES, 'mix_token': True}
    return TokenLabelClassifier(**{**BACKBONES[name][0], **usual, **options})


def batch_of(count, shape, maps=True):
    draws = np.random.default_rng(0)
    samples = [BaseDataElement(gt_label=i % CLASSES) for i in range(count)]
    for sample in samples if maps else ():
        scores, ids = draws.random((2, 5, 6), np.float32), draws.integers(0, CLASSES, (2, 5, 6))
        sample.label_maps = mmbatch.LabelMaps(scores, ids, np.array([0.1, 0, 1, 0.8]), 1)
    images = torch.from_numpy(draws.integers(0, 256, (count, 3, *shape), np.uint8))
    return {'inputs': list(images), 'data_samples': samples}


def losses_of(model, batch):
    return model(**model.data_preprocessor(batch, True), mode='loss')


@pytest.mark.parametrize('name', BACKBONES)
def test_every_weight_trains_at_changing_sizes(name):
    model = build(name)
    model.init_weights()
    for shape in [(64, 64), (64, 128), (96, 32)]:
        model.zero_grad()
        losses = losses_of(model, batch_of(3, shape))
        sum(losses.values()).backward()
        assert all(loss.isfinite() for loss in losses.values())
        assert all(weight.grad is not None for weight in model.parameters())
        grid = tuple(side // BACKBONES[name][1] for side in shape)
        assert model.layout(torch.empty(1, 3, *shape)).grid == grid


@pytest.mark.parametrize('name', BACKBONES)
def test_a_plain_classifier_gives_a_map_of_its_tokens(name):
    model, images = build(name, token_head=False).eval(), torch.randn(2, 3, 64, 96)
    stride = BACKBONES[name][1]
    dense = model.dense_logits(images)
    assert dense.shape == (2, CLASSES, 64 // stride, 96 // stride)
    if name in ('small', 'resnet', 'swin'):  # Their heads are linear in the mean of the tokens.
        torch.testing.assert_close(dense.mean((2, 3)), model(images))


@pytest.mark.parametrize('name', ['vit', 'mmpretrain'])
def test_mix_token_swaps_the_embeddings_of_the_box(name):
    model, images = build(name).eval(), torch.randn(3, 3, 64, 96)
    layout = model.layout(images)
    pasted = images.clone()
    pasted[:, :, 16:64, 32:80] = images.flip(0)[:, :, 16:64, 32:80]
    assert layout.embedded
    mixed = mixed_features(model.backbone, images, layout, (2, 1, 5, 4))
    torch.testing.assert_close(mixed, model.backbone(pasted))
    assert not torch.allclose(mixed, model.backbone(images))


@pytest.mark.parametrize(('name', 'by_default'), [('vit', True), ('small', False)])
def test_only_embedded_patches_are_mixed_by_default(name, by_default):
    def losses(mix_token):
        torch.manual_seed(1)
        model = build(name, mix_token=mix_token)
        torch.nn.init.normal_(model.token_head.weight)
        return [loss.item() for loss in losses_of(model, batch).values()]

    batch = batch_of(4, (64, 96))
    assert losses(None) == losses(by_default) != losses(not by_default)


def test_mix_token_blends_the_class_target_by_area():
    torch.manual_seed(1)
    model = colour_model(8, mix_token=True, label_smoothing=0)
    images = torch.eye(3)[:2, :, None, None].repeat(1, 1, 64, 96)
    samples = [BaseDataElement(gt_label=label) for label in (0, 1)]
    seen = []
    model.backbone.register_forward_hook(lambda _, given, out: seen.append(out.mean((2, 3))))
    losses = model(images, samples, mode='loss')
    areas = seen[-1]
    assert 0 < areas[0, 1] < 1
    torch.testing.assert_close(losses['loss_cls'], functional.cross_entropy(areas, areas))
    own = functional.cross_entropy(torch.eye(3)[:2], torch.tensor([0, 1]))
    torch.testing.assert_close(losses['loss_token'], own)


@pytest.mark.parametrize(('options', 'vote'), [({}, 0), ({'token_vote': 0.5}, 0.5)])
def test_it_predicts_the_class_head_plus_the_best_tokens_vote(options, vote):
    model, images = colour_model(8, **options).eval(), torch.randn(2, 3, 16, 24)
    cells = functional.avg_pool2d(images, 8)
    expected = (cells.mean((2, 3)) + vote * cells.amax((2, 3))).softmax(1)
    samples = model(images, mode='predict')
    torch.testing.assert_close(torch.stack([sample.pred_score for sample in samples]), expected)
    assert [int(sample.pred_label) for sample in samples] == expected.argmax(1).tolist()


def test_scores_are_averaged_over_each_images_views():
    model, views = colour_model(8).eval(), batch_of(5, (16, 16))['inputs']
    alone = torch.stack([sample.pred_score for sample in model.test_step({'inputs': views})])
    ragged = model.test_step({'inputs': [torch.stack(views[:2]), torch.stack(views[2:])]})
    torch.testing.assert_close(ragged[0].pred_score, alone[:2].mean(0))
    torch.testing.assert_close(ragged[1].pred_score, alone[2:].mean(0))


def test_without_a_token_head_the_loss_is_smoothed_cross_entropy():
    model = build('small', token_head=False)
    batch = model.data_preprocessor(batch_of(4, (32, 32), maps=False), True)
    expected = functional.cross_entropy(
        model(batch['inputs']), torch.arange(4), label_smoothing=0.1
    )
    torch.testing.assert_close(model(**batch, mode='loss'), {'loss_cls': expected})


@pytest.mark.parametrize('token_head', [True, False])
def test_a_timm_model_keeps_its_weights_head_and_statistics(token_head):
    model = build('vit', token_head=token_head).eval()
    original, images = copy.deepcopy(model.backbone.net), batch_of(2, (64, 64))['inputs']
    model.init_weights()
    expected = original(torch.stack(images).flip(1) / 127.5 - 1).softmax(1)
    scores = torch.stack([sample.pred_score for sample in model.test_step({'inputs': images})])
    torch.testing.assert_close(scores, expected)


def test_the_first_step_at_a_size_equals_a_later_one():
    """A resumed run meets each size for the first time at another step than an unbroken run."""
    fresh = build('vit', timm_args={**VIT, 'drop_rate': 0.3, 'proj_drop_rate': 0.3})
    for model in (fresh, build('small')):
        used, batch = copy.deepcopy(model), batch_of(4, (48, 64))
        used.layout(torch.stack(batch['inputs']).float())
        results = []
        for each in (model, used):
            torch.manual_seed(5)
            results.append((losses_of(each, batch), each.state_dict()))
        torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_first_step_under_autocast_has_gradients():
    model = build('small')
    with torch.autocast('cpu', torch.bfloat16):
        losses = losses_of(model, batch_of(2, (32, 32)))
    sum(losses.values()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize('name', ['small', 'vit'])
def test_a_training_step_reads_nothing_back_from_the_device(name):
    augments = [
        {'type': 'mmbatch.BatchSyncRandomResize', 'random_size_range': (64, 128), 'interval': 1},
        {'type': 'mmbatch.TokenLabelMixup', 'num_classes': CLASSES, 'cutmix_alpha': 1, 'seed': 0},
    ]
    model = build(name, data_preprocessor={'batch_augments': augments}).to('meta')
    for _ in range(3):
        loss = sum(losses_of(model, batch_of(5, (64, 96))).values())
        loss.backward()
        assert loss.is_meta


@pytest.mark.parametrize('temperature', [1, None])
@pytest.mark.parametrize('grid', [{}, {'patch_size': 8}])
def test_mixing_in_the_workers_gives_the_models_own_grid_and_temperature(temperature, grid):
    model = build('small', mix_token=False, temperature=temperature)
    torch.nn.init.normal_(model.token_head.weight)
    batch = batch_of(4, (32, 48))
    samples = [{'inputs': i, 'data_samples': s} for i, s in zip(*batch.values(), strict=True)]
    collate = mmbatch.FastCollateTokenLabelMixup(0.0, num_classes=CLASSES, **grid)
    torch.testing.assert_close(losses_of(model, collate(samples)), losses_of(model, batch))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'num_classes': None}, 'give num_classes'),
        ({'pretrained': True}, 'init_cfg'),
        ({'backbone': 3}, 'backbone must'),
        ({'backbone': 'resnet_18'}, 'resnet_18'),
        ({'data_preprocessor': {'batch_augments': [{'type': 'mmbatch.TokenLabelMixup'}]}}, '1000'),
    ],
)
def test_wrong_arguments_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        build('small', **options)


def test_a_size_that_the_backbone_refuses_is_explained():
    with pytest.raises(InputError, match='70 high and 64 wide'):
        losses_of(build('vit'), batch_of(2, (70, 64)))


@pytest.mark.parametrize('mode', ['loss', 'predict'])
def test_a_dataset_of_other_classes_is_refused(mode):
    samples = [BaseDataElement(gt_label=0, metainfo={'num_classes': 5})]
    with pytest.raises(InputError, match='num_classes=5'):
        build('small')(torch.zeros(1, 3, 32, 32), samples, mode)


@pytest.mark.parametrize('mode', ['batch', 'elem', 'half'])
def test_targets_that_are_built_again_keep_the_workers_mix(mode):
    batch = batch_of(5, (32, 48))
    samples = [{'inputs': i, 'data_samples': s} for i, s in zip(*batch.values(), strict=True)]
    options = dict(cutmix_alpha=1.0, mode=mode, label_smoothing=0.3, num_classes=CLASSES)
    mixed = mmbatch.token_label_collate(samples, label_size=(4, 6), **options)
    again = mixed['data_samples'][0].mixed_maps.targets(mixed['inputs'], (4, 6), 1)
    torch.testing.assert_close(again.dense(), mixed['targets'].dense())


@pytest.mark.parametrize('label_size', [1, (4, 2)])
def test_finished_targets_for_another_grid_are_refused(label_size):
    maps = mmbatch.LabelMaps(torch.rand(3, 4, 4), None, torch.tensor([0.0, 0, 1, 1]), 0)
    image = torch.zeros(3, 16, 32, dtype=torch.uint8)
    samples = [dict(inputs=image, data_samples=BaseDataElement(label_maps=maps))] * 2
    model = colour_model(8)
    batch = mmbatch.token_label_collate(samples, num_classes=3, label_size=label_size)
    del batch['data_samples']
    with pytest.raises(InputError, match=r'\(2, 4\) tokens.*label_size'):
        model(**model.data_preprocessor(batch, True), mode='loss')
