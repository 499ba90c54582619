"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest

import torch_tiled
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, namespace = repr(torch_tiled.config()), {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert repr(torch_tiled.config()) == settings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_is_listed():
    listed = (ROOT / "docs/settings.md").read_text()
    names = [*torch_tiled.__all__, *(f"quant.{name}" for name in torch_tiled.quant.__all__)]
    assert [name for name in names if f"`{name}`" not in listed] == ["quant"]


def test_the_list_of_guarded_ops_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "list_ops.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/list_ops.py"
