"""Classification pipelines, from file to tensor.

Both sides load files one at a time, to uint8 pixels. The peers run timm's transforms in their
fastest form. `tlt`'s own pipeline no longer imports, so its row uses timm's crop. Training rows
compare shapes, and evaluation rows pixels. `LoadImage` has the template's `min_side`, so it decodes
12-megapixel photos at a reduced size.
"""

import importlib.util
import random
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from timm.data import ImageDataset, create_transform
from timm.data.transforms import RandomResizedCropAndInterpolation, ToNumpy

import mmbatch
from benchmarks.harness import DATA, PEERS, Case
from benchmarks.top5_maps import top5_maps, write_map
from mmbatch import compat
from mmbatch.demo.shapes import draw_shapes
from mmbatch.label_maps.files import map_name
from mmbatch.models.cls_preprocessor import IMAGENET_MEAN, IMAGENET_STD
from mmbatch.storage.image_files import walk_images
from mmbatch.storage.images import read_bgr

POLICY = 'rand-m9-mstd0.5-inc1'


def epoch(dataset, pixels, passes=1):
    def run():
        random.seed(0)
        return [pixels(dataset[i]) for _ in range(passes) for i in range(len(dataset))]

    return run


def ours(folder, *steps, min_side, passes=1):
    pipeline = [mmbatch.LoadImage(min_side), *steps, mmbatch.PackClsInputs()]
    return epoch(mmbatch.ImageFolder(folder, pipeline), lambda s: s['inputs'].numpy(), passes)


def timm_side(folder, side, passes=1, **options):
    transform = create_transform(side, interpolation='bicubic', use_prefetcher=True, **options)
    return epoch(ImageDataset(str(folder), transform=transform), lambda s: s[0], passes)


def tlt_side(folder, maps, passes):
    def load(name):
        spec = importlib.util.spec_from_file_location(name, PEERS / 'tlt' / 'data' / f'{name}.py')
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    settings = {'translate_const': 100, 'img_mean': (124, 116, 104), 'interpolation': 3}
    policy = load('random_augment_label')
    # At full strength it asks for 0 bits, which Pillow refuses.
    policy.NAME_TO_OP['PosterizeIncreasing'] = lambda img, bits, **_: policy.posterize(
        img, bits or 1
    )
    augment = policy.rand_augment_transform(POLICY, settings)
    crop, to_array = RandomResizedCropAndInterpolation(224, interpolation='bicubic'), ToNumpy()

    def transform(img, label_map):
        if random.random() < 0.5:
            img, label_map = img.transpose(0), label_map.flip(3)
        img, label_map = augment(img, label_map)
        return to_array(crop(img)), torch.cat([label_map, torch.zeros_like(label_map[:1])])

    dataset = load('dataset').DatasetTokenLabel(str(folder), str(maps), transform=transform)
    return epoch(dataset, lambda s: s[0], passes)


def same_shapes(peer, mine):
    assert [one.shape for one in peer] == [one.shape for one in mine]


def same_pixels(peer, mine):
    # A photo that is decoded at a reduced size differs a little.
    errors = [
        np.abs(np.asarray(a)[::-1].astype(int) - b).mean() for a, b in zip(peer, mine, strict=True)
    ]
    assert np.median(errors) < 2, np.median(errors)


def training(side):
    return mmbatch.RandomResizedCrop(side), mmbatch.RandomFlip(), mmbatch.RandAugment()


def folder_cases(name, folder, side, passes):
    options = {'is_training': True, 'auto_augment': POLICY, 'color_jitter': None}
    peer = timm_side(folder, side, passes, **options)
    mine = ours(folder, *training(side), min_side=4 * side, passes=passes)
    yield Case(f'Training, {name}', 'timm', peer, mine, same_shapes, threaded=False, repeats=3)
    peer = timm_side(folder, side, passes, crop_pct=0.875)
    mine = ours(folder, mmbatch.CenterCrop(side), min_side=2 * side, passes=passes)
    yield Case(f'Evaluation, {name}', 'timm', peer, mine, same_pixels, threaded=False, repeats=3)


def preprocessor_cases():
    if importlib.util.find_spec('mmpretrain') is None:
        return
    compat.apply()
    from mmpretrain.models import ClsDataPreprocessor

    peer = ClsDataPreprocessor(IMAGENET_MEAN, IMAGENET_STD, to_rgb=True)
    mine = mmbatch.ClsDataPreprocessor()
    images = list(torch.randint(256, (128, 3, 224, 224), dtype=torch.uint8))
    yield Case(
        'Stack and normalise 128 images of 224×224',
        'mmpretrain `ClsDataPreprocessor`',
        lambda: peer({'inputs': images})['inputs'],
        lambda: mine({'inputs': images})['inputs'],
        torch.testing.assert_close,
        repeats=9,
    )


def cases():
    yield from preprocessor_cases()
    with tempfile.TemporaryDirectory() as scratch:
        small, large, maps = (Path(scratch, name) for name in ('small', 'large', 'maps'))
        draw_shapes(small, 'day', 600)
        yield from folder_cases('600 PNGs of 64×64 to 56', small, 56, 1)
        if DATA is None:
            return
        photos = DATA / 'imagenet-samples'
        names = list(walk_images(str(photos)))
        yield from folder_cases('360 ImageNet photos to 224', photos, 224, 3)

        (large / 'a').mkdir(parents=True)
        for number, name in enumerate(names[:6]):
            big = cv2.resize(read_bgr(photos / name), (4000, 3000), interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(str(large / 'a' / f'{number}.jpg'), big)
        yield from folder_cases('6 photos of 12 megapixels to 224', large, 224, 1)

        if (PEERS / 'tlt').exists():
            for name in names:
                logits = torch.nn.functional.interpolate(
                    torch.randn(1, 1000, 4, 4), (18, 18), mode='bilinear'
                )
                write_map(maps / map_name(name), top5_maps(logits)[0])
            peer = tlt_side(photos, maps, 3)
            mine = ours(photos, mmbatch.LoadLabelMap(maps), *training(224), min_side=896, passes=3)
            work = 'Training with label maps, 360 ImageNet photos to 224'
            yield Case(work, '`tlt`', peer, mine, same_shapes, threaded=False, repeats=3)
