import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from npu_model.compare import assert_bit_equal, assert_within_rounding
from tests.npu_model.compare.outputs import delta_rule, matmul, softmax

pytestmark = pytest.mark.filterwarnings("error")
X = np.float16([[0, 1], [np.nan, 2]])


def test_equal_bits_pass_from_numpy_or_jax():
    other_nan = np.where(np.isnan(X), -X, X)
    assert_bit_equal({"a": (jnp.asarray(X), 3), "b": None}, {"a": (other_nan, 3), "b": None})


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"y": X * np.float16([[-1, 1]])}, r"actual\['y'\] differs in 1 of 4 .*\[0, 0\]: -0.0;"),
        ({"y": X.astype(np.float32)}, "is float32; expected float16"),
        ({"y": X[None]}, r"one shape; got \(1, 2, 2\) and \(2, 2\)"),
        ({"z": X}, "one structure"),
    ],
)
def test_other_bits_fail(actual, message):
    with pytest.raises(AssertionError, match=message):
        assert_bit_equal(actual, {"y": X})


def test_misuse_is_not_a_pass():
    with pytest.raises(ValueError, match="holds no arrays"):
        assert_bit_equal(None, None)
    with pytest.raises(TypeError, match="assert outside jit"):
        jax.make_jaxpr(lambda x: assert_bit_equal(x, x))(X)
    for factor in (0.5, np.nan, np.inf, "4"):
        with pytest.raises(ValueError, match="factor must be"):
            assert_within_rounding(X, X, X, factor=factor)


@pytest.mark.parametrize("seed", range(3))
def test_other_right_implementations_pass(seed):
    (whole, golden), split = matmul(seed), matmul(seed, splits=4)[0]
    assert_within_rounding((whole, split), (split, whole), (golden, golden))
    for dtype in (np.float16, bfloat16, np.float32):
        output, golden = softmax(dtype, seed)
        rounded = golden.astype(dtype)
        assert_within_rounding([output, rounded], [rounded, output], [golden, golden])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_what_the_vendors_default_passes_fails(dtype):
    reference, golden = softmax(dtype)
    for wrong in (reference * dtype(0), reference * dtype(2), softmax(dtype, summed=-128)[0]):
        with pytest.raises(AssertionError, match="not within rounding"):
            assert_within_rounding(wrong, reference, golden)
    reference, golden = delta_rule(dtype)
    assert_within_rounding(golden.astype(dtype), reference, golden)
    with pytest.raises(AssertionError, match="of 512 rows of 128 values"):
        assert_within_rounding(delta_rule(dtype, forgets_every=64)[0], reference, golden)


def test_sum_orders_differ_by_many_ulps_where_fp16_values_cancel():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(256, 128, 256)).astype(np.float32)
    terms[-1, :, 0] -= terms[:, :, 0].sum(0)
    in_turn, golden = terms.sum(0), terms.sum(0, np.float64)
    assert (in_turn.astype(np.float16) != golden.astype(np.float16))[:, 0].mean() > 0.9
    assert_within_rounding(in_turn.astype(np.float16), golden.astype(np.float16), golden)


def noisy(seed, shape=(64, 4, 256)):
    """An output that errs by some ulps, with rows whose sizes span four orders of magnitude."""
    sizes = np.geomspace(1e-2, 1e2, shape[0]).reshape(-1, 1, 1)
    golden = np.random.default_rng(99).normal(size=shape) * sizes
    noise = np.random.default_rng(seed).normal(size=shape) * sizes * 1e-3
    return (golden + noise).astype(np.float16), golden


def test_noise_of_the_references_size_passes_and_more_does_not():
    reference, golden = noisy(0)
    for seed in range(1, 20):
        assert_within_rounding(noisy(seed)[0], reference, golden)
    larger = golden + 8 * (noisy(1)[0] - golden)
    assert_within_rounding(larger, reference, golden, factor=16)
    with pytest.raises(AssertionError, match="limit 4"):
        assert_within_rounding(larger, reference, golden)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (np.s_[0, 2], lambda x: x * 0.8, r"1 of 256 rows.* At \[0, 2, "),
        (np.s_[63, 1, 7], lambda x: x + 5, r"1 values err .* At \[63, 1, 7\]"),
        (np.s_[5, 0, 0], lambda x: np.nan, r"NaN or infinity .* At \[5, 0, 0\] it is nan"),
    ],
)
def test_a_local_fault_is_found_and_placed(place, change, message):
    (reference, golden), actual = noisy(0), noisy(1)[0]
    actual[place] = change(actual[place])
    with pytest.raises(AssertionError, match=rf"kernel_output\['out'\] .*{message}"):
        assert_within_rounding({"out": actual}, {"out": reference}, {"out": golden})


@pytest.mark.parametrize("factor", [1, 4])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (40, 3), (3, 70)])
def test_the_reference_passes_whatever_its_errors(shape, factor):
    rng = np.random.default_rng(0)
    for golden in (rng.normal(size=shape), np.zeros(shape)):
        for error in (0, rng.standard_cauchy(shape) * 1e-2, np.sign(golden) * 0.01):
            reference = np.float16(golden + error)
            assert_within_rounding(reference, reference, golden, factor=factor)


def test_overflow_nan_zeros_and_integers():
    golden, reference = np.array([1e6, np.nan, 65000]), np.float16([np.inf, np.nan, np.inf])
    assert_within_rounding(np.float16([np.inf, np.nan, 65000]), reference, golden)
    for wrong in ([1, np.nan, np.inf], [np.inf, 0, np.inf], [np.inf, np.nan, 60000]):
        with pytest.raises(AssertionError, match="not within rounding"):
            assert_within_rounding(np.float16(wrong), reference, golden)
    with pytest.raises(AssertionError, match="not within rounding"):
        assert_within_rounding(np.float16(1e-4), np.float16(0), 0.0)
    with pytest.raises(AssertionError, match="integers differ"):
        assert_within_rounding(np.int32([1, 3]), np.int32([1, 2]), np.int32([1, 2]))
