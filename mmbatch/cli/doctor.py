"""Check the environment, and print the command that fixes each problem."""

import argparse

from mmbatch.cli._diagnosis import diagnose
from mmbatch.cli._pip import HOSTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'packages',
        nargs='*',
        metavar='PACKAGE',
        help=f'a host that you need, so that its absence counts as a problem: {", ".join(HOSTS)}',
    )
    parser.add_argument(
        '--device',
        help='compare the operators on this device with the CPU (default: the one training uses)',
    )


def run(args: argparse.Namespace) -> int:
    problems = 0
    for finding in diagnose(args.packages, args.device):
        print(f'{finding.status:<8} {finding.subject}: {finding.text}', flush=True)
        for command in finding.fix:
            print(f'{"":<8}   {command}')
        problems += finding.status == 'PROBLEM'
    print(f'\n{problems} to fix, in this order.' if problems else '\nNo problems found.')
    return 1 if problems else 0
