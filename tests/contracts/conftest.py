from pathlib import Path

import pytest

import registry
from tests.contracts.kinds import CONFIGS
from tests.extensions import lab


@pytest.fixture(scope="module")
def lab_folder(tmp_path_factory):
    with lab.inside(lab.write(tmp_path_factory.mktemp("lab"), *CONFIGS)) as folder:
        lab.record_docking(10)
        yield folder


@pytest.fixture(autouse=True)
def in_the_lab(lab_folder, scratch_home, monkeypatch):
    """The lab's kinds are registered, and its recordings are in the test's own folder."""
    with monkeypatch.context() as patch:
        patch.chdir(lab_folder)
        registry.names()
    Path("recordings").symlink_to(lab_folder / "recordings")
