"""All that can happen to a long run, in one run on two ranks with workers."""

import random
import signal

import pytest
import torch

from tests.engine.checkpoint.test_kills import EVERY_THIRD, last_checkpoint, rewritten
from tests.engine.checkpoint.test_saving import cut
from tests.harness.processes import finish, launch, output
from tests.harness.recorder import records
from tests.harness.token_runs import write_token_run

STEPS = 30
#: How a launch ends, and the ranks' statuses. A rank whose peer is killed ends with an error.
ENDINGS = {'SIGKILL': [-signal.SIGKILL, 1], 'save': [-signal.SIGKILL, 1], 'SIGTERM': [143, 143]}


def soak_config(folder, by_epoch):
    """Epochs of 3 steps, with no seed. Of every third step's checkpoints, two are kept."""
    loop = dict(max_epochs=STEPS // 3, val_interval=4) if by_epoch else dict(max_iters=STEPS)
    options = {
        'train_cfg': {'_delete_': True, 'by_epoch': by_epoch, 'val_interval': 12, **loop},
        'train_dataloader.num_workers': 2,
        'train_dataloader.persistent_workers': by_epoch,
        'log_processor.by_epoch': by_epoch,
        'optim_wrapper.accumulative_counts': 2,
        'param_scheduler': [dict(type='CosineAnnealingLR', by_epoch=False)],
        'default_hooks.checkpoint': EVERY_THIRD | dict(max_keep_ckpts=2),
    }
    return rewritten(write_token_run(folder), options, ['Recorder', 'EMAHook', 'Killer'])


@pytest.mark.parametrize(('seed', 'by_epoch'), [(0, True), (1, False)])
def test_a_run_that_meets_every_mishap_ends_as_one_that_met_only_the_damaged_image(
    tmp_path, seed, by_epoch
):
    rng, work = random.Random(seed), tmp_path / 'work'
    config = soak_config(tmp_path, by_epoch)
    damaged = rng.choice(sorted(tmp_path.glob('day/*/*')))
    damaged.write_bytes(damaged.read_bytes()[:60])

    endings = rng.sample([*ENDINGS, 'SIGTERM'], 4)
    mishaps = rng.sample([{'cut'}, {'move'}, {'cut', 'move'}, set()], 4)
    start, seeding = 0, ['--cfg-options', f'randomness.seed={seed}']
    for number, (ending, mishap) in enumerate(zip(endings, mishaps, strict=True)):
        step, before = 7 + 6 * number + rng.randrange(3), len(records(work))
        # Only the first launch is told the seed.
        arguments = ['--resume', *([] if number else seeding)]
        statuses = launch('train', config, work, *arguments, ranks=2, KILL=f'{ending}:{step}')
        assert sorted(statuses) == ENDINGS[ending], output(work)
        assert records(work)[before]['iter'] == start

        saved = sorted(int(path.stem.removeprefix('iter_')) for path in work.glob('iter_*.pth'))
        start = saved[-1]
        assert start == last_checkpoint(work)['meta']['iter'] >= step - 3
        if 'cut' in mishap:
            cut(work / f'iter_{start}.pth')
            start = saved[-2]
        if 'move' in mishap:
            work = work.rename(tmp_path / f'moved{number}')
    finish('train', config, work, '--resume', ranks=2)
    assert f'passed over 1 damaged file(s). Mend or replace them:\n  {damaged}' in output(work)

    whole = tmp_path / 'whole'
    finish('train', config, whole, *seeding, ranks=2)
    for rank in (0, 1):
        steps, lines = records(whole, rank), records(work, rank)
        assert {line['iter'] for line in lines} == set(range(STEPS))
        assert lines == [steps[line['iter']] for line in lines]
    ours, theirs = last_checkpoint(work), last_checkpoint(whole)
    assert ours['meta']['iter'] == theirs['meta']['iter'] == STEPS
    for key in ('state_dict', 'ema_state_dict', 'optimizer'):
        states = [checkpoint[key].get('state', checkpoint[key]) for checkpoint in (ours, theirs)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
