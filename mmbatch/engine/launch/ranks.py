"""Joins a run's processes into a group, whichever launcher started them."""

import os
import subprocess
from datetime import timedelta

from mmengine.config import Config
from mmengine.device import get_device
from torch import distributed

from mmbatch.errors import InputError

#: Each launcher's names for torch's RANK, WORLD_SIZE and LOCAL_RANK, and how to start under it.
_LAUNCHERS = {
    'pytorch': (('RANK', 'WORLD_SIZE', 'LOCAL_RANK'), 'torchrun or tools/dist_train.sh'),
    'slurm': (('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'), 'srun or tools/slurm_train.sh'),
    'mpi': (
        ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
        'mpirun',
    ),
}


def join_ranks(cfg: Config) -> None:
    """Prepare the process group for ``cfg.launcher``.

    Every launcher is translated to torch's environment variables, as MMEngine's Slurm and MPI
    code assumes CUDA. On an accelerator the Runner then opens the group, with hccl on an NPU and
    the config's back end (nccl) on CUDA. The Runner can't open a group on the CPU, so this
    function opens one with gloo.
    """
    launcher = cfg.get('launcher', 'none')
    if launcher == 'none' or distributed.is_initialized():
        return
    names, starter = _LAUNCHERS[launcher]
    if missing := [name for name in names if name not in os.environ]:
        raise InputError(
            f'--launcher {launcher} needs {missing[0]} in the environment. Start the command with '
            f'{starter}, or leave --launcher out to use one process.'
        )
    for torch_name, name in zip(_LAUNCHERS['pytorch'][0], names, strict=True):
        os.environ[torch_name] = os.environ[name]
    dist_cfg = cfg.get('env_cfg', {}).get('dist_cfg', {})
    os.environ.setdefault('MASTER_PORT', str(dist_cfg.pop('port', 29500)))
    if 'MASTER_ADDR' not in os.environ:
        if launcher != 'slurm':
            raise InputError("Set MASTER_ADDR, on every rank, to the name of rank 0's machine.")
        command = ['scontrol', 'show', 'hostname', os.environ['SLURM_NODELIST']]
        os.environ['MASTER_ADDR'] = subprocess.check_output(command, text=True).split()[0]
    cfg.launcher = 'pytorch'
    if get_device() == 'cpu':
        timeout = timedelta(seconds=dist_cfg.get('timeout', 1800))
        distributed.init_process_group('gloo', timeout=timeout)
