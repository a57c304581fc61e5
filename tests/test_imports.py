import subprocess
import sys

from tests.datasets import ROOT


def test_importing_sets_no_flag_and_makes_no_array():
    code = (
        "import jax, os; before = dict(jax.config.values), dict(os.environ)\n"
        "from npu_model.cli.job import KERNELS, load_kernel; [load_kernel(k) for k in KERNELS]\n"
        "from npu_model import *\n"
        "assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)\n"
        "assert not jax.live_arrays()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
