"""A function's hash changes with its code, and with nothing else."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmbatch.tracing.source_hash import function_hash
from tests.harness import ROOT

SOURCE = '''
def decorate(function):
    return function

def plain(image, scale=2):
    return image // scale

class Transform:
    @decorate
    def method(self, *args: int, width=3, **options) -> 'str':
        """A docstring."""
        text = """
not indented"""
# A comment at the margin.
        def inner(x, /):
            """Another."""
            return [y for y in x] if x else lambda z=1: (z, ..., b'\\xff', 'é', 1e3)
        try:
            with open(text) as file, file:
                return f'{self!r:>{width}} {args[0]:.2f}' 'and' f'{options}'
        except (OSError, ValueError) as error:
            raise KeyError(text[1:, ::-1]) from error
'''
GOLDEN = '9c1cf883865b f52d10eeefd6'
PROGRAM = """
import example
from mmbatch.tracing.source_hash import function_hash
print(function_hash(example.plain), function_hash(example.Transform.method))
"""


@pytest.fixture
def load(tmp_path_factory):
    def load(source):
        (path := tmp_path_factory.mktemp('source') / 'example.py').write_text(source, 'utf-8')
        spec = importlib.util.spec_from_file_location('example', path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def find_python(version):
    if version == '{}.{}'.format(*sys.version_info):
        return sys.executable
    pyenv = Path(os.environ.get('PYENV_ROOT', Path.home() / '.pyenv'), 'versions')
    found = next(pyenv.glob(f'{version}.*/bin/python'), None) or shutil.which(f'python{version}')
    if not found or subprocess.run([found, '-V'], capture_output=True).returncode:
        pytest.skip(f'Python {version} is not installed')
    return found


@pytest.mark.parametrize('version', ['3.10', '3.11', '3.12', '3.13'])
def test_the_hash_is_the_same_on_every_python(version, load):
    folder = Path(load(SOURCE).__file__).parent
    command, env = [find_python(version), '-c', PROGRAM], os.environ | {'PYTHONPATH': str(ROOT)}
    assert subprocess.check_output(command, cwd=folder, env=env, text=True).strip() == GOLDEN


def test_docstrings_comments_and_layout_do_not_count(load):
    restyled = SOURCE.replace('A docstring.', 'More\n text.').replace('"""Another."""', '# None.')
    restyled = '\n\n' + restyled.replace('(OSError, ValueError)', '(\n OSError,\n ValueError,\n)')
    assert function_hash(load(restyled).Transform.method) == GOLDEN.split()[1]


@pytest.mark.parametrize(
    ('old', 'new'),
    [('width=3', 'width=3.0'), ('.2f', '.3f'), ('!r', '!s'), ('not ind', 'ind'), ('z=1', 'z=True')]
    + [('from error', 'from error\n        return 1'), ('[1:, ::-1]', '[:1, ::-1]')],
)
def test_any_edit_changes_the_hash(load, old, new):
    edited = load(SOURCE.replace(old, new)).Transform.method
    assert function_hash(edited) not in (None, GOLDEN.split()[1])


@pytest.mark.parametrize(('old', 'new'), [('image // scale', 'image % scale'), ('e=2', 'e=3')])
def test_a_file_that_changed_after_its_import_does_not_vouch_for_the_running_code(load, old, new):
    module = load(SOURCE.replace(old, new))
    Path(module.__file__).write_text(SOURCE, 'utf-8')
    assert function_hash(module.plain) != GOLDEN.split()[0]


def test_a_function_with_no_source_has_no_hash(load):
    module = load(SOURCE + 'short = lambda: 1\n')
    exec('def made(): pass', vars(module))
    assert function_hash(module.made) is function_hash(module.short) is None
    module = load(SOURCE)
    Path(module.__file__).unlink()
    assert function_hash(module.plain) is None
