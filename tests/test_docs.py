"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

import mmbatch
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launcher import load_config
from tests.harness import ROOT
from tests.harness.processes import finish

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def examples(page):
    return re.findall(r'^```python\n(.*?)^```', page.read_text('utf-8'), re.MULTILINE | re.DOTALL)


def over(pages):
    return pytest.mark.parametrize('page', pages, ids=lambda page: page.name)


# test_trainers.py runs that page's examples, on two ranks.
@over([page for page in PAGES if examples(page) and page.name != 'trainers.md'])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {'__name__': 'example'}
    for number, example in enumerate(examples(page)):
        if re.search(r'^_base_ =', example, re.MULTILINE):
            (tmp_path / f'example_{number}.py').write_text(example, 'utf-8')
            assert load_config(tmp_path / f'example_{number}.py').model
        else:
            exec(compile(example, f'{page.name}, example {number + 1}', 'exec'), names)
        for name in re.findall(r"type='mmbatch\.(\w+)'", example):
            assert getattr(mmbatch, name)


@over(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text('utf-8')):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r'^#+ (.*)', target.read_text('utf-8'), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', t.lower()).replace(' ', '-') for t in titles]


def test_the_reference_lists_every_public_name():
    reference = (ROOT / 'docs' / 'reference.md').read_text('utf-8')
    assert [name for name in mmbatch.__all__ if f'`{name}`' not in reference] == []


def test_the_readmes_config_trains_as_shown(tmp_path):
    pytest.importorskip('mmpose')
    draw_sets(tmp_path / 'data' / 'stick-figures')
    (tmp_path / 'my_run.py').write_text(examples(ROOT / 'README.md')[0])
    short = [
        'train_cfg.max_epochs=1',
        'train_dataloader.sampler.epoch_size=24',
        'param_scheduler=None',
    ]
    finish('train', tmp_path / 'my_run.py', tmp_path, '--no-validate', '--cfg-options', *short)
    assert 'share_day: 0.625' in (tmp_path / 'rank0.log').read_text()
