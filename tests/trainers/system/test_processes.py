import subprocess
import sys
from pathlib import Path

import psutil

from tests.helpers import have_ended, wait_until

PARENT = """
import os, sys, time
from trainers.system.processes import start_kept
kept = start_kept(["sh", "-c", "setsid sleep 600 & touch started; wait"], os.environ, sys.stderr)
time.sleep(600)
"""


def test_a_kept_program_and_its_children_end_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT]) as parent:
        try:
            wait_until(Path("started").exists)
            family = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(family) >= 3
    assert have_ended(family)
