import logging
from pathlib import Path

from trainers.system.console import transcript


def test_lines_that_were_held_back_are_written_as_soon_as_the_file_is_named():
    with transcript() as lines:
        logging.getLogger("trainers").debug("Before the run had a folder.")
        lines.write_to(file := Path("train.log"))
        assert "Before the run had a folder." in file.read_text()
