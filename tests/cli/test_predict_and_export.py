"""The oracle is what `mmbatch test` scores."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS
from PIL import Image

from mmbatch.cli.main import main
from mmbatch.cli.predict import as_text
from mmbatch.demo.shapes import draw_shapes
from mmbatch.engine.launcher import evaluate, load_config, train
from mmbatch.hosts.mmengine.checkpoints import load_plain_values
from tests.harness import ROOT
from tests.harness.processes import environment

timm = pytest.importorskip('timm')
pytestmark = pytest.mark.filterwarnings('ignore:.*instance named of')

CLASSES = ['007', '=1+1', 'a,"b";c', 'disc', 'plain', 'ř']
#: ``CenterCrop`` resizes an image to ``RESIZED_SIDE``, and then cuts out ``SIDE``.
SIDE, RESIZED_SIDE = 48, 54
MODELS = {
    'cnn': {'model.backbone': 'test_resnet'},
    'vit': {
        'model.backbone': 'test_vit',
        'model.timm_args': {'depth': 1},
        'model.token_head': True,
    },
}


@METRICS.register_module()
class Scores(BaseMetric):
    default_prefix = 'kept'

    def process(self, data_batch, data_samples):
        self.results += [(one['img_path'], one['pred_score']) for one in data_samples]

    def compute_metrics(self, results):
        return {'scores': {path: scores.tolist() for path, scores in results}}


class Run:
    """The recipe for a folder, trained for an epoch on drawn shapes."""

    def __init__(self, folder, options):
        self.images, self.options = folder / 'val', {'work_dir': str(folder / 'work'), **options}
        # Runs of one name that start in the same second would share MMEngine's best score.
        self.options['experiment_name'] = folder.name
        for split in ('train', 'val'):
            draw_shapes(folder / split, 'day', 12)
            for old, name in zip(sorted((folder / split).iterdir()), CLASSES, strict=True):
                old.rename(folder / f'{split} {name}')
            for name in CLASSES:
                (folder / f'{split} {name}').rename(folder / split / name)
        # torch and Pillow round the weights of a resize differently, which moves a few pixels by
        # one level. For a halving the weights are exact, so the test and timm see equal pixels.
        for path in self.images.rglob('*.png'):
            Image.open(path).resize((2 * RESIZED_SIDE,) * 2).save(path)
        train(self.config())
        (self.checkpoint,) = (folder / 'work').glob('best_*.pth')

    def config(self, **options):
        small = {'model.pretrained': False, 'train_cfg.max_epochs': 1, 'param_scheduler': None}
        small |= {'train_dataloader.batch_size': 4, 'optim_wrapper.optimizer.lr': 0.01}
        small['randomness'] = {'seed': 0}
        for split in ('train', 'val', 'test'):
            small[f'{split}_dataloader.num_workers'] = 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv('DATA_ROOT', str(self.images.parent))
            patch.setenv('NUM_CLASSES', '6')
            patch.setenv('IMAGE_SIZE', str(SIDE))
            return load_config('mmbatch::token_labels/teacher.py', small | self.options | options)

    def tested(self, checkpoint=None, **options):
        cfg = self.config(load_from=str(checkpoint or self.checkpoint), **options)
        cfg.test_evaluator = {'type': 'Scores'}
        return evaluate(cfg)['kept/scores']

    def edited(self, folder, edit):
        stored = dict(load_plain_values(str(self.checkpoint)))
        edit(stored)
        del stored['message_hub']
        torch.save(stored, path := folder / 'edited.pth')
        return path


@pytest.fixture(scope='module')
def runs(tmp_path_factory):
    return {name: Run(tmp_path_factory.mktemp(name), options) for name, options in MODELS.items()}


def command(*arguments):
    return main(list(map(str, arguments)))


def predicted(capsys, *arguments, status=0):
    capsys.readouterr()
    assert command('predict', *arguments, '--device', 'cpu') == status
    out, err = capsys.readouterr()
    return list(csv.DictReader(out.splitlines())), err


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert command(*arguments) == 1
    return capsys.readouterr().err


def assert_rows_are(rows, scored):
    assert [row['file'] for row in rows] == sorted(scored)
    for row in rows:
        scores = scored[row['file']]
        assert row['class'].removeprefix("'") == CLASSES[scores.index(max(scores))]
        assert float(row['score']) == pytest.approx(max(scores), abs=1e-5)


def assert_timm_gives(folder, scored):
    model = timm.create_model(f'local-dir:{folder}', pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(Image.open(path).convert('RGB')) for path in scored])
    expected = torch.tensor(list(scored.values()))
    assert expected.std(0).max() > 1e-3
    torch.testing.assert_close(model(images).softmax(1), expected, rtol=0, atol=2e-5)
    assert model.pretrained_cfg['label_names'] == CLASSES


def replacing(old, new):
    def edit(stored):
        assert old in stored['meta']['cfg']
        stored['meta']['cfg'] = stored['meta']['cfg'].replace(old, new)

    return edit


@pytest.mark.parametrize('name', MODELS)
def test_predict_and_timm_give_the_scores_of_the_test(runs, name, tmp_path, capsys):
    run = runs[name]
    scored = run.tested()
    assert_rows_are(predicted(capsys, run.checkpoint, run.images, '--batch-size', 5)[0], scored)
    assert command('export', run.checkpoint, tmp_path / 'new' / 'model') == 0
    assert capsys.readouterr().err == ''
    assert sorted(os.listdir(tmp_path / 'new/model')) == ['config.json', 'model.safetensors']
    assert_timm_gives(tmp_path / 'new' / 'model', scored)


def test_the_manuals_commands_and_program_name_the_same_class(runs, tmp_path, capsys, monkeypatch):
    run, page = runs['cnn'], (ROOT / 'docs/classification.md').read_text('utf-8')
    monkeypatch.chdir(tmp_path)
    os.mkdir('new-photos')
    Image.open(next(run.images.rglob('*.png'))).save('photo.jpg')
    shutil.copy('photo.jpg', 'new-photos')
    for line in re.findall(r'^mmbatch (\w+ work_dirs/teacher/best_.*)', page, re.MULTILINE):
        name, _, *others = line.split()
        assert command(name, run.checkpoint, *others) == 0
    capsys.readouterr()
    exec(re.search(r'```py\n(.*?)```', page, re.DOTALL)[1], {})
    with open('predictions.csv', encoding='utf-8-sig') as file:
        (row,) = csv.DictReader(file)
    assert row['class'] == as_text(capsys.readouterr().out.strip())


def test_the_recipe_reports_each_class_by_its_name(runs, tmp_path):
    run = runs['cnn']
    run.config().dump(tmp_path / 'run.py')
    assert command('test', tmp_path / 'run.py', run.checkpoint, '--out', tmp_path / 'a.json') == 0
    by_class = json.loads((tmp_path / 'a.json').read_text())['accuracy/by_class']
    expected = dict.fromkeys(CLASSES, 0)
    for path, scores in run.tested().items():
        true_class = path.split(os.sep)[-2]
        expected[true_class] += 50 * (CLASSES[scores.index(max(scores))] == true_class)
    assert by_class == expected


def test_a_checkpoint_without_the_record_votes_and_the_export_says_so(runs, tmp_path, capsys):
    run = runs['vit']
    old = run.edited(tmp_path, lambda stored: stored['state_dict'].pop('token_settings'))
    voted, alone = run.tested(old), run.tested(old, **{'model.token_vote': 0})
    assert voted == run.tested(**{'model.token_vote': 0.5}) != alone
    # MMEngine's log says that the vote is on, which must not get into the table.
    argv = [sys.executable, '-m', 'mmbatch', 'predict', old, run.images]
    table = subprocess.check_output(argv, encoding='utf-8', env=environment(PYTHONUTF8='1'))
    assert_rows_are(list(csv.DictReader(table.splitlines())), voted)
    assert command('export', old, tmp_path / 'model') == 0
    assert 'token vote of 0.5' in capsys.readouterr().err
    assert_timm_gives(tmp_path / 'model', alone)


def test_another_config_gives_its_views_and_the_export_says_that_timm_has_none(
    runs, tmp_path, capsys
):
    run, views = runs['cnn'], dict(type='mmbatch.MultiCropViews', size=32, multi_crop=True)
    pipeline = [dict(type='mmbatch.LoadImage'), views, dict(type='mmbatch.PackClsInputs')]
    options = {'test_dataloader.dataset.pipeline': pipeline}
    run.config(**options).dump(config := tmp_path / 'views.py')
    scored = run.tested(**options)
    assert_rows_are(predicted(capsys, run.checkpoint, run.images, '--config', config)[0], scored)
    assert command('export', run.checkpoint, tmp_path / 'model', '--config', config) == 0
    assert 'has MultiCropViews' in capsys.readouterr().err


def test_names_stay_text_and_a_damaged_file_costs_only_its_row(runs, tmp_path, capsys, monkeypatch):
    run, names = runs['cnn'], ['=cmd(1).png', 'a\n"b",c.png', 'ž.png']
    monkeypatch.chdir(tmp_path)
    for name in names:
        shutil.copy(next(run.images.rglob('*.png')), name)
    (tmp_path / 'empty.png').touch()
    options = '--out', 'out.csv', '--top-k', 9, '--workers', 1
    _, err = predicted(capsys, run.checkpoint, 'empty.png', *names, *options, status=1)
    assert '1 of 4 images' in err and 'empty.png' in err
    with open('out.csv', encoding='utf-8-sig', newline='') as file:
        head, *rows = csv.reader(file)
    assert head[-2:] == ['class_6', 'score_6']
    assert [row[0] for row in rows] == ["'=cmd(1).png", *names[1:]]
    assert set(rows[0][1::2]) == {"'007", "'=1+1", *CLASSES[2:]}
    scores = list(map(float, rows[0][2::2]))
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1, abs=1e-4)


def test_only_a_name_that_a_spreadsheet_would_run_or_change_is_marked():
    marked = ['=A1', ' +1', '-x', '@a', '\tb', "'c", '#N/A', '007', '1e5', '3-4', '1.50', 'MARCH1']
    marked += ['TRUE', '12345678901234567', '5%', '10:30']
    assert [as_text(name) for name in marked] == [f"'{name}" for name in marked]
    kept = [
        'rose',
        '0',
        '42',
        '0001.jpg',
        'n01440764',
        'a=b',
        'may',
        './1.png',
        'e',
        '1' * 99 + 'x',
    ]
    assert [as_text(name) for name in kept] == kept


@pytest.mark.parametrize('name', ['predict', 'export'])
def test_a_checkpoints_config_is_never_run(runs, name, tmp_path, capsys):
    run, sign = runs['cnn'], tmp_path / 'ran'
    target = run.images if name == 'predict' else tmp_path / 'model'
    for known in ('TokenLabelClassifier', 'LoadImage'):
        call = replacing(f"type='mmbatch.{known}'", f"type='os.mkdir', path={str(sign)!r}")
        assert '--config' in refusal(capsys, name, run.edited(tmp_path, call), target)
    line = replacing('\nmodel', f'\nimport os\nmade = os.mkdir({str(sign)!r})\nmodel')
    assert command(name, run.edited(tmp_path, line), target) == 0
    assert not sign.exists()


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(runs, tmp_path, capsys):
    run, existing, new = runs['cnn'], tmp_path / 'own' / 'notes.csv', tmp_path / 'new'
    existing.parent.mkdir()
    existing.write_text('mine')
    assert 'exists' in refusal(capsys, 'predict', run.checkpoint, run.images, '--out', existing)
    assert 'exists' in refusal(capsys, 'export', run.checkpoint, existing.parent)
    assert existing.read_text() == 'mine' and os.listdir(existing.parent) == ['notes.csv']
    assert 'holds no image' in refusal(capsys, 'predict', run.checkpoint, existing.parent)
    assert 'no image file or folder' in refusal(capsys, 'predict', run.checkpoint, new)
    assert 'is a folder' in refusal(capsys, 'export', run.images, new)
    diverged = run.edited(
        tmp_path, lambda stored: stored['state_dict']['backbone.net.fc.bias'].fill_(torch.nan)
    )
    assert 'diverged' in refusal(capsys, 'predict', diverged, run.images, '--out', new)
    assert 'diverged' in refusal(capsys, 'export', diverged, new)
    assert not new.exists()


def test_a_backbone_that_timm_lacks_predicts_but_is_not_exported(tmp_path, capsys):
    run = Run(tmp_path, {'model.backbone': dict(_delete_=True, type='mmbatch.SmallCNN')})
    message = refusal(capsys, 'export', run.checkpoint, tmp_path / 'model')
    assert "timm can't load the backbone SmallCNN" in message and not (tmp_path / 'model').exists()
    scored = run.tested()
    assert_rows_are(predicted(capsys, run.checkpoint, run.images)[0], scored)
