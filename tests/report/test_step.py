from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import TRANSFORMS

from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError
from mmbatch.report.display.panels import describe_step
from mmbatch.report.step import batches_at
from mmbatch.report.summary import summarise
from tests.harness import token_runs
from tests.harness.configs import toy_config
from tests.harness.in_process import inspected_pixels, recorded_steps, train
from tests.harness.processes import finish
from tests.harness.recorder import digest, records
from tests.harness.toys import items
from tests.report.test_summary import PLANS, SAMPLER, only, plain


def assert_is_the_step(cfg, seen, step, **options):
    (batch,) = batches_at(cfg, step, **options)
    assert list(batch.arguments['id']) == seen[step - 1]['ids']
    assert torch.stack(batch.arguments['inputs']).tolist() == seen[step - 1]['pixels']


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('name', ['scales', 'DefaultSampler', 'InfiniteSampler'])
def test_a_step_has_the_samples_and_pixels_of_the_run(tmp_path, name, by_epoch):
    cfg = plain(tmp_path, by_epoch, **PLANS[name])
    seen = train(cfg).model.seen
    for step in (1, 5, 6, len(seen)):
        assert_is_the_step(cfg, seen, step)
    with pytest.raises(InputError, match=f'the run has {len(seen)} steps'):
        batches_at(cfg, len(seen) + 1)


@pytest.fixture(scope='module')
def unseeded(tmp_path_factory):
    """A run with no seed, whose dataset and pipeline change after 5 steps."""
    folder = tmp_path_factory.mktemp('unseeded')
    swap = dict(type='Swap', epoch=1, dataset=items(9, 1000, shift=5))
    options = {'randomness.seed': None, 'custom_hooks': [swap], **only(type='DefaultSampler')}
    cfg = toy_config(folder, **options, **{'train_dataloader.num_workers': 1})
    return cfg, train(cfg).model.seen, folder


@pytest.mark.parametrize('saved', [2, 5, 11])
def test_any_checkpoint_gives_the_seed_of_steps_on_both_sides_of_a_switch(unseeded, saved):
    cfg, seen, folder = unseeded
    for step in (5, 6, 11):
        assert_is_the_step(cfg, seen, step, checkpoint=str(folder / f'iter_{saved}.pth'))


def test_a_checkpoint_of_a_run_by_iteration_gives_the_seed(tmp_path):
    cfg = toy_config(tmp_path, False, **{'randomness.seed': None, 'train_cfg.max_iters': 8})
    seen = train(cfg).model.seen
    assert_is_the_step(cfg, seen, 8, checkpoint=str(tmp_path / 'iter_7.pth'))


def test_without_a_seed_the_error_says_where_to_find_it(unseeded):
    with pytest.raises(InputError, match='sets no seed.*--checkpoint'):
        batches_at(unseeded[0], 1)


def test_a_seed_that_only_the_run_knew_is_asked_for(tmp_path):
    cfg = plain(tmp_path, **only(type='DefaultSampler'), **{'randomness.diff_rank_seed': True})
    with pytest.raises(InputError, match='diff_rank_seed.*--checkpoint'):
        batches_at(cfg, 1)


@pytest.mark.parametrize('step', [1, 6])
def test_a_checkpoint_of_another_plan_is_refused(unseeded, step):
    cfg, _, folder = unseeded
    with pytest.raises(InputError, match='global batch size: was 4, is now 8'):
        batches_at(cfg, step, world_size=2, checkpoint=str(folder / 'iter_6.pth'))


def test_a_checkpoint_without_a_plan_is_refused(tmp_path):
    torch.save({'state_dict': {}}, tmp_path / 'weights.pth')
    with pytest.raises(InputError, match='holds no plan'):
        batches_at(plain(tmp_path), 1, checkpoint=str(tmp_path / 'weights.pth'))


def test_a_late_step_loads_its_own_samples_only(tmp_path):
    reads = tmp_path / 'reads'
    options = {'train_cfg.max_iters': 10**9, f'{SAMPLER}.source_ratio': None}
    options['train_dataloader.dataset'] = dict(_delete_=True, **items(20, reads=str(reads)))
    (batch,) = batches_at(plain(tmp_path, False, **options), 10**7 + 1)
    assert batch.place == (2 * 10**6 + 1, 1)
    assert set(reads.read_text().split()) == set(map(str, batch.indices))


def test_a_transform_with_a_generator_of_its_own_is_noticed(tmp_path):
    @TRANSFORMS.register_module(force=True)
    class OwnNoise:
        def __call__(self, results):
            return {'inputs': torch.from_numpy(np.random.default_rng().random((3, 4, 4)))}

    cfg = plain(tmp_path)
    assert batches_at(cfg, 1)[0].notes == []
    for source in cfg.train_dataloader.dataset.datasets:
        source.pipeline = [dict(type='OwnNoise')]
    (note,) = batches_at(cfg, 1)[0].notes
    assert 'a generator of its own' in note


def test_a_sample_that_is_not_finite_is_pointed_out(tmp_path):
    @TRANSFORMS.register_module(force=True)
    class OverNothing:
        def __call__(self, results):
            return {'inputs': torch.zeros(3, 4, 4) / (results['id'] < 1000)}

    cfg = plain(tmp_path)
    for source in cfg.train_dataloader.dataset.datasets:
        source.pipeline = [dict(type='OverNothing')]
    description, _ = describe_step(1, batches_at(cfg, 1))
    (number,) = [row['number'] for row in description['samples'] if row['index'] >= 14]
    (finding,) = description['findings']
    assert 'NaN' in finding['text'] and finding['text'].endswith(f': {number}.')


def test_two_real_ranks_receive_the_inspected_pixels_and_counts(tmp_path):
    resize = dict(type='mmbatch.BatchSyncRandomResize', random_sizes=[32, 48, 64], interval=1)
    mixup = dict(type='mmbatch.TokenLabelMixup', num_classes=6, cutmix_alpha=1.0)
    options = {
        'custom_imports': dict(imports=['tests.harness']),
        'custom_hooks': [dict(type='Recorder')],
        'randomness': dict(seed=None, diff_rank_seed=True),
        'train_dataloader.batch_sampler': None,
        'model.data_preprocessor.batch_augments': [resize, mixup],
    }
    cfg = load_config(token_runs.write_token_run(tmp_path), options)
    cfg.dump(tmp_path / 'run.py')
    finish('train', tmp_path / 'run.py', tmp_path / 'work', '--no-validate', ranks=2)
    ranks = [records(tmp_path / 'work', rank) for rank in range(2)]
    checkpoint = str(tmp_path / 'work' / 'epoch_1.pth')
    for step in (1, 6):
        for batch, own in zip(batches_at(cfg, step, checkpoint=checkpoint), ranks, strict=True):
            assert list(map(digest, batch.arguments['inputs'])) == own[step - 1]['pixels']
            assert [files[0] for files in batch.files] == own[step - 1]['items']
    (lone,) = batches_at(cfg, 6, checkpoint=checkpoint, rank=1)
    assert list(map(digest, lone.arguments['inputs'])) == ranks[1][5]['pixels']

    summary = summarise(cfg, checkpoint=checkpoint)
    files = [Path(file) for own in ranks for step in own for file in step['items']]
    classes = {row['name']: row['samples'] for row in summary['classes']}
    assert classes == Counter(file.parent.name for file in files)
    sources = {row['name']: row['samples'] for row in summary['sources']}
    assert sources == Counter(f'ImageFolder({file.parent.parent.name})' for file in files)
    heights = {row['height']: row['steps'] for row in summary['scales'] if row['steps']}
    assert heights == Counter(step['shape'][2] for step in ranks[0])


def test_a_timm_model_gets_its_own_normalisation(tmp_path):
    pytest.importorskip('timm')
    options = {
        'model.backbone': 'test_vit',
        'model.timm_args': dict(img_size=32, depth=1),
        'train_dataloader.batch_sampler': None,
        'train_cfg.max_epochs': 1,
        'randomness.seed': 0,
    }
    cfg = load_config(token_runs.write_token_run(tmp_path), options)
    assert torch.equal(inspected_pixels(cfg, 2), recorded_steps(cfg)[2].inputs)


@pytest.mark.parametrize('in_workers', [False, True])
def test_a_panel_shows_the_colours_of_the_files_and_the_token_labels_over_them(
    tmp_path, in_workers
):
    token_runs.paint_blocks(tmp_path / 'images', 6)
    token_runs.label_folder(token_runs.colour_teacher(), tmp_path / 'images', tmp_path / 'maps')
    pipeline = [
        dict(type='mmbatch.LoadImage'),
        dict(type='mmbatch.LoadLabelMap', root=str(tmp_path / 'maps')),
        dict(type='mmbatch.RandomResizedCrop', scale=128, crop_ratio_range=(0.5, 1)),
        dict(type='mmbatch.RandomFlip'),
        dict(type='mmbatch.PackClsInputs'),
    ]
    images = dict(type='mmbatch.ImageFolder', data_root=str(tmp_path / 'images'), pipeline=pipeline)
    cfg = plain(tmp_path, **only(type='DefaultSampler'))
    cfg.model, cfg.train_dataloader.dataset = dict(type='mmbatch.TokenLabelClassifier'), images
    if in_workers:
        mixing = dict(num_classes=3, mixup_alpha=0, cutmix_alpha=1.0, patch_size=16)
        cfg.train_dataloader.collate_fn = dict(type='mmbatch.token_label_collate', **mixing)
    description, panels = describe_step(1, batches_at(cfg, 1))
    assert len(panels) == 4
    for panel, row in zip(panels, description['samples'], strict=True):
        cells = panel.image.reshape(8, 16, 8, 16, 3).mean((1, 3))
        pure = cells.max(2) > 240
        assert pure.sum() > 8
        np.testing.assert_array_equal(panel.targets.tokens[pure], cells.argmax(2)[pure])
        assert Path(row['file']).parent.name in row['labels']
