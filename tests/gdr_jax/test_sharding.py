"""Tests on many devices. JAX fixes their number at its start, so these run in other processes."""

import os
import socket
import subprocess
import sys

import pytest

from tests.datasets import ROOT


@pytest.mark.parametrize(
    ("module", "marks"),
    [
        ("fast/sharded_calls.py", "not slow"),
        pytest.param("fast/sharded_calls.py", "slow", marks=pytest.mark.slow),
        pytest.param("nnx/sharded_layer.py", "slow", marks=pytest.mark.slow),
    ],
)
def test_on_eight_devices(module, marks):
    options = ["-q", "-m", marks, "-p", "no:cacheprovider"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "PYTEST_ADDOPTS": ""}
    child = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"tests/gdr_jax/{module}"],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
    assert " passed" in child.stdout


@pytest.mark.slow
def test_two_processes_share_a_sequence():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.gdr_jax.fast.one_of_two_processes", str(port)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert all("matched on 2 of 4 devices" in text for text in printed)
