"""``mmbatch test``, as the script that mim and torchrun expect."""

import sys

from mmbatch.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
