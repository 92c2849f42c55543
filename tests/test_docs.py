"""The reference is current, and the links between the pages lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def outside_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", outside_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_is_current_and_is_made_without_a_framework():
    program = (
        "import runpy, sys; sys.modules.update(jax=None, ray=None, torch=None); "
        "runpy.run_path('scripts/reference.py', run_name='__main__')"
    )
    made = subprocess.check_output([sys.executable, "-X", "utf8", "-c", program], cwd=ROOT, encoding="utf-8")
    assert made == (ROOT / "docs/reference.md").read_text(encoding="utf-8"), "Run `just reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_its_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", outside_code_blocks(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
