import math

import pytest

from npu_model import estimate, get_chip
from softmax_jax import Problem, build_program, default_tiling
from softmax_jax.tiling.host import library_tiling


def program_of(shape, chip="950PR", template="auto"):
    problem = Problem(shape, 1, "float16")
    return build_program(
        problem, chip=chip, tiling=default_tiling(problem, chip, template=template)
    )


def test_the_second_and_third_passes_hit_l2_while_the_tiles_in_use_fit_it():
    program = program_of((64, 2048, 2048))
    assert program.recording.buffers[0].size_bytes > 3 * program.chip.capacity("L2")
    roomy, cramped = estimate(program), estimate(program, chip=get_chip("950PR", l2_bytes=2**22))
    assert roomy.stage_l2_hit_rate == pytest.approx({"max": 0, "sum": 1, "output": 1}, abs=0.02)
    assert cramped.stage_l2_hit_rate["output"] < 0.05
    assert cramped.time_us > 1.1 * roomy.time_us


@pytest.mark.parametrize(
    ("shape", "template"),
    [
        ((1, 70001, 16), "ara_recompute"),
        ((900, 700, 40), "ara_recompute"),
        ((2, 30000, 300), "ara_online"),
        ((3, 3000001), "ar_recompute"),
        ((20000, 300), "ar_full_load"),
    ],
)
def test_extended_loops_are_within_a_percent_of_the_full_scan(shape, template):
    program = program_of(shape, get_chip("950PR", cube_cores=2), template)
    assert estimate(program).time_us == pytest.approx(
        estimate(program, extend_loops=False).time_us, rel=0.01
    )


@pytest.mark.parametrize("shape", [(1, 2**24 + 5, 257), (2**16, 2**15 + 1), (2**29 + 1, 5)])
def test_a_tensor_of_over_2_to_the_31_elements_is_estimated(shape):
    result, size = estimate(program_of(shape)), 2 * math.prod(shape)
    assert result.bytes_per_path["UB->GM"] == size
    assert result.time_us > size / result.chip["memory_gb_per_s"] / 1e3


@pytest.mark.parametrize("chip", ["910B3", "310P3"])
@pytest.mark.parametrize(
    "shape", [(256, 4096), (1009, 1021), (30000, 197), (30000, 64), (64, 255, 2049), (40, 50257)]
)
def test_the_ports_come_within_a_few_times_of_the_memorys_rate(chip, shape):
    template = library_tiling(Problem(shape, 1, "float16"), get_chip(chip)).template
    result = estimate(program_of(shape, chip, template))
    at_peak_us = 4 * math.prod(shape) / result.chip["memory_gb_per_s"] / 1e3
    # On the 310P, ragged rows take a second pass.
    most = 8 if chip == "310P3" and shape[-1] % 16 else 5
    assert result.time_us - result.launch_us < most * at_peak_us
