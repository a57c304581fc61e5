"""`matmul` against the vendor's kernel and a NumPy transcript, bit for bit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from npu_model import EXACT, FLOAT32, FLOAT64, Arithmetic
from npu_model.numerics.backend import MODES
from streamk_jax import SCHEDULERS, Problem, Tiling, default_tiling, matmul, random_inputs
from tests.datasets import load_arrays
from tests.npu_model.numerics.bits import assert_same_bits
from tests.streamk_jax.marks import slow_except
from tests.streamk_jax.recorded import recorded, tiling_of
from tests.streamk_jax.transcript import float32_sums, hf32

# Nine tiles on four cores. No slice starts on a multiple of 16.
RAGGED = Problem(40, 35, 150, "float16", bias=True, out_dtype="float32")
HYBRID = Tiling(4, 16, 16, 32, 41, 64)


def transcript(inputs, tiling, rule="step16"):
    return float32_sums(inputs["a"], inputs["b"], inputs.get("bias"), tiling, rule)


@pytest.mark.parametrize("number", range(9))
def test_the_vendors_results_are_met(number):
    case, arrays = recorded("numeric")["cases"][number], load_arrays("streamk/numeric.npz")
    a, b, c = (arrays[f"{case['name']}/{name}"].astype(jnp.dtype(case["dtype"])) for name in "abc")
    found = matmul(a, b, bias=arrays.get(f"{case['name']}/bias"), tiling=tiling_of(case["params"]))
    known = ~np.isnan(np.float32(c))
    assert known.any()
    assert_same_bits(np.asarray(found)[known], c[known])


@pytest.mark.parametrize("scheduler", slow_except(SCHEDULERS, "stream_k", "catlass"))
def test_each_scheduler_sums_in_its_own_order(scheduler):
    tiling = dataclasses.replace(HYBRID, scheduler=scheduler, shuffle_k=scheduler == "catlass")
    inputs = random_inputs(RAGGED)
    assert_same_bits(matmul(**inputs, tiling=tiling), transcript(inputs, tiling))


@pytest.mark.parametrize(
    ("dtype", "rule", "steps"),
    [
        ("float16", "serial", {}),
        ("float16", "step16", {"base_k": 20, "k_l1": 50}),
        pytest.param("bfloat16", "step16", {}, marks=pytest.mark.slow),
        ("float32", "step16", {"base_k": 24, "k_l1": 48}),
    ],
)
def test_types_rules_and_mmads_that_end_inside_a_step(dtype, rule, steps):
    inputs = random_inputs(dataclasses.replace(RAGGED, dtype=dtype))
    tiling = dataclasses.replace(HYBRID, **steps)
    found = matmul(**inputs, tiling=tiling, arithmetic=Arithmetic(mmad=rule))
    assert_same_bits(found, transcript(inputs, tiling, rule))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_problems_and_tilings(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.integers(1, (70, 70, 300 if seed % 4 else 5000))
    dtype, rule = rng.choice(["float16", "bfloat16", "float32"]), rng.choice(["step16", "serial"])
    problem = Problem(m, n, k, dtype, bias=seed % 3 > 0, batch=seed % 3 or None, out_dtype="f4")
    cores, base_m, base_n, base_k, k_l1 = rng.integers((1, 8, 8, 8, 8), (12, 50, 50, 70, 150))
    last_round = problem.batches * -(-m // base_m) * -(-n // base_n) % cores
    slice_length = -(-k // (cores // (last_round or 1)))
    flags = {name: rng.random() < 0.5 for name in ("pad32", "split_k", "shuffle_k")}
    sizes = cores, base_m, base_n, base_k, slice_length, k_l1
    tiling = Tiling(*sizes, **flags, scheduler=SCHEDULERS[seed % 5])
    inputs = random_inputs(problem, seed=seed)
    expected = transcript(inputs, tiling, rule)
    assert_same_bits(matmul(**inputs, tiling=tiling, arithmetic=Arithmetic(mmad=rule)), expected)
    native = matmul(**inputs, tiling=tiling, arithmetic=FLOAT32)
    np.testing.assert_allclose(native, expected, atol=3e-5, rtol=0)


@pytest.mark.slow
def test_a_trained_models_product_under_the_default_and_a_split():
    inputs = load_arrays("real/matmul.npz")
    for tiling in default_tiling(Problem(64, 128, 3072, "f2")), Tiling(32, 64, 128, 64, 100, 256):
        assert_same_bits(matmul(**inputs, tiling=tiling), np.float16(transcript(inputs, tiling)))


def test_long_float32_items_restart_their_accumulator_every_1024():
    inputs = random_inputs(Problem(5, 3, 5200, "float32", bias=True))
    tiling = Tiling(2, 2, 16, 32, 3100, 128, split_k=True)
    expected = transcript(inputs, tiling)
    assert_same_bits(matmul(**inputs, tiling=tiling), expected)
    assert (expected != transcript(inputs, dataclasses.replace(tiling, split_k=False))).any()


@pytest.mark.parametrize("bits", [10, 11])
def test_hf32_rounds_the_operands_and_nothing_else(bits):
    inputs = random_inputs(Problem(9, 7, 50, "float32", bias=True, hf32=True))
    rounded = inputs | {name: hf32(inputs[name], bits) for name in "ab"}
    found = matmul(**inputs, tiling=HYBRID, arithmetic=Arithmetic(hf32_bits=bits))
    assert_same_bits(found, transcript(rounded, HYBRID))


def test_transposed_operands_in_a_batch_that_broadcasts():
    inputs = random_inputs(Problem(20, 9, 70, "float16", bias=True, batch=3))
    a, b, bias = inputs["a"][:2], inputs["b"], inputs["bias"]
    tiling = Tiling(11, 16, 16, 16, 25, 32)
    expected = float32_sums(np.repeat(a, 3, axis=0), np.tile(b, (2, 1, 1)), bias, tiling)
    found = matmul(a[:, None].mT, b.mT, bias=bias, tiling=tiling, trans_a=True, trans_b=True)
    assert_same_bits(found, np.float16(expected).reshape(2, 3, 20, 9))


@pytest.mark.parametrize("mode", slow_except(MODES, "vmap"))
def test_the_bits_are_the_same_under_every_transformation(mode):
    inputs = random_inputs(RAGGED)

    def run(a, b, bias):
        return matmul(a, b, bias=bias, tiling=HYBRID, out_dtype="float32")

    found = MODES[mode](run, inputs["a"], inputs["b"], inputs["bias"])
    assert_same_bits(found, transcript(inputs, HYBRID))


def test_the_bits_do_not_depend_on_jax_flags():
    inputs = random_inputs(RAGGED)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("bfloat16"),
    ):
        found = matmul(**inputs, tiling=HYBRID)
    assert_same_bits(found, transcript(inputs, HYBRID))


@pytest.mark.parametrize(("arithmetic", "error"), [(FLOAT32, 2e-6), (FLOAT64, 1e-14)])
def test_native_arithmetic_is_the_plain_product(arithmetic, error):
    inputs = random_inputs(dataclasses.replace(RAGGED, out_dtype="same"))
    found = matmul(**inputs, tiling=HYBRID, arithmetic=arithmetic)
    assert found.dtype == arithmetic.dtype
    truth = np.float64(inputs["a"]) @ np.float64(inputs["b"]) + inputs["bias"]
    np.testing.assert_allclose(found, truth, atol=error, rtol=0)


def test_an_infinity_or_nan_reaches_only_its_own_row_or_column():
    inputs = random_inputs(RAGGED)
    inputs["a"][39, 40], inputs["a"][38, 149], inputs["b"][41, 0] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = transcript(inputs, HYBRID)
    assert np.isfinite(expected[:38, 1:]).all()
    assert np.isinf(expected[39, 1:]).all()
    assert_same_bits(matmul(**inputs, tiling=HYBRID), expected)


@pytest.mark.parametrize("scheduler", [None, "stream_k", "two_tile"])
def test_k_of_zero_gives_the_bias(scheduler):
    tiling = scheduler and dataclasses.replace(HYBRID, scheduler=scheduler)
    bias = np.float32([0.1, -7e4, 3])
    c = matmul(np.ones((20, 0), "f2"), np.ones((0, 3), "f2"), bias=bias, tiling=tiling)
    assert_same_bits(c, np.tile(np.float16([0.1, -np.inf, 3]), (20, 1)))


@pytest.mark.parametrize(
    ("left", "right"), [((0, 5), (5, 3)), ((3, 5), (5, 0)), ((2, 0), (0, 3)), ((0, 2, 5), (5, 3))]
)
def test_empty_operands_give_what_numpy_gives(left, right):
    a, b = np.ones(left, "f2"), np.ones(right, "f2")
    assert_same_bits(matmul(a, b), a @ b)


@pytest.mark.parametrize("scheduler", ["stream_k", "catlass"])
def test_the_traced_program_does_not_grow_with_the_tiles(scheduler):
    def equations(side):
        tiling = Tiling(7, 16, 16, 16, 50, 32, scheduler=scheduler, shuffle_k=True)
        x = jax.ShapeDtypeStruct((side, 150), "float16")
        run = functools.partial(matmul, tiling=tiling, trans_b=True, arithmetic=EXACT)
        return jax.jit(run).lower(x, x).as_text().count("\n")

    assert equations(16 * 80) <= equations(16 * 10)
