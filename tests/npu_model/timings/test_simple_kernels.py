"""The small programs that stand for a table's vector operators compute those operators."""

import ml_dtypes
import numpy as np
import pytest

from npu_model import Measurement, check, execute, get_chip
from npu_model.timings.measurement import type_of
from npu_model.timings.simple_kernels import program_for

CHIP = get_chip("910B3", cube_cores=2, ub_bytes=65536)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dtype", "out_dtype", "shapes", "params"),
    [
        ("add", "f16", "f16", [[50, 333], [50, 333]], {}),
        ("add", "bf16", "bf16", [[50, 333], [333]], {}),
        ("mul", "bf16", "bf16", [[50, 1], [50, 333]], {}),
        ("mul", "f16", "f16", [[3, 9000], [3, 1]], {}),
        ("add", "f32", "f32", [[3, 9000], [9000]], {"buffers": 1}),
        ("mul", "f16", "f16", [[300, 80], [300, 1]], {}),
        ("add", "f32", "f32", [[300, 80], [80]], {}),
        ("mul", "f32", "f32", [[200, 59], [200, 1]], {}),
        ("add", "bf16", "bf16", [[2000, 3], [3]], {}),
        ("add", "f16", "f16", [[40], [40]], {"scalar_loop": 1}),
        ("cast", "f32", "bf16", [[50, 333]], {}),
        ("relu", "f32", "f32", [[50, 333]], {"tile_elems": 512}),
    ],
)
def test_each_operator_and_broadcast(op, dtype, out_dtype, shapes, params):
    row = Measurement(
        op=op, dtype=dtype, out_dtype=out_dtype, shape={"inputs": shapes}, params=params
    )
    program = program_for(row, CHIP)
    narrow = {"bfloat16": ml_dtypes.bfloat16}
    given, wanted = (narrow.get(type_of(name), type_of(name)) for name in (dtype, out_dtype))
    rng = np.random.default_rng(0)
    arrays = sorted(
        (rng.normal(size=shape).astype(given) for shape in shapes), key=lambda x: -x.size
    )
    x, other = (array.astype(np.float32) for array in (arrays[0], arrays[-1]))
    expected = {"add": x + other, "mul": x * other, "cast": x, "relu": np.maximum(x, 0)}[op]
    inputs = {"x": arrays[0].ravel(), "other": arrays[-1].ravel()[: other.size * (len(shapes) - 1)]}
    for table in (buffer for buffer in program.recording.buffers if buffer.name == "offsets"):
        place = np.divmod(np.arange(table.shape[0]), x.shape[1])[other.ndim == 1]
        inputs["offsets"] = np.uint32(place * (2 if dtype == "f16" else 4))
    np.testing.assert_array_equal(execute(program, inputs)["y"], expected.astype(wanted).ravel())
    assert check(program) == []
