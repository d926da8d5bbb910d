"""Rules for what the package's modules may import and read."""

import re
import subprocess
import sys
from pathlib import Path

import mmbatch
from tests.harness.configs import toy_config
from tests.harness.in_process import train
from tests.harness.processes import environment

PACKAGE = Path(mmbatch.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text('utf-8')
    for path in PACKAGE.rglob('*.py')
    if '.mim' not in path.parts
}


def test_two_modules_read_the_call_stack_and_four_read_an_errors_traceback():
    reading = re.compile(r'currentframe|_getframe|walk_tb|extract_tb|walk_stack|inspect\.stack')
    assert {name for name, source in SOURCES.items() if reading.search(source)} == {
        'hosts/call_stack.py',
        'loading/stuck_reads.py',
        'engine/launch/config.py',
        'engine/launch/errors.py',
        'loading/damaged_files.py',
        'storage/file_reading.py',
    }
    assert not [
        name for name, source in SOURCES.items() if re.search('(import|from) unittest', source)
    ]


def test_no_module_imports_the_one_that_reads_the_call_stack():
    importing = [name for name, source in SOURCES.items() if 'mmbatch.hosts.call_stack' in source]
    assert importing == ['context.py']


def test_a_run_under_the_launcher_never_reads_the_call_stack(tmp_path, monkeypatch):
    monkeypatch.delattr('mmbatch.hosts.call_stack._frames')
    config = toy_config(tmp_path)
    config.train_dataloader.sampler.batch_size = None
    runner = train(config, launched=True)
    assert (runner.iter, runner.train_dataloader.sampler.seed) == (15, 7)


def test_the_hosts_tables_and_compat_import_no_heavy_package():
    """``mmbatch doctor`` imports them, and must run where torch is missing or broken."""
    program = """
import sys, mmbatch.compat, mmbatch.hosts.private_names
print({'torch', 'numpy', 'mmengine'} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, '-c', program], env=environment(), text=True)
    assert printed.strip() == 'set()'
