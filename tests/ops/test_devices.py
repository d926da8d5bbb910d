import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from mmbatch.models.token_label_loss import TokenLabelCrossEntropy
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops import device_check, roi_align
from mmbatch.ops.device_check import OPERATIONS, TOLERANCES, check_device, tensor_factory
from mmbatch.ops.roi import backends as roi_backends
from tests.device.work import CLASS_MASKS, FORMS, MMCV_OPERATORS
from tests.ops import mock_torch_npu
from tests.ops.definitions import pack, random_maps

META = torch.device('meta')


@pytest.fixture(scope='module')
def npu():
    if not hasattr(torch.utils.backend_registration, '_setup_privateuseone_for_python_backend'):
        pytest.skip('a simulated device needs torch 2.10')
    pytest.importorskip('timm')
    command = [sys.executable, '-m', 'tests.ops.simulated_npu']
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_simulated_npu_refuses_a_read_back(npu):
    assert 'makes the host wait' in npu['reading']


def test_every_operator_equals_the_cpu_on_the_simulated_npu(npu):
    assert npu['backend'] == 'torch_npu'
    assert [check for check in npu['checks'] if not check[1]] == []
    details = {name: detail for name, _, detail in npu['checks']}
    assert details['RoIAlign (torch_npu)'].endswith('float32, float16, bfloat16; in use')


def test_a_training_step_runs_on_the_simulated_npu_without_waiting_for_it(npu):
    assert npu['maps']['gap'] < 1e-4 and npu['teacher']['gap'] < 1e-4
    assert npu['teacher']['calls'] == ['npu_roi_align', 'npu_roi_alignbk']


def test_the_simulated_npu_refuses_a_copy_from_pageable_memory_that_does_not_block(npu):
    assert 'pageable' in npu['pageable']


def test_images_cross_as_bytes_in_one_copy_unless_the_loader_has_pinned_each(npu):
    copies = {form: npu[form]['copies'] for form in FORMS}
    boxes = 'float32'
    assert copies == {
        'stacked': [boxes, 'uint8'],
        'listed': [boxes, 'uint8'],
        'pinned': [boxes, *['uint8'] * 5],
    }
    assert max(npu[form]['gap'] for form in FORMS) < 1e-3
    assert npu['classifier'] == ['float32', 'uint8']


def test_the_targets_of_32_samples_cross_in_one_copy_for_each_dtype_without_a_wait(npu):
    found = npu['detection']
    assert sorted(found['copies']) == ['float32', 'int64', 'uint8', 'uint8']  # And the images.
    assert (found['waits'], found['gap']) == ([], 0)


def test_numpy_gathers_a_batch_so_that_no_copy_waits_for_torchs_threads(npu):
    assert npu['detection']['host_copies'] == []


def test_the_vote_before_a_step_leaves_the_device_alone(npu):
    assert npu['start']['collectives'] == ['broadcast_']
    nothing = dict(collectives=[], copies=[], host_copies=[], waits=[], allocated=[])
    assert npu['vote'] == dict(nothing, result=[True, False])


def test_a_save_on_two_ranks_makes_no_collective_call_and_takes_no_device_memory(npu):
    first, second = npu['save']['means']
    assert (first['gradient/0.weight'], second['gradient/0.weight']) == (0, 1)
    assert [name for name in first | second if 'buffer' in name] == ['buffer/0/1.running_mean']
    assert npu['save']['collectives'] == npu['save']['copies'] == []
    assert set(npu['save']['allocated']) == {4}  # A sum, to see whether a tensor is finite.


def test_gradients_too_large_to_gather_are_averaged_4_mb_at_a_time(npu):
    found = npu['save of large gradients']
    assert found['means'][0]['mean gradient/0.weight'] == 0.5
    assert set(found['collectives']) == {'allreduce_'} and max(found['allocated']) == 2**22


def test_class_masks_and_replaced_operators_wait_only_for_the_shapes_of_an_attention(npu):
    waits = {name: len(npu[name]['waits']) for name in CLASS_MASKS | MMCV_OPERATORS if name in npu}
    assert waits.pop('ms_deform_attn', 1) == 1
    assert list(waits.values()) == [0] * 5


def test_adams_step_counts_return_to_the_host_unless_it_reads_them_on_the_device(npu):
    assert npu['steps'] == [['cpu', 7], ['npu', 7]]


def test_deterministic_mode_pools_by_matrices_on_an_accelerator(npu):
    assert npu['deterministic'] == []


def test_the_mock_has_the_schemas_of_the_real_torch_npu():
    folder = os.environ.get('MMBATCH_NPU_WHEEL')
    if not folder:
        pytest.skip('set MMBATCH_NPU_WHEEL to a folder that holds a downloaded torch-npu wheel')
    with zipfile.ZipFile(max(Path(folder).glob('torch_npu*.whl'))) as wheel:
        text = wheel.read('torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml').decode()
    assert re.findall(r'func: (npu_roi_align.*)', text) == mock_torch_npu.SCHEMAS


@pytest.mark.parametrize('dtype', TOLERANCES)
def test_the_training_step_reads_nothing_back_so_it_runs_on_meta_tensors(dtype):
    for run in OPERATIONS.values():
        assert all(result.is_meta for result in run(tensor_factory(META, dtype)))
    make, maps = tensor_factory(META, dtype), random_maps(0, 3, 200)
    moved = maps._make(part.to(META) for part in maps)
    online = moved._replace(scores=make(3, 200, 5, 5), classes=None)
    mixup = TokenLabelMixup(1, 1, mode='elem', num_classes=200, patch_size=4, seed=0)
    for given in (maps, moved, online, pack(maps).to(META), moved.labels, make(3, 200)):
        images, targets = mixup(make(3, 3, 8, 12), given)
        outputs = make(3, 7, 200).requires_grad_()
        loss = TokenLabelCrossEntropy(ground_truth=True)
        loss((outputs[:, 0], outputs[:, 1:], (0, 0, 1, 2)), targets).backward()
        assert images.dtype == outputs.grad.dtype == dtype
    features = make(2, 3, 5, 5).requires_grad_()
    roi_align(features, make(4, 5), (2, 3)).sum().backward()
    assert features.grad.shape == features.shape


def test_no_running_sum_of_floats_is_taken_as_deterministic_cuda_refuses_it(monkeypatch):
    cumsum = torch.Tensor.cumsum
    floats = []

    def watched(tensor, *args):
        floats.append(tensor.is_floating_point())
        return cumsum(tensor, *args)

    monkeypatch.setattr(torch.Tensor, 'cumsum', watched)
    OPERATIONS['token targets'](tensor_factory(META, torch.float32))
    assert floats and not any(floats)


@pytest.mark.parametrize(
    ('spoil', 'detail'),
    [
        (lambda result: result.flip(3), 'differs from the CPU by'),
        (lambda result: result * torch.nan, 'differs from the CPU by nan'),
        (lambda result: result.mT, 'gives the shape (3, 3, 5, 2) for (3, 3, 2, 5)'),
        (lambda result: result.view(-1).view(result.shape[3], 1, -1)[:, :, :3, 0], 'fails in'),
    ],
)
def test_the_device_check_finds_a_kernel_that_is_wrong(monkeypatch, spoil, detail):
    kernel = roi_backends.BACKENDS['torchvision']
    roi_align(torch.zeros(1, 1, 1, 1), torch.zeros(1, 5), 1, backend='torchvision')
    monkeypatch.setitem(roi_backends.BACKENDS, 'torchvision', lambda *args: spoil(kernel(*args)))
    monkeypatch.setattr(device_check, 'why_unusable', lambda name, _: {'mmcv': 'no'}.get(name))
    (failed,) = (check for check in check_device('cpu') if not check.ok)
    assert failed.name == 'RoIAlign (torchvision)' and detail in failed.detail
