"""What ``mmbatch doctor`` checks. It must run where torch or MMEngine can't be imported."""

import platform
import re
import shlex
import shutil
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

from mmbatch import compat


class Finding(NamedTuple):
    status: Literal['ok', 'note', 'PROBLEM']
    subject: str
    text: str
    fix: Sequence[str] = ()


def _pip(*commands: str) -> list[str]:
    return [f'{shlex.quote(sys.executable)} -m pip {command}' for command in commands]


_TORCH = 'install torch==2.14.1 torchvision==0.29.1'
if platform.machine() == 'aarch64':
    _TORCH = 'install torch==2.9.1 torchvision==0.24.1'
_MMCV = 'install mmcv-lite==2.1.0'
_ONE_MMCV = ('uninstall -y mmcv mmcv-lite', _MMCV)
_HEADLESS = (
    'uninstall -y opencv-python opencv-python-headless',
    'install --no-deps opencv-python-headless',
)
_XTCOCOTOOLS = (
    "install 'setuptools<80' wheel cython",
    'install --force-reinstall --no-deps --no-build-isolation --no-cache-dir '
    '--no-binary xtcocotools xtcocotools',
)

#: The packages that mmbatch needs, in the order they import each other: oldest version, remedy.
_REQUIRED = {
    'numpy': ((1, 26), ["install 'numpy==1.26.*'"]),
    'torch': ((2, 1), [_TORCH]),
    'torchvision': ((0, 16), [_TORCH]),
    'cv2': ((4,), _HEADLESS),
    'mmengine': ((0, 10), ['install mmengine==0.10.7']),
}
#: The packages that it works with: the parts that a run imports, and how to install them.
HOSTS = {
    'mmcv': (['transforms'], [_MMCV]),
    'mmdet': (['datasets', 'models'], [f'{_MMCV} mmdet']),
    'mmpose': (
        ['datasets', 'models', 'evaluation'],
        [f'{_MMCV} mmdet scipy json_tricks munkres', 'install --no-deps mmpose', *_XTCOCOTOOLS],
    ),
    'mmpretrain': (['datasets', 'models'], [f'{_MMCV} mmpretrain']),
    'timm': ([], ['install timm']),
}
#: A pattern in a failed import's traceback, its cause, and its remedy. The first match counts.
_CAUSES = [
    (
        r'libGL\.so|libgthread|libglib|libxcb',
        "OpenCV's desktop build needs a display's libraries",
        _HEADLESS,
    ),
    (
        r'torch_npu',
        "torch-npu needs Ascend's toolkit: source its set_env.sh, or remove it",
        ['uninstall -y torch-npu'],
    ),
    (
        r'operator torchvision::\w+ does not exist',
        'torchvision was built for another torch',
        [_TORCH],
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


def diagnose(wanted: Sequence[str] = (), device: str | None = None) -> Iterator[Finding]:
    """Check the packages, and then the device. A package in ``wanted`` must be installed."""
    yield Finding('ok', 'Python', f'{platform.python_version()} at {sys.executable}')
    for name, (oldest, remedy) in _REQUIRED.items():
        finding = _check_package(name, [], remedy, oldest)
        yield finding
        if finding.status == 'PROBLEM':
            # Each later import would only repeat this failure.
            return
    from mmengine.config.utils import MODULE2PACKAGE

    compat.apply()
    for name in dict.fromkeys([*HOSTS, *wanted]):
        # An import name is no safe guess at a package's name: mmseg's is mmsegmentation.
        others = [f'{_MMCV} {MODULE2PACKAGE[name]}'] if name in MODULE2PACKAGE else []
        parts, remedy = HOSTS.get(name, ([], others))
        if name in wanted or name in sys.modules or find_spec(name):
            yield _check_package(name, parts, remedy)
        else:
            yield Finding('note', name, f'not installed. To add it: mmbatch doctor {name}')
    yield from _check_companions()
    yield from _check_device(device)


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
            return Finding('PROBLEM', name, 'not installed.', _pip(*remedy))
        told = f'fails to import ({type(error).__name__}: {error})'
        trace = traceback.format_exc()
        for pattern, cause, cure in _CAUSES:
            if re.search(pattern, trace):
                return Finding('PROBLEM', name, f'{told}: {cause}.', _pip(*cure))
        return Finding('PROBLEM', name, f'{told}.', _pip(*remedy))
    if tuple(map(int, re.findall(r'\d+', version)[:2])) < oldest:
        needed = '.'.join(map(str, oldest))
        return Finding(
            'PROBLEM', name, f'{version}, but {needed} is the oldest that works.', _pip(*remedy)
        )
    return Finding('ok', name, version)


def _check_companions() -> Iterator[Finding]:
    if 'mmcv' in sys.modules:
        if _installed('mmcv') and _installed('mmcv-lite'):
            text = 'mmcv and mmcv-lite are both installed, and overwrite each other.'
            yield Finding('PROBLEM', 'mmcv', text, _pip(*_ONE_MMCV))
        elif not compat.mmcv_is_compiled():
            text = 'no compiled operators. YOLOX-Pose, RTMO, RTMPose and classifiers need none.'
            yield Finding('note', 'mmcv', text)
        if find_spec('pkg_resources') is None:
            text = "no pkg_resources. mmbatch needs none, but mim and the hosts' own tools do."
            yield Finding('note', 'setuptools', text, _pip("install 'setuptools<80'"))
    if sys.platform == 'linux' and (free := shutil.disk_usage('/dev/shm').free) < 2**30:
        text = f'{free // 2**20} MiB free, and loader workers pass their batches through it.'
        yield Finding('note', '/dev/shm', text, ['docker run --shm-size=8g ...'])


def _installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def _check_device(name: str | None) -> Iterator[Finding]:
    import torch
    from mmengine.device import get_device

    from mmbatch.ops.device_check import check_device

    name = name or get_device()
    try:
        torch.zeros(1, device=name)
    except Exception as error:
        told = str(error).strip().partition('\n')[0]
        yield Finding('PROBLEM', name, f"torch can't use this device: {told}")
        return
    for check in check_device(name):
        yield Finding('ok' if check.ok else 'PROBLEM', f'{name} {check.name}', check.detail)
