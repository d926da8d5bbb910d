"""The pip commands that ``mmbatch doctor`` advises. None replaces a working torch, or a fork."""

import platform
import shlex
import sys
from collections.abc import Mapping, Sequence

from mmbatch.cli._distributions import release_of

#: The maintained forks, by the requirement that each replaces.
_FORKS = {
    'mmengine==0.10.7': 'onedl-mmengine',
    'mmcv-lite==2.1.0': 'onedl-mmcv',
    'mmdet': 'onedl-mmdetection',
    'mmpretrain': 'onedl-mmpretrain',
    'mmsegmentation': 'onedl-mmsegmentation',
}


def pip(*commands: str) -> list[str]:
    """Whole command lines. Beside MMEngine's fork, they name the other forks too."""
    names = _FORKS if release_of('onedl-mmengine') else {}
    start = [shlex.quote(sys.executable), '-m pip']
    return [' '.join(start + [names.get(w, w) for w in command.split()]) for command in commands]


def keep_one(module: str, versions: Mapping[str, str]) -> tuple[str, list[str]]:
    """Which owner of a module to keep, and how. Removing either takes the other's files too."""
    # Nobody gets a fork by accident. A lite build installs anywhere, with no compiler.
    kept = max(versions, key=lambda n: (n.startswith('onedl-'), n.endswith('-lite'), n == module))
    return kept, pip(
        f'uninstall -y {" ".join(sorted(versions))}', f'install --no-deps {kept}=={versions[kept]}'
    )


def torch_npu_for(torch: str) -> list[str]:
    """torch-npu is numbered as the torch that it fits. With torch named, pip can't replace it."""
    return pip(f"install torch=={torch} 'torch-npu=={torch}.*'")


def _torchvision() -> str:
    major, *rest = map(int, (release_of('torch') or '0').split('.'))
    if major != 2 or len(rest) != 2:
        return _TORCH
    return f'install --force-reinstall --no-deps torchvision==0.{rest[0] + 15}.{rest[1]}'


_TORCH = 'install torch==2.14.1 torchvision==0.29.1'
if platform.machine() == 'aarch64':
    _TORCH = 'install torch==2.9.1 torchvision==0.24.1'
_TORCHVISION = _torchvision()
MMCV = 'install mmcv-lite==2.1.0'
_ONE_MMCV = ('uninstall -y mmcv mmcv-lite onedl-mmcv', MMCV)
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
REQUIRED: dict[str, tuple[tuple[int, ...], Sequence[str]]] = {
    'numpy': ((1, 26), ["install 'numpy==1.26.*'"]),
    'torch': ((2, 1), [_TORCH]),
    'PIL': ((), ['install pillow']),
    'torchvision': ((0, 16), [_TORCHVISION]),
    'cv2': ((4,), _HEADLESS),
    'mmengine': ((0, 10), ['install mmengine==0.10.7']),
    'safetensors': ((), ['install safetensors']),
}
#: The packages that it works with: the parts that a run imports, and how to install them.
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
#: A pattern in a failed import's traceback, its cause, and its remedy. The first match counts.
CAUSES = [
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
