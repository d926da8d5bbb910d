"""Regenerates ``mmbatch/tracing/tested_hashes.py``, the list of host code that may be swapped.

    MMBATCH_DATA=... python -m tests.tracing.update_tested_hashes FOLDER [--new-only]

It installs each of ``RELEASES`` into a subfolder of FOLDER, with no dependencies, and puts each
row in front of the present environment. It lists a row's functions if the tests of the swap and of
the index pass with them. Each of these two groups of tests is skipped for a row that adds no hash
to it. With ``--new-only``, a hash that is already in the list counts as tested, which is much
faster. Run it on the current stack.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
TARGET = ROOT / 'mmbatch/tracing/tested_hashes.py'
_OLD_POSE = 'not one_stage_pose and not real_photos'  # It has no Mosaic, and other configs.
#: Releases that work together, each row with its tests. The first row is the tested stacks' own.
RELEASES = {
    'mmengine==0.10.7 mmcv-lite==2.1.0 mmdet==3.3.0 mmpose==1.3.2 mmpretrain==1.2.0': '',
    'mmengine==0.10.6 mmpose==1.3.1 mmpretrain==1.1.1': '',
    'mmengine==0.10.5 mmpose==1.3.0 mmpretrain==1.1.0': '',
    'mmengine==0.10.4 mmdet==3.2.0 mmpose==1.2.0': 'not RTMO',
    'mmengine==0.10.3 mmcv-lite==2.0.1 mmdet==3.1.0 mmpose==1.1.0 mmpretrain==1.0.2': _OLD_POSE,
    'mmengine==0.10.2 mmcv-lite==2.0.0 mmdet==3.0.0 mmpose==1.0.0 mmpretrain==1.0.1': _OLD_POSE,
    'mmengine==0.10.1 mmcv-lite==2.0.0 mmpretrain==1.0.0': '',
    'mmengine==0.10.0': '',
    'mmcv-lite==2.2.0': '',
    'onedl-mmengine==0.10.12 onedl-mmcv==2.3.6 '
    'onedl-mmdetection==3.5.1 onedl-mmpretrain==1.3.6': '',
    'onedl-mmengine==0.10.8 onedl-mmcv==2.3.0 '
    'onedl-mmdetection==3.4.0 onedl-mmpretrain==1.3.0': '',
}  # fmt: skip
#: onedl-mmdetection imports these.
FORK_REQUIREMENTS = ['imaug', 'scikit-image', 'imageio', 'lazy-loader']
DATASETS = [
    'mmengine.dataset.BaseDataset',
    'mmengine.dataset.ClassBalancedDataset',
    'mmengine.dataset.ConcatDataset',
    'mmengine.dataset.RepeatDataset',
    'mmdet.datasets.MultiImageMixDataset',
    'mmpose.datasets.CocoDataset',
    'mmpose.datasets.CombinedDataset',
    'mmseg.datasets.MultiImageMixDataset',
]
TRANSFORM_MODULES = {'mmengine': 'mmengine.dataset', 'mmcv': 'mmcv.transforms'}
TESTS = {
    'swap': ['tests/tracing/test_same_samples.py', 'tests/tracing/test_results_cache.py'],
    'index': ['tests/loading/test_indexed_datasets.py::test_an_indexed_dataset_equals_the_hosts'],
}
QUIET = ['--tb=line', '--show-capture=no', '--disable-warnings']


def installed_hashes():
    """Return (name, hash) for each function that the swap, or the index, would run."""
    from mmbatch import compat
    from mmbatch.engine.launch.swaps import MODULE_METHODS
    from mmbatch.engine.loops.loader import BATCH_SAMPLER_METHODS
    from mmbatch.hosts import HOSTS
    from mmbatch.hosts.annotation_readers import PARSING_METHODS, SKIPPED_METHODS
    from mmbatch.loading.indexed_datasets import RECORD_METHODS
    from mmbatch.tracing.dataset import DATASET_METHODS, REPLACED_CLASSES
    from mmbatch.tracing.transforms import TRANSFORM_METHODS
    from tests.harness.annotation_files import INDEXED_DATASETS

    compat.apply()
    roots = [('mmengine.fileio.LocalBackend', ('get',))]
    roots += [(name, DATASET_METHODS) for name in DATASETS]
    roots += [(f'{module}.{name}', methods) for module, name, methods in REPLACED_CLASSES]
    for host in (host for host in HOSTS if host.package != 'mmbatch'):
        module = TRANSFORM_MODULES.get(host.package, f'{host.package}.datasets.transforms')
        names = ' '.join(host.trace_modes.values()).split()
        roots += [(f'{module}.{name}', TRANSFORM_METHODS) for name in names]
        for name in host.replaceable_modules.split():
            roots.append((f'{host.package}.models.data_preprocessors.{name}', MODULE_METHODS))
        for name in host.aspect_ratio_samplers.split():
            roots.append((f'{host.package}.datasets.{name}', BATCH_SAMPLER_METHODS))
    parsing = hashes_of([(name, PARSING_METHODS) for name in INDEXED_DATASETS], SKIPPED_METHODS)
    reading = hashes_of([(name, RECORD_METHODS) for name in INDEXED_DATASETS])
    return {'swap': list(hashes_of(roots)), 'index': list(parsing | reading)}


def hashes_of(roots, skip=''):
    from pkgutil import resolve_name

    from mmbatch.tracing.tested import reachable_functions

    entries = set()
    for name, methods in roots:
        try:
            cls = resolve_name(name)
        except (AttributeError, AssertionError):  # The release lacks it, or refuses this mmcv.
            continue
        entries.update(reachable_functions(cls, methods, skip)[0])
    return entries


def write(entries, releases):
    hashes = defaultdict(list)
    for name, digest in sorted(entries):
        hashes[name].append(digest)
    lines = [
        '"""The hashes of the host functions that mmbatch was tested with. See ``tested``.',
        '',
        'Generated by ``python -m tests.tracing.update_tested_hashes`` from these releases:',
        '',
        *(f'- {row}' for row in releases),
        '"""',
        '',
        '# ruff: noqa: E501',
        '# fmt: off',
        'TESTED_HASHES = {',
        *(f'    {name!r}: {" ".join(digests)!r},' for name, digests in hashes.items()),
        '}',
    ]
    TARGET.write_text('\n'.join(lines) + '\n')


def install(release, target):
    pip, options = [sys.executable, '-m', 'pip'], ['-q', '--no-deps', '--no-build-isolation']
    if release.startswith('onedl-mmcv'):  # To install it would compile its operators.
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([*pip, 'download', *options, '-d', scratch, release], check=True)
            shutil.unpack_archive(next(Path(scratch).iterdir()), Path(scratch, 'source'))
            shutil.move(next(Path(scratch, 'source').iterdir()), target)
    else:
        subprocess.run(
            [*pip, 'install', *options, '--no-compile', '-t', target, release], check=True
        )


def environment_with(row, folder):
    releases = row.split() + FORK_REQUIREMENTS * ('onedl' in row)
    for release in releases:
        if not (folder / release).exists():
            install(release, folder / release)
    paths = [ROOT, *(folder / release for release in releases)]
    return os.environ | {'PYTHONPATH': os.pathsep.join(map(str, paths))}


def passes(group, selection, options):
    selection = selection if group == 'swap' else ''
    pytest = [sys.executable, '-m', 'pytest', '-q', *QUIET, *TESTS[group], '-k', selection]
    run = subprocess.run(pytest, stdout=subprocess.PIPE, text=True, **options)
    print(run.stdout)
    return not run.returncode and 'skipped' not in run.stdout.splitlines()[-1]


def main(folder, new_only):
    before = runpy.run_path(str(TARGET))['TESTED_HASHES'] if new_only else {}
    known = {(name, digest) for name, digests in before.items() for digest in digests.split()}
    entries, listed = set(), []
    for row, selection in RELEASES.items():
        options = dict(env=environment_with(row, folder), cwd=ROOT)
        printed = subprocess.check_output([sys.executable, '-m', __spec__.name], **options)
        groups = {k: set(map(tuple, v)) for k, v in json.loads(printed.splitlines()[-1]).items()}
        found = set().union(*groups.values())
        if unhashed := [name for name, digest in found if digest in (None, 'patched')]:
            sys.exit(f'{row}: no source for {unhashed}')
        print(f'{row}: {len(found - entries - known)} new hashes', flush=True)
        write(known | entries | found, [*listed, row])
        changed = (group for group, hashes in groups.items() if hashes - entries - known)
        if all(passes(group, selection, options) for group in changed):
            entries, listed = entries | found, [*listed, row]
        else:
            print(f'{row}: FAILED, so it is not listed', flush=True)
    write(entries, listed)
    return len(listed) != len(RELEASES)


if __name__ == '__main__':
    if sys.argv[1:]:
        sys.exit(main(Path(sys.argv[1]).resolve(), '--new-only' in sys.argv))
    print(json.dumps(installed_hashes()))
