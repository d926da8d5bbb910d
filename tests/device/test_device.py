"""What must hold on the device that training uses, the CPU included. It needs no host package.

``make check-device`` runs these tests, and ``check_resume.py`` too.
"""

import contextlib
import os

import pytest
import torch
from mmengine.device import get_device
from torch.utils.data import DataLoader

from mmbatch import TokenLabelCrossEntropy, TokenLabelMixup, fast_collate
from mmbatch.engine.checkpoint.rank_state import pack_state, unpack_state
from mmbatch.loading.seeding import seed_process
from mmbatch.ops.buffer_pool import CPU
from mmbatch.ops.device_check import OPERATIONS, check_device, tensor_factory
from mmbatch.ops.devices import move
from tests.device import work
from tests.device.work import FORMS, loaded_batch, preprocessor, received, training_step
from tests.ops.definitions import assert_close, random_maps

# Deterministic cuBLAS needs this before its first use.
os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')

DEVICE = torch.device(get_device())
PINS = DEVICE.type in ('cuda', 'npu')
needs_pinning = pytest.mark.skipif(not PINS, reason='needs CUDA or an NPU')
needs_cuda = pytest.mark.skipif(DEVICE.type != 'cuda', reason='needs CUDA')


def keep_busy():
    """Queue work, so that a copy which doesn't block is still to be done when it returns."""
    if DEVICE != CPU:
        square = torch.zeros(4096, 4096, device=DEVICE)
        for _ in range(20):
            square = square @ square


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode('error')
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode('default')


def test_every_operator_equals_the_cpu():
    checks = check_device(DEVICE)
    assert [check for check in checks if not check.ok] == []
    assert {'resize', 'token loss', 'RoIAlign (matrix)'} <= {check.name for check in checks}


@pytest.mark.skipif(DEVICE == CPU, reason='needs an accelerator')
@pytest.mark.parametrize('kind', ['maps', 'teacher'])
def test_a_training_step_equals_one_on_the_cpu(kind):
    pytest.importorskip('timm')
    assert_close(training_step(DEVICE, kind), training_step(CPU, kind), 1e-2)


@pytest.mark.parametrize('form', [*FORMS[:2], pytest.param('pinned', marks=needs_pinning)])
def test_a_batch_arrives_whole_though_its_memory_is_used_again(form):
    wanted = received(preprocessor(CPU)(loaded_batch(form), True))
    prepare, batch = preprocessor(DEVICE), loaded_batch(form)
    keep_busy()
    result = prepare(batch, True)
    if form == 'pinned':
        del batch
        batch = loaded_batch(form)  # torch may lend the same memory, once it has been read.
    for image in batch['inputs']:
        image.zero_()
    assert_close(received(result), wanted, 1e-3)


@pytest.mark.parametrize('memory', ['shared', pytest.param('pinned', marks=needs_pinning)])
def test_a_worker_never_refills_a_batch_that_is_on_its_way(memory):
    pinned = memory == 'pinned'
    samples = [dict(inputs=torch.full((3, 96, 96), i, dtype=torch.uint8)) for i in range(48)]
    loader = DataLoader(samples, 2, num_workers=1, collate_fn=fast_collate, pin_memory=pinned)
    prepare, results = preprocessor(DEVICE), []
    for batch in loader:
        keep_busy()
        results.append(prepare(batch)['inputs'])
    wanted = preprocessor(CPU)(dict(inputs=[sample['inputs'] for sample in samples]))['inputs']
    assert_close(torch.cat(results).cpu(), wanted, 1e-4)


def test_a_detectors_targets_arrive_whole():
    def prepared(device):
        keep_busy()
        return work.detection_preprocessor(device)(work.detection_batch(), True)

    assert_close(*map(work.received_targets, map(prepared, (DEVICE, CPU))), 1e-4)


@pytest.mark.parametrize('name', work.CLASS_MASKS | work.MMCV_OPERATORS)
def test_class_masks_and_the_operators_that_replace_mmcvs_equal_the_cpu(name):
    run = (work.CLASS_MASKS | work.MMCV_OPERATORS)[name]
    found = [part.cpu().float() for part in run(lambda tensor: move(tensor, DEVICE))]
    assert all(part.isfinite().all() for part in found)
    assert_close(found, [part.float() for part in run(torch.clone)], 1e-2)


def test_a_ranks_saved_tensors_come_back_from_the_device():
    state = dict(mean=torch.rand(3, 4).T, count=torch.tensor(7), half=torch.rand(5).half())
    moved = {name: move(tensor, DEVICE) for name, tensor in state.items()}
    torch.testing.assert_close(unpack_state(pack_state(moved)), state, rtol=0, atol=0)


@needs_cuda
def test_a_detectors_targets_and_class_masks_never_wait_for_the_device():
    prepare, batch = work.detection_preprocessor(DEVICE), work.detection_batch()
    with no_waiting():
        results = [prepare(batch, True)['inputs']]
        for run in work.CLASS_MASKS.values():
            results += run(lambda tensor: move(tensor, DEVICE))
    assert all(result.is_cuda for result in results)


@needs_pinning
def test_a_host_tensor_may_change_as_soon_as_it_has_been_moved():
    source = torch.ones(2048, 2048).mT
    keep_busy()
    moved = move(source, DEVICE)
    source.zero_()
    assert moved.cpu().all()


def test_the_seed_of_a_step_decides_the_random_numbers_on_the_device():
    def draws(key):
        seed_process(key)
        return torch.dropout(torch.rand(64, device=DEVICE), 0.5, True).tolist()

    assert draws(2**64 - 1) == draws(2**64 - 1) != draws(1)


def test_token_targets_work_in_deterministic_mode():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        results = OPERATIONS['token targets'](tensor_factory(DEVICE, torch.float32))
    finally:
        torch.use_deterministic_algorithms(before)
    expected = OPERATIONS['token targets'](tensor_factory(CPU, torch.float32))
    assert_close([result.cpu() for result in results], expected, 1e-4)


@needs_cuda
@pytest.mark.parametrize('form', FORMS)
def test_preprocessing_never_waits_for_the_device(form):
    prepare, batch = preprocessor(DEVICE), loaded_batch(form)
    with no_waiting():
        result = prepare(batch, True)
    assert result['inputs'].is_cuda


@needs_cuda
@pytest.mark.parametrize('dtype', ['float16', 'bfloat16'])
def test_mixing_and_the_loss_never_wait_and_are_right_under_autocast(dtype):
    if dtype == 'bfloat16' and not torch.cuda.is_bf16_supported():
        pytest.skip('needs a GPU with bfloat16')
    maps, outputs = random_maps(0, 5, 300), torch.randn(5, 13, 300).to(getattr(torch, dtype))

    def loss_of(images, outputs):
        mixup = TokenLabelMixup(1, 1, mode='elem', num_classes=300, patch_size=4, seed=0)
        loss = TokenLabelCrossEntropy()((outputs[:, 0], outputs[:, 1:]), mixup(images, maps)[1])
        return loss, *torch.autograd.grad(loss, outputs)

    images, moved = torch.zeros(5, 3, 12, 16), outputs.cuda().requires_grad_()
    moved_images = images.cuda()
    with no_waiting(), torch.autocast('cuda', outputs.dtype):
        results = loss_of(moved_images, moved)
    assert_close([part.cpu() for part in results], loss_of(images, outputs.requires_grad_()), 1e-2)
