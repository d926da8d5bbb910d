import collections
import contextlib
import gc
import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData, PixelData
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from mmbatch import compat
from mmbatch.loading.fast_collate import fast_collate
from mmbatch.samplers.batch_plan import PlannedBatch
from tests.harness.same import assert_same

compat.apply()

on_linux = pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
Pair = collections.namedtuple('Pair', 'image label')


def sample(i, side=96):
    instances = InstanceData(
        bboxes=torch.rand(i % 3, 4), labels=torch.arange(i % 3), ids=np.arange(i % 3)
    )
    element = BaseDataElement(
        gt_instances=instances,
        gt_fields=PixelData(heatmaps=torch.rand(2, side, side)),
        metainfo=dict(img_path=f'é/{i}.jpg', img_shape=(side, side + i)),
    )
    return dict(inputs=torch.randint(256, (3, side, side + i)).byte(), data_samples=element)


def through_a_worker(samples, batch_size=4, **options):
    options = dict(num_workers=1, collate_fn=fast_collate, timeout=60) | options
    return DataLoader(samples, batch_size, **options)


def assert_like_pseudo_collate(samples, batch_size=4, **options):
    wanted = list(DataLoader(samples, batch_size, collate_fn=pseudo_collate))
    got = list(through_a_worker(samples, batch_size, **options))
    assert_same(got, wanted)
    return got


def open_files():
    return len(os.listdir('/proc/self/fd'))


@pytest.mark.parametrize('workers', [0, 2])
@pytest.mark.parametrize('side', [4, 96])
def test_batches_equal_pseudo_collates(workers, side):
    samples = [sample(i, side) for i in range(10)]
    assert_like_pseudo_collate(samples, num_workers=workers, timeout=60 * workers)


def test_every_kind_of_value_arrives_as_it_was():
    large = torch.rand(3, 50, 70)
    values = [
        *(large.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.half, torch.cdouble)),
        large.permute(2, 0, 1),
        large[:, ::2],
        large[1, 2, 3],
        large[1, :1, 3],
        large[:0],
        torch.zeros(0, dtype=torch.int64),
        torch.ones(1).expand(5000),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.eye(3).to_sparse(),
        tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format='XYXY', canvas_size=(9, 9)),
        large.numpy().T,
        large.numpy()[:, ::2],
        np.asfortranarray(np.random.rand(200, 100)),
        np.zeros((0, 4)),
        *(np.random.randint(top, size=(3, 151, 149), dtype=np.uint8) for top in (1, 2, 3)),
        np.array([{'a': 1}, None]),
        np.array(['2020-01-01'], 'datetime64[D]'),
        np.float32(3),
        b'\0' * 100_000,
        'x' * 100_000,
        None,
    ]
    assert_like_pseudo_collate(
        [dict(free=value, held=BaseDataElement(value=value)) for value in values], 1
    )


@pytest.mark.parametrize(
    'make', [lambda i: i, lambda i: (torch.rand(80, 80), i), lambda i: Pair(torch.rand(2), str(i))]
)
def test_plain_datasets_are_collated_the_same(make):
    assert_like_pseudo_collate([make(i) for i in range(3)])


def test_a_planned_batch_is_collated_as_a_list():
    assert_same(fast_collate(PlannedBatch([1, 2])), [1, 2])


def test_hosts_samples_arrive_equal():
    pose = pytest.importorskip('mmpose.structures')
    det = pytest.importorskip('mmdet.structures')
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    levels = pose.MultilevelPixelData()
    levels.set_field([torch.rand(2, 8, 8), torch.rand(2, 4, 4)], 'heatmaps')
    instances = InstanceData(
        bboxes=HorizontalBoxes(torch.rand(2, 4)),
        masks=BitmapMasks(np.ones((2, 300, 300), np.uint8), 300, 300),
    )
    elements = [pose.PoseDataSample(gt_fields=levels), det.DetDataSample(gt_instances=instances)]
    [batch] = assert_like_pseudo_collate([sample(0) | dict(data_samples=e) for e in elements])
    assert batch['data_samples'][0].to('cpu').gt_fields.shape == ((8, 8), (4, 4))


def test_what_arrives_can_be_written_to_without_touching_its_neighbours():
    frozen = np.ones(3)
    frozen.flags.writeable = False
    samples = [sample(i) | dict(frozen=frozen) for i in (1, 2)]
    [batch] = through_a_worker(samples)
    batch['inputs'][0].zero_()
    batch['frozen'][0][:] = 0
    batch['data_samples'][0].gt_instances.bboxes.zero_()
    assert_same(batch['inputs'][1], samples[1]['inputs'])
    assert_same(batch['data_samples'][1], samples[1]['data_samples'])
    assert batch['inputs'][1].untyped_storage().nbytes() == samples[1]['inputs'].numel()


def test_a_sample_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(Exception, match='pickle|local object'):
        list(through_a_worker([dict(step=lambda: 0)]))


@on_linux
def test_kept_samples_hold_no_file_open_and_a_kept_batch_holds_one():
    batches = iter(through_a_worker([sample(1)] * 400))
    next(batches)
    gc.collect()
    before = open_files()
    kept = [next(batches)['data_samples'] for _ in range(80)]
    assert open_files() <= before
    kept += [next(batches) for _ in range(10)]
    assert open_files() <= before + 10


@on_linux
def test_large_batches_pass_under_a_limit_of_256_open_files():
    import resource

    samples = [sample(1, 48) for _ in range(300)] * 4
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        batches = list(through_a_worker(samples, 300, num_workers=2))
    assert_same(batches[-1], pseudo_collate(samples[:300]))


def numbered(count):
    return [torch.full((3, 96, 96), i, dtype=torch.uint8) for i in range(count)]


def file_behind(tensor):
    with open('/proc/self/maps') as maps:
        for span, _, _, _, inode, *name in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split('-'))
            if start <= tensor.data_ptr() < end:
                return inode, *name


@on_linux
def test_the_blocks_of_dropped_batches_are_filled_again():
    blocks = {file_behind(batch[0]) for batch in through_a_worker(numbered(60), 1)}
    assert len(blocks) < 20


@pytest.mark.parametrize('keep', [lambda image: image[1, 2:], torch.Tensor.numpy])
def test_a_block_is_not_filled_again_while_any_view_of_it_is_kept(keep):
    batches = enumerate(through_a_worker(numbered(120), 2))
    kept = {2 * step + 1: keep(batch[1]) for step, batch in batches if step % 3 == 0}
    assert len(kept) == 20 and all((view == number).all() for number, view in kept.items())


def test_batches_of_changing_sizes_arrive_whole_in_used_blocks():
    sides = np.random.default_rng(0).integers(60, 200, 80).tolist()
    samples = [sample(i, side) for i, side in enumerate(sides)]
    for step, batch in enumerate(through_a_worker(samples, 2)):
        assert_same(batch, pseudo_collate(samples[2 * step : 2 * step + 2]))


@on_linux
@pytest.mark.parametrize('child_keeps', [False, True])
def test_a_batch_lasts_in_one_process_of_a_fork_when_the_other_drops_it(child_keeps):
    context, batches = multiprocessing.get_context('fork'), iter(through_a_worker(numbered(20), 1))
    batch, finished = next(batches), context.Event()

    def in_child():
        if child_keeps:
            assert finished.wait(60) and not batch[0].numpy().any()
        batch.clear()

    (child := context.Process(target=in_child)).start()
    if child_keeps:
        batch.clear()
    else:
        child.join()
    assert [later[0].max().item() for later in batches] == list(range(1, 20))
    finished.set()
    child.join()
    assert child.exitcode == 0 and (child_keeps or not batch[0].any())


def test_it_works_with_the_file_system_strategy():
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy('file_system')
    try:
        assert_like_pseudo_collate([sample(i) for i in range(8)])
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)


def test_the_pinning_step_reaches_every_image(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    [batch] = through_a_worker([sample(i) for i in range(3)])
    monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda tensor, *_: tensor.shape)
    assert pin_memory(batch)['inputs'] == [(3, 96, 96), (3, 96, 97), (3, 96, 98)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')
def test_with_pin_memory_the_images_are_pinned():
    batches = assert_like_pseudo_collate([sample(i) for i in range(8)], pin_memory=True)
    assert all(image.is_pinned() for batch in batches for image in batch['inputs'])


def test_a_config_names_it():
    samples = [sample(i) for i in range(4)]
    config = Config(dict(collate_fn=dict(type='mmbatch.fast_collate'), batch_size=4, num_workers=1))
    loader = Runner.build_dataloader(
        config.to_dict() | dict(dataset=samples, sampler=dict(type='DefaultSampler', shuffle=False))
    )
    assert_same(list(loader), [pseudo_collate(samples)])


def test_a_collate_function_that_uses_the_packed_batch_is_told_what_to_call(monkeypatch):
    monkeypatch.setattr(sys.modules[fast_collate.__module__], 'get_worker_info', object)
    packed = fast_collate([sample(0)])
    for use in (lambda: packed['inputs'], lambda: {**packed}, lambda: list(packed)):
        with pytest.raises(ValueError, match='pseudo_collate instead'):
            use()
