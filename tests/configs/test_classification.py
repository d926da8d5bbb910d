"""The shipped classification configs, narrowed."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from mmengine.hooks import Hook

from mmbatch.cli.main import main
from mmbatch.demo.shapes import draw_shapes
from mmbatch.engine.launcher import build_runner, load_config
from tests.harness.token_runs import write_image, write_plain_map

pytest.importorskip('timm')

ROOT = Path(__file__).parents[2]
NARROW = {
    'model.pretrained': False,
    'train_dataloader.num_workers': 0,
    'val_dataloader.num_workers': 0,
    'test_dataloader.num_workers': 0,
}


class Record(Hook):
    def __init__(self):
        self.labels, self.rates, self.sides = [], [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.labels.append([sample.gt_label for sample in data_batch['data_samples']])
        self.sides.append(data_batch['inputs'][0].shape[-1])
        self.rates.append(runner.optim_wrapper.get_lr()['lr'][0])


def run(name, options):
    runner = build_runner(load_config(f'mmbatch::{name}', {**NARROW, **options}))
    runner.register_hook(record := Record())
    runner.train()
    return runner, record


def test_the_manuals_commands_take_a_folder_to_a_student(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_shapes(tmp_path / 'data/images/train', 'day', 12)
    draw_shapes(tmp_path / 'data/images/val', 'day', 4)  # Two classes are missing.
    for name, value in {'DATA_ROOT': 'data/images', 'NUM_CLASSES': '6', 'IMAGE_SIZE': '64'}.items():
        monkeypatch.setenv(name, value)
    page = (ROOT / 'docs/token-labels.md').read_text('utf-8')
    block = next(b for b in re.findall(r'```sh\n(.*?)```', page, re.S) if 'teacher.py' in b)
    commands = [shlex.split(line)[1:] for line in block.splitlines() if line.startswith('mmbatch')]
    assert [command[0] for command in commands] == ['train', 'label', 'train', 'test']
    for command in commands:
        command = [
            word.replace('$DATA_ROOT', 'data/images').replace('_30', '_1') for word in command
        ]
        if command[0] != 'label':
            small = 'timm_args.depth=1' if 'student' in command[1] else 'backbone=test_resnet'
            options = [f'{key}={value}' for key, value in NARROW.items()]
            command += ['--cfg-options', *options, f'model.{small}', 'train_cfg.max_epochs=1']
            command += ['train_dataloader.batch_size=4']
        assert main(command) == 0
    assert 'loss_token' in next(Path('work_dirs/student').rglob('scalars.json')).read_text()


def test_a_folder_of_one_batch_reaches_the_learning_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_shapes(tmp_path / 'data/images/train', 'day', 6)
    monkeypatch.setenv('IMAGE_SIZE', '32')
    small = {'model.backbone': 'test_resnet', 'model.num_classes': 6, 'train_cfg.max_epochs': 4}
    small |= dict.fromkeys(['val_dataloader', 'val_cfg', 'val_evaluator'])
    _, record = run('token_labels/teacher.py', {**small, 'default_hooks.checkpoint.interval': 4})
    assert max(record.rates) > 0.8 * 3e-4


@pytest.mark.parametrize(
    ('recipe', 'settings'), [('', ('label', 4, 0)), ('_lv-vit', ('teacher', 1, 0.5))]
)
def test_the_imagenet_recipe_trains_on_maps_in_the_published_layout(
    tmp_path, monkeypatch, recipe, settings
):
    monkeypatch.chdir(tmp_path)
    for name in ('n01/a', 'n01/b', 'n02/c', 'n02/d'):
        for split in ('train', 'val'):
            write_image(tmp_path / f'data/imagenet/{split}/{name}.JPEG')
        maps = tmp_path / 'data/imagenet/label_top5_train_nfnet'
        write_plain_map(maps / f'{name}.pt', [[0, 1] * 9] * 18)
    options = {
        'model.num_classes': 2,
        'model.timm_args': {'depth': 1, 'embed_dim': 24},
        'train_dataloader.batch_size': 2,
        'train_dataloader.pin_memory': False,
        'train_cfg.max_epochs': 7,
        'train_cfg.val_interval': 7,
        'default_hooks.checkpoint.interval': 7,
    }
    runner, record = run(f'token_labels/vit-s16_imagenet{recipe}.py', options)
    assert runner.model.settings == settings
    assert record.rates[0] == pytest.approx(1e-6)
    assert max(record.rates) == pytest.approx(1.6e-3) == record.rates[10]
    assert runner.message_hub.get_scalar('train/loss_token').current() > 0
    assert runner.message_hub.get_scalar('val/accuracy/top5').current() == 100


def test_the_long_tailed_recipe_ends_on_equal_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = [0] * 8 + [1] * 3 + [2]
    for number in range(12):
        write_image(tmp_path / f'data/imagenet/train/n/{number}.JPEG')
    for split in ('train', 'val', 'test'):
        text = ''.join(f'train/n/{number}.JPEG {label}\n' for number, label in enumerate(labels))
        (tmp_path / f'data/imagenet/ImageNet_LT_{split}.txt').write_text(text)
    monkeypatch.setenv('IMAGE_SIZE', '32')
    options = {
        'model.backbone': 'test_resnet',
        'train_dataloader.batch_size': 12,
        'train_dataloader.sampler.batch_size': 12,
        'train_cfg.max_epochs': 81,
        'train_cfg.val_interval': 81,
        'default_hooks.checkpoint.interval': 81,
    }
    _, record = run('classification/resnet50_imagenet-lt.py', options)
    assert Counter(record.labels[0]) == Counter(labels)
    assert Counter(record.labels[80]) == {0: 4, 1: 4, 2: 4}


@pytest.mark.parametrize(
    ('size', 'sides'), [(100, [32] * 9 + [48] * 4 + [64] * 2 + [100]), (32, [32] * 16)]
)
def test_the_growing_recipe_ends_at_the_size_that_is_scored(tmp_path, monkeypatch, size, sides):
    monkeypatch.chdir(tmp_path)
    for split in ('train', 'val'):
        draw_shapes(tmp_path / 'data/images' / split, 'day', 6)
    monkeypatch.setenv('IMAGE_SIZE', str(size))
    small = {'model.backbone': 'test_resnet', 'model.num_classes': 6, 'train_cfg.max_epochs': 16}
    small |= {'train_cfg.val_interval': 16, 'default_hooks.checkpoint.interval': 16}
    runner, record = run('classification/resnet18_growing.py', small)
    assert record.sides == sides
    assert runner.val_dataloader.dataset[0]['inputs'].shape == (3, size, size)
