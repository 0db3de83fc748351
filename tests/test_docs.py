"""The manual's examples run, its links lead somewhere, and its API page is current."""

import re
import shutil
from pathlib import Path

import pytest

from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def extract_examples(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", [name for name in PAGES if extract_examples(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in extract_examples(name):
        exec(compile(example, name, "exec"), namespace)
    assert any("nearkin" in example for example in extract_examples(name))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def list_anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_anchors_lead_to_headings(name):
    page = PAGES[name]
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text("utf-8"))
    broken_links = [
        f"{path}#{anchor}"
        for path, anchor in links
        if anchor not in list_anchors(page.parent / (path or name))
    ]
    assert broken_links == []


def test_the_api_page_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.build(), "run python -m docs.build_api"
