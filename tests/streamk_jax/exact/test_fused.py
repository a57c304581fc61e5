"""`matmul_leaky_relu`: the vendor's two kernels and the late cast."""

import jax.numpy as jnp
import numpy as np
import pytest

from npu_model import Arithmetic
from streamk_jax import (
    FUSED_KERNEL,
    FusedProblem,
    Tiling,
    default_tiling,
    matmul_leaky_relu,
    random_inputs,
)
from tests.npu_model.numerics.bits import assert_same_bits
from tests.streamk_jax.transcript import float32_sums


def activated(sums, dtype=np.float16, **options):
    """The kernel's result for these fp32 sums, which enter as the bias of a zero product."""
    a, b = np.zeros((1, 1), dtype), np.zeros((1, len(sums)), dtype)
    return np.asarray(matmul_leaky_relu(a, b, bias=np.float32(sums), **options))[0]


def leaky(x, slope):
    return np.where(x >= 0, x, x * x.dtype.type(slope))


@pytest.mark.parametrize(
    ("cast_first", "patterns"),
    [
        (True, [0x9419, 0x9A26, 0xBC01, 0x8347, 0xFC00]),
        (False, [0x9419, 0x9A25, 0xBC00, 0x8347, 0xD460]),
    ],
)
def test_known_bit_patterns(cast_first, patterns):
    found = activated([-1, -3, -1000.3, -0.05, -70000], cast_first=cast_first)
    assert found.view(np.uint16).tolist() == patterns


def test_a_float32_result_has_the_float32_slope():
    assert activated([-1], out_dtype="float32").view(np.uint32).tolist() == [0xBA83126F]


def test_every_float16_sum_is_activated_as_numpy_does():
    h = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        assert_same_bits(activated(h, cast_first=True), leaky(h + np.float16(0), 0.001))


def test_saturation_clips_the_cast_before_the_slope_applies():
    options = {"cast_first": True, "arithmetic": Arithmetic(narrowing="saturate")}
    expected = np.float16([np.float16(-65504) * np.float16(0.001), 65504, 0])
    assert_same_bits(activated([-70000, np.inf, np.nan], **options), expected)


@pytest.mark.parametrize("cast_first", [True, False])
def test_bfloat16_is_activated_in_float32(cast_first):
    d = np.random.default_rng(0).standard_normal(500, np.float32)
    read = np.float32(d.astype(jnp.bfloat16)) if cast_first else d
    found = activated(d, jnp.bfloat16, cast_first=cast_first, negative_slope=0.3)
    assert_same_bits(found, leaky(read, 0.3).astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("case", "finish"), [("basic", np.float16), ("advanced", np.float32)], ids=["basic", "advanced"]
)
def test_the_vendors_samples(case, finish):
    inputs = FUSED_KERNEL.cases[case]()
    tiling = default_tiling(FUSED_KERNEL.problem_of(inputs))
    d = float32_sums(inputs["a"], inputs["b"], inputs.get("bias"), tiling)
    assert_same_bits(matmul_leaky_relu(**inputs), leaky(finish(d), 0.001))


def test_the_activation_follows_the_sum_of_a_split():
    inputs = random_inputs(FusedProblem(40, 35, 150, "float16", bias=True, negative_slope=0.2))
    tiling = Tiling(4, 16, 16, 32, 41, 64)
    d = float32_sums(inputs["a"], inputs["b"], inputs["bias"], tiling)
    assert_same_bits(matmul_leaky_relu(**inputs, tiling=tiling), np.float16(leaky(d, 0.2)))


def test_empty_shapes():
    a, b = np.ones((2, 0), "f2"), np.ones((0, 2), "f2")
    y = matmul_leaky_relu(a, b, bias=[-2.0, 3.0], negative_slope=0.5)
    assert y.tolist() == [[-1, 3]] * 2
    assert matmul_leaky_relu(b, np.ones((2, 3), "f2"), cast_first=True).shape == (0, 3)
