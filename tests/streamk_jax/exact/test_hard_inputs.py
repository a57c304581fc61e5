"""Small inputs that broke other split-K kernels, each with the fault that did it."""

import numpy as np
import pytest

from streamk_jax import FUSED_KERNEL, KERNEL, Tiling


def split(partials, dtype, **options):
    """Inputs and a tiling with one slice for each of these partials."""
    a = np.zeros((1, 16 * len(partials)), dtype)
    a[0, ::16] = partials
    return {"a": a, "b": np.ones(a.shape[::-1], dtype), **options}, slices(len(partials), 16)


def slices(cores, length):
    return Tiling(cores, 16, 16, 16, length, 16)


ONES = {"a": np.ones((1, 48), "f2"), "b": np.ones((48, 1), "f2")}
BIASED = split([3, -2], "f4", bias=np.float32([1]), negative_slope=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "call", "right", "fault", "wrong"),
    [
        (KERNEL, split([2048, 1, 1, 1, 1], "f2"), 2052, "sum_in_output_type", 2048),
        (KERNEL, split([2**24, 1, -(2**24)], "f4"), 0, "sum_reversed", 1),
        (KERNEL, split([1, 2, 4], "f4"), 7, "middle_partials_missed", 5),
        (KERNEL, (ONES, slices(4, 16)), 48, "empty_slice_runs", 64),
        (KERNEL, (ONES, slices(4, 12)), 48, "empty_slice_runs", 48),
        (FUSED_KERNEL, BIASED, 2, "activation_on_partials", np.float32(3.98)),
        (FUSED_KERNEL, BIASED, 2, "bias_in_every_partial", 3),
    ],
    ids=["K1", "K2", "K3", "K4", "K4 in slices of 12", "K5 activation", "K5 bias"],
)
def test_the_right_answer_and_the_usual_wrong_one(kernel, call, right, fault, wrong):
    inputs, tiling = call
    assert kernel.reference(**inputs, tiling=tiling).item() == right
    assert kernel.faults[fault].outputs(inputs, tiling=tiling)[kernel.outputs[0]].item() == wrong
