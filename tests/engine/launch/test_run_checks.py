import shutil

import pytest

from mmbatch.cli.main import main
from tests.harness.token_runs import write_token_run


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    """A config, its checkpoint, and its images with the first class renamed to come last."""
    folder = tmp_path_factory.mktemp('run')
    config = str(write_token_run(folder))
    assert main(['train', config, '--no-validate', '--cfg-options', 'train_cfg.max_epochs=1']) == 0
    for name, renamed in (('shifted', 'zebra'), ('renamed', 'Bar')):
        shutil.copytree(folder / 'night', folder / name)
        (folder / name / 'bar').rename(folder / name / renamed)
    return config, str(folder / 'work/epoch_1.pth'), folder


@pytest.mark.parametrize(
    ('command', 'key', 'words'),
    [
        ('train', 'val_dataloader.dataset.data_root', 'day, but class 0 in'),
        ('test', 'test_dataloader.dataset.data_root', 'is class 1 in the checkpoint, but class 0'),
    ],
)
def test_a_class_with_two_ids_is_an_error(run, capsys, command, key, words):
    files = run[:2] if command == 'test' else run[:1]
    assert main([command, *files, '--cfg-options', f'{key}={run[2] / "shifted"}']) == 1
    assert words in capsys.readouterr().err


def test_a_class_may_have_another_name_in_its_place(run):
    option = f'test_dataloader.dataset.data_root={run[2] / "renamed"}'
    assert main(['test', *run[:2], '--cfg-options', option]) == 0


def test_sources_with_other_classes_are_told_to_share_them(run, capsys):
    source = 'train_dataloader.dataset.datasets.1'
    options = [f'{source}.data_root={run[2] / "shifted"}', f'{source}.pipeline=[]']
    assert main(['train', run[0], '--cfg-options', *options]) == 1
    assert 'the same classes=' in capsys.readouterr().err


@pytest.mark.parametrize('option', ['model.backbone.depth=2', 'model.backbone.widths=8,16,24'])
def test_another_models_checkpoint_is_evaluated_only_on_request(run, capsys, option):
    command = ['test', *run[:2], '--cfg-options', option]
    assert main(command) == 1
    assert "doesn't fit the config's model" in capsys.readouterr().err
    assert main([*command, '--allow-missing-weights']) == 0


def test_weights_that_the_model_has_no_use_for_are_harmless(run):
    assert main(['test', *run[:2], '--cfg-options', 'model.token_head=False']) == 0


def test_a_new_head_on_published_weights_is_not_evaluated(run, capsys, monkeypatch):
    timm = pytest.importorskip('timm')
    create = timm.create_model
    monkeypatch.setattr(
        timm, 'create_model', lambda name, **given: create(name, **{**given, 'pretrained': False})
    )
    options = ['model.backbone=test_resnet', 'model.pretrained=True']
    assert main(['test', run[0], '--cfg-options', *options]) == 1
    assert 'head for 6 is untrained' in capsys.readouterr().err
