"""The example of AddRmsNorm with dynamic int8 quantisation."""

import numpy as np
import pytest

from examples import add_rms_norm_quant as example
from npu_model import check, estimate, execute


@pytest.mark.parametrize(
    "chip", ["910B3", *(pytest.param(chip, marks=pytest.mark.slow) for chip in ("310P3", "950PR"))]
)
def test_it_equals_numpy_and_has_no_hazard(chip):
    inputs = example.normal_inputs(16, 160)
    inputs["x2"][3] = -inputs["x1"][3]
    program = example.build_program(16, 160, chip=chip)
    found, (x, unrounded, scale) = execute(program, inputs), example.definition(**inputs)
    np.testing.assert_array_equal(found["x"], x.astype(np.float16))
    # A few float32 roundings, of 6e-8 each, come before the scale and the rounding to int8.
    np.testing.assert_allclose(found["scale"], scale, rtol=1e-6)
    assert np.abs(np.asarray(found["y"]) - unrounded).max() <= 0.5 + 127e-6
    assert [str(hazard) for hazard in check(program)] == []


def test_rows_take_little_longer_until_the_cores_are_full():
    one, every, twice = (
        estimate(example.build_program(8 * groups, 1024, chip="310P3")).time_us
        for groups in (1, 8, 16)
    )
    assert every - one < twice - every


def test_a_shape_that_it_cannot_split_is_refused():
    with pytest.raises(ValueError, match="multiple of 8"):
        example.build_program(12, 64, chip="910B3")
