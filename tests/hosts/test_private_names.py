"""Every private name of another package that mmbatch uses is listed, and exists."""

import ast
import inspect
import re
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import mmengine
import pytest
import torch
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

import mmbatch
from mmbatch import compat
from mmbatch.engine import launcher
from mmbatch.errors import InputError
from mmbatch.hosts import private_names
from mmbatch.hosts.private_names import PRIVATE_NAMES, has_name, require_private_names
from tests.harness.configs import toy_config

PACKAGE = Path(mmbatch.__file__).parent
ROWS = [(path, names) for rows in PRIVATE_NAMES.values() for path, names in rows.items()]
LISTED = {name for _, names in ROWS for name in names.split()}
#: Documented names of the standard library, names in NumPy's pickles, and mmcv's optional module.
NOT_PRIVATE = {'_asdict', '_exit', '_fields', '_make', '_replace', '_core', '_reconstruct', '_ext'}
SET_BY_METACLASSES = {'_abc_impl', '_is_protocol', '_backward_cls'}
#: Importing these changes the process, or runs a command.
NOT_IMPORTED = ('mmbatch.__main__', 'mmbatch.apply_compat', 'mmbatch.swap')


def module_name(path):
    return '.'.join(path.relative_to(PACKAGE.parent).with_suffix('').parts).removesuffix(
        '.__init__'
    )


TREES = {
    module_name(path): ast.parse(path.read_text('utf-8'))
    for path in PACKAGE.rglob('*.py')
    if '.mim' not in path.parts and path.name not in ('private_names.py', 'tested_hashes.py')
}


def is_private(name):
    """Config keys such as ``_scope_`` end with an underscore, and are public."""
    return bool(re.fullmatch(r'_[A-Za-z](\w*[^\W_])?', name))


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ('self', 'cls')


def defined_names(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(getattr(node, 'ctx', None), ast.Store):
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and is_on_self(node):
                names.add(node.attr)
    return names


DEFINED = {name: defined_names(tree) for name, tree in TREES.items()}
DEFINED_ANYWHERE = set().union(*DEFINED.values())


def imported_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f'{node.module}.{alias.name}' for alias in node.names)


def foreign_names(tree):
    """Return the private names that a module uses, and that are not mmbatch's own."""
    imports = set(imported_paths(tree))
    imported = set().union(*(DEFINED.get(path, ()) for path in imports))
    known = imported | defined_names(tree)
    found = {part for path in imports if not path.startswith('mmbatch') for part in path.split('.')}
    suffixes = {
        id(part)
        for node in ast.walk(tree)
        if isinstance(node, ast.JoinedStr)
        or ast.unparse(getattr(node, 'func', ast.Pass())).endswith(('suffix', 'endswith'))
        for part in ast.walk(node)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if is_on_self(node):
                found |= {node.attr} - DEFINED_ANYWHERE - known
            else:
                found |= {node.attr} - (imported if ast.unparse(node.value) == 'super()' else known)
        elif isinstance(node, ast.Constant) and id(node) not in suffixes:
            is_list_of_names = re.fullmatch(r'[\w. ]+', text := str(node.value))
            found |= set(re.split('[. ]', text)) - known if is_list_of_names else set()
    return set(filter(is_private, found))


def inherited_names(cls):
    """Return the private names that mmbatch's part of a class shares with its other bases."""
    ours = [base for base in cls.__mro__ if base.__module__ in TREES]
    names = set()
    for base in ours:
        for node in ast.walk(TREES[base.__module__]):
            if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                attributes = (n for n in ast.walk(node) if isinstance(n, ast.Attribute))
                names |= {n.attr for n in attributes if is_on_self(n)} | set(vars(base))
    others = [b for b in cls.__mro__ if b not in ours and b.__module__.startswith(('mm', 'torch'))]
    names = set(filter(is_private, names)) - SET_BY_METACLASSES
    return {name for name in names if any(has_name(base, name) for base in others)}


def used_names():
    """Return a module that uses each private name."""
    used = {name: module for module, tree in TREES.items() for name in foreign_names(tree)}
    for module in TREES.keys() - NOT_IMPORTED:
        for cls in list(vars(import_module(module)).values()):
            if isinstance(cls, type) and cls.__module__ == module:
                used |= dict.fromkeys(inherited_names(cls), module)
    return used


def test_the_list_has_exactly_the_private_names_that_mmbatch_uses():
    used = used_names()
    assert {name: used[name] for name in used.keys() - LISTED - NOT_PRIVATE} == {}
    assert LISTED - used.keys() == set()


@pytest.mark.parametrize(
    'source',
    [
        'runner._new_name',
        'runner._new_name = 1',
        "getattr(runner, '_new_name', None)",
        "vars(runner)['_new_name']",
        'from torch.nn import _new_name',
        'class A(B):\n def f(self): return self._new_name',
        'class A(B):\n def _new_name(self): super()._new_name()',
    ],
)
def test_the_scan_finds_each_way_to_use_a_name(source):
    assert foreign_names(ast.parse(source)) == {'_new_name'}


def test_each_name_is_listed_once():
    pairs = [(path, name) for path, names in ROWS for name in names.split()]
    assert len(set(pairs)) == len(pairs)
    assert set(get_args(private_names.Feature)) == PRIVATE_NAMES.keys()


@pytest.mark.parametrize(('path', 'names'), [row for row in ROWS if 'transformers' not in row[0]])
def test_the_installed_package_has_the_listed_names(path, names):
    if find_spec(package := re.split('[.:]', path)[0]) is None:
        pytest.skip(f'needs {package}')
    compat.apply()
    owner = resolve_name(path)
    for name in names.split():
        assert has_name(owner, name), name
        if name not in dir(owner):
            bases = [b for b in owner.__mro__ if b.__module__.startswith(package)]
            assignment = rf"self\.{name}\b[^=\n]*= |__setattr__\('{name}'|__dict__\['{name}'\] ="
            assert re.search(assignment, ''.join(map(inspect.getsource, bases))), name


def test_transformers_trainer_calls_the_methods_that_the_mixin_overrides():
    # mmpretrain can't be imported beside transformers, so this only reads the source.
    spec = PathFinder.find_spec('transformers', [str(Path(sys.prefix, 'apart')), *sys.path])
    if spec is None:
        pytest.skip('needs transformers')
    source = Path(spec.origin).with_name('trainer.py').read_text('utf-8')
    for name in PRIVATE_NAMES['PlannedTrainerMixin']['transformers:Trainer'].split():
        assert f'def {name}(' in source and f'self.{name}(' in source


def test_the_runner_reads_its_rank_and_seed_from_where_an_inspection_sets_them():
    assert 'return self._rank' in inspect.getsource(Runner.rank.fget)
    assert 'return self._seed' in inspect.getsource(Runner.seed.fget)


@pytest.fixture
def unchecked():
    private_names._require.cache_clear()
    yield
    private_names._require.cache_clear()


def test_a_run_stops_if_an_override_would_never_be_called(tmp_path, monkeypatch, unchecked):
    for method in ('_publish_model', 'after_train'):  # The second calls the first.
        monkeypatch.delattr(CheckpointHook, method)
    words = f'"checkpoints" needs .* _publish_model of .*, which mmengine {mmengine.__version__} '
    with pytest.raises(InputError, match=words):
        launcher.train(toy_config(tmp_path))


def test_a_hosts_class_is_checked_only_if_the_run_uses_it(monkeypatch, unchecked):
    monkeypatch.setitem(sys.modules, 'mmpose', type('Package', (), {'__version__': '9.9'}))
    edited = type('CombinedDataset', (), {'__module__': 'mmpose.datasets.wrappers'})
    require_private_names('reading datasets', [])
    with pytest.raises(InputError, match='_lens of .*CombinedDataset, which mmpose 9.9 '):
        require_private_names('reading datasets', type('Subclass', (edited,), {})())


def test_a_missing_name_is_found_in_a_class_whose_methods_wrap_c_functions():
    assert has_name(torch.Tensor, '_version') and not has_name(torch.Tensor, '_no_such_name')
