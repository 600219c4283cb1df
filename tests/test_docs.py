"""The examples in the README, the manual and the docstrings run, and the API page is complete."""

import doctest
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import jaxdp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
    if "import gymnasium" in text:
        pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    variables, was_x64 = {}, jax.config.jax_enable_x64
    try:
        for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
            exec(compile(block, page.name, "exec"), variables)
    finally:
        jax.config.update("jax_enable_x64", was_x64)
        plt.close("all")


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in jaxdp.__all__ if not re.search(rf"`(jaxdp\.)?{name}\b", text)] == []


def test_docstrings():
    finder, runner = doctest.DocTestFinder(recurse=False), doctest.DocTestRunner()
    for name in jaxdp.__all__:
        for example in finder.find(getattr(jaxdp, name), name, globs={"jaxdp": jaxdp}):
            runner.run(example)
    assert runner.tries > 0 and runner.failures == 0
