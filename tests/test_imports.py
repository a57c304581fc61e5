import graphlib
import subprocess
import sys

import grimp
import pytest

from tests.datasets import ROOT


@pytest.fixture(scope="module")
def graph():
    """Every import, those inside functions and under TYPE_CHECKING included."""
    return grimp.build_graph("npu_model", "gdr_jax", "softmax_jax", "streamk_jax", cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the circle.


def test_no_folders_import_each_other_in_a_circle(graph):
    folders = filter(graph.find_children, graph.modules)
    assert [link for folder in folders for link in graph.nominate_cycle_breakers(folder)] == []


def test_the_library_does_not_use_its_own_lazy_exports(graph):
    # The graph cannot see through them, so a circle could hide there.
    users = graph.find_modules_that_directly_import("npu_model")
    assert [module for module in users if module.startswith("npu_model.")] == []


def test_importing_sets_no_flag_and_makes_no_array():
    code = (
        "import jax, os; before = dict(jax.config.values), dict(os.environ)\n"
        "from npu_model.cli.job import KERNELS, load_kernel; [load_kernel(k) for k in KERNELS]\n"
        "from npu_model import *\n"
        "assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)\n"
        "assert not jax.live_arrays()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
