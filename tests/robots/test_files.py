"""Files past their limit, and folders that appear whole."""

import os
from pathlib import Path

import pytest

from robots import UserError
from robots.files import draft_of, new_folder, read_json, write_bytes


def test_a_file_past_its_limit_is_refused_unread():
    Path("vast.json").touch()
    os.truncate("vast.json", 2**40)
    with pytest.raises(UserError, match="is over 1,024 MiB"):
        read_json(Path("vast.json"))


@pytest.mark.parametrize("name", ["out", "[a] *", "実" * 85])
def test_the_draft_of_a_killed_process_is_removed_and_that_of_a_living_one_is_not(name, caplog):
    path = Path("to", name)
    write_bytes(draft_of(path) / "half", b"")
    write_bytes(other := draft_of(Path("to/other")) / "half", b"")
    with pytest.raises(OSError, match="not empty"), new_folder(path) as first, new_folder(path) as second:  # noqa: PT012
        assert set(Path("to").iterdir()) == {first, second, other.parent}
        (second / "whole").touch()
    assert f"{first} is an unfinished" in caplog.text
    assert set(Path("to").iterdir()) == {path, other.parent}
