import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmbatch.ops.mixing.draw import UNMIXED, MixRule, draw_patch

DEFAULTS = dict(
    mixup_alpha=1.0,
    cutmix_alpha=0.0,
    cutmix_minmax=None,
    prob=1.0,
    switch_prob=0.5,
    mode='elem',
    correct_lam=True,
)


def rule(**options):
    return MixRule(**DEFAULTS | options)


@pytest.mark.parametrize(
    'options',
    [
        dict(mixup_alpha=0.2),
        dict(mixup_alpha=0, cutmix_alpha=1.0),
        dict(mixup_alpha=0, cutmix_alpha=2.0, correct_lam=False),
        dict(mixup_alpha=0, cutmix_minmax=(0.2, 0.8)),
        dict(mixup_alpha=0.8, cutmix_alpha=1.0, prob=0.7, switch_prob=0.2),
    ],
)
def test_shares_are_distributed_as_in_timm(options):
    mixup = pytest.importorskip('timm.data.mixup')
    import torch

    np.random.seed(0)
    peer = mixup.Mixup(**DEFAULTS | options)
    theirs = np.sort(1 - peer._mix_elem(torch.zeros(3000, 1, 20, 30)).numpy().ravel())
    ours = np.sort([blend.share for blend in rule(**options).draw(0, 3000, (20, 30))])
    steps = np.linspace(0.0001, 1, 50)
    assert abs(ours.searchsorted(steps) - theirs.searchsorted(steps)).max() < 0.05 * 3000


def test_modes_draw_for_the_batch_for_pairs_or_for_each_sample():
    batch, pair, elem, half = (
        rule(mode=mode).draw(1, 7, (8, 8)) for mode in ('batch', 'pair', 'elem', 'half')
    )
    assert [len(set(blends) - {UNMIXED}) for blends in (batch, pair, elem, half)] == [1, 3, 6, 3]
    assert pair == pair[::-1]
    assert batch[3] == pair[3] == elem[3] == UNMIXED
    assert half[3:] == (UNMIXED,) * 4


@given(st.integers(0, 2**64 - 1), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_patches_lie_inside_the_image_and_their_area_is_the_share(key, height, width, minmax):
    cutmix = rule(mixup_alpha=0, cutmix_alpha=1, cutmix_minmax=(0.3, 1) if minmax else None)
    for share, (x1, y1, x2, y2) in cutmix.draw(key, 4, (height, width)):
        assert 0 <= x1 <= x2 <= width and 0 <= y1 <= y2 <= height
        assert share == (x2 - x1) * (y2 - y1) / (height * width)
    x1, y1, x2, y2 = draw_patch(key, (height, width))
    assert 0 <= x1 <= x2 <= width and 0 <= y1 <= y2 <= height


def test_draws_never_change_because_resumed_runs_rely_on_them():
    state = random.getstate()
    blends = rule(mixup_alpha=0.8, cutmix_alpha=1).draw(2024, 4, (32, 48))
    assert [(round(share, 6), patch) for share, patch in blends] == [
        (0.180459, None),
        (0.936296, None),
        (0.887598, None),
        (0.494141, (15, 9, 48, 32)),
    ]
    assert random.getstate() == state
