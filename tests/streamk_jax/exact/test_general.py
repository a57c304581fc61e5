"""`dot_general`, vectors, `chip=`, and products of integers and of 8- and 4-bit floats."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

from npu_model import EXACT, Rounding, change_sites, round_to_format
from npu_model.compare import nrmse
from streamk_jax import Problem, Tiling, default_tiling, dot_general, matmul
from tests.npu_model.numerics.bits import assert_same_bits

RNG = np.random.default_rng(0)
A, B = np.float16(RNG.standard_normal((6, 100))), np.float16(RNG.standard_normal((100, 5)))
slow = pytest.mark.slow


@slow
def test_it_drops_into_a_flax_layer():
    layer = nnx.Linear(
        100, 5, use_bias=False, dtype=jnp.float16, dot_general=dot_general, rngs=nnx.Rngs(0)
    )
    layer.kernel[...] = np.float32(B)
    assert_same_bits(layer(A.reshape(2, 3, 100)), matmul(A, B).reshape(2, 3, 5))
    gradient = nnx.grad(lambda layer: layer(A).astype(np.float32).sum())(layer)
    assert nrmse(gradient.kernel[...], np.float64(A).T @ np.ones((6, 5))) < 1e-3


def test_dot_general_takes_any_axes_and_checks_them():
    assert_same_bits(dot_general(A.T, B.T, (((0,), (1,)), ((), ()))), matmul(A, B))
    with pytest.raises(TypeError, match="contracting dimensions"):
        dot_general(A, B, (((0,), (0,)), ((), ())))


def test_vectors_lose_their_axis():
    whole = matmul(A, B)
    assert_same_bits(matmul(A[0], B), whole[0])
    assert_same_bits(matmul(A[0], B[:, 1]), whole[0, 1])
    assert jax.eval_shape(matmul, np.stack([A, A]), B[:, 1]).shape == (2, 6)


@slow
def test_a_chip_gives_its_own_tiling():
    a, b = (np.float16(RNG.standard_normal(shape)) for shape in ((4, 4096), (4096, 4)))
    on_a2 = matmul(a, b, out_dtype="float32", chip="910B3")
    tiling = default_tiling(Problem(4, 4, 4096, "float16"), "910B3")
    assert_same_bits(on_a2, matmul(a, b, out_dtype="float32", tiling=tiling))
    assert (on_a2 != matmul(a, b, out_dtype="float32")).any()


def test_int8_sums_exactly():
    a, b = (RNG.integers(-128, 128, shape, np.int8) for shape in ((2, 6, 3000), (5, 3000)))
    a[0, 0] = b[0] = -128
    bias = np.int32([1, 2, 3, 4, 5])
    assert_same_bits(matmul(a, b, bias=bias, trans_b=True), np.int32(a) @ np.int32(b).T + bias)


def in_steps(a, b, depth):
    total = np.float32(0)
    for k in range(0, a.shape[1], depth):
        total = np.float32(total + np.float64(a[:, k : k + depth]) @ np.float64(b[k : k + depth]))
    return total


@slow
def test_eight_bit_floats_sum_32_at_a_step():
    a, b = (A * 30).astype(ml_dtypes.float8_e4m3fn), (B**5).astype(ml_dtypes.float8_e5m2)
    assert_same_bits(matmul(a, b), in_steps(a, b, 32))


@pytest.mark.parametrize(
    ("format", "depth"),
    [("mxfp8_e4m3", 32), pytest.param("mxfp4_e2m1", 64, marks=slow)],
)
def test_mx_scales_go_into_the_cube(format, depth):
    a, b = round_to_format(A, format), round_to_format(B, format, axis=0)
    assert_same_bits(matmul(A, B, format=format), np.float16(in_steps(a, b, depth)))


def test_row_scales_follow_the_integer_sum():
    def quantized(x):
        scale = abs(np.float32(x)).max(1, keepdims=True) * (np.float32(1) / 127)
        return np.rint(x / scale).astype(np.int32), scale

    (a, scale_a), (b, scale_b) = quantized(A), quantized(B.T)
    c = matmul(A, B, format=Rounding("int8", block="row"), out_dtype="float32")
    assert_same_bits(c, np.float32(a @ b.T) * scale_b.T * scale_a)


@slow
def test_blocks_of_k_are_scaled_one_by_one():
    format = {"a": Rounding("hifloat8", block=32), "b": Rounding("hifloat8", block=(4, 64))}
    a, b = round_to_format(A, "hifloat8", block=32), round_to_format(B.T, "hifloat8", block=(4, 64))

    def product(a):
        return matmul(a, np.float32(B), format=format, bias=np.ones(5))

    c, pullback = jax.vjp(product, np.float32(A))
    assert nrmse(c, np.float64(a) @ np.float64(b).T + 1) < 3e-7
    assert nrmse(pullback(jnp.ones_like(c))[0], np.ones((6, 5)) @ np.float64(B).T) < 3e-7


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "hifloat8", "chip": "910B3"}, TypeError, "910B3's cube has no hifloat8"),
        ({"format": "int4", "chip": "950PR"}, TypeError, "it is on the 310P and A2"),
        ({"format": "e4m3"}, TypeError, "no cube multiplies e4m3 by e4m3"),
        ({"format": {"a": "int8", "b": "hifloat8"}}, TypeError, "int8 by hifloat8"),
        ({"format": Rounding("mxfp4_e2m1", block=16)}, ValueError, "for 32 values"),
        ({"format": "int8", "hf32": True}, ValueError, "takes no tiling and no hf32"),
        ({"format": "int8", "arithmetic": change_sites({})}, ValueError, "no rounding sites"),
        ({"a": np.int8(A), "b": np.int8(B), "out_dtype": "float16"}, TypeError, "must be int32"),
        ({"a": np.int8(A), "b": np.int8(B), "bias": np.ones(5)}, TypeError, "bias must be int32"),
        ({"tiling": Tiling(99, 16, 16, 16, 16, 16), "chip": "910B3"}, ValueError, "cores must be"),
        ({"a": np.float32(A), "b": np.float32(B), "chip": "310P3"}, TypeError, "310P3's cube"),
    ],
)
def test_what_the_chip_lacks_is_named(options, error, message):
    with pytest.raises(error, match=message):
        matmul(**{"a": A, "b": B, "arithmetic": EXACT} | options)
