import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from mmengine.dataset import ClassBalancedDataset, DefaultSampler, RepeatDataset
from PIL import Image

from mmbatch import (
    DistributedBalancedSampler,
    ImageFolder,
    MultiScaleSampler,
    MultiSourceSampler,
    PlannedLoader,
    Sources,
)
from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.source_names import given_names
from mmbatch.datasets.sources.tasks import task_of_pipeline
from mmbatch.errors import InputError
from mmbatch.loading.fingerprint import dataset_fingerprint
from mmbatch.tracing.dataset import swap_reasons, swapped_dataset, untested_classes
from tests.datasets.formats.exports import HEIGHT, WIDTH, write
from tests.datasets.sources.drawn import PERSON, background, class_names, coco, rtmdet_pipeline

PEOPLE = 'coco-pose-mini/annotations/person_keypoints_val2017.json'


def two_sources(folder, **keys):
    shop = coco(folder / 'shop', [['cat']] * 7 + [['dog', 'cat'], []])
    street = coco(folder / 'street', [['dog']] * 3)
    sources = dict(shop=dict(train=shop, share=1), street=dict(train=street, share=3))
    return dict(sources=sources, **keys)


def records(dataset):
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def assert_same_records(ours, theirs, *ignored):
    assert len(ours) == len(theirs) > 40
    for mine, host in zip(records(ours), records(theirs), strict=True):
        for key in host.keys() - {'img_id', *ignored}:
            np.testing.assert_equal(mine[key], host[key], err_msg=key)
            assert getattr(mine[key], 'dtype', None) == getattr(host[key], 'dtype', None), key


def test_the_records_of_masks_are_mmdets(real_data, mmdet):
    from mmdet.datasets import CocoDataset

    options = dict(filter_cfg=dict(filter_empty_gt=True, min_size=320))
    prefix = dict(img=str(real_data / 'coco-pose-mini/val2017'))
    theirs = CocoDataset(ann_file=str(real_data / PEOPLE), data_prefix=prefix, **options)
    assert_same_records(Sources(real_data / PEOPLE, task='masks', **options), theirs)


@pytest.mark.parametrize('data_mode', ['topdown', 'bottomup'])
def test_the_records_of_keypoints_are_mmposes(real_data, mmpose, data_mode):
    from mmpose.datasets import CocoDataset

    prefix = dict(img=str(real_data / 'coco-pose-mini/val2017'))
    theirs = CocoDataset(str(real_data / PEOPLE), data_prefix=prefix, data_mode=data_mode)
    ours = Sources(real_data / PEOPLE, data_mode=data_mode, skeleton=CocoDataset.METAINFO)
    assert_same_records(ours, theirs, 'id', 'raw_ann_info', 'segmentation')


def test_the_records_of_class_folders_are_those_of_image_folder(real_data):
    folder = real_data / 'flowers/val'
    assert_same_records(Sources(folder), ImageFolder(folder))


@pytest.mark.parametrize('host', ['mmbatch', 'mmpretrain'])
def test_a_classifier_gets_two_folders_with_different_names(tmp_path, request, host):
    pipeline = [dict(type='mmbatch.LoadImage'), dict(type='mmbatch.PackClsInputs')]
    if host == 'mmpretrain':
        request.getfixturevalue(host)
        pipeline = [dict(type='LoadImageFromFile'), dict(type='PackInputs')]
    write(tmp_path, dict.fromkeys(['a/cat/1.jpg', 'a/dog/2.jpg', 'b/Dogs/3.jpg', 'b/junk/4.jpg']))
    renamed = dict(train=tmp_path / 'b', rename=dict(dogs='dog', junk=None))
    dataset = Sources(dict(sources=dict(a=tmp_path / 'a', b=renamed)), pipeline=pipeline)
    assert [int(sample['data_samples'].gt_label) for sample in dataset] == [0, 1, 1]
    assert find_aspect_ratios(dataset, None).tolist() == [4 / 3] * 3


def test_the_task_follows_from_the_pipeline():
    nested = dict(type='RandomChoice', transforms=[[dict(type='mmpose.BottomupResize')]])
    assert task_of_pipeline([nested]) == ('keypoints', 'bottomup')
    assert task_of_pipeline([dict(type='LoadAnnotations', with_mask=True)]) == ('masks', None)
    assert task_of_pipeline([dict(type='LoadImageFromFile'), print]) == (None, None)


def test_ids_are_unique_and_labels_and_ratios_are_those_of_the_records(tmp_path):
    dataset = Sources(two_sources(tmp_path), filter_cfg=dict(filter_empty_gt=True))
    found = records(dataset)
    assert len({record['img_id'] for record in found}) == len(dataset) == 11
    assert [record['source_name'] for record in found] == ['shop'] * 8 + ['street'] * 3
    assert given_names(dataset) == ['shop', 'street']
    labels = [instance['bbox_label'] for record in found for instance in record['instances']]
    assert find_labels(dataset, None).values.tolist() == labels
    assert find_aspect_ratios(dataset, None).tolist() == [4 / 3] * 11


def test_a_number_of_indices_keeps_that_many_of_each_source(tmp_path):
    dataset = Sources(two_sources(tmp_path), indices=2, lazy_init=True)
    assert class_names(dataset) == [['cat'], ['cat'], ['dog'], ['dog']]
    assert class_names(dataset.get_subset([1, -1])) == [['cat'], ['dog']]
    assert len(dataset) == 4


def drawn_sources(dataset, sampler):
    return Counter(dataset.get_data_info(index)['source_name'] for index in sampler)


@pytest.mark.parametrize(
    'wrap', [lambda d: d, lambda d: RepeatDataset(d, 2), lambda d: ClassBalancedDataset(d, 0.9)]
)
def test_the_sampler_takes_the_data_files_shares_unless_it_is_given_others(tmp_path, wrap):
    dataset = wrap(Sources(two_sources(tmp_path)))
    options = dict(batch_size=4, epoch_size=40, seed=0)
    assert drawn_sources(dataset, MultiSourceSampler(dataset, **options))['street'] == 30
    sampler = MultiSourceSampler(dataset, source_ratio=dict(shop=1, street=1), **options)
    assert drawn_sources(dataset, sampler)['street'] == 20


def test_the_sampler_takes_the_data_files_balance(tmp_path):
    dataset = Sources(two_sources(tmp_path, balance=1))
    for balance, count in ((None, 30), (0, 10)):
        sampler = MultiSourceSampler(dataset, 9, [1, 0], balance=balance, epoch_size=90, seed=0)
        assert list(sampler).count(8) == count


def test_the_other_samplers_take_it(tmp_path, mmdet):
    from mmdet.datasets import AspectRatioBatchSampler

    dataset = Sources(two_sources(tmp_path))
    assert list(DistributedBalancedSampler(dataset, batch_size=3, seed=0)).count(8) == 4
    batches = AspectRatioBatchSampler(DefaultSampler(dataset, seed=0), 4)
    assert sorted(index for batch in batches for index in batch) == list(range(12))
    sampler = MultiSourceSampler(dataset, 4, seed=0)
    scaled = MultiScaleSampler(sampler, 4, scales=[(32, 32)], group_by_aspect=True)
    assert drawn_sources(dataset, [index for batch in scaled for index in batch])['street'] == 9


def test_the_fingerprint_survives_a_moved_folder_but_no_edit(tmp_path):
    data = two_sources(tmp_path / 'old')
    before = dataset_fingerprint(Sources(data))
    # Checkpoints store this value.
    assert list(before.values()) == [12, '1f06cdc5cc8b9424', 'df1d9f4020119e5f']
    shutil.move(tmp_path / 'old', tmp_path / 'new')
    moved = json.dumps(data).replace('/old/', '/new/')
    assert dataset_fingerprint(Sources(moved)) == before
    assert dataset_fingerprint(Sources(moved, classes=['dog', 'cat'])) != before
    file = tmp_path / 'new/street/train.json'
    file.write_text(file.read_text().replace('40, 30', '41, 30', 1))
    assert dataset_fingerprint(Sources(moved)) != before


def test_a_spawned_worker_gets_the_same_records(tmp_path):
    dataset = Sources(two_sources(tmp_path))
    assert records(pickle.loads(pickle.dumps(dataset))) == records(dataset)
    options = dict(num_workers=1, multiprocessing_context='spawn', collate_fn=list)
    assert next(iter(torch.utils.data.DataLoader(dataset, 12, **options))) == records(dataset)


def loaded(dataset, count=24, **options):
    sampler = MultiSourceSampler(dataset, 4, epoch_size=count, seed=0, **options)
    loader = PlannedLoader(dataset, sampler, collate_fn=list)
    return [sample['data_samples'] for batch in loader for sample in batch]


def with_background(folder, **keys):
    data = two_sources(folder, **keys)
    data['sources']['empty'] = background(folder / 'empty', share=4)
    return data


def empty_backgrounds(samples):
    """Return how many samples are backgrounds, after checking that only those have no box."""
    are_backgrounds = ['empty_' in sample.img_path for sample in samples]
    assert [not len(sample.gt_instances) for sample in samples] == are_backgrounds
    return sum(are_backgrounds)


def test_it_is_swapped_whole_and_gives_the_hosts_samples(tmp_path, mmdet):
    dataset = Sources(with_background(tmp_path), pipeline=rtmdet_pipeline())
    assert set(swap_reasons(dataset).values()) == {None}
    assert not untested_classes(dataset)
    dataset = Sources(with_background(tmp_path), pipeline=rtmdet_pipeline(mixes=False))
    for index in (0, 7, 12):
        fast, plain = swapped_dataset(dataset)[index], dataset[index]
        assert torch.equal(fast['inputs'], plain['inputs'])
        boxes = (sample['data_samples'].gt_instances.bboxes.tensor for sample in (fast, plain))
        assert torch.equal(*boxes)


@pytest.mark.parametrize('balance', [0, 1, 'repeat_factor'])
def test_backgrounds_keep_their_share_in_spite_of_filters_and_a_switch(tmp_path, mmdet, balance):
    from mmcv.transforms import Compose

    data = with_background(tmp_path, balance=balance)
    dataset = Sources(data, pipeline=rtmdet_pipeline(), filter_cfg=dict(filter_empty_gt=True))
    assert sum('empty_' in sample.img_path for sample in loaded(dataset)) == 12
    dataset.pipeline = Compose(rtmdet_pipeline(mixes=False))
    assert empty_backgrounds(loaded(dataset)) == 12
    assert not dataset.pipeline.transforms[2].allow_negative_crop


def test_backgrounds_pass_the_crop_of_a_mixing_wrapper(tmp_path, mmdet):
    from mmdet.datasets import MultiImageMixDataset

    pipeline = rtmdet_pipeline(mixes=False)
    options = dict(pipeline=pipeline[:2], filter_cfg=dict(filter_empty_gt=True))
    inner = dict(type='mmbatch.Sources', data=with_background(tmp_path), **options)
    dataset = MultiImageMixDataset(inner, [dict(type='Mosaic', img_scale=(32, 32)), *pipeline[2:]])
    assert sum('empty_' in sample.img_path for sample in loaded(dataset)) == 12
    dataset.update_skip_type_keys(['Mosaic'])
    assert empty_backgrounds(loaded(dataset)) == 12


def test_a_stock_source_of_backgrounds_is_balanced_and_its_rejection_names_the_option(
    tmp_path, mmdet
):
    from mmdet.datasets import CocoDataset, ConcatDataset

    def stock(name, images):
        file = coco(tmp_path / name, images, ['cat'], area=9)
        options = dict(data_prefix=dict(img=str(tmp_path / name)), metainfo=dict(classes=['cat']))
        return CocoDataset(file, pipeline=rtmdet_pipeline(False), max_refetch=3, **options)

    dataset = ConcatDataset([stock('shop', [['cat']] * 2), stock('empty', [[]] * 2)])
    dataset.datasets[1].source_name = 'rooms'
    with pytest.raises(InputError, match='from rooms.*allow_negative_crop=True in RandomCrop'):
        loaded(dataset)
    dataset.datasets[1].pipeline.transforms[2].allow_negative_crop = True
    assert empty_backgrounds(loaded(dataset, balance='repeat_factor')) == 12


def test_a_yolo_image_without_labels_is_a_background(tmp_path, mmdet):
    files = {'images/a.jpg': None, 'images/empty_b.jpg': None, 'labels/a.txt': '0 .5 .5 .5 .5'}
    write(tmp_path, {**files, 'data.yaml': 'train: images\nnames: [cat]'})
    options = dict(pipeline=rtmdet_pipeline(mixes=False), filter_cfg=dict(filter_empty_gt=True))
    assert empty_backgrounds(loaded(Sources(tmp_path, **options), 8)) == 4


def one_stage_pipeline(mixes):
    mixing = dict(img_scale=(32, 32), pre_transform=[dict(type='LoadImage')])
    return [
        dict(type='LoadImage'),
        *[dict(type='Mosaic', **mixing)] * mixes,
        dict(type='BottomupRandomAffine', input_size=(32, 32), bbox_keep_corner=False),
        *[dict(type='YOLOXMixUp', **mixing)] * mixes,
        dict(type='RandomFlip'),
        dict(type='FilterAnnotations'),
        dict(type='GenerateTarget', encoder=dict(type='YOLOXPoseAnnotationProcessor')),
        dict(type='PackPoseInputs'),
    ]


@pytest.fixture
def people(tmp_path):
    sources = dict(
        full=dict(train=coco(tmp_path / 'full', [['person']] * 3, keypoints=PERSON), share=1),
        nose=dict(train=coco(tmp_path / 'nose', [['Person']] * 3, keypoints=['nose']), share=1),
        empty=background(tmp_path / 'empty', share=2),
    )
    return dict(sources=sources)


def test_a_one_stage_model_gets_backgrounds_and_no_weight_for_a_lacking_keypoint(people, mmpose):
    samples = loaded(Sources(people, pipeline=one_stage_pipeline(mixes=False)))
    assert empty_backgrounds(samples) == 12
    weights = {s.source_name: s.gt_instance_labels.keypoints_visible_weights for s in samples}
    assert (weights['full'].tolist(), weights['nose'].tolist()) == ([[1, 1, 1]], [[1, 0, 0]])
    mixed = Sources(people, pipeline=one_stage_pipeline(mixes=True))
    assert set(swap_reasons(mixed).values()) == {None}
    labels = [s.gt_instance_labels for s in loaded(mixed, source_ratio=[0, 1, 1])]
    weights = torch.cat([one.keypoints_visible_weights for one in labels])
    assert weights.unique(dim=0).tolist() == [[1, 0, 0]]
    assert all((one.areas > 0).all() and not one.labels.any() for one in labels)


def test_a_one_stage_pipeline_that_would_learn_a_backgrounds_empty_box_is_refused(people, mmpose):
    pipeline = [t for t in one_stage_pipeline(False) if t['type'] != 'FilterAnnotations']
    with pytest.raises(InputError, match="'empty' needs .*FilterAnnotations"):
        Sources(people, pipeline=pipeline)


def test_a_top_down_model_leaves_backgrounds_out(people):
    assert Sources(people, data_mode='topdown').source_ratio == dict(full=1, nose=1)


@pytest.mark.parametrize('swap', [True, False])
def test_any_image_of_another_size_than_its_labels_stops_at_its_loading(tmp_path, mmdet, swap):
    dataset = Sources(coco(tmp_path, [['cat']] * 4), pipeline=rtmdet_pipeline())
    Image.new('RGB', (2 * WIDTH, 2 * HEIGHT)).save(path := records(dataset)[3]['img_path'])
    loader = PlannedLoader(dataset, MultiSourceSampler(dataset, 4), collate_fn=list, swap=swap)
    with pytest.raises(InputError, match=f'{path} is {2 * WIDTH}×{2 * HEIGHT}, but its annotation'):
        list(loader)


def test_a_loader_may_reduce_an_image_but_not_ignore_its_rotation(tmp_path, mmdet):
    data, exif = coco(tmp_path, [['cat']]), Image.Exif()
    exif[274] = 6
    path = records(Sources(data))[0]['img_path']
    Image.new('RGB', (HEIGHT, WIDTH)).save(path, 'JPEG', exif=exif)
    assert Sources(data, pipeline=[lambda record: record.update(ori_shape=(9, 9)) or record])[0]
    load = dict(type='LoadImageFromFile')
    assert Sources(data, pipeline=[load])[0]['ori_shape'] == (HEIGHT, WIDTH)
    with pytest.raises(InputError, match='without its EXIF rotation'):
        Sources(data, pipeline=[dict(load, color_type='color_ignore_orientation')])[0]
