from functools import partial

import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.registry import MODELS
from mmengine.runner import Runner

import mmbatch
from mmbatch import compat
from mmbatch.errors import InputError
from mmbatch.models.label_smoothing import prevent_double_smoothing

compat.apply()
pytest.importorskip('mmpretrain.models')
DataSample = pytest.importorskip('mmpretrain.structures').DataSample

SMOOTHING = dict(type='LabelSmoothLoss', label_smooth_val=0.1)
UNMIXED = dict(num_classes=5, mixup_alpha=0)
#: A true class's target among 5, smoothed once by 0.1.
ONCE = pytest.approx(0.92)


def classifier(loss, mixing):
    """The model, and the list that receives the greatest target that each loss is taken against."""
    augments = [] if mixing is None else [dict(type='mmbatch.TokenLabelMixup', **mixing)]
    config = dict(
        type='ImageClassifier',
        _scope_='mmpretrain',
        backbone=dict(type='mmbatch.SmallCNN', widths=(4,), depth=1),
        neck=dict(type='GlobalAveragePooling'),
        data_preprocessor=dict(num_classes=5),
        head=dict(type='LinearClsHead', num_classes=5, in_channels=4, loss=loss),
        train_cfg=dict(augments=augments) if augments else None,
    )
    model, targets = MODELS.build(config), []
    model.backbone.register_forward_hook(lambda module, images, features: (features,))
    last = getattr(model.head.loss_module, 'ce', model.head.loss_module)
    forward = last.forward

    def record(scores, target, **options):
        targets.append(target.max().item())
        return forward(scores, target, **options)

    last.forward = record
    return model, targets


def samples():
    image = torch.zeros(3, 8, 8, dtype=torch.uint8)
    return [dict(inputs=image, data_samples=DataSample().set_gt_label(i)) for i in range(2)]


def take_loss(model, collate):
    model(**model.data_preprocessor(collate(samples()), True), mode='loss')


@pytest.mark.parametrize('loss', [SMOOTHING, dict(type='CrossEntropyLoss', use_soft=True)])
@pytest.mark.parametrize('place', ['model', 'function', 'object'])
def test_by_default_labels_are_smoothed_once(place, loss):
    model, targets = classifier(loss, UNMIXED if place == 'model' else None)
    collate = dict(
        model=default_collate,
        function=partial(mmbatch.token_label_collate, **UNMIXED),
        object=mmbatch.FastCollateTokenLabelMixup(**UNMIXED),
    )[place]
    prevent_double_smoothing(model, collate)
    take_loss(model, collate)
    assert targets == [ONCE]


def test_under_mmengines_own_loop_labels_are_smoothed_once(tmp_path):
    model, targets = classifier(SMOOTHING, UNMIXED)
    Runner(
        model,
        str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader(samples(), 2, collate_fn=default_collate),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=None, logger=None),
        log_level='ERROR',
    ).train()
    assert targets == [ONCE, ONCE]


def test_asking_both_to_smooth_is_refused():
    options = dict(UNMIXED, label_smoothing=0.1)
    with pytest.raises(InputError, match='smoothed twice'):
        prevent_double_smoothing(classifier(SMOOTHING, options)[0])
    with pytest.raises(InputError, match='smoothed twice'):
        prevent_double_smoothing(
            classifier(SMOOTHING, None)[0], partial(mmbatch.token_label_collate, **options)
        )
