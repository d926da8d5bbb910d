import numpy as np
import pytest

from mmbatch import compat
from mmbatch.errors import InputError
from tests.datasets.formats.exports import BOX, jpeg, objects, read, voc, write

PART = '<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>'
ENTITIES = '<!DOCTYPE annotation [<!ENTITY a "dog"><!ENTITY b "&a;&a;">]>'


@pytest.fixture
def load(tmp_path):
    return lambda files: read(write(tmp_path, {'JPEGImages/a.jpg': None, **files}))


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        *(('a', voc(scale=scale)) for scale in ((0, 0), ('', ''), (640, 480), (16, 12))),
        ('a', voc('C:\\old\\name.png')),
        ('renamed', voc('C:\\old\\A.JPG')),
        ('a.jpg', voc('')),
        ('a', voc(box=(' 9.0 ', '13,0', 25, 37), more=PART)),
        ('a', f'\n<?xml version="1.0"?>{voc()}'),
        ('a', voc().encode('utf-8-sig')),
    ],
)
def test_wrong_sizes_and_names_are_got_round(load, name, text):
    found = load({f'Annotations/{name}.xml': text})
    assert objects(found) == [('a.jpg', 'dog', BOX)] and found.scales.tolist() == [[64, 48]]


def test_what_is_left_out_is_named(load):
    files = {'Annotations/a.xml': voc(box=(9, 13, '', 37)), 'Annotations/b.xml': voc('b.jpg')}
    found = load({**files, 'JPEGImages/c.jpg': None})
    assert not found.usable('boxes').any() and found.name_of(0).startswith('object 1 of ')
    assert [(kind, file[-5:]) for kind, file, _ in found.notes] == [
        ('no_image', 'b.xml'),
        ('no_labels', 'c.jpg'),
    ]
    listed = load({'ImageSets/Main/train.txt': 'a\nc\n'})
    assert [(kind, file[-5:]) for kind, file, _ in listed.notes] == [('no_labels', 'c.jpg')]


def test_one_box_beyond_its_declared_size_shows_that_the_sizes_are_wrong(load):
    files = {'Annotations/a.xml': voc(scale=(48, 64)), 'JPEGImages/b.jpg': None}
    found = load({**files, 'Annotations/b.xml': voc(scale=(48, 64), box=(9, 9, 60, 20))})
    assert objects(found)[0] == ('a.jpg', 'dog', BOX) and len(found.notes) == 2


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'Annotations/a.xml': voc(scale=(128, 96), box=(9, 9, 100, 90))}, 'fit that size'),
        ({'Annotations/a.xml': voc(scale=(32, 40))}, 'fit that size'),
        ({'Annotations/a.xml': voc(), 'JPEGImages/a.jpg': jpeg(6)}, 'turned by its EXIF tag'),
        ({'Annotations/a.xml': voc(), 'Annotations/b.xml': voc()}, 'Both .*a.xml and .*b.xml'),
        ({'Annotations/a.xml': ENTITIES + voc().replace('dog', '&b;')}, 'a.xml declares XML ent'),
        ({'Annotations/a.xml': voc()[:-5]}, 'a.xml as XML: .*line 1'),
        ({'Annotations/a.xml': voc(), 'ImageSets/Main/train.txt': 'a\nb'}, 'Line 2 of .*train.txt'),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(load, files, message):
    with pytest.raises(InputError, match=message):
        load(files)


def test_boxes_are_those_of_mmdet(real_data):
    compat.apply()
    datasets = pytest.importorskip('mmdet.datasets')
    found = read(root := real_data / 'blood-cells')
    stock = datasets.XMLDataset(
        ann_file=str(root / 'ImageSets/Main/train.txt'),
        data_prefix={'sub_data_root': str(root)},
        metainfo={'classes': found.class_names},
        serialize_data=False,
    )
    assert [info['img_path'] for info in stock.data_list] == found.paths()
    instances = [each for info in stock.data_list for each in info['instances']]
    assert [[*each['bbox'], each['bbox_label'], each['ignore_flag']] for each in instances] == (
        np.c_[found.boxes, found.classes, found.is_crowd].tolist()
    )
