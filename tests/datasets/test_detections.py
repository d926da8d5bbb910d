import json

import pytest

from mmbatch.datasets.detections import Detections
from mmbatch.errors import InputError

SOUND = {'image_id': 1, 'bbox': [10, 5, 20, 30], 'score': 0.9}


def read(folder, entries, images=None):
    (folder / 'found.json').write_text(json.dumps(entries))
    (folder / 'images.json').write_text(json.dumps({'images': images}))
    return Detections(folder / 'found.json', images and folder / 'images.json', 0.3)


@pytest.mark.parametrize('written', [2, 2.0, '2', '2.0', '0002'])
def test_an_id_is_matched_however_it_is_written(tmp_path, written):
    entries = [SOUND, {**SOUND, 'image_id': written}]
    for sample in ({'img_id': 2}, {'img_id': 2.0}, {'img_path': 'val/02.jpg'}):
        assert read(tmp_path, entries).of(sample).tolist() == [[10, 5, 30, 35]]
    images = [{'id': 1, 'file_name': 'a.jpg'}, {'id': 2.0, 'file_name': 'B.JPG'}]
    assert len(read(tmp_path, entries, images).of({'img_path': 'val/b.jpg'})) == 1


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'bbox': [0.1, 0.2, 0.5, 1.01]}, 'in pixels'),
        ({'bbox': [1, 2, float('nan'), 4]}, 'finite'),
        ({'bbox': [1, 2, float('inf'), 4]}, 'finite'),
        ({'score': float('nan')}, 'finite'),
        ({'score': 12}, 'scores from 0 to 1'),
        ({'score': None}, 'a list of'),
        ({'image_id': None}, 'a list of'),
        ({'bbox': '1234'}, 'a list of'),
    ],
)
def test_an_entry_that_would_be_misread_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=f'found.json.*{message}.*entry 1'):
        read(tmp_path, [SOUND, {**SOUND, **change}])


def test_a_confidence_is_a_score(tmp_path):
    entries = [{'image_id': 1, 'bbox': [10, 5, 20, 30], 'confidence': each} for each in (0.1, 0.9)]
    assert len(read(tmp_path, entries).of({'img_id': 1})) == 1


def test_two_images_with_one_id_are_refused(tmp_path):
    with pytest.raises(InputError, match='id 1'):
        read(tmp_path, [SOUND], [{'id': 1, 'file_name': name} for name in ('a.jpg', 'b.jpg')])
