"""The W8A8 matmul of `examples/`: executed, checked and timed."""

import runpy

import numpy as np
import pytest

from npu_model import check, estimate, get_chip
from tests.datasets import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "w8a8_matmul.py"))


@pytest.mark.parametrize(
    ("chip", "shape"),
    [
        (get_chip("910B3", cube_cores=2), (257, 144, 300)),
        pytest.param("950PR", (200, 272, 33), marks=pytest.mark.slow),
    ],
)
def test_it_equals_numpy_and_has_no_hazard(chip, shape):
    program, layer = EXAMPLE["build_program"](*shape, chip=chip), EXAMPLE["random_layer"](*shape)
    result = EXAMPLE["run"](program, layer)
    np.testing.assert_array_equal(result, EXAMPLE["reference"](**layer))
    exact = (layer["x"].astype(float) @ layer["weights"].T + layer["bias"]) * layer["scales"]
    np.testing.assert_allclose(result, exact, rtol=2**-9, atol=2**-24)
    assert not check(program)


def test_its_time_is_no_less_than_the_cubes_peak_allows():
    program = EXAMPLE["build_program"](1024, 2560, 2048)
    cycles = (1024 // 16) * (2560 // 16) * (2048 // 32) / program.chip.cube_cores
    assert 1 < estimate(program).time_us / (cycles / program.chip.clock_mhz) < 5
