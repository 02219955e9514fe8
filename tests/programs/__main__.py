"""Compares drawn programs with and without accelerate, on the default device.

python -m tests.programs --first 0 --count 5000 --jobs 16
"""

import sys

from ..fuzz import main
from .comparing import failure

if __name__ == "__main__":
    sys.exit(main(__doc__, failure, __package__))
