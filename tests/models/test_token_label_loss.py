import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import MODELS

from mmbatch.errors import InputError
from mmbatch.models.token_label_loss import TokenLabelCrossEntropy
from mmbatch.models.token_label_mixup import TokenLabelMixup
from tests.ops import definitions
from tests.ops.definitions import assert_close, random_maps


def step(seed=0, count=3, num_classes=200, grid=(3, 4), mode='elem'):
    """Logits, token logits, our compact targets, and the definition's dense ones."""
    maps = random_maps(seed, count, num_classes)
    mixup = TokenLabelMixup(1, 1, mode=mode, num_classes=num_classes, seed=seed)
    mix = mixup.mix_images(torch.zeros(count, 1, 10, 10))
    dense = definitions.mixed_targets(definitions.targets(maps, num_classes, grid), mix, grid)
    shape = (count, 1 + (12 if grid == (1, 1) else grid[0] * grid[1]), num_classes)
    outputs = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 3
    return outputs.requires_grad_(), mixup.build_targets(maps, mix, grid), dense


def assert_same_loss(outputs, targets, dense, box=None, **options):
    ours = TokenLabelCrossEntropy(**options)((outputs[:, 0], outputs[:, 1:], box), targets)
    expected = definitions.loss(outputs[:, 0], outputs[:, 1:], dense, box, **options)
    assert_close(ours, expected)
    # The factor undoes the mean, so that the tolerance bites.
    factor = outputs.shape[0] * outputs.shape[1]
    gradients = (torch.autograd.grad(loss * factor, outputs)[0] for loss in (ours, expected))
    assert_close(*gradients, 1e-4)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 5),
    num_classes=st.sampled_from([3, 37, 1000]),
    grid=st.sampled_from([(1, 1), (2, 2), (3, 5), (7, 4)]),
    mode=st.sampled_from(['batch', 'pair', 'elem']),
    form=st.sampled_from(['compact', 'dense', 'contiguous', 'soft']),
    box=st.sampled_from([None, (0, 0, 0, 0), (0, 1, 2, 2)]),
    ground_truth=st.booleans(),
)
def test_the_loss_and_its_gradient_equal_the_definition(
    seed, count, num_classes, grid, mode, form, box, ground_truth
):
    outputs, compact, dense = step(seed, count, num_classes, grid, mode)
    dense = dense[:, :, 1] if form == 'soft' else dense
    targets = {'compact': compact, 'dense': compact.dense()}.get(form, dense)
    options = dict(dense_weight=0.5, cls_weight=2, ground_truth=ground_truth)
    assert_same_loss(outputs, targets, dense, box, **options)


@pytest.mark.parametrize(('count', 'num_classes'), [(3, 21843), (50, 1000)])
def test_the_loss_equals_the_definition_over_several_blocks(count, num_classes):
    outputs, compact, dense = step(count=count, num_classes=num_classes)
    assert_same_loss(outputs, compact, dense)
    assert_same_loss(outputs, dense, dense)


def test_the_true_label_counts_for_more_where_the_teacher_agrees():
    dense = torch.tensor([[[1.0, 0.8], [0, 0.2]], [[1, 0.2], [0, 0.8]]])
    logits = torch.zeros(2, 2, requires_grad=True)
    TokenLabelCrossEntropy(ground_truth=True)(logits, dense).backward()
    assert_close(0.5 - 2 * logits.grad, torch.tensor([[0.9, 0.1], [0.28, 0.72]]))


def test_dense_targets_need_not_sum_to_one():
    outputs, _, dense = step()
    assert_same_loss(outputs, dense * 1.7, dense * 1.7)


@pytest.mark.parametrize('ground_truth', [False, True])
def test_the_loss_agrees_with_tlt(ground_truth):
    tlt = definitions.tlt_module('loss/cross_entropy.py')
    outputs, compact, dense = step(count=4)
    outputs = (outputs[:, 0], outputs[:, 1:], (1, 0, 3, 2))
    config = dict(
        type='mmbatch.TokenLabelCrossEntropy', dense_weight=0.5, ground_truth=ground_truth
    )
    theirs = tlt.TokenLabelCrossEntropy(0.5, ground_truth=ground_truth)(outputs, dense)
    assert_close(MODELS.build(config)(outputs, compact), theirs)


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('num_classes', [10, 200])
def test_half_precision_logits_lose_nothing_more_under_autocast(dtype, num_classes):
    with torch.autocast('cpu', torch.bfloat16):
        outputs, compact, _ = step(num_classes=num_classes)
        half = outputs.detach().to(dtype).requires_grad_()
        ours = TokenLabelCrossEntropy()((half[:, 0], half[:, 1:]), compact)
    dense, wide = step(num_classes=num_classes)[2], half.float()
    expected = definitions.loss(wide[:, 0], wide[:, 1:], dense)
    assert_close(ours, expected)
    gradients = (torch.autograd.grad(loss * 1024, half)[0] for loss in (ours, expected))
    torch.testing.assert_close(*gradients)


def test_gradients_reach_an_online_teacher_that_asks_for_them():
    maps = random_maps(0, 3, 6)
    maps = maps._replace(scores=torch.randn(3, 6, 5, 7, requires_grad=True), classes=None)
    outputs = (torch.randn(3, 6), torch.randn(3, 6, 6))
    mixup = TokenLabelMixup(num_classes=6, label_size=(2, 3), seed=0)
    mix = mixup.mix_images(torch.zeros(3, 1, 4, 4))
    ours = TokenLabelCrossEntropy()(outputs, mixup.build_targets(maps, mix))
    dense = definitions.mixed_targets(definitions.targets(maps, 6, (2, 3)), mix, (2, 3))
    expected = definitions.loss(*outputs, dense)
    assert_close(*(torch.autograd.grad(loss, maps.scores)[0] for loss in (ours, expected)))


def test_the_parts_are_weighted_and_sum_to_the_loss():
    outputs, compact, dense = step()
    outputs = (outputs[:, 0], outputs[:, 1:])
    parts = TokenLabelCrossEntropy(0.5, 2).parts(outputs, compact)
    assert_close(parts['loss_cls'], definitions.loss(*outputs, dense, None, 0, 2))
    assert_close(parts['loss_token'], definitions.loss(*outputs, dense, None, 0.5, 0))


@pytest.mark.parametrize(
    ('outputs', 'targets', 'message'),
    [
        ((torch.zeros(2, 5), torch.zeros(2, 4, 5)), torch.zeros(2, 5, 11), '4 tokens, but .* 9'),
        ((torch.zeros(2, 5), torch.zeros(2, 5, 4)), torch.zeros(2, 5), r'\(B, N, C\)'),
        (torch.zeros(2, 5), torch.zeros(2).long(), 'through TokenLabelMixup'),
        (torch.zeros(2, 5), torch.zeros(2, 1000), 'num_classes'),
        (torch.zeros(2, 5), random_maps(0, 2, 5), 'a LabelMaps'),
        ((torch.zeros(2, 5), torch.zeros(2, 4, 5), (0, 0, 16, 16)), torch.zeros(2, 5), 'in tokens'),
        ((torch.zeros(2, 5), torch.zeros(2, 4, 5), 0.5), torch.zeros(2, 5), 'MixToken box'),
    ],
)
def test_outputs_and_targets_that_do_not_fit_are_refused(outputs, targets, message):
    with pytest.raises(InputError, match=message):
        TokenLabelCrossEntropy()(outputs, targets)


def test_a_loss_with_no_weight_is_refused():
    with pytest.raises(InputError, match='both 0'):
        TokenLabelCrossEntropy(0, 0)
