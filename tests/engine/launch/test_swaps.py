"""The hosts' unedited configs under ``mmbatch train``."""

import copy
import json
import random
import re
import secrets
import subprocess
import sys
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.runner import Runner

import mmbatch
from benchmarks.stock_pipelines import CONFIGS, lay_out, stock_config
from mmbatch import compat
from mmbatch.cli.main import main
from mmbatch.engine.launch.swaps import swap_parts
from mmbatch.engine.launcher import build_runner, load_config
from mmbatch.errors import InputError
from mmbatch.report.dry_run import dry_run
from tests.harness.configs import write_config
from tests.harness.in_process import log_of, recorded_steps, train
from tests.harness.processes import environment
from tests.harness.same import assert_same_steps
from tests.hosts import recipes
from tests.hosts.test_mmdet import with_stock_batches
from tests.hosts.test_own_tools import tool_of

pytest.importorskip('mmpose')
LOOP, COLLATE = 'train_cfg', 'train_dataloader.collate_fn'
PREPROCESSOR, RESIZE = 'model.data_preprocessor', 'model.data_preprocessor.batch_augments.0'


class PreprocessorRunner(Runner):
    """Builds only the model's data preprocessor, which keeps the hosts' large models quick."""

    def build_model(self, model):
        config = model.get('data_preprocessor') or dict(type='BaseDataPreprocessor')
        return torch.nn.ModuleDict({'data_preprocessor': MODELS.build(config)})


def swapped_keys(runner):
    return [line.split()[0] for line in log_of(runner).splitlines() if ' -> mmbatch.' in line]


def built(name, folder, trains=True, **options):
    cfg = load_config(name, {'custom_hooks': [], **options})
    cfg.work_dir = str(folder / secrets.token_hex(5))
    cfg.runner_type, cfg.experiment_name = f'{__name__}.PreprocessorRunner', secrets.token_hex(5)
    return build_runner(cfg, trains)


@pytest.mark.parametrize(
    ('name', 'swapped'),
    [
        (CONFIGS['RTMO'], [LOOP, COLLATE, RESIZE, PREPROCESSOR]),
        (CONFIGS['YOLOX'], [LOOP, COLLATE, RESIZE, PREPROCESSOR]),
        (CONFIGS['HRNet'], [LOOP, COLLATE, PREPROCESSOR]),
        (
            'mmdet::soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py',
            [LOOP, COLLATE],
        ),
        (
            'mmpose::body_3d_keypoint/image_pose_lift/h36m/image-pose-lift_tcn_8xb64-200e_h36m.py',
            [LOOP, COLLATE],
        ),
    ],
    ids=['RTMO', 'YOLOX', 'HRNet', 'Soft Teacher', 'lifting'],
)
def test_only_parts_that_have_an_equivalent_are_swapped_and_only_once(tmp_path, name, swapped):
    runner = built(name, tmp_path)
    swap_parts(runner)
    assert swapped_keys(runner) == swapped
    assert 'mmbatch.' not in runner.cfg.pretty_text
    assert swapped_keys(built(name, tmp_path, **{'train_cfg.swap': False})) == [LOOP]


@pytest.mark.parametrize('name', ['RTMO', 'YOLOX'])
@pytest.mark.parametrize(
    ('limits', 'heights'),
    [((80, 112), (64, 96, 128)), ((48, 80), (64,)), ((485, 490), (480,)), ((64, 96), (64, 96))],
)
def test_a_swapped_batch_resize_keeps_the_hosts_sizes(tmp_path, name, limits, heights):
    runner = built(CONFIGS[name], tmp_path, **{f'{RESIZE}.random_size_range': limits})
    (ours,) = runner.model.data_preprocessor.batch_augments
    stock = MODELS.build(runner.cfg.model.data_preprocessor.batch_augments[0])
    random.seed(0)
    drawn = {stock._get_random_size(1.0, 'cpu')[0] for _ in range(100)}
    assert ours.heights == heights == tuple(sorted(drawn))
    assert ours.interval == stock._interval


def test_a_swapped_preprocessor_is_like_one_that_the_config_names(tmp_path):
    options = {f'{PREPROCESSOR}.mean': [1, 2, 3], f'{PREPROCESSOR}.std': [4, 5, 6]}
    swapped = built(CONFIGS['YOLOX'], tmp_path, **options).model.data_preprocessor
    options[f'{PREPROCESSOR}.type'] = 'mmbatch.DetDataPreprocessor'
    named = built(CONFIGS['YOLOX'], tmp_path, **options).model.data_preprocessor
    assert type(swapped) is mmbatch.DetDataPreprocessor
    assert vars(swapped).keys() == vars(named).keys()
    data = dict(inputs=[torch.arange(3 * 20 * 30, dtype=torch.uint8).view(3, 20, 30)])
    assert torch.equal(swapped(data)['inputs'], named(data)['inputs'])


def test_a_part_whose_options_ours_would_refuse_is_kept_and_the_log_says_why(tmp_path):
    runner = built(CONFIGS['YOLOX'], tmp_path, **{f'{PREPROCESSOR}.mask_pad_value': -1})
    assert swapped_keys(runner) == [LOOP, COLLATE, RESIZE]
    assert 'DetDataPreprocessor is left alone: mask_pad_value must be' in log_of(runner)


@pytest.mark.parametrize(
    ('name', 'edited', 'method', 'swapped'),
    [
        ('YOLOX', 'mmdet.models.DetDataPreprocessor', 'pad_gt_masks', RESIZE),
        ('YOLOX', 'mmdet.models.BatchSyncRandomResize', '_get_random_size', PREPROCESSOR),
        ('RTMO', 'mmpose.models.PoseDataPreprocessor', 'forward', RESIZE),
        ('RTMO', 'mmengine.model.ImgDataPreprocessor', 'forward', RESIZE),
    ],
)
def test_a_module_that_the_user_has_changed_is_left_alone(
    tmp_path, monkeypatch, name, edited, method, swapped
):
    compat.apply()
    monkeypatch.setattr(resolve_name(edited), method, lambda *args: None)
    runner = built(CONFIGS[name], tmp_path)
    assert swapped_keys(runner) == [LOOP, COLLATE, swapped]
    assert re.search(rf'is left alone: .*\.{method} ', log_of(runner))


def test_a_batch_sampler_that_the_user_has_changed_is_not_dropped(tmp_path, monkeypatch):
    cfg = with_stock_batches(tmp_path, dict(type='mmbatch.MultiSourceSampler'))
    stock = resolve_name('mmdet.datasets.AspectRatioBatchSampler')
    monkeypatch.setattr(stock, '__iter__', lambda sampler: iter([]))
    with pytest.raises(InputError, match='AspectRatioBatchSampler, regroups'):
        build_runner(cfg).train()


def test_a_loader_that_a_hook_rebuilds_from_the_config_gets_the_same_swaps(tmp_path):
    cfg = with_stock_batches(tmp_path, dict(type='mmbatch.MultiSourceSampler'))
    cfg.train_dataloader.num_workers = 1
    runner = build_runner(cfg)
    first = runner.train_loop.dataloader
    assert runner.cfg.train_dataloader.batch_sampler.type == 'AspectRatioBatchSampler'
    runner.train_loop.dataloader = Runner.build_dataloader(runner.cfg.train_dataloader)
    rebuilt = runner.train_loop.dataloader
    assert rebuilt.collate_fn.func is first.collate_fn.func is mmbatch.fast_collate
    assert list(rebuilt.sampler.batches(0)) == list(first.sampler.batches(0))
    assert rebuilt.state_dict() == first.state_dict()


def test_a_runner_that_only_tests_swaps_the_models_parts_alone(tmp_path):
    runner = built(CONFIGS['YOLOX'], tmp_path, trains=False)
    assert swapped_keys(runner) == [RESIZE, PREPROCESSOR]


def test_a_run_whose_saved_config_holds_the_swaps_resumes_with_either_config(tmp_path):
    """Earlier releases wrote the swaps into the config."""
    written = recipes.yolox(tmp_path)
    written.train_cfg.update(type='mmbatch.EpochBasedTrainLoop', max_epochs=3)
    written.train_dataloader.collate_fn = dict(type='mmbatch.fast_collate')
    written.model.data_preprocessor.type = 'mmbatch.DetDataPreprocessor'
    stock = copy.deepcopy(written)
    stock.train_cfg.type, stock.train_dataloader.collate_fn.type = (
        'EpochBasedTrainLoop',
        'pseudo_collate',
    )
    stock.model.data_preprocessor.type = 'DetDataPreprocessor'
    stock.model.data_preprocessor.batch_augments[0].type = 'BatchSyncRandomResize'
    steps = recorded_steps(written)
    for cfg in (written, stock):
        resumed = recorded_steps(cfg, resume=Path(written.work_dir, 'epoch_2.pth'))
        assert list(resumed) == [5, 6]
        assert_same_steps(resumed, steps)


@pytest.fixture
def in_data(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, real_data)


def batches(name, epoch, step, count, workers=0, **options):
    """What a run loads after the ``seek`` of a resume."""
    cfg = stock_config(name)
    cfg.merge_from_dict({'train_dataloader.batch_size': 2, 'train_dataloader.num_workers': workers})
    cfg.train_dataloader.update(persistent_workers=False, pin_memory=False)
    cfg.train_cfg.update(options)
    with dry_run(cfg) as run:
        run.loop.seek(epoch, step, 0)
        run.loop.begin_epoch()
        return [data for _, data in islice(run.loop.dataloader.take(), count)]


@pytest.mark.parametrize('name', ['RTMO', 'RTMDet'])
def test_a_resume_has_equal_pixels_with_other_workers_and_a_cold_cache(in_data, name):
    whole = batches(name, 0, 0, 7)
    for options in (dict(workers=2), dict(image_cache_gb=0)):
        for ours, theirs in zip(batches(name, 0, 4, 3, **options), whole[4:], strict=True):
            assert all(map(torch.equal, ours['inputs'], theirs['inputs']))


@pytest.mark.parametrize(('name', 'last'), [('YOLOX', 299), ('RTMO', 599), ('RTMDet', 299)])
def test_the_mode_switch_still_turns_mosaic_off(in_data, name, last, monkeypatch):
    from mmbatch.storage.image_cache import ImageCache

    def files_read(epoch):
        paths.clear()
        batches(name, epoch, 3, 1)
        return len(paths)

    paths, get = set(), ImageCache.get
    monkeypatch.setattr(
        ImageCache, 'get', lambda c, path, *more: paths.add(path) or get(c, path, *more)
    )
    assert files_read(0) > 2 and files_read(last) <= 2 + 2 * (name == 'RTMDet')


def test_the_log_lists_the_swaps(tmp_path):
    cfg = recipes.yolox(tmp_path)
    cfg.train_cfg.max_epochs = 3
    cfg.train_dataloader.dataset.pipeline.insert(
        3, dict(type='CutOut', n_holes=1, cutout_shape=(2, 2))
    )
    lines = [line.split() for line in log_of(train(cfg, launched=True)).splitlines()]
    assert [PREPROCESSOR, 'DetDataPreprocessor', '->', 'mmbatch.DetDataPreprocessor'] in lines
    assert lines.count(['Mosaic', 'swapped']) == 1 and ['CutOut', 'left', 'alone'] in lines


@pytest.mark.parametrize('flags', [[], ['--no-swap']])
def test_the_command_swaps_unless_told_not_to(tmp_path, flags):
    cfg = recipes.yolox(tmp_path)
    cfg.train_cfg.max_epochs, cfg.train_dataloader.num_workers = 3, 0
    cfg.train_dataloader.persistent_workers = False
    assert main(['train', str(write_config(cfg, tmp_path)), *flags]) == 0
    (log,) = tmp_path.rglob('*.log')
    lines = [line.split() for line in log.read_text().splitlines()]
    assert (['Mosaic', 'swapped'] in lines) == (not flags)
    assert any('mmbatch.DetDataPreprocessor' in line for line in lines) == (not flags)


def test_one_line_asks_for_the_same_under_a_hosts_own_script(tmp_path):
    cfg = recipes.yolox(tmp_path)
    cfg.train_cfg.max_epochs = 3
    cfg.custom_imports = dict(imports=['mmbatch.swap', 'tests.harness.shortcuts'])
    command = [sys.executable, tool_of('mmdet'), write_config(cfg, tmp_path)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [LOOP, 'EpochBasedTrainLoop', '->', 'mmbatch.EpochBasedTrainLoop'] in lines
    assert ['RandomFlip', 'swapped'] in lines
    saved = Config.fromfile(Path(cfg.work_dir, 'config.py'), import_custom_modules=False)
    assert (
        saved.train_cfg == cfg.train_cfg
        and saved.model.data_preprocessor.type == 'DetDataPreprocessor'
    )


def test_a_profile_times_each_transform_and_counts_the_workers(tmp_path, capsys):
    cfg = recipes.yolox(tmp_path)
    config = str(write_config(cfg, tmp_path))
    assert main(['inspect', config, '--profile', '0.5', '--json']) == 0
    report = json.loads(capsys.readouterr().out)
    names = [step['name'] for step in report['steps']]
    assert names[:4] == ['LoadImageFromFile', 'LoadAnnotations', 'Mosaic', 'RandomAffine']
    for run, total in report['sample_ms'].items():
        assert sum(step[run] for step in report['steps']) == pytest.approx(total)
        assert report['workers'][run] - 1 < total * 4 / 0.5 <= report['workers'][run]
    assert main(['inspect', config, '--profile']) == 0
    assert 'Workers for 4 samples in 100 ms' in capsys.readouterr().out
