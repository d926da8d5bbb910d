"""The hosts' own samplers, hooks and modules that keep state outside the checkpoint."""

from importlib import import_module
from itertools import islice

import numpy as np
import pytest
from mmengine.dataset import ConcatDataset
from torch.utils.data import BatchSampler

from mmbatch import compat
from mmbatch.engine.launcher import load_config
from mmbatch.hosts import HOSTS
from mmbatch.samplers.foreign import ForeignPlan
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.engine.loops.test_train import LOADER
from tests.harness.configs import toy_config
from tests.harness.in_process import log_of, recorded_steps, train
from tests.harness.pose_runs import pose_config
from tests.harness.same import assert_same, assert_same_steps
from tests.harness.toys import Items, items
from tests.hosts import recipes


def host(module):
    compat.apply()
    return pytest.importorskip(module)


@pytest.mark.parametrize('rank', [0, 1])
@pytest.mark.parametrize('kind', ['mmpose', 'mmdet', 'sample sizes'])
def test_a_live_sampler_jumps_to_the_batches_that_it_would_have_reached(kind, rank):
    def batches():
        dataset = ConcatDataset([Items(14), Items(5)])
        if kind == 'mmpose':
            parts = [dict(type=Items, size=size) for size in (14, 5)]
            layout = dict(from_file='configs/_base_/datasets/coco.py')
            dataset = host('mmpose.datasets').CombinedDataset(layout, parts)
        if kind == 'sample sizes':
            sampler = host('mmdet.datasets').CustomSampleSizeSampler(dataset, [9, -1], seed=3)
        else:
            sampler = host(f'{kind}.datasets').MultiSourceSampler(dataset, 4, [3, 1], seed=3)
        sampler.rank, sampler.world_size = rank, 2
        return BatchSampler(sampler, 4, False)

    own, epochs, plan = batches(), [], ForeignPlan(batches())
    for epoch in range(4):
        own.sampler.set_epoch(epoch)
        epochs.append(list(islice(own, len(own))))
    for epoch in (2, 3, 0, 1):
        assert list(islice(plan.batches(epoch, 1), len(epochs[0]) - 1)) == epochs[epoch][1:]


def test_mmdets_grouping_sampler_keeps_its_quotas_and_resumes_with_any_workers(tmp_path):
    def config(folder, workers):
        fields = dict(width=[1, 3] * 7, height=[2] * 14)
        parts = [items(14, 0, fields), items(6, 1000, fields)]
        options = {LOADER + 'dataset.datasets': parts, LOADER + 'num_workers': workers}
        options[LOADER + 'sampler.type'] = 'mmdet.GroupMultiSourceSampler'
        return toy_config(folder, False, **options, **{'randomness.seed': None})

    host('mmdet.datasets')
    whole = train(config(tmp_path, 1))
    assert_goes_on_as(train(config(tmp_path / 'again', 0), tmp_path / 'iter_7.pth'), whole, 7)
    ids = np.array([step['ids'] for step in whole.model.seen])
    assert ((ids >= 1000).sum(axis=1) == 1).all() and set((ids % 2).sum(axis=1)) == {0, 4}


def test_yolox_resumes_with_mmdets_own_batch_resize(tmp_path):
    host('mmdet.models')
    config = recipes.yolox(tmp_path)
    resize = dict(type='BatchSyncRandomResize', random_size_range=(128, 192), interval=2)
    config.model.data_preprocessor.batch_augments = [resize]
    config.train_dataloader.num_workers = 0
    config.train_cfg.max_epochs = 3
    whole = recorded_steps(config)
    assert whole[5].inputs.shape[-1] >= 128
    assert_same_steps(recorded_steps(config, tmp_path / 'work' / 'epoch_2.pth'), whole)


def test_rtmo_resumes_with_mmposes_own_sampler_and_batch_resize(tmp_path, real_data, monkeypatch):
    host('mmpose.models')
    monkeypatch.chdir(tmp_path)
    config = load_config(pose_config(tmp_path, 'rtmo-s', real_data))
    resize = dict(type='BatchSyncRandomResize', random_size_range=(64, 96), interval=1)
    config.model.data_preprocessor.batch_augments = [resize]
    loader = config.train_dataloader
    loader.sampler = dict(type='MultiSourceSampler', batch_size=4, source_ratio=[2, 1, 1])
    loader.num_workers, loader.dataset.datasets[0].indices = 0, 4
    config.custom_hooks = [hook for hook in config.custom_hooks[1:] if hook.type != 'Recorder']
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    config.default_hooks.checkpoint = dict(type='CheckpointHook', interval=1)
    config.work_dir = str(tmp_path / 'work')
    whole = recorded_steps(config)
    assert_same_steps(recorded_steps(config, tmp_path / 'work' / 'epoch_2.pth'), whole)


def _small(value):
    """A config whose images are resized to 64 or 96 pixels."""
    if isinstance(value, dict):
        resized = {'scale': [(96, 64), (96, 96)]} if value.get('type') == 'RandomResize' else {}
        return {key: _small(item) for key, item in value.items()} | resized
    return [_small(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    'sampler',
    [{}, dict(type='mmbatch.MultiSourceSampler', group_by_aspect=True)],
    ids=['own', 'ours'],
)
def test_soft_teacher_resumes_with_its_hook_and_either_sampler(tmp_path, sampler):
    host('mmdet.models')
    name = 'mmdet::soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
    options = {
        'model.detector.backbone': dict(depth=18, base_channels=8, init_cfg=None),
        'model.detector.neck.in_channels': [8, 16, 32, 64],
        'model.detector.roi_head.bbox_head': dict(num_classes=2, fc_out_channels=8),
        'model.detector.train_cfg.rpn_proposal.max_per_img': 8,
        'model.detector.test_cfg.rpn.max_per_img': 8,
        'train_dataloader.sampler': dict(batch_size=4, source_ratio=[1, 3], **sampler),
        'train_cfg.max_iters': 5,
        'optim_wrapper.optimizer.lr': 1e-5,
        'default_hooks.checkpoint': dict(type='CheckpointHook', by_epoch=False, interval=3),
    }
    config = recipes.stock(name, tmp_path, options)
    parts = recipes.draw_blocks(tmp_path, (6, 8), None)['datasets']
    for part, own in zip(parts, config.train_dataloader.dataset.datasets, strict=True):
        part['pipeline'] = _small(own.to_dict()['pipeline'])
    config.train_dataloader.dataset.datasets = parts
    whole = train(config, launched=True)
    resumed = train(config, tmp_path / 'work' / 'iter_3.pth', launched=True)
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert 'not restore' not in log_of(resumed)


def test_mmpretrains_recipe_switch_and_precise_statistics_resume_exactly(tmp_path):
    host('mmpretrain.models')
    config = recipes.resnet(tmp_path, [dict(type='Mixup', alpha=1.0)])
    cutmix = dict(augments=[dict(type='CutMix', alpha=1.0)])
    loss = dict(type='LabelSmoothLoss', label_smooth_val=0.2)
    recipe = dict(action_epoch=2, batch_augments=cutmix, loss=loss)
    config.custom_hooks = [
        dict(type='SwitchRecipeHook', schedule=[recipe]),
        dict(type='PreciseBNHook', num_samples=4),
        dict(type='EMAHook', ema_type='MomentumAnnealingEMA'),
    ]
    config.train_cfg.max_epochs = 3
    whole = train(config, launched=True)
    for epoch in (1, 2):
        resumed = train(config, tmp_path / 'work' / f'epoch_{epoch}.pth', launched=True)
        assert_same(resumed.model.state_dict(), whole.model.state_dict())
        assert 'not restore' not in log_of(resumed)


def test_a_stock_model_and_its_hooks_leave_nothing_to_name(tmp_path):
    host('mmdet.models')
    config = recipes.yolox(tmp_path)
    config.train_dataloader.num_workers = 0
    train(config, launched=True)
    resumed = train(config, tmp_path / 'work' / 'epoch_3.pth', launched=True)
    assert 'not restore' not in log_of(resumed) and resumed.model.bbox_head.use_l1


@pytest.mark.parametrize(
    'record', [h for h in HOSTS if h.stateful_attributes], ids=lambda h: h.package
)
def test_a_hosts_classes_have_the_attributes_that_its_record_lists(record):
    host(record.package)
    registries = import_module(f'{record.package}.registry')
    for name, attributes in record.stateful_attributes.items():
        cls = (registries.HOOKS if name.endswith('Hook') else registries.MODELS).get(name)
        assert set(attributes.split()) <= set(cls.__init__.__code__.co_names), name
