"""Inputs that have broken other implementations. The reference follows the kernel through them."""

import jax
import numpy as np
import pytest

from gdr_jax import KERNEL, random_inputs, reference
from tests.gdr_jax.exact.measures import MIXED
from tests.gdr_jax.oracle import relative_rms
from tests.gdr_jax.settings import unusual_settings
from tests.npu_model.numerics.bits import assert_same_bits

FP16_ROUNDING = 2**-11


def scalar_rule(v, *, g, beta, state=0):
    """With q and k along one axis the state is one number: `s = exp(g) s; s += beta (v - s)`."""
    inputs = {name: np.zeros_like(x) for name, x in random_inputs(MIXED).items()}
    inputs["query"][..., 0] = inputs["key"][..., 0] = inputs["scale"][...] = 1
    inputs["value"][:133, :, 0] = np.broadcast_to(v, 133)[:, None]
    inputs["g"][:], inputs["beta"][:], inputs["initial_state"][..., 0, 0] = g, beta, state
    out, final = jax.device_get(reference(**inputs | {"actual_seq_lengths": MIXED.lengths}))
    return out[:133, 0, 0], final[:, 0, 0, 0]


@pytest.mark.slow
def test_equal_running_sums_keep_the_causal_mask():
    out, _ = scalar_rule(1, g=0, beta=0.5)
    np.testing.assert_allclose(out, 1 - 0.5 ** np.arange(1, 134), rtol=FP16_ROUNDING)


def test_strong_decay_overflows_neither_a_full_chunk_nor_a_tail():
    assert (scalar_rule(1, g=-20, beta=0.5)[0] == 0.5).all()


@pytest.mark.parametrize(("beta", "last"), [(1, 1), (0.9, 0.99913194), (0.5, 0.9921875)])
def test_identical_keys_do_not_blow_up_the_inverse(beta, last):
    out, _ = scalar_rule(np.arange(1, 134) / 128, g=0, beta=beta)
    assert out[127] == pytest.approx(last, abs=2 * FP16_ROUNDING)


def test_the_stored_state_loses_a_decay_below_its_last_bit_and_that_of_an_empty_sequence():
    _, final = scalar_rule(0, g=-2e-5, beta=0, state=1)
    assert final.tolist() == [np.float16(np.exp(-133 * 2e-5)), 0, 1]


@pytest.mark.parametrize(("gate", "least", "most"), [(-80, 0, 1e-3), (-1e9, 0.1, 10)])
def test_only_a_huge_gate_swallows_the_later_ones_of_its_chunk(gate, least, most):
    inputs = random_inputs(MIXED, decay=0.05)
    inputs["g"][10] = gate
    out, truth = np.asarray(reference(**inputs)[0]), KERNEL.definition(**inputs)[0]
    assert relative_rms(out[:10], truth[:10]) < 1e-3
    assert least < relative_rms(out[10:64], truth[10:64]) < most


@pytest.mark.parametrize(("token", "first"), [(104, 64), (130, 130)], ids=["cube", "tail"])
def test_a_nan_reaches_back_only_on_the_cube_and_stays_in_its_sequence_and_head(token, first):
    inputs = random_inputs(MIXED)
    inputs["value"][token, 1] = np.nan
    reached = np.zeros(inputs["value"].shape, bool)
    reached[first:133, 1] = True
    np.testing.assert_array_equal(np.isnan(reference(**inputs)[0]), reached)


def test_the_bits_do_not_depend_on_global_settings():
    inputs = random_inputs(MIXED)
    usual = reference(**inputs)
    with unusual_settings():
        assert_same_bits(reference(**inputs), usual)
