"""The replacements of mmcv's operators, called through mmcv's own Python functions."""

from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

from mmbatch import compat
from mmbatch.hosts.mmcv import ReplacedOperators, mmcv_is_compiled

pytest.importorskip('mmcv')
compiled = pytest.mark.skipif(not mmcv_is_compiled(), reason='needs a compiled mmcv')


@pytest.fixture
def replaced(monkeypatch):
    """Returns a module of ``mmcv.ops``, which calls the replacements from then on."""
    compat.apply()
    torch.manual_seed(0)

    def replace(name):
        module = import_module(f'mmcv.ops.{name}')
        monkeypatch.setattr(module, 'ext_module', ReplacedOperators(compat.MissingOperatorError))
        return module

    return replace


def with_gradients(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, weights)


def random_boxes(count):
    corners = torch.rand(count, 2) * 30 - 4
    return torch.cat([corners, corners + torch.rand(count, 2) * 12], dim=1)


@compiled
@pytest.mark.parametrize('count', [0, 300])
@pytest.mark.parametrize('options', [{}, dict(offset=1), dict(score_threshold=0.3, max_num=40)])
def test_nms_keeps_the_boxes_that_the_compiled_one_keeps(replaced, count, options):
    from mmcv.ops import nms

    boxes, scores = random_boxes(count), torch.rand(count)
    expected = nms(boxes, scores, 0.3, **options)
    assert_close(replaced('nms').nms(boxes, scores, 0.3, **options), expected)


@compiled
@pytest.mark.parametrize('count', [0, 30])
@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize('samples', [0, 2])
def test_roi_align_has_the_compiled_values_and_gradients(replaced, count, aligned, samples):
    from mmcv.ops import RoIAlign

    layer, maps = RoIAlign((3, 4), 0.5, samples, aligned=aligned), torch.randn(2, 3, 12, 14)
    rois = torch.cat([torch.randint(2, (count, 1)), random_boxes(count)], dim=1)
    expected = with_gradients(lambda maps: layer(maps, rois), maps)
    replaced('roi_align')
    assert_close(with_gradients(lambda maps: layer(maps, rois), maps), expected)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
def test_roi_align_averages_a_box_in_any_precision(replaced, dtype):
    layer = replaced('roi_align').RoIAlign(1)
    maps = torch.arange(16.0).view(1, 1, 4, 4).to(dtype).requires_grad_()
    output = layer(maps, torch.tensor([[0, 0, 0, 2, 2]], dtype=dtype))
    output.backward()
    assert (output.item(), output.dtype) == (2.5, dtype)
    assert maps.grad[0, 0].tolist() == [[0.25, 0.25, 0, 0]] * 2 + [[0] * 4] * 2


# mmcv compiles the next two operators for GPUs only. These tests take the path of a GPU by hand.
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
@pytest.mark.parametrize(('gamma', 'alpha'), [(2.0, 0.25), (1.5, 0.5)])
def test_the_focal_loss_of_a_gpu_equals_that_of_the_cpu(replaced, gamma, alpha, dtype):
    replaced('focal_loss')
    losses = pytest.importorskip('mmdet.models.losses.focal_loss')
    logits, labels, weight = (
        (torch.randn(40, 3) * 6).to(dtype),
        torch.arange(40) % 4,
        torch.rand(40),
    )
    on_cpu = losses.FocalLoss(gamma=gamma, alpha=alpha, reduction='none')
    expected = with_gradients(lambda x: on_cpu(x, labels, weight), logits.float())
    found = with_gradients(
        lambda x: losses.sigmoid_focal_loss(x, labels, weight, gamma, alpha, 'none'), logits
    )
    tolerance = 1e-5 if dtype == torch.float32 else 3e-3
    assert_close(found, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_the_deformable_attention_of_a_gpu_equals_that_of_the_cpu(replaced, dtype):
    module = replaced('multi_scale_deform_attn')
    shapes, starts = torch.tensor([[4, 6], [2, 3]]), torch.tensor([0, 24])
    value, weights = torch.randn(2, 30, 2, 4).to(dtype), torch.rand(2, 5, 2, 2, 3).to(dtype)
    locations = (torch.rand(2, 5, 2, 2, 3, 2) * 1.2 - 0.1).to(dtype)
    on_cpu, on_gpu = (
        module.multi_scale_deformable_attn_pytorch,
        module.MultiScaleDeformableAttnFunction.apply,
    )
    inputs = value, locations, weights
    expected = with_gradients(
        lambda v, *rest: on_cpu(v, shapes, *rest), *(x.float() for x in inputs)
    )
    found = with_gradients(lambda v, *rest: on_gpu(v, shapes, starts, *rest, 64), *inputs)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert_close(found, expected, check_dtype=False, rtol=tolerance, atol=tolerance)
    assert found[0].dtype == dtype


def test_an_option_or_a_device_that_is_not_matched_says_how_to_get_the_operator(replaced):
    maps, rois = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]])
    layer, loss = replaced('roi_align').RoIAlign, replaced('focal_loss').SigmoidFocalLoss
    for call, told in [
        (lambda: layer(1, pool_mode='max')(maps, rois), "pool_mode='max'"),
        (lambda: layer(1)(maps.to('meta'), rois.to('meta')), 'on meta'),
        (lambda: loss(2, 0.25, torch.ones(4))(maps[0, 0], torch.arange(4)), 'class weights'),
    ]:
        with pytest.raises(compat.MissingOperatorError, match=f'(?s){told}.*conda-forge'):
            call()
