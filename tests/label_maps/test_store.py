"""Folders of format 2: what they keep, whose maps they serve, and what damage does."""

import os
import pickle
import shutil

import cv2
import numpy as np
import pytest
import torch

import mmbatch
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.label_maps.encoding import kept_classes, reduce_logits
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.store import ImageKeys, MapStore, PartWriter
from tests.harness.token_runs import (
    COLOURS,
    colour_teacher,
    damage_map,
    label_folder,
    paint_blocks,
    stored_maps,
)

NAMES = ['0red/a.bmp', '1green/b.bmp']


def paint(path, colour):
    """Files of one size, whatever their colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.tile(COLOURS[colour], (8, 8, 1)))


def label(folder, images='images'):
    return label_folder(colour_teacher(scale=(8, 8)), folder / images, folder / 'maps')


def colours(folder, images='images'):
    maps = stored_maps(folder / images, folder / 'maps').values()
    return [int(ids[scores[:, 0, 0].argmax(), 0, 0]) for scores, ids in maps]


@pytest.fixture
def labelled(tmp_path):
    for colour, name in enumerate(NAMES):
        paint(tmp_path / 'images' / name, colour)
    label(tmp_path)
    assert colours(tmp_path) == [0, 1]
    return tmp_path


@pytest.mark.parametrize('age', [0, 10**15], ids=['as old', 'older'])
def test_an_image_replaced_by_an_older_file_never_gets_the_old_map(labelled, age):
    before = os.stat(path := labelled / 'images' / NAMES[0])
    paint(labelled / 'blue.bmp', 2)
    shutil.copyfile(labelled / 'blue.bmp', path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns - age))
    with pytest.raises(InputError, match='a.bmp, which is new or has changed'):
        colours(labelled)
    assert label(labelled).written == 1
    assert colours(labelled) == [2, 1]


def test_images_that_swap_names_keep_their_own_maps(labelled):
    first, second, spare = (labelled / 'images' / name for name in (*NAMES, 'spare'))
    for old, new in ((first, spare), (second, first), (spare, second)):
        old.rename(new)
    assert colours(labelled) == [1, 0]
    assert label(labelled).written == 0
    assert colours(labelled) == [1, 0]


def test_a_plain_copy_of_the_folder_relabels_nothing(labelled, tmp_path_factory):
    copy = tmp_path_factory.mktemp('copy')
    shutil.copytree(labelled, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    outcome = label(copy)
    assert (outcome.written, outcome.skipped, colours(copy)) == (0, 2, [0, 1])


def test_a_renamed_image_passes_the_checks_before_a_run(labelled):
    (labelled / 'images' / NAMES[0]).rename(labelled / 'images/0red/other.bmp')
    pipeline = [mmbatch.LoadLabelMap(labelled / 'maps')]
    dataset = mmbatch.ImageFolder(labelled / 'images', pipeline, classes=labelled / 'maps')
    assert dataset[0]['label_map'][0, :, 0, 0].argmax() == 0


def test_an_image_that_was_damaged_since_is_a_damaged_file(labelled):
    (path := labelled / 'images' / NAMES[0]).write_bytes(b'')
    with pytest.raises(DamagedFileError) as caught:
        colours(labelled)
    assert caught.value.path == str(path)


def test_a_damaged_map_names_its_file_and_spares_the_others(labelled):
    part = damage_map(labelled / 'maps')
    with pytest.raises(DamagedFileError) as caught:
        colours(labelled)
    assert caught.value.path == str(part)
    (labelled / 'images' / NAMES[1]).unlink()
    assert colours(labelled) == [0]


def test_one_file_cannot_hide_more_than_ten_damaged_maps(tmp_path):
    paint_blocks(tmp_path / 'images', 11)
    label(tmp_path)
    damage_map(tmp_path / 'maps', 11)
    transform, errors = mmbatch.LoadLabelMap(tmp_path / 'maps'), []
    for path in (tmp_path / 'images').glob('*/*'):
        with pytest.raises(InputError, match='damaged') as caught:
            transform({'img_path': str(path)})
        errors.append(caught.type)
    assert errors == [DamagedFileError] * 10 + [InputError]


@pytest.mark.parametrize('kept', [0, 5, 100, -1])
def test_a_file_that_is_cut_short_is_damaged_and_labelling_mends_it(labelled, kept):
    (part,) = (labelled / 'maps').glob('*.safetensors')
    part.write_bytes(part.read_bytes()[:kept])
    with pytest.raises(DamagedFileError) as caught:
        colours(labelled)
    assert caught.value.path == str(part)
    assert label(labelled).removed == [part]
    assert colours(labelled) == [0, 1]


def test_a_file_from_another_folder_is_refused(labelled):
    label_folder(colour_teacher(scale=(16, 16)), labelled / 'images', labelled / 'other')
    shutil.copy(next((labelled / 'other').glob('*.safetensors')), labelled / 'maps')
    with pytest.raises(InputError, match='another teacher or other options'):
        colours(labelled)


def test_a_spawned_worker_can_be_given_the_transform(labelled):
    transform = pickle.loads(pickle.dumps(mmbatch.LoadLabelMap(labelled / 'maps')))
    sample = transform({'img_path': str(labelled / 'images' / NAMES[1])})
    assert sample['label_map'][0, :, 0, 0].argmax() == 1


@pytest.mark.parametrize('num_classes', [1, 3, 23, 70_000])
def test_maps_come_back_from_full_and_unfinished_files(tmp_path, num_classes):
    kept = kept_classes(num_classes, 5)
    manifest = Manifest('t', '0', [8, 8], [2, sum(kept), 2, 3], num_classes, None, kept[0])
    logits = torch.randn(7, num_classes, 2, 3, generator=torch.Generator().manual_seed(0))
    logits[:, -1] += 9
    scores, ids = (part.numpy() for part in reduce_logits(logits, *kept))
    size = (2 * sum(kept) * 6 + 1) * 3 if num_classes > 3 else 2 * num_classes * 7 * 3
    writer = PartWriter(tmp_path, manifest, part_bytes=size)
    for number in range(7):
        (path := tmp_path / str(number)).write_bytes(bytes(number))
        writer.add(ImageKeys.of(str(path), path.name), scores[number], ids[number])
        writer.save()
    assert 2 < len(list(tmp_path.glob('*.safetensors'))) < 7
    store = MapStore(tmp_path, manifest)
    for number in range(7):
        found = store.read(store.find(str(tmp_path / str(number)), 'renamed'))
        np.testing.assert_equal(found, np.array([scores[number].astype('f2'), ids[number]]))


def test_labelling_takes_over_the_temporary_file_of_a_killed_run(labelled):
    (labelled / 'maps' / 'draft-0.tmp').write_bytes(bytes(100_000))
    paint(labelled / 'images' / '2blue/c.bmp', 2)
    assert label(labelled).written == 1
    assert not list((labelled / 'maps').glob('*.tmp'))
    assert colours(labelled) == [0, 1, 2]


def test_kept_logits_keep_their_differences_and_each_cells_best_classes():
    logits = 3 * torch.randn(2, 100, 4, 5, generator=torch.Generator().manual_seed(0)) - 9
    scores, ids = reduce_logits(logits, 12, 5)
    shifts = logits.gather(1, ids) - scores
    torch.testing.assert_close(shifts, shifts[:, :1].expand_as(shifts))
    assert (logits.topk(5, 1).indices[:, :, None] == ids[:, None]).sum(2).eq(1).all()
