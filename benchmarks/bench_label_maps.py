"""Stored label maps.

`mmbatch label` with `resnet18.a1_in1k`, on 120 ImageNet photos. Format 1 is that of the published
maps. A distance is the mean total variation from the teacher's full map. Reading is all of
`LoadLabelMap`, from the page cache. Images copied after the labelling are hashed at each read.
"""

import contextlib
import io
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import DATA, Case, Figure
from benchmarks.map_fidelity import MapFidelity
from mmbatch import LoadLabelMap
from mmbatch.cli.main import main

TEACHER = 'resnet18.a1_in1k'


def same_grids(theirs, ours):
    assert [each.shape[2:] for each in theirs] == [each.shape[2:] for each in ours]


def cases():
    if DATA is None:
        return
    with TemporaryDirectory() as scratch:
        images, maps, old = (Path(scratch, name) for name in ('images', 'maps', 'old'))
        shutil.copytree(DATA / 'imagenet-samples', images)
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(['label', str(images), str(maps), '--teacher', TEACHER]) == 0
        found = MapFidelity(images, maps, TEACHER, old)
        theirs = found.distances(found.top5)
        for view, ours in found.distances(found.ours).items():
            most = theirs[view] if 'tokens' in view else 0.15
            cells = f'{theirs[view]:.3f}', f'{ours:.3f}', f'{most:.3f}'
            yield Figure(f'Distance, {view}', 'Format 1', *cells, ours <= most)
        cells = f'{found.top5_bytes:,.0f}', f'{found.our_bytes:,.0f}', '2×'
        yield Figure('Bytes of a map', 'Format 1', *cells, found.our_bytes <= 2 * found.top5_bytes)
        steps = LoadLabelMap(old), LoadLabelMap(maps)
        sides = [lambda step=step: found.read(step) for step in steps]
        options = dict(threaded=False, repeats=15)
        yield Case('Reading 120 maps', 'Format 1', *sides, same_grids, 3, **options)
        shutil.rmtree(images)
        shutil.copytree(DATA / 'imagenet-samples', images)
        yield Case('The same, for copied images', 'Format 1', *sides, same_grids, 1, **options)
