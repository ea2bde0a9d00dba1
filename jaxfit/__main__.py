"""`python -m jaxfit`."""

import sys

from jaxfit.cli import main

if __name__ == "__main__":
    sys.exit(main())
