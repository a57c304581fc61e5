"""Follows the tutorial as a reader would: saves its source, edits it, and runs its commands."""

import re
import shlex
from pathlib import Path

import pytest

from npu_model.cli import main
from tests.datasets import ROOT


def side_of(diff, signs):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in signs)


@pytest.mark.slow
def test_each_step_gives_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/kernels/tutorial.md").read_text()
    source, namespace, codes = Path("silu.asc"), {}, []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "cpp":
            source.write_text(block)
        elif language == "diff":
            source.write_text(
                source.read_text().replace(side_of(block, " -"), side_of(block, " +"))
            )
        elif language == "py":
            exec(block, namespace)
        elif language == "sh":
            codes.append(main(shlex.split(block.replace("\\\n", ""))[1:]))
            printed = capsys.readouterr().out
        else:
            assert [line for line in block.splitlines() if line not in printed] == []
    assert codes == [1, 0, 1]
