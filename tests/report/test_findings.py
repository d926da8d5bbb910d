import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmbatch.report.summary import summarise
from tests.harness.toys import items, sources
from tests.report.test_summary import BATCHES, DATASET, SAMPLER, SCALES, plain


@HOOKS.register_module()
class NeedsTheModel(Hook):
    def before_train_epoch(self, runner):
        next(iter(runner.model.parameters()))

    def after_train_iter(self, runner, **_):
        pass


def texts(cfg, level):
    return [one['text'] for one in summarise(cfg)['findings'] if one['level'] == level]


def test_a_correct_config_has_no_findings(tmp_path):
    assert summarise(plain(tmp_path))['findings'] == []


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (
            {DATASET: sources(398, 2), 'train_cfg.max_epochs': 8},
            'repeats Items #1 400 times, and the data as a whole 8 times',
        ),
        ({f'{SAMPLER}.source_ratio': [1, 0]}, 'never draws from Items #1'),
        ({DATASET: sources(14, 600), f'{SAMPLER}.epoch_size': 20}, 'draws only 2.5% of Items #1'),
        (
            {f'{SAMPLER}.source_ratio': {'_delete_': True, '0': [3, 1], '3': [1, 1]}},
            'a value for epoch 3',
        ),
        (
            {
                DATASET: dict(_delete_=True, **items(400)),
                SAMPLER: dict(source_ratio=None, balance=1, labels=['cat'] * 399 + ['yeti']),
            },
            'the samples of yeti 600 times',
        ),
        ({BATCHES: SCALES}, 'At 48×48 a rank gets one image'),
        ({BATCHES: dict(SCALES, progressive={'0': (0, 32)})}, 'No step has the scale 48×48'),
        (
            {BATCHES: dict(SCALES, scales=[32], group_by_aspect=True, aspect_ratios=[9] * 20)},
            'of all pixels are padding',
        ),
        ({'auto_scale_lr': dict(base_batch_size=16)}, '--auto-scale-lr` would use 0.025'),
        ({'param_scheduler.0.end': 500}, 'stops after 15 steps, but its CosineAnnealingLR goes on'),
        ({'val_dataloader.dataset.ann_file': 'absent.json'}, 'absent.json'),
    ],
)
def test_a_likely_mistake_gets_one_warning(tmp_path, options, message):
    (text,) = texts(plain(tmp_path, **options), 'warning')
    assert message in text


def test_a_hook_that_cannot_be_followed_is_named(tmp_path):
    (text,) = texts(plain(tmp_path, custom_hooks=[dict(type='NeedsTheModel')]), 'note')
    assert 'NeedsTheModel is not called here at after_train_iter, and failed here' in text


def test_an_unset_seed_is_pointed_out(tmp_path):
    (text,) = texts(plain(tmp_path, **{'randomness.seed': None}), 'note')
    assert 'sets no seed' in text
