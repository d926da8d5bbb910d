"""Growing sizes under the loops. The oracle for a rate is MMEngine's, in a run at one size."""

import math
from collections import Counter
from itertools import accumulate

import pytest
import torch

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.checkpoints import load_plain_values
from mmbatch.report.summary import summarise
from tests.engine.loops.test_train import NO_SAVES, both_loops, scaled
from tests.harness.configs import toy_config, write_config
from tests.harness.in_process import calls_of, train
from tests.harness.processes import finish
from tests.harness.toys import sources

GROW = scaled([16, 32, 48], grow=True)
SCHEDULERS = {
    'by step': [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=4),
        dict(type='CosineAnnealingLR', by_epoch=False, begin=4, eta_min=0.01),
    ],
    'converted': [dict(type='CosineAnnealingLR', convert_to_iter_based=True)],
    'by epoch': [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=4),
        dict(type='MultiStepLR', milestones=[2, 4]),
    ],
}
RUNS = [(True, name) for name in SCHEDULERS] + [(False, 'by step')]


def config(folder, by_epoch=True, schedulers='by step', **options):
    """Five epochs of five steps."""
    length = {'train_cfg.max_epochs': 5} if by_epoch else {'train_cfg.max_iters': 25}
    own = {'param_scheduler': SCHEDULERS[schedulers], 'train_cfg.val_interval': 100}
    return toy_config(folder, by_epoch, **{**GROW, **length, **own, **options})


def rates(runner):
    """Return the learning rate of each step."""
    return [call[-1] for call in calls_of(runner).calls if call[0] == 'after_train_iter']


def sides(runner):
    return [step['scale'][0] for step in runner.model.seen]


@pytest.mark.parametrize(('by_epoch', 'schedulers'), RUNS)
def test_the_rate_is_that_of_a_plain_run_with_as_much_of_its_compute_spent(
    tmp_path, by_epoch, schedulers
):
    plain = train(config(tmp_path, by_epoch, schedulers, **NO_SAVES, **scaled([48])))
    grown = train(config(tmp_path, by_epoch, schedulers, **NO_SAVES))
    assert sides(grown) == [16] * 15 + [32] * 5 + [48] * 5
    *before, total = accumulate((side**2 for side in sides(grown)), initial=0)
    assert rates(grown) == pytest.approx([rates(plain)[25 * spent // total] for spent in before])
    assert len(set(rates(grown))) > 3


@pytest.mark.parametrize(('by_epoch', 'schedulers'), RUNS)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, by_epoch, schedulers):
    unbroken = train(config(tmp_path, by_epoch, schedulers))
    for step in (7, 15, 22):
        again = config(tmp_path / 'again', by_epoch, schedulers, **NO_SAVES)
        resumed = train(again, tmp_path / f'iter_{step}.pth')
        assert resumed.model.seen == unbroken.model.seen[step:]
        assert rates(resumed) == rates(unbroken)[step:]


@pytest.mark.parametrize(('by_epoch', 'schedulers'), RUNS)
def test_a_new_rate_on_a_resume_follows_the_compute_too(tmp_path, by_epoch, schedulers):
    lower = {'optim_wrapper.optimizer.lr': 0.05, **NO_SAVES}
    train(config(tmp_path, by_epoch, schedulers))
    again = config(tmp_path / 'again', by_epoch, schedulers, **lower)
    resumed = train(again, tmp_path / 'iter_17.pth')
    assert rates(resumed) == pytest.approx(rates(train(again))[17:])


def test_a_longer_run_is_another_plan_unless_the_sizes_keep_their_epochs(tmp_path):
    train(config(tmp_path))
    longer = {'train_cfg.max_epochs': 7, **NO_SAVES}
    with pytest.raises(InputError, match='grow'):
        train(config(tmp_path / 'a', **longer), tmp_path / 'iter_22.pth')
    kept = config(tmp_path / 'b', **longer, **scaled([16, 32, 48], grow=True, epochs=5))
    resumed = train(kept, tmp_path / 'iter_22.pth')
    assert sides(resumed) == [48] * 13
    assert rates(resumed) == pytest.approx(rates(train(kept))[22:])


def test_a_loader_that_a_hook_swaps_in_goes_on_growing(tmp_path):
    cfg = config(tmp_path, **NO_SAVES)
    cfg.custom_hooks.append(dict(type='Swap', epoch=2, dataset=sources(9, 3)))
    runner = train(cfg)
    assert sides(runner) == [16] * 13 + [32] * 3 + [48] * 3
    assert runner.optim_wrapper.get_lr()['lr'][0] < 0.011


@both_loops
def test_an_inspection_gives_the_stages_of_the_run(tmp_path, by_epoch):
    cfg = config(tmp_path, by_epoch, **NO_SAVES)
    summary, seen = summarise(cfg), sides(train(cfg))
    assert {row['width']: row['steps'] for row in summary['scales']} == Counter(seen)
    begun = [(stage['first_step'], stage['causes']) for stage in summary['stages']]
    assert begun == [(1, []), (seen.index(32) + 1, ['grow']), (seen.index(48) + 1, ['grow'])]
    total = sum(side**2 for side in seen)
    shares = [row['pixel_share'] for row in summary['scales']]
    assert shares == pytest.approx([seen.count(side) * side**2 / total for side in (16, 32, 48)])


def test_two_ranks_grow_together_and_resume_to_the_same_weights(tmp_path):
    cfg = config(tmp_path, **{'train_dataloader.dataset': sources(18, 6)})
    path = write_config(cfg, tmp_path)
    finish('train', path, tmp_path / 'whole', ranks=2)
    finish('train', path, tmp_path / 'again', '--resume', tmp_path / 'whole/iter_8.pth', ranks=2)
    whole, again = (
        load_plain_values(str(tmp_path / name / 'iter_15.pth')) for name in ('whole', 'again')
    )
    torch.testing.assert_close(again['state_dict'], whole['state_dict'], rtol=0, atol=0)
    assert whole['mmbatch']['fingerprint']['grow'] == {0: [0], 3: [1], 4: [2]}
    last = 0.01 + 0.09 * (1 + math.cos(math.pi * 10 / 11)) / 2  # The cosine has steps 0 to 10.
    assert whole['optimizer']['param_groups'][0]['lr'] == pytest.approx(last)
