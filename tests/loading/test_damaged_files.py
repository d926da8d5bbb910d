import errno

import cv2
import numpy as np
import pytest
import torch
from mmengine import DefaultScope
from mmengine.dataset import Compose
from torch.utils.data import ConcatDataset, DataLoader, SubsetRandomSampler
from torchvision.datasets import ImageFolder as TorchvisionFolder

from mmbatch import ImageFolder, MultiScaleSampler, MultiSourceSampler, PlannedLoader, compat
from mmbatch.engine.launcher import evaluate, load_config
from mmbatch.engine.loops.loader import plan_training
from mmbatch.report.step import batches_at
from tests.harness.in_process import log_of, recorded_steps, train
from tests.harness.pose_runs import pose_config
from tests.harness.processes import launch, output
from tests.harness.recorder import Recorder
from tests.harness.token_runs import damage_map, write_token_run

GOOD = cv2.imencode('.png', np.arange(192, dtype=np.uint8).reshape(8, 8, 3))[1].tobytes()
DAMAGES = {'empty': b'', 'cut short': GOOD[:60], 'garbage': b'<html>404</html>'}


def folder_of(path, count, damaged=(), content=b''):
    (path / 'class').mkdir(parents=True)
    for number in range(count):
        (path / 'class' / f'{number:02}.png').write_bytes(content if number in damaged else GOOD)
    return path


def host_folder(host, step):
    def build(path):
        compat.apply()
        pytest.importorskip(f'{host}.datasets')
        with DefaultScope.overwrite_default_scope(host):
            return ImageFolder(path, [Compose([step]), lambda results: results['img_path']])

    return build


class TorchvisionPaths(TorchvisionFolder):
    def __getitem__(self, index):
        return super().__getitem__(index) and self.samples[index][0]


def ours(path, step=lambda results: results['img_path']):
    return ImageFolder(path, [dict(type='mmbatch.LoadImage'), step])


DATASETS = {
    'ours': ours,
    'mmcv': host_folder('mmdet', dict(type='LoadImageFromFile')),
    'pillow': host_folder('mmdet', dict(type='LoadImageFromFile', imdecode_backend='pillow')),
    'mmpose': host_folder('mmpose', dict(type='LoadImage')),
    'torchvision': TorchvisionPaths,
}


def loader_of(*sources, **options):
    dataset = ConcatDataset(sources)
    sampler = MultiSourceSampler(dataset, 4, [1] * len(sources), seed=0)
    return PlannedLoader(dataset, sampler, collate_fn=list, **options)


@pytest.mark.parametrize('damage', DAMAGES)
@pytest.mark.parametrize('kind', DATASETS)
def test_another_sample_of_its_source_takes_a_damaged_files_place(tmp_path, kind, damage):
    folders = folder_of(tmp_path / 'a', 12), folder_of(tmp_path / 'b', 4, [2], DAMAGES[damage])
    sources, bad = [DATASETS[kind](folder) for folder in folders], str(tmp_path / 'b/class/02.png')
    with pytest.warns(UserWarning, match="can't be decoded") as told:
        batches = list(loader_of(*sources))
    assert [bad in str(warning.message) for warning in told].count(True) == 1
    (tmp_path / 'b/class/02.png').write_bytes(GOOD)
    planned = list(loader_of(*sources))
    changed = [
        pair for pair in zip(sum(planned, []), sum(batches, []), strict=True) if pair[0] != pair[1]
    ]
    assert len(changed) == 2 and all(was == bad and '/b/' in now for was, now in changed)


@pytest.mark.filterwarnings('ignore')
def test_the_stand_ins_depend_on_the_plan_alone(tmp_path):
    source = ours(folder_of(tmp_path, 24, range(10)))
    assert list(loader_of(source)) == list(loader_of(source, num_workers=2))


def failing_with(error):
    def step(results):
        raise error

    return step


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize(
    ('damaged', 'step', 'error', 'message'),
    [
        (range(6), str, ValueError, 'nor can any other file of its source'),
        ((), failing_with(KeyError('bug')), KeyError, 'bug'),
        ((), failing_with(OSError(errno.EIO, 'Input/output error')), OSError, 'Input/output'),
    ],
    ids=['no sound file', 'pipeline', 'disk'],
)
def test_all_else_stops_the_run(tmp_path, damaged, step, error, message):
    with pytest.raises(error, match=message):
        list(loader_of(ours(folder_of(tmp_path, 6, damaged), step)))


@pytest.mark.parametrize('kind', DATASETS)
def test_a_missing_file_is_not_passed_over(tmp_path, kind):
    source = DATASETS[kind](folder_of(tmp_path, 4))
    (tmp_path / 'class/01.png').unlink()
    with pytest.raises((ValueError, OSError), match='01.png'):
        list(loader_of(source))


@pytest.mark.filterwarnings('ignore')
def test_a_loader_stops_past_ten_files_and_never_skips_in_evaluation(tmp_path):
    source = ours(folder_of(tmp_path, 60, range(11)))
    with pytest.raises(ValueError, match='passed over 11 damaged'):
        list(loader_of(source))
    evaluation = MultiScaleSampler(MultiSourceSampler(source, 4), 4, [8], is_training=False)
    with pytest.raises(ValueError, match='00.png: it is damaged'):
        list(PlannedLoader(source, evaluation))


def damage(folder, pattern, count=1):
    files = sorted(folder.glob(pattern))[:count]
    for file in files:
        file.write_bytes(b'')
    return files


@pytest.mark.parametrize('kind', ['image', 'map'])
def test_a_run_goes_on_logs_the_file_once_and_resumes_exactly(tmp_path, kind):
    cfg = load_config(write_token_run(tmp_path), {'randomness.seed': 0})
    file = damage(tmp_path, 'day/*/*')[0] if kind == 'image' else damage_map(tmp_path / 'day_maps')
    cfg.custom_hooks = [dict(type='Recorder', whole=True)]
    runner = train(cfg, launched=True)
    log = log_of(runner)
    assert log.count(f"{file} can't be decoded") == 1 and f'replace them:\n  {file}' in log
    steps = next(hook for hook in runner.hooks if isinstance(hook, Recorder)).steps
    resumed = recorded_steps(cfg, tmp_path / 'work/epoch_1.pth')
    assert [step.inputs.tolist() for step in resumed.values()] == [
        steps[number].inputs.tolist() for number in range(7, 13)
    ]
    shown = [batches_at(cfg, number)[0] for number in range(1, 7)]
    (batch,) = [batch for batch in shown if str(file) in str(batch.notes)]
    assert torch.equal(batch.arguments['inputs'], steps[batch.place[1]].inputs)


def test_validation_never_skips(tmp_path):
    cfg = load_config(write_token_run(tmp_path))
    (file,) = damage(tmp_path, 'night/*/*')
    for run in (recorded_steps, evaluate):
        with pytest.raises(ValueError, match=f'{file.name}: it is damaged'):
            run(cfg)


def test_past_ten_files_over_all_ranks_the_run_saves_and_goes_on_once_they_are_mended(tmp_path):
    config, work = write_token_run(tmp_path), tmp_path / 'work'
    sound = {file: file.read_bytes() for file in tmp_path.glob('day/*/*')}
    files = damage(tmp_path, 'day/*/*', 11)
    assert launch('train', config, work, ranks=2) == [1, 1]
    assert all(str(file) in output(work) for file in files) and len(list(work.glob('iter_*'))) == 1
    for file in files[1:]:
        file.write_bytes(sound[file])
    assert launch('train', config, work, '--resume', ranks=2) == [0, 0], output(work)
    assert 'passed over 1 damaged' in output(work)


def test_a_damaged_partner_of_mosaic_is_passed_over(tmp_path, real_data, monkeypatch):
    pytest.importorskip('mmpose')
    monkeypatch.chdir(tmp_path)
    cfg = load_config(pose_config(tmp_path, 'yoloxpose-s', real_data))
    images = tmp_path / 'aic'
    images.mkdir()
    originals = sorted((real_data / 'pose-samples/aic').glob('*.jpg'))
    for image in originals:
        (images / image.name).write_bytes(b'' if image == originals[0] else image.read_bytes())
    (link,) = tmp_path.glob('data/aic/*/keypoint_train_images*')
    link.unlink()
    link.symlink_to(images)
    cfg.merge_from_dict({'train_cfg.max_epochs': 2, 'custom_hooks': []})
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    runner = train(cfg, launched=True)
    assert runner.iter == 4 and log_of(runner).count(f"{originals[0].name} can't be decoded") == 1


def test_a_damaged_file_is_replaced_from_the_fold_that_a_sampler_draws(tmp_path):
    dataset = ours(folder_of(tmp_path, 64, damaged=[0, 1]))
    stock = DataLoader(dataset, 4, sampler=SubsetRandomSampler(range(8)), collate_fn=list)
    loader = plan_training(stock, 0)
    paths = [path for _ in range(3) for _, batch in loader.take() for path in batch]
    assert len(paths) == 24 and {int(path[-6:-4]) for path in paths} == set(range(2, 8))
