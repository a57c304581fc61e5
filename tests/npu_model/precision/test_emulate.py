"""`emulate` against `matmul`, against NumPy's own 16-bit arithmetic, and against plain JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import gdr_jax
import softmax_jax
from npu_model import (
    FLOAT32,
    FLOAT64,
    Arithmetic,
    Rounding,
    change_sites,
    emulate,
    get_chip,
    round_to_format,
)
from npu_model.compare import nrmse
from streamk_jax import matmul
from tests.npu_model.numerics.bits import assert_same_bits

slow = pytest.mark.slow


def normal(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


A, B = normal(8, 40), normal(40, 40) / np.float16(6)


@pytest.mark.parametrize(
    ("chip", "dtype", "k"),
    [
        ("950PR", "float16", 4096),
        pytest.param("910B3", "float32", 100, marks=slow),
        pytest.param("950PR", "bfloat16", 4096, marks=slow),
        pytest.param("310P3", "float16", 100, marks=slow),
    ],
)
def test_a_product_is_that_of_matmul_on_the_same_chip(chip, dtype, k):
    a, b = normal(5, k, dtype=dtype), normal(k, 7, dtype=dtype)
    product = functools.partial(jnp.matmul, preferred_element_type=np.float32)
    expected = matmul(a, b, out_dtype="float32", chip=chip, arithmetic=get_chip(chip).arithmetic)
    assert_same_bits(emulate(product, chip=chip)(a, b), expected)
    assert (product(a, b) != expected).any()


def test_axes_may_come_in_any_order():
    a, b = normal(6, 3, 2, 7, dtype="float32"), normal(7, 4, 6, 2, dtype="float32")
    expected = matmul(
        a.transpose(2, 1, 0, 3).reshape(2, 3, 42), b.transpose(3, 2, 0, 1).reshape(2, 42, 4)
    )
    general = functools.partial(lax.dot_general, dimension_numbers=(((3, 0), (0, 2)), ((2,), (3,))))
    assert_same_bits(emulate(general)(a, b), expected)


@jax.custom_vjp
def reversed_gradient(x, w):
    return x @ w


reversed_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, g: (-g @ w.T, None))


def in_every_construct(x, w):
    x = lax.scan(lambda x, _: (jax.checkpoint(jnp.dot)(x, w), None), x, length=2)[0]
    x = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jax.jit(jnp.dot)(c[1], w)), (0, x))[
        1
    ]
    return lax.cond(jnp.isfinite(x[0, 0]), reversed_gradient, lambda x, w: x, x, w)


def test_products_inside_loops_branches_and_custom_derivatives():
    x, w = np.float32(A) / 3, np.float32(B) / 3
    expected = functools.reduce(matmul, [w] * 5, x)
    assert_same_bits(emulate(in_every_construct)(x, w), expected)


def chain(x, y, library=jnp):
    z = (x * y + x) / (y * y + x.dtype.type(1)) - y
    return library.sqrt(abs(z)) * x


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_each_operation_rounds_as_written(dtype):
    x, y = normal(4, 500, dtype=dtype), normal(4, 500, dtype=dtype, seed=1)
    x[0] *= dtype(ml_dtypes.finfo(dtype).tiny)
    emulated, expected = emulate(chain), chain(x, y, np)
    assert_same_bits(emulated(x, y), expected)
    if dtype is ml_dtypes.bfloat16:
        assert_same_bits(jax.jit(jax.vmap(emulated))(x, y), expected)


def test_exp_and_sums_follow_the_arithmetic():
    x = normal(3, 37, dtype="float32")
    exp, total = emulate(lambda x: (jnp.exp(x), x.sum(1)))(x)
    assert_same_bits(exp, np.float32(np.exp(np.float64(x))))
    assert_same_bits(total, get_chip("910B3").arithmetic.tree_sum(x))


def test_the_310p_takes_fp32_operands_as_fp16_and_has_no_bfloat16():
    a, b = normal(8, 40, dtype="float32"), np.float32(B)
    expected = matmul(np.float16(a), B, out_dtype="float32")
    assert_same_bits(emulate(jnp.dot, chip="310P3")(a, b), expected)
    with pytest.raises(TypeError, match="bfloat16, which the 310P3 lacks"):
        emulate(jnp.dot, chip="310P3")(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))


@slow
def test_high_precision_is_hf32_and_eight_bit_floats_need_a_950():
    a, b = normal(8, 40, dtype="float32"), normal(40, 8, dtype="float32")
    high = emulate(functools.partial(jnp.dot, precision="high"))(a, b)
    assert_same_bits(high, matmul(a, b, hf32=True, arithmetic=get_chip("910B3").arithmetic))
    a, b = a.astype(jnp.float8_e4m3fn), b.astype(jnp.float8_e4m3fn)
    product = functools.partial(jnp.dot, preferred_element_type=np.float32)
    assert_same_bits(emulate(product, chip="950PR")(a, b), matmul(a, b))
    with pytest.raises(TypeError, match="910B3's cube has no float8_e4m3fn"):
        emulate(product)(a, b)


def test_gradients_are_unrounded_and_follow_a_custom_rule():
    def loss(x, product):
        return 1e-9 * product(x.astype(np.float16), B).astype(np.float32).sum()

    gradient = jax.grad(emulate(loss))(np.float32(A), jnp.dot)
    assert nrmse(gradient, 1e-9 * np.ones((8, 40)) @ np.float64(B).T) < 1e-6
    ruled = jax.grad(emulate(lambda x: reversed_gradient(x, np.float32(B)).sum()))(np.float32(A))
    assert nrmse(ruled, -1e9 * gradient) < 1e-6


def odds_and_ends(x, at, *, halve):
    rows = jax.vmap(lambda row: lax.while_loop(lambda r: r.max() < 4, lambda r: 2 * r, abs(row)))(x)
    spread = rows.at[at].add(1).at[0].set(jnp.arange(40, dtype=x.dtype))
    noise = jax.random.uniform(jax.random.key(0), x.shape, x.dtype)
    y = jnp.cumsum(jnp.sort(spread), 1) ** -2 + jax.nn.sigmoid(x) + jnp.log(1 + noise)
    y = lax.platform_dependent(y, tpu=jnp.zeros_like, default=jnp.tanh)
    return {"y": y / 2 if halve else y, "top": y.argmax(), "bits": x.view(np.uint16), "none": None}


@slow
def test_other_primitives_keep_their_meaning_and_are_listed():
    x, at, emulated = A.copy(), np.array([1, 1, 3]), emulate(odds_and_ends)
    results, expected = emulated(x, at, halve=True), odds_and_ends(jnp.asarray(x), at, halve=True)
    assert results["y"].dtype == np.float16
    assert nrmse(results.pop("y"), expected.pop("y")) < 2e-3
    np.testing.assert_array_equal(results["bits"], expected["bits"])
    assert list(emulated.left_to_xla(x, at, halve=True)) == ["cumsum", "scatter-add", "tanh"]


def test_float64_leaves_no_rounding_and_the_x64_flag_changes_nothing():
    x = normal(50, dtype="float64")
    assert nrmse(emulate(chain, arithmetic=FLOAT64)(x, x[::-1]), chain(x, x[::-1], np)) < 1e-15
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        assert_same_bits(emulate(chain)(x, x[::-1]), chain(np.float32(x), np.float32(x[::-1]), np))


def test_a_python_number_does_not_widen_a_result_when_it_is_traced():
    assert jax.eval_shape(emulate(jnp.multiply), A, 0.1).dtype == np.float16


def two_layers(x, w):
    with jax.named_scope("first"):
        x = x @ w
    with jax.named_scope("second"):
        return (x @ w).T


@slow
def test_a_changed_operand_has_its_blocks_along_k():
    changed = emulate(two_layers, arithmetic=change_sites({"second.[ab]": "mxfp8_e4m3"}))
    a, b = round_to_format(matmul(A, B), "mxfp8_e4m3"), round_to_format(B, "mxfp8_e4m3", axis=0)
    assert_same_bits(changed(A, B), matmul(np.float16(a), np.float16(b)).T)


@pytest.mark.parametrize(
    ("layout", "channels", "outputs"),
    [(("NWC", "WIO", "NWC"), 2, 2), pytest.param(("NCW", "OIW", "NCW"), 1, 0, marks=slow)],
)
def test_a_convolution_has_a_scale_for_each_position_and_each_filter(layout, channels, outputs):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)

    def int8(x, axes):
        scale = np.abs(x).max(axes, keepdims=True) / 127
        return np.round(x / scale) * scale

    x, kernel = normal(2, 5, 5, dtype="float32"), normal(3, 5, 4, dtype="float32")
    changes = change_sites({"[ab]": Rounding("int8", block="row")}, arithmetic=FLOAT32)
    wanted = convolve(int8(x, channels), int8(kernel, tuple({0, 1, 2} - {outputs})))
    assert nrmse(emulate(convolve, arithmetic=changes)(x, kernel), wanted) < 1e-6


@pytest.mark.parametrize("chip", ["310P3", "910B3", "950PR"])
def test_changed_sites_leave_the_chips_arithmetic_everywhere_else(chip):
    def chosen(arithmetic):
        return emulate(two_layers, chip=chip, arithmetic=arithmetic).arithmetic

    def changed(**base):
        first = change_sites({"first.a": "exact", "*.a": "int8"}, **base)
        return change_sites({"first.a": "e5m2"}, arithmetic=first)

    own = get_chip(chip).arithmetic
    assert chosen(changed()) == changed(arithmetic=own)
    assert chosen(changed(arithmetic=Arithmetic())) == changed(arithmetic=Arithmetic())
    serial = dataclasses.replace(changed(), mmad="serial")
    assert chosen(serial) == changed(arithmetic=dataclasses.replace(own, mmad="serial"))


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({"first.cast": "exact"}, np.float16),
        ({"second.cast": "float8_e4m3fn"}, np.float16),
        ({"second.cast": Rounding(mode="up")}, np.float16),
        ({"second.cast": "bfloat16"}, np.float32),
    ],
)
def test_a_result_widens_only_for_its_own_cast(changes, dtype):
    assert (
        jax.eval_shape(emulate(two_layers, arithmetic=change_sites(changes)), A, B).dtype == dtype
    )


def test_a_scan_is_traced_once_however_long():
    def size(layers):
        def stack(x, ws):
            return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

        return len(str(jax.make_jaxpr(emulate(stack))(A, np.stack([B] * layers))).splitlines())

    assert size(3) == size(9)


@slow
def test_the_librarys_own_roundings_are_run_as_they_are():
    def rounded(a, b):
        return round_to_format(matmul(a, b), "hifloat8")

    assert_same_bits(emulate(rounded, chip="310P3")(A, B), rounded(A, B))


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=slow)])
def test_a_softmax_can_be_routed_to_its_kernel(axis):
    x, arithmetic = normal(300, 20, dtype="float32"), get_chip("950PR").arithmetic
    routed = emulate(jax.nn.softmax, chip="950PR", kernels=[softmax_jax.KERNEL])
    assert_same_bits(routed(x, axis), softmax_jax.softmax(x, axis, arithmetic=arithmetic))


@slow
def test_the_delta_rule_can_be_routed_to_its_kernel():
    inputs = gdr_jax.random_inputs(gdr_jax.Problem((5, 0, 3), 1, 2, 16, 8))
    arrays = [inputs[name][None] for name in ("query", "key", "value", "g", "beta")]

    @jax.jit
    def rule(q, k, v, g, beta, state):
        options = {"cu_seqlens": [0, 5, 5, 8], "state_v_first": True, "output_final_state": True}
        return gdr_jax.chunk_gated_delta_rule(
            q, k, v, g=g, beta=beta, initial_state=state, scale=0.5, **options
        )

    jax.eval_shape(rule, *arrays, inputs["initial_state"])  # jit must not reuse this trace
    routed = emulate(rule, chip="310P3", kernels=[gdr_jax.KERNEL])
    out, states = routed(*arrays, inputs["initial_state"])
    expected = gdr_jax.reference(**inputs | {"scale": 0.5}, arithmetic=get_chip("310P3").arithmetic)
    assert_same_bits(out[0], expected[0])
    np.testing.assert_array_equal(states[::2], expected[1][::2])
    np.testing.assert_array_equal(states[1], inputs["initial_state"][1])


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match=r"no rounding site is called 'third.a'; .* second.a"):
        emulate(two_layers, arithmetic=change_sites({"third.a": "int8"}))(A, B)
    with pytest.raises(ValueError, match="the function has no softmax"):
        emulate(two_layers, kernels=[softmax_jax.KERNEL])(A, B)
    with pytest.raises(ValueError, match="the function has no chunk_gated_delta_rule"):
        emulate(two_layers, kernels=[gdr_jax.KERNEL])(A, B)
    with pytest.raises(ValueError, match="no form of precision=BF16_BF16_F32_X3"):
        emulate(functools.partial(jnp.dot, precision="BF16_BF16_F32_X3"))(A, B)
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P()
    with pytest.raises(ValueError, match="cannot enter shard_map"):
        emulate(jax.shard_map(jnp.dot, mesh=mesh, in_specs=whole, out_specs=whole))(A, B)
    with pytest.raises(TypeError, match="fun must be a function"):
        emulate(A)
    with pytest.raises(TypeError, match="kernels may hold"):
        emulate(jnp.dot, kernels=["softmax"])
