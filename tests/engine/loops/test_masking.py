"""Unlabelled classes stay out of the loss in whole runs."""

from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, LOOPS
from mmengine.runner import EpochBasedTrainLoop

from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.errors import InputError
from tests.harness.in_process import train
from tests.harness.partial_sources import CLASSES, SOURCES, rtmdet, write_sources
from tests.harness.same import assert_same

pytest.importorskip('mmdet')


@HOOKS.register_module()
class LearnedClasses(Hook):
    """Notes each sample's source, with the classes that get a gradient outside its boxes."""

    def __init__(self, rebuilds=False):
        self.rebuilds = rebuilds

    def before_run(self, runner):
        LearnedClasses.seen, LearnedClasses.logits = [], []
        runner.model.bbox_head.rtm_cls[0].register_forward_hook(self.keep)

    @staticmethod
    def keep(layer, args, logits):
        if logits.requires_grad:
            logits.retain_grad()
            LearnedClasses.logits.append(logits)

    def before_train_epoch(self, runner):
        if self.rebuilds and runner.epoch == 1:
            runner.train_loop.dataloader = runner.build_dataloader(runner.cfg.train_dataloader)

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        for sample, grad in zip(data_batch['data_samples'], self.logits.pop().grad, strict=True):
            y, x = torch.meshgrid(*(8 * torch.arange(n) for n in grad.shape[1:]), indexing='ij')
            boxes = getattr(sample.gt_instances.bboxes, 'tensor', sample.gt_instances.bboxes)
            x1, y1, x2, y2 = boxes.T[..., None, None]
            is_inside = ((x1 < x) & (x < x2) & (y1 < y) & (y < y2)).any(0)
            row = grad[:, ~is_inside].any(1)
            names = [name for name, is_learned in zip(CLASSES, row, strict=True) if is_learned]
            self.seen.append((sample.source_name, names))


@pytest.fixture
def cfg(tmp_path):
    cfg = rtmdet(tmp_path, write_sources(tmp_path))
    cfg.custom_hooks.append(dict(type='LearnedClasses'))
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    return cfg


def assert_each_source_teaches_only_its_classes():
    labelled = [(source, names) for source, names in LearnedClasses.seen if source != 'empty']
    assert {source for source, _ in labelled} == {'cats', 'kittens', 'pets'}
    assert all(names == SOURCES[source][1] for source, names in labelled)


def test_a_run_masks_by_default_resumes_exactly_and_stores_no_trace(cfg):
    whole = train(cfg, launched=True)
    assert_each_source_teaches_only_its_classes()
    assert ('empty', list(CLASSES)) in LearnedClasses.seen
    resumed = train(cfg, Path(cfg.work_dir, 'iter_1.pth'), launched=True)
    assert_same(resumed.model.state_dict(), whole.model.state_dict())

    stored = read_checkpoint(str(Path(cfg.work_dir, 'iter_4.pth')))
    assert stored['state_dict'].keys() == whole.model.state_dict().keys()
    assert 'mmbatch' not in str(whole.cfg.model) and 'unlabelled' not in stored['meta']['cfg']
    (ema,) = [hook.ema_model for hook in whole.hooks if hasattr(hook, 'ema_model')]
    for model in (whole.model, ema.module):
        assert not (model._forward_pre_hooks or model.bbox_head._forward_hooks)


def test_a_rebuilt_loader_is_masked_too_and_so_is_half_precision(cfg):
    cfg.custom_hooks[1:] = [dict(type='LearnedClasses', rebuilds=True)]
    with torch.autocast('cpu', torch.bfloat16, cache_enabled=False):
        train(cfg, launched=True)
    del LearnedClasses.seen[:8]
    assert_each_source_teaches_only_its_classes()


def test_a_head_or_a_loop_that_cannot_mask_is_refused_before_the_first_step(cfg):
    LOOPS.register_module('OwnLoop', force=True, module=type('OwnLoop', (EpochBasedTrainLoop,), {}))
    own_loop = cfg.copy()
    own_loop.train_cfg = {**cfg.train_cfg, 'type': 'OwnLoop'}
    with pytest.raises(InputError, match=r'OwnLoop.*annotates: all'):
        train(own_loop, launched=True)
    cfg.model.bbox_head.loss_cls.activated = True
    with pytest.raises(InputError, match=r'RTMDetSepBNHead.*annotates: all'):
        train(cfg, launched=True)
    assert not list(Path(cfg.work_dir).glob('*.pth'))


@pytest.mark.parametrize('by_epoch', [True, False])
def test_a_hosts_own_loop_is_refused_if_it_would_ignore_the_data_file(tmp_path, by_epoch):
    data = write_sources(tmp_path, count=2)

    def train_as_the_host():
        cfg = rtmdet(tmp_path)
        loader = cfg.train_dataloader
        loader.dataset = dict(type='mmbatch.Sources', data=data, pipeline=loader.dataset.pipeline)
        loader.sampler, loader.num_workers = dict(type='DefaultSampler'), int(not by_epoch)
        loader.persistent_workers = False
        cfg.train_cfg = dict(by_epoch=by_epoch, **{'max_epochs' if by_epoch else 'max_iters': 1})
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        train(cfg)

    with pytest.raises(InputError, match=r'BasedTrainLoop would not keep.*annotates: all'):
        train_as_the_host()
    for source in data['sources'].values():
        source.update(share=1, **{} if source.get('background') else dict(annotates='all'))
    with pytest.raises(InputError, match="DefaultSampler doesn't follow the data file's share"):
        train_as_the_host()
