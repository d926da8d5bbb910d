"""The ``mmbatch`` command.

Each other module of this package whose name has no leading underscore is a command. It has
``add_arguments(parser)`` and ``run(args) -> int``, and its docstring is its help. Only the chosen
one is imported.
"""

import argparse
import ast
import errno
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import mmbatch
from mmbatch.errors import InputError
from mmbatch.patching import replaced
from mmbatch.terminal import echo, printable_logs


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        'mmbatch', description='Decides what goes into a training batch.'
    )
    parser.add_argument('--version', action='version', version=f'mmbatch {mmbatch.__version__}')
    subparsers = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name, text in _commands().items():
        subparser = subparsers.add_parser(name, help=text.partition('\n')[0], description=text)
        if argv[:1] == [name]:
            command = import_module(f'mmbatch.cli.{name}')
            command.add_arguments(subparser)
            # Unlike parse_args, this finds an optional CHECKPOINT that comes after an option.
            args = subparser.parse_intermixed_args(argv[1:], argparse.Namespace(command=name))
            break
    else:
        args = parser.parse_args(argv or ['--help'])
    try:
        # On a full disk, each line of the log would print a traceback.
        with replaced(logging, 'raiseExceptions', False), printable_logs():
            return command.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = _user_message(error)
        if message is None or os.environ.get('MMBATCH_TRACEBACK'):
            raise
        echo(f'mmbatch {args.command}: error: {message}', file=sys.stderr)
        return 1


def _commands() -> dict[str, str]:
    return {
        file.stem: ast.get_docstring(ast.parse(file.read_bytes())) or ''
        for file in sorted(Path(__file__).parent.glob('[a-z]*.py'))
        if file.stem != 'main'
    }


def _user_message(error: BaseException) -> str | None:
    """Return the message for the user if ``error`` is or wraps an InputError or a full disk."""
    if isinstance(error, InputError):
        # torch raises a worker's error again, with the worker's traceback as its message.
        return re.split(r'^mmbatch\.[\w.]+Error: ', str(error), flags=re.MULTILINE)[-1].strip()
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"Can't write {error.filename or 'a file'}: {error.strerror}. Make room for it."
    inner = error.__cause__ or error.__context__
    if inner is not None and (error.__cause__ or str(inner) in str(error)):
        return _user_message(inner)
    return None
