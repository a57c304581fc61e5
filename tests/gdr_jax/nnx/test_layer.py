"""Packing, padding, the cache, types and arguments of the layer."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gdr_jax.nnx import Config, linen_layer
from npu_model import EXACT
from tests.gdr_jax.nnx.layers import CONFIG, assert_close, inputs, new_layer, results_and_gradients
from tests.gdr_jax.settings import unusual_settings

pytestmark = pytest.mark.unoptimised
LAYOUTS = {
    "5 and 7 tokens": [(1, 5), (2, 7), (0, 58)],
    "padding on the left": [(0, 5), (1, 9), (0, 56)],
    "shorter than the convolution": [(1, 1), (2, 2), (1, 1), (3, 3), (4, 63)],
    "holes": [(1, 2), (0, 1), (1, 1), (0, 9), (1, 7), (0, 3), (2, 47)],
}


@pytest.fixture(scope="module")
def layer():
    return new_layer()


def ids_of(layout):
    ids = np.repeat(*zip(*LAYOUTS[layout], strict=True))
    return np.int32([ids, ids[::-1]])


def documents(ids):
    for row, row_ids in enumerate(ids):
        live = np.flatnonzero(row_ids)
        for positions in np.split(live, np.flatnonzero(np.diff(row_ids[live])) + 1):
            yield row, positions


def each_alone(layer, x, d_y, ids):
    """The results of running each document at the start of a row. What follows cannot reach it."""
    total = None
    for row, positions in documents(ids):
        moved = np.zeros((2, *x.shape), np.float32)
        moved[:, 0, : len(positions)] = x[row, positions], d_y[row, positions]
        results = jax.tree.map(np.array, results_and_gradients(layer, *moved))
        for name in ("y", "x"):
            own, results[name] = results[name][0, : len(positions)], np.zeros_like(x)
            results[name][row, positions] = own
        total = results if total is None else jax.tree.map(np.add, total, results)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_documents_run_as_if_alone_whatever_the_padding_holds(layer, layout):
    x, d_y, ids = inputs(), inputs(seed=1), ids_of(layout)
    x[ids == 0] = np.nan
    results = results_and_gradients(layer, x, d_y, segment_ids=ids)
    assert_close(results, each_alone(layer, x, d_y, ids))
    assert not results["y"][ids == 0].any()
    assert not results["x"][ids == 0].any()


def test_neither_a_gradient_nor_a_nan_crosses_a_boundary(layer):
    x, d_y, ids = inputs(), inputs(seed=1), ids_of("5 and 7 tokens")
    d_y[0, :5] = 0
    clean = results_and_gradients(layer, x, d_y, segment_ids=ids)
    assert not clean["x"][0, :5].any()
    x[0, 4] = np.nan
    spoiled = results_and_gradients(layer, x, d_y, segment_ids=ids)
    assert np.isnan(spoiled["y"][0, 4]).all()
    for name in ("y", "x"):
        np.testing.assert_array_equal(spoiled[name][0, 5:], clean[name][0, 5:])


@pytest.mark.slow
def test_new_boundaries_do_not_recompile(layer):
    chex.clear_trace_counter()
    run = nnx.jit(chex.assert_max_traces(lambda layer, x, ids: layer(x, segment_ids=ids), n=1))
    for ids in map(ids_of, LAYOUTS):
        assert_close(run(layer, inputs(), ids), layer(inputs(), segment_ids=ids))


def run_in_parts(layer, x, sizes, mask=None):
    cache, outputs, ends = layer.init_cache(len(x)), [], np.cumsum(sizes)
    for start, stop in zip(ends - sizes, ends, strict=True):
        part = None if mask is None else mask[:, start:stop]
        y, cache = layer.extend(x[:, start:stop], cache, mask=part)
        outputs.append(y)
    return np.concatenate(outputs, axis=1), cache


@pytest.mark.parametrize(
    "sizes",
    [
        [20, 0, 20, *[1] * 10, 20],
        [1] * 70,
        pytest.param([20, 16, 2, 3, 29], marks=pytest.mark.slow),
    ],
    ids=["mixed", "decoding", "uneven"],
)
def test_any_split_over_calls_equals_one_call(layer, sizes):
    y, cache = run_in_parts(layer, inputs(), sizes)
    assert_close((y, cache), run_in_parts(layer, inputs(), [70]))
    assert_close(y, layer(inputs()))
    chex.assert_trees_all_equal_shapes_and_dtypes(cache, layer.init_cache(2))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[70], [1] * 70], ids=["prefill", "decoding"])
def test_masked_tokens_leave_no_trace_in_the_cache(layer, sizes):
    x, mask = inputs(), np.zeros((2, 70), bool)
    mask[0, 50:] = mask[1, :17] = mask[1, [30, 32, 40]] = True
    x[~mask] = np.inf
    y, cache = run_in_parts(layer, x, sizes, mask)
    assert not y[~mask].any()
    assert_close(
        (y[mask].reshape(2, 20, 24), cache), run_in_parts(layer, x[mask].reshape(2, 20, 24), [20])
    )


@pytest.mark.slow
@pytest.mark.parametrize("taps", [1, 2, 7])
def test_other_lengths_of_convolution_pack_and_decode(taps):
    layer = new_layer(dataclasses.replace(CONFIG, linear_conv_kernel_dim=taps))
    x = inputs(length=12)
    packed = layer(x, segment_ids=[[1] * 3 + [2] * 9] * 2)
    assert_close(packed[:, 3:], run_in_parts(layer, x[:, 3:], [1] * 9)[0])


@pytest.mark.slow
def test_initial_values_are_sound_in_bfloat16():
    layer = new_layer(Config(8, 1, 4096, 4, 1), param_dtype=jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(layer)} == {np.dtype(jnp.bfloat16)}
    rates, steps = (
        np.exp(np.float64(layer.A_log[...])),
        jax.nn.softplus(np.float32(layer.dt_bias[...])),
    )
    assert 1 <= rates.min() < 1.1 < 15 < rates.max() < 16.2
    assert 0.00095 < steps.min() < 0.0011 < 0.09 < steps.max() < 0.102


@pytest.mark.slow
def test_bfloat16_work_keeps_float32_parameters_gradients_and_cache(layer):
    narrow, d_y = new_layer(dtype=jnp.bfloat16), inputs(seed=1).astype(jnp.bfloat16)
    ids = ids_of("holes")
    results = results_and_gradients(narrow, inputs(), d_y, segment_ids=ids)
    # About ten roundings to 8 bits lie between the input and a gradient.
    assert_close(
        results, results_and_gradients(layer, inputs(), np.float32(d_y), segment_ids=ids), 0.03
    )
    assert results.pop("y").dtype == jnp.bfloat16
    cache = narrow.extend(inputs(length=1), narrow.init_cache(2))[1]
    assert {x.dtype for x in jax.tree.leaves((results, cache))} == {np.dtype(np.float32)}


@pytest.mark.slow
def test_results_do_not_depend_on_global_settings(layer):
    def run(layer):
        return results_and_gradients(layer, inputs(), inputs(seed=1), segment_ids=ids_of("holes"))

    usual = run(layer)
    with unusual_settings():
        chex.assert_trees_all_equal(run(new_layer()), usual, strict=True)


@pytest.mark.slow
def test_stacked_layers_run_under_scan_and_remat(layer):
    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    def apply_all(layer, x):
        return nnx.remat(lambda layer, x: layer(x))(layer, x)

    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), layer)
    gradient = nnx.grad(lambda *both: apply_all(*both).sum(), argnums=1)(stacked, inputs())
    assert_close(gradient, jax.grad(lambda x: layer(layer(x)).sum())(inputs()))


def test_the_linen_form_has_the_same_parameters_and_results(layer):
    module = linen_layer(dataclasses.asdict(CONFIG))
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}
    chex.assert_trees_all_equal_shapes(module.init(jax.random.key(0), inputs()), variables)
    assert_close(module.apply(variables, inputs()), layer(inputs()))
    results = module.apply(variables, inputs(), layer.init_cache(2), nnx_method="extend")
    assert_close(results, layer.extend(inputs(), layer.init_cache(2)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_layer_lowers_for_accelerators(layer, platform):
    def run(x, ids):
        return results_and_gradients(layer, x, x, segment_ids=ids)

    exported = jax.export.export(jax.jit(run), platforms=[platform])(inputs(), ids_of("holes"))
    assert "2x2x2x2x64x64xf32" in exported.mlir_module()  # every chunk of every head at once


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(inputs()[0]), ValueError, "x must have shape [B, T, hidden_size=24]"),
        (lambda f: f(np.zeros((2, 3, 24), int)), TypeError, "x must have type float32"),
        (lambda f: f(inputs(), segment_ids=[[1]]), ValueError, "shape [B=2, T=70]; got [1, 1]"),
        (lambda f: f(inputs(), sequence_axis="t"), ValueError, "enclosing jax.shard_map"),
        (lambda f: f.extend(inputs(), None), TypeError, "cache must be a Cache"),
        (lambda f: f.extend(inputs(), f.init_cache(3)), ValueError, "B=2; got [3, 3, 2, 16]"),
        (lambda f: f.extend(inputs(), f.init_cache(2), mask=[[1]]), ValueError, "mask must have"),
        (lambda f: f.init_cache(-1), ValueError, "batch must be at least 0; got -1"),
        (lambda _: new_layer(24), TypeError, "config must be a Config or a dict"),
        (lambda _: Config(24, 2, 3, 16, 8), ValueError, "multiple of linear_num_key_heads (2)"),
        (lambda _: Config(0, 2, 4, 16, 8), ValueError, "hidden_size must be from 1 to"),
        (
            lambda _: Config(8, 1, 1, 4, 4, rms_norm_eps=0),
            ValueError,
            "rms_norm_eps must be above 0",
        ),
        (lambda _: new_layer(dtype=jnp.int8), TypeError, "dtype must be one of float32"),
        (lambda _: new_layer(param_dtype=None), TypeError, "param_dtype must be one of"),
        (lambda _: new_layer(arithmetic="exact"), TypeError, "arithmetic must be an Arithmetic"),
    ],
)
def test_bad_arguments_are_named(layer, call, error, message):
    with pytest.raises(error) as raised:
        call(layer)
    assert message in str(raised.value)


@pytest.mark.slow
def test_the_implementation_reaches_the_rule_however_the_layer_is_made():
    x, wide = inputs(length=2), Config(24, 1, 1, 257, 8)
    with pytest.raises(ValueError, match="'pallas_tpu' takes Dk up to 256"):
        new_layer(wide, implementation="pallas_tpu")(x)
    with pytest.raises(ValueError, match="'pallas_gpu' takes Dk up to 128"):
        linen_layer(wide, implementation="pallas_gpu").init(jax.random.key(0), x)
    with pytest.raises(ValueError, match="at most one of arithmetic and implementation"):
        new_layer(arithmetic=EXACT, implementation="xla")


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_tpu"])
def test_the_kernels_give_the_same_layer(implementation):
    x, ids = inputs(), np.int32([[1] * 5 + [2] * 65, [0] * 5 + [1] * 65])
    run = jax.jit(lambda layer: results_and_gradients(layer, x, x[::-1], segment_ids=ids))
    assert_close(run(new_layer(implementation=implementation)), run(new_layer()))
