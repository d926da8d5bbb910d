"""Class balance reads a segmenter's masks once."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmbatch import DistributedBalancedSampler, compat
from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.masks import values_in_masks
from mmbatch.errors import InputError
from mmbatch.plan.classes import Classes
from tests.harness.processes import output, run_script

RANKS = """
import json, os, shutil
from pathlib import Path
from PIL import Image
from torch import distributed
from mmbatch.datasets.masks import values_in_masks

distributed.init_process_group('gloo')
rank, paths = distributed.get_rank(), sorted(map(str, Path('masks').iterdir()))
os.environ['MMBATCH_CACHE_DIR'] = f'machine{rank}'
decoded, stock = [], Image.open
Image.open = lambda file: decoded.append(file) or stock(file)
together = values_in_masks(paths[:-1], None).argmax(1).tolist()
distributed.barrier()
decoded.clear()
if rank == 0:  # Rank 1 is in a collective call meanwhile.
    alone = values_in_masks(paths, None).argmax(1).tolist()
distributed.barrier()
if rank == 1:
    alone = values_in_masks(paths, None).argmax(1).tolist()
found = dict(together=together, alone=alone, decoded=len(decoded))
distributed.barrier()
if rank == 0:
    Image.new('L', (2, 2), 222).save(paths[0])
distributed.barrier()
found['changed'] = values_in_masks(paths, None).argmax(1).tolist()[:2]

# As on machines with no shared disk, each rank has its own copies under the same names.
shutil.copytree('masks', f'disk{rank}/masks')
os.chdir(f'disk{rank}')
distributed.barrier()
values_in_masks(paths, None)
distributed.barrier()
distributed.destroy_process_group()
decoded.clear()
values_in_masks(paths, None)
Path(f'../{rank}.json').write_text(json.dumps({**found, 'decoded later': len(decoded)}))
"""


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each mask that is decoded."""
    files, stock = [], Image.open
    monkeypatch.setattr(Image, 'open', lambda file: files.append(file) or stock(file))
    return files


def write_masks(folder, rows, mode='L'):
    """A mask of each row of values. Returns their paths."""
    (folder / 'masks').mkdir(exist_ok=True)
    paths = [str(folder / 'masks' / f'{number:03}.png') for number in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        mask = Image.fromarray(np.array([row, row], np.uint16 if mode == 'I' else np.uint8))
        if mode == 'P':
            mask.putpalette(bytes(range(256))[::-1] * 3)
        mask.save(path)
    return paths


def values(paths):
    return [np.flatnonzero(row).tolist() for row in values_in_masks(paths, None)]


def segmented(folder, **options):
    compat.apply()
    datasets = pytest.importorskip('mmseg.datasets')
    prefix = dict(img_path='masks', seg_map_path='masks')
    files = dict(data_root=str(folder), data_prefix=prefix, serialize_data=False)
    suffixes = dict(img_suffix='.png', seg_map_suffix='.png')
    steps = [datasets.LoadAnnotations()]
    return datasets.CityscapesDataset(pipeline=steps, **files, **suffixes, **options)


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 18, 255]), min_size=2), max_size=5),
    st.booleans(),
    st.sampled_from([None, ['wall', 'road', 'building']]),
    st.sampled_from([255, 1]),
    st.sampled_from('LPI'),
)
def test_a_masks_classes_are_those_that_the_loss_gets(
    tmp_path_factory, rows, reduced, kept, ignored, mode
):
    write_masks(folder := tmp_path_factory.mktemp('data'), [[0, 1, 2, 3], *rows], mode)
    options = dict(reduce_zero_label=reduced, ignore_index=ignored)
    dataset = segmented(folder, metainfo=kept and dict(classes=kept), **options)
    expected = [
        (label, index)
        for index in range(len(dataset))
        for label in set(dataset[index]['gt_seg_map'].ravel().tolist()) - {ignored, 255}
    ]
    found = Classes(find_labels(dataset, None))
    pairs = zip(np.repeat(found.names, found.sizes).tolist(), found.members.tolist(), strict=True)
    assert list(pairs) == sorted(expected)


def test_a_mask_that_is_all_ignored_is_no_class_to_balance(tmp_path):
    write_masks(tmp_path, [[0, 0]] * 6 + [[1, 255], [255, 255]])
    drawn = Counter(DistributedBalancedSampler(segmented(tmp_path), seed=0))
    assert (drawn[6], drawn[7]) == (4, 0)
    with pytest.raises(InputError, match='every pixel is ignored'):
        DistributedBalancedSampler(segmented(tmp_path, indices=[7]))


def test_a_value_that_is_no_class_is_refused_as_a_pipeline_may_map_it_to_one(tmp_path):
    write_masks(tmp_path, [[0, 1], [0, 26]])
    with pytest.raises(InputError, match='value 26 in the mask .*001.png.* 19 classes'):
        DistributedBalancedSampler(segmented(tmp_path))
    assert DistributedBalancedSampler(segmented(tmp_path, ignore_index=26)).num_classes == 2


def test_a_segmenters_own_labels_come_before_its_masks(tmp_path, monkeypatch):
    write_masks(tmp_path, [[0, 1], [2, 3]])
    dataset = segmented(tmp_path)
    monkeypatch.setattr(type(dataset), 'get_cat_ids', lambda _, index: [7 + index])
    assert find_labels(dataset, None).values.tolist() == [7, 8]


def test_only_new_and_changed_masks_are_decoded_again(tmp_path, decoded):
    paths = write_masks(tmp_path, [[0, 1], [2, 2], [3, 4]])
    assert values(paths[:2]) == values(paths[:2]) == [[0, 1], [2]] and len(decoded) == 2
    before = os.stat(paths[0])
    write_masks(tmp_path, [[0, 5]])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` leaves it.
    assert values(paths) == values(paths) == [[0, 5], [2], [3, 4]] and len(decoded) == 4
    assert len(list(tmp_path.rglob('*'))) == 4, 'Nothing is written beside the data.'


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, decoded, capsys):
    paths = write_masks(tmp_path, [[0, 1]])
    monkeypatch.setenv('MMBATCH_CACHE_DIR', str(tmp_path / 'cache'))
    values(paths)
    (kept,) = tmp_path.rglob('*.npz')
    kept.write_bytes(kept.read_bytes().replace(b'\xc0' + bytes(31), b'\xf0' + bytes(31)))
    assert values(paths) == values(paths) == [[0, 1]] and len(decoded) == 2
    monkeypatch.setenv('MMBATCH_CACHE_DIR', paths[0])
    assert values(paths) == [[0, 1]] and 'Set MMBATCH_CACHE_DIR' in capsys.readouterr().out


def test_a_bad_mask_is_named_and_the_work_before_it_is_kept(tmp_path, decoded):
    paths = write_masks(tmp_path, [[0, 1], [2, 2]])
    Image.new('RGB', (2, 2)).save(paths[1])
    with pytest.raises(InputError, match='001.png: it holds colours'):
        values(paths)
    os.remove(paths[1])
    with pytest.raises(InputError, match='001.png.*No such file'):
        values(paths)
    assert len(decoded) == 2


@pytest.fixture(scope='module')
def ranks(tmp_path_factory):
    write_masks(folder := tmp_path_factory.mktemp('ranks'), [[number] * 2 for number in range(200)])
    (folder / 'ranks.py').write_text(RANKS)
    assert run_script(['ranks.py'], folder, folder, 2, 60) == [0, 0], output(folder)
    found = [json.loads((folder / f'{rank}.json').read_text()) for rank in (0, 1)]
    return {key: [own[key] for own in found] for key in found[0]}


def test_ranks_share_the_reading_and_none_waits_for_another(ranks):
    assert ranks['together'] == [list(range(199))] * 2
    assert ranks['alone'] == [list(range(200))] * 2 and ranks['decoded'] == [1, 0]


def test_ranks_see_a_mask_that_changed_since_they_last_shared_it(ranks):
    assert ranks['changed'] == [[222, 1]] * 2


def test_machines_with_no_shared_disk_each_keep_all_their_masks(ranks):
    assert ranks['decoded later'] == [0, 0]
