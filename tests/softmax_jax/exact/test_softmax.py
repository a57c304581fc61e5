import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from npu_model import FLOAT32, FLOAT64, Arithmetic, get_chip
from npu_model.compare.metrics import differing_values
from softmax_jax import KERNEL, Problem, bin_fold_sum, default_tiling, softmax, trees
from tests.gdr_jax.settings import unusual_settings
from tests.softmax_jax import oracle
from tests.softmax_jax.oracle import assert_same_bits, logits

X = logits((300, 5))
Y = oracle.softmax_with(lambda _, e: oracle.cached_sum(e), X)
by_columns = functools.partial(softmax, axis=0)


def hostile(shape, dtype=np.float32):
    """Logits whose results underflow, with special values in the first three columns."""
    x = logits(shape, dtype, spread=20)
    x[shape[0] // 2, :3] = np.nan, np.inf, -np.inf
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_large_arrays_which_xla_runs_by_other_code(dtype):
    x = hostile((3001, 256), dtype)
    assert_same_bits(softmax(x, 0), oracle.softmax_with(lambda _, e: oracle.cached_sum(e), x))


def test_large_arrays_along_the_last_axis():
    x = hostile((1000, 512))
    expected = oracle.softmax_with(lambda _, e: np.asarray(trees.ar_full_load_sum(e, 0)), x)
    assert_same_bits(softmax(x.T), expected.T)


def test_exp_is_correctly_rounded_over_its_whole_range():
    # Beside a 0, an exponential below 2**-24 is y itself. Above, y shows most wrong bits.
    x = np.zeros((2, 2**20), np.float32)
    x[1] = -np.exp2(np.linspace(-26, 7, x.shape[1]))
    assert_same_bits(softmax(x, 0), oracle.softmax_with(lambda _, e: e[0] + e[1], x))


def test_the_bits_survive_what_surrounds_the_call():
    assert_same_bits(jax.jit(lambda: by_columns(X))(), Y)
    assert_same_bits(jax.lax.map(by_columns, X[None])[0], Y)
    assert_same_bits(jax.jit(lambda x: jax.vjp(by_columns, x)[0])(X), Y)


@pytest.mark.parametrize("template", ["ara_full_load", "ara_online"])
def test_a_product_before_the_call_is_not_fused_into_it(template):
    x, scale, run = X[:20], np.float32(1.1), functools.partial(by_columns, template=template)
    assert_same_bits(jax.jit(lambda x: run(x * scale))(x), run(x * scale))


def test_global_flags_change_nothing():
    where = np.ones(5, bool)
    with unusual_settings():
        assert_same_bits(by_columns(jnp.asarray(X, np.float64), where=where), Y)
        assert_same_bits(bin_fold_sum(X, 0), oracle.cached_sum(X))
        for dtype in (np.float16, np.float64):
            x = jnp.asarray(X[:9], dtype)
            gradient = jax.grad(lambda x: by_columns(x, where=where, template="ara_online")[0, 0])
            assert gradient(x).dtype == dtype


def test_any_rank_and_axis():
    x = X.reshape(1, 300, 1, 1, 5, 1, 1, 1, 1, 1)
    assert_same_bits(softmax(x, -9), Y.reshape(x.shape))
    assert_same_bits(softmax(np.float32(-3)), np.ones((), np.float32))
    assert softmax(np.float16(3), where=False) == 0
    assert softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_an_empty_array_gives_an_empty_array(shape):
    x = np.zeros(shape, np.float16)
    assert_same_bits(softmax(x, where=True), x)
    assert softmax(x, out_dtype="float32").dtype == np.float32
    assert jax.grad(lambda x: softmax(x).sum())(x).shape == shape


def test_where_is_minus_infinity_and_agrees_with_jax():
    where = logits((300, 1), seed=1) > 0
    y = by_columns(X, where=where)
    assert_same_bits(y, by_columns(np.where(where, X, -np.inf)))
    np.testing.assert_allclose(y, jax.nn.softmax(X, 0, where=where), rtol=1e-5)


@pytest.mark.parametrize(("r", "bin_size"), [(700, 128), (100, 128), (301, 50)])
def test_online_follows_its_formulas(r, bin_size):
    x, problem = logits((r, 40)), Problem((r, 40), 0, "float32")
    tiling = dataclasses.replace(default_tiling(problem, template="ara_online"), bin_size=bin_size)
    expected = oracle.softmax_with(lambda x, _: oracle.online_sum(x, bin_size), x)
    assert_same_bits(softmax(x, 0, tiling=tiling), expected)


def test_only_the_bin_of_a_tiling_changes_the_bits():
    default = default_tiling(Problem(X.shape, 0, "float32"))
    assert_same_bits(by_columns(X, tiling=dataclasses.replace(default, tile_len=64, cores=3)), Y)
    expected = oracle.softmax_with(lambda _, e: oracle.cached_sum(e, 24), X)
    assert_same_bits(by_columns(X, tiling=dataclasses.replace(default, bin_size=24)), expected)
    assert differing_values(expected, Y)


def test_batch_invariance():
    x = logits((400, 12))
    assert differing_values(softmax(x)[:50], softmax(x[:50]))
    invariant = functools.partial(softmax, batch_invariant=True)
    assert_same_bits(invariant(x)[:50], invariant(x[:50]))


def test_another_chip_takes_ara_recompute_on_the_last_axis():
    assert_same_bits(softmax(X.T, chip="310P3"), Y.T)


@pytest.mark.parametrize(
    "arithmetic",
    [
        pytest.param(get_chip("950PR").arithmetic, id="950", marks=pytest.mark.slow),
        pytest.param(get_chip("910B2").arithmetic, id="A2"),
        pytest.param(get_chip("310P3").arithmetic, id="310P", marks=pytest.mark.slow),
        pytest.param(
            Arithmetic(exp="ulp_up", div="reciprocal"), id="rough", marks=pytest.mark.slow
        ),
    ],
)
def test_the_output_alone_equals_the_last_stage(arithmetic):
    x = hostile((300, 64))
    stages = KERNEL.run_stages(x, 0, arithmetic=arithmetic, names=["y"])
    y = np.asarray(softmax(x, 0, arithmetic=arithmetic))
    assert_same_bits(y, stages["y"])
    assert ((y > 0) & (y < oracle.SMALLEST_NORMAL)).any() == (arithmetic.subnormals == "keep")


def test_native_arithmetic_leaves_y_unrounded():
    x = X.astype(np.float16)
    y = by_columns(x, arithmetic=FLOAT32)
    np.testing.assert_allclose(y, jax.nn.softmax(x.astype(np.float32), 0), rtol=2e-6)
    assert by_columns(x, arithmetic=FLOAT32, out_dtype=np.float16).dtype == np.float16
    y = by_columns(x, arithmetic=FLOAT64, out_dtype=np.float32)
    np.testing.assert_allclose(y, KERNEL.definition(x=x, axis=0), rtol=1e-14)


@pytest.mark.parametrize("after", [1, 16])
def test_the_program_grows_with_the_logarithm_of_r(after):
    def lines(r):
        x = jax.ShapeDtypeStruct((2, r, after), np.float32)
        return jax.jit(lambda x: softmax(x, 1)).lower(x).as_text().count("\n")

    assert lines(2**20 - 1) < 1.5 * lines(2**16 - 1)


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 16])
def test_temporaries_are_at_most_two_fp32_copies_of_x(after):
    x = jax.ShapeDtypeStruct((2, 2**20 - 1, after), np.float16)
    memory = jax.jit(lambda x: softmax(x, 1)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8.1 * x.size


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis": 2}, ValueError, r"axis of shape \(300, 5\) must be from -2 to 1; got 2"),
        ({"axis": (0, 1)}, TypeError, "axis .* must be a whole number"),
        ({"x": np.zeros((0, 2)), "axis": 3}, ValueError, "axis"),
        ({"x": np.arange(3)}, TypeError, "x must be an array of float16, .* of int64"),
        ({"x": np.ones(3, complex)}, TypeError, "of complex128"),
        ({"x": None}, ValueError, "x is required"),
        ({"out_dtype": "float16"}, TypeError, "got float16 for float32"),
        ({"where": np.ones(5)}, TypeError, "where must be boolean"),
        ({"where": np.ones(4, bool)}, ValueError, "where must broadcast"),
        ({"template": "fast"}, ValueError, "template must be one of auto, ara_recompute"),
        ({"template": "ara_full_load"}, ValueError, r"needs \d+ bytes of UB.*use ara_recompute"),
        ({"template": "ar_full_load"}, ValueError, "needs the last axis"),
        ({"x": X[:17, 0], "template": "ar_small_r"}, ValueError, "R up to 16; got 17"),
        ({"chip": "V100"}, ValueError, "V100"),
        ({"tiling": 128}, TypeError, "tiling must be a softmax_jax.Tiling"),
        ({"arithmetic": "exact"}, TypeError, "arithmetic must be an Arithmetic"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        softmax(**{"x": X, "axis": 0} | changes)


def test_a_traced_axis_is_explained():
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(softmax)(X, 0)
