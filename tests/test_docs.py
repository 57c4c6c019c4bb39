"""The Python blocks of the docs, and the examples in docstrings, run as they stand."""

import ast
import doctest
import re
from pathlib import Path

import pytest
import torch

import attn_vlad as av

from .commands import cli as cli
from .photos import write_photos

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


def test_the_commands_of_the_hloc_guide_write_the_names_that_it_shows(cli, tmp_path, model_folder):
    write_photos(tmp_path / "images/db", range(3))
    write_photos(tmp_path / "images/query", [7])
    index, *others = re.findall(r"^attn-vlad (.*)", (ROOT / "docs/hloc.md").read_text("utf-8"), re.MULTILINE)
    cli([*index.split(), "--model", str(model_folder)])
    for command in others:
        cli(command)
    assert "db/001.png db/002.png" in Path("pairs-db.txt").read_text("utf-8").splitlines()
    assert "query/007.png db/002.png" in Path("pairs-query.txt").read_text("utf-8").splitlines()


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


def test_every_public_name_is_in_the_api_reference_and_has_an_example():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(av.__all__) <= set(listed)
    lacking = {name for name in av.__all__ if callable(item := getattr(av, name)) and ">>>" not in item.__doc__}
    assert lacking <= {"video_frames"}  # It needs a video file.


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_a_docstring_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {"av": av, "torch": torch}, name, None, None)
    report = []
    assert doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed == 0, "".join(report)
