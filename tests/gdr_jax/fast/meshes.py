"""Tests on eight simulated devices. JAX fixes the number at its start, so they get a process."""

import functools
import os
import re
import subprocess
import sys

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.datasets import ROOT

COLLECTIVES = ("all-gather", "all-to-all", "all-reduce", "reduce-scatter", "collective-permute")
LETTERS = dict.fromkeys(("q", "k", "v", "g", "beta", "d_out"), "bth") | {
    "initial_state": "bh", "d_state": "bh", "segment_ids": "bt", "scale": "", "cu_seqlens": "",
}  # fmt: skip


def on_eight_devices(test):
    @functools.wraps(test)
    def run(*arguments, **parameters):
        if jax.device_count() >= 8:
            return test(*arguments, **parameters)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        child = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", name],
            cwd=ROOT,
            env=os.environ
            | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
        )
        assert child.returncode == 0, child.stdout + child.stderr
        assert "1 passed" in child.stdout
        return None

    return run


def make_mesh(mode, **sizes):
    """A mesh whose axes are some of b, t and h, for rows, tokens and heads."""
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def spec(mesh, letters):
    return PartitionSpec(*(name if name in mesh.axis_names else None for name in letters))


def place(mesh, x, letters):
    return jax.device_put(x, NamedSharding(mesh, spec(mesh, letters)))


def place_case(mesh, case):
    return {name: place(mesh, x, LETTERS[name]) for name, x in case.items()}


def collectives(program):
    """The kind and the result shapes of each communication in a compiled program."""
    found = re.findall(rf"= (.*?) ({'|'.join(COLLECTIVES)})(?:-start)?\(", program.as_text())
    return {(kind, shape) for result, kind in found for shape in re.findall(r"\[(.*?)\]", result)}
