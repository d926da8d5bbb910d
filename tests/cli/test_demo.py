import re

from mmbatch.cli.main import main
from mmbatch.demo import token_labels
from tests.harness.token_runs import stored_maps


def test_the_demo_trains_on_mixed_sources_and_sizes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(token_labels, 'COUNTS', {'day': 60, 'night': 6})
    assert main(['demo', '--steps', '6', '--work-dir', str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert 'day 75.0%, night 25.0%. Batches: 2 of 40 px, 2 of 48 px, 2 of 64 px' in printed
    assert re.search(r'Student accuracy on unseen images: \d+\.\d%', printed)
    folders = [(tmp_path / 'train' / name, tmp_path / 'maps' / name) for name in ('day', 'night')]
    assert [len(stored_maps(*pair)) for pair in folders] == [60, 6]


def test_the_demo_writes_over_nothing(tmp_path, capsys):
    (tmp_path / 'mine.txt').touch()
    assert main(['demo', '--work-dir', str(tmp_path)]) == 1
    assert 'in use' in capsys.readouterr().err
