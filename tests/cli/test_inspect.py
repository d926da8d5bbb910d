import json
import re
import runpy
import sys

import cv2
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from mmbatch.cli.main import main
from tests.harness import ROOT
from tests.harness.token_runs import write_image

SOURCES = ['[bold]a[red]', 'cost$^$ :cat:']
CLASSES = ['$\\frac$', '[x] кошка', '猫']
CONFIG = """
print('a config may print')
model = dict(type='mmbatch.TokenLabelClassifier')
train_dataloader = dict(
    batch_size=6,
    sampler=dict(type='mmbatch.MultiSourceSampler', batch_size=6, source_ratio=[2, 1], balance=1),
    dataset=dict(type='ConcatDataset', datasets=[
        dict(type='mmbatch.ImageFolder', data_root=root, pipeline=[
            dict(type='mmbatch.LoadImage'), dict(type='mmbatch.PackClsInputs')])
        for root in {roots}]))
train_cfg = dict(by_epoch=True, max_epochs=6)
randomness = dict(seed=0)
"""


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in SOURCES:
        for name in CLASSES:
            write_image(tmp_path / source / name / '$_$.png')
    (tmp_path / 'run.py').write_text(CONFIG.format(roots=SOURCES), 'utf-8')


@pytest.fixture
def drawn(monkeypatch):
    """The texts of the figures that are saved."""
    texts, save = [], Figure.savefig

    def saving(figure, *args, **kwargs):
        save(figure, *args, **kwargs)
        texts.extend(figure.findobj(Text))

    monkeypatch.setattr(Figure, 'savefig', saving)
    return texts


@pytest.mark.parametrize('more', [[], ['--step', '2']])
def test_names_come_out_as_typed_in_the_tables_and_the_figure(capsys, drawn, more):
    assert main(['inspect', 'run.py', *more]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in SOURCES + CLASSES)
    for name in CLASSES if more else SOURCES + CLASSES:
        (text, *_) = [text for text in drawn if name in text.get_text()]
        assert not text.get_parse_math()
    figure = printed.split('Saved ')[1].strip()
    assert figure == f'work_dirs/run/{"step_2" if more else "inspect"}.png'
    assert cv2.imread(figure).std() > 10


def test_with_json_standard_output_is_json_alone(capsys):
    options = ['--cfg-options', 'train_dataloader.sampler.source_ratio=1,1']
    assert main(['inspect', 'run.py', '--json', '--world-size', '2', *options]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [(row['name'], row['samples']) for row in summary['sources']] == [
        (f'ImageFolder({SOURCES[0]})', 36),
        (f'ImageFolder({SOURCES[1]})', 36),
    ]
    assert {row['name']: row['samples'] for row in summary['classes']} == dict.fromkeys(CLASSES, 24)


@pytest.mark.parametrize(('more', 'count'), [([], 16), (['--step', '2'], 2)])
def test_a_source_is_shown_alone_by_its_name(capsys, more, count):
    name = 'train_dataloader.dataset.datasets.1.source_name=$lab[red]'
    assert (
        main(['inspect', 'run.py', '--json', '--source', '$lab[red]', *more, '--cfg-options', name])
        == 0
    )
    shown = json.loads(capsys.readouterr().out)
    assert [(row['source'], row['file'].split('/')[0]) for row in shown['samples']] == [
        ('$lab[red]', SOURCES[1])
    ] * count
    assert cv2.imread(shown['figures'][0]).std() > 10


def test_an_unknown_source_is_refused_with_the_known_ones(capsys):
    assert main(['inspect', 'run.py', '--source', 'lab']) == 1
    assert f"'ImageFolder({SOURCES[1]})' (1)" in capsys.readouterr().err


def test_a_config_that_imports_its_classes_is_inspected(tmp_path, capsys):
    text = re.sub(r"'mmbatch\.(\w+)'", r'\1', (tmp_path / 'run.py').read_text('utf-8'))
    names = 'ImageFolder, LoadImage, MultiSourceSampler, PackClsInputs, TokenLabelClassifier'
    (tmp_path / 'lazy.py').write_text(f'from mmbatch import {names}\n{text}', 'utf-8')
    steps = []
    for config in ('run.py', 'lazy.py'):
        assert main(['inspect', config, '--json', '--step', '2']) == 0
        steps.append(json.loads(capsys.readouterr().out)['samples'])
    assert steps[0] == steps[1]


def test_a_large_batch_is_listed_whole_and_drawn_on_pages(capsys, monkeypatch):
    monkeypatch.setattr('mmbatch.report.display.image_grid.PAGE', 8)
    arguments = ['--step', '3', '--world-size', '2', '--output', 'out/b.png', '--json']
    assert main(['inspect', 'run.py', *arguments]) == 0
    step = json.loads(capsys.readouterr().out)
    assert [row['rank'] for row in step['samples']] == [0] * 6 + [1] * 6
    assert step['figures'] == ['out/b.png', 'out/b_2.png']
    assert all(cv2.imread(path) is not None for path in step['figures'])


def test_a_character_is_drawn_in_a_font_that_has_it_or_else_pointed_out(tmp_path, capsys, drawn):
    # The first is in STIX, which comes with matplotlib, and the second is no character.
    names = ['\U0001d49c', '\U0003fffd']
    labels = f'train_dataloader.sampler.labels={",".join(names * 3)}'
    assert main(['inspect', 'run.py', '--cfg-options', labels]) == 0
    assert len(next(t for t in drawn if t.get_text() == names[0]).get_fontfamily()) == 2
    assert f"can't show {names[1]}," in capsys.readouterr().out


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['--step', '0'], '--step must be at least 1, but got 0'),
        (['--step', '7'], 'the run has 6 steps'),
        (['--rank', '1'], 'Give --step'),
        (['--step', '1', '--rank', '1'], '--rank must be from 0 to 0'),
        (['--checkpoint', 'absent.pth'], 'absent.pth does not exist'),
        (['--output', 'run.py'], 'must name a .png file'),
        (['--output', 'run.py/a.png'], "Can't write run.py/a.png"),
    ],
)
def test_a_mistake_ends_with_a_short_message_and_nothing_on_standard_output(
    capsys, arguments, message
):
    assert main(['inspect', 'run.py', '--json', *arguments]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ''


def test_the_figure_of_the_manual_can_be_made_again(capsys, monkeypatch):
    monkeypatch.setattr(sys, 'argv', ['draw_inspect.py', 'made.png'])
    with pytest.raises(SystemExit, match='0'):
        runpy.run_path(str(ROOT / 'docs/images/draw_inspect.py'))
    assert 'The run repeats ImageFolder(night) 566 times' in capsys.readouterr().out
    made, kept = cv2.imread('made.png'), cv2.imread(str(ROOT / 'docs/images/inspect.png'))
    assert made.mean((0, 1)) == pytest.approx(kept.mean((0, 1)), abs=1)


@pytest.mark.filterwarnings('ignore:Glyph')
def test_a_million_epochs_are_refused_at_once_but_a_step_of_them_is_shown(capsys):
    command = ['inspect', 'run.py', '--cfg-options', 'train_cfg.max_epochs=1000000']
    assert main(command) == 1
    assert 'follows up to 50,000 epochs' in capsys.readouterr().err
    assert main([*command, '--step', '3']) == 0


@pytest.mark.filterwarnings('ignore:Glyph')
def test_escape_codes_in_names_are_shown_as_text(tmp_path, capsys):
    name = 'a\x1b[2J\x9b1m'
    for source in SOURCES:
        write_image(tmp_path / source / name / 'b.png')
    (tmp_path / SOURCES[0] / name / 'damaged.png').write_bytes(b'no image')
    logging = '__import__("mmengine").print_log(chr(27) + "[2J", "current")'
    (tmp_path / 'logs.py').write_text(f'{logging}\nraise ValueError(chr(27) + "[2J")')
    for command in ('inspect run.py', 'check run.py', 'train logs.py'):
        main(command.split())
        printed = ''.join(capsys.readouterr())
        assert r'\x1b[2J' in printed and '\x1b[2J' not in printed and '\x9b' not in printed
    assert main(['inspect', 'run.py', '--json']) == 0
    printed = capsys.readouterr().out
    assert '\x9b' not in printed and name in [row['name'] for row in json.loads(printed)['classes']]
