"""The oracles are the hosts' own metrics, which call pycocotools and xtcocotools."""

import copy
import json
import multiprocessing
from importlib import import_module
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
import torch
from mmengine.runner import Runner
from pycocotools import mask as coco_mask

import tests.harness.oracles  # noqa: F401
from mmbatch import CocoMetric, Sources, compat
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launcher import evaluate
from mmbatch.errors import InputError
from tests.evaluation.test_by_source import config, of_source
from tests.harness.configs import write_config
from tests.harness.processes import finish

CLASSES = ['cat', 'dog', 'bird']
SIDE = 160


def host_metric(host, meta, **options):
    if not find_spec(host):
        pytest.skip(f'needs {host}')
    compat.apply()
    metric = import_module(f'{host}.evaluation').CocoMetric(**options)
    metric.dataset_meta = meta
    return metric


def run(metric, samples):
    metric.process(None, copy.deepcopy(samples))
    return metric.evaluate(len(samples))


def ours(dataset, samples, *names, **options):
    metric = CocoMetric(*names, **options)
    metric.set_dataset(dataset)
    return run(metric, samples)


def scene(rng, images, classes=CLASSES):
    """Return a COCO file with crowds, tiny objects and empty images."""
    annotations = []
    for image in range(1, images + 1):
        for _ in range(rng.integers(0 if image > 1 else 6, 8)):
            w, h = np.exp(rng.uniform(-0.5, 4.9, 2)).round(2).tolist()
            x, y = (rng.random(2) * (SIDE - max(w, h))).round(2).tolist()
            category = CLASSES.index(classes[len(annotations) % len(classes)]) + 1
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image,
                    category_id=category,
                    bbox=[x, y, w, h],
                    area=w * h * 0.8,
                    iscrowd=int(len(annotations) > 3 and rng.random() < 0.1),
                    segmentation=[[x, y, x + w, y, x + w, y + h, x + w / 3, y + h]],
                )
            )
    return dict(
        images=[dict(id=n + 1, width=SIDE, height=SIDE) for n in range(images)],
        categories=[dict(id=n, name=name) for n, name in enumerate(CLASSES, 1)],
        annotations=annotations,
    )


def write(folder, name, coco):
    for image in coco['images']:
        image['file_name'] = f'{image["id"]}.png'
        cv2.imwrite(str(folder / image['file_name']), np.zeros((SIDE, SIDE), np.uint8))
    (folder / f'{name}.json').write_text(json.dumps({'info': {}, **coco}))
    return str(folder / f'{name}.json')


def sources_of(folder, task, **files):
    paths = {name: write(folder, name, coco) for name, coco in files.items()}
    listed = {name: dict(train=path, val=path, images=str(folder)) for name, path in paths.items()}
    return Sources(dict(classes=CLASSES, sources=listed), 'val', task=task)


def detections(rng, coco, first_id=0):
    """Return a sample for each image, with near misses, wrong classes and false alarms."""
    samples = []
    for image in coco['images']:
        own = [each for each in coco['annotations'] if each['image_id'] == image['id']] * 2
        boxes = np.array([each['bbox'] for each in own]).reshape(-1, 4)
        boxes += rng.normal(0, 0.07, boxes.shape) * np.tile(boxes[:, 2:], 2)
        boxes[:, 2:] += boxes[:, :2]
        right = np.array([each['category_id'] - 1 for each in own], int)
        masks = np.zeros((len(own), SIDE, SIDE), bool)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.clip(0).astype(int), strict=True):
            mask[y1:y2, x1:x2] = True
        found = dict(
            bboxes=torch.tensor(boxes).float(),
            labels=torch.tensor((right + (rng.random(len(own)) < 0.2)) % 3),
            scores=torch.tensor(rng.random(len(own))).float(),
            mask_scores=torch.tensor(rng.random(len(own))).float(),
            masks=torch.tensor(masks),
        )
        place = dict(img_id=first_id + image['id'], ori_shape=(SIDE, SIDE))
        samples.append(dict(pred_instances=found, **place))
    return samples


def mmdets(path, samples, *names, **options):
    names = list(names) or 'bbox'
    return run(
        host_metric('mmdet', dict(classes=CLASSES), ann_file=path, metric=names, **options), samples
    )


@pytest.mark.parametrize('seed', range(3))
def test_boxes_and_masks_get_mmdets_figures_overall_by_source_and_by_class(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shop, street = scene(rng, 6), scene(rng, 4)
    dataset = sources_of(tmp_path, 'masks', shop=shop, street=street)
    found = {'shop': detections(rng, shop), 'street': detections(rng, street, 6)}
    metrics = ours(dataset, found['shop'] + found['street'], ['bbox', 'segm'])
    moved = copy.deepcopy(street)
    for entry in moved['images'] + moved['annotations']:
        entry['image_id' if 'image_id' in entry else 'id'] += 6
        entry['id'] += 100 * ('image_id' in entry)
    whole = shop | {part: shop[part] + moved[part] for part in ('images', 'annotations')}
    samples = found['shop'] + found['street']
    expected = mmdets(write(tmp_path, 'all', whole), samples, 'bbox', 'segm', classwise=True)
    assert {key: metrics[key] for key in metrics if key.startswith('coco/')} == expected
    assert 0.05 < expected['coco/segm_mAP'] < expected['coco/bbox_mAP'] < 0.95
    for name, coco in (('shop', shop), ('street', moved)):
        alone = mmdets(write(tmp_path, 'one', coco), found[name], 'bbox', 'segm')
        assert of_source(metrics, name) == alone


def test_masks_that_the_model_has_encoded_score_the_same(tmp_path):
    rng = np.random.default_rng(0)
    dataset = sources_of(tmp_path, 'masks', shop=(shop := scene(rng, 4)))
    expected = ours(dataset, samples := detections(rng, shop), 'segm')
    for found in (sample['pred_instances'] for sample in samples):
        found['masks'] = [coco_mask.encode(np.asfortranarray(m, np.uint8)) for m in found['masks']]
    assert ours(dataset, samples, 'segm') == expected


def test_only_the_map_is_limited_to_100_boxes_of_a_class(tmp_path):
    rng = np.random.default_rng(0)
    dataset = sources_of(tmp_path, 'boxes', shop=(shop := scene(rng, 2)))
    found = (samples := detections(rng, shop))[0]['pred_instances']
    extra = dict(bboxes=torch.tensor([[0.0, 0, 2, 2]]), scores=torch.tensor([2.0]))
    for name, values in {**extra, 'labels': torch.tensor([0])}.items():
        found[name] = torch.cat([found[name], *[values] * 110])
    for sample in samples:
        del sample['pred_instances']['masks']
    expected = mmdets(str(tmp_path / 'shop.json'), samples, classwise=True)
    assert ours(dataset, samples) == expected


def test_a_class_is_scored_only_on_the_sources_that_label_it(tmp_path, capsys):
    rng = np.random.default_rng(0)
    shop, street = scene(rng, 5), scene(rng, 5)
    samples = detections(rng, shop) + detections(rng, street, 5)
    street['annotations'] = [each for each in street['annotations'] if each['category_id'] != 1]
    metrics = ours(sources_of(tmp_path, 'boxes', shop=shop, street=street), samples)
    table = capsys.readouterr().out.splitlines()
    alone = mmdets(str(tmp_path / 'shop.json'), samples[:5], classwise=True)
    assert metrics['coco/cat_precision'] == alone['coco/cat_precision'] > 0
    assert metrics['coco/dog_precision'] != alone['coco/dog_precision']
    cat = f'{alone["coco/cat_precision"]:.3f}'
    assert ['cat', cat, cat, '-'] in [line.split() for line in table]


def test_a_subset_of_the_images_is_scored_by_itself(tmp_path):
    rng = np.random.default_rng(0)
    samples = detections(rng, shop := scene(rng, 6))[:2]
    subset = sources_of(tmp_path, 'boxes', shop=shop).get_subset(2)
    shop['images'] = shop['images'][:2]
    expected = mmdets(write(tmp_path, 'two', shop), samples, classwise=True)
    assert ours(subset, samples) == expected


def test_a_false_alarm_on_a_background_counts(tmp_path):
    rng = np.random.default_rng(0)
    path = write(tmp_path, 'shop', shop := scene(rng, 4))
    (tmp_path / 'empty').mkdir()
    cv2.imwrite(str(tmp_path / 'empty/room.png'), np.zeros((SIDE, SIDE), np.uint8))
    listed = dict(
        shop=dict(train=path, val=path, images=str(tmp_path)),
        empty=dict(val=str(tmp_path / 'empty'), background=True),
    )
    samples = detections(rng, shop)
    metrics = ours(Sources(dict(sources=listed), 'val'), [*samples, samples[0] | {'img_id': 5}])
    assert metrics['coco/bbox_mAP'] < metrics['shop/coco/bbox_mAP']


@pytest.mark.parametrize('fault', ['none found', 'NaN', 'a class too many', 'bfloat16'])
def test_an_untrained_or_broken_model_gets_figures(tmp_path, fault):
    rng = np.random.default_rng(0)
    dataset = sources_of(tmp_path, 'masks', shop=(shop := scene(rng, 3)))
    samples = detections(rng, shop)
    for found in (sample['pred_instances'] for sample in samples):
        if fault == 'none found':
            found.update({name: values[:0] for name, values in found.items()})
        found['bboxes'] *= np.nan if fault == 'NaN' else 1
        found['labels'] += 3 * (fault == 'a class too many')
        found['scores'] = found['scores'].bfloat16()
    metrics = ours(dataset, samples, ['bbox', 'segm'])
    assert (metrics['coco/bbox_mAP'] > 0) == (fault == 'bfloat16') and metrics['coco/segm_mAP'] >= 0


def poses(rng, coco, is_top_down):
    """Return a sample for each person, or one for each image, with repeated poses."""
    samples = []
    for number, image in enumerate(coco['images'], 1):
        own = [
            a for a in coco['annotations'] if a['image_id'] == image['id'] and a['num_keypoints']
        ]
        points = np.array([each['keypoints'] for each in own * 2]).reshape(-1, 17, 3)[..., :2]
        boxes = np.array([each['bbox'] for each in own * 2]).reshape(-1, 4)
        points = points + rng.normal(0, 0.03, points.shape) * boxes[:, None, 2:]
        scores = rng.random(points.shape[:2]) * (rng.random((len(points), 1)) > 0.1)
        found = dict(keypoints=points, keypoint_scores=scores, bboxes=boxes.copy())
        found['bboxes'][:, 2:] += boxes[:, :2]
        given = dict(bbox_scores=rng.random(len(boxes)), bbox_scales=1.25 * boxes[:, 2:])
        ids = dict(img_id=image['id'], our_id=number)
        if not is_top_down:
            found['bbox_scores'] = given['bbox_scores']
            samples.append(dict(pred_instances=found, gt_instances={}, id=[number], **ids))
        for row in range(len(points) * is_top_down):
            one = [{k: v[row : row + 1] for k, v in part.items()} for part in (found, given)]
            samples.append(dict(pred_instances=one[0], gt_instances=one[1], id=len(samples), **ids))
    return samples


@pytest.mark.parametrize(
    ('is_top_down', 'has_areas', 'options'),
    [
        (True, True, {}),
        (True, False, dict(score_mode='bbox_rle', nms_thr=0.6)),
        (False, True, dict(score_mode='bbox', nms_mode='none')),
        (False, True, dict(score_mode='keypoint', nms_mode='soft_oks_nms')),
    ],
)
def test_poses_get_mmposes_figures(tmp_path, real_data, is_top_down, has_areas, options):
    folder = real_data / 'coco-pose-mini'
    coco = json.loads((folder / 'annotations/person_keypoints_val2017.json').read_text())
    for each in coco['annotations'] if not has_areas else ():
        del each['area']
    (path := tmp_path / 'val.json').write_text(json.dumps(coco))
    listed = dict(train=str(path), val=str(path), images=str(folder / 'val2017'))
    dataset = Sources(dict(sources=dict(coco=listed)), 'val', task='keypoints')
    samples = poses(np.random.default_rng(0), coco, is_top_down)
    host = host_metric(
        'mmpose', dataset.metainfo, ann_file=str(path), use_area=has_areas, **options
    )
    expected = run(host, samples)
    renumbered = [sample | {'img_id': sample['our_id']} for sample in samples]
    assert ours(dataset, renumbered, 'keypoints', **options) == pytest.approx(expected, abs=1e-9)
    assert 0.05 < expected['coco/AP'] < 0.95


def test_two_ranks_and_mmengines_own_loop_give_the_figures_of_one_rank(tmp_path):
    counts = {'daytime': 5, 'night': 4}
    draw_sets(tmp_path, {name: (count, 0) for name, count in counts.items()})
    files = {name: str(tmp_path / f'{name}.json') for name in counts}
    listed = {name: dict(train=f, val=f, images=str(tmp_path / name)) for name, f in files.items()}
    cfg = config(tmp_path, 'mmpose', {}, [], dict(type='mmbatch.CocoMetric', metric='keypoints'))
    cfg.test_dataloader.dataset = dict(
        type='mmbatch.Sources',
        data=dict(sources=listed),
        split='val',
        data_mode='topdown',
        pipeline=[dict(type='LoadImage'), dict(type='PackPoseInputs')],
    )
    path, out = write_config(cfg, tmp_path), tmp_path / 'two.json'
    on_one = evaluate(cfg)
    assert 0 < on_one['daytime/coco/AP'] != on_one['night/coco/AP']
    assert Runner.from_cfg(cfg).test() == on_one
    finish('test', path, tmp_path / 'two', '--out', out, ranks=2)
    assert json.loads(out.read_text()) == pytest.approx(on_one)


def test_a_dataset_that_cannot_be_scored_is_refused(tmp_path):
    with pytest.raises(InputError, match="use the host's CocoMetric"):
        CocoMetric().set_dataset([])
    dataset = sources_of(tmp_path, 'boxes', shop=scene(np.random.default_rng(0), 2))
    with pytest.raises(InputError, match="can't score 'segm' on a dataset of boxes"):
        CocoMetric('segm').set_dataset(dataset)


def test_a_fork_of_a_process_that_has_evaluated_is_refused_and_does_not_hang(tmp_path):
    rng = np.random.default_rng(0)
    dataset = sources_of(tmp_path, 'boxes', shop=(shop := scene(rng, 2)))
    ours(dataset, samples := detections(rng, shop))

    def again():
        with pytest.raises(InputError, match='spawn'):
            ours(dataset, samples)

    (child := multiprocessing.get_context('fork').Process(target=again, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
