import contextlib
from pathlib import Path

import pytest

from tests.extensions import lab


@pytest.fixture
def repository(tmp_path):
    """A function that fills the test's folder with the named config files, and `extra` code as one more."""

    def enter(*configs, extra=""):
        Path("extra.py").write_text(f"import attrs\nimport registry\n{extra}")
        stack.enter_context(lab.inside(lab.write(tmp_path, *configs, "extra.py")))

    with contextlib.ExitStack() as stack:
        yield enter


@pytest.fixture
def dock(repository):
    """The example lab, with a few episodes."""
    repository("docking.py")
    lab.record_docking(10)
