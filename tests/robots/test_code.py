import functools
import sys
from pathlib import Path

import pytest

from robots.code import InFile, digest

FILES = {
    "main.py": '''
import numpy as np
import kit.numbers
from kit import helper as aid
from kit.stars import *

OFFSET = 1
TABLE = {"a": 1}
TABLE["b"] = 2
TABLE.update(c=3)
value = "the module's, and not the function's"
_cache = []


class Base:
    def step(self):
        return 4


class Child(Base):
    """A docstring."""


def score(value: int, bonus=5) -> float:
    from kit.late import LATE

    _cache.append(value)
    return np.abs(value + OFFSET + TABLE["a"] + aid() + kit.numbers.USED + LATE + STARRED + Child().step() + bonus)


def other():
    return 6
''',
    "kit/__init__.py": "from .inner import helper\n",
    "kit/inner.py": "from . import numbers\n\ndef helper():\n    return numbers.DEEP\n\ndef idle():\n    return 7\n",
    "kit/numbers.py": "USED = 8\nDEEP = 9\nUNUSED = 10\nraise SystemExit('never run')\n",
    "kit/late.py": "LATE = 11\n",
    "kit/stars.py": "STARRED = 12\nDIM = 13\n",
}


def digest_after(folder, old="", new=""):
    assert old == "" or sum(old in text for text in FILES.values()) == 1
    for name, text in FILES.items():
        (file := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.replace(old, new) if old else text)
    return digest(InFile(Path(folder, "main.py").absolute(), "score"))


@pytest.mark.parametrize(
    "old",
    [
        "OFFSET = 1",
        '"a": 1',
        '"b"] = 2',
        "c=3",
        "return 4",
        "bonus=5",
        "USED = 8",
        "DEEP = 9",
        "LATE = 11",
        "STARRED = 12",
        "np.abs",
    ],
)
def test_an_edit_of_anything_that_a_function_uses_changes_its_digest(old):
    new = "np.sin" if old == "np.abs" else f"{old}0"
    assert digest_after("a") != digest_after("b", old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 6", "return 60"),
        ("return 7", "return 70"),
        ("UNUSED = 10", "UNUSED = 0"),
        ("DIM = 13", "DIM = 0"),
        ("the module's, and", "another, and"),
        ("A docstring.", "Another."),
        ("value: int, bonus=5) -> float:", "value, bonus = 5,):  # a comment\n"),
        ("import numpy as np", "import os\nimport numpy as np\n\n\nMORE = os.sep"),
    ],
)
def test_other_edits_and_another_folder_change_nothing(old, new):
    assert digest_after("a") == digest_after("b", old, new)


def test_the_digest_is_the_same_on_every_python():
    assert digest_after("a") == "5008c9ef1ed92cd9"


def test_code_without_a_file_goes_by_its_bytecode_and_its_present_constants(monkeypatch):
    def cell(text):
        names = vars(sys.modules["notebook"])
        exec(compile(text, "<cell>", "exec"), names)
        return digest(names["Scale"])

    monkeypatch.setitem(sys.modules, "notebook", type(sys)("notebook"))
    source = "class Scale:\n  def forward(self, x):\n    seen.append(x)\n    return helper(x)\n"
    first = cell(f"SCALE, seen = [1.0], []\ndef helper(x): return x * SCALE[0]\n{source}")
    assert cell(f"Scale().forward(1)\n# again\n{source}") == first
    assert len({first, cell("SCALE = [2.0]"), cell("def helper(x): return x / SCALE[0]")}) == 3


def scaled(factor, response):
    return factor * len(response)


def test_the_values_that_a_factory_or_a_partial_binds_count():
    def made(factor):
        return lambda response: factor * len(response)

    for make in (made, lambda factor: functools.partial(scaled, factor)):
        assert digest(make(1)) == digest(make(1)) != digest(make(2))
