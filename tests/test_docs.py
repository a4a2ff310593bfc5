import re
from pathlib import Path

import pytest

from tests.support.ranks import run_alone

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]


def examples(page):
    """A block fenced as `python` runs as it stands. One fenced as `py` is a fragment."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    for library in re.findall(
        r"^(?:from|import) (accelerate|torchdata|transformers)", page.read_text(), re.M
    ):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)

    def run():
        scope = {"__name__": "__main__"}
        for example in examples(page):
            exec(compile(example, page.name, "exec"), scope)

    run_alone(run)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
