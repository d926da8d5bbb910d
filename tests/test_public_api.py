"""Every public name has real types, and a docstring with an example that runs."""

import doctest
import inspect
import re
import subprocess
import sys
from pkgutil import resolve_name

import pytest

import mmbatch
from tests.harness import ROOT

#: The names that the manual shows outside the top level.
OTHERS = [
    'compat.apply',
    'demo.shapes.draw_shapes',
    'engine.labelling.find_images',
    'engine.labelling.label_images',
    'engine.launcher.build_runner',
    'engine.launcher.evaluate',
    'engine.launcher.load_config',
    'engine.launcher.train',
    'engine.teacher.Teacher',
    'ops.device_check.check_device',
    'ops.roi_align',
    'report.check.result.check',
    'report.step.batches_at',
    'report.summary.summarise',
]
every_name = pytest.mark.parametrize('name', [*mmbatch.__all__, *OTHERS])


def signature_of(name):
    found = resolve_name(f'mmbatch.{name}')
    signature = inspect.signature(found)
    arguments = list(signature.parameters.values())
    return found, arguments, signature.return_annotation


@every_name
def test_the_docstring_describes_each_argument_with_its_default(name):
    found, arguments, returns = signature_of(name)
    described = dict(
        re.findall(r'^    \**(\w+): (.*(?:\n        .*)*)', inspect.getdoc(found), re.MULTILINE)
    )
    for argument in arguments:
        assert argument.name in described
        if argument.default is not argument.empty:
            assert f'Default: ``{argument.default!r}``' in ' '.join(
                described[argument.name].split()
            )
    if inspect.isfunction(found) and returns not in (None, 'None'):
        assert re.search(r'^(Returns|Yields):', inspect.getdoc(found), re.MULTILINE)


@every_name
def test_each_argument_has_a_real_type(name):
    for argument in signature_of(name)[1]:
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            written = inspect.formatannotation(argument.annotation).strip("'")
            assert written not in ('object', 'Any', 'inspect._empty'), argument.name


@every_name
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(signature_of(name)[0])
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example)
    assert 'Example:' in text and attempted and not failed


def test_mypy_sees_every_name_and_refuses_a_misspelt_one(tmp_path):
    api = pytest.importorskip('mypy.api')
    lines = ['import mmbatch', *(f'reveal_type(mmbatch.{name})' for name in mmbatch.__all__)]
    lines += ['mmbatch.MultiSourceSampelr', "mmbatch.MultiSourceSampler([1], batch_size='8')"]
    (program := tmp_path / 'program.py').write_text('\n'.join(lines))
    options = ['--config-file', ROOT / 'pyproject.toml', '--cache-dir', ROOT / '.mypy_cache']
    output = api.run([*map(str, options), str(program), str(ROOT / 'mmbatch' / '__init__.py')])[0]
    revealed = re.findall(r'Revealed type is "(.*)"', output)
    assert len(revealed) == len(mmbatch.__all__)
    assert [kind for kind in revealed if not kind.startswith(('def ', 'Overload'))] == []
    assert re.findall(r'error: .*\[([\w-]+)\]', output) == ['attr-defined', 'arg-type']


def test_importing_the_package_imports_no_other():
    program = 'import sys, mmbatch; print({"torch", "numpy", "mmengine"} & set(sys.modules))'
    printed = subprocess.check_output([sys.executable, '-c', program], cwd=ROOT, text=True)
    assert printed.strip() == 'set()'
