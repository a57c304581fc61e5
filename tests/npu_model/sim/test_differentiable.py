import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from npu_model import estimate, get_chip, modelled_time
from npu_model.sim.timing.constants import timing_names
from npu_model.tile import Builder
from tests.npu_model.sim.programs import double_buffered

PROGRAMS = {
    "gdr": lambda: gdr_jax.build_program(gdr_jax.Problem((640,), 1, 1, 128, 128), chip="310P3"),
    "softmax": lambda: softmax_jax.build_program(
        softmax_jax.Problem((40, 3000, 200), 1, "float16"), chip=get_chip("950PR", cube_cores=4)
    ),
    "fused": lambda: streamk_jax.build_program(
        streamk_jax.FusedProblem(1500, 2048, 4100, "float16"), chip=get_chip("910B3", cube_cores=5)
    ),
}


def time_with(program, **constants):
    return estimate(program, chip=get_chip(program.chip, **constants)).time_us


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["softmax", "gdr", "fused"])
def test_gradients_match_finite_differences(kernel):
    program = PROGRAMS[kernel]()
    constants = {name: float(program.chip[name]) for name in timing_names(program.chip)}
    time, slopes = jax.value_and_grad(modelled_time, 1)(program, constants)
    assert time == pytest.approx(estimate(program).time_us, rel=1e-5)
    # The relative change in time for a relative change in each constant.
    elasticity = {name: float(slopes[name] * constants[name] / time) for name in constants}
    ranked = sorted(elasticity, key=lambda name: -abs(elasticity[name]))
    assert np.isfinite(list(elasticity.values())).all()
    for name in (*ranked[:5], "mmad_start_cycles"):
        lower = time_with(program, **{name: constants[name] * 0.999})
        assert (1 - lower / time) / 0.001 == pytest.approx(elasticity[name], abs=0.01), name


@pytest.mark.slow
def test_vmap_and_jit_follow_the_path_as_it_changes():
    program, rates = double_buffered(200, size=8192, work=8, recorded=True)[0], [2.0, 16.0, 99.0]
    sweep = jax.value_and_grad(lambda r: modelled_time(program, {"core_memory_bytes_per_cycle": r}))
    times, slopes = jax.jit(jax.vmap(sweep))(jnp.array(rates))
    expected = [time_with(program, core_memory_bytes_per_cycle=rate) for rate in rates]
    np.testing.assert_allclose(times, expected, rtol=1e-5)
    assert slopes[0] * rates[0] / times[0] < -0.95 < -0.05 < slopes[2] * rates[2] / times[2]


def test_the_estimate_names_the_constant_that_matters_most():
    result = estimate(program := PROGRAMS["gdr"]())
    name, factor, saving = result.sensitivities[0]
    assert (name, factor) == ("count_form_issue_cycles", 0.5)
    assert saving == pytest.approx(
        1 - time_with(program, **{name: result.chip[name] / 2}) / result.time_us
    )
    assert f"halving {name} saves {saving:.0%}" in str(result.sensitivities[0])
    assert name not in str(result)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"ub_bytes": 1.0}, "change a size or a count with get_chip"),
        ({"l2_gb_per_sec": 1.0}, "such as l2_gb_per_s"),
        ({"l2_gb_per_s": [1.0, 2.0]}, "use vmap"),
        ({"l2_gb_per_s": -1.0}, "above 0"),
    ],
)
def test_bad_constants_are_refused(constants, message):
    with pytest.raises(ValueError, match=message):
        modelled_time(double_buffered(2)[0], constants)


@pytest.mark.slow
def test_a_stream_of_copies_pays_its_latency_once():
    b = Builder("910B1")
    x, ub = b.input("x", (1000, 100, 64), "float16"), b.buffer("ub", 64, "float16")
    with b.vector_core(0):
        for row in b.repeat(1000):
            for piece in b.repeat(100):
                b.data_copy(ub, x[(row * 100 + piece) * 64], 64)
    constants = {"gm_copy_least_cycles": 20.0, "gm_to_ub_latency_cycles": 200.0}
    slopes = jax.grad(modelled_time, 1)(b.finish(), constants)
    cycles = [float(slopes[name]) * 1850 for name in constants]
    assert cycles == pytest.approx([100_000, 1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "pieces"), [(300, 100), (3, 5000), (40, 2)])
def test_a_latency_at_the_end_of_an_inner_loop_is_paid_once_for_each_outer_turn(rows, pieces):
    b = Builder("910B1")
    x, ub = b.input("x", (rows, pieces, 64), "float16"), b.buffer("ub", 64, "float16")
    with b.vector_core(0):
        for row in b.repeat(rows):
            for piece in b.repeat(pieces):
                b.data_copy(ub, x[(row * pieces + piece) * 64], 64)
            b.flag("MTE2", "S")
    constants = {"gm_copy_least_cycles": 20.0, "gm_to_ub_latency_cycles": 200.0}
    slopes = jax.grad(modelled_time, 1)(b.finish(), constants)
    cycles = [float(slopes[name]) * 1850 for name in constants]
    assert cycles == pytest.approx([rows * pieces, rows], rel=0.01)
