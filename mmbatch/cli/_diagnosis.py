"""What ``mmbatch doctor`` checks. It must run where torch or MMEngine can't be imported."""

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
from mmbatch.cli._device import why_unusable
from mmbatch.cli._distributions import release_of, shared_modules
from mmbatch.cli._remedies import CAUSES, HOSTS, MMCV, REQUIRED, keep_one, pip, torch_npu_for


class Finding(NamedTuple):
    status: Literal['ok', 'note', 'PROBLEM']
    subject: str
    text: str
    fix: Sequence[str] = ()


def diagnose(wanted: Sequence[str] = (), device: str | None = None) -> Iterator[Finding]:
    """Check the packages, and then the device. A package in ``wanted`` must be installed."""
    yield Finding('ok', 'Python', f'{platform.python_version()} at {sys.executable}')
    yield from _check_owners()
    yield from _check_torch_npu(device)
    for name, (oldest, remedy) in REQUIRED.items():
        finding = _check_package(name, [], remedy, oldest)
        yield finding
        if finding.status == 'PROBLEM':
            # Each later import would only repeat this failure.
            return
    from mmengine.config.utils import MODULE2PACKAGE

    compat.apply()
    for name in dict.fromkeys([*HOSTS, *wanted]):
        # An import name is no safe guess at a package's name: mmaction's is mmaction2.
        others = [f'{MMCV} {MODULE2PACKAGE[name]}'] if name in MODULE2PACKAGE else []
        parts, remedy = HOSTS.get(name, ([], others))
        if name in wanted or name in sys.modules or find_spec(name):
            yield _check_package(name, parts, remedy)
        else:
            yield Finding('note', name, f'not installed. To add it: mmbatch doctor {name}')
    yield from _check_companions()
    yield from _check_device(device)


def _check_owners() -> Iterator[Finding]:
    for module, versions in shared_modules().items():
        owners = ' and '.join(f'{name} {version}' for name, version in sorted(versions.items()))
        if len(set(versions.values())) == 1:
            text = f'{owners} share the same files. Uninstalling either would break the other.'
            yield Finding('note', module, text)
        else:
            kept, fix = keep_one(module, versions)
            text = f'{owners} have written over each other. To keep {kept}:'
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
        yield Finding('PROBLEM', 'torch-npu', text, torch_npu_for(torch))
    else:
        text = f'not installed. On an Ascend NPU, {fits}: mmbatch doctor --device npu'
        yield Finding('note', 'torch-npu', text)


def _check_package(
    name: str, parts: Sequence[str], remedy: Sequence[str], oldest: tuple[int, ...] = ()
) -> Finding:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            version = str(getattr(import_module(name), '__version__', 'installed'))
            for part in parts:
                import_module(f'{name}.{part}')
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return Finding('PROBLEM', name, 'not installed.', pip(*remedy))
        told = f'fails to import ({type(error).__name__}: {error})'
        trace = traceback.format_exc()
        for pattern, cause, cure in CAUSES:
            if re.search(pattern, trace):
                return Finding('PROBLEM', name, f'{told}: {cause}.', pip(*cure))
        return Finding('PROBLEM', name, f'{told}.', pip(*remedy))
    if tuple(map(int, re.findall(r'\d+', version)[:2])) < oldest:
        needed = '.'.join(map(str, oldest))
        return Finding(
            'PROBLEM', name, f'{version}, but {needed} is the oldest that works.', pip(*remedy)
        )
    return Finding('ok', name, version)


def _check_companions() -> Iterator[Finding]:
    if 'mmcv' in sys.modules:
        if not compat.mmcv_is_compiled():
            text = 'no compiled operators. YOLOX-Pose, RTMO, RTMPose and classifiers need none.'
            yield Finding('note', 'mmcv', text)
        if find_spec('pkg_resources') is None:
            text = "no pkg_resources. mmbatch needs none, but mim and the hosts' own tools do."
            yield Finding('note', 'setuptools', text, pip("install 'setuptools<80'"))
    if sys.platform == 'linux' and (free := shutil.disk_usage('/dev/shm').free) < 2**30:
        text = f'{free // 2**20} MiB free, and loader workers pass their batches through it.'
        yield Finding('note', '/dev/shm', text, ['docker run --shm-size=8g ...'])


def _check_device(name: str | None) -> Iterator[Finding]:
    from mmengine.device import get_device

    from mmbatch.ops.device_check import check_device

    name = name or get_device()
    if told := why_unusable(name):
        yield Finding('PROBLEM', name, f"torch can't use this device: {told}")
        return
    for check in check_device(name):
        yield Finding('ok' if check.ok else 'PROBLEM', f'{name} {check.name}', check.detail)
