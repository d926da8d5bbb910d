"""``python -m mmbatch``."""

import sys

from mmbatch.cli.main import main

if __name__ == '__main__':
    sys.exit(main())
