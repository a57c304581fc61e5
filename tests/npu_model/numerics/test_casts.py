import jax
import ml_dtypes
import numpy as np
import pytest

from npu_model.numerics import EXACT, FLOAT32, Arithmetic
from tests.npu_model.numerics.bits import assert_same_bits, every_mode

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_types = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def every_pattern(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def around_every_tie(dtype):
    """Each 16-bit value, each midpoint (the one before overflow too) and its fp32 neighbours."""
    values = every_pattern(dtype).astype(np.float32)
    steps = np.unique(abs(values[np.isfinite(values)])).astype(np.float64)
    steps = np.append(steps, 2 * steps[-1] - steps[-2])
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    near = np.concatenate([np.nextafter(ties, np.float32(side)) for side in (0, np.inf)])
    return np.concatenate([values, ties, -ties, near, -near])


@every_mode
@both_types
def test_casts_equal_numpy_on_every_pattern_and_tie(run, dtype):
    x, patterns = around_every_tie(dtype), every_pattern(dtype)
    saturating = Arithmetic(narrowing="saturate")

    def casts(x, patterns):
        ieee = [EXACT.narrow(x, dtype), EXACT.round_to(x, dtype), EXACT.widen(patterns)]
        return [*ieee, saturating.narrow(x, dtype)]

    largest = float(ml_dtypes.finfo(dtype).max)
    clipped = np.where(np.isnan(x), 0, np.clip(x, -largest, largest))
    ieee = [x.astype(dtype), x.astype(dtype).astype(np.float32), patterns.astype(np.float32)]
    assert_same_bits(run(casts, x, patterns), [*ieee, clipped.astype(dtype)])


@both_types
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_a_rounding_passes_its_gradient_on_in_fp32(dtype, size):
    gradient = jax.grad(lambda x: EXACT.round_to(x, dtype) * size)(np.float32(0.1))
    assert_same_bits(gradient, np.float32(size))


def test_float32_does_not_narrow():
    assert_same_bits(FLOAT32.round_to(np.float32(0.1), "float16"), np.float32(0.1))


def test_only_16_bit_targets_are_accepted():
    with pytest.raises(ValueError, match="dtype must be one of float16, bfloat16"):
        EXACT.round_to(1.0, "int8")
