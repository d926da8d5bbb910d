import copy
import inspect
import json
import multiprocessing
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mmengine.dataset import BaseDataset, ConcatDataset
from mmengine.fileio import LocalBackend, register_backend
from mmengine.fileio.backends import prefix_to_backends
from mmengine.logging import MessageHub

from mmbatch import compat
from mmbatch.datasets.aspect_ratios import find_aspect_ratios
from mmbatch.datasets.derived import index_key
from mmbatch.datasets.labels import find_labels
from mmbatch.datasets.wrappers import leaf_datasets
from mmbatch.engine.launcher import load_config, train
from mmbatch.hosts.annotation_readers import PARSING_METHODS, SKIPPED_METHODS
from mmbatch.loading import indexed_datasets
from mmbatch.loading.fingerprint import dataset_fingerprint
from mmbatch.storage import index
from mmbatch.storage.array_file import MappedArray
from mmbatch.tracing.tested import why_untested
from tests.harness.annotation_files import (
    CLASSES,
    INDEXED_DATASETS,
    coco_content,
    dataset_options,
    installed_class,
)
from tests.harness.pose_runs import pose_config
from tests.harness.same import assert_same

compat.apply()
pytest.importorskip('mmdet')
pytest.importorskip('mmpose')
DET, POSE = 'mmdet.datasets.CocoDataset', 'mmpose.datasets.CocoDataset'


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """One item for each entry of the index that this process builds."""
    indexed_datasets.use_index()
    seen, stock = [], index._run
    monkeypatch.setattr(index, '_run', lambda build: seen.append(build) or stock(build))
    return seen


def unindexed(make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('MMBATCH_INDEX', '0')
        return make()


def is_indexed(dataset):
    return isinstance(getattr(dataset, 'data_bytes', None), MappedArray)


def records(dataset):
    return [dataset.get_data_info(index) for index in range(len(dataset))]


def assert_same_dataset(got, wanted):
    def state(dataset):
        arrays = {name: np.asarray(vars(dataset)[name]) for name in ('data_bytes', 'data_address')}
        return vars(dataset) | arrays, dataset.metainfo, records(dataset)

    assert_same(state(got), state(wanted))


def variants(name, folder):
    yield {}
    yield dict(test_mode=True, indices=[2, 0])
    if name.startswith('mmdet'):
        yield dict(filter_cfg=dict(filter_empty_gt=True, min_size=30))
    if name == POSE:
        yield dict(data_mode='bottomup', test_mode=True)
        found = [dict(image_id=3, category_id=1, bbox=[1, 2, 3, 4], score=s) for s in (0.1, 0.9)]
        (folder / 'boxes.json').write_text(json.dumps(found))
        boxes = dict(bbox_file=str(folder / 'boxes.json'), filter_cfg=dict(bbox_score_thr=0.5))
        yield dict(test_mode=True, **boxes)


@pytest.mark.parametrize('name', INDEXED_DATASETS)
def test_an_indexed_dataset_equals_the_hosts(name, tmp_path, builds):
    if (cls := installed_class(name)) is None:
        return  # This test also runs on older releases of the hosts.
    for variant in variants(name, tmp_path):
        options = dataset_options(name, tmp_path, **variant)
        wanted = unindexed(lambda options=options: cls(**options))
        messages = MessageHub.get_current_instance().runtime_info
        told = dict(messages)
        for _ in range(2):
            builds.clear()
            messages.clear()
            assert is_indexed(dataset := cls(**options))
            assert_same_dataset(dataset, wanted)
            assert messages == told
        assert not builds
        messages.clear()


def test_the_listed_readers_and_no_others_count_as_tested():
    """Others read further files or draw random numbers, so their index could be stale."""
    listed = [cls for name in INDEXED_DATASETS if (cls := installed_class(name))]
    parsers = ('full_init', 'load_data_list', '_load_annotations', 'parse_data_info', 'filter_data')

    def code(cls):
        return [getattr(cls, name, None) for name in parsers]

    for package in ('mmdet', 'mmpose', 'mmpretrain'):
        for _, cls in inspect.getmembers(sys.modules[f'{package}.datasets'], inspect.isclass):
            if issubclass(cls, BaseDataset):
                reason = why_untested(cls, *PARSING_METHODS, skip=SKIPPED_METHODS)
                assert (reason is None) == (code(cls) in map(code, listed)), (cls, reason)


@pytest.mark.parametrize('name', [DET, POSE])
def test_real_annotations_give_the_hosts_records(name, real_data):
    options = dict(ann_file='annotations/person_keypoints_val2017.json', data_prefix=dict(img='v'))
    options['data_root'] = str(real_data / 'coco-pose-mini')
    wanted = unindexed(lambda: installed_class(name)(**options))
    for _ in range(2):
        assert is_indexed(dataset := installed_class(name)(**options))
        assert_same_dataset(dataset, wanted)


def test_a_subclass_that_sets_its_classes_is_served_also_with_lazy_init(tmp_path):
    options = dataset_options(DET, tmp_path, metainfo=None, lazy_init=True)
    for classes in (CLASSES, CLASSES[1:]):
        dataset = type('Pets', (installed_class(DET),), {'METAINFO': dict(classes=classes)})
        (dataset := dataset(**options)).full_init()
        assert is_indexed(dataset) and len(dataset.cat_ids) == len(classes)


@pytest.mark.parametrize(
    ('name', 'change'),
    [
        (DET, dict(data_prefix=dict(img='other'))),
        (DET, dict(metainfo=dict(classes=CLASSES[:1]))),
        (DET, dict(filter_cfg=dict(min_size=40))),
        (DET, dict(indices=3)),
        (DET, dict(return_classes=True)),
        (POSE, dict(data_mode='bottomup')),
        (POSE, dict(sample_interval=2)),
    ],
)
def test_a_changed_option_gives_other_records(name, change, tmp_path):
    cls, options = installed_class(name), dataset_options(name, tmp_path)
    before, after = cls(**options), cls(**options | change)
    assert is_indexed(after) and pickle.dumps(records(before)) != pickle.dumps(records(after))
    assert_same_dataset(after, unindexed(lambda: cls(**options | change)))


def test_another_pipeline_shares_the_entry(tmp_path, builds):
    for pipeline in ([], [lambda sample: sample]):
        assert is_indexed(installed_class(DET)(**dataset_options(DET, tmp_path, pipeline=pipeline)))
    assert len(builds) == 1


def test_an_edit_that_keeps_the_size_and_time_gives_new_records(tmp_path):
    cls, options, file = (
        installed_class(DET),
        dataset_options(DET, tmp_path),
        tmp_path / 'labels.json',
    )
    before, status = cls(**options), file.stat()
    file.write_text(file.read_text().replace('"5.jpg"', '"6.jpg"'))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [one.get_data_info(0)['img_path'][-5] for one in (before, cls(**options))] == ['5', '6']


def test_a_remote_file_is_known_by_its_content(tmp_path):
    class Remote(LocalBackend):
        def get(self, path):
            return super().get(path.removeprefix('far://'))

        def get_local_path(self, path):
            return super().get_local_path(path.removeprefix('far://'))

    register_backend('far', Remote, force=True, prefixes='far')
    options = dataset_options(DET, tmp_path, data_root=None, backend_args=dict(backend='far'))
    options['ann_file'] = f'far://{tmp_path}/labels.json'
    for seed in range(2):
        (tmp_path / 'labels.json').write_text(json.dumps(coco_content(seed)))
        assert is_indexed(dataset := installed_class(DET)(**options))
        assert dataset.get_data_info(0)['width'] == coco_content(seed)['images'][0]['width']


def test_a_back_end_for_plain_paths_is_asked_for_the_content(tmp_path, monkeypatch):
    class Elsewhere(LocalBackend):
        def get(self, path):
            return super().get(tmp_path / 'other.json')

        def get_local_path(self, path):
            return super().get_local_path(tmp_path / 'other.json')

    cls, options = installed_class(DET), dataset_options(DET, tmp_path)
    monkeypatch.setitem(prefix_to_backends, '', Elsewhere)
    monkeypatch.setattr('mmengine.fileio.io.backend_instances', {})
    for seed in range(2):
        (tmp_path / 'other.json').write_text(json.dumps(content := coco_content(seed)))
        assert cls(**options).get_data_info(0)['width'] == content['images'][0]['width']


@pytest.mark.parametrize('where', ['subclass', 'class', 'parser'])
def test_edited_code_is_run_and_named(where, tmp_path, monkeypatch, capsys):
    from pycocotools.coco import COCO

    cls, options = installed_class(DET), dataset_options(DET, tmp_path)
    assert len(cls(**options)) == 7
    if where == 'subclass':
        cls = type('Own', (cls,), {'filter_data': lambda self: self.data_list[:1]})
    elif where == 'class':
        monkeypatch.setattr(cls, 'filter_data', lambda self: self.data_list[:1])
    else:
        stock = COCO.createIndex

        def create_index(self):
            del self.dataset['images'][1:]
            stock(self)

        monkeypatch.setattr(COCO, 'createIndex', create_index)
    assert len(dataset := cls(**options)) == 1 and not is_indexed(dataset)
    assert 'is built without the annotation index' in capsys.readouterr().out


def test_an_edited_constant_gives_new_records(tmp_path, monkeypatch):
    name = 'mmdet.datasets.Objects365V2Dataset'
    cls, options = installed_class(name), dataset_options(name, tmp_path)
    assert len(cls(**options)) == 7
    monkeypatch.setattr('mmdet.datasets.objects365.objv2_ignore_list', ['5.jpg'])
    assert len(cls(**options)) == 6


def test_options_that_the_index_cannot_serve_work_as_before(tmp_path):
    cls, options = installed_class(DET), dataset_options(DET, tmp_path)
    proposals = {f'images/{image["file_name"]}': 1 for image in coco_content()['images']}
    (tmp_path / 'proposals.json').write_text(json.dumps(proposals))
    unpicklable = dict(classes=CLASSES, name=lambda: 0)
    for more in (
        {'serialize_data': False},
        {'proposal_file': 'proposals.json'},
        {'metainfo': unpicklable},
    ):
        assert len(dataset := cls(**options | more)) == 7 and not is_indexed(dataset)


def test_a_bad_file_gives_the_hosts_error_every_time(tmp_path):
    cls, options = installed_class(POSE), dataset_options(POSE, tmp_path)
    (tmp_path / 'labels.json').write_text('{')
    for _ in range(2):
        with pytest.raises(json.JSONDecodeError):
            cls(**options)
    with pytest.raises(AssertionError, match='does not exist'):
        cls(**options | dict(ann_file='none.json'))


def test_a_dataset_outlives_its_index_in_copies_and_spawned_workers(tmp_path, cache_dir):
    dataset = BaseDataset(**dataset_options('mmengine.dataset.BaseDataset', tmp_path))
    wanted = records(dataset)
    shutil.rmtree(cache_dir / 'index')
    assert records(copy.deepcopy(dataset)) == records(pickle.loads(pickle.dumps(dataset))) == wanted
    assert records(dataset.get_subset(2)) == wanted[:2]
    check = 'assert dataset.data_bytes.origin and dataset[8] == wanted'
    names = dict(dataset=dataset, wanted=wanted[8])
    (
        worker := multiprocessing.get_context('spawn').Process(target=exec, args=(check, names))
    ).start()
    worker.join(120)
    assert worker.exitcode == 0


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)
NUMBERS = st.from_regex(
    r'-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?', fullmatch=True
)


@given(JSON_VALUES.map(json.dumps) | NUMBERS)
@example('[-0, -0.0, 1e-400, 18446744073709551616, -9223372036854775809, {"a": 1, "b": 2, "a": 3}]')
@example('[NaN, 1e400, "\\ud800"]')
def test_the_faster_decoder_gives_pythons_values(text):
    assert repr(indexed_datasets.decode_json(text)) == repr(json.loads(text))


def start_up_values(dataset):
    labels = find_labels(dataset, None)
    return vars(labels), find_aspect_ratios(dataset, None), dataset_fingerprint(dataset)


@pytest.mark.parametrize('name', [DET, POSE])
def test_labels_ratios_and_the_fingerprint_are_computed_once(name, tmp_path, builds):
    def values():
        cls, options = installed_class(name), dataset_options(name, tmp_path)
        parts = [cls(**options), cls(**options, indices=3, serialize_data=False)]
        return start_up_values(ConcatDataset(parts))

    wanted = unindexed(values)
    for _ in range(2):
        assert_same(values(), wanted)
        assert len(builds) == 4


def test_derived_values_follow_changes_to_a_built_dataset(tmp_path):
    cls, options = installed_class(DET), dataset_options(DET, tmp_path)
    start_up_values(dataset := cls(**options))
    dataset.get_cat_ids = lambda index: [7]
    assert set(find_labels(dataset, None).values) == {7}
    (dataset := cls(**options)).targets = [9] * 7
    assert set(find_labels(dataset, None).values) == {9}
    (dataset := cls(**options)).get_subset_(3)
    assert_same(start_up_values(dataset), wanted := start_up_values(cls(**options, indices=3)))
    (dataset := cls(**options)).data_address = dataset.data_address[:3]
    assert_same(start_up_values(dataset), wanted)


def test_classes_that_share_their_records_keep_their_own_labels(tmp_path, builds):
    names = [f'mmpretrain.datasets.{name}Dataset' for name in ('MultiLabel', 'Base')]
    options = dataset_options(names[0], tmp_path)
    multi, single = (installed_class(name)(**options) for name in names)
    assert len(builds) == 1 and len({index_key(multi), index_key(single), None}) == 3


def test_a_run_and_its_rebuilt_loader_use_the_index_and_learn_the_same(
    tmp_path, real_data, monkeypatch, builds
):
    options = {'train_dataloader.num_workers': 0, 'train_cfg.max_epochs': 2}
    options |= {'train_dataloader.sampler.epoch_size': 4, 'default_hooks.checkpoint.interval': 9}
    config = pose_config(tmp_path, 'yoloxpose-s', real_data, options)
    monkeypatch.chdir(tmp_path)

    def run():
        runner = train(load_config(config))
        loaders = runner.train_dataloader, runner.val_dataloader
        leaves = [leaf for loader in loaders for leaf in leaf_datasets(loader.dataset)]
        return set(map(is_indexed, leaves)), runner.model.state_dict(), runner.cfg.pretty_text

    plain = unindexed(run)
    for _ in range(2):
        builds.clear()
        indexed = run()
        assert (plain[0], indexed[0]) == ({False}, {True})
        assert_same(indexed[1:], plain[1:])
    assert not builds
