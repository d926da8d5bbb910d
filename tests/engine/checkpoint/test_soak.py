"""All that can happen to a long run, in one run on two ranks with workers."""

import builtins
import errno
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from mmengine.dataset import BaseDataset
from mmengine.fileio import dump
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, HOOKS

from mmbatch.demo.shapes import SHAPES
from mmbatch.engine.launcher import load_config
from mmbatch.storage import file_reading
from tests.engine.checkpoint.test_kills import EVERY_THIRD, last_checkpoint, rewritten
from tests.engine.checkpoint.test_saving import cut
from tests.harness import ROOT
from tests.harness.processes import finish, launch, output, run_script
from tests.harness.recorder import records
from tests.harness.token_runs import write_token_run

STEPS = 30
#: How a launch ends, and the ranks' statuses. A rank whose peer is killed ends with an error.
ENDINGS = {'SIGKILL': [-signal.SIGKILL, 1], 'save': [-signal.SIGKILL, 1], 'SIGTERM': [143, 143]}

DATASETS.register_module('Listed', module=BaseDataset)


@HOOKS.register_module()
class Mishaps(Hook):
    """Follows the files in the current folder: ``fail`` fails one read, and ``pause`` pauses."""

    def before_run(self, runner):
        def failing_once(path, *args, **kwargs):
            with suppress(FileNotFoundError):
                os.rename('fail', 'failed')
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return builtins.open(path, *args, **kwargs)

        file_reading.open = failing_once

    def after_train_iter(self, runner, **_):
        while runner.rank == 0 and Path('pause').exists():
            Path('paused').touch()
            time.sleep(0.01)


def meet_second_job(config, work, first_job, cache_dir):
    """While the run pauses after a step, start a second job, and delete the annotation index."""
    folder = config.parent
    while not (folder / 'paused').exists():
        assert not first_job.done(), output(work)
        time.sleep(0.01)
    before = set(work.iterdir())
    argv = [ROOT / 'tools/train.py', config, '--work-dir', work, '--launcher', 'pytorch']
    assert run_script(argv, folder, folder / 'second', ranks=2) == [1, 1]
    assert output(folder / 'second').count('error: Another job is training in') == 2
    assert set(work.iterdir()) == before
    assert any((cache_dir / 'index').glob('*.index'))
    shutil.rmtree(cache_dir / 'index')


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
        'custom_imports.imports': ['tests.harness', __name__],
    }
    config = write_token_run(folder)
    # The second source gets an annotation file, whose records the annotation index holds.
    paths = sorted(folder.glob('night/*/*'))
    ids = {name: number for number, name in enumerate(sorted(SHAPES))}
    listed = [dict(img_path=str(path), gt_label=ids[path.parent.name]) for path in paths]
    dump(dict(metainfo=dict(classes=list(ids)), data_list=listed), folder / 'night.json')
    day, night = load_config(config).train_dataloader.dataset.datasets
    night = dict(type='Listed', ann_file=str(folder / 'night.json'), pipeline=night.pipeline)
    options['train_dataloader.dataset'] = dict(datasets=[day, night], ignore_keys=['classes'])
    return rewritten(config, options, ['Recorder', 'EMAHook', 'Killer', 'Mishaps'])


@pytest.mark.parametrize(('seed', 'by_epoch'), [(0, True), (1, False)])
def test_a_run_that_meets_every_mishap_ends_as_one_that_met_only_the_damaged_image(
    tmp_path, cache_dir, seed, by_epoch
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
        if number == 1:
            (tmp_path / 'pause').touch()
            (tmp_path / 'fail').touch()
        with ThreadPoolExecutor() as threads:
            kill = f'{ending}:{step}'
            job = threads.submit(launch, 'train', config, work, *arguments, ranks=2, KILL=kill)
            try:
                if number == 1:
                    meet_second_job(config, work, job, cache_dir)
            finally:
                (tmp_path / 'pause').unlink(missing_ok=True)
        statuses = job.result()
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

    assert (tmp_path / 'failed').exists()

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
