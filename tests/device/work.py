"""Work that the tests give to the CPU, to a simulated device and to a real one."""

import contextlib

import torch
from mmengine.structures import BaseDataElement, InstanceData

from mmbatch import BatchSyncRandomResize, PoseDataPreprocessor
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.ops.devices import move
from tests.ops.definitions import random_maps

#: The forms in which a loader hands a batch's images over.
FORMS = ('stacked', 'listed', 'pinned')


def training_step(device, kind, guard=contextlib.nullcontext):
    """Train a small ViT for a step, from uint8 images. Returns the losses and gradients."""
    torch.manual_seed(0)
    mixup = dict(type='mmbatch.TokenLabelMixup', cutmix_alpha=1, mode='elem', num_classes=120)
    model = TokenLabelClassifier(
        'vit_tiny_patch16_224',
        120,
        timm_args=dict(img_size=(32, 48), patch_size=8, embed_dim=12, depth=1),
        loss=dict(ground_truth=True),
        data_preprocessor=dict(batch_augments=[dict(mixup, seed=0)]),
    )
    teacher = torch.nn.Conv2d(3, 120, 8, 8)
    images, maps = torch.randint(256, (5, 3, 32, 48), dtype=torch.uint8), random_maps(0, 5, 120)
    # As MMEngine's own `to` does, without its look-up of the machine's Ascend toolkit.
    torch.nn.Module.to(model, device)
    model._set_device(device)
    teacher.to(device)
    with guard():
        if kind == 'maps':
            samples = [
                BaseDataElement(label_maps=maps._make(parts)) for parts in zip(*maps, strict=True)
            ]
            batch = model.data_preprocessor(dict(inputs=list(images), data_samples=samples), True)
        else:
            images = move(images, device) / 255
            online = maps._replace(scores=teacher(images.clone()), classes=None)
            batch = model.data_preprocessor.mixups[0](
                dict(inputs=images, targets=online), None, (4, 6)
            )
        losses = list(model(**batch, mode='loss').values())
        sum(losses).backward()
    gradients = [p.grad for p in (*model.parameters(), *teacher.parameters()) if p.grad is not None]
    return torch.cat([tensor.detach().cpu().flatten() for tensor in losses + gradients])


def loaded_batch(form):
    """Five images that need padding, of one shape if they are stacked, with their boxes."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (5, 3, 30, 45), dtype=torch.uint8, generator=generator)
    if form != 'stacked':
        images = [image[:, : 30 - 3 * i, : 45 - i].clone() for i, image in enumerate(images)]
    if form == 'pinned':
        images = [torch.empty_like(image, pin_memory=True).copy_(image) for image in images]
    samples = [
        BaseDataElement(
            gt_instances=InstanceData(bboxes=torch.rand(i, 4, generator=generator) * 20),
            metainfo=dict(img_shape=image.shape[1:]),
        )
        for i, image in enumerate(images)
    ]
    return dict(inputs=images, data_samples=samples)


def preprocessor(device):
    """It normalises, pads and resizes."""
    resize = BatchSyncRandomResize(random_sizes=[64], seed=0)
    made = PoseDataPreprocessor([90, 100, 110], [50, 60, 70], 16, -3, True, False, True, [resize])
    return made.to(device)


def received(batch):
    """The pixels and boxes of a preprocessed batch, as one tensor on the host."""
    parts = [batch['inputs'], *(sample.gt_instances.bboxes for sample in batch['data_samples'])]
    return torch.cat([part.cpu().flatten() for part in parts])
