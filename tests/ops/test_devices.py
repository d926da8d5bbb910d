import contextlib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.models.token_label_loss import TokenLabelCrossEntropy
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops import device_check, roi_align
from mmbatch.ops.device_check import OPERATIONS, TOLERANCES, check_device, maker
from mmbatch.ops.devices import move
from mmbatch.ops.roi import backends as roi_backends
from tests.ops import torch_npu_stand_in
from tests.ops.definitions import assert_close, pack, random_maps

CPU, META = torch.device('cpu'), torch.device('meta')
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')


def training_step(device, kind, guard=contextlib.nullcontext):
    """Train a small ViT for a step, from uint8 images. Returns the losses and gradients."""
    from mmengine.structures import BaseDataElement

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
        if kind == 'listed':
            samples = [
                BaseDataElement(label_maps=maps._make(parts)) for parts in zip(*maps, strict=True)
            ]
            batch = model.data_preprocessor(dict(inputs=list(images), data_samples=samples), True)
        else:
            images = images.to(device) / 255
            online = maps._replace(scores=teacher(images.clone()), classes=None)
            batch = model.data_preprocessor.mixups[0](
                dict(inputs=images, targets=online), None, (4, 6)
            )
        losses = list(model(**batch, mode='loss').values())
        sum(losses).backward()
    gradients = [p.grad for p in (*model.parameters(), *teacher.parameters()) if p.grad is not None]
    return torch.cat([tensor.detach().cpu().flatten() for tensor in losses + gradients])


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
    assert npu['listed']['gap'] < 1e-4 and npu['teacher']['gap'] < 1e-4
    assert npu['teacher']['calls'] == ['npu_roi_align', 'npu_roi_alignbk']


def test_the_stand_in_has_the_schemas_of_the_real_torch_npu():
    folder = os.environ.get('MMBATCH_NPU_WHEEL')
    if not folder:
        pytest.skip('set MMBATCH_NPU_WHEEL to a folder that holds a downloaded torch-npu wheel')
    with zipfile.ZipFile(max(Path(folder).glob('torch_npu*.whl'))) as wheel:
        text = wheel.read('torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml').decode()
    assert re.findall(r'func: (npu_roi_align.*)', text) == torch_npu_stand_in.SCHEMAS


@pytest.mark.parametrize('dtype', TOLERANCES)
def test_the_training_step_reads_nothing_back_so_it_runs_on_meta_tensors(dtype):
    for run in OPERATIONS.values():
        assert all(result.is_meta for result in run(maker(META, dtype)))
    make, maps = maker(META, dtype), random_maps(0, 3, 200)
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
    OPERATIONS['token targets'](maker(META, torch.float32))
    assert floats and not any(floats)


def test_the_device_check_passes_on_the_cpu():
    checks = check_device('cpu')
    assert [check for check in checks if not check.ok] == []
    assert {'resize', 'RoIAlign (torchvision)', 'RoIAlign (matrix)'} <= {c.name for c in checks}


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


@needs_cuda
def test_a_host_tensor_may_change_as_soon_as_it_has_been_moved_to_cuda():
    source = torch.ones(2**22)
    torch.cuda._sleep(10**8)
    moved = move(source, torch.device('cuda'))
    source.zero_()
    assert moved.all()


@needs_cuda
def test_token_targets_work_on_cuda_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        results = OPERATIONS['token targets'](maker(torch.device('cuda'), torch.float32))
    finally:
        torch.use_deterministic_algorithms(False)
    expected = OPERATIONS['token targets'](maker(CPU, torch.float32))
    assert_close([result.cpu() for result in results], expected, 1e-4)


@needs_cuda
def test_every_operator_equals_the_cpu_on_cuda():
    assert [check for check in check_device('cuda') if not check.ok] == []


@needs_cuda
@pytest.mark.parametrize('kind', ['listed', 'teacher'])
def test_a_training_step_on_cuda_equals_one_on_the_cpu(kind):
    pytest.importorskip('timm')
    assert_close(training_step(torch.device('cuda'), kind), training_step(CPU, kind), 1e-2)


@needs_cuda
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_mixing_and_the_loss_never_wait_for_cuda_and_are_right_under_autocast(dtype):
    maps, outputs = random_maps(0, 5, 300), torch.randn(5, 13, 300).to(dtype)

    def loss_of(images, outputs):
        mixup = TokenLabelMixup(1, 1, mode='elem', num_classes=300, patch_size=4, seed=0)
        loss = TokenLabelCrossEntropy()((outputs[:, 0], outputs[:, 1:]), mixup(images, maps)[1])
        return loss, *torch.autograd.grad(loss, outputs)

    images, moved = torch.zeros(5, 3, 12, 16), outputs.cuda().requires_grad_()
    moved_images = images.cuda()
    torch.cuda.set_sync_debug_mode('error')
    try:
        with torch.autocast('cuda', dtype):
            results = loss_of(moved_images, moved)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert_close([part.cpu() for part in results], loss_of(images, outputs.requires_grad_()), 1e-2)
