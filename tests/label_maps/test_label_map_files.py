import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mmbatch
from mmbatch.errors import InputError
from mmbatch.label_maps.files import read_map
from mmbatch.label_maps.manifest import Manifest

#: Written at format version 1. Never write it again: later releases must open it as it is.
VERSION_1 = Path(__file__).parent / 'label_maps_v1'


def test_a_folder_of_format_version_1_opens():
    pipeline = [
        mmbatch.LoadImage(),
        mmbatch.LoadLabelMap(VERSION_1 / 'maps'),
        mmbatch.PackClsInputs(),
    ]
    dataset = mmbatch.ImageFolder(VERSION_1 / 'images', pipeline)
    assert Manifest.read(VERSION_1 / 'maps').classes == ['0red', '1green', '2blue']
    assert len(dataset) == 3
    for index in range(3):
        sample = dataset[index]
        maps = sample['data_samples'].label_maps
        assert maps.scores.shape == (3, 6, 8)
        assert maps.labels == index
        rgb = sample['inputs'].flip(0)[None].float()
        shown = torch.nn.functional.adaptive_avg_pool2d(rgb, (6, 8))[0].argmax(0)
        assert (maps.classes[0] == shown.numpy()).all()
        assert maps.scores[0].min() > 9


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / 'manifest.json').write_text(json.dumps({'format_version': 3}))
    with pytest.raises(InputError, match='Upgrade'):
        mmbatch.LoadLabelMap(tmp_path)


@pytest.mark.parametrize('text', ['', '{"format_version": 1', '[]', '{"format_version": 1}'])
def test_a_damaged_manifest_is_named(tmp_path, text):
    (tmp_path / 'manifest.json').write_text(text)
    with pytest.raises(InputError, match='manifest.json'):
        mmbatch.LoadLabelMap(tmp_path)


@pytest.mark.parametrize('zipped', [True, False])
def test_a_published_map_loads_as_it_is(tmp_path, zipped):
    stored = torch.stack([torch.rand(5, 18, 18), torch.randint(1000, (5, 18, 18))]).half()
    torch.save(stored, tmp_path / 'a.pt', _use_new_zipfile_serialization=zipped)
    assert np.array_equal(read_map(str(tmp_path / 'a.pt')), stored.numpy())


@pytest.mark.parametrize(
    'stored',
    [
        torch.zeros(3, 6, 8),
        torch.zeros(3, 3, 6, 8),
        torch.zeros(2, 3, 8, 6),
        {'scores': torch.zeros(2, 3, 6, 8)},
        torch.full((2, 3, 6, 8), torch.nan),
        torch.full((2, 3, 6, 8), 0.5),
        torch.full((2, 3, 6, 8), -1.0),
        torch.full((2, 3, 6, 8), 3.0),
    ],
)
def test_a_wrong_map_is_an_error_that_names_the_file(tmp_path, stored):
    torch.save(stored, tmp_path / 'odd.pt')
    with pytest.raises(InputError, match='odd.pt'):
        read_map(str(tmp_path / 'odd.pt'), Manifest.read(VERSION_1 / 'maps'))


@pytest.mark.parametrize('kept', [None, 0, 3, 400, -30])
def test_a_missing_or_truncated_map_is_an_error_that_names_the_file(tmp_path, kept):
    if kept is not None:
        (tmp_path / 'odd.pt').write_bytes((VERSION_1 / 'maps/0red/0.pt').read_bytes()[:kept])
    with pytest.raises(InputError, match='odd.pt'):
        read_map(str(tmp_path / 'odd.pt'))
