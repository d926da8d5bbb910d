"""Label maps through whole pipelines, with a teacher that labels by colour."""

import random
import shutil

import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset, Compose, pseudo_collate
from PIL import Image
from torch.nn import functional
from torchvision.ops import roi_align

import mmbatch
from mmbatch import CenterCrop, LoadImage, RandAugment, RandomFlip, RandomResizedCrop
from mmbatch.errors import InputError
from mmbatch.transforms.geometry import Move
from mmbatch.transforms.map_view import view_map
from mmbatch.transforms.rand_augment import FILL, GEOMETRIC_OPS
from tests.harness.token_runs import (
    colour_model,
    colour_teacher,
    label_folder,
    paint_blocks,
    write_image,
    write_plain_map,
)

STRIDE = 8


@pytest.fixture(scope='module')
def painted(tmp_path_factory):
    folder = tmp_path_factory.mktemp('painted')
    paint_blocks(folder / 'images', 9)
    label_folder(colour_teacher(), folder / 'images', folder / 'maps')
    return folder


def dataset_of(folder, *transforms, **options):
    pipeline = [
        LoadImage(),
        mmbatch.LoadLabelMap(folder / 'maps'),
        *transforms,
        mmbatch.PackClsInputs(),
    ]
    return mmbatch.ImageFolder(folder / 'images', pipeline, **options)


def token_targets(batch, grid, classes=3):
    builder = mmbatch.TokenLabelMixup(0.0, label_smoothing=0, num_classes=classes)
    targets = builder(torch.stack(batch['inputs']).float(), batch['data_samples'], grid)[1]
    return targets.dense()[:, :, 2:].unflatten(2, grid)


def plain_cells(images, test):
    """Whether every pixel in each token, and a little around it, passes ``test``."""
    failing = (~test(images)).float()
    return functional.max_pool2d(failing, STRIDE + 4, STRIDE, 2) == 0


def assert_tokens_name_their_color(rgb, targets):
    """``rgb`` is (B, 3, H, W) from 0 to 255, and ``targets`` (B, 3, rows, cols)."""
    pure = plain_cells(rgb, lambda pixels: pixels > 240)
    assert pure.sum() > 0.1 * pure[:, 0].numel()
    assert targets[pure].min() > 0.5


def warp(name):
    return RandAugment(1, magnitude_std=1, prob=1, ops=[name])


CROP = RandomResizedCrop((96, 64), crop_ratio_range=(0.25, 1))
PIPELINES = {
    'crop': [CROP],
    'centre': [CenterCrop((64, 96), 0.7)],
    'flips around a crop': [RandomFlip(), CROP, RandomFlip(direction='vertical'), RandomFlip()],
    'two crops': [RandomResizedCrop(128, (0.5, 1)), RandomFlip(), RandomResizedCrop(80, (0.6, 1))],
    **{f'crop, {name}': [CROP, RandomFlip(), warp(name)] for name in GEOMETRIC_OPS},
    **{f'{name}, crop': [warp(name), RandomFlip(), CROP] for name in GEOMETRIC_OPS},
    'many warps': [CROP, RandAugment(3, 5, prob=1, ops=list(GEOMETRIC_OPS)), RandomFlip()],
}


@pytest.mark.parametrize('name', PIPELINES)
def test_each_token_names_the_colour_that_it_shows(painted, name):
    random.seed(0)
    dataset = dataset_of(painted, *PIPELINES[name])
    batch = pseudo_collate([dataset[index % 9] for index in range(36)])
    images = torch.stack(batch['inputs']).float()
    targets = token_targets(batch, (images.shape[2] // STRIDE, images.shape[3] // STRIDE))
    assert_tokens_name_their_color(images.flip(1), targets)
    # Fill has no class, even where it lies over a part of the image that was cropped away.
    fill = torch.tensor(FILL).view(3, 1, 1)
    blank = plain_cells(images, lambda pixels: (pixels == fill).all(1, keepdim=True))[:, 0]
    assert (targets.amax(1)[blank] < 0.45).all()


@pytest.mark.parametrize('resize', ['crop', 'stretch', 'pad'])
def test_tokens_name_their_color_at_planned_scales(painted, resize):
    transforms = {
        'crop': [CROP],
        'stretch': [mmbatch.ResizeToPlan()],
        'pad': [RandomFlip(), mmbatch.ResizeToPlan(keep_ratio=True)],
    }[resize]
    dataset = dataset_of(painted, *transforms)
    planned = mmbatch.PlannedDataset(dataset)
    sampler = mmbatch.MultiScaleSampler(
        mmbatch.MultiSourceSampler(planned, 5, seed=0), 5, [(128, 64), (80, 112)]
    )
    shapes = set()
    for indices in sampler:
        batch = pseudo_collate(planned.__getitems__(indices))
        images = torch.stack(batch['inputs']).float()
        shapes.add(tuple(images.shape[2:]))
        grid = (images.shape[2] // STRIDE, images.shape[3] // STRIDE)
        assert_tokens_name_their_color(images.flip(1), token_targets(batch, grid))
    assert shapes == {(64, 128), (112, 80)}


CUTMIX = {'type': 'mmbatch.TokenLabelMixup', 'mixup_alpha': 0, 'cutmix_alpha': 1, 'num_classes': 3}
RESIZE = {'type': 'mmbatch.BatchSyncRandomResize', 'random_sizes': [64, 128], 'interval': 1}


@pytest.mark.parametrize(
    'augments',
    [[], [CUTMIX], [RESIZE, {**CUTMIX, 'mode': 'elem'}], [{**CUTMIX, 'mode': 'pair'}, RESIZE]],
)
def test_tokens_name_their_color_after_cutmix_and_mix_token(painted, augments):
    random.seed(0)
    torch.manual_seed(0)
    augments = [{**augment, 'seed': 0} for augment in augments]
    model = colour_model(
        STRIDE, mix_token=True, temperature=1, data_preprocessor={'batch_augments': augments}
    )
    seen = {}
    model.backbone.register_forward_pre_hook(lambda _, given: seen.update(mixed=given[0]))
    model.loss_module.parts = lambda outputs, targets: (outputs, targets)
    dataset = dataset_of(painted, CROP, RandomFlip(), RandAugment(1, 4, ops=list(GEOMETRIC_OPS)))
    swapped = 0
    for _ in range(6):
        batch = model.data_preprocessor(pseudo_collate([dataset[i] for i in range(9)]), True)
        (_, logits, _), targets = model(**batch, mode='loss')
        swapped += not torch.equal(seen['mixed'], batch['inputs'])
        tokens = targets.dense()[:, :, 2:]
        assert_tokens_name_their_color(batch['inputs'] * 25.5, tokens.unflatten(2, targets.grid))
        # The model's logits are the colours that it saw, so the outputs were swapped back.
        shown = functional.avg_pool2d(batch['inputs'], STRIDE).flatten(2).transpose(1, 2)
        torch.testing.assert_close(logits, shown)
    assert swapped >= 4


def test_a_crop_and_a_mirror_of_a_two_class_map(tmp_path):
    write_image(tmp_path / 'images/a/x.png', np.zeros((64, 64, 3), np.uint8))
    write_plain_map(tmp_path / 'maps/a/x.pt', [[0] * 4 + [1] * 4] * 8)

    class LeftQuarter(RandomResizedCrop):
        def choose(self, width, height, aspect):
            return 0, 0, width // 4, height

    def top_classes(transform):
        return token_targets(pseudo_collate([dataset_of(tmp_path, transform)[0]]), (4, 4), 2)[
            0
        ].argmax(0)

    assert top_classes(LeftQuarter(32)).tolist() == [[0, 0, 0, 0]] * 4
    assert top_classes(RandomFlip(1)).tolist() == [[1, 1, 0, 0]] * 4


@pytest.mark.parametrize('whole_planes', [0, 2, 4])
def test_a_resampled_map_is_the_bilinear_map(whole_planes):
    draws = np.random.default_rng(0)
    classes = np.tile(np.arange(4.0)[:, None, None], (1, 17, 20))
    classes[whole_planes:] = draws.permuted(classes[whole_planes:], axis=0)
    label_map = np.stack([draws.normal(size=classes.shape), classes]).astype(np.float32)

    def dense(maps):
        scores, ids = torch.from_numpy(maps)
        return torch.zeros(4, *ids.shape[1:]).scatter_add_(0, ids.long(), scores)

    crop = Move(np.array([[1, 0, -10], [0, 1, -30], [0, 0, 1.0]]), (100, 200))
    transpose = Move(np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1.0]]), (50, 80))
    viewed, box = view_map(label_map, [crop, transpose], (80, 50))
    cells = torch.tensor([[10 / 200 * 20, 30 / 100 * 17, 90 / 200 * 20, 80 / 100 * 17]])
    expected = roi_align(dense(label_map)[None], [cells], (20, 17), sampling_ratio=1, aligned=True)
    assert box.tolist() == [0, 0, 1, 1]
    torch.testing.assert_close(dense(viewed), expected[0].transpose(1, 2), atol=1e-4, rtol=0)


def mirror(results):
    return {**results, 'img': results['img'][:, ::-1]}


class MirrorInPlace:
    def __call__(self, results):
        results['img'][:] = results['img'][:, ::-1].copy()
        return results


def forgetful(results):
    return {'img': results['img'], 'gt_label': 0}


@pytest.mark.parametrize(
    ('transform', 'name'),
    [
        (mirror, 'mirror'),
        (MirrorInPlace(), 'MirrorInPlace'),
        (Compose([mirror]), 'mirror'),
        (forgetful, 'forgetful'),
    ],
)
def test_a_transform_that_moves_pixels_unrecorded_is_an_error_that_names_it(
    painted, transform, name
):
    with pytest.raises(InputError, match=f'transform {name} '):
        dataset_of(painted, CROP, transform, RandomFlip())[0]


def test_a_transform_before_the_map_is_loaded_is_watched_too(painted):
    transforms = [
        LoadImage(),
        mirror,
        mmbatch.LoadLabelMap(painted / 'maps'),
        mmbatch.PackClsInputs(),
    ]
    with pytest.raises(InputError, match='mirror'):
        mmbatch.ImageFolder(painted / 'images', transforms)[0]


def test_transforms_that_record_their_move_or_declare_none_are_followed(painted):
    def recorded(results):
        flip = np.array([[-1, 0, results['img'].shape[1]], [0, 1, 0], [0, 0, 1]])
        return {**mirror(results), 'homography_matrix': flip @ results['homography_matrix']}

    def dim(results):
        return {**results, 'img': np.minimum(results['img'], 250)}

    dim.moves_pixels = False
    random.seed(0)
    dataset = dataset_of(painted, CROP, recorded, dim, lambda results: {**results, 'note': 1})
    batch = pseudo_collate([dataset[index] for index in range(9)])
    images = torch.stack(batch['inputs']).float()
    assert_tokens_name_their_color(images.flip(1), token_targets(batch, (8, 12)))


def test_mmcvs_flip_is_refused_even_inside_a_wrapper(painted):
    transforms = pytest.importorskip('mmcv.transforms')
    transform = transforms.RandomChoice([[transforms.RandomFlip(prob=1.0)]])
    with pytest.raises(InputError, match='transform RandomFlip '):
        dataset_of(painted, transform)[0]


def test_a_hosts_dataset_gets_the_same_checks(painted):
    class Host(BaseDataset):
        def load_data_list(self):
            return [{'img_path': str(painted / 'images/0red/0.png'), 'gt_label': 0}]

    def first(classes, *transforms):
        transforms = [LoadImage(), mmbatch.LoadLabelMap(painted / 'maps'), *transforms]
        return Host(metainfo={'classes': classes}, pipeline=transforms)[0]

    assert first(['0red', '1green', '2blue'])['label_map'].shape == (2, 3, 32, 32)
    with pytest.raises(InputError, match="class 1 is '1green'"):
        first(['0red', 'b', 'c'])
    with pytest.raises(InputError, match='mirror'):
        first(None, mirror)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda f: write_image(f / 'images/0red/new.jpg'), r'no label map for .*0red/new\.jpg'),
        (lambda f: shutil.rmtree(f / 'images/2blue'), 'teacher has 3 classes and the dataset 2'),
        (lambda f: (f / 'images/2blue').rename(f / 'images/2sky'), "'2blue' to the teacher"),
        (lambda f: shutil.rmtree(f / 'maps'), 'mmbatch label'),
    ],
)
def test_maps_that_do_not_fit_stop_the_run_before_it_starts(painted, tmp_path, change, message):
    shutil.copytree(painted, tmp_path, dirs_exist_ok=True)
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path)


def test_published_maps_that_are_missing_or_shared_stop_the_run_before_it_starts(tmp_path):
    write_plain_map(tmp_path / 'maps/a/x.pt', [[0]])
    for name in ('x.png', 'y.png'):
        write_image(tmp_path / 'images/a' / name)
    with pytest.raises(InputError, match=r'a/y\.pt is missing'):
        dataset_of(tmp_path)
    (tmp_path / 'images/a/y.png').rename(tmp_path / 'images/a/x.jpg')
    with pytest.raises(InputError, match=r'x\.jpg and a/x\.png'):
        dataset_of(tmp_path)


def test_some_of_the_teachers_folders_take_its_ids(painted, tmp_path):
    shutil.copytree(painted, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / 'images/1green')
    assert set(dataset_of(tmp_path, classes=tmp_path / 'maps').get_labels()) == {0, 2}


@pytest.mark.parametrize(('label', 'message'), [(3, 'a label is 3'), (1, "'0red' is class 0")])
def test_a_list_whose_ids_are_not_the_teachers_is_refused(painted, tmp_path, label, message):
    (tmp_path / 'list.txt').write_text(f'0red/0.png {label}\n')
    with pytest.raises(InputError, match=message):
        dataset_of(painted, ann_file=tmp_path / 'list.txt')


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize('colour', ['color', 'color_ignore_orientation', 'unchanged'])
def test_tokens_name_their_color_whether_or_not_the_loader_reads_exif(
    tmp_path, colour, orientation
):
    loader = pytest.importorskip('mmcv.transforms').LoadImageFromFile(color_type=colour)
    blocks = 255 * np.eye(3, dtype=np.uint8)[[[0, 1, 1, 2], [2, 0, 1, 1], [2, 2, 0, 0]]]
    tags = Image.Exif()
    tags[274] = orientation
    path = tmp_path / 'images' / '0red' / 'turned.jpg'
    path.parent.mkdir(parents=True)
    Image.fromarray(blocks.repeat(32, 0).repeat(32, 1)).save(path, exif=tags, quality=100)
    label_folder(colour_teacher(), tmp_path / 'images', tmp_path / 'maps')
    load_map = mmbatch.LoadLabelMap(tmp_path / 'maps')
    for first in ([loader, load_map], [load_map, loader]):
        pipeline = Compose([*first, CenterCrop(64, 0.9), mmbatch.PackClsInputs()])
        load_map.bind_to(pipeline, None)
        batch = pseudo_collate([pipeline(dict(img_path=str(path), gt_label=0))])
        images = torch.stack(batch['inputs']).float()
        assert_tokens_name_their_color(images.flip(1), token_targets(batch, (8, 8)))


@pytest.mark.parametrize('keep', [lambda compose: compose, lambda compose: lambda x: compose(x)])
def test_under_a_planned_loader_a_pipeline_is_guarded_wherever_the_dataset_keeps_it(painted, keep):
    class Plain(torch.utils.data.Dataset):
        def __init__(self, *transforms):
            load_map = Compose([mmbatch.LoadLabelMap(painted / 'maps')])
            self.transform = keep(Compose([LoadImage(), load_map, *transforms]))

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.transform(dict(img_path=str(painted / 'images/0red/0.png')))

    def first(dataset):
        sampler = mmbatch.MultiSourceSampler(dataset, 1, seed=0)
        return next(iter(mmbatch.PlannedLoader(dataset, sampler, collate_fn=list)))[0]

    assert 'label_map' in first(Plain(CROP))
    with pytest.raises(InputError, match='transform mirror '):
        first(Plain(mirror))
