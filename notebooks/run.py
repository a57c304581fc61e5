"""Executes the notebooks' .py files, and saves each with its outputs as the .ipynb beside it."""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path
from unittest import SkipTest

import jupytext
import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

from npu_model.files import atomic_writer

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("[0-9][0-9]_*.py"))
CELL_TIMEOUT_SECONDS = 900
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
# Compiled code goes too, or its memory mappings would add up to Linux's limit.
RESET = "import jax; jax.clear_caches()\n%reset -f"


@contextlib.contextmanager
def started_kernel():
    """One kernel serves many notebooks, since importing JAX is much of a short one's time."""
    with tempfile.TemporaryDirectory() as private:
        # Files in a private folder, so that the kernel opens no port.
        sockets = {"transport": "ipc", "ip": str(Path(private, "kernel"))}
        client = NotebookClient(
            nbformat.v4.new_notebook(),
            kernel_name=KERNEL["name"],
            timeout=CELL_TIMEOUT_SECONDS,
            config=Config({"KernelManager": sockets if os.name == "posix" else {}}),
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": FOLDER}},
        )
        with client.setup_kernel():
            yield client


def run_cells(client, notebook):
    client.nb = notebook
    client.reset_execution_trackers()
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index, execution_count=client.code_cells_executed + 1)


def execute(client, source):
    """The notebook with its outputs. Nothing in it tells one run or machine from another.

    A notebook that lacks something, such as a download, raises `SkipTest` with the reason.
    """
    notebook = jupytext.read(source)
    try:
        run_cells(client, notebook)
    except CellExecutionError as error:
        if error.ename == SkipTest.__name__:
            raise SkipTest(error.evalue) from None
        raise
    finally:
        run_cells(client, nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(RESET)]))
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {}
        if cell.cell_type == "code":
            # A finished sweep leaves its line of progress blank.
            cell.outputs = [x for x in cell.outputs if x.get("data") != {"text/plain": ""}]
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", nargs="*", help="how their names start, such as 02; default all")
    starts = parser.parse_args().starts or [""]
    for start in starts:
        if not any(source.name.startswith(start) for source in SOURCES):
            parser.error(f"no notebook's name starts with {start!r}")
    with started_kernel() as client:
        for source in (source for source in SOURCES if source.name.startswith(tuple(starts))):
            try:
                begun, notebook = time.monotonic(), execute(client, source)
            except SkipTest as reason:
                print(f"{source.stem}: skipped, because {reason}", flush=True)
                continue
            with atomic_writer(source.with_suffix(".ipynb")) as file:
                file.write(f"{nbformat.writes(notebook)}\n".encode())
            print(f"{source.stem}: {time.monotonic() - begun:.0f} s", flush=True)


if __name__ == "__main__":
    main()
