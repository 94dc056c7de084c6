"""`python -m jaxsde`."""

import sys

from jaxsde.cli import program

sys.exit(program())
