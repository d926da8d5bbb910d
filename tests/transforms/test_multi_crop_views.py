import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import MODELS
from PIL import Image

from benchmarks.plain_views import plain_views
from mmbatch import (
    CenterCrop,
    ImageFolder,
    LoadImage,
    MultiCropViews,
    MultiSourceSampler,
    PackClsInputs,
    PlannedLoader,
    RandomFlip,
    TokenLabelClassifier,
    compat,
)
from mmbatch.cli.main import main
from mmbatch.errors import InputError

compat.apply()

NAMES = ['cat/Zoë 1.png', 'cat/007.png', 'dog/b.v2.PNG']


def noise(height=40, width=60):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def views(size=16, img=None, sample=(), **options):
    return MultiCropViews(size, **options)(dict(sample, img=noise() if img is None else img))['img']


def assert_rendered(got, img, size, boxes, multi_crop):
    wanted = plain_views(Image.fromarray(img), size, boxes, multi_crop)
    np.testing.assert_allclose(got.reshape(wanted.shape), wanted.astype(float), atol=1)


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise()).save(tmp_path / name, 'PNG')
    return tmp_path


def save(path, content, encoding='utf-8'):
    path.write_text(json.dumps(content, ensure_ascii=False), encoding)
    return path


def detection(image, score=0.9, bbox=(10, 5, 20, 30)):
    return dict(image_id=image, category_id=1, bbox=bbox, score=score)


def view_counts(folder, **options):
    dataset = ImageFolder(folder, [LoadImage(), MultiCropViews(16, **options)])
    samples = [pickle.loads(pickle.dumps(dataset))[i] for i in range(len(dataset))]
    return {sample['img_name']: len(sample['img']) for sample in samples}


@given(
    st.integers(2, 90),
    st.integers(2, 90),
    st.integers(1, 40),
    st.lists(st.tuples(*[st.floats(0, 1)] * 4), max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_views_equal_a_plain_rendering(height, width, size, parts, multi_crop, grey):
    img = noise(height, width)[..., 0].copy() if grey else noise(height, width)
    boxes = [
        [x * width - 2, y * height - 2, (x + w) * width + 2, (y + h) * height + 2]
        for x, y, w, h in parts
        if min(width, height) > 4
    ]
    got = views(size, img, dict(bboxes=boxes), multi_crop=multi_crop)
    assert got.shape == (1 + 2 * len(boxes) + 11 * multi_crop, size, size, 1 if grey else 3)
    assert_rendered(got, img, size, boxes, multi_crop)


def test_a_box_gets_a_tenth_of_margin_and_black_off_the_image():
    img = np.full((100, 200, 3), 100, np.uint8)
    img[:50, 20:120] = 255
    square, mirror = views(120, img, dict(bbox=[20, 0, 120, 50]))[1:, ..., 0]
    wanted = np.full((120, 120), 100)
    wanted[:35], wanted[35:85, 10:110] = 0, 255
    assert np.array_equal(square, wanted) and np.array_equal(mirror, wanted[:, ::-1])


def test_real_photographs_match_too(real_data):
    for path in sorted((real_data / 'imagenet-samples').glob('*/*.JPEG'))[::20]:
        img = LoadImage()(dict(img_path=path))['img']
        boxes = [[3, 9, img.shape[1] * 0.7, img.shape[0]]]
        assert_rendered(views(224, img, dict(bboxes=boxes), multi_crop=True), img, 224, boxes, True)


@pytest.mark.parametrize(
    ('sample', 'options'),
    [
        (dict(bboxes=[[10, 15, 30, 45]]), dict(box_order='yxyx')),
        (dict(bboxes=[[0.25, 0.25, 0.75, 0.75]]), dict(box_order='yxyx', normalized=True)),
        (dict(gt_bboxes=torch.tensor([[15, 10, 45, 30, 0.9]])), {}),
        (dict(birds=[[15, 10, 45, 30], [0, 0, 9, 9]], bbox=[]), dict(box_key='birds', max_boxes=1)),
    ],
)
def test_boxes_are_read_in_each_form(sample, options):
    assert_rendered(views(sample=sample, **options), noise(), 16, [[15, 10, 45, 30]], False)


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize(
    'ids',
    [NAMES, ['Zoe\u0308 1', 7, 'b.v2'], ['cat\\Zoë 1.jpg', './cat/007.png', 'b.v2.png']],
)
def test_detections_find_their_images_by_name(folder, ids, encoding):
    entries = [detection(ids[0]), detection(ids[1]), detection(ids[1]), detection(ids[2], 0.1)]
    path = save(folder / 'found.json', entries, encoding)
    assert view_counts(folder, detections=path) == dict(zip(NAMES, [3, 5, 1], strict=True))


def test_detections_find_their_images_through_the_annotation_file(folder):
    images = dict(images=[dict(id=i + 6, file_name=name) for i, name in enumerate(NAMES)])
    options = dict(
        detections=save(folder / 'found.json', [detection(8)]),
        detection_images=save(folder / 'images.json', images),
    )
    assert view_counts(folder, **options) == dict(zip(NAMES, [1, 1, 3], strict=True))
    save(options['detections'], [detection(9)])
    with pytest.raises(InputError, match='image_id 9'):
        view_counts(folder, **options)


def test_the_best_detection_of_an_img_id_is_read_as_x_y_width_height(tmp_path):
    path = save(tmp_path / 'found.json', [detection(4, 0.5, [0, 0, 9, 9]), detection(4)])
    got = views(sample=dict(img_id=4, bboxes=[[1, 1, 5, 5]]), detections=path, max_boxes=1)
    assert_rendered(got, noise(), 16, [[10, 5, 30, 35]], False)


def test_detections_of_other_images_or_of_an_unclear_one_are_refused(folder):
    with pytest.raises(InputError, match='None of the images.*detection_images'):
        view_counts(folder, detections=save(folder / 'found.json', [detection(1)]))
    Image.fromarray(noise()).save(folder / 'dog' / '007.png')
    with pytest.raises(InputError, match='could be .*cat.* or .*dog'):
        view_counts(folder, detections=save(folder / 'found.json', [detection(7)]))


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (None, 'No such file'),
        ('[{', 'as JSON'),
        ('{"annotations": []}', 'no list'),
        ('[{"image_id": 1, "bbox": [1, 2, 3]}]', 'entry 0'),
        ('[[1, 2]]', 'entry 0'),
    ],
)
def test_a_bad_results_file_is_named_when_the_pipeline_is_built(tmp_path, content, message):
    if content is not None:
        (tmp_path / 'found.json').write_text(content)
    with pytest.raises(InputError, match=f'found.json.*{message}'):
        MultiCropViews(detections=tmp_path / 'found.json')


@pytest.mark.parametrize(
    ('sample', 'options', 'message'),
    [
        (dict(bboxes=[[30, 5, 10, 20]]), {}, 'inside out'),
        (dict(bboxes=[[5, 50, 20, 58]]), {}, 'box_order'),
        (dict(bboxes=[[0, 0, 10**9, 9]]), {}, 'far larger'),
        (dict(bboxes=[[0, 0, np.nan, 9]]), {}, 'nan'),
        (dict(bboxes=[[0.1, 0.1, 0.9, 0.9]]), {}, 'normalized=True'),
        (dict(bboxes=[[1, 2, 3]]), {}, r'\(N, 4\)'),
        ({}, dict(box_key='birds'), 'birds'),
        ({}, dict(box_order='xywh'), 'yxyx'),
        ({}, dict(detections='found.json', box_order='yxyx'), 'Leave them out'),
        ({}, dict(img=noise(1, 300)), '200 times'),
        ({}, dict(img='a.jpg'), 'one image'),
    ],
)
def test_bad_input_is_named(sample, options, message):
    with pytest.raises(InputError, match=message):
        views(sample=sample, **options)


def ragged_batch(pack):
    boxes = [[], [[0, 0, 20, 20], [20, 10, 60, 40]], [[5, 5, 30, 30]]]
    transform = MultiCropViews(32)
    return pseudo_collate([pack(transform(dict(img=noise(), bboxes=b, gt_label=1))) for b in boxes])


def test_the_classifier_averages_each_images_own_views():
    pytest.importorskip('timm')
    torch.manual_seed(0)
    model = TokenLabelClassifier('resnet10t', 5, token_head=False).eval()
    batch = ragged_batch(PackClsInputs())
    with torch.no_grad():
        alone = [model.test_step(dict(inputs=list(each))) for each in batch['inputs']]
        together = model.test_step(batch)
    assert [len(each) for each in alone] == [1, 5, 3]
    for sample, each in zip(together, alone, strict=True):
        torch.testing.assert_close(sample.pred_score, sum(v.pred_score for v in each) / len(each))


def mmpretrain_classifier():
    return dict(
        type='mmpretrain.ImageClassifier',
        data_preprocessor=dict(mean=[120] * 3, std=[60] * 3, to_rgb=True),
        backbone=dict(type='ResNet_CIFAR', depth=18, stem_channels=4, base_channels=4),
        neck=dict(type='GlobalAveragePooling'),
        head=dict(type='LinearClsHead', num_classes=2, in_channels=32),
    )


def test_an_mmpretrain_classifier_averages_each_images_own_views():
    transforms = pytest.importorskip('mmpretrain.datasets.transforms')
    torch.manual_seed(0)
    model = MODELS.build(mmpretrain_classifier()).eval()
    batch = ragged_batch(transforms.PackInputs())
    with torch.no_grad():
        together = MODELS.build(dict(type='mmbatch.AverageViews', module=model)).test_step(batch)
        for sample, each in zip(together, batch['inputs'], strict=True):
            alone = [model.test_step(dict(inputs=view.permute(2, 0, 1)[None]))[0] for view in each]
            wanted = sum(view.pred_score for view in alone) / len(alone)
            torch.testing.assert_close(sample.pred_score, wanted)
            assert (sample.pred_label, sample.gt_label) == (wanted.argmax(), 1)


def run_test_command(config, model, folder, options):
    """The predictions of ``mmbatch test`` with the weights of ``model``."""
    torch.save(model.state_dict(), folder / 'model.pth')
    cfg = Config.fromfile(config) if isinstance(config, Path) else Config(config)
    cfg.merge_from_dict(options)
    cfg.test_evaluator = dict(type='DumpResults', out_file_path=str(folder / 'scores.pkl'))
    cfg.dump(folder / 'config.py')
    paths = [str(folder / name) for name in ('config.py', 'model.pth', 'work')]
    assert main(['test', *paths[:2], '--work-dir', paths[2]]) == 0
    return pickle.loads((folder / 'scores.pkl').read_bytes())


def test_the_shipped_config_scores_a_detectors_boxes_as_timm_does_on_plain_views(folder):
    timm = pytest.importorskip('timm')
    torch.manual_seed(0)
    model = TokenLabelClassifier('resnet10t', 5, token_head=False).eval()
    reference = timm.create_model('resnet10t', num_classes=5).eval()
    reference.load_state_dict(model.backbone.net.state_dict())
    (folder / 'labels.txt').write_text(''.join(f'{name} 0\n' for name in NAMES), 'utf-8')
    transform = dict(size=32, detections=str(save(folder / 'found.json', [detection(NAMES[1])])))
    options = {
        'model': dict(backbone='resnet10t', num_classes=5, pretrained=False),
        'test_dataloader.num_workers': 1,
        'test_dataloader.dataset.data_root': str(folder),
        **{
            f'test_dataloader.dataset.pipeline.1.{name}': value for name, value in transform.items()
        },
    }
    config = Path(__file__).parents[2] / 'configs/classification/resnet18_multi-crop.py'
    predictions = run_test_command(config, model, folder, options)
    mean, std = (torch.tensor(reference.pretrained_cfg[name]) for name in ('mean', 'std'))
    for prediction, boxes in zip(predictions, [[], [[10, 5, 30, 35]], []], strict=True):
        pixels = torch.from_numpy(plain_views(Image.fromarray(noise()), 32, boxes, True))
        with torch.no_grad():
            wanted = reference(((pixels / 255 - mean) / std).permute(0, 3, 1, 2)).softmax(1).mean(0)
        torch.testing.assert_close(prediction['pred_score'], wanted, atol=1e-5, rtol=0)


def test_the_test_command_averages_an_mmpretrain_classifiers_views(folder, capsys):
    pytest.importorskip('mmpretrain')
    model = MODELS.build(mmpretrain_classifier()).eval()
    transform = dict(type='mmbatch.MultiCropViews', size=32, multi_crop=True)
    pipeline = [dict(type='LoadImageFromFile'), transform, dict(type='PackInputs')]
    config = dict(
        default_scope='mmpretrain',
        model=mmpretrain_classifier(),
        test_cfg={},
        test_dataloader=dict(
            batch_size=2,
            sampler=dict(type='DefaultSampler', shuffle=False),
            dataset=dict(type='CustomDataset', data_root=str(folder), pipeline=pipeline),
        ),
        custom_hooks=[dict(type='PrepareTTAHook', tta_cfg=dict(type='mmbatch.AverageViews'))],
    )
    predictions = run_test_command(config, model, folder, {})
    pixels = torch.from_numpy(plain_views(Image.fromarray(noise()), 32, [], True))
    with torch.no_grad():
        wanted = model(((pixels - 120.0) / 60).permute(0, 3, 1, 2), mode='predict')
    assert len(predictions) == 3
    wanted = sum(view.pred_score for view in wanted) / 12
    torch.testing.assert_close(predictions[0]['pred_score'], wanted, atol=1e-5, rtol=0)
    files = str(folder / 'config.py'), str(folder / 'model.pth')
    options = ['--work-dir', str(folder / 'work'), '--cfg-options', 'custom_hooks=None']
    assert main(['test', *files, *options]) == 1
    assert 'mmbatch.AverageViews' in capsys.readouterr().err


@pytest.fixture(scope='module')
def large_photo(tmp_path_factory):
    """4000×3000 and dark, with a white square at ``SQUARE``."""
    img = np.tile(noise(300, 400) // 8, (10, 10, 1))
    img[600:1000, 1200:1600] = 255
    path = tmp_path_factory.mktemp('photo') / 'large.jpg'
    Image.fromarray(img).save(path)
    return str(path)


SQUARE = [1200, 600, 1600, 1000]


@pytest.mark.parametrize(
    ('sample', 'options'),
    [
        (dict(bboxes=np.array([SQUARE])), {}),
        (dict(bbox=[600, 1200, 1000, 1600]), dict(box_order='yxyx')),
        (dict(bboxes=[[0.3, 0.2, 0.4, 1 / 3]]), dict(normalized=True)),
        (dict(place=[SQUARE]), dict(box_key='place')),
        ({}, None),
    ],
)
def test_a_boxs_view_shows_its_object_after_a_reduced_decode(
    large_photo, tmp_path, sample, options
):
    if options is None:
        found = [detection('large', bbox=(1200, 600, 400, 400))]
        options = dict(detections=save(tmp_path / 'found.json', found))
    loaded = LoadImage(min_side=448)(dict(sample, img_path=large_photo))
    assert loaded['img'].shape == (750, 1000, 3)
    rows, columns = np.nonzero(MultiCropViews(48, **options)(loaded)['img'][1, ..., 0] > 127)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (4, 43, 4, 43)


def test_boxes_follow_a_reduced_decode_and_other_targets_prevent_it(large_photo):
    load = LoadImage(min_side=448)
    loaded = load(dict(img_path=large_photo, gt_bboxes=np.array([SQUARE])))
    assert loaded['gt_bboxes'].tolist() == [[300, 150, 400, 250]]
    for other in (dict(keypoints=np.ones((1, 2))), dict(instances=[{}]), dict(landmarks=[[1, 2]])):
        assert load(dict(other, img_path=large_photo))['img'].shape == (3000, 4000, 3)


@pytest.mark.parametrize('transform', [CenterCrop(16), RandomFlip(1.0)])
def test_boxes_on_an_image_that_was_moved_are_refused(folder, transform):
    loaded = LoadImage()(dict(img_path=str(folder / NAMES[0]), bboxes=[[2, 2, 9, 9]]))
    with pytest.raises(InputError, match='straight after'):
        MultiCropViews(16)(transform(loaded))


def test_under_a_planned_loader_a_plain_dataset_gets_its_detections(tmp_path):
    transform = MultiCropViews(8, detections=save(tmp_path / 'found.json', [detection(1)]))

    class Plain(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return transform(dict(img=noise(), img_id=1, img_path='1.png'))['img']

    dataset = Plain(torch.zeros(1))
    [[views]] = PlannedLoader(dataset, MultiSourceSampler(dataset, 1, seed=0), collate_fn=list)
    assert len(views) == 3
