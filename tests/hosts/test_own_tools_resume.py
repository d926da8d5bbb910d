"""mmpretrain's own script in new processes, where the config's imports come before mmcv's."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness.processes import environment
from tests.harness.recorder import records
from tests.hosts import recipes
from tests.hosts.test_own_tools import opted_in, tool_of


def test_mmpretrain_trains_with_colour_jitter_and_resumes_in_a_renamed_folder(tmp_path):
    tool, cfg = tool_of('mmpretrain'), recipes.resnet(tmp_path, [dict(type='Mixup', alpha=0.2)])
    cfg.train_dataloader.dataset.pipeline.insert(2, dict(type='ColorJitter', hue=(-0.4, -0.1)))
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=1)
    config = opted_in(cfg, tmp_path, whole=False)

    def run(*options):
        command = [sys.executable, tool, config, *options]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    run()
    renamed = Path(shutil.move(cfg.work_dir, tmp_path / 'renamed'))
    (renamed / 'epoch_2.pth').write_bytes(b'')
    run('--resume', '--work-dir', renamed)
    steps = records(renamed)
    assert len(steps) == 8 + 4 and steps[8:] == steps[4:8]
