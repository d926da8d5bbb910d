"""Token targets and their loss.

Unless a row says otherwise: 128 images, 1,000 classes, 18×18 maps of the top 5, 14×14 tokens, and
Mixup. Crops lie on the diagonal, where `tlt`'s swap of x and y doesn't show. Memory is a fresh
process's growth, with 100 MB of gradient.

With 2 images, time goes to some 200 small calls. With few classes or dense maps there is nothing to
leave out. Small `roi_align` jobs, and maps of few channels, run torchvision's own kernel.
"""

import importlib.util

import torch
import torchvision

from benchmarks.harness import PEERS, Case, Figure, peak_growth
from mmbatch.models.token_label_loss import TokenLabelCrossEntropy
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops import roi_align
from mmbatch.ops.tokens.label_maps import LabelMaps

BOX = (2, 3, 6, 7)


def tlt(path):
    spec = importlib.util.spec_from_file_location('tlt_part', PEERS / 'tlt' / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class Work:
    """One batch, and what each side does with it."""

    def __init__(self, count=128, classes=1000, device='cpu'):
        side, size = 18, 14
        torch.manual_seed(0)
        self.classes, self.size, self.device = classes, size, device
        shape = (count, 5, side, side)
        ids = torch.randint(1, max(classes // 5, 2), shape).cumsum(1)
        length = torch.rand(count, 1) * 0.7 + 0.28
        corner = torch.rand(count, 1) * (1 - length)
        boxes = torch.cat([corner, corner, corner + length, corner + length], 1)
        labels = torch.randint(classes, (count,))
        self.maps = LabelMaps(torch.rand(shape) * 12, ids.float(), boxes, labels)
        self.packed = torch.stack([*self.maps[:2], torch.zeros(shape)], 1)
        self.packed[:, 2, 0, 0, :4] = torch.cat([corner, corner, length, length], 1)
        self.packed[:, 2, 0, 0, 5] = labels
        self.mixup = TokenLabelMixup(num_classes=classes, label_size=size, seed=0)
        self.mix = self.mixup.mix_images(torch.zeros(count, 1, 1, 1, device=device))
        self.logits = [
            torch.randn(count, *tokens, classes, device=device, requires_grad=True)
            for tokens in ((), (size * size,))
        ]
        self.tlt_mixup = tlt('data/mixup.py')
        self.tlt_loss = tlt('loss/cross_entropy.py').TokenLabelCrossEntropy(0.5)

    def tlt_targets(self):
        packed = self.packed.to(self.device, copy=True)  # tlt writes into it.
        lam = 1 - self.mix.blends[0].share
        return self.tlt_mixup.mixup_target(packed, self.classes, lam, 0.1, self.device, self.size)

    def our_targets(self):
        return self.mixup.build_targets(self.packed, self.mix)

    def tlt_step(self):
        return self._step(self.tlt_loss, self.tlt_targets())

    def our_step(self):
        targets = self.mixup.build_targets(self.maps, self.mix)
        return self._step(TokenLabelCrossEntropy(0.5), targets)

    def our_packed_step(self):
        return self._step(TokenLabelCrossEntropy(0.5), self.our_targets())

    def _step(self, loss, targets):
        value = loss((*self.logits, BOX), targets)
        return value, *torch.autograd.grad(value, self.logits)

    def check_targets(self, theirs, ours):
        # tlt's columns sum to 1 + smoothing / C, and its softmax adds C float32 terms one by one.
        assert (theirs - ours).abs().max() <= 1e-5 + 0.1 / self.classes + 6e-8 * self.classes

    def check_step(self, theirs, ours):
        for their, our in zip(theirs, ours, strict=True):
            assert (their - our).abs().max() <= their.abs().max() * (1e-3 + 0.2 / self.classes)


def token_cases(name, targets=(2, 2), repeats=3, **options):
    work = Work(**options)
    more = dict(repeats=repeats, wait=torch.cuda.synchronize if work.device == 'cuda' else None)
    more['threaded'] = not name
    sides = work.tlt_targets, work.our_targets, work.check_targets
    yield Case(f'Dense targets{name}', '`tlt` `mixup_target`', *sides, targets[0], **more)
    sides = work.tlt_step, work.our_step, work.check_step
    yield Case(f'Targets, loss and backward{name}', '`tlt`', *sides, targets[1], **more)
    if not name:
        sides = work.tlt_step, work.our_packed_step, work.check_step
        more.update(threaded=False, repeats=3)
        yield Case('The same, from the packed tensor and dense targets', '`tlt`', *sides, **more)


def growth(side, count):
    def prepare():
        getattr(Work(count=2), side)()  # Loads the code.
        return getattr(Work(count), side)

    return peak_growth(prepare)


def teacher_case():
    work = Work(count=32)
    maps = work.maps._replace(scores=torch.randn(32, 1000, 18, 18), classes=None)
    mixup = TokenLabelMixup(0, label_smoothing=0, label_size=14)

    def plain():
        boxes = list(maps.boxes[:, None] * 18)
        return torchvision.ops.roi_align(maps.scores, boxes, 14, aligned=True).softmax(1)

    return Case(
        "Targets from an online teacher's dense maps, 32 images",
        "torchvision's `roi_align`, softmax",
        plain,
        lambda: mixup(torch.zeros(32, 1, 1, 1), maps)[1].values.permute(0, 3, 1, 2),
        torch.testing.assert_close,
        repeats=3,
    )


def roi_case(count, shape=(2, 256, 50, 76), stride=16, longest=400, size=7, backward=False):
    torch.manual_seed(0)
    maps, corners = torch.randn(shape, requires_grad=backward), torch.rand(count, 2) * 600
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * longest + 32], 1)
    rois = torch.cat([torch.randint(shape[0], (count, 1)), boxes], 1)
    gradient = torch.randn(count, shape[1], size, size)

    def run(function):
        pooled = function(maps, rois, size, 1 / stride, -1, True)
        return (pooled, *torch.autograd.grad(pooled, maps, gradient)) if backward else pooled

    return Case(
        f'`roi_align`{" and backward" * backward}, {count} boxes of up to {longest + 32} pixels '
        f'to {size}×{size}, on {"×".join(map(str, shape))} maps',
        "torchvision's",
        lambda: run(torchvision.ops.roi_align),
        lambda: run(roi_align),
        lambda theirs, ours: torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0),
        repeats=3 if count > 100 else 15,
    )


def cases():
    theirs, ours = growth('tlt_step', 128), growth('our_step', 128)
    work = 'Extra memory of targets, loss and backward'
    yield Figure(work, '`tlt`', f'{theirs:,.0f} MB', f'{ours:,.0f} MB', '¼', ours <= theirs / 4)
    tenfold = growth('our_step', 1280)
    work = 'The same, 1,280 images'
    yield Figure(work, '', '', f'{tenfold:,.0f} MB', '10× the above', tenfold <= 10.5 * ours)
    yield from token_cases('', targets=(10, 8), repeats=5)
    yield from token_cases(', 2 images', repeats=21, count=2)
    yield from token_cases(', 4 images of 21,843 classes', count=4, classes=21843)
    yield from token_cases(', 10 classes', repeats=11, classes=10)
    if torch.cuda.is_available():
        yield from token_cases(', on CUDA', repeats=21, device='cuda')
    yield teacher_case()
    yield roi_case(512)
    yield roi_case(512, backward=True)
    yield roi_case(128, (2, 256, 200, 304), stride=4, longest=80, size=14)
    yield roi_case(16, (1, 64, 100, 152), stride=8, longest=800)
    yield roi_case(8, (1, 3, 800, 1216), stride=1, size=224)
