"""``torch.compile`` around a training step, as MMEngine's ``compile=`` applies it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData

import mmbatch
from mmbatch import compat
from mmbatch.errors import InputError

compat.apply()

RESIZE = dict(type='mmbatch.BatchSyncRandomResize', random_size_range=(32, 64), interval=1, seed=1)
MIXUP = dict(type='mmbatch.TokenLabelMixup', num_classes=5, cutmix_alpha=1.0, seed=2)
STEPS = 5


@pytest.fixture(autouse=True)
def compiler():
    try:
        torch.compile(torch.sin, backend='eager')(torch.ones(1))
    except RuntimeError as error:
        pytest.skip(f'torch cannot compile here: {error}')
    yield
    torch.compiler.reset()


def own_classifier(backbone, **options):
    preprocessor = dict(batch_augments=[RESIZE, MIXUP])
    return mmbatch.TokenLabelClassifier(backbone, 5, data_preprocessor=preprocessor, **options)


def transformer():
    pytest.importorskip('timm')
    small = dict(depth=1, embed_dim=12, num_heads=1, img_size=32, patch_size=8)
    return own_classifier('vit_tiny_patch16_224', timm_args=small)


def mmpretrain_classifier():
    models = pytest.importorskip('mmpretrain.models')
    model = models.ImageClassifier(
        dict(type='mmbatch.SmallCNN', widths=(4,), depth=1),
        neck=dict(type='mmpretrain.GlobalAveragePooling'),
        data_preprocessor=models.ClsDataPreprocessor(
            num_classes=5, batch_augments=dict(augments=[MIXUP])
        ),
        head=models.ClsHead(models.CrossEntropyLoss(use_soft=True)),
    )
    model.head.pre_logits = lambda features: torch.nn.functional.pad(features, (0, 1))
    return model


def batch(step, host):
    draws = np.random.default_rng(step)
    images = torch.from_numpy(draws.integers(256, size=(4, 3, 32, 32), dtype=np.uint8))
    if host:
        from mmpretrain.structures import DataSample

        return dict(inputs=images, data_samples=[DataSample().set_gt_label(i) for i in range(4)])
    maps = [
        mmbatch.LabelMaps(
            draws.random((2, 6, 6), np.float32) * 9,
            draws.integers(5, size=(2, 6, 6)),
            np.array([0, 0, 1, 1], np.float32),
            label,
        )
        for label in range(4)
    ]
    return dict(inputs=images, data_samples=[BaseDataElement(label_maps=one) for one in maps])


def losses(build, compiles):
    torch.manual_seed(0)
    model = build()
    optimiser = OptimWrapper(torch.optim.SGD(model.parameters(), 0.05))
    step = torch.compile(model.train_step, backend='aot_eager') if compiles else model.train_step
    batches = (batch(i, build is mmpretrain_classifier) for i in range(STEPS))
    return [step(data, optimiser)['loss'].item() for data in batches]


@pytest.mark.parametrize(
    'build',
    [
        lambda: own_classifier(mmbatch.SmallCNN((4, 4), 1), mix_token=True),
        transformer,
        mmpretrain_classifier,
    ],
    ids=['cnn', 'transformer', 'mmpretrain'],
)
def test_a_compiled_step_has_the_losses_of_an_uncompiled_one(build):
    assert losses(build, True) == pytest.approx(losses(build, False), rel=1e-4)


@pytest.mark.parametrize('package', ['mmdet', 'mmbatch'])
def test_a_compiled_detection_preprocessor_draws_the_same_sizes_and_boxes(package):
    pytest.importorskip('mmdet.models')
    from mmdet.structures import DetDataSample

    def run(compiles):
        config = dict(type=f'{package}.DetDataPreprocessor', batch_augments=[RESIZE])
        module = MODELS.build(config)
        call = torch.compile(module.forward, backend='eager') if compiles else module.forward
        for _ in range(STEPS):
            sample = DetDataSample(gt_instances=InstanceData(bboxes=torch.ones(1, 4)))
            images = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
            data = call(dict(inputs=images, data_samples=[sample]), True)
            yield data['inputs'].shape[2], data['data_samples'][0].gt_instances.bboxes[0, 0].item()

    assert list(run(True)) == list(run(False))
    assert set(run(False)) == {(32, 2), (64, 4)}


def test_a_mistake_is_still_named_under_the_compiler():
    with pytest.raises(InputError, match='whole number from 0 to 4'):
        torch.compile(MODELS.build(MIXUP), backend='eager')(torch.rand(2, 3, 4, 4), [0, 7])


def test_the_compiler_is_not_imported_without_need():
    code = (
        'import sys, torch; from mmbatch.ops.no_compile import uncompiled; import mmbatch.ops; '
        'assert uncompiled(abs)(-1) == 1; assert "torch._dynamo" not in sys.modules'
    )
    assert subprocess.run([sys.executable, '-c', code], check=False).returncode == 0
