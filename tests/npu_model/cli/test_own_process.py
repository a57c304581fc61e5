"""The command as a process of its own, in which `replay` forks for its error budget."""

import json
import os
import subprocess
import sys

import pytest

from tests.datasets import ROOT


def in_a_process(*arguments):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(ROOT / ".jax_cache")}
    command = [sys.executable, "-m", "npu_model", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)


@pytest.mark.parametrize(
    "kernel",
    ["matmul-leaky-relu", *(pytest.param(k, marks=pytest.mark.slow) for k in ("gdr", "softmax"))],
)
def test_the_report_is_that_of_one_process_and_nothing_warns(run_json, kernel):
    done = in_a_process("replay", kernel, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == run_json(f"replay {kernel}")


def test_bad_input_after_the_fork_is_still_one_line():
    done = in_a_process("replay", "matmul", "--tiling", "single_core_k=16")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
