import json
from pathlib import Path

import pytest
from mmengine.dataset import RepeatDataset
from torch.utils.data import ConcatDataset

import mmbatch
from mmbatch.demo.shapes import draw_shapes
from mmbatch.errors import InputError
from tests.harness.configs import toy_config
from tests.harness.in_process import log_of, train

SOURCES = 'train_dataloader.dataset.datasets'
NAMED = {
    f'{SOURCES}.0.source_name': 'daytime',
    f'{SOURCES}.1.source_name': 'lab',
    'train_dataloader.sampler.source_ratio': {'_delete_': True, 'lab': 1, 'daytime': 3},
}


class Named(list):
    def __init__(self, name, size):
        super().__init__([name] * size)
        self.source_name = name


def drawn(ratio, names=('a', 'b'), epoch=0):
    dataset = ConcatDataset([Named(name, 20) for name in names])
    sampler = mmbatch.MultiSourceSampler(dataset, 4, ratio, seed=0)
    sampler.set_epoch(epoch)
    return list(sampler), sampler.fingerprint()


def test_a_ratio_by_name_plans_what_the_list_does_in_a_schedule_too():
    assert drawn({'b': 1, 'a': 3}) == drawn([3, 1]) != drawn([1, 3])
    by_name = {0: {'a': 1, 'b': 1}, '2': {'b': 1, 'a': 0}}
    assert drawn(by_name, epoch=2) == drawn({0: [1, 1], 2: [0, 1]}, epoch=2)


@pytest.mark.parametrize(
    ('ratio', 'names', 'message'),
    [
        ({'a': 1, 'c': 1}, 'ab', "share for 'c', but the sources are 'a', 'b'"),
        ({'a': 1}, 'ab', "no share for 'b'"),
        ({'a': 1, 'b': 1, '0': [1, 1]}, 'ab', 'both names and epochs'),
        ({'a': 1, 'b': 1}, ['a', None], 'source 1, Named, has none'),
        ([1, 1], 'aa', "Two sources have the source_name 'a'"),
        ([1, 1, 1], 'ab', '2 sources: a, b'),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(ratio, names, message):
    with pytest.raises(InputError, match=message):
        drawn(ratio, names)


@pytest.mark.parametrize('name', ['', '7', 7, 'a/b', 'a\nb'])
def test_a_name_that_would_pass_for_an_epoch_or_split_a_metric_is_refused(name):
    with pytest.raises(InputError, match='source_name must be'):
        mmbatch.named_source('Items', name, size=1)


def test_each_sample_knows_its_source(tmp_path):
    pipeline = [dict(type='mmbatch.LoadImage'), dict(type='mmbatch.PackClsInputs')]
    sources = []
    for name in ('day', 'night'):
        draw_shapes(tmp_path / name, name, 6)
        options = {'data_root': tmp_path / name, 'pipeline': pipeline}
        sources.append(mmbatch.named_source('mmbatch.ImageFolder', name, **options))
    dataset = ConcatDataset([sources[0], RepeatDataset(sources[1], 2)])
    sampler = mmbatch.MultiSourceSampler(dataset, 6, {'day': 1, 'night': 1}, seed=0)
    samples = [
        one['data_samples']
        for batch in mmbatch.PlannedLoader(dataset, sampler, collate_fn=list)
        for one in batch
    ]
    found = {(Path(s.img_path).parents[1].name, s.source_name, s.source_index) for s in samples}
    assert found == {('day', 'day', 0), ('night', 'night', 1)}


def test_a_run_resumes_unchanged_once_its_sources_are_named_and_logs_the_names(tmp_path):
    logged = {'default_hooks.logger': dict(type='LoggerHook', interval=2)}
    whole = train(toy_config(tmp_path / 'whole', **logged))
    cfg = toy_config(tmp_path / 'named', **logged, **NAMED)
    named = train(cfg, Path(whole.work_dir, 'iter_7.pth'), launched=True)
    ids = [[step['ids'] for step in run.model.seen] for run in (whole, named)]
    assert ids[1] == ids[0][7:]
    assert 'share_lab: lab, 6 samples, 25.0%' in log_of(named)
    lines = Path(named.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    last = [line for line in map(json.loads, lines) if 'loss' in line][-1]
    assert {k: v for k, v in last.items() if 'share' in k} == {
        'share_daytime': 0.75,
        'share_lab': 0.25,
    }
