import sys
from importlib.util import find_spec

import pytest
from mmengine.config import Config
from mmengine.runner import IterBasedTrainLoop

import mmbatch
from mmbatch.engine.launch.checks import check_data
from mmbatch.engine.launcher import build_runner, evaluate, load_config
from mmbatch.errors import InputError
from tests.harness.configs import toy_config

needs_mmpose = pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name='config.py'):
        (tmp_path / name).write_bytes(text.encode())
        return name

    return write


@needs_mmpose
def test_a_config_anywhere_inherits_a_recipe_without_pkg_resources(write, monkeypatch):
    monkeypatch.setitem(sys.modules, 'pkg_resources', None)
    path = write("_base_ = 'mmbatch::pose/rtmo-s_mixed.py'\ntrain_cfg = dict(max_epochs=7)")
    cfg = load_config(path, {'train_dataloader.sampler.source_ratio': [1, 1, 1]})
    assert (cfg.model.head.type, cfg.train_cfg.max_epochs) == ('RTMOHead', 7)
    assert cfg.train_dataloader.sampler.source_ratio == [1, 1, 1]
    assert "'mmbatch'" not in cfg.pretty_text


@needs_mmpose
def test_a_hosts_base_reads_as_mmengine_reads_it_and_its_dump_reads_back(write):
    pytest.importorskip('pkg_resources')
    path = write("_base_ = 'mmpose::body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py'")
    ours = load_config(path)
    assert ours.to_dict() == Config.fromfile(path).to_dict()
    ours.dump('dumped.py')
    assert load_config('dumped.py').to_dict() == ours.to_dict()


def test_a_config_saved_with_a_byte_order_mark_and_crlf_reads_as_a_clean_one(write):
    write("\ufeffname = 'café'\r\n", 'my base.py')
    path = write("\ufeff_base_ = 'my base.py'\r\n\r\nsize = 3\r\n")
    assert load_config(path).to_dict() == {'name': 'café', 'size': 3}


@pytest.mark.parametrize(
    ('text', 'words'),
    [
        ('a = 1\nb = dict(', 'SyntaxError'),
        ('a = 1\nb = undefined', r'config.py, line 2\): NameError'),
        ("_base_ = 'gone.py'", 'gone.py'),
        ("_base_ = 'mmbatch::pose/rtmo_mixed.py'", 'nearest are: pose/rtmo-s_mixed.py'),
        ("_base_ = 'mmocr::textrecog/crnn.py'", 'mmocr, which is not installed'),
    ],
)
def test_a_config_that_cannot_be_read_says_why(write, text, words):
    with pytest.raises(InputError, match=words):
        load_config(write(text))


def test_custom_imports_are_found_in_the_current_folder(write, monkeypatch):
    monkeypatch.setattr(sys, 'path', list(sys.path))
    write('', 'my_project_module.py')
    load_config(write("custom_imports = dict(imports=['my_project_module'])"))
    assert sys.modules.pop('my_project_module')


class OwnLoop(IterBasedTrainLoop):
    pass


class OwnPlannedLoop(mmbatch.IterBasedTrainLoop):
    pass


@pytest.mark.parametrize(
    ('given', 'expected'),
    [
        ({'by_epoch': True}, mmbatch.EpochBasedTrainLoop),
        ({'by_epoch': False}, mmbatch.IterBasedTrainLoop),
        ({'type': 'EpochBasedTrainLoop'}, mmbatch.EpochBasedTrainLoop),
        ({'type': 'mmengine.IterBasedTrainLoop'}, mmbatch.IterBasedTrainLoop),
        ({'type': 'mmengine.runner.loops.IterBasedTrainLoop'}, mmbatch.IterBasedTrainLoop),
        ({'type': 'mmbatch.IterBasedTrainLoop', 'by_epoch': False}, mmbatch.IterBasedTrainLoop),
        ({'type': f'{__name__}.OwnLoop', 'swap': False}, OwnLoop),
        ({'type': f'{__name__}.OwnPlannedLoop', 'swap': False}, OwnPlannedLoop),
    ],
)
def test_only_stock_loops_are_replaced_and_not_in_the_config(tmp_path, given, expected):
    cfg = toy_config(tmp_path)
    length = 'max_epochs' if expected is mmbatch.EpochBasedTrainLoop else 'max_iters'
    cfg.train_cfg = given = {**given, length: 2}
    runner = build_runner(cfg)
    assert type(runner.train_loop) is expected
    assert runner.cfg.train_cfg == given


def test_a_config_that_names_no_loop_is_refused_for_training():
    with pytest.raises(InputError, match='train_cfg needs by_epoch'):
        build_runner(Config({'train_cfg': {'max_epochs': 10}}))


def test_a_schedule_that_would_be_merged_into_a_list_is_refused_in_plain_words(tmp_path):
    (tmp_path / 'run.py').write_text('source_ratio = [3, 1]')
    with pytest.raises(InputError, match="Can't set source_ratio.0.5=1"):
        load_config(tmp_path / 'run.py', {'source_ratio.0.5': 1})


def test_delete_erases_the_bases_values_and_keeps_the_other_options(write):
    path = write("optim = dict(optimizer=dict(type='SGD', momentum=0.9))")
    options = {
        'optim.optimizer.lr': 0.5,
        'optim.optimizer._delete_': True,
        'optim.optimizer.type': 'Adam',
    }
    assert load_config(path, options).optim.optimizer == {'type': 'Adam', 'lr': 0.5}


def test_data_under_the_home_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    (tmp_path / 'list.txt').touch()
    check_data(Config({'loader': dict(data_root='~', ann_file='list.txt')}), 'loader')
    with pytest.raises(InputError, match=f'{tmp_path}/other.txt'):
        check_data(Config({'loader': dict(ann_file='~/other.txt')}), 'loader')


def test_a_test_runs_whatever_the_unused_train_cfg_lacks(tmp_path):
    cfg = toy_config(tmp_path, train_cfg=dict(_delete_=True, max_epochs=10), custom_hooks=[])
    assert evaluate(cfg)['toy/count'] == 5
