import pytest
import torch
from torch.testing import assert_close

from mmbatch.ops.class_masks import mask_objectness, mask_sigmoid, mask_softmax, unmask_objects

#: Every way to mask three classes.
MASK = torch.cartesian_prod(*[torch.tensor([False, True])] * 3)


def random_logits(columns, scale=3):
    return torch.randn(len(MASK), columns, generator=torch.Generator().manual_seed(columns)) * scale


def test_the_masked_classes_probability_moves_to_the_background():
    logits = random_logits(4)
    expected = logits.softmax(1)
    expected[:, 3] += (expected[:, :3] * MASK).sum(1)
    expected[:, :3] *= ~MASK
    assert_close(mask_softmax(logits, MASK, 1).softmax(1), expected)


def test_objectness_is_multiplied_by_the_labelled_classes_part():
    objectness, logits = random_logits(1), random_logits(3)
    part = (logits.sigmoid() * ~MASK).sum(1, True) / logits.sigmoid().sum(1, True)
    found = mask_objectness(objectness, logits, MASK, 1)
    assert_close(found.sigmoid(), objectness.sigmoid() * part)
    assert torch.equal(found[0], objectness[0]), 'Without a mask, nothing changes.'


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('scale', [1, 10_000])
def test_results_and_gradients_are_finite_in_half_precision(dtype, scale):
    logits = random_logits(4, scale).to(dtype).requires_grad_()
    for result in (
        mask_softmax(logits, MASK, 1),
        mask_objectness(logits[:, 3:], logits[:, :3], MASK, 1),
    ):
        (gradient,) = torch.autograd.grad(result, logits, torch.ones_like(result))
        assert result.dtype == dtype and result.isfinite().all() and gradient.isfinite().all()
        assert not gradient[:, :3][MASK].any()


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
def test_a_masked_sigmoid_is_off_except_in_the_rows_of_labelled_objects(dtype):
    logits, labels = random_logits(3).to(dtype).requires_grad_(), torch.arange(8) % 5 - 1
    masked = mask_sigmoid(logits, MASK, 1)
    assert not masked[MASK].sigmoid().any() and torch.equal(masked[~MASK], logits[~MASK].float())
    found = unmask_objects(masked, labels)
    is_off = MASK & torch.isin(labels, torch.tensor([-1, 3]))[:, None]
    assert_close(found, logits.float().masked_fill(is_off, -20), atol=1e-4, rtol=0)
    assert torch.equal(torch.autograd.grad(found.sum(), logits)[0] == 0, is_off)


def test_no_value_is_read_back_from_the_device():
    logits, mask = random_logits(4).to('meta'), MASK.to('meta')  # These tensors have no values.
    labels = torch.zeros(8, dtype=torch.long, device='meta')
    assert unmask_objects(mask_sigmoid(logits[:, :3], mask, 1), labels).shape == (8, 3)
    assert mask_softmax(logits, mask, 1).shape == (8, 4)
    assert mask_objectness(logits[:, 3:], logits[:, :3], mask, 1).shape == (8, 1)
