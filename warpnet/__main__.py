"""`python -m warpnet` is the `warpnet` command."""

import sys

from warpnet.cli import main

if __name__ == "__main__":
    sys.exit(main())
