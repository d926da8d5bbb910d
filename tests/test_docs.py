"""The manual's examples run, their configs build, and its links lead somewhere."""

import re
from pkgutil import resolve_name

import pytest

import mmbatch
from mmbatch import compat
from mmbatch.cli.main import main
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launch.config import nested_dicts
from mmbatch.engine.launcher import load_config
from tests.harness import ROOT
from tests.harness.example_parts import build

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]
FENCED = re.compile(r'^```(\w*)\n(.*?)^```', re.MULTILINE | re.DOTALL)


def blocks(text):
    return [code for language, code in FENCED.findall(text) if language == 'python']


def examples(page):
    return blocks(page.read_text('utf-8'))


def over(pages):
    return pytest.mark.parametrize('page', pages, ids=lambda page: page.name)


def run_examples(text, folder):
    """Run a page's code. Yields each dict in it, with its host's scope."""
    made = []

    def noting(*arguments, **options):
        made.append(dict(*arguments, **options))
        return made[-1]

    names = {'__name__': 'example', 'dict': noting}
    for number, example in enumerate(blocks(text)):
        if re.search(r'^_base_ =', example, re.MULTILINE):
            (file := folder / f'example_{number}.py').write_text(example, 'utf-8')
            cfg = load_config(file).to_dict()
            found = [node for _, node in nested_dicts(cfg, '')] + loop_of(cfg)
            yield from ((node, cfg.get('default_scope')) for node in found)
        else:
            exec(compile(example, f'example {number + 1}', 'exec'), names)
            made += loop_of(names)
    for span in re.findall(r'`([^`]+)`', FENCED.sub('', text)):
        if "type='mmbatch." in span and 'dict(' in span:
            # In a sentence, "..." stands for further options.
            exec(re.sub(r'\w+=\.\.\.|\.\.\.', '', ' '.join(span.split())), names)
    yield from ((node, 'mmdet') for node in made)


def loop_of(config):
    """``mmbatch train`` gives ``train_cfg`` to mmbatch's loop, whether or not it names one."""
    if not (options := dict(config.get('train_cfg') or {})):
        return []
    options.pop('by_epoch', None)
    kind = 'Iter' if 'max_iters' in options else 'Epoch'
    return [{**options, 'type': f'mmbatch.{kind}BasedTrainLoop'}]


def build_examples(text, folder):
    """Returns the parts of mmbatch's that a page names, once each has been built."""
    parts = []
    for node, scope in run_examples(text, folder):
        if str(node.get('type')).startswith('mmbatch.') and (node, scope) not in parts:
            build(node, scope)
            parts.append((node, scope))
    named = set(re.findall(r"dict\(\s*type='(mmbatch\.\w+)'", text))
    assert named <= {node['type'] for node, _ in parts}
    return parts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    compat.apply()  # A page's parts are built in mmdet's scope, which imports its models.
    monkeypatch.chdir(tmp_path)
    return tmp_path


@over(PAGES)
def test_examples_run_and_their_parts_build_but_not_with_an_unknown_option(page, folder):
    text = page.read_text('utf-8')
    if page.name == 'trainers.md':  # test_trainers.py runs its code, on two ranks.
        text = text.replace('```python', '```text')
    for node, scope in build_examples(text, folder):
        with pytest.raises((TypeError, ValueError), match='misspelt|takes no arguments'):
            build({**node, 'misspelt': 1}, scope)


@pytest.mark.parametrize(
    ('text', 'word'),
    [
        ("`sampler=dict(type='mmbatch.MultiSourceSampler', source_ration=[1], ...)`", 'ration'),
        ("`dict(type='mmbatch.ResizeToPlane')`", 'Plane'),
        ("`dict(type='mmbatch.ResizeToPlan', interpolation='bicubik')`", 'bicubik'),
        ("```python\nlen([dict(type='mmbatch.Accuracy', prefics='a')])\n```", 'prefics'),
        ('```python\ntrain_cfg = dict(image_cache_mb=8)\n```', 'cache_mb'),
        (
            "```python\n_base_ = 'mmbatch::token_labels/teacher.py'\n"
            'train_dataloader = dict(dataset=dict(with_size=True))\n```',
            'with_size',
        ),
    ],
)
def test_a_misspelling_in_an_example_fails(text, word, folder):
    with pytest.raises((TypeError, ValueError, AssertionError), match=word):
        build_examples(text, folder)


@over(PAGES)
def test_the_names_and_configs_in_the_text_exist(page):
    text = page.read_text('utf-8')
    for name in set(re.findall(r'`(mmbatch(?:\.\w+)+)', text)):
        # Some modules patch MMEngine when they are imported.
        assert ROOT.joinpath(*name.split('.')).with_suffix('.py').exists() or resolve_name(name)
    for config in re.findall(r'mmbatch::([\w/-]+\.py)', text):
        assert (ROOT / 'configs' / config).exists()


@over([*PAGES, ROOT / 'CHANGELOG.md'])
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text('utf-8')):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            prose = FENCED.sub('', target.read_text('utf-8'))
            titles = re.findall(r'^#+ (.*)', prose, re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', t.lower()).replace(' ', '-') for t in titles]


def test_the_reference_lists_every_public_name():
    reference = (ROOT / 'docs' / 'reference.md').read_text('utf-8')
    assert [name for name in mmbatch.__all__ if f'`{name}`' not in reference] == []


def test_the_readmes_config_trains_as_shown(folder, capsys):
    pytest.importorskip('mmpose')
    draw_sets(folder / 'data' / 'stick-figures', {'day': (20, 0.0), 'night': (8, 1.0)})
    (folder / 'my_run.py').write_text(examples(ROOT / 'README.md')[0])
    short = [
        'train_cfg.max_epochs=1',
        'train_dataloader.sampler.epoch_size=24',
        'param_scheduler=None',
    ]
    assert main(['train', 'my_run.py', '--no-validate', '--cfg-options', *short]) == 0
    assert 'share_day: 0.625' in capsys.readouterr().out
