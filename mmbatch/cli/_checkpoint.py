"""The arguments of commands that start from a trained classifier."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from mmbatch import compat

if TYPE_CHECKING:
    from mmbatch.engine.classifier.trained import Classifier


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    """Add CHECKPOINT and ``--config``, which ``read_classifier`` reads."""
    parser.add_argument('checkpoint', help='a TokenLabelClassifier from `mmbatch train`')
    parser.add_argument('--config', help='a config to use in place of the one in the checkpoint')


def read_classifier(args: argparse.Namespace) -> 'Classifier':
    from mmbatch.engine.classifier.trained import Classifier
    from mmbatch.engine.launch.config import load_config
    from mmbatch.engine.launch.errors import explain_errors

    compat.apply()
    # Standard output is for the command's result, and MMEngine logs there.
    with redirect_stdout(sys.stderr), explain_errors():
        config = load_config(args.config) if args.config else None
        classifier = Classifier.read(os.path.expanduser(args.checkpoint), config)
    for note in classifier.notes:
        print(f'Note: {note}', file=sys.stderr)
    return classifier
