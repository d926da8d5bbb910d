import pytest

from benchmarks.experiments.tokens.__main__ import main
from benchmarks.experiments.tokens.report import tables
from benchmarks.experiments.tokens.study import TokenStudy
from mmbatch.demo.shapes import draw_shapes
from tests.test_experiments import idx, threads_kept  # noqa: F401

TINY = {
    'experiment.seeds': [1],
    'model.backbone.widths': [4, 4, 4],
    'train_cfg.max_epochs': 1,
    'train_dataloader.sampler.epoch_size': 32,
}


def test_the_canvases_rewrite_only_their_part_of_the_page(idx, tmp_path):  # noqa: F811
    page, name = tmp_path / 'page.md', 'token_labels_canvases'
    page.write_text(f'Before\n<!-- {name} -->\nstale\n<!-- end of {name} -->\nAfter\n')
    few = {'experiment.teacher.train_dataloader.sampler.epoch_size': 32, **TINY}
    few |= {f'experiment.data.{split}': 1 for split in ('train', 'val', 'test')}
    options = [f'{key}={value}' for key, value in few.items()]
    folders = ['--page', str(page), '--work-dir', str(tmp_path)]
    assert main(['canvases', str(idx), *folders, '--cfg-options', *options]) == 0
    text = page.read_text('utf-8')
    assert text.startswith('Before\n') and text.endswith('After\n') and 'stale' not in text
    assert '| teacher |' in text and '| token labels |' in text


def test_on_photos_each_arm_is_tested_with_its_best_setting_of_equally_many(tmp_path):
    pytest.importorskip('timm')
    for split in ('train', 'val', 'test'):
        draw_shapes(tmp_path / split, 'day', 6)
    study = TokenStudy('flowers', tmp_path, tmp_path / 'work', {**TINY, 'model.num_classes': 6})
    small = {'model.backbone': 'test_resnet', 'model.pretrained': False}
    study.plan.teacher.update({**small, 'train_dataloader.sampler.epoch_size': 32})
    runs = study.run_all()[1:]
    for arm in ('plain labels', 'token labels'):
        *tried, tested = [run for run in runs if run['arm'] == arm]
        assert [run['split'] for run in (*tried, tested)] == ['val', 'val', 'test']
        assert tested['trial'] == max(tried, key=lambda run: run['accuracy'])['trial']


@pytest.mark.parametrize(('ours', 'line'), [(72, '+2.0 points. Lab'), (71, '+1.0 points. That is')])
def test_a_gain_under_two_points_is_called_short(ours, line):
    runs = [
        {'arm': arm, 'split': 'test', 'accuracy': accuracy, 'seconds': 1, 'labelling': 1}
        for arm, accuracy in [('teacher', 90), ('plain', 69), ('plain', 71), ('ours', ours)]
    ]
    assert line in tables(runs)
