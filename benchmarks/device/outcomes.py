"""Runs the device's tests, and adds a row for each to the page that the command line names."""

import os
import sys
from pathlib import Path
from typing import TextIO

import pytest

TESTS = Path(__file__).parents[2] / 'tests' / 'device'


class Rows:
    def __init__(self, page: TextIO) -> None:
        self.page = page

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != 'call':
            return
        if report.skipped:
            result = f'skipped: {report.longrepr[2].removeprefix("Skipped: ")}'
        elif report.failed:
            lines = [line[1:] for line in report.longreprtext.splitlines() if line.startswith('E ')]
            result = f'**failed**: {"".join(lines[:1]).strip():.200}'
        else:
            result = '; '.join(['passed', *(f'{k} {v}' for k, v in report.user_properties)])
        name = report.nodeid.rpartition('::test_')[2].replace('_', ' ').replace('[', ' [')
        print(f'| {name[0].upper()}{name[1:]} | {result.replace("|", "/")} |', file=self.page)


if __name__ == '__main__':
    # The machine's own plugins, and the suite's conftest, may need what is not here.
    os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'
    files = [str(TESTS / name) for name in ('test_device.py', 'check_resume.py')]
    with open(sys.argv[1], 'a', buffering=1, encoding='utf-8') as page:
        sys.exit(
            pytest.main([*files, '-v', '--noconftest', '-p', 'no:cacheprovider'], [Rows(page)])
        )
