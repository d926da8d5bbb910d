"""Each supported head, on a tiny backbone, judged by the gradient of its class logits."""

import copy
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

from mmbatch import compat
from mmbatch.datasets.unlabelled import UNLABELLED_CLASSES
from mmbatch.errors import InputError
from mmbatch.hosts.mmdet import MASKED_HEADS
from mmbatch.models.class_masking import ClassMasking

compat.apply()
mmdet = pytest.importorskip('mmdet')
CLASSES, WIDTH = 3, 32
#: For each config, the names of the layers that give class logits. A class after a colon
#: replaces the config's head.
DETECTORS = {
    'rtmdet/rtmdet_l_8xb32-300e_coco': 'rtm_cls',
    'rtmdet/rtmdet-ins_l_8xb32-300e_coco': 'rtm_cls',
    'rtmdet/rtmdet_l_8xb32-300e_coco:RTMDetHead': 'rtm_cls',
    'rtmdet/rtmdet-ins_l_8xb32-300e_coco:RTMDetInsHead': 'rtm_cls',
    'yolof/yolof_r50-c5_8xb8-1x_coco': 'cls_score',
    'yolox/yolox_s_8xb8-300e_coco': 'conv_cls',
    'retinanet/retinanet_r50_fpn_1x_coco': 'retina_cls',
    'efficientnet/retinanet_effb3_fpn_8xb4-crop896-1x_coco': 'retina_cls',
    'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco': 'conv_cls',
    'atss/atss_r50_fpn_1x_coco': 'atss_cls',
    'gfl/gfl_r50_fpn_1x_coco': 'gfl_cls',
    'ddod/ddod_r50_fpn_1x_coco': 'atss_cls',
    'fsaf/fsaf_r50_fpn_1x_coco': 'retina_cls',
    'foveabox/fovea_r50_fpn_4xb4-1x_coco': 'conv_cls',
    'centernet/centernet-update_r50-caffe_fpn_ms-1x_coco': 'conv_cls',
    'ssd/ssd300_coco': r'cls_convs\.\d\.0',
    'dino/dino-4scale_r50_8xb2-12e_coco': 'cls_branches',
    'deformable_detr/deformable-detr_r50_16xb2-50e_coco': 'cls_branches',
    'detr/detr_r50_8xb2-150e_coco': 'fc_cls',
    'conditional_detr/conditional-detr_r50_8xb2-50e_coco': 'fc_cls',
    'dab_detr/dab-detr_r50_8xb2-50e_coco': 'fc_cls',
    'faster_rcnn/faster-rcnn_r50_fpn_1x_coco': 'fc_cls',
    'gn+ws/mask-rcnn_r50_fpn_gn-ws-all_2x_coco': 'fc_cls',
    'cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco': 'fc_cls',
    'htc/htc-without-semantic_r50_fpn_1x_coco': 'fc_cls',
    'faster_rcnn/faster-rcnn_r50_fpn_1x_coco:BBoxHead': 'fc_cls',
    'faster_rcnn/faster-rcnn_r50_fpn_1x_coco:ConvFCBBoxHead': 'fc_cls',
    'point_rend/point-rend_r50-caffe_fpn_ms-1x_coco': 'fc_cls',
    'ms_rcnn/ms-rcnn_r50_fpn_1x_coco': 'fc_cls',
    'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco': 'fc_cls',
}
_NARROW = {
    **dict.fromkeys(['in_channels', 'feat_channels', 'out_channels', 'conv_out_channels'], WIDTH),
    **dict.fromkeys(['fc_out_channels', 'embed_dims', 'feedforward_channels'], WIDTH),
    **dict.fromkeys(['num_queries', 'nms_pre', 'max_per_img', 'num', 'num_dn_queries'], 8),
    **dict(num_classes=CLASSES, num_layers=2, stacked_convs=1, num_convs=1, num_feats=WIDTH // 2),
    **dict(init_cfg=None, neck=None, data_preprocessor=None),
}
# mmdet fixes the width of these detectors' position encodings.
_WIDE = ('dino', 'deformable_detr', 'conditional_detr', 'dab_detr')


class Pyramid(nn.Module):
    """A backbone and a neck in one."""

    def __init__(self, strides, width):
        super().__init__()
        self.strides, self.mix = strides, nn.Conv2d(3, width, 1)

    def forward(self, images):
        pool = nn.functional.avg_pool2d
        return tuple(self.mix(pool(images, stride, ceil_mode=True)) for stride in self.strides)


def narrowed(node, values):
    if isinstance(node, list):
        return [narrowed(item, values) for item in node]
    if not isinstance(node, dict):
        return node
    return type(node)(
        {k: values[k] if k in values else narrowed(v, values) for k, v in node.items()}
    )


@cache
def model_config(name):
    from mmengine.config import Config

    path = Path(mmdet.__file__).parent / '.mim' / 'configs' / f'{name}.py'
    return Config.fromfile(path).model


def build(name, **head_options):
    name, _, head_type = name.partition(':')
    values, family = dict(_NARROW), name.partition('/')[0]
    if family in _WIDE:
        values |= dict(embed_dims=256, num_feats=128)
    config = narrowed(model_config(name), values)
    head = config.get('bbox_head') or config.get('roi_head') or config.mask_head
    head.update(head_options, **({'use_dcn': False} if family == 'ddod' else {}))
    if head_type:
        replaced = head.get('bbox_head', head)
        for option in ('exp_on_reg', 'share_conv', 'pred_kernel_size', 'fc_out_channels'):
            replaced.pop(option, None)
        needs = {'BBoxHead': dict(with_avg_pool=True), 'ConvFCBBoxHead': dict(num_shared_fcs=1)}
        replaced.update(type=head_type, **needs.get(head_type, {}))
    strides = {
        'rtmdet': (8, 16, 32), 'yolox': (8, 16, 32), 'ssd': (8, 16, 32, 64, 64, 64),
        'dino': (8, 16, 32, 64), 'deformable_detr': (8, 16, 32, 64),
    }.get(family, (4, 8, 16, 32, 64) if 'roi_head' in config else (8, 16, 32, 64, 128))  # fmt: skip
    if family == 'ssd':
        head.in_channels = [WIDTH] * 6
    elif family in ('detr', 'conditional_detr', 'dab_detr', 'yolof'):
        strides = (16,)
    config.backbone = dict(type=Pyramid, strides=strides, width=values['embed_dims'])
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(config)
    if hasattr(model, 'level_embed'):  # Only init_weights, which is slow, would fill it.
        nn.init.normal_(model.level_embed)
    return model.train()


def batch(*unlabelled, with_masks=False):
    """Images with a box of class 1, each with the classes that it leaves unlabelled."""
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks

    shapes = dict.fromkeys(['img_shape', 'pad_shape', 'ori_shape', 'batch_input_shape'], (64, 64))
    samples = []
    for classes in unlabelled:
        masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
        masks[:, 8:44, 8:44] = 1
        truth = InstanceData(
            bboxes=torch.tensor([[8.0, 8, 44, 44]]),
            labels=torch.tensor([1]),
        )
        if with_masks:
            truth.masks = BitmapMasks(masks.numpy(), 64, 64)
        metainfo = {**shapes, 'scale_factor': (1, 1), UNLABELLED_CLASSES: classes}
        samples.append(DetDataSample(metainfo=metainfo, gt_instances=truth))
    images = torch.randn(len(samples), 3, 64, 64, generator=torch.Generator().manual_seed(1))
    return dict(inputs=images, data_samples=samples)


def without_objects(data):
    for sample in data['data_samples']:
        sample.gt_instances = sample.gt_instances[:0]
    return data


def loss_of(model, data):
    torch.manual_seed(0)
    return model.parse_losses(model(**data, mode='loss'))[0]


def logit_gradients(model, layers, data):
    """For each call of a class layer, how many logits get a gradient: (images, classes)."""
    calls, rois, count = [], [], len(data['inputs'])

    def record(layer, args, logits):
        logits.retain_grad()
        calls.append((logits, rois[-1] if rois else None))

    for name, module in model.named_modules():
        if re.search(rf'{layers}(\.\d)?$', name) and hasattr(module, 'weight'):
            module.register_forward_hook(record)
        elif re.search(r'bbox_roi_extractor(\.\d)?$', name):
            module.register_forward_pre_hook(lambda _, args: rois.append(args[1][:, 0].long()))
    with ClassMasking(model).step():
        loss_of(model, data).backward()
    for logits, images in calls:
        assert logits.grad.isfinite().all()
        size = (logits.grad != 0).float()
        if images is not None:
            yield torch.zeros(count, CLASSES + 1).index_add(0, images, size)[:, :CLASSES]
        elif hasattr(model, 'decoder'):
            yield size.sum(-2).reshape(-1, count, size.shape[-1]).sum(0)[:, :CLASSES]
        else:
            channels = model.bbox_head.cls_out_channels
            yield size.sum((2, 3)).view(count, -1, channels).sum(1)[:, :CLASSES]


@pytest.mark.parametrize('name', [name for name in DETECTORS if not name.startswith('yolox')])
def test_a_class_that_an_image_leaves_unlabelled_gets_a_gradient_at_most_on_its_objects(name):
    model, data = build(name), batch([0], [2], [], [0, 2], with_masks='rtmdet_l' not in name)
    objects = []  # How many rows of each call of the loss are a labelled object's.
    has_sigmoids = bool(ClassMasking(model)._sigmoid_losses) and not name.startswith('centernet')
    if has_sigmoids:
        model.bbox_head.loss_cls.register_forward_pre_hook(
            lambda _, args: objects.append((tree_flatten(args[1])[0][0] < CLASSES).sum())
        )
    counts = list(logit_gradients(model, DETECTORS[name], data))
    masked = torch.tensor([[1, 0, 0], [0, 0, 1], [0, 0, 0], [1, 0, 1]], dtype=torch.bool)
    for count in [sum(counts), *(counts if name.startswith(('dino', 'cascade')) else [])]:
        assert count[~masked].all()
        assert (count[masked] > 0).tolist() == [has_sigmoids] * 4
        assert count[[0, 1, 3], [0, 2, 0]].sum() <= sum(objects)
        assert (count < count[:, 1:2])[masked].all()


def test_an_image_without_objects_teaches_nothing_about_its_unlabelled_class():
    model = build('retinanet/retinanet_r50_fpn_1x_coco', loss_cls=dict(type='FocalLoss', gamma=0.5))
    counts = sum(logit_gradients(model, 'retina_cls', without_objects(batch([0], [2]))))
    assert (counts > 0).tolist() == [[False, True, True], [True, True, False]]


@pytest.mark.parametrize('family', ['rtmdet/rtmdet_l', 'yolox', 'faster_rcnn'])
def test_only_the_loss_of_a_masked_sample_changes_and_the_hooks_leave_no_trace(family):
    model = build(next(name for name in DETECTORS if name.startswith(family)))
    plain, masking = copy.deepcopy(model), ClassMasking(model)
    with masking.step():
        assert_close(loss_of(model, batch([], [])), loss_of(plain, batch([], [])))
        assert loss_of(model, batch([0], [2])) < loss_of(plain, batch([0], [2]))
    found, expected = (one.eval()(**batch([0], [2]), mode='predict') for one in (model, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.pred_instances.scores, theirs.pred_instances.scores)
    assert_close(model.state_dict(), plain.state_dict())
    masking.remove_hooks()
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())


def test_the_mask_reaches_a_model_inside_distributed_data_parallel(tmp_path):
    model = build('atss/atss_r50_fpn_1x_coco')
    store = torch.distributed.FileStore(str(tmp_path / 'store'), 1)
    torch.distributed.init_process_group('gloo', store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        with ClassMasking(model).step():
            losses = wrapped(**without_objects(batch([0], [0])), mode='loss')
            model.parse_losses(losses)[0].backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model.bbox_head.atss_cls.bias.grad.bool().tolist() == [False, True, True]


def test_yolox_does_not_learn_that_an_unlabelled_object_is_no_object():
    def objectness_gradient(unlabelled):
        model = build('yolox/yolox_s_8xb8-300e_coco')
        for layer in model.bbox_head.multi_level_conv_cls:
            layer.bias.data = torch.tensor([12.0, -12, -12])  # It sees class 0 everywhere.
        with ClassMasking(model).step():
            loss_of(model, without_objects(batch(unlabelled))).backward()
        return model.bbox_head.multi_level_conv_obj[0].bias.grad.item()

    assert 0 < 1000 * objectness_gradient([0]) < objectness_gradient([2])


def test_yolox_learns_that_a_labelled_object_is_of_no_other_class():
    name = 'yolox/yolox_s_8xb8-300e_coco'
    assert sum(logit_gradients(build(name), DETECTORS[name], batch([0], [2]))).all()


def test_an_unsupported_head_or_option_is_refused_by_name():
    from mmdet.models import RetinaHead

    retina, rcnn = 'retinanet/retinanet_r50_fpn_1x_coco', 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco'
    seesaw, mixing = build(rcnn), build(retina)
    seesaw.roi_head.bbox_head.loss_cls = MODELS.build(dict(type='mmdet.SeesawLoss'))
    mixing.data_preprocessor.batch_augments = [type('BatchMixup', (), {})()]
    for model, named in [
        (build('tood/tood_r50_fpn_1x_coco'), 'TOODHead'),
        (build('solo/solo_r50_fpn_1x_coco'), 'SOLOHead'),
        (
            build(retina, type=type('RetinaHead', (RetinaHead,), {'__module__': 'mine'})),
            'RetinaHead',
        ),
        (build(retina, loss_cls=dict(type='FocalLoss', activated=True)), 'this FocalLoss'),
        (build('faster_rcnn/faster-rcnn_r50_fpn_ohem_1x_coco'), 'OHEMSampler'),
        (seesaw, 'SeesawLoss'),
        (mixing, 'BatchMixup'),
        (nn.Linear(1, 1), 'Linear'),
    ]:
        with pytest.raises(InputError, match=f'{named}.*annotates: all'):
            ClassMasking(model)


def test_a_train_step_that_bypasses_forward_is_refused():
    model, data = build('retinanet/retinanet_r50_fpn_1x_coco'), batch([0])
    with pytest.raises(InputError, match='without calling forward'), ClassMasking(model).step():
        model.loss(*data.values())


def test_the_manual_lists_every_supported_head():
    page = (Path(__file__).parents[2] / 'docs' / 'unlabelled-classes.md').read_text('utf-8')
    assert not [name for name in ' '.join(MASKED_HEADS.values()).split() if f'`{name}`' not in page]
