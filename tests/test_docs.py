"""The Python blocks of the docs, and the examples in docstrings, run as they stand."""

import ast
import doctest
import re
from pathlib import Path

import pytest
import torch

import attn_vlad as av

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PAGES[page]), page, "exec"), {})


def docstrings_with_examples():
    """By dotted name. They are read from the source, so that collecting them imports nothing."""
    found = {}
    for file in sorted(ROOT.glob("attn_vlad/**/*.py")):
        source = file.read_text("utf-8")
        if ">>>" not in source:
            continue
        for top in ast.parse(source).body:
            for node in ast.walk(top):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and ">>>" in (ast.get_docstring(node) or ""):
                    name = top.name if node is top else f"{top.name}.{node.name}"
                    found[f"{file.stem}.{name}"] = ast.get_docstring(node)
    return found


DOCSTRINGS = docstrings_with_examples()


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_a_docstring_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {"av": av, "torch": torch}, name, None, None)
    report = []
    assert doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed == 0, "".join(report)
