"""Runs the scripts of ``tools/`` in real processes, forked from one that has done the imports."""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from tests.harness import ROOT

_CONTEXT = multiprocessing.get_context('forkserver')
# The server passes over a module that isn't installed.
_CONTEXT.set_forkserver_preload(
    [
        'mmbatch.apply_compat',
        'mmbatch.engine.loops.train',
        'mmbatch.engine.launcher',
        'mmbatch.engine.launch.run_checks',
        'mmbatch.cli.train',
        'tests.harness.processes',
        'tests.harness.token_runs',
        'lightning',
        'mmdet.apis',
        'mmpose.apis',
        'mmpose.engine',
        'mmpose.models',
        'pytest',
        'torch._dynamo',
        'torchvision',
    ]
)


def launch(tool, config, work_dir, *args, ranks=1, timeout=240, **variables):
    """Run ``tools/<tool>.py`` to its end on gloo ranks, in the config's folder.

    Returns the exit statuses. Each rank leads a process group and writes ``rank<r>.log``.
    """
    argv = [ROOT / 'tools' / f'{tool}.py', config, *args, '--work-dir', work_dir]
    argv += ['--launcher', 'pytorch'] * (ranks > 1)
    return run_script(argv, Path(config).parent, work_dir, ranks, timeout, **variables)


def run_script(argv, folder, work_dir, ranks=1, timeout=240, **variables):
    """As ``launch``, for any script, which runs in ``folder``."""
    Path(work_dir).mkdir(parents=True, exist_ok=True)
    shared = environment(WORLD_SIZE=str(ranks), **variables)
    # Whatever the current folder is, the server must find the harness.
    with patch.dict(os.environ, PYTHONPATH=shared['PYTHONPATH']):
        forkserver.ensure_running()
    processes = [
        _CONTEXT.Process(
            target=_rank,
            args=(
                [*map(str, argv)],
                folder,
                {**shared, 'RANK': str(rank), 'LOCAL_RANK': str(rank)},
                _log(work_dir, rank),
            ),
        )
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout)
        assert not any(process.is_alive() for process in processes), output(work_dir)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(tool, config, work_dir, *args, ranks=1):
    """As ``launch``, for a run that must succeed."""
    assert launch(tool, config, work_dir, *args, ranks=ranks) == [0] * ranks, output(work_dir)


def output(work_dir):
    return '\n'.join(path.read_text()[-3000:] for path in sorted(Path(work_dir).glob('rank*.log')))


def environment(**more):
    """The environment of a process that can import ``tests.harness``, with a free MASTER_PORT."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = str(probe.getsockname()[1])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')]))
    own = {'PYTHONPATH': path, 'PYTHON': sys.executable, 'CUDA_VISIBLE_DEVICES': ''}
    return {
        **os.environ,
        **own,
        'MASTER_ADDR': '127.0.0.1',
        'MASTER_PORT': port,
        'PORT': port,
        **more,
    }


def _log(work_dir, rank):
    return Path(work_dir, f'rank{rank}.log')


def _rank(argv, folder, variables, log):
    gc.freeze()
    os.setsid()
    os.environ.update(variables)
    os.chdir(folder)
    with log.open('w') as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method('fork', force=True)
    sys.argv = argv
    runpy.run_path(argv[0], run_name='__main__')
