"""The core and the source line that wrote a wrong value."""

import numpy as np
import pytest

from npu_model import ascendc, diagnose, execute
from npu_model.tile import Builder

X = np.random.default_rng(0).standard_normal((4, 64), np.float32)


def doubled(x):
    return x * 2


def program(*rows):
    """Core i doubles `rows[i]`, but core 2 triples it."""
    b = Builder("310P3")
    x, y = b.input("x", X.shape, "float32"), b.output("y", X.shape, "float32")
    tile = b.buffer("tile", 64, "float32")
    for core, row in enumerate(rows):
        with b.core(core):
            b.data_copy(tile, x[64 * row], 64)
            b.muls(tile, tile, 3.0 if core == 2 else 2.0, 64)
            b.data_copy(y[64 * row], tile, 64)
    return b.finish()


def test_a_program_names_the_core_the_copy_and_the_call_before_it():
    made = program(3, 0, 1, 2)
    found = diagnose(doubled, {"x": X}, execute(made, {"x": X}), program=made)
    line = f"diagnosis/test_writers.py:{program.__code__.co_firstlineno + 8}"
    assert found.writer["source"] == {"call": "muls", "line": line}
    assert (found.place["row"], found.writer["core"]) == (1, "core 2")
    assert "written by core 2, with data_copy at diagnosis/test_writers.py" in found.summary


def test_a_value_that_no_core_or_two_cores_wrote():
    y = X * 2
    y[3] = 0
    found = diagnose(doubled, {"x": X}, y, program=program(0, 1))
    assert "No call wrote that value of y." in found.summary
    found = diagnose(doubled, {"x": X}, y, program=program(3, 3))
    assert (found.writer["core"], found.writer["other_cores"]) == ("core 0", ["core 1"])
    with pytest.raises(ValueError, match=r"an output of 64 values for out; .* has y \(256\)"):
        diagnose(doubled, {"x": X[0]}, y[3], program=program(0))
    with pytest.raises(TypeError, match="program must come from"):
        diagnose(doubled, {"x": X}, y, program="kernel.cpp")


SOURCE = """#include "kernel_operator.h"
using namespace AscendC;
__global__ __vector__ void twice(GM_ADDR x, GM_ADDR z) {
    GlobalTensor<float> from, to;
    from.SetGlobalBuffer((__gm__ float*)x + GetBlockIdx() * 64);
    to.SetGlobalBuffer((__gm__ float*)z + GetBlockIdx() * 64);
    auto row = LocalMemAllocator<Hardware::UB>().Alloc<float>(64);
    DataCopy(row, from, 64);
    PipeBarrier<PIPE_ALL>();
    Muls(row, row, 2.0f, 64);
    if (GetBlockIdx() == 3) Adds(row[32], row[32], 1.0f, 8);
    PipeBarrier<PIPE_ALL>();
    DataCopy(to, row, 64);
}
"""


@pytest.mark.slow
def test_a_launch_is_a_dump_and_names_the_authors_lines(tmp_path):
    (tmp_path / "twice.cpp").write_text(SOURCE)
    arguments = {"x": X, "z": ascendc.empty(256, "float32")}
    launch = ascendc.load(tmp_path / "twice.cpp").launch(arguments, block_dim=4)
    assert diagnose(doubled, {"x": X}, launch).summary.splitlines()[:4] == [
        "Bug: out first goes wrong at [3, 32]: row 3, column 32.",
        "All wrong places: row 3; column 32-39.",
        "It was written by vector core 3, with DataCopy at twice.cpp:13.",
        "That call copied the result of Adds at twice.cpp:11.",
    ]
    with pytest.raises(ValueError, match=r"an output like out \[64\]; got z \[256\]"):
        diagnose(doubled, {"x": X[0]}, launch)
