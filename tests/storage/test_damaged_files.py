"""Bytes that can't be decoded are told apart from files that can't be read or are refused."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.top5_maps import write_map
from mmbatch.errors import DamagedFileError, InputError, ReadError
from mmbatch.label_maps.files import read_map
from mmbatch.storage.images import read_bgr
from tests.harness.token_runs import write_image

NOISE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
DAMAGES = {
    'empty': lambda data: b'',
    'header only': lambda data: data[:20],
    'cut': lambda data: data[: len(data) // 2],
    'garbage': lambda data: b'<html>Not found</html>',
    'zeros': lambda data: bytes(len(data)),
}


def refusal(read, path):
    with pytest.raises(InputError, match=path.name) as caught:
        read(str(path))
    return caught.value


@pytest.mark.parametrize('damage', DAMAGES)
@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.webp', '.tif', '.bmp', '.ppm', '.pt'])
def test_undecodable_bytes_are_a_damaged_file(tmp_path, suffix, damage):
    path = tmp_path / f'a: b{suffix}'
    if suffix == '.pt':
        write_map(path, torch.zeros(2, 3, 6, 8))
    else:
        write_image(path, NOISE, suffix)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    error = refusal(read_map if suffix == '.pt' else read_bgr, path)
    assert isinstance(error, DamagedFileError)
    assert error.path == pickle.loads(pickle.dumps(error)).path == str(path)


def test_a_jpeg_whose_download_left_zeros_is_damaged_but_a_padded_one_is_not(tmp_path):
    write_image(path := tmp_path / 'a.jpg', NOISE, '.jpg')
    data, whole = path.read_bytes(), read_bgr(path)
    path.write_bytes(data + bytes(100))
    assert (read_bgr(path) == whole).all()
    path.write_bytes(data[:2000] + bytes(len(data)))
    assert isinstance(refusal(read_bgr, path), DamagedFileError)


@pytest.mark.parametrize('read', [read_bgr, read_map])
def test_a_file_that_cannot_be_read_is_not_damaged(tmp_path, read):
    (tmp_path / 'folder').mkdir()
    (tmp_path / 'loop').symlink_to(tmp_path / 'loop')
    for name in ('missing', 'folder', 'loop'):
        assert type(refusal(read, tmp_path / name)) in (InputError, ReadError)


def test_an_intact_file_of_another_format_is_not_damaged(tmp_path):
    (photo := tmp_path / 'phone.jpg').write_bytes(b'\0\0\0\x18ftypheic' + bytes(40))
    assert type(refusal(read_bgr, photo)) is InputError
    write_image(depths := tmp_path / 'depths.tif', np.full((4, 4), 900, np.float32), '.tif')
    assert type(refusal(read_bgr, depths)) is InputError
    for stored in (Path('a'), torch.zeros(3)):
        torch.save(stored, tmp_path / 'a.pt')
        assert type(refusal(read_map, tmp_path / 'a.pt')) is InputError


def test_the_error_leaves_a_worker_with_its_class_and_path(tmp_path):
    (path := tmp_path / 'a.png').touch()
    with pytest.raises(DamagedFileError) as caught:
        list(DataLoader([path], batch_size=None, collate_fn=read_bgr, num_workers=1))
    assert caught.value.path == str(path)
