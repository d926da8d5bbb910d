import os
import sys
from types import SimpleNamespace

import pytest
import torch
from mmengine.config import Config
from mmengine.dist import utils as mmengine_dist

from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.engine.launch import ranks as launch_ranks
from tests.harness.configs import toy_config, write_config
from tests.harness.processes import finish


@pytest.mark.parametrize(
    ('device', 'backend'), [('cpu', 'gloo'), ('cuda', 'nccl'), ('npu', 'hccl')]
)
@pytest.mark.parametrize(
    ('launcher', 'names'),
    [
        ('pytorch', 'RANK WORLD_SIZE LOCAL_RANK'),
        ('slurm', 'SLURM_PROCID SLURM_NTASKS SLURM_LOCALID'),
        ('mpi', 'OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK'),
    ],
)
def test_each_launcher_opens_the_group_that_the_device_needs(
    monkeypatch, launcher, names, device, backend
):
    opened, chosen = [], []
    environ = dict(zip(names.split(), '583', strict=True), MASTER_ADDR='127.0.0.1')
    monkeypatch.setattr(os, 'environ', environ)
    monkeypatch.setattr(launch_ranks, 'get_device', lambda: device)
    monkeypatch.setattr(mmengine_dist, 'is_npu_available', lambda: device == 'npu')
    monkeypatch.setattr(mmengine_dist.mp, 'set_start_method', lambda method: None)
    monkeypatch.setitem(sys.modules, 'torch_npu', SimpleNamespace())
    monkeypatch.setattr(torch, 'npu', SimpleNamespace(set_device=chosen.append), raising=False)
    monkeypatch.setattr(torch.cuda, 'set_device', chosen.append)
    monkeypatch.setattr(
        torch.distributed, 'init_process_group', lambda backend, **_: opened.append(backend)
    )
    cfg = Config({'launcher': launcher, 'env_cfg': {'dist_cfg': {'backend': 'nccl', 'port': 1234}}})

    launch_ranks.join_ranks(cfg)
    if not opened:
        # What the Runner does next.
        mmengine_dist.init_dist(cfg.launcher, **cfg.env_cfg.dist_cfg)

    assert opened == [backend]
    assert chosen == ([] if device == 'cpu' else [3])
    assert [environ[name] for name in ('RANK', 'WORLD_SIZE', 'MASTER_PORT')] == ['5', '8', '1234']


def test_sync_bn_works_on_cpu_ranks_and_stays_in_the_saved_config(tmp_path):
    cfg = toy_config(tmp_path, sync_bn='torch', **{'train_cfg.max_epochs': 1})
    cfg.custom_imports = dict(imports=['tests.harness'])
    finish('train', write_config(cfg, tmp_path), tmp_path / 'run', ranks=2)
    assert Config.fromfile(tmp_path / 'run/config.py').sync_bn == 'torch'
    # A checkpoint stores each buffer that differs from rank 0's.
    assert read_checkpoint(str(tmp_path / 'run/iter_2.pth'))['mmbatch']['ranks'] == [{}, {}]
