"""Runs the examples of the README and the docs."""

import re
import shlex
import sys

import pytest

from npu_model.cli import main
from tests import call_table
from tests.datasets import ROOT

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def pages_with(language):
    return [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] * (page.parent != ROOT))
        for page in PAGES
        if blocks(page, language)
    ]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    for example in "".join(blocks(page, "console")).split("$ npu-model ")[1:]:
        command, *shown = example.splitlines()
        assert main(shlex.split(command)) in (0, 1), command
        # Line numbers move with every edit of a program.
        printed = re.sub(r"\.py:\d+", ".py", capsys.readouterr().out).split()
        for line in shown:
            wanted = re.sub(r"\.py:\d+", ".py", line).split()
            assert line.strip() == "..." or " ".join(wanted) in " ".join(printed), line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / (path or page.name)).exists(), path
        assert not heading or heading in anchors(target), f"{path}#{heading}"


def test_the_table_of_calls_is_the_instruction_tables():
    assert call_table.PAGE.read_text(encoding="utf-8") == call_table.page(), (
        "python -m tests.call_table"
    )
