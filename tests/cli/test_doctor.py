import subprocess
import sys
from importlib.util import find_spec

import pytest

from mmbatch.cli import _diagnosis
from mmbatch.cli.main import main
from tests.harness.configs import TOY_CONFIG
from tests.harness.processes import environment

BUILT_FOR_NUMPY_1 = (
    'numpy.dtype size changed, may indicate binary incompatibility. Expected 96 from C header, '
    'got 88 from PyObject'
)


def test_a_working_environment_has_no_problems(capsys):
    assert main(['doctor']) == 0
    output = capsys.readouterr().out
    assert 'PROBLEM' not in output
    assert 'torchvision' in output
    assert 'resize' in output.lower()


def test_a_host_that_is_asked_for_and_missing_gets_its_install_command(capsys):
    if find_spec('mmseg'):
        pytest.skip('needs an environment without mmsegmentation')
    assert main(['doctor', 'mmseg', '--device', 'nonsense']) == 1
    output = capsys.readouterr().out
    assert '-m pip install mmcv-lite==2.1.0 mmsegmentation' in output
    assert "nonsense: torch can't use this device" in output


@pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')
def test_where_mmpose_cannot_be_imported_the_samplers_work_and_doctor_has_the_fix(tmp_path):
    (tmp_path / 'xtcocotools').mkdir()
    (tmp_path / 'xtcocotools/__init__.py').write_text(f'raise ValueError({BUILT_FOR_NUMPY_1!r})')
    code = f"""
import mmbatch
from mmbatch.cli import _diagnosis
from mmbatch.cli.main import main
print(sorted(mmbatch.MultiSourceSampler(range(4), batch_size=2, seed=0)))
print('train:', main(['train', {str(TOY_CONFIG)!r}, '--cfg-options', 'default_scope=mmpose']))
del _diagnosis.HOSTS['mmpretrain'], _diagnosis.HOSTS['mmdet'], _diagnosis.HOSTS['timm']
print('doctor:', main(['doctor']))
"""
    done = subprocess.run(
        [sys.executable, '-c', code],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith('[0, 1, 2, 3]\n'), done.stderr
    assert 'train: 1' in done.stdout
    assert '`mmbatch doctor mmpose` prints the command' in done.stderr
    assert 'doctor: 1' in done.stdout
    assert 'the xtcocotools wheel was built for NumPy 1' in done.stdout
    assert '--no-binary xtcocotools xtcocotools' in done.stdout


@pytest.mark.parametrize(
    ('source', 'fix'),
    [
        (
            "raise ImportError('libGL.so.1: cannot open shared object file')",
            'opencv-python-headless',
        ),
        ("raise RuntimeError('operator torchvision::nms does not exist')", 'torchvision=='),
        ("assert 0, 'MMCV==2.2.0 is used but incompatible.'", 'mmcv-lite==2.1.0'),
        ("raise ImportError('mmcv/_ext.so: undefined symbol: _ZN2at')", 'uninstall -y mmcv'),
        ("raise RuntimeError('Failed to load the backend extension: torch_npu')", 'torch-npu'),
        ("__version__ = '1.13.1'", 'install newer'),
    ],
)
def test_a_broken_requirement_is_the_last_finding_and_has_its_fix(
    tmp_path, monkeypatch, source, fix
):
    (tmp_path / 'patient.py').write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_diagnosis, '_REQUIRED', {'patient': ((2, 1), ['install newer'])})
    *_, finding = _diagnosis.diagnose()
    sys.modules.pop('patient', None)
    assert (finding.status, finding.subject) == ('PROBLEM', 'patient')
    assert fix in '\n'.join(finding.fix)
