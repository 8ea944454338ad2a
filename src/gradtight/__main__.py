"""`python -m gradtight`, which is how torchrun starts the recipes."""

import sys

from gradtight.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
