"""Every registered scheduler and optimiser goes through a file that is loaded safely."""

import inspect
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS

from mmbatch import compat
from tests.engine.checkpoint.test_resume import assert_goes_on_as
from tests.harness.configs import toy_config
from tests.harness.in_process import train

NEEDED = dict(
    param_name='lr', step_size=2, milestones=[2, 4], gamma=0.5, T_max=8, eta_max=0.5,
    total_steps=8, periods=[4, 4], restart_weights=[1, 0.5], end=8, patience=0, eta_min=0,
)  # fmt: skip


def registered(root):
    compat.apply()
    for host in filter(find_spec, ('mmdet', 'mmpose', 'mmpretrain', 'mmseg')):
        import_module(f'{host}.engine')
    return [cls for each in (root, *root.children.values()) for cls in each.module_dict.values()]


def reloaded(state, folder):
    torch.save(state, folder / 'state.pth')
    return torch.load(folder / 'state.pth')  # As MMEngine does: safely, from torch 2.6.


def test_every_scheduler_goes_on_from_its_saved_state(tmp_path):
    def build(cls):
        takes = {
            name
            for base in cls.__mro__
            for name in inspect.signature(base.__init__).parameters
            if name != 'param_name' or name in inspect.signature(cls).parameters
        }
        weight = torch.nn.Parameter(torch.ones(1))
        wrapper = OptimWrapper(torch.optim.SGD([weight], 0.1, momentum=0.9, weight_decay=0.1))
        arguments = ConfigDict({name: NEEDED[name] for name in takes & NEEDED.keys()})
        return wrapper, cls(optimizer=wrapper, **arguments)

    def advance(wrapper, scheduler):
        for _ in range(3):
            wrapper.optimizer.step()
            scheduler.step(*[{'loss': 1.0}] * hasattr(scheduler, 'monitor'))
        return wrapper.state_dict()['param_groups']

    classes = registered(PARAM_SCHEDULERS)
    assert len(classes) >= 29
    for cls in classes:
        first, second = build(cls), build(cls)
        advance(*first)
        states = reloaded([part.state_dict() for part in first], tmp_path)
        for part, state in zip(second, states, strict=True):
            part.load_state_dict(state)
        assert advance(*second) == advance(*first), cls


def test_every_optimizer_goes_on_from_its_saved_state(tmp_path):
    def advance(optimiser, weight):
        def closure():
            loss = (weight - torch.arange(4.0).view(2, 2)).pow(4).sum()
            (gradient,) = torch.autograd.grad(loss, weight)
            is_sparse = isinstance(optimiser, torch.optim.SparseAdam)
            weight.grad = gradient.to_sparse() if is_sparse else gradient
            return loss

        for _ in range(2):
            closure()
            optimiser.step(*[closure] * isinstance(optimiser, torch.optim.LBFGS))
        return weight.tolist()

    # The first is abstract. The second needs ranks, and has a test on them.
    apart = ('Optimizer', 'ZeroRedundancyOptimizer')
    classes = [cls for cls in registered(OPTIMIZERS) if cls.__name__ not in apart]
    assert len(classes) >= 13
    for cls in classes:
        weight = torch.nn.Parameter(torch.full((2, 2), 0.5))
        first = cls([weight], lr=0.01)
        copy = torch.nn.Parameter(torch.tensor(advance(first, weight)))
        second = cls([copy], lr=0.01)
        second.load_state_dict(reloaded(first.state_dict(), tmp_path))
        assert advance(second, copy) == advance(first, weight), cls


@pytest.mark.parametrize(
    'options',
    [
        {'param_scheduler': [dict(type='OneCycleLR', eta_max=0.1, total_steps=15, by_epoch=False)]},
        {'train_dataloader.dataset.datasets.0.metainfo': dict(joints={0: dict(name='nose')}),
         'train_dataloader.dataset.datasets.1.metainfo': dict(joints={0: dict(name='nose')})},
        {'optim_wrapper.paramwise_cfg': dict(custom_keys={'net': dict(lr_mult=2, tag=dict(a=1))})},
    ],
    ids=['one cycle', 'nested metainfo', 'nested settings of a group'],
)  # fmt: skip
def test_a_run_resumes_from_its_own_checkpoint(tmp_path, options):
    unbroken = train(toy_config(tmp_path, **options))
    resumed = train(toy_config(tmp_path / 'again', **options), tmp_path / 'iter_7.pth')
    assert_goes_on_as(resumed, unbroken, 7)
