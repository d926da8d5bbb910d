"""Check the environment, and print the command that fixes each problem."""

# This module must run even if torch or MMEngine can't be imported. No command that it suggests
# replaces a working torch, or a fork.

import argparse
import os
import platform
import re
import shlex
import shutil
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

from mmbatch import compat
from mmbatch.cli._arguments import why_unusable
from mmbatch.hosts.mmcv import mmcv_is_compiled

#: The maintained forks, by the requirement that each replaces.
_FORKS = {
    'mmengine==0.10.7': 'onedl-mmengine',
    'mmcv-lite==2.1.0': 'onedl-mmcv',
    'mmdet': 'onedl-mmdetection',
    'mmpretrain': 'onedl-mmpretrain',
    'mmsegmentation': 'onedl-mmsegmentation',
}


def _release_of(distribution: str) -> str | None:
    """Return the installed version without suffixes: 2.1.0 for 2.1.0+cpu and for 2.1.0.post17."""
    found = next(iter(metadata.distributions(name=distribution)), None)
    numbers = found and re.match(r'\d+(\.\d+)*', found.version or '')
    return numbers[0] if numbers else None


def _matching_torchvision() -> str:
    major, *rest = map(int, (_release_of('torch') or '0').split('.'))
    if major != 2 or len(rest) != 2:
        return _TORCH
    return f'install --force-reinstall --no-deps torchvision==0.{rest[0] + 15}.{rest[1]}'


# The arguments of pip that install each package.
_TORCH = 'install torch==2.14.1 torchvision==0.29.1'
if platform.machine() == 'aarch64':
    _TORCH = 'install torch==2.9.1 torchvision==0.24.1'
_TORCHVISION = _matching_torchvision()
MMCV = 'install mmcv-lite==2.1.0'
_ONE_MMCV = ('uninstall -y mmcv mmcv-lite onedl-mmcv', MMCV)
_HEADLESS_OPENCV = (
    'uninstall -y opencv-python opencv-python-headless',
    'install --no-deps opencv-python-headless',
)
_XTCOCOTOOLS = (
    "install 'setuptools<80' wheel cython",
    'install --force-reinstall --no-deps --no-build-isolation --no-cache-dir '
    '--no-binary xtcocotools xtcocotools',
)

#: The packages that mmbatch needs, in the order they import each other: oldest version, fix.
REQUIRED: dict[str, tuple[tuple[int, ...], Sequence[str]]] = {
    'numpy': ((1, 26), ["install 'numpy==1.26.*'"]),
    'torch': ((2, 1), [_TORCH]),
    'PIL': ((), ['install pillow']),
    'torchvision': ((0, 16), [_TORCHVISION]),
    'cv2': ((4,), _HEADLESS_OPENCV),
    'mmengine': ((0, 10), ['install mmengine==0.10.7']),
    'safetensors': ((), ['install safetensors']),
    'msgspec': ((0, 18), ['install --upgrade msgspec']),
    'defusedxml': ((), ['install defusedxml']),
    'hotcoco': ((1, 3), ['install --upgrade hotcoco']),
}
#: The optional packages: the submodules that a run imports, and how to install them.
HOST_PACKAGES = {
    'mmcv': (['transforms'], [MMCV]),
    'mmdet': (['datasets', 'models'], [f'{MMCV} mmdet']),
    'mmpose': (
        ['datasets', 'models', 'evaluation'],
        [f'{MMCV} mmdet scipy json_tricks munkres', 'install --no-deps mmpose', *_XTCOCOTOOLS],
    ),
    'mmpretrain': (['datasets', 'models'], [f'{MMCV} mmpretrain']),
    'mmseg': (['datasets', 'models'], [f'{MMCV} mmsegmentation ftfy regex']),
    'timm': ([], ['install timm']),
}
#: A pattern in a failed import's traceback, its cause, and its fix. The first match counts.
IMPORT_ERRORS = [
    (
        r'libGL\.so|libgthread|libglib|libxcb',
        "OpenCV's desktop build needs a display's libraries",
        _HEADLESS_OPENCV,
    ),
    (
        r'torch_npu',
        "torch-npu needs Ascend's toolkit: source its set_env.sh, or remove it",
        ['uninstall -y torch-npu'],
    ),
    (
        r'operator torchvision::\w+ does not exist',
        'torchvision was built for another torch',
        [_TORCHVISION],
    ),
    (r"No module named 'xtcocotools", 'mmpose needs xtcocotools', _XTCOCOTOOLS),
    (
        r'(?s)xtcocotools.*(dtype size changed|multiarray failed)',
        'the xtcocotools wheel was built for NumPy 1',
        _XTCOCOTOOLS,
    ),
    (r'MMCV==\S+ is used but incompatible', 'it rejects this mmcv', _ONE_MMCV),
    (r'mmcv/_ext\S*: undefined symbol', 'mmcv was compiled for another torch', _ONE_MMCV),
    (
        r"No module named 'pkg_resources'",
        'setuptools no longer has it',
        ["install 'setuptools<80'"],
    ),
]


class Finding(NamedTuple):
    status: Literal['ok', 'note', 'PROBLEM']
    subject: str
    text: str
    fix: Sequence[str] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'packages',
        nargs='*',
        metavar='PACKAGE',
        help='a host that you need, so that its absence counts as a problem: '
        + ', '.join(HOST_PACKAGES),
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
    for name in dict.fromkeys([*HOST_PACKAGES, *wanted]):
        # A package's name may differ from its import name: mmaction comes from mmaction2.
        others = [f'{MMCV} {MODULE2PACKAGE[name]}'] if name in MODULE2PACKAGE else []
        submodules, fix = HOST_PACKAGES.get(name, ([], others))
        if name in wanted or name in sys.modules or find_spec(name):
            yield _check_package(name, submodules, fix)
        else:
            yield Finding('note', name, f'not installed. To add it: mmbatch doctor {name}')
    yield from _check_extras()
    yield from _check_device(device)


def _check_shared_modules() -> Iterator[Finding]:
    for module, versions in _shared_modules().items():
        packages = ' and '.join(f'{name} {version}' for name, version in sorted(versions.items()))
        if len(set(versions.values())) == 1:
            text = f'{packages} share the same files. Uninstalling either would break the other.'
            yield Finding('note', module, text)
        else:
            kept, fix = _keep_one_distribution(module, versions)
            text = f'{packages} have written over each other. To keep {kept}:'
            yield Finding('PROBLEM', module, text, fix)


def _check_torch_npu(device: str | None) -> Iterator[Finding]:
    torch, installed = _release_of('torch'), _release_of('torch-npu')
    if torch is None:
        return
    # Ascend's toolkit sets that variable. Without torch-npu, training would take the CPU.
    wants_npu = device.startswith('npu') if device else 'ASCEND_HOME_PATH' in os.environ
    fits = f'torch {torch} takes torch-npu {torch}'
    if installed == torch:
        yield Finding('ok', 'torch-npu', f'{installed}, which fits torch')
    elif installed or wants_npu:
        text = f'{installed or "none"} is installed, but {fits}.'
        # The command pins torch, so that pip can't replace it.
        fix = _pip_commands(f"install torch=={torch} 'torch-npu=={torch}.*'")
        yield Finding('PROBLEM', 'torch-npu', text, fix)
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
            return Finding('PROBLEM', name, 'not installed.', _pip_commands(*fix))
        message = f'fails to import ({type(error).__name__}: {error})'
        trace = traceback.format_exc()
        for pattern, cause, known_fix in IMPORT_ERRORS:
            if re.search(pattern, trace):
                return Finding('PROBLEM', name, f'{message}: {cause}.', _pip_commands(*known_fix))
        return Finding('PROBLEM', name, f'{message}.', _pip_commands(*fix))
    if tuple(map(int, re.findall(r'\d+', version)[:2])) < oldest:
        needed = '.'.join(map(str, oldest))
        text = f'{version}, but {needed} is the oldest that works.'
        return Finding('PROBLEM', name, text, _pip_commands(*fix))
    return Finding('ok', name, version)


def _check_extras() -> Iterator[Finding]:
    if 'mmcv' in sys.modules:
        if not mmcv_is_compiled():
            text = (
                'no compiled operators. Pose models, classifiers and the common detectors run '
                'without them. Deformable convolution and Soft-NMS need them.'
            )
            yield Finding('note', 'mmcv', text)
        if find_spec('pkg_resources') is None:
            text = "no pkg_resources. mmbatch needs none, but mim and the hosts' own tools do."
            yield Finding('note', 'setuptools', text, _pip_commands("install 'setuptools<80'"))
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


def _shared_modules() -> dict[str, dict[str, str]]:
    """Return each OpenMMLab module that several distributions installed, with their versions.

    pip lets a fork and its original write over each other, as their names differ.
    """
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    folders: dict[str, str] = {}
    for found in metadata.distributions():
        record, folder = found.read_text('RECORD') or '', str(found.locate_file(''))
        for module in re.findall(r'^(mm\w+)/__init__\.py,', record, re.MULTILINE):
            if folders.setdefault(module, folder) == folder:  # The first on the path is imported.
                name = re.sub(r'[_.]', '-', found.metadata['Name']).lower()
                owners[module][name] = found.version
    return {module: names for module, names in owners.items() if len(names) > 1}


def _pip_commands(*commands: str) -> list[str]:
    """Return whole command lines. If MMEngine's fork is installed, they name the other forks."""
    names = _FORKS if _release_of('onedl-mmengine') else {}
    start = [shlex.quote(sys.executable), '-m pip']
    return [' '.join(start + [names.get(w, w) for w in command.split()]) for command in commands]


def _keep_one_distribution(module: str, versions: Mapping[str, str]) -> tuple[str, list[str]]:
    """Choose which distribution of a module to keep, and return it with the commands for that.

    Uninstalling either one removes the other's files too, so the kept one is installed again.
    """
    # Nobody gets a fork by accident. A lite build installs anywhere, with no compiler.
    kept = max(versions, key=lambda n: (n.startswith('onedl-'), n.endswith('-lite'), n == module))
    uninstall = f'uninstall -y {" ".join(sorted(versions))}'
    return kept, _pip_commands(uninstall, f'install --no-deps {kept}=={versions[kept]}')
