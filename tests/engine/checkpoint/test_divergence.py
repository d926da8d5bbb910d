import shlex

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, OPTIM_WRAPPERS

from mmbatch.cli.main import main
from tests.engine.loops.test_train import NO_SAVES, both_loops
from tests.harness.configs import toy_config, write_config
from tests.harness.in_process import train
from tests.harness.processes import launch, output


@HOOKS.register_module()
class Spoil(Hook):
    """Makes the last rank's loss NaN at the steps from ``first`` to ``last``."""

    def __init__(self, first, last):
        self.steps = range(first, last + 1)

    def before_train_iter(self, runner, *_, **__):
        spoils = runner.iter + 1 in self.steps and runner.rank == runner.world_size - 1
        getattr(runner.model, 'module', runner.model).gain = float('nan') if spoils else 1.0


def spoiled(folder, by_epoch=True, last=8, **options):
    options = {'default_hooks.checkpoint.max_keep_ckpts': 2, **options}
    hooks = [dict(type='Spoil', first=8, last=last)]
    imports = dict(imports=['tests.harness', __name__])
    return toy_config(folder, by_epoch, **options, custom_hooks=hooks, custom_imports=imports)


def assert_the_good_checkpoints_are_left(folder):
    assert sorted(path.name for path in folder.glob('*.pth')) == ['iter_6.pth', 'iter_7.pth']
    weights = torch.load(folder / 'iter_7.pth', weights_only=False)['state_dict']
    assert all(value.isfinite().all() for value in weights.values())


@both_loops
def test_a_nan_loss_stops_the_run_with_a_command_that_shows_its_batch(tmp_path, by_epoch, capsys):
    config = spoiled(tmp_path, by_epoch, **{'randomness.seed': None})
    with pytest.raises(ValueError, match='The loss is nan at step 8') as stop:
        train(config)
    assert_the_good_checkpoints_are_left(tmp_path)
    command = shlex.split(str(stop.value).splitlines()[-1])
    config.custom_hooks = []
    ids = train(config, tmp_path / 'iter_7.pth').model.seen[0]['ids']
    capsys.readouterr()
    assert main(command[1:]) == 0
    shown = capsys.readouterr().out
    assert all(f' {number}.jpg' in shown for number in ids)


def test_a_nan_loss_on_one_rank_ends_all(tmp_path):
    config = write_config(spoiled(tmp_path), tmp_path)
    assert launch('train', config, tmp_path, ranks=2) == [1, 1]
    assert '--step 8 --world-size 2 --rank 1' in output(tmp_path)
    assert_the_good_checkpoints_are_left(tmp_path)


@OPTIM_WRAPPERS.register_module()
class ScalingOnTheCpu(OptimWrapper):
    """As ``AmpOptimWrapper``, which refuses the CPU."""

    def __init__(self, **options):
        super().__init__(**options)
        self.loss_scaler = torch.amp.GradScaler('cpu')

    def backward(self, loss):
        super().backward(self.loss_scaler.scale(loss))

    def step(self):
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='needs a scaler for the CPU')
def test_steps_that_the_scaler_skips_are_no_fault_until_none_is_left(tmp_path):
    options = {'optim_wrapper.type': 'ScalingOnTheCpu', 'train_cfg.max_epochs': 30}
    config = spoiled(tmp_path, last=20, **options)
    config.merge_from_dict(NO_SAVES)
    model = train(config).model
    assert len(model.seen) == 150 and all(p.isfinite().all() for p in model.parameters())
    config.custom_hooks[0].last = 150
    with pytest.raises(ValueError, match='nan at step 8, and at all 99 since'):
        train(config)
