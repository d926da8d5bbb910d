"""Work that the tests give to the CPU, to a simulated device and to a real one."""

import contextlib
from functools import partial
from importlib.util import find_spec

import torch
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmbatch import BatchSyncRandomResize, DetDataPreprocessor, PoseDataPreprocessor, compat
from mmbatch.hosts import mmcv_operators
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.ops.class_masks import mask_objectness, mask_sigmoid, mask_softmax, unmask_objects
from mmbatch.ops.devices import move
from mmbatch.patching import replaced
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


def detection_batch(count=32):
    """Samples with large maps and, where mmdet is installed, with its box objects."""
    boxes = torch.clone
    if find_spec('mmdet'):
        compat.apply()
        from mmdet.structures.bbox import HorizontalBoxes as boxes
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    samples = [
        BaseDataElement(
            gt_instances=InstanceData(bboxes=boxes(rand(i % 4, 4)), labels=torch.arange(i % 4)),
            gt_sem_seg=PixelData(sem_seg=(rand(1, 150, 120) * 9).byte().mT),
            gt_fields=PixelData(heatmaps=rand(17, 32, 32)),
        )
        for i in range(count)
    ]
    return dict(inputs=[(rand(3, 120, 150) * 255).byte() for _ in samples], data_samples=samples)


def detection_preprocessor(device):
    """As in mmdet's configs, ``non_blocking`` is not set."""
    return DetDataPreprocessor(pad_size_divisor=32, pad_seg=True).to(device)


def received_targets(batch):
    parts = [batch['inputs']]
    for sample in batch['data_samples']:
        found = sample.gt_instances
        parts += [found.bboxes, found.labels, sample.gt_sem_seg.sem_seg, sample.gt_fields.heatmaps]
    assert len({part.device for part in parts}) == 1
    return torch.cat([part.cpu().flatten().float() for part in parts])


def _random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _boxes(count):
    corners = _random(count, 2) * 20
    return torch.cat([corners, corners + _random(2, count).T * 12 + 1], 1)


def _masked(rule, put):
    """Logits up to the ends of float16, of images with no, some and all classes masked."""
    logits = torch.cat([_random(3, 4, 5) * 20 - 10, torch.full((3, 4, 1), -6e4)], 2)
    logits[0, 0, 0] = 6e4
    mask = put(torch.arange(3 if rule is mask_softmax else 4) < torch.tensor([[0], [2], [4]]))
    logits = put(logits.half()).requires_grad_()
    if rule is mask_objectness:
        result = rule(logits[:, :1], logits, mask[..., None], 1)
    else:
        result = rule(logits, mask[..., None], 1)
    if rule is mask_sigmoid:
        result = unmask_objects(result.mT.flatten(0, 1), put(torch.arange(18) % 5))
    return result, *torch.autograd.grad(result, logits, torch.ones_like(result))


def _nms(put):
    return (mmcv_operators.nms(put(_boxes(200)), put(_random(200)), 0.3, 0),)


def _roi_align(put):
    maps, rois = put(_random(2, 3, 12, 14)), torch.cat([torch.arange(6)[:, None] % 2, _boxes(6)], 1)
    rois, output, gradient = put(rois), maps.new_zeros(6, 3, 2, 4), torch.zeros_like(maps)
    options = dict(aligned_height=2, aligned_width=4, spatial_scale=0.5, sampling_ratio=0)
    options |= dict(pool_mode=1, aligned=True)
    mmcv_operators.roi_align_forward(maps, rois, output, None, None, **options)
    mmcv_operators.roi_align_backward(output, rois, None, None, gradient, **options)
    return output, gradient


def _focal_loss(put):
    logits, labels = put((_random(40, 3) * 24 - 12).half()), put(torch.arange(40) % 4)
    output, gradient, no_weights = torch.zeros_like(logits), torch.zeros_like(logits), logits[:0]
    mmcv_operators.sigmoid_focal_loss_forward(logits, labels, no_weights, output, 2.0, 0.25)
    mmcv_operators.sigmoid_focal_loss_backward(logits, labels, no_weights, gradient, 2.0, 0.25)
    return output, gradient


def _deformable_attention(put):
    """It goes through mmcv's own function, which keeps the shapes for the backward pass."""
    compat.apply()
    from mmcv.ops import multi_scale_deform_attn as module

    shapes, starts = put(torch.tensor([[4, 6], [2, 3]])), put(torch.tensor([0, 24]))
    sizes = (2, 30, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)
    value, locations, weights = inputs = [put(_random(*size)).requires_grad_() for size in sizes]
    with replaced(module, 'ext_module', mmcv_operators):
        function = module.MultiScaleDeformableAttnFunction
        output = function.apply(value, shapes, starts, locations, weights, 2)
        return output, *torch.autograd.grad(output, inputs, torch.ones_like(output))


#: Each takes a function that puts a tensor on the device, and returns results and gradients.
CLASS_MASKS = {
    rule.__name__: partial(_masked, rule) for rule in (mask_sigmoid, mask_softmax, mask_objectness)
}
MMCV_OPERATORS = {'nms': _nms, 'roi_align': _roi_align, 'sigmoid_focal_loss': _focal_loss}
if find_spec('mmcv'):
    MMCV_OPERATORS['ms_deform_attn'] = _deformable_attention
