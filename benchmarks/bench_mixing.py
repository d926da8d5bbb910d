"""Mixup and CutMix.

Labels have 1,000 classes, unless a row says otherwise. timm makes its own draws and is then given
mmbatch's, so both mix the same pixels. CutMix's patch covers 30% in `batch` mode. Collate rows
start from uint8 arrays, outside a worker.
"""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import torch
from timm.data import mixup as timm_mixup
from timm.data.mixup import cutmix_bbox_and_lam as draw_patch

from benchmarks.harness import Case
from mmbatch.loading.mixing_collate import FastCollateTokenLabelMixup
from mmbatch.models.token_label_mixup import TokenLabelMixup

RULES = {'Mixup': dict(mixup_alpha=1.0), 'CutMix': dict(mixup_alpha=0.0, cutmix_alpha=1.0)}


def repeat_one_draw(ours, shape):
    """Make ``ours`` draw from one key, a typical one, at every call. Returns that draw."""
    draw = ours.rule.draw
    key = next(k for k in itertools.count() if abs(draw(k, 2, shape[2:])[0].share - 0.3) < 0.015)
    ours.rule.draw = lambda _, count, size: draw(key, count, size)
    return draw(key, shape[0], shape[2:])


def with_draws(peer, blends):
    """timm's own code for ``peer``, which makes its draws and then uses ``blends`` instead."""
    lams = np.array([1 - blend.share for blend in blends], np.float32)
    cut = blends[0].patch is not None
    per_batch, per_elem = peer._params_per_batch, peer._params_per_elem
    peer._params_per_batch = lambda: (per_batch(), (float(lams[0]), cut))[1]
    peer._params_per_elem = lambda n: (per_elem(n), (lams[:n].copy(), np.full(n, cut)))[1]
    patches = [
        ((patch[1], patch[3], patch[0], patch[2]), 1 - share)
        for share, patch in blends
        if patch and share
    ]

    def call(*arguments):
        supply = iter(patches)
        timm_mixup.cutmix_bbox_and_lam = lambda *a, **k: (draw_patch(*a, **k), next(supply))[1]
        return peer(*arguments)

    return call


def check(theirs, ours):
    pixels = 1 if ours[0].dtype == torch.uint8 else 1e-5
    torch.testing.assert_close(ours[0], theirs[0], atol=pixels, rtol=0)
    torch.testing.assert_close(ours[1], theirs[1].float(), atol=1e-5, rtol=0)


def in_step(rule, mode='batch', shape=(128, 3, 224, 224), classes=1000, target=2, device='cpu'):
    images = torch.rand(shape, device=device)
    labels = torch.randint(classes, shape[:1], device=device)
    options = dict(RULES[rule], mode=mode, num_classes=classes)
    ours = TokenLabelMixup(**options, seed=0)
    peer = with_draws(timm_mixup.Mixup(**options), repeat_one_draw(ours, shape))
    notes = [f'{classes:,} classes'] * (classes != 1000) + ['on CUDA'] * (device == 'cuda')
    return Case(
        ', '.join([f'{rule}, `{mode}`', '×'.join(map(str, shape)), *notes]),
        'timm `Mixup`',
        partial(lambda side, batch: side(batch, labels), peer),
        partial(lambda side, batch: side(batch, labels), ours),
        check,
        target,
        fresh=images.clone,
        threaded=mode == 'batch' and device == 'cpu',
        repeats=5 if images.numel() > 10**7 else 41,
        wait=torch.cuda.synchronize if device == 'cuda' else None,
    )


def in_collate(rule):
    shape = (128, 3, 224, 224)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    samples = [(image.copy(), index) for index, image in enumerate(images)]
    ours = FastCollateTokenLabelMixup(**RULES[rule])
    peer = timm_mixup.FastCollateMixup(**RULES[rule])
    peer = with_draws(peer, repeat_one_draw(ours, shape))
    work = f'Collate with {rule}, `batch`, {"×".join(map(str, shape))}'
    sides = partial(peer, samples), partial(ours, samples)
    return Case(work, 'timm `FastCollateMixup`', *sides, check, threaded=False, repeats=15)


def cases():
    with mock.patch.object(timm_mixup, 'cutmix_bbox_and_lam'):  # Puts it back afterwards.
        for rule in RULES:
            yield in_step(rule, target=8)
            yield in_step(rule, 'elem')
            yield in_step(rule, 'elem', shape=(128, 3, 32, 32), classes=100)
            yield in_step(rule, shape=(30, 3, 173, 331), classes=21843)
            if torch.cuda.is_available():
                yield in_step(rule, device='cuda')
        for rule in RULES:
            yield in_collate(rule)
