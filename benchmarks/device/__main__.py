"""Runs the check, and writes one page: ``python -m benchmarks.device FOLDER``.

Each part has a process and a time limit of its own, so that a crash or a hang still leaves a page.
A part adds its rows to the page as it goes.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from mmengine import __version__ as mmengine_version
from mmengine.device import get_device

#: Each part's module, its seconds, and the head of its table. Together they stay under 8 minutes.
PARTS = {
    'Tests': ('outcomes', 270, '| Test | Result |\n|---|---|'),
    'Speed': (
        'rows',
        170,
        'Results are compared first. Each time is a median in ms, until the device has finished.\n'
        '\n| Work | Peer | Its time | Ours | Ratio |\n|---|---|--:|--:|--:|',
    ),
}


def machine() -> str:
    device = get_device()
    if device == 'cpu':
        ran_on = '**the CPU**. torch finds no accelerator, so this page says nothing about one'
    else:
        name = getattr(getattr(torch, device), 'get_device_name', lambda: device)
        ran_on = f'**{name()}** (`{device}`)'
    return (
        f'Ran on {ran_on}.\nPython {platform.python_version()}, torch {torch.__version__}, '
        f'MMEngine {mmengine_version}; {torch.get_num_threads()} thread(s) on the host.'
    )


def run_part(module: str, seconds: int, page: Path, log: Path) -> str | None:
    """Returns what went wrong, if anything did."""
    command = [sys.executable, '-m', f'benchmarks.device.{module}', page]
    with log.open('a') as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f'stopped after {seconds} s'
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f'exit status {status}' if status else None


def main() -> int:
    parser = argparse.ArgumentParser(description='Check mmbatch on the device that training uses.')
    parser.add_argument('folder', type=Path, help='where results.md and log.txt are written')
    folder, start = parser.parse_args().folder, time.monotonic()
    page, log = folder / 'results.md', folder / 'log.txt'
    folder.mkdir(parents=True, exist_ok=True)
    log.write_text('')
    failures = []
    page.write_text('')
    with page.open('a', buffering=1, encoding='utf-8') as file:
        print(f'# Device check\n\n{machine()}', file=file)
        for title, (module, seconds, head) in PARTS.items():
            print(f'{title} on {get_device()}, for at most {seconds} s ...', flush=True)
            print(f'\n## {title}\n\n{head}', file=file)
            if failure := run_part(module, seconds, page, log):
                failures.append(f'{title.lower()} ({failure})')
        verdict = f'**Failed**: {", ".join(failures)}' if failures else '**Passed**'
        print(f'\n{verdict} on `{get_device()}`, in {time.monotonic() - start:.0f} s.', file=file)
    print(f'\n{page.read_text("utf-8")}\nThis page is {page}, and the full log is {log}.')
    return 1 if failures else 0


if __name__ == '__main__':
    sys.exit(main())
