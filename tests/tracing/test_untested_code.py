"""Edited, patched and user-written code gives the samples that it gives without the swap."""

import inspect
import shutil
from functools import partial, partialmethod, wraps
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import BaseDataset, Compose, ConcatDataset, RepeatDataset
from torch.utils.data import Subset

from mmbatch import MultiSourceSampler, PlannedLoader
from mmbatch.engine.loops.plan_log import PlanLogHook
from mmbatch.ops.lazy.image import LazyImage
from mmbatch.tracing.dataset import swap_reasons, swap_table, swapped_dataset, untested_classes
from mmbatch.tracing.source_hash import nested_code
from mmbatch.tracing.transforms import Swapper
from tests.tracing.test_own_transforms import FLIP, MASKED, MOSAIC, PACK, mixing
from tests.tracing.test_results_cache import BLEND, COUNT, flat, greys  # noqa: F401
from tests.tracing.test_same_samples import (
    DET_LOADING,
    SEEDS,
    among,
    assert_alike,
    build,
    check,
    coco,
    few,
    samples,
)

RESIZE, HSV = dict(type='Resize', scale=(96, 64)), dict(type='YOLOXHSVRandomAug', value_delta=99)
PAD = dict(type='Pad', size_divisor=64)
DET = 'mmdet.datasets.transforms'


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Make a host's function and its file what they would be in an edited clone."""

    def edit(name, old, new):
        pytest.importorskip(name.partition('.')[0])
        function = resolve_name(name)
        function = inspect.getclosurevars(function).nonlocals.get('func', function)
        code = function.__code__
        lines = Path(function.__globals__['__file__']).read_text('utf-8').splitlines(True)
        head, tail = ''.join(lines[: code.co_firstlineno]), ''.join(lines[code.co_firstlineno :])
        assert old in tail
        (clone := tmp_path / 'clone.py').write_text(head + tail.replace(old, new, 1), 'utf-8')
        (edited,) = (
            found
            for found in nested_code(compile(clone.read_text('utf-8'), clone, 'exec'))
            if (found.co_name, found.co_firstlineno) == (code.co_name, code.co_firstlineno)
        )
        monkeypatch.setattr(function, '__code__', edited)
        monkeypatch.setitem(function.__globals__, '__file__', str(clone))

    return edit


def assert_swap_changes_nothing(dataset, seed=0, count=6):
    found = samples(dataset, seed, count)
    expected = samples(dataset, seed, count, swap=False, image_cache_gb=0)
    for sample in found + expected:  # These are compared as images.
        for key in {'ori_img', 'corner', 'whole'}.intersection(filter(np.isscalar, sample)):
            sample[key] = dict(img=sample[key])
    assert_alike(found, expected)


def detection(folder, *transforms):
    return build('mmdet', coco(folder, [*MASKED, *transforms]))


@pytest.mark.parametrize(
    'line',
    [
        "cv2.rectangle(results['img'], (5, 5), (60, 50), (0, 0, 0), -1)",
        "results['img'][:40, :][:, :50] = 0",
        "results['img'] = results['img'] // 2",
    ],
)
def test_a_line_added_to_a_clone_of_resize_is_kept(folder, edit, line):
    edit(f'{DET}.Resize.transform', 'return results', f'{line}; return results')
    dataset = detection(folder, RESIZE, FLIP, PACK)
    check(dataset, 0, ['Resize'])
    assert 'transforms.Resize.transform was edited' in swap_reasons(dataset)['Resize']


@pytest.mark.parametrize(
    ('name', 'old', 'new', 'left_alone'),
    [
        ('mmcv.Resize._resize_img', "['img'] = img", "['img'] = 255 - img", 'Resize'),
        ('mmcv.imflip', 'np.flip(img, axis=1)', '~np.flip(img, axis=1)', 'RandomFlip'),
        ('mmcv.imfrombytes', 'img = cv2.imdecode(img_np, flag)',
         'img = cv2.imdecode(img_np, flag)[9:]', 'LoadImageFromFile'),
        ('mmcv.LoadImageFromFile.transform', "['img'] = img",
         "['img'] = img // 2; results['scale_factor'] = 1", 'LoadImageFromFile'),
        ('mmengine.fileio.LocalBackend.get', 'open(filepath,',
         "open(filepath.replace('0.jpg', '2.jpg'),", 'LoadImageFromFile'),
        ('mmcv.BaseTransform.__call__', 'self.transform(results)',
         'dict(self.transform(results), seen=1)', 'Pad'),
        ('mmengine.dataset.Compose.__call__', 'return data', 'return [data]', 'Pad'),
        (f'{DET}.YOLOXHSVRandomAug.transform', "['img'] = img", "['img'] = ~img", HSV['type']),
        (f'{DET}.PackDetInputs.transform', "['inputs'] = img", "['inputs'] = ~img", PACK['type']),
        ('mmdet.structures.mask.BitmapMasks.flip', '(flipped_masks,', '(1 - flipped_masks,',
         'BitmapMasks'),
        ('mmdet.structures.bbox.HorizontalBoxes.rescale_', 'boxes * scale_factor',
         'boxes * scale_factor + 1', 'HorizontalBoxes'),
        ('mmdet.structures.bbox.BaseBoxes.__init__', 'self.tensor = data',
         'self.tensor = data.round()', 'HorizontalBoxes'),
    ],
)  # fmt: skip
def test_an_edit_to_any_function_that_would_run_is_kept(folder, edit, name, old, new, left_alone):
    edit(name, old, new)
    loading = MASKED if left_alone == 'BitmapMasks' else DET_LOADING
    dataset = build('mmdet', coco(folder, [*loading, RESIZE, HSV, FLIP, PAD, PACK]))
    reason = (swap_reasons(dataset) | untested_classes(dataset))[left_alone]
    assert f'{name.rpartition(".")[2]} was edited' in reason
    assert_swap_changes_nothing(dataset)


@pytest.mark.parametrize(
    ('name', 'code'), [('nearest', cv2.INTER_NEAREST_EXACT), ('bilinear', cv2.INTER_LANCZOS4)]
)
def test_an_edit_to_mmcvs_table_of_interpolations_is_kept(folder, monkeypatch, name, code):
    mixup = dict(type='MixUp', img_scale=(96, 96), pad_val=255.0)
    dataset = mixing(folder, MASKED, [RESIZE, mixup])
    monkeypatch.setitem(resolve_name('mmcv.image.geometric.cv2_interp_codes'), name, code)
    check(dataset, 0)


def test_an_edited_docstring_changes_nothing(folder, edit):
    edit(f'{DET}.Resize.transform', 'Transform function', 'My words')
    dataset = detection(folder, RESIZE)
    assert all(swap_table(dataset).values()) and not untested_classes(dataset)


def darken(results):
    results['img'][:30] //= 2
    return results


def darkening(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return darken(dict(img=function(*args, **kwargs)))['img']

    return wrapper


@pytest.mark.parametrize('where', ['class', 'module', 'library', 'instance', 'other host class'])
def test_a_patch_is_kept_even_after_the_stock_code_has_run(folder, monkeypatch, where):
    dataset = detection(folder, RESIZE, PACK)
    check(dataset, 0)
    resize = dataset.pipeline.transforms[2]
    target, name, patch = {
        'class': (type(resize), '_resize_seg', lambda self, results: darken(results)),
        'module': (resolve_name('mmcv.image.geometric'), '_scale_size', lambda *args: (9, 9)),
        'library': (resolve_name('cv2'), 'resize', darkening(resolve_name('cv2.resize'))),
        'instance': (resize, '_resize_seg', partial(darken)),
        'other host class': (type(resize), 'transform', resolve_name('mmcv.Resize.transform')),
    }[where]
    monkeypatch.setattr(target, name, patch)
    assert not swap_table(dataset)['Resize']
    assert_swap_changes_nothing(dataset)


def test_a_patch_that_a_workers_init_function_makes_is_kept(folder):
    dataset = detection(folder, RESIZE, PACK)

    def patch(worker_id):
        type(dataset.pipeline.transforms[2])._resize_seg = lambda self, results: darken(results)

    workers = dict(num_workers=1, worker_init_fn=patch, multiprocessing_context='fork')
    patched = samples(dataset, 0, swap=False, **workers)
    assert not torch.equal(patched[0]['inputs'], samples(dataset, 0, swap=False)[0]['inputs'])
    assert_alike(samples(dataset, 0, **workers), patched)


class Darkening:
    """A descriptor that is not callable itself, as many class-based decorators are not."""

    def __get__(self, instance, owner):
        return darken


@pytest.mark.parametrize(
    ('cls', 'name', 'patch'),
    [
        ('Resize', '_resize_seg', partialmethod(lambda _, r, by: darken(r), by=2)),
        ('Resize', '_resize_img', Darkening()),
        ('YOLOXHSVRandomAug', 'transform', Darkening()),
        ('YOLOXHSVRandomAug', 'transform', partialmethod(lambda _, results: results)),
        ('YOLOXHSVRandomAug', 'transform', torch.nn.Identity()),
    ],
)
def test_a_patch_that_is_not_a_function_is_kept(folder, monkeypatch, cls, name, patch):
    dataset = detection(folder, HSV, RESIZE if cls == 'Resize' else PAD)
    if name == '_resize_img':  # The later methods need the scale factor.
        dataset.pipeline.transforms.insert(2, lambda results: results | dict(scale_factor=(1, 1)))
    monkeypatch.setattr(resolve_name(f'{DET}.{cls}'), name, patch)
    assert not swap_table(dataset)[cls]
    assert_swap_changes_nothing(dataset)


def test_masks_that_are_packed_under_another_name_are_the_hosts(folder, monkeypatch):
    dataset = detection(folder, RESIZE, PACK)
    monkeypatch.setitem(dataset.pipeline.transforms[-1].mapping_table, 'gt_masks', 'segments')
    check(dataset, 0)


def test_the_log_says_what_is_left_alone_and_why(folder, edit):
    edit(f'{DET}.Resize.transform', 'return results', 'return dict(results)')
    dataset, messages = (
        detection(folder, RESIZE, dict(type='CutOut', n_holes=1, cutout_shape=(1, 1))),
        [],
    )
    with_methods(dataset, get_data_info=relabelling_info)
    PlanLogHook()._log_swaps(SimpleNamespace(logger=SimpleNamespace(info=messages.append)), dataset)
    text = ' '.join(messages[0].split())
    assert (
        f'LoadAnnotations swapped Resize left alone {DET}.transforms.Resize.transform was' in text
    )
    assert 'CutOut left alone mmbatch has no faster version' in text
    assert f'Custom left alone {type(dataset).__module__}.Custom.get_data_info is not' in text


def with_methods(dataset, **methods):
    dataset.__class__ = type('Custom', (type(dataset),), methods)
    return dataset


def labels_in(dataset):
    return np.concatenate([s['gt_bboxes_labels'] for s in samples(dataset, 0, 48, batch_size=4)])


def test_partners_are_relabelled_by_the_datasets_getitem(greys):  # noqa: F811
    def relabel(self, index):
        info = self.get_data_info(index)
        info['instances'][0]['bbox_label'] += 100
        return self.pipeline(info)

    dataset = with_methods(flat(greys, [BLEND]), __getitem__=relabel)
    assert (labels := labels_in(dataset)).min() >= 100 and len(labels) > 80
    assert 'Custom.__getitem__' in swap_reasons(dataset)['CachedMixUp']
    assert swap_table(dataset)['LoadImageFromFile']


@pytest.mark.parametrize(
    'make_fold',
    [
        lambda d: with_methods(d, __getitem__=lambda s, i: BaseDataset.__getitem__(s, i // 2 * 2)),
        lambda d: with_methods(RepeatDataset(d, 1), __getitem__=lambda s, i: s.dataset[i // 2 * 2]),
        lambda d: Subset(d, range(0, COUNT, 2)),
        lambda d: Subset(d, range(0, COUNT, 4)) + Subset(d, range(2, COUNT, 4)),
    ],
    ids=['dataset', 'wrapper', 'Subset', 'joined Subsets'],
)
def test_no_partner_is_a_held_out_image(greys, make_fold):  # noqa: F811
    assert not ((labels := labels_in(make_fold(flat(greys, [BLEND])))) % 2).any()
    assert len(labels) > 80


def test_no_partner_gets_past_an_edit_to_the_hosts_getitem(greys, edit):  # noqa: F811
    edit('mmengine.dataset.BaseDataset.__getitem__', 'if self.test_mode:', 'if (idx := 2) < 0:')
    assert set(labels_in(flat(greys, [BLEND]))) == {2}


@pytest.mark.parametrize('by', ['get_data_info', 'transform'])
def test_a_file_is_read_before_the_users_code_can_replace_it(folder, tmp_path, by):
    def unpack(info):
        return info | dict(img_path=str(shutil.copy(info['img_path'], tmp_path / 'unpacked.jpg')))

    dataset = mixing(folder, [unpack] * (by == 'transform') + DET_LOADING, [MOSAIC, PACK])
    if by == 'get_data_info':
        with_methods(
            dataset.dataset, get_data_info=lambda *a: unpack(BaseDataset.get_data_info(*a))
        )
    assert_swap_changes_nothing(dataset)


def replace_a_source(joined, folder):
    joined.datasets[1] = detection(folder, PAD)


def set_options(joined, folder):
    for part in joined.datasets:
        part.pipeline.transforms[0].color_type = 'grayscale'
        part.pipeline.transforms[2].scale = (40, 50)


def set_a_method(joined, folder):
    for part in joined.datasets:
        part.pipeline.transforms[2]._resize_seg = darken


def replace_the_pipeline(joined, folder):
    joined.datasets[0].pipeline = Compose([*joined.datasets[0].pipeline.transforms, darken])
    joined.datasets[1].pipeline.transforms = joined.datasets[1].pipeline.transforms[:2]


@pytest.mark.parametrize(
    'change', [replace_a_source, set_options, set_a_method, replace_the_pipeline]
)
def test_a_change_in_the_middle_of_an_epoch_is_followed(folder, change):
    def run(**options):
        joined = ConcatDataset([detection(folder, RESIZE), detection(folder, RESIZE)])
        sampler = MultiSourceSampler(joined, 12, seed=0, epoch_size=24)
        batches = iter(PlannedLoader(joined, sampler, collate_fn=list, **options))
        next(batches)
        change(joined, folder)
        return next(batches)

    assert_alike(run(), run(swap=False, image_cache_gb=0))


@pytest.mark.parametrize('name', ['Resize._resize_seg', 'YOLOXHSVRandomAug.transform'])
def test_a_patch_in_the_middle_of_an_epoch_is_kept(folder, name):
    def run(**options):
        dataset = detection(folder, RESIZE, HSV)
        sampler = MultiSourceSampler(dataset, 3, seed=0)
        next(batches := iter(PlannedLoader(dataset, sampler, collate_fn=list, **options)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(f'{DET}.{name}', lambda self, results: darken(results))
            return next(batches)

    assert_alike(run(), run(swap=False, image_cache_gb=0))


def set_transforms_for_each_sample(self, index):
    everything = self.pipeline.transforms
    self.pipeline.transforms = everything[: 2 + index % 2]
    try:
        return BaseDataset.prepare_data(self, index)
    finally:
        self.pipeline.transforms = everything


def set_the_pipeline_for_each_sample(self, index):
    assert isinstance(usual := self.pipeline, Compose)
    self.pipeline = Compose([*usual.transforms[:2], darken]) if index % 2 else usual
    results, self.pipeline = BaseDataset.prepare_data(self, index), usual
    return results


@pytest.mark.parametrize(
    'methods',
    [
        dict(prepare_data=set_transforms_for_each_sample),
        dict(prepare_data=set_the_pipeline_for_each_sample),
        dict(pipeline=property(lambda self: self.stored)),
        dict(__init_subclass__=lambda cls, required: None),
    ],
)
def test_a_dataset_may_manage_its_own_pipeline(folder, methods):
    dataset = detection(folder, RESIZE)
    dataset.stored = dataset.pipeline
    if 'pipeline' in methods:
        del dataset.pipeline
    assert_swap_changes_nothing(with_methods(dataset, **methods))
    assert dataset.pipeline is dataset.stored


def keep_image(results):
    results['ori_img'] = results['img']
    return results


def keep_image_deep_down(results):
    results['kept'] = [dict(img=results['img'])]
    return results


def keep_a_view(results):
    results['corner'] = results['img'][:20, :20]
    return results


def keep_the_whole_and_crop(results):
    results['whole'], results['img'] = results['img'], results['img'][:40]
    return results


def keep_boxes(results):
    results['kept_boxes'] = [results['gt_bboxes']]
    return results


def keep_labels(results):
    results['kept_labels'] = results['gt_bboxes_labels']
    return results


def shift_labels(results):
    results['gt_bboxes_labels'] += 1
    results['gt_bboxes'].tensor += 1
    return results


KEEPERS = [keep_image, keep_image_deep_down, keep_a_view, keep_the_whole_and_crop]
KEEPERS += [keep_boxes, keep_labels]


def in_mixing_wrapper(folder, transforms):
    dataset = mixing(folder, DET_LOADING, [])
    for transform in transforms:
        is_stock = isinstance(transform, dict)
        dataset.pipeline += (
            build('mmdet', coco(folder, [transform])).pipeline.transforms
            if is_stock
            else [transform]
        )
        dataset.pipeline_types.append('Any')
    return dataset


@pytest.mark.parametrize('keep', KEEPERS)
@pytest.mark.parametrize('is_wrapped', [False, True])
def test_a_second_reference_sees_what_is_later_written_in_place(folder, keep, is_wrapped):
    transforms = [keep, HSV, FLIP | dict(prob=0.0), shift_labels, darken]
    assert_swap_changes_nothing(
        in_mixing_wrapper(folder, transforms)
        if is_wrapped
        else build('mmdet', coco(folder, [*DET_LOADING, *transforms]))
    )


def test_the_image_is_lazy_again_after_a_transform_that_keeps_nothing(folder, monkeypatch):
    types, apply = [], Swapper.apply

    def spy(self, transform, results, before):
        results = apply(self, transform, results, before)
        types.append(type(results['img']))
        return results

    monkeypatch.setattr(Swapper, 'apply', spy)
    swapped_dataset(detection(folder, darken, RESIZE, keep_image, HSV))[0]
    assert types == [LazyImage, LazyImage, np.ndarray, LazyImage, np.ndarray, np.ndarray]


def reject_some(results):
    return results if np.random.random() < 0.8 else None


def to_floats(results):
    return results | dict(img=results['img'].astype(np.float32))


def relabelling_info(self, index):
    info = BaseDataset.get_data_info(self, index)
    info['instances'][0]['bbox_label'] = index
    return info


USER_METHODS = dict(
    get_data_info=relabelling_info,
    prepare_data=set_the_pipeline_for_each_sample,
    __getitem__=lambda self, index: darken(BaseDataset.__getitem__(self, 5 - index)),
    _rand_another=lambda self: 0,
)
CROP = dict(type='RandomCrop', crop_size=(50, 40), allow_negative_crop=True)
STOCK = [RESIZE, FLIP, PAD, CROP, dict(type='RandomApply', transforms=[FLIP, darken], prob=0.5)]
USER = [darken, shift_labels, reject_some, *KEEPERS]


@settings(few, max_examples=60)
@given(
    SEEDS,
    st.lists(among(*STOCK) | among(*USER), max_size=6),
    st.sets(among(*USER_METHODS)),
    among('plain', 'repeated', 'mosaic'),
    among([], [PACK], [to_floats, FLIP]),
    among([], [HSV], [keep_image, HSV]),
)
def test_stock_transforms_among_a_users_code_give_the_same_samples(
    folder, seed, transforms, methods, wrapper, last, first
):
    if wrapper == 'mosaic':
        dataset = in_mixing_wrapper(folder, [*first, MOSAIC, *transforms, *last])
        inner = dataset.dataset
    else:
        inner = build('mmdet', coco(folder, [*DET_LOADING, *first, *transforms, *last]))
        dataset = RepeatDataset(inner, 2) if wrapper == 'repeated' else inner
        methods -= {'__getitem__'} if PACK in last else set()
    with_methods(inner, **{name: USER_METHODS[name] for name in methods})
    assert_swap_changes_nothing(dataset, seed, count=4)
