from mmbatch.cli.main import main
from tests.harness.token_runs import write_token_run


def test_an_unknown_title_is_named_beside_a_model_of_one_class_fewer(tmp_path, capsys):
    config = str(write_token_run(tmp_path))
    names = sorted(path.name for path in (tmp_path / 'day').iterdir() if path.is_dir())
    (tmp_path / 'names.txt').write_text('\n'.join(['Formen', *names]))
    sources = [f'train_dataloader.dataset.datasets.{place}' for place in (0, 1)]
    options = [f'{source}.classes={tmp_path / "names.txt"}' for source in sources]
    options += [f'{source}.pipeline=[]' for source in sources]
    assert main(['train', config, '--no-validate', '--cfg-options', *options]) == 1
    assert "has 7, from 'Formen'" in capsys.readouterr().err
