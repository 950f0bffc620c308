"""Every link of the manual leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_repeats_the_measured_speeds():
    rows = re.findall(r"^\| [^|]+ \|((?: \d\.\d\d \|){7})$", (ROOT / "README.md").read_text(), re.MULTILINE)
    measured = (ROOT / "docs" / "performance.md").read_text()
    assert rows and [row for row in rows if f"| ORT |{row}" not in measured] == []
