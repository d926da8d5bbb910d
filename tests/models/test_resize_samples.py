"""Both resizes take torchvision's forms of targets, and agree with its v2 transforms."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from mmbatch import BatchSyncRandomResize, LabelMaps, LoadImage, ResizeToPlan
from mmbatch.errors import InputError

OLD, NEW = (20, 30), (50, 80)
FACTORS = torch.tensor([80 / 30, 50 / 20])
BOXES = torch.tensor([[3.0, 4, 15, 12], [6, 2, 9, 18]])
Pair = namedtuple('Pair', 'boxes labels')


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def boxes(box_format='XYXY'):
    given = tv_tensors.BoundingBoxes(BOXES, format='XYXY', canvas_size=OLD)
    if box_format in ('XYXY', 'XYWH', 'CXCYWH'):
        return v2.ConvertBoundingBoxFormat(box_format)(given)
    rotated = tv_tensors.BoundingBoxes([[15.0, 10, 8, 4, 30]], format='CXCYWHR', canvas_size=OLD)
    return v2.ConvertBoundingBoxFormat(box_format)(rotated)


def mask(dtype=torch.uint8):
    return tv_tensors.Mask(((noise(2, *OLD) > 0.5) * 7).to(dtype))


def batch_resize(target, height=NEW[0]):
    resize = BatchSyncRandomResize(random_sizes=[height], size_divisor=10, seed=0)
    return resize(torch.zeros(2, 3, *OLD), target)[1]


def in_data_sample(target):
    return batch_resize([BaseDataElement(target=target)])[0].target


def in_tuple(target, **options):
    return ResizeToPlan(default_scale=NEW[::-1], **options)((noise(3, *OLD), target))[1]


def in_compose(target):
    return v2.Compose([ResizeToPlan(default_scale=NEW[::-1])])(Image.new('RGB', OLD[::-1]), target)[
        1
    ]


def in_pipeline(target):
    results = dict(img=np.zeros((*OLD, 3), np.uint8), target=target)
    return ResizeToPlan(default_scale=NEW[::-1])(results)['target']


every_place = pytest.mark.parametrize(
    'resize', [batch_resize, in_data_sample, in_tuple, in_compose, in_pipeline]
)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        got, wanted = list(got.values()), list(wanted.values())
    if isinstance(wanted, (list, tuple)):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, torch.Tensor):
        assert vars(got) == vars(wanted)
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    else:
        assert got == wanted


def torchvision_resize(target, shape=NEW):
    # Only recent releases let a mask take the nearest pixel by its centre, as images do.
    def resize_mask(value):
        exact = v2.Resize(shape, v2.InterpolationMode.NEAREST_EXACT, antialias=False)
        return tv_tensors.Mask(exact(tv_tensors.Image(value)))

    steps = [v2.Lambda(resize_mask, tv_tensors.Mask), v2.Resize(shape, antialias=True)]
    return v2.Compose(steps)(tv_tensors.Image(noise(3, *OLD)), target)[1]


def tv_targets():
    targets = [boxes(member.name) for member in tv_tensors.BoundingBoxFormat]
    targets += [mask(), mask(torch.float32), tv_tensors.Image(noise(3, *OLD))]
    if hasattr(tv_tensors, 'KeyPoints'):
        targets.append(tv_tensors.KeyPoints(BOXES.view(2, 2, 2), canvas_size=OLD))
    return targets


@every_place
@pytest.mark.parametrize(
    'nest',
    [
        lambda value: value,
        lambda value: dict(label=value, image_id=3, labels=torch.tensor([1, 2]), name='a'),
        lambda value: dict(outer=dict(boxes=value)),
        lambda value: [dict(anything=value), dict(anything=value)],
        lambda value: (5, Pair(value, torch.tensor([1, 2]))),
    ],
)
def test_tv_tensors_are_resized_as_torchvision_does_and_the_given_ones_are_unchanged(resize, nest):
    for value, original in zip(tv_targets(), tv_targets(), strict=True):
        assert_same(resize(nest(value)), torchvision_resize(nest(original)))
        assert_same(value, original)


def test_a_lone_tv_tensor_and_samples_that_are_dicts_are_resized_as_torchvision_does():
    resize, small = ResizeToPlan(default_scale=NEW[::-1]), tv_tensors.Image(noise(3, 7, 9))
    sample = dict(
        photo=tv_tensors.Image(noise(3, *OLD)), boxes=boxes(), labels=torch.tensor([1, 2])
    )
    for given in (*tv_targets(), sample, [sample, dict(image=small)], (small, mask())):
        assert_same(resize(given), torchvision_resize(given))


def test_a_batch_of_tv_tensors_keeps_its_class_and_masks_are_not_blended():
    resize = BatchSyncRandomResize(random_sizes=[NEW[0]], size_divisor=10, seed=0)
    for batch in (tv_tensors.Image(noise(2, 3, *OLD)), tv_tensors.Mask(mask(torch.float32)[None])):
        assert_same(resize(batch)[0], torchvision_resize(batch))


def test_padding_enlarges_the_canvas_and_moves_no_target():
    target = dict(boxes=boxes('CXCYWH'), masks=mask(), gt_seg_map=mask())
    got = ResizeToPlan(keep_ratio=True, default_scale=60)(noise(3, *OLD), target)[1]
    pad = v2.Pad([0, 0, 0, 20])
    wanted = pad(torchvision_resize(target, (40, 60)))
    wanted['gt_seg_map'][:, 40:] = 255
    assert_same(got, wanted)


def test_resize_targets_false_resizes_only_the_image():
    target = dict(boxes=boxes(), tips=BOXES)
    assert in_tuple(target, resize_targets=False) is target


@every_place
def test_plain_tensors_in_a_dict_are_resized_by_their_keys(resize):
    target = dict(
        boxes=BOXES.expand(2, 2, 4),
        bboxes=[BOXES, BOXES[:1]],
        keypoints=BOXES.view(2, 2, 2),
        masks=mask(torch.float32).as_subclass(torch.Tensor),
        area=torch.tensor([3.0]),
        labels=torch.full((2, 4), 9),
        raw_boxes=boxes(),
    )
    scaled = BOXES * FACTORS.repeat(2)
    wanted = dict(
        target,
        boxes=scaled.expand(2, 2, 4),
        bboxes=[scaled, scaled[:1]],
        keypoints=scaled.view(2, 2, 2),
        masks=torchvision_resize(mask(torch.float32)).as_subclass(torch.Tensor),
        area=torch.tensor([20.0]),
    )
    assert_same(resize(target), wanted)


def test_boxes_in_instance_data_keep_their_format_and_get_the_new_canvas():
    sample = BaseDataElement(gt_instances=InstanceData(bboxes=boxes('XYWH')))
    assert_same(batch_resize([sample])[0].gt_instances.bboxes, torchvision_resize(boxes('XYWH')))


@pytest.mark.parametrize('resize', [batch_resize, in_tuple])
def test_a_plain_mask_of_floats_is_not_blended(resize):
    got = resize(mask(torch.float32).as_subclass(torch.Tensor))
    assert torch.equal(got, torchvision_resize(mask(torch.float32)))


@pytest.mark.parametrize(
    'resize', [batch_resize, lambda target: batch_resize(target, OLD[0]), in_tuple]
)
@pytest.mark.parametrize(
    'target',
    [
        BOXES,
        BOXES.long(),
        BOXES[None],
        BOXES[None].numpy(),
        BOXES.view(2, 2, 2),
        BOXES.repeat(1, 5),
        BOXES.tolist(),
        list(BOXES),
        (BOXES[None], torch.tensor([1])),
        torch.zeros(2, 10, 15),
        Image.new('L', OLD[::-1]),
        SimpleNamespace(boxes=BOXES),
        InstanceData(bboxes=BOXES),
        dict(tips=torch.ones(2, 5, 3)),
        dict(labels=torch.zeros(2, *OLD)),
        [dict(segmentation=[[1.0, 2, 3, 4, 5, 6]])],
    ],
)
def test_what_may_be_geometry_and_has_no_known_layout_is_refused_with_the_fix(resize, target):
    with pytest.raises(InputError, match="tv_tensors.*bboxes.*'raw_"):
        resize(target)


@every_place
def test_cocos_flat_keypoints_are_refused(resize):
    with pytest.raises(InputError, match="'keypoints' has rows of 51.*Reshape"):
        resize([dict(keypoints=[1.0] * 51)])


def test_labels_and_label_maps_are_unchanged():
    maps = LabelMaps(noise(2, 5, 4, 4), None, noise(2, 4), torch.tensor([3, 4]))
    soft = [noise(2, classes).softmax(1) for classes in (2, 4, 10)]
    packed = noise(2, 3, 5, 18, 18) * 9
    for target in (None, torch.tensor([3, 4]), torch.tensor([3.5, 9]), [3, 4], *soft, maps, packed):
        assert batch_resize(target) is target
    for target in (None, 3, 'cat', torch.tensor(3), torch.tensor([5, 9, 9, 7]), soft[1][0], maps):
        assert in_tuple(target) is target
    with pytest.raises(InputError, match='LabelMaps'):
        in_tuple(maps, keep_ratio=True)


def test_a_photo_with_nested_targets_is_decoded_at_its_full_size(tmp_path):
    Image.fromarray((noise(512, 512, 3) * 255).byte().numpy()).save(path := tmp_path / 'photo.jpg')
    load = LoadImage(min_side=64)
    assert load(dict(img_path=path, info=dict(year=1)))['img_shape'] == (64, 64)
    for target in (dict(boxes=BOXES), [dict(bbox=[1, 2, 3, 4])], boxes()):
        assert load(dict(img_path=path, target=target))['img_shape'] == (512, 512)


def test_the_other_targets_of_a_classifier_or_a_regressor_are_unchanged():
    labels, weights = torch.tensor([3, 4]), torch.tensor([0.5, 2.5])
    tokens = dict(input_ids=torch.full((2, 77), 900), attention_mask=torch.ones(2, 77).long())
    multi_hot, names = (noise(2, 6) > 0.5).float(), ['a.jpg', 'b.jpg']
    angles, logits = noise(2, 3) * 90, noise(2, 1000) * 9
    together = [(labels, weights), [multi_hot, weights, names], (labels, labels.flip(0), 0.3)]
    for target in (tokens, tokens['input_ids'], multi_hot, names, angles, logits, *together):
        assert batch_resize(target) is target
    for text in (tokens, dict(mask=torch.ones(77))):
        assert in_pipeline(text) is text
    assert batch_resize(dict(raw_target=BOXES))['raw_target'] is BOXES


@pytest.mark.parametrize('columns', [2, 4, 5, 6, 51, 136])
def test_rows_of_coordinates_are_refused_also_beside_labels(columns):
    rows = noise(2, columns) * 20
    for target in (rows, (torch.tensor([3, 4]), rows), list(rows)):
        with pytest.raises(InputError, match="can't tell whether"):
            batch_resize(target)


@every_place
@pytest.mark.parametrize(
    'target',
    [dict(mask=np.ones((*OLD, 1))), dict(masks=np.ones((*OLD, 3))), dict(mask=torch.ones(2, 77))],
)
def test_a_mask_whose_last_axes_are_not_the_images_is_refused(resize, target):
    with pytest.raises(InputError, match=r"as \(\.\.\., H, W\).*channels.*'raw_mask"):
        resize(target)
