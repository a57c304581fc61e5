import pytest

from npu_model import estimate, get_chip
from streamk_jax import FusedProblem, Problem, build_program
from streamk_jax.tiling.tuning import tilings


@pytest.mark.parametrize("chip", ["950PR", "910B1"])
def test_8192_cubed_keeps_the_cube_busy_for_its_steps(chip):
    result = estimate(build_program(Problem(8192, 8192, 8192, "float16"), chip=chip))
    cube_us = 512**3 / result.chip.cube_cores / result.chip.clock_mhz
    busy_us = result.pipe_load["M"] * (result.time_us - result.launch_us)
    assert busy_us == pytest.approx(cube_us, rel=0.03)


def test_splitting_k_pays_when_there_are_few_tiles():
    problem = Problem(256, 256, 65536, "float16")
    times = {}
    for tiling in tilings(problem, "950PR"):
        if tiling.scheduler not in times:
            times[tiling.scheduler] = estimate(build_program(problem, chip="950PR", tiling=tiling))
    assert times["stream_k"].time_us < 0.8 * times["data_parallel"].time_us


def test_fusion_hides_the_activation():
    sizes = (8192, 8192, 8192, "float16")
    alone, fused, unfused = (
        estimate(build_program(problem(*sizes, out_dtype="float32"), chip="910B1", **form)).time_us
        for problem, form in (
            (Problem, {}),
            (FusedProblem, {}),
            (FusedProblem, {"hand_over": "unfused"}),
        )
    )
    assert fused - alone < 0.5 * (unfused - alone)


@pytest.mark.parametrize("hand_over", ["fused", "kfc", "unfused"])
def test_extended_loops_are_within_a_percent_of_the_full_scan(hand_over):
    chip, problem = get_chip("910B3", cube_cores=3), FusedProblem(2000, 1536, 5000, "float16")
    program = build_program(problem, chip=chip, hand_over=hand_over)
    assert estimate(program).time_us == pytest.approx(
        estimate(program, extend_loops=False).time_us, rel=0.01
    )
