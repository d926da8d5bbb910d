import logging
import sys

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from mmengine import DefaultScope
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.runner import Runner

from mmbatch import RoIAlign
from mmbatch.errors import InputError
from mmbatch.ops import roi_align
from mmbatch.ops.roi import backends as roi_backends
from mmbatch.ops.roi.align import _first_that_works
from tests.ops import mock_torch_npu
from tests.ops.definitions import assert_close

CPU = torch.device('cpu')


@pytest.fixture(scope='module', params=[None, *roi_backends.BACKENDS])
def backend(request):
    if request.param == 'mmcv':
        from mmbatch.hosts.mmcv import mmcv_is_compiled

        if not mmcv_is_compiled():
            pytest.skip('needs mmcv with its compiled operators')
    with pytest.MonkeyPatch.context() as patch:
        if request.param == 'torch_npu':
            patch.setitem(sys.modules, 'torch_npu', mock_torch_npu)
        yield request.param
    _first_that_works.cache_clear()


@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    grid=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    scale=st.sampled_from([1.0, 0.25, 1.7]),
    samples=st.sampled_from([-1, 0, 1, 2, 9]),
    aligned=st.booleans(),
    whole=st.booleans(),
)
def test_values_and_gradients_equal_torchvision(
    backend, seed, shape, grid, scale, samples, aligned, whole
):
    torch.manual_seed(seed)
    maps = torch.randn(3, *shape, 2).permute(0, 3, 1, 2).requires_grad_()
    corners = (torch.rand(9, 2) * 2 - 0.7) * max(shape) / scale
    boxes = torch.cat([corners, corners + torch.rand(9, 2) ** 3 * 3 * max(shape) / scale], 1)
    rois = torch.cat([torch.randint(3, (9, 1)), boxes.round() if whole else boxes], 1)
    ours = roi_align(maps, rois, grid, scale, samples, aligned, backend=backend)
    theirs = torchvision.ops.roi_align(maps, rois, grid, scale, samples, aligned)
    assert_close(ours, theirs, 1e-4)
    weights = torch.randn(theirs.shape)
    assert_close(*(torch.autograd.grad(result, maps, weights) for result in (ours, theirs)), 1e-4)


@pytest.mark.parametrize(
    ('aligned', 'expected'),
    [
        (False, [[4.5, 6.5, 8.5], [16.5, 18.5, 20.5], [28.5, 30.5, 32.5]]),
        (True, [[2.75, 4.5, 6.5], [13.25, 15, 17], [25.25, 27, 29]]),
    ],
)
def test_the_example_of_ascends_manual(backend, aligned, expected):
    maps, rois = torch.arange(1.0, 37).view(1, 1, 6, 6), torch.tensor([[0, -2, -2, 22, 22]])
    assert roi_align(maps, rois, 3, 0.25, 2, aligned, backend=backend)[0, 0].tolist() == expected


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_images_with_one_no_and_two_boxes_keep_the_callers_dtype(backend, dtype):
    maps = torch.randn(3, 2, 8, 9).to(dtype).requires_grad_()
    boxes = [torch.tensor([[0.5, 1, 6, 7]]), torch.empty(0, 4), torch.tensor([[1, 2, 3, 5.5]] * 2)]
    boxes = [part.to(dtype) for part in boxes]
    with torch.autocast('cpu', torch.bfloat16, enabled=backend == 'matrix'):
        result = roi_align(maps, boxes, (2, 3), backend=backend)
    expected = torchvision.ops.roi_align(maps.float(), [part.float() for part in boxes], (2, 3))
    assert result.dtype == dtype
    assert_close(result, expected.to(dtype), max(torch.finfo(dtype).eps, 1e-5))
    result.sum().backward()
    assert maps.grad[0].any() and not maps.grad[1].any()


@pytest.mark.parametrize('rois', [torch.empty(0, 5), [], [torch.empty(0, 4)] * 2])
def test_no_boxes_give_an_empty_result_and_a_gradient_of_zeros(backend, rois):
    maps = torch.randn(2, 3, 4, 4, requires_grad=True)
    result = roi_align(maps, rois, (2, 5), backend=backend)
    result.sum().backward()
    assert result.shape == (0, 3, 2, 5) and torch.equal(maps.grad, torch.zeros_like(maps))


@pytest.mark.parametrize('aligned', [False, True])
@pytest.mark.parametrize('samples', [-1, 2])
def test_boxes_of_no_or_negative_size_equal_torchvision(backend, aligned, samples):
    maps, rois = torch.randn(1, 2, 6, 6), torch.tensor([[0, 2, 2, 2, 4.0], [0, 4, 1, 1, 5]])
    if aligned and (backend == 'mmcv' or samples < 0):  # Their CPU kernels take no negative size.
        rois = rois[:1]
    expected = torchvision.ops.roi_align(maps, rois, 2, 1.0, samples, aligned)
    assert_close(roi_align(maps, rois, 2, 1.0, samples, aligned, backend=backend), expected)


def test_a_back_end_without_a_kernel_is_passed_over_and_the_choice_is_logged_once(
    monkeypatch, caplog
):
    def no_kernel(*args):
        raise RuntimeError('roi_align_forward_impl: implementation for device cpu not found.')

    for name in ('mmcv', 'torchvision', 'sparse'):
        monkeypatch.setitem(roi_backends.BACKENDS, name, no_kernel)
    maps, rois = torch.ones(1, 1, 4, 4), torch.tensor([[0, 0, 0, 2, 2]])
    _first_that_works.cache_clear()
    with caplog.at_level(logging.INFO, 'mmbatch'), torch.inference_mode():
        assert [roi_align(maps, rois, 1).item() for _ in range(2)] == [1, 1]
    _first_that_works.cache_clear()
    (line,) = caplog.messages
    assert 'uses matrix' in line and 'device cpu not found' in line
    with pytest.raises(InputError, match="can't use mmcv .*not found.* Leave out backend="):
        roi_align(maps, rois, 1, backend='mmcv')


@pytest.mark.parametrize('size', [1, 2])
def test_the_result_may_be_written_to_in_place(backend, size):
    maps = torch.ones(1, 2, 4, 4, requires_grad=True)
    pooled = roi_align(maps, torch.tensor([[0, 0, 0, 3, 3]]), size, backend=backend)
    pooled.mul_(2).sum().backward()
    assert maps.grad.sum().item() == pytest.approx(4 * size**2)


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_a_large_job_on_the_cpu_goes_to_the_sparse_form_and_equals_torchvision(layout):
    torch.manual_seed(0)
    maps = torch.randn(2, 128, 30, 41).contiguous(memory_format=layout).requires_grad_()
    corners = torch.rand(300, 2) * 40 - 8
    rois = torch.cat([torch.randint(2, (300, 1)), corners, corners + torch.rand(300, 2) * 14], 1)
    ours, theirs = (
        f(maps, rois, (7, 5), aligned=True) for f in (roi_align, torchvision.ops.roi_align)
    )
    assert 'Sparse' in ours.grad_fn.name() and ours.is_contiguous()
    assert_close(ours, theirs, 1e-4)
    weights = torch.randn(theirs.shape)
    assert_close(*(torch.autograd.grad(result, maps, weights) for result in (ours, theirs)), 1e-4)


class Pyramid(BaseModel):
    def __init__(self):
        super().__init__()
        self.maps = torch.nn.Parameter(torch.ones(1, 1, 4, 4))
        self.levels = torch.nn.ModuleList(RoIAlign(2, scale) for scale in (1, 0.5))

    def forward(self, rois, mode):
        return dict(loss=[level(self.maps, rois) for level in self.levels])


def test_the_layers_back_end_is_in_a_runners_log_once(tmp_path):
    Runner(
        Pyramid(),
        str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader([dict(rois=torch.zeros(5))] * 3),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=None, logger=None),
        experiment_name=tmp_path.name,
    ).train()
    (log,) = tmp_path.glob('*/*.log')
    assert log.read_text().count('RoIAlign on cpu uses torchvision') == 1


def test_a_config_builds_the_layer():
    settings = dict(output_size=(2, 3), spatial_scale=0.5, sampling_ratio=2, aligned=True)
    layer = MODELS.build(dict(type='mmbatch.RoIAlign', **settings))
    maps, rois = torch.randn(1, 2, 6, 6), torch.tensor([[0, 1, 2, 9, 7.0]])
    assert_close(layer(maps, rois), torchvision.ops.RoIAlign(**settings)(maps, rois))
    assert 'output_size=(2, 3)' in repr(layer)
    with pytest.raises(InputError, match='output_size must be from 1 to 4,096'):
        MODELS.build(dict(type='mmbatch.RoIAlign', output_size=0))


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(input=torch.zeros(2, 4, 4)), r'\(B, C, H, W\)'),
        (dict(input=torch.zeros(2, 1, 4, 4).byte()), 'float maps'),
        (dict(input=torch.zeros(2, 1, 0, 4)), 'at least one cell'),
        (dict(rois=torch.zeros(3, 4)), r'\(R, 5\)'),
        (dict(rois=[torch.zeros(3, 5)]), r'\(R, 4\)'),
        (dict(rois=torch.tensor([[2, 0, 0, 1, 1]])), 'index from 0 to 1'),
        (dict(rois=torch.tensor([[0, 0, 0, torch.inf, 1]])), 'finite'),
        (dict(rois=torch.tensor([[0, 4, 0, 1, 1]]), aligned=True), 'x1 <= x2'),
        (dict(backend='cuda'), 'backend must be one of'),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    right = dict(input=torch.zeros(2, 1, 4, 4), rois=torch.zeros(1, 5), output_size=2)
    with pytest.raises(InputError, match=message):
        roi_align(**right | arguments)


def test_in_a_hosts_config_the_layer_requires_aligned():
    with DefaultScope.overwrite_default_scope('mmdet'):
        assert RoIAlign(7, aligned=True).aligned
        with pytest.raises(InputError, match='aligned=True'):
            RoIAlign(7)
