"""`assert_within_rounding` on outputs of the vendor's gated delta rule kernel."""

import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from npu_model.compare import assert_within_rounding
from tests.datasets import load_arrays

pytestmark = pytest.mark.slow
INPUTS = ("query", "key", "value", "beta", "initial_state", "actual_seq_lengths", "g", "scale")


def run(name):
    arrays = load_arrays(f"gdr/{name}.npz")
    inputs = {key: arrays[key] for key in INPUTS if key in arrays}
    with jax.enable_x64():
        return arrays, inputs, np.asarray(KERNEL.definition(**inputs)[0])


@pytest.mark.parametrize(
    "name",
    [
        "fast_dk128",
        "gqa_dk64",
        "no_g_dk63",
        "stages_dk128",
        "strong_dk128",
        "tail_dk96",
        "varlen_dk80",
        "wide_dk256",
    ],
)
def test_either_mmad_rule_is_within_rounding_of_the_other(name):
    arrays, _, golden = run(name)
    stepped, serial = arrays["out"], arrays["out_serial"]
    outputs = (stepped, serial, golden.astype(np.float16))
    assert_within_rounding(outputs, (serial, stepped, stepped), (golden,) * 3)


@pytest.mark.parametrize("name", ["cast", "row_overrun", "scratch", "stale_upper"])
def test_the_kernels_real_bugs_are_not(name):
    arrays, inputs, golden = run(f"bug_{name}")
    with pytest.raises(AssertionError, match="not within rounding"):
        assert_within_rounding(arrays["out"], KERNEL.reference(**inputs)[0], golden)
