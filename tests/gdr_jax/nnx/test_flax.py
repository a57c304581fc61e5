"""What Flax users expect of a layer: initialisers, LoRA, sow, forward mode and export."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gdr_jax import recurrent_gated_delta_rule
from gdr_jax.nnx import export_layer, linen_layer
from tests.gdr_jax.nnx.definition import parameters_of, run_definition
from tests.gdr_jax.nnx.layers import CONFIG, assert_close, inputs, new_layer

pytestmark = pytest.mark.unoptimised


def test_each_initialiser_reaches_its_parameters():
    kinds = ("kernel", "out_kernel", "conv", "A_log", "dt_bias", "scale")
    options = {
        f"{x}_init": lambda _, shape, __, n=n: np.full(shape, n) for n, x in enumerate(kinds)
    }
    values = {name: set(x.flat) for name, x in parameters_of(new_layer(**options)).items()}
    expected = {f"{x}_kernel": {0} for x in "qkvzab"} | {f"{x}_conv": {2} for x in "qkv"}
    expected |= {"out_kernel": {1}, "A_log": {3}, "dt_bias": {4}, "norm_scale": {5}}
    assert values == expected
    with pytest.raises(ValueError, match=r"scale_init must return shape \[8\]; got \[\]"):
        new_layer(scale_init=lambda *_: 1.0)


def test_parameters_and_adapters_carry_sharding_metadata():
    with jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"), devices=jax.devices()[:1])):

        def make():
            taps = nnx.with_partitioning(nnx.initializers.ones, ("data", None))
            layer = new_layer(hidden_axis="data", heads_axis="model", conv_init=taps)
            layer.add_lora(2, rngs=nnx.Rngs(0))
            return layer

        specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(nnx.eval_shape(make))))
    assert specs["q_kernel"] == specs["b_kernel"] == jax.P("data", "model")
    assert specs["out_kernel"] == jax.P("model", "data")
    assert specs["A_log"] == jax.P("model")
    assert specs["v_conv"] == jax.P("data", None)
    assert specs["lora"]["out_kernel"] == {
        "lora_a": jax.P("model", None),
        "lora_b": jax.P(None, "data"),
    }


@pytest.mark.slow
def test_adapters_start_at_zero_act_as_their_product_and_are_exported():
    layer, x = new_layer(), inputs(length=1)
    before, expected = export_layer(layer), parameters_of(layer)
    layer.add_lora(2, alpha=6, kernels=["v_kernel", "out_kernel"], rngs=nnx.Rngs(1))
    chex.assert_trees_all_equal(export_layer(layer), before)
    assert len(jax.tree.leaves(nnx.state(layer, nnx.LoRAParam))) == 4
    for name, adapter in layer.lora.items():
        second = np.random.default_rng(0).standard_normal(adapter.lora_b.shape, np.float32)
        adapter.lora_b.set_value(jnp.asarray(second))
        expected[name] += 3 * np.float64(adapter.lora_a[...]) @ second
    assert_close(layer(x), run_definition(CONFIG, expected, x)[0])
    assert_close(export_layer(layer)["out_proj.weight"], expected["out_kernel"].T)
    with pytest.raises(ValueError, match="has adapters already"):
        layer.add_lora(2, rngs=nnx.Rngs(1))
    layer.merge_lora()
    assert_close(parameters_of(layer), expected)
    with pytest.raises(ValueError, match="each of kernels must be one of q_kernel"):
        layer.add_lora(2, kernels=["q_conv"], rngs=nnx.Rngs(1))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*sow")
def test_the_sown_values_are_the_rules_inputs():
    layer, x = new_layer(sow_intermediates=True), inputs(length=5)
    _, seen = nnx.capture(layer, nnx.Intermediate)(x)
    tokens = {name: value[0] for name, value in nnx.to_pure_dict(seen).items()}
    _, state = recurrent_gated_delta_rule(**tokens, output_final_state=True)
    assert_close(state, run_definition(CONFIG, parameters_of(layer), x)[1])
    np.testing.assert_allclose(np.linalg.norm(tokens["q"], axis=-1), 1, rtol=1e-3)

    variables = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    module = linen_layer(CONFIG, sow_intermediates=True)
    _, collections = module.apply(variables, x, mutable="intermediates")
    assert_close(collections["intermediates"]["g"][0], tokens["g"])


@pytest.mark.filterwarnings("error:.*(sow|unknown module paths)")
def test_a_linen_layer_that_is_called_twice_sows_twice():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            mixer = linen_layer(CONFIG, sow_intermediates=True)
            return mixer(mixer(x))

    x = inputs(length=1)
    variables = jax.eval_shape(Twice().init, jax.random.key(0), x)
    assert list(variables) == ["params"]
    _, sown = jax.eval_shape(lambda v: Twice().apply(v, x, mutable="intermediates"), variables)
    counts = {name: len(values) for name, values in sown["intermediates"]["ToLinen_0"].items()}
    assert counts == dict.fromkeys(["q", "k", "v", "g", "beta"], 2)


@pytest.mark.slow
def test_forward_mode_gives_the_definitions_slope():
    layer, x, direction = new_layer(chunk_size=4), inputs(length=9), inputs(length=9, seed=1)
    ahead, behind = (
        run_definition(CONFIG, parameters_of(layer), x + step * np.float64(direction))[0]
        for step in (1e-6, -1e-6)
    )
    assert_close(jax.jvp(layer, (x,), (direction,))[1], (ahead - behind) / 2e-6)


def test_the_chunk_size_reaches_the_rule():
    traced = jax.jit(new_layer(chunk_size=7)).trace(inputs())
    assert "x7x7xf32" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
def test_one_export_serves_any_batch_and_length():
    layer = new_layer()
    rows, length = jax.export.symbolic_shape("B, T")

    def run(x, mask):
        return layer.extend(x, layer.init_cache(x.shape[0]), mask=mask)

    exported = jax.export.export(jax.jit(run))(
        jax.ShapeDtypeStruct((rows, length, 24), np.float32),
        jax.ShapeDtypeStruct((rows, length), bool),
    )
    for x in (inputs(1, 1), inputs(3, 21)):
        y, cache = exported.call(x, np.ones(x.shape[:2], bool))
        assert_close((y, cache.state), run_definition(CONFIG, parameters_of(layer), x))
