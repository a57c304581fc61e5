import json

import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from npu_model.compare import report

FINITE_PATTERNS = {np.float16: 0x7C00, bfloat16: 0x7F80, float8_e4m3fn: 0x7F, float8_e5m2: 0x7C}


@pytest.mark.parametrize("dtype", FINITE_PATTERNS)
def test_every_value_is_one_ulp_below_the_next(dtype):
    values = np.arange(FINITE_PATTERNS[dtype], dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    found = report(-values[1:], -values[:-1])
    assert (found.max_ulp, found.mean_ulp, found.differing) == (1, 1, len(values) - 1)
    assert (found.within_ulp[0.5], found.within_ulp[1]) == (0, 1)


@pytest.mark.parametrize("dtype", FINITE_PATTERNS)
def test_the_golden_is_rounded_once(dtype):
    values = np.arange(FINITE_PATTERNS[dtype], dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    low, high = values[:-1], values[1:]
    ties = (low.astype(float) + high.astype(float)) / 2
    even = np.where(np.arange(len(low)) % 2, high, low)
    for actual, golden in ((low, np.nextafter(ties, 0)), (high, ties * (1 + 2**-50)), (even, ties)):
        found = report(actual, golden)
        assert (found.differing, found.within_ulp[0.5]) == (0, 1)


def test_the_worst_elements_of_a_large_array():
    golden = np.ones((300, 1000))
    golden[7, 5] = 1024
    actual = golden.astype(np.float16)
    actual[7, 5], actual[299, 3] = 1026, 1 + 9 / 1024
    found = report(jnp.asarray(actual), golden)
    assert (found.max_ulp, found.worst_ulp) == (9, ((299, 3), 1 + 9 / 1024, 1))
    assert (found.max_abs_error, found.worst_abs) == (2, ((7, 5), 1026, 1024))
    assert (found.differing, found.mean_ulp) == (2, 11 / 300_000)
    assert found.nrmse == pytest.approx(np.linalg.norm(actual - golden) / np.linalg.norm(golden))
    assert "9 at [299, 3]: 1.00878906 for 1" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["worst_abs"]["at"] == [7, 5]


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_are_counted_apart():
    actual = np.float16([np.nan, np.inf, 3, np.nan, 4, -np.inf])
    found = report(actual, [np.nan, 1e6, 2, 1, np.inf, np.inf])
    assert (found.non_finite, found.differing, found.worst_ulp.at) == (3, 4, (3,))
    assert (found.max_abs_error, found.nrmse, found.within_ulp[256]) == (1, 0.5, 1 / 3)
    assert "Wrong NaN or infinity: 3, first at [3]: nan for 1" in str(found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.float16([]), np.float32(1), [2**60, 1], [True], [1e300, 0]])
def test_an_array_has_no_error_against_itself(value):
    found = report(value, value)
    assert (found.differing, found.max_ulp, found.nrmse, found.worst_ulp) == (0, 0, 0, None)
    assert "binary          pass" in str(found.with_all_standards())


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"actual and benchmark .* \(2,\) and \(2, 1\)"):
        report([1, 2], [1, 2], benchmark=[[1], [2]])
    with pytest.raises(TypeError, match=r"golden must hold integers, or floats .*; got complex128"):
        report([1.0], [1j])
    with pytest.raises(TypeError, match="actual has masked values"):
        report(np.ma.array([1.0, 9.0], mask=[False, True]), [1.0, 2.0])


def test_a_ratio_says_when_the_standard_raised_the_benchmarks_error():
    golden = np.full(64, 0.01)
    found = report(np.float16(golden * 1.01), golden, benchmark=np.float16(golden * 1.002))
    detail = found.standards["cross_check_l0"].detail
    assert detail.endswith("benchmark's RMSE floored at 0.00049")


def test_an_output_of_nan_does_not_read_as_perfect():
    lost = np.full(4, np.nan, np.float16)
    found = report(lost, np.ones(4))
    assert np.isnan([found.nrmse, found.max_abs_error, found.max_ulp, found.mean_ulp]).all()
    assert report(lost, lost).nrmse == 0
