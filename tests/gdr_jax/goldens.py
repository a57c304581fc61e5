"""The kernel's own results, from its source run on a CPU (see tests/data/README.md)."""

from tests.datasets import load_arrays

GOLDEN_CASES = (
    "fast_dk128",
    "stages_dk128",
    "tail_dk96",
    "varlen_dk80",
    "gqa_dk64",
    "no_g_dk63",
    "strong_dk128",
    "wide_dk256",
)
BUG_CASES = ("bug_cast", "bug_scratch", "bug_row_overrun", "bug_stale_upper")
ARGUMENTS = ("query", "key", "value", "beta", "initial_state", "actual_seq_lengths", "g", "scale")


def load_golden(name):
    """The reference's arguments, and the other arrays. Skips the test if the case is absent."""
    arrays = load_arrays(f"gdr/{name}.npz")
    inputs = {argument: arrays.pop(argument) for argument in ARGUMENTS if argument in arrays}
    return inputs, arrays
