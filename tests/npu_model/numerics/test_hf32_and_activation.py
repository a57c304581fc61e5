import jax
import numpy as np
import pytest

from npu_model.numerics import EXACT, FLOAT32, Arithmetic
from tests.npu_model.numerics.bits import assert_same_bits

ROUND = {"ties_away": lambda x: np.floor(x + 0.5), "ties_even": np.rint, "towards_zero": np.floor}


@pytest.mark.parametrize("rounding", ROUND)
@pytest.mark.parametrize("bits", [10, 11])
def test_hf32_at_every_tie_of_a_binade_and_on_both_sides(bits, rounding):
    ties = np.float32(np.arange(2**bits, 2 ** (bits + 1)) + 0.5)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.float32(ROUND[rounding](np.float64(x)))
    scale = np.float32([[1], [-1], [2.0**-100]])
    found = Arithmetic(hf32_bits=bits, hf32_rounding=rounding).round_to_hf32(x * scale)
    assert_same_bits(found, expected * scale)


def test_hf32_keeps_special_values_and_overflows_even_when_casts_saturate():
    all_bits_set = np.uint32(0xFFFF_FFFF).view(np.float32)
    x = np.array([all_bits_set, -np.inf, -0.0, np.finfo("f4").max], np.float32)
    found = Arithmetic(narrowing="saturate").round_to_hf32(x)
    assert_same_bits(found, np.float32([np.nan, -np.inf, -0.0, np.inf]))


def test_hf32_passes_gradients_and_is_off_without_narrowing():
    assert jax.grad(EXACT.round_to_hf32)(2049.0) == 1
    assert FLOAT32.round_to_hf32(2049).item() == 2049


def test_hf32_settings_are_checked():
    with pytest.raises(ValueError, match="hf32_bits must be from 1 to 22; got 23"):
        Arithmetic(hf32_bits=23)


@pytest.mark.parametrize(("subnormals", "tiny"), [("flush", -0.0), ("keep", -(2.0**-141))])
def test_leaky_relu_scales_only_what_is_below_zero(subnormals, tiny):
    x = np.float32([3, 0, -0.0, -3, -np.inf, np.nan, -(2.0**-140)])
    found = Arithmetic(subnormals=subnormals).leaky_relu(x, 0.5)
    assert_same_bits(found, np.float32([3, 0, -0.0, -1.5, -np.inf, np.nan, tiny]))
