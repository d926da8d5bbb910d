"""MMEngine's ``ApexOptimWrapper``, on a mock of Apex, which needs CUDA."""

from contextlib import nullcontext

import torch
from mmengine.hooks import Hook
from mmengine.optim.optimizer import apex_optimizer_wrapper
from mmengine.registry import HOOKS

from mmbatch.engine.checkpoint.optimizers import consolidated_optimizers
from tests.harness.configs import toy_config
from tests.harness.in_process import train
from tests.harness.same import assert_same


class MockAmp:
    """Like ``apex.amp``, it has no state before ``initialize``."""

    def initialize(self, model, optimizer, **options):
        optimizer._amp_stash, self.steps = object(), 0
        return model, optimizer

    def scale_loss(self, loss, optimizer):
        self.steps += 1
        return nullcontext(loss)

    def state_dict(self):
        return {'steps': self.steps}

    def load_state_dict(self, state):
        self.steps = state['steps']


@HOOKS.register_module()
class ReadsBeforeTheFirstStep(Hook):
    """Reads the optimiser as a save at an early SIGTERM does. A resume also replays this hook."""

    def before_train(self, runner):
        with consolidated_optimizers(runner):
            runner.early_state = runner.optim_wrapper.state_dict()

    def before_train_epoch(self, runner):
        pass


def test_a_run_under_apex_resumes_exactly_and_can_save_before_its_first_step(tmp_path, monkeypatch):
    def run(resume=None):
        monkeypatch.setattr(apex_optimizer_wrapper, 'apex_amp', MockAmp())
        config = toy_config(tmp_path, **{'optim_wrapper.type': 'ApexOptimWrapper'})
        config.custom_hooks = [dict(type='ReadsBeforeTheFirstStep')]
        runner = train(config, resume)
        return runner, runner.optim_wrapper.state_dict()['apex_amp']

    (whole, scaler), (resumed, resumed_scaler) = run(), run(tmp_path / 'iter_5.pth')
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed_scaler == scaler and 'apex_amp' not in whole.early_state
    saved = torch.load(tmp_path / 'iter_5.pth')['optimizer']
    assert resumed.early_state['apex_amp'] == saved['apex_amp']
