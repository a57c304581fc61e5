"""Each notebook runs, and its two files hold the same cells."""

from unittest import SkipTest

import jupytext
import nbformat
import pytest

from notebooks.run import FOLDER, SOURCES, execute, started_kernel

each_notebook = pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)


def assert_is_a_finished_study(notebook):
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    conclusion = code[-1].outputs[0].text
    assert not {"nan", "inf"} & set(conclusion.replace(",", " ").split())


@each_notebook
def test_the_saved_notebook_is_its_source_executed(source):
    saved = nbformat.read(source.with_suffix(".ipynb"), as_version=4)
    cells = [[(x.cell_type, x.source) for x in n.cells] for n in (saved, jupytext.read(source))]
    assert cells[0] == cells[1], f"run: python notebooks/run.py {source.stem}"
    assert_is_a_finished_study(saved)


@pytest.fixture(scope="module")
def client():
    with started_kernel() as client:
        yield client


@pytest.mark.slow
@each_notebook
def test_it_runs(client, source):
    assert_is_a_finished_study(execute(client, source))


@pytest.mark.slow
def test_the_pretrained_model_is_skipped_with_a_reason_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    skipped = pytest.raises(SkipTest, match="distilgpt2 could not be downloaded")
    with started_kernel() as client, skipped:
        execute(client, FOLDER / "09_pretrained_model.py")
