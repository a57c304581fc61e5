"""The kernel's own results, from its source run on a CPU (see tests/data/README.md)."""

import pytest

from tests.datasets import load_arrays

IN_TESTS_DATA = ("tail_dk96", "no_g_dk63", "strong_dk128")
GOLDEN_CASES = (
    *IN_TESTS_DATA,
    "fast_dk128",
    "stages_dk128",
    "varlen_dk80",
    "gqa_dk64",
    "wide_dk256",
)
BUG_CASES = ("bug_cast", "bug_scratch", "bug_row_overrun", "bug_stale_upper")
ARGUMENTS = ("query", "key", "value", "beta", "initial_state", "actual_seq_lengths", "g", "scale")


def slow_unless(quick, names=GOLDEN_CASES):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def load_golden(name):
    """The reference's arguments, and the other arrays. Skips the test if the case is absent."""
    arrays = load_arrays(f"gdr/{name}.npz")
    inputs = {argument: arrays.pop(argument) for argument in ARGUMENTS if argument in arrays}
    return inputs, arrays
