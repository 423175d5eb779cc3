"""Every Python block of the manual runs, with the blocks above it, and prints what is shown."""

import re
import textwrap
from pathlib import Path

import pytest
from matplotlib import pyplot

from rieszreg.estimand.registry import REGISTRY

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^```\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_blocks(text):
    """Each block, padded so that a traceback gives its line on the page."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in FENCE.finditer(text)
    ]


@pytest.fixture
def fresh_session(tmp_path, monkeypatch):
    """Leave no files, figures or registered functionals behind."""
    monkeypatch.chdir(tmp_path)
    registered = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(registered)
    pyplot.close("all")


def test_blocks_are_found_with_their_line_numbers():
    page = "Text\n```sh\nls\n```\n```python\na = 1\n```\n- Item\n\n  ```python\n  b = 2\n  ```\n"
    assert python_blocks(page) == ["\n" * 5 + "a = 1\n", "\n" * 10 + "b = 2\n"]


@pytest.mark.usefixtures("fresh_session")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_prints_what_it_shows(page, capsys):
    names, text = {"__name__": "__main__"}, page.read_text(encoding="utf-8")
    for block in python_blocks(text):
        exec(compile(block, page, "exec"), names)
    printed = " ".join(capsys.readouterr().out.split())
    shown = [line for output in OUTPUT.findall(text) for line in output.splitlines()]
    assert [line for line in shown if " ".join(line.split()) not in printed] == []
