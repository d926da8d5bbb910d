"""Times the work that an accelerator does, and adds it to the page that the command line names.

A row that is slower than its peer is reported. One whose results differ from the peer's fails.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from mmengine.device import get_device
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement, InstanceData

from benchmarks import bench_mixing
from benchmarks.bench_token_labels import Work
from benchmarks.harness import Case, time_case
from mmbatch import BatchSyncRandomResize, PoseDataPreprocessor

DEVICE = torch.device(get_device())
ON_CPU = DEVICE.type == 'cpu'
PINS = DEVICE.type in ('cuda', 'npu')
BACK_END = getattr(torch, DEVICE.type)
OPTIONS = dict(mean=[124, 116, 104], std=[58, 57, 57], bgr_to_rgb=True, non_blocking=True)


def timed(case: Case) -> str:
    wait, repeats = (None, 3) if ON_CPU else (BACK_END.synchronize, 21)
    peer, ours = time_case(replace(case, wait=wait, repeats=repeats))
    return f'{case.peer_name} | {peer:,.2f} | {ours:,.2f} | {peer / ours:,.1f}×'


def skipped(needs: str) -> str:
    return f'skipped: needs {needs} | | |'


def preprocessing(count: int, side: int, form: str, people: int = 0, new: int = 0) -> str:
    if form == 'pinned' and not PINS:
        return skipped('CUDA or an NPU')
    images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    if form != 'stacked':
        images = [image.pin_memory() if form == 'pinned' else image.clone() for image in images]
    samples = [pose_labels(people, side) for _ in range(count)] if people else None
    data = dict(inputs=images, data_samples=samples)
    augments = [BatchSyncRandomResize(random_sizes=[new], seed=0)] if new else None
    stock = ImgDataPreprocessor(**OPTIONS).to(DEVICE)
    ours = PoseDataPreprocessor(**OPTIONS, batch_augments=augments).to(DEVICE)

    def peer() -> torch.Tensor:
        batch = stock(data, True)['inputs']
        return F.interpolate(batch, (new, new), mode='bilinear') if new else batch

    name = "MMEngine's preprocessor" + ', `interpolate`' * bool(new)
    check = partial(torch.testing.assert_close, atol=2e-3, rtol=0)
    return timed(Case('', name, peer, lambda: ours(data, True)['inputs'], check))


def pose_labels(people: int, side: int) -> BaseDataElement:
    instances = InstanceData(
        bboxes=torch.rand(people, 4) * side,
        keypoints=torch.rand(people, 17, 2) * side,
        keypoints_visible=torch.ones(people, 17),
        labels=torch.zeros(people, dtype=torch.int64),
    )
    return BaseDataElement(gt_instances=instances, metainfo=dict(img_shape=(side, side)))


def mixing(rule: str, mode: str) -> str:
    with mock.patch.object(bench_mixing.timm_mixup, 'cutmix_bbox_and_lam'):  # Puts it back.
        return timed(bench_mixing.in_step(rule, mode, device=DEVICE.type))


def token_step() -> str:
    work = Work(device=DEVICE.type)
    return timed(Case('', '`tlt`', work.tlt_step, work.our_step, work.check_step))


def token_memory() -> str:
    if not PINS:
        return skipped('CUDA or an NPU')
    work, peaks = Work(device=DEVICE.type), []
    for step in (work.tlt_step, work.our_step):
        BACK_END.reset_peak_memory_stats()
        before = BACK_END.memory_allocated()
        step()
        peaks.append((BACK_END.max_memory_allocated() - before) / 1e6)
    return f'`tlt` | {peaks[0]:,.0f} MB | {peaks[1]:,.0f} MB | {peaks[0] / peaks[1]:,.1f}×'


def rows() -> Iterator[tuple[str, Callable[[], str]]]:
    for form in ('stacked', 'listed', 'pinned'):
        yield f'Move and normalise 128×224×224, {form}', partial(preprocessing, 128, 224, form)
    for form in ('listed', 'pinned'):
        work = f'The same, 32×640×640 with 8 people each, {form}, resized to 800'
        yield work, partial(preprocessing, 32, 640, form, 8, 800)
    for rule in bench_mixing.RULES:
        for mode in ('batch', 'elem'):
            yield f'{rule}, `{mode}`, 128×224×224', partial(mixing, rule, mode)
    yield 'Token targets, loss and backward, 128 images of 1,000 classes', token_step
    yield "The device's peak memory for that", token_memory


if __name__ == '__main__':
    status = 0
    with open(sys.argv[1], 'a', buffering=1, encoding='utf-8') as page:
        for work, measure in rows():
            try:
                cells = measure()
            except Exception as error:  # One operator that a device lacks must not cost the rest.
                traceback.print_exc()
                told = f'{type(error).__name__}: {error}'.splitlines()[0].replace('|', '/')
                status, cells = 1, f'**failed**: {told:.200} | | |'
            print(f'| {work} | {cells} |', file=page)
    sys.exit(status)
