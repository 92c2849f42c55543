"""`python -m trainers.cli` is the same as `trainbook`."""

import sys

from trainers.cli import main

sys.exit(main())
