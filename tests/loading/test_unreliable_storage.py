"""A read that fails or comes back short is tried again, before it counts as an error or damage."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile
from torch.utils.data import DataLoader

from mmbatch import MultiSourceSampler, PlannedLoader
from mmbatch.errors import ReadError
from mmbatch.loading.workers import shield_workers
from mmbatch.storage import file_reading
from mmbatch.storage.images import is_cut_short_jpeg, upright_jpeg_size
from tests.harness.storage import (
    PREFIX,
    image_items,
    misread,
    set_faults,
    take_requests,
    write_images,
)
from tests.loading.test_slow_storage import MOSAIC, SLOW, build, loader_of, pixels_of, with_boxes

FAST = dict(type='LoadImageFromFile')
FAULTS = ['eio', 'refused', 'half', 'empty']


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(file_reading, 'time', type('Clock', (), {'sleep': slept.append}))
    monkeypatch.setattr(file_reading, 'LONG_PAUSES', (1, 2, 3))
    monkeypatch.setattr(file_reading, 'SHORT_PAUSES', (0.1, 0.2))
    monkeypatch.setattr(file_reading, '_in_vain', {})
    return slept


@pytest.mark.filterwarnings('error::UserWarning')
@pytest.mark.parametrize('suffix', ['.jpg', '.png'])
@pytest.mark.parametrize('pipeline', [[FAST], [SLOW], [SLOW, *MOSAIC]], ids=['fast', 'slow', 'mix'])
def test_failed_and_short_reads_change_no_sample_and_are_not_cached(tmp_path, pipeline, suffix):
    paths = write_images(tmp_path, 16, suffix)
    dataset = build(with_boxes(image_items(paths, pipeline)))
    expected = list(loader_of(dataset))
    draws = np.random.default_rng(0)
    for path in paths:
        set_faults(path, *draws.choice(FAULTS, 2))
    loader = loader_of(dataset)
    assert list(loader) == expected and not any(Path(f'{p}.faults').read_text() for p in paths)
    loader.seek(0, 0)
    assert list(loader) == expected


@pytest.mark.parametrize('fault', ['eio', 'refused', 'empty'])
def test_a_sample_of_a_loader_that_is_left_alone_is_tried_again(tmp_path, fault):
    paths = write_images(tmp_path, 8)
    dataset = build(image_items(paths, [FAST, dict(type='RandomFlip', prob=0.5)]))
    expected = list(loader_of(dataset, swap=False))
    set_faults(paths[3], fault, fault)
    assert list(loader_of(dataset, swap=False)) == expected


@pytest.mark.parametrize('step', ['LoadImageFromFile', 'mmbatch.LoadImage'])
def test_eio_from_a_local_disk_is_tried_again(tmp_path, monkeypatch, pauses, step):
    paths = write_images(tmp_path, 4)
    dataset = build(image_items(paths, [dict(type=step)], ''))
    expected = list(loader_of(dataset))

    def faulty_open(path, *args, **kwargs):
        misread(Path(path))
        return open(path, *args, **kwargs)

    monkeypatch.setattr(file_reading, 'open', faulty_open, raising=False)
    monkeypatch.setattr('mmbatch.storage.read_ahead.THREADS', 0)
    set_faults(paths[1], 'eio')
    assert list(loader_of(dataset)) == expected and pauses == [1]
    set_faults(paths[1], *['eio'] * 9)
    with pytest.raises(ReadError, match='001.jpg: Input/output error'):
        list(loader_of(dataset))
    assert pauses == [1, 1, 2, 3]


def test_a_dataset_of_ones_own_is_tried_again_also_by_validation_workers(tmp_path):
    class Own:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {'img': np.frombuffer(misread(paths[index]), np.uint8)}

    paths = write_images(tmp_path, 4)
    validation = DataLoader(Own(), 4, num_workers=1, collate_fn=pixels_of)
    shield_workers(validation)
    for loader in (validation, loader_of(Own())):
        set_faults(paths[2], 'eio', 'eio')
        assert sorted(next(iter(loader))) == sorted(path.read_bytes() for path in paths)


def test_an_error_that_is_not_about_a_file_is_not_tried_again(pauses):
    with pytest.raises(ZeroDivisionError):
        file_reading.with_retries(lambda: 1 / 0)
    assert not pauses


@pytest.mark.parametrize('swap', [True, False])
@pytest.mark.parametrize('length', [0, 100, 1200])
def test_a_broken_jpeg_behind_a_back_end_is_replaced_and_named(tmp_path, swap, length):
    paths = write_images(tmp_path, 8)
    paths[5].write_bytes(broken := paths[5].read_bytes()[:length])
    if not swap and length and cv2.imdecode(np.frombuffer(broken, np.uint8), 1) is not None:
        pytest.skip("The host's own loader doesn't fail on this file.")
    with pytest.warns(UserWarning, match=f"{PREFIX}{paths[5]} can't be decoded"):
        batches = list(loader_of(build(image_items(paths, [FAST])), swap=swap))
    assert len(sum(batches, [])) == 8


def test_a_source_whose_files_are_all_broken_is_refused_after_few_pauses(tmp_path, pauses):
    paths = write_images(tmp_path, 40)
    for path in paths:
        path.write_bytes(b'<html>')
    with pytest.raises(ValueError, match='nor can any other file'):
        list(loader_of(build(with_boxes(image_items(paths, [FAST, *MOSAIC])))))
    assert sum(pauses) < 3


def test_ignore_empty_skips_a_file_only_after_it_was_tried_again(tmp_path):
    paths = write_images(tmp_path, 4)
    dataset = build(image_items(paths, [dict(FAST, ignore_empty=True)]))
    sampler = MultiSourceSampler(dataset, 4, seed=0)

    def ids():
        (batch,) = PlannedLoader(dataset, sampler, collate_fn=list)
        return {sample['id'] for sample in batch}

    set_faults(paths[0], 'eio')
    assert ids() == {0, 1, 2, 3}
    paths[0].unlink()
    assert ids() == {1, 2, 3} and take_requests(tmp_path)


@pytest.mark.parametrize('fault', ['missing', 'refused'])
def test_a_dataset_that_skips_many_files_soon_stops_pausing_for_them(tmp_path, pauses, fault):
    paths = write_images(tmp_path, 32)
    for path in paths[::2]:
        path.unlink() if fault == 'missing' else set_faults(path, *[fault] * 99)
    set_faults(paths[31], 'half')
    dataset = build(image_items(paths, [dict(FAST, ignore_empty=True)]))
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 32, seed=0), collate_fn=list)
    assert {sample['id'] for sample in next(iter(loader))} == set(range(1, 32, 2))
    assert len(pauses) <= 16


@pytest.mark.parametrize('forgiving', [False, True])
@pytest.mark.parametrize('progressive', [False, True])
def test_a_jpeg_is_cut_short_at_any_length_but_not_with_data_after_its_end(
    tmp_path, monkeypatch, progressive, forgiving
):
    monkeypatch.setattr(ImageFile, 'LOAD_TRUNCATED_IMAGES', forgiving)
    (path,) = write_images(tmp_path, 1)
    exif = Image.Exif()
    exif[270] = b'\xff\xd8 as in a thumbnail \xff\xd9.'
    Image.open(path).save(path, progressive=progressive, exif=exif)
    data = path.read_bytes()
    for length in range(3, len(data) - 8, 7):
        assert is_cut_short_jpeg(data[:length]), length
        assert upright_jpeg_size(data[:length]) in (None, (40, 32))
    for whole in (data, data + b'trailer', data + bytes(100)):
        assert not is_cut_short_jpeg(whole) and upright_jpeg_size(whole) == (40, 32)
