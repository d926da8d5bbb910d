"""Small token-label runs on drawn data, and a teacher that labels by colour."""

import cv2
import numpy as np
import torch
from safetensors.numpy import load_file
from torch import nn

from benchmarks.top5_maps import write_map
from mmbatch.demo.shapes import SHAPES, draw_shapes
from mmbatch.engine.labelling import find_images, label_images
from mmbatch.engine.teacher import Teacher
from mmbatch.models.small_cnn import SmallCNN
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.transforms.load_label_map import LoadLabelMap

#: BGR. Class i is channel i of the RGB that a model gets.
COLOURS = np.array([[0, 0, 255], [0, 255, 0], [255, 0, 0]], np.uint8)

CONFIG = """
data = {folder!r}
model = dict(
    type='mmbatch.TokenLabelClassifier',
    backbone=dict(type='mmbatch.SmallCNN', widths=(8, 16, 16), depth=1),
    num_classes=6,
    mix_token=True,
    data_preprocessor=dict(batch_augments=[
        dict(type='mmbatch.TokenLabelMixup', num_classes=6, mixup_alpha=0.8, cutmix_alpha=1.0)]))
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=4, source_ratio=[3, 1]),
    batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=[32, 48], divided_factor=8),
    dataset=dict(type='ConcatDataset', datasets=[
        dict(type='mmbatch.ImageFolder', data_root=f'{{data}}/{{source}}', pipeline=[
            dict(type='mmbatch.LoadImage'),
            dict(type='mmbatch.LoadLabelMap', root=f'{{data}}/{{source}}_maps'),
            dict(type='mmbatch.RandomResizedCrop', scale=32, crop_ratio_range=(0.4, 1)),
            dict(type='mmbatch.RandomFlip'),
            dict(type='mmbatch.RandAugment'),
            dict(type='mmbatch.RandomErasing'),
            dict(type='mmbatch.PackClsInputs')])
        for source in ('day', 'night')]))
val_dataloader = dict(
    batch_size=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='mmbatch.ImageFolder', data_root=f'{{data}}/night', pipeline=[
        dict(type='mmbatch.LoadImage'),
        dict(type='mmbatch.CenterCrop', scale=32),
        dict(type='mmbatch.PackClsInputs')]))
val_evaluator = dict(type='mmbatch.Accuracy')
test_dataloader, test_evaluator = val_dataloader, val_evaluator
train_cfg = dict(by_epoch=True, max_epochs=2)
val_cfg, test_cfg = dict(), dict()
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.01))
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1))
work_dir = f'{{data}}/work'
"""


def write_token_run(folder):
    """Draw and label sources of 18 and 6 images in ``folder``. Returns their config's path.

    An epoch is 6 steps on one rank. The config sets no seed.
    """
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = TokenLabelClassifier(SmallCNN((8, 8, 8), 1), len(SHAPES), token_head=False)
    teacher = Teacher('untrained', model.eval(), list(SHAPES), (64, 64))
    for source, count in (('day', 18), ('night', 6)):
        draw_shapes(folder / source, source, count)
        label_folder(teacher, folder / source, folder / f'{source}_maps', scale=(64, 64))
    path = folder / 'token_run.py'
    path.write_text(CONFIG.format(folder=str(folder)), 'utf-8')
    return path


def label_folder(teacher, images, output, **options):
    return label_images(teacher, str(images), find_images(str(images)), output, **options)


def colour_model(stride, **options):
    """A classifier whose logits for a cell are its mean red, green and blue, from 0 to 10."""
    statistics = {'mean': (0, 0, 0), 'std': (25.5,) * 3, **options.pop('data_preprocessor', {})}
    model = TokenLabelClassifier(nn.AvgPool2d(stride), 3, data_preprocessor=statistics, **options)
    for head in filter(None, (model.backbone.head, model.token_head)):
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
    return model


def colour_teacher(stride=4, scale=(128, 128)):
    model = colour_model(stride, token_head=False)
    return Teacher('colours', model.eval(), ['0red', '1green', '2blue'], scale)


def hue_teacher(count=30, scale=(128, 96)):
    """A teacher of many classes, each of which likes its own mix of red, green and blue."""
    statistics = {'mean': (0, 0, 0), 'std': (25.5,) * 3}
    model = TokenLabelClassifier(
        nn.AvgPool2d(16), count, token_head=False, data_preprocessor=statistics
    )
    model.backbone.head.weight.data = (torch.arange(count * 3.0).view(count, 3) ** 2).sin()
    nn.init.zeros_(model.backbone.head.bias)
    classes = ['0red', '1green', '2blue', *map(str, range(3, count))]
    return Teacher('hues', model.eval(), classes, scale)


def stored_maps(images, maps):
    """The map that training gets for each image, by the image's name."""
    step = LoadLabelMap(maps)
    return {
        name: step({'img_path': str(images / name), 'img_name': name})['label_map']
        for name in find_images(str(images))
    }


def damage_map(maps, count=1):
    """Spoil the last ``count`` maps in a folder's first file. Returns the file."""
    part = min(maps.glob('*.safetensors'))
    tensors = load_file(part)
    data, length = bytearray(part.read_bytes()), tensors['maps'].shape[1]
    for number in range(count):
        data[-1 - number * length] ^= 1
    part.write_bytes(data)
    return part


def paint_blocks(folder, count, seed=0):
    """Images of several shapes, each 3 by 4 blocks of colour, in the teacher's class folders."""
    draws = np.random.default_rng(seed)
    for number in range(count):
        blocks = COLOURS[draws.integers(0, 3, (3, 4))]
        scale = [(160, 120), (96, 180), (200, 90)][number % 3]
        name = ['0red', '1green', '2blue'][number % 3]
        write_image(
            folder / name / f'{number}.png',
            cv2.resize(blocks, scale, interpolation=cv2.INTER_NEAREST),
        )


def write_image(path, img=None, kind='.png'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(kind, np.zeros((8, 8, 3), np.uint8) if img is None else img)[1])


def write_plain_map(path, classes):
    """A published-style map with one class of score 10 in each cell of the (H, W) ``classes``."""
    ids = torch.as_tensor(classes).float()[None]
    write_map(path, torch.stack([torch.full_like(ids, 10), ids]).half())
