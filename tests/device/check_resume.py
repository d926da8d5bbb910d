"""A real run on the training device, killed and resumed.

Its processes start afresh, as a forked one can't use CUDA. That is too slow for the suite, which
has kills of its own on the CPU, so only ``make check-device`` runs this file.
"""

import json
import signal
import subprocess
import sys

import pytest
from mmengine.device import get_device

from tests.harness import ROOT
from tests.harness.token_runs import write_token_run

ON_CPU = get_device() == 'cpu'
PINS = get_device() in ('cuda', 'npu')
SAVED, KILLED, LAST = 15, 29, 36
#: Six steps make an epoch, so the resume begins in the middle of one.
SETTINGS = f"""
custom_imports = dict(imports=['tests.device.watching'])
custom_hooks = [dict(type='Watcher', kill_after={KILLED})]
visualizer = dict(type='BlindVisualizer', name='blind', vis_backends=[])
train_dataloader.update(num_workers=2, persistent_workers=True, pin_memory={PINS})
train_cfg.update(max_epochs={LAST // 6}, val_interval={LAST // 6})
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.02, momentum=0.9))
default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval={SAVED}))
"""


def train(config, *options):
    """The exit status, and the steps that this process took."""
    command = [sys.executable, ROOT / 'tools/train.py', config, *options, *['--amp'] * PINS]
    status = subprocess.run(command, cwd=ROOT, timeout=120).returncode
    record = config.parent / 'work/steps.jsonl'
    assert record.exists(), f'The run ended with status {status} before its first step.'
    steps = {step['number']: step for step in map(json.loads, record.read_text().splitlines())}
    record.unlink()
    return status, steps


def test_a_killed_run_resumes_with_the_same_batches_draws_and_losses(tmp_path, record_property):
    config = write_token_run(tmp_path)
    config.write_text(config.read_text('utf-8') + SETTINGS, 'utf-8')
    status, first = train(config)
    assert (status, list(first)) == (-signal.SIGKILL, list(range(1, KILLED + 1)))
    status, second = train(config, '--resume')
    assert (status, list(second)) == (0, list(range(SAVED + 1, LAST + 1)))

    repeated = [(first[number], second[number]) for number in range(SAVED + 1, KILLED + 1)]
    for field in ('pixels', 'draw'):
        assert [a[field] for a, _ in repeated] == [b[field] for _, b in repeated]
        assert len({a[field] for a, _ in repeated}) == len(repeated)
    assert {step['device'] for step in second.values()} == {get_device()}
    # An accelerator's kernels sum in no fixed order, and float16 makes more of that.
    losses = [a['loss'] for a, _ in repeated], [b['loss'] for _, b in repeated]
    assert losses[1] == pytest.approx(losses[0], rel=0 if ON_CPU else 1e-2, abs=0)
    gap = max(abs(b / a - 1) for a, b in zip(*losses, strict=True))
    record_property(f'{len(repeated)} repeated losses', f'within {gap:.0e}' if gap else 'bit-equal')
