import json

import numpy as np
import pytest

from mmbatch import Sources
from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.data_file import DataFile
from mmbatch.datasets.sources.skeleton import Skeleton, keypoint_names
from mmbatch.errors import InputError
from mmbatch.hosts.mmpose import read_dataset_info
from tests.datasets.formats.exports import coco as plain_coco
from tests.datasets.formats.exports import write
from tests.datasets.sources.drawn import PERSON, coco

CONFIG = dict(
    dataset_name='faces',
    keypoint_info={number: dict(name=name) for number, name in enumerate(PERSON)},
    skeleton_info={0: dict(link=('nose', 'right_eye'))},
    joint_weights=[1, 2, 3],
    sigmas=[0.01, 0.02, 0.03],
)


def sources(folder, **keypoints):
    return {name: coco(folder / name, [['person']], keypoints=k) for name, k in keypoints.items()}


def test_the_skeleton_is_the_configs_if_a_source_has_all_of_it(tmp_path):
    found = sources(tmp_path, a=['Right Eye', 'tail'], b=['neck', *PERSON[::-1]])
    dataset = Sources(dict(sources=found), skeleton=CONFIG)
    assert dataset.catalog.skeleton.names == tuple(PERSON)
    assert dataset[0]['keypoints'][0, :, 0].tolist() == [0, 0, 10]
    assert dataset[1]['keypoints'][0, :, 0].tolist() == [13, 12, 11]
    # As after a KeypointConverter, the last axis has the visibility and its weight.
    assert dataset[0]['keypoints_visible'].tolist() == [[[0, 0], [0, 0], [1, 1]]]
    table = dataset.catalog.tables()[1]
    assert table.rows[1] == ['left_eye', '-', '1', 'right_eye', '0.02']
    assert table.notes[1:] == ["a drops the keypoints 'tail'.", "b drops the keypoints 'neck'."]


def test_otherwise_it_is_the_union_with_the_configs_sigmas_where_it_has_them(tmp_path):
    found = sources(tmp_path, a=['tail', 'Right Eye'], b=['Nose', 'TAIL'])
    skeleton = Catalog(dict(sources=found), skeleton=CONFIG).skeleton
    assert skeleton.names == ('tail', 'right_eye', 'nose')
    assert skeleton.sigmas == [0.05, 0.03, 0.01]
    assert skeleton.metainfo()['skeleton_links'] == [(2, 1)]


def test_given_keypoints_and_sigmas_come_first(tmp_path):
    found = dict(a=dict(path=sources(tmp_path, a=PERSON)['a'], rename=dict(nose='beak')))
    data = dict(sources=found, keypoints=['left eye', 'beak'], sigmas=dict(Beak=0.2))
    dataset = Sources(data, skeleton=CONFIG)
    assert dataset[0]['keypoints'][0, :, 0].tolist() == [11, 10]
    assert dataset.metainfo['sigmas'].tolist() == pytest.approx([0.02, 0.2])
    assert Sources(data, keypoints=['beak'])[0]['keypoints'].tolist() == [[[10, 20]]]


@pytest.mark.parametrize(
    'names',
    [
        ['left_eye', 'nose', 'Right Eye'],
        ['LShoulder', 'roll', 'RShoulder'],
        ['ear_l', 'tail', 'ear_r'],
        ['l1', 'lip', 'r1'],
        ['leftEyeRightCorner', 'bright', 'rightEyeLeftCorner'],
    ],
)
def test_flip_pairs_follow_from_the_words_for_the_sides(names):
    skeleton = Skeleton(names, DataFile({}), {})
    assert (skeleton.flip_indices, skeleton.has_flip_pairs) == ([2, 1, 0], True)


@pytest.mark.parametrize(
    'names',
    [
        ['port', 'starboard'],
        ['left_eye', 'right_eye', 'left_ear'],
        ['L_eye', 'R_eye', 'LF_hoof', 'RF_hoof'],
        ['left_eye', 'right_eye', 'leftear', 'rightear'],
        ['left_eye', 'right_eye', *(f'face-{number}' for number in range(68))],
    ],
)
def test_a_pipeline_that_flips_stops_until_the_pairs_are_given(tmp_path, mmpose, names):
    data, flip = dict(sources=sources(tmp_path, a=names)), [dict(type='RandomFlip')]
    with pytest.raises(InputError, match='RandomFlip mirrors.*flip_pairs'):
        Sources(data, pipeline=flip)
    assert len(Sources(data)) == len(Sources({**data, 'flip_pairs': []}, pipeline=flip)) == 1
    paired = Sources({**data, 'flip_pairs': [names[:2]]}, pipeline=flip)
    assert paired.get_data_info(0)['flip_indices'][:2] == [1, 0]


@pytest.mark.parametrize(
    ('keys', 'message'),
    [
        (dict(flip_pairs=[['nose', 'lefteyes']]), "Did you mean 'left_eye'"),
        (dict(flip_pairs=[PERSON[:2], PERSON[1:]]), 'in another pair'),
        (dict(sigmas=[0.1]), 'sigmas has 1 values, but there are 3'),
        (dict(keypoints=['tail']), 'none is among'),
    ],
)
def test_a_mistake_about_keypoints_is_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        Sources(dict(sources=sources(tmp_path, a=PERSON), **keys))


def test_unnamed_keypoints_take_their_names_from_the_data_file(tmp_path):
    file = plain_coco(annotations=[dict(keypoints=[10, 20, 2, 11, 20, 2])])
    data = dict(sources=dict(a=write(tmp_path, {'a.jpg': None, 'a.json': file}) / 'a.json'))
    with pytest.raises(InputError, match="2 keypoints, but doesn't name them"):
        Sources(data)
    dataset = Sources({**data, 'keypoints': ['beak', 'tail']}, keypoints=['tail', 'beak'])
    assert dataset[0]['keypoints'][0, :, 0].tolist() == [11, 10]


@pytest.mark.parametrize('name', ['coco', 'wflw'])
def test_a_configs_skeleton_gives_mmposes_metainfo_also_from_a_saved_config(mmpose, name):
    from mmpose.datasets.datasets.utils import parse_pose_metainfo

    info = read_dataset_info(dict(from_file=f'configs/_base_/datasets/{name}.py'))
    saved = json.loads(json.dumps(json.loads(json.dumps(info)), sort_keys=True))
    skeleton = Skeleton(keypoint_names(saved), DataFile({}), saved)
    np.testing.assert_equal(skeleton.metainfo(), parse_pose_metainfo(skeleton.dataset_info()))
    theirs = parse_pose_metainfo(info)
    theirs['sigmas'] = theirs['sigmas'] if info['sigmas'] else np.full(98, np.float32(0.05))
    np.testing.assert_equal(skeleton.metainfo(), theirs)
