"""Makes `python -m evalckpt` run the command."""

import sys

from evalckpt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
