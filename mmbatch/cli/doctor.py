"""Check the environment, and print the command that fixes each problem."""

import argparse
import os
import platform
import re
import shutil
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, NamedTuple

from mmbatch import compat
from mmbatch.cli import _pip
from mmbatch.cli._arguments import why_unusable
from mmbatch.cli._pip import HOSTS, IMPORT_ERRORS, MMCV, REQUIRED, pip_commands, release_of
from mmbatch.hosts.mmcv import mmcv_is_compiled


class Finding(NamedTuple):
    status: Literal['ok', 'note', 'PROBLEM']
    subject: str
    text: str
    fix: Sequence[str] = ()


def diagnose(wanted: Sequence[str] = (), device: str | None = None) -> Iterator[Finding]:
    """Check the packages, and then the device. A package in ``wanted`` must be installed."""
    yield Finding('ok', 'Python', f'{platform.python_version()} at {sys.executable}')
    yield from _check_shared_modules()
    yield from _check_torch_npu(device)
    for name, (oldest, fix) in REQUIRED.items():
        finding = _check_package(name, [], fix, oldest)
        yield finding
        if finding.status == 'PROBLEM':
            # Each later import would only repeat this failure.
            return
    from mmengine.config.utils import MODULE2PACKAGE

    compat.apply()
    for name in dict.fromkeys([*HOSTS, *wanted]):
        # A package's name may differ from its import name: mmaction comes from mmaction2.
        others = [f'{MMCV} {MODULE2PACKAGE[name]}'] if name in MODULE2PACKAGE else []
        submodules, fix = HOSTS.get(name, ([], others))
        if name in wanted or name in sys.modules or find_spec(name):
            yield _check_package(name, submodules, fix)
        else:
            yield Finding('note', name, f'not installed. To add it: mmbatch doctor {name}')
    yield from _check_extras()
    yield from _check_device(device)


def _check_shared_modules() -> Iterator[Finding]:
    for module, versions in _pip.shared_modules().items():
        packages = ' and '.join(f'{name} {version}' for name, version in sorted(versions.items()))
        if len(set(versions.values())) == 1:
            text = f'{packages} share the same files. Uninstalling either would break the other.'
            yield Finding('note', module, text)
        else:
            kept, fix = _pip.keep_one_distribution(module, versions)
            text = f'{packages} have written over each other. To keep {kept}:'
            yield Finding('PROBLEM', module, text, fix)


def _check_torch_npu(device: str | None) -> Iterator[Finding]:
    torch, installed = release_of('torch'), release_of('torch-npu')
    if torch is None:
        return
    # Ascend's toolkit sets that variable. Without torch-npu, training would take the CPU.
    wants_npu = device.startswith('npu') if device else 'ASCEND_HOME_PATH' in os.environ
    fits = f'torch {torch} takes torch-npu {torch}'
    if installed == torch:
        yield Finding('ok', 'torch-npu', f'{installed}, which fits torch')
    elif installed or wants_npu:
        text = f'{installed or "none"} is installed, but {fits}.'
        yield Finding('PROBLEM', 'torch-npu', text, _pip.install_torch_npu(torch))
    else:
        text = f'not installed. On an Ascend NPU, {fits}: mmbatch doctor --device npu'
        yield Finding('note', 'torch-npu', text)


def _check_package(
    name: str, submodules: Sequence[str], fix: Sequence[str], oldest: tuple[int, ...] = ()
) -> Finding:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            version = str(getattr(import_module(name), '__version__', 'installed'))
            for submodule in submodules:
                import_module(f'{name}.{submodule}')
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return Finding('PROBLEM', name, 'not installed.', pip_commands(*fix))
        message = f'fails to import ({type(error).__name__}: {error})'
        trace = traceback.format_exc()
        for pattern, cause, known_fix in IMPORT_ERRORS:
            if re.search(pattern, trace):
                return Finding('PROBLEM', name, f'{message}: {cause}.', pip_commands(*known_fix))
        return Finding('PROBLEM', name, f'{message}.', pip_commands(*fix))
    if tuple(map(int, re.findall(r'\d+', version)[:2])) < oldest:
        needed = '.'.join(map(str, oldest))
        return Finding(
            'PROBLEM',
            name,
            f'{version}, but {needed} is the oldest that works.',
            pip_commands(*fix),
        )
    return Finding('ok', name, version)


def _check_extras() -> Iterator[Finding]:
    if 'mmcv' in sys.modules:
        if not mmcv_is_compiled():
            text = 'no compiled operators. YOLOX-Pose, RTMO, RTMPose and classifiers need none.'
            yield Finding('note', 'mmcv', text)
        if find_spec('pkg_resources') is None:
            text = "no pkg_resources. mmbatch needs none, but mim and the hosts' own tools do."
            yield Finding('note', 'setuptools', text, pip_commands("install 'setuptools<80'"))
    if sys.platform == 'linux' and (free := shutil.disk_usage('/dev/shm').free) < 2**30:
        text = f'{free // 2**20} MiB free, and loader workers pass their batches through it.'
        yield Finding('note', '/dev/shm', text, ['docker run --shm-size=8g ...'])


def _check_device(name: str | None) -> Iterator[Finding]:
    from mmengine.device import get_device

    from mmbatch.ops.device_check import check_device

    name = name or get_device()
    if reason := why_unusable(name):
        yield Finding('PROBLEM', name, f"torch can't use this device: {reason}")
        return
    for check in check_device(name):
        yield Finding('ok' if check.ok else 'PROBLEM', f'{name} {check.name}', check.detail)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'packages',
        nargs='*',
        metavar='PACKAGE',
        help=f'a host that you need, so that its absence counts as a problem: {", ".join(HOSTS)}',
    )
    parser.add_argument(
        '--device',
        help='compare the operators on this device with the CPU (default: the one training uses)',
    )


def run(args: argparse.Namespace) -> int:
    problems = 0
    for finding in diagnose(args.packages, args.device):
        print(f'{finding.status:<8} {finding.subject}: {finding.text}', flush=True)
        for command in finding.fix:
            print(f'{"":<8}   {command}')
        problems += finding.status == 'PROBLEM'
    print(f'\n{problems} to fix, in this order.' if problems else '\nNo problems found.')
    return 1 if problems else 0
