"""The shipped recipes that plan scales or partners, on real images."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from mmengine import DefaultScope
from mmengine.hooks import Hook, LoggerHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from PIL import Image

from mmbatch import compat
from mmbatch.engine.launcher import evaluate, load_config
from mmbatch.engine.loops.loader import plan_training
from tests.harness.pose_runs import pose_config
from tests.harness.processes import finish
from tests.harness.recorder import records

IMPORTS = ['tests.harness', __name__]


def source_of(path):
    return next(name for name in ('coco', 'crowdpose', 'aic') if f'data/{name}/' in path)


def aspect(path):
    with Image.open(path) as image:
        return image.width / image.height


def test_sources_balance_grouping_and_pixel_budget_hold_together(tmp_path, real_data):
    pytest.importorskip('mmpose')
    options = {
        'model.data_preprocessor.batch_augments': None,
        'train_dataloader.batch_sampler.scales': [128, 96],
        'train_dataloader.batch_sampler.progressive': {'_delete_': True, 0: (0, 96), 1: (0, 128)},
        'train_dataloader.sampler.source_ratio': [3, 1, 0],
        'train_dataloader.sampler.epoch_size': 64,
        'train_cfg.max_epochs': 2,
    }
    config = pose_config(tmp_path, 'yoloxpose-s', real_data, options, variant='_planned-scales')
    finish('train', config, tmp_path / 'work', ranks=2)
    ranks = [records(tmp_path / 'work', rank) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1]) == 12

    spreads, coco_images = [], Counter()
    for step in zip(*ranks, strict=True):
        assert step[0]['shape'] == step[1]['shape']
        size, _, height, width = step[0]['shape']
        side = {4: 128, 7: 96}[size]
        assert height * width <= side**2 and height % 32 == width % 32 == 0
        assert side == 96 or step[0]['epoch'] == 1
        for line in step:
            counts = Counter(map(source_of, line['items']))
            assert abs(counts['coco'] - 0.75 * size) < 1 and not counts['aic']
            boxes = np.array([box for pose in line['poses'] for box in pose['boxes']])
            assert boxes.min() >= -1 and (boxes[:, 2:].max(axis=0) <= [width + 1, height + 1]).all()
        coco = [path for line in step for path in line['items'] if source_of(path) == 'coco']
        spreads.append(np.log([aspect(tmp_path / path) for path in coco]))
        coco_images.update(int(Path(path).stem) for path in coco)
    assert {line['shape'][0] for line in ranks[0]} == {4, 7}
    assert np.mean([ratios.std() for ratios in spreads]) < 0.6 * np.concatenate(spreads).std()

    # Under square-root balance an image's expected draws follow from its people's classes.
    file = real_data / 'coco-pose-mini/annotations/person_keypoints_train2017.json'
    members = {}
    for person in json.loads(file.read_text())['annotations']:
        members.setdefault(person['num_keypoints'], set()).add(person['image_id'])
    weights = Counter()
    for images in members.values():
        weights.update({image: len(images) ** -0.5 for image in images})
    drawn = [coco_images[image] for image in weights]
    assert np.corrcoef(drawn, list(weights.values()))[0, 1] > 0.7


def test_the_shares_hold_over_all_images_of_the_mosaics(tmp_path, real_data, monkeypatch):
    pytest.importorskip('mmpose')
    compat.apply()
    from mmpose.datasets.transforms import LoadImage

    loaded, load = Counter(), LoadImage.transform
    monkeypatch.setattr(
        LoadImage,
        'transform',
        lambda self, results: (
            loaded.update([source_of(results['img_path'])]) or load(self, results)
        ),
    )
    monkeypatch.chdir(tmp_path)
    options = {
        'train_dataloader.num_workers': 0,
        'train_dataloader.persistent_workers': False,
        'train_dataloader.sampler.epoch_size': 60,
    }
    config = load_config(pose_config(tmp_path, 'yoloxpose-s', real_data, options))
    with DefaultScope.overwrite_default_scope('mmpose'):
        loader = plan_training(Runner.build_dataloader(config.train_dataloader, seed=0), 0)
        assert len(list(loader)) == 15
    # By size, COCO would be nine in ten of the partners.
    assert loaded.total() >= 300
    shares = [loaded[name] / loaded.total() for name in ('coco', 'crowdpose', 'aic')]
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.07)


@HOOKS.register_module()
class WordWidths(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        with Path(runner.work_dir, 'widths.jsonl').open('a') as file:
            for image, sample in zip(data_batch['inputs'], data_batch['data_samples'], strict=True):
                inked = int(image.any(0).any(0).nonzero().max()) + 1
                print(
                    json.dumps([sample.img_path, sample.valid_ratio, inked, *image.shape[1:]]),
                    file=file,
                )


@HOOKS.register_module()
class MetricsFileByRank(Hook):
    def before_test(self, runner):
        for hook in runner.hooks:
            if isinstance(hook, LoggerHook):
                hook.json_log_path = f'rank{runner.rank}.json'


@pytest.fixture(scope='module')
def word_run(tmp_path_factory, real_data):
    folder = tmp_path_factory.mktemp('words')
    options = {
        f'{part}_dataloader.dataset.data_root': str(real_data / 'iiit5k-words')
        for part in ('train', 'val', 'test')
    }
    options |= {f'{part}_dataloader.num_workers': 0 for part in ('val', 'test')}
    options |= {'model.channels': 16, 'train_cfg.max_epochs': 3}
    options |= {
        'train_dataloader.batch_sampler.scales': [(320, 32)],
        'train_dataloader.batch_size': 16,
    }
    options |= {'randomness.seed': 0, 'optim_wrapper.optimizer.lr': 0.01}
    config = load_config('mmbatch::words/ctc_own-widths.py', options)
    config.custom_imports.imports += IMPORTS
    config.custom_hooks = [
        dict(type=name) for name in ('WordWidths', 'Recorder', 'MetricsFileByRank')
    ]
    config.dump(folder / 'words.py')
    finish('train', folder / 'words.py', folder)
    return folder


def test_word_crops_train_at_their_own_widths_with_the_right_valid_ratio(word_run):
    lines = [json.loads(line) for line in (word_run / 'widths.jsonl').read_text().splitlines()]
    ratios = {path: aspect(path) for path in {line[0] for line in lines}}
    assert len(ratios) == 300 and len({line[-1] for line in lines}) > 10
    for path, valid_ratio, inked, height, width in lines:
        assert valid_ratio * width == pytest.approx(min(ratios[path] * height, width), abs=1)
        assert inked <= round(valid_ratio * width)
    assert np.mean([line[1] for line in lines]) > 0.8
    losses = [line['losses']['loss'] for line in records(word_run)]
    assert np.mean(losses[-19:]) < np.mean(losses[:19])


def test_evaluation_through_the_sampler_equals_a_plain_loaders_on_any_ranks(word_run, tmp_path):
    checkpoint = word_run / 'epoch_3.pth'
    options = {
        'test_dataloader.batch_sampler': None,
        'load_from': str(checkpoint),
        'work_dir': str(tmp_path),
    }
    options['test_dataloader.dataset.pipeline.1.default_scale'] = (480, 32)
    plain = evaluate(load_config(word_run / 'words.py', options))
    assert plain['words/count'] == 300 and 0 < plain['words/confidence'] < 1
    assert records(word_run, kind='val')[0]['metrics'] == pytest.approx(plain, rel=1e-6)
    for ranks in (1, 2, 3):
        folder = tmp_path / str(ranks)
        finish('test', word_run / 'words.py', folder, checkpoint, ranks=ranks)
        (file,) = folder.glob('*/*.json')
        assert file.name == 'rank0.json'
        logged = json.loads(file.read_text())
        assert {name: logged[name] for name in plain} == pytest.approx(plain, rel=1e-6)
