"""Reads what pip has installed, and builds the pip commands that ``mmbatch doctor`` suggests.

No package is imported here. No command replaces a working torch, or a fork.
"""

import platform
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import metadata

#: The maintained forks, by the requirement that each replaces.
_FORKS = {
    'mmengine==0.10.7': 'onedl-mmengine',
    'mmcv-lite==2.1.0': 'onedl-mmcv',
    'mmdet': 'onedl-mmdetection',
    'mmpretrain': 'onedl-mmpretrain',
    'mmsegmentation': 'onedl-mmsegmentation',
}


def release_of(distribution: str) -> str | None:
    """Return the installed version without suffixes: 2.1.0 for 2.1.0+cpu and for 2.1.0.post17."""
    found = next(iter(metadata.distributions(name=distribution)), None)
    numbers = found and re.match(r'\d+(\.\d+)*', found.version or '')
    return numbers[0] if numbers else None


def shared_modules() -> dict[str, dict[str, str]]:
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


def pip_commands(*commands: str) -> list[str]:
    """Return whole command lines. If MMEngine's fork is installed, they name the other forks."""
    names = _FORKS if release_of('onedl-mmengine') else {}
    start = [shlex.quote(sys.executable), '-m pip']
    return [' '.join(start + [names.get(w, w) for w in command.split()]) for command in commands]


def keep_one_distribution(module: str, versions: Mapping[str, str]) -> tuple[str, list[str]]:
    """Choose which distribution of a module to keep, and return it with the commands for that.

    Uninstalling either one removes the other's files too, so the kept one is installed again.
    """
    # Nobody gets a fork by accident. A lite build installs anywhere, with no compiler.
    kept = max(versions, key=lambda n: (n.startswith('onedl-'), n.endswith('-lite'), n == module))
    uninstall = f'uninstall -y {" ".join(sorted(versions))}'
    return kept, pip_commands(uninstall, f'install --no-deps {kept}=={versions[kept]}')


def install_torch_npu(torch: str) -> list[str]:
    """Return the command that installs the torch-npu with the same version as ``torch``.

    The command pins torch, so that pip can't replace it.
    """
    return pip_commands(f"install torch=={torch} 'torch-npu=={torch}.*'")


def _matching_torchvision() -> str:
    major, *rest = map(int, (release_of('torch') or '0').split('.'))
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
}
#: The optional packages: the submodules that a run imports, and how to install them.
HOSTS = {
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
