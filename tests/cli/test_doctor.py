import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torchvision

from mmbatch.cli import doctor
from mmbatch.cli.main import main
from tests.harness.configs import TOY_CONFIG
from tests.harness.processes import environment

TORCHVISION = '--no-deps torchvision==' + re.match(r'\d+\.\d+', torchvision.__version__)[0]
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
    assert main(['doctor', 'mmaction', '--device', 'nonsense']) == 1
    output = capsys.readouterr().out
    assert '-m pip install mmcv-lite==2.1.0 mmaction2' in output
    assert "nonsense: torch can't use this device" in output


@pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')
def test_where_mmpose_cannot_be_imported_the_samplers_work_and_doctor_has_the_fix(tmp_path):
    (tmp_path / 'xtcocotools').mkdir()
    (tmp_path / 'xtcocotools/__init__.py').write_text(f'raise ValueError({BUILT_FOR_NUMPY_1!r})')
    code = f"""
import mmbatch
from mmbatch.cli import doctor
from mmbatch.cli.main import main
print(sorted(mmbatch.MultiSourceSampler(range(4), batch_size=2, seed=0)))
print('train:', main(['train', {str(TOY_CONFIG)!r}, '--cfg-options', 'default_scope=mmpose']))
for name in ('mmpretrain', 'mmdet', 'mmseg', 'timm'):
    del doctor.HOST_PACKAGES[name]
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
        ("raise RuntimeError('operator torchvision::nms does not exist')", TORCHVISION),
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
    monkeypatch.setattr(doctor, 'REQUIRED', {'patient': ((2, 1), ['install newer'])})
    *_, finding = doctor.diagnose()
    sys.modules.pop('patient', None)
    assert (finding.status, finding.subject) == ('PROBLEM', 'patient')
    assert fix in '\n'.join(finding.fix)


@pytest.fixture
def findings_with(tmp_path, monkeypatch):
    """What doctor finds first, where pip has installed these (name, version, module)."""

    def findings(*installed, device=None):
        for name, version, module in installed:
            folder = tmp_path / f'{name.replace("-", "_")}-{version}.dist-info'
            folder.mkdir()
            (folder / 'METADATA').write_text(f'Name: {name}\nVersion: {version}\n')
            (folder / 'RECORD').write_text(f'{module}/__init__.py,,\n{module}/version.py,,\n')
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delenv('ASCEND_HOME_PATH', raising=False)
        monkeypatch.setattr(doctor, 'REQUIRED', {'absent': ((), doctor.HOST_PACKAGES['mmdet'][1])})
        return {
            finding.subject: finding._replace(fix=[c.partition(' pip ')[2] for c in finding.fix])
            for finding in doctor.diagnose(device=device)
        }

    return findings


@pytest.mark.parametrize(
    ('module', 'other', 'kept', 'status'),
    [
        ('mmengine', ('mmengine', '0.10.7'), ('onedl-mmengine', '0.10.12'), 'PROBLEM'),
        ('mmdet', ('mmdet', '3.3.0'), ('onedl-mmdetection', '3.5.1'), 'PROBLEM'),
        ('mmcv', ('mmcv', '2.2.0'), ('mmcv-lite', '2.1.0'), 'PROBLEM'),
        ('mmcv', ('mmcv-full', '1.7.2'), ('mmcv', '2.1.0'), 'PROBLEM'),
        ('mmcv', ('mmcv', '2.1.0'), ('mmcv-lite', '2.1.0'), 'note'),
    ],
)
def test_two_owners_of_one_module_are_found_with_the_commands_that_leave_one(
    findings_with, module, other, kept, status
):
    finding = findings_with((*other, module), (*kept, module))[module]
    assert finding.status == status and ' '.join(other) in finding.text
    names = ' '.join(sorted([other[0], kept[0]]))
    fix = [f'uninstall -y {names}', f'install --no-deps {"==".join(kept)}']
    assert finding.fix == (fix if status == 'PROBLEM' else [])


def test_a_fork_in_a_folder_of_its_own_is_no_problem_and_gets_the_forks_of_hosts(findings_with):
    findings = findings_with(('onedl-mmengine', '0.10.12', 'mmengine'))
    assert not [finding for finding in findings.values() if 'onedl-mmengine' in finding.text]
    assert findings['absent'].fix == ['install onedl-mmcv onedl-mmdetection']


@pytest.mark.parametrize(
    ('installed', 'device', 'status'),
    [
        (None, None, 'note'),
        (None, 'npu:0', 'PROBLEM'),
        ('2.15.0.post1', None, 'PROBLEM'),
        ('2.7.1.post4', None, 'ok'),
    ],
)
def test_the_torch_npu_that_fits_is_named_and_its_command_keeps_torch(
    findings_with, installed, device, status
):
    npu = [('torch_npu', installed, 'torch_npu')] if installed else []
    finding = findings_with(('torch', '2.7.1+cpu', 'torch'), *npu, device=device)['torch-npu']
    assert finding.status == status and '2.7.1' in finding.text
    assert finding.fix == ["install torch==2.7.1 'torch-npu==2.7.1.*'"] * (status == 'PROBLEM')
