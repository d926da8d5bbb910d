"""Damaged exports give a result that can be used, or an error that names a file."""

import json
import os
import random
import re
from contextlib import suppress

import numpy as np
import pytest

from mmbatch.datasets.checks.coco_entries import check_coco_file
from mmbatch.datasets.checks.rules import label_findings
from mmbatch.datasets.formats.exports import find_split, find_splits
from mmbatch.datasets.formats.reading import files_read, read_split, task_of
from mmbatch.errors import InputError
from tests.datasets.formats.exports import JPEG, YOLO_LINE, coco, voc, write

ROUNDS = int(os.environ.get('MMBATCH_FUZZ_ROUNDS', 150))
POSE = {'keypoints': [9, 9, 2, 0, 0, 0], 'num_keypoints': 1, 'area': 9.5, 'iscrowd': 0}
MASKS = [[8, 12, 24, 12, 24, 36]], {'size': [48, 64], 'counts': [3000, 72]}
COCO = coco(annotations=[{**POSE, 'segmentation': mask} for mask in MASKS], crowdIndex=0.5)
COCO['annotations'][1]['category_id'] = 1
COCO['categories'][0]['keypoints'], COCO['categories'][1]['keypoints'] = ['a', 'b'], ['b', 'c']
IMAGES = {'images/a.jpg': JPEG, 'images/b.jpg': JPEG}
#: The path to read, the files to damage, and the other files.
EXPORTS = {
    'coco': ('a.json', {'a.json': json.dumps(COCO)}, IMAGES),
    'yolo': (
        '.',
        {
            'data.yaml': 'path: .\ntrain: [train.txt, images]\nnc: 2\nnames: {0: cat, 1: dog}\n',
            'train.txt': 'images/a.jpg\n',
            'labels/a.txt': f'{YOLO_LINE}0 0.1 0.1 0.5 0.1 0.5 0.5\n',
        },
        IMAGES,
    ),
    'darknet': (
        '.',
        {'classes.txt': 'cat\ndog\n', 'images/a.txt': YOLO_LINE},
        IMAGES,
    ),
    'voc': (
        '.',
        {
            'Annotations/a.xml': f'<?xml version="1.0" encoding="utf-8"?>{voc()}',
            'ImageSets/Main/train.txt': 'a\n',
        },
        IMAGES,
    ),
    'label_list': (
        'a.csv',
        {'a.csv': 'file,label,split\nimages/a.jpg,1,train\nimages/b.jpg,0,val\n'},
        IMAGES,
    ),
    'background': ('images', IMAGES, {}),
}
JUNK = [
    *b'null NaN -Infinity true [] {} [[]] [{}] [1] {"a":1} "" "a" "1" "\\ud800" "\\u0000"'.split(),
    *b'0 -1 2 0.5 1e38 1e308 1e999 nan , ; : " < > &a; *a &a ? #'.split(),
    *b'\xff \0 \xc2\xb2 utf-7 big5'.split(),
    *(b'', b' ', b'\n', b'9' * 30, b'9' * 5000, b'[\n' * 1100, b'<a>' * 3000, b'a.' * 3000),
]


def damaged(data, rng):
    data = data.encode() if isinstance(data, str) else data
    for _ in range(rng.randint(1, 3)):
        # Mostly a whole value is replaced, so that the file can still be parsed.
        values = [each.span() for each in re.finditer(rb'(?<=: )("\w*"|\[[^][]*\])|[\w.]+', data)]
        start = rng.randrange(len(data) + 1)
        end = rng.choice([start, start + 1, start + 9, len(data)])
        start, end = rng.choice(values) if values and rng.random() < 0.85 else (start, end)
        data = data[:start] + rng.choice(JUNK) + data[end:]
    return data


def use(found):
    task = task_of(found)
    assert len(found.files) == len(found.scales) and found.offsets[-1] == len(found.ids)
    assert task == 'classification' or (found.scales >= 1).all()
    assert not any(array.dtype.hasobject for array in found.to_arrays()[0].values())
    for row in np.flatnonzero(found.usable(task)):
        assert found.class_names[found.classes[row]] and found.name_of(row)
        assert np.isfinite(found.boxes[row]).all() and np.isfinite(found.keypoints[row]).all()
        assert bool(found.segmentation(row)) == found.has_mask[row]
    assert all(finding.text for finding in label_findings(found, {}))


@pytest.mark.filterwarnings('error::RuntimeWarning')
@pytest.mark.parametrize('format', EXPORTS)
def test_a_damaged_export_gives_a_result_or_a_clear_error(tmp_path, format):
    path, files, others = EXPORTS[format]
    rng, outcomes = random.Random(0), set()
    write(tmp_path, others)
    for _ in range(ROUNDS):
        chosen = rng.sample(list(files), rng.randint(1, min(2, len(files))))
        write(tmp_path, files | {name: damaged(files[name], rng) for name in chosen})
        try:
            split = find_split(tmp_path / path, 'train', background=format == 'background')
            files_read(split)
            use(read_split(split))
            outcomes.add('read')
        except InputError as error:
            assert str(tmp_path) in str(error) and len(str(error)) < 2000
            outcomes.add('refused')
        if format == 'coco':
            try:
                check_coco_file(str(tmp_path / path), is_pose=rng.random() < 0.5)
            except InputError as error:
                assert path in str(error)
    assert outcomes == {'read', 'refused'}


FOLDERS = 'train', 'val', 'Test', 'images', 'labels', 'Annotations', 'ImageSets', 'cat', '7', ' '
FILES = {
    **dict.fromkeys(('a.jpg', 'A.JPG', 'b.png', 'c.gif', '.jpg', 'train'), JPEG),
    **dict.fromkeys(('train.txt', 'val.txt'), 'a.jpg\n'),
    **dict.fromkeys(('train.json', 'default.json'), coco()),
    'a.txt': YOLO_LINE,
    'a.xml': voc(),
    'classes.txt': 'cat\ndog',
    'data.yaml': 'train: .\nnames: [cat, dog]',
}


@pytest.mark.parametrize('task', ['classification', 'boxes', None])
def test_any_tree_of_folders_gives_a_result_or_a_clear_error(tmp_path, task):
    rng, formats = random.Random(0), set()
    for number in range(ROUNDS // 2):
        root = tmp_path / str(number)
        for _ in range(rng.randint(1, 4)):
            folder = root.joinpath(*rng.choices(FOLDERS, k=rng.randint(0, 2)))
            with suppress(OSError):  # A file has a folder's name, or the other way round.
                write(folder, {name: FILES[name] for name in rng.sample(list(FILES), 4)})
        try:
            for split in find_splits(root, task=task).values():
                files_read(split)
                use(read_split(split))
                formats.add(split.format)
        except InputError as error:
            assert str(root) in str(error)
    assert formats >= ({'class_folders'} if task == 'classification' else {'coco', 'voc', 'yolo'})
