"""Every family's layer, against what transformers and flash-linear-attention saved and computed."""

import dataclasses

import chex
import jax
import pytest

from gdr_jax.nnx import Config, export_layer, load_layer
from gdr_jax.nnx.families import FAMILIES, MODEL_TYPES, as_config, find_family
from tests.gdr_jax.nnx.definition import parameters_of, run_definition
from tests.gdr_jax.nnx.layers import CONFIG, assert_close, new_layer, recorded, saved, write_folder

pytestmark = pytest.mark.unoptimised
MODELS = (
    *("qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp", "lara_mini"),
    *("olmo_hybrid", "olmo_hybrid-positive"),
    *("gated_deltanet", "gated_deltanet-biased", "gated_deltanet-bare", "kda", "kda-bounded"),
    *("kimi_linear", "glm5_next", "glm5_next-unbounded"),
    *("bailing_hybrid", "bailing_hybrid-unbounded"),
)
QWEN = "model.layers.0.linear_attn."


def assert_defines(layer, model):
    y, _ = run_definition(layer.config, parameters_of(layer), recorded()["x"])
    assert_close(y, recorded()[f"{model}/y"])


def test_every_model_type_has_a_recorded_model():
    assert {model.partition("-")[0] for model in MODELS} | {"qwen3_5", "qwen3_next"} == {
        *MODEL_TYPES
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_what_is_loaded_defines_the_sources_function_and_is_exported_as_it_came(model, tmp_path):
    config, tensors = saved(model)
    layer = load_layer(write_folder(tmp_path, config, tensors), 0)
    assert_defines(layer, model)
    chex.assert_trees_all_equal(export_layer(layer), tensors, strict=True)


@pytest.mark.parametrize(
    "model",
    [
        "kda-bounded",
        *(
            pytest.param(model, marks=pytest.mark.slow)
            for model in ("gated_deltanet-bare", "kimi_linear")
        ),
    ],
)
def test_the_layer_computes_that_function(model, tmp_path):
    layer = load_layer(write_folder(tmp_path, *saved(model)), 0)
    assert_close(layer(recorded()["x"]), recorded()[f"{model}/y"])


@pytest.mark.slow
def test_its_gradient_is_the_sources(tmp_path):
    model = "gated_deltanet-biased"
    layer, data = load_layer(write_folder(tmp_path, *saved(model)), 0), recorded()
    y, pull_back = jax.vjp(layer, data["x"])
    assert_close((y, *pull_back(data["dy"])), (data[f"{model}/y"], data[f"{model}/dx"]))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_export_by_family_gives_the_names_that_the_source_saves(model, tmp_path):
    config, tensors = saved(model)
    layer = load_layer(write_folder(tmp_path, config, tensors), 0)
    exported = export_layer(layer, family=find_family(config))
    assert exported.keys() == {name.replace(".dense.", ".o_proj.") for name in tensors}
    if model.startswith("olmo"):  # cut at q, k and v, where transformers cuts equal thirds
        assert [len(exported[f"{QWEN}{x}_conv1d.weight"]) for x in "qkv"] == [12, 12, 16]
    else:
        assert all(exported.get(name, x).shape == x.shape for name, x in tensors.items())
    assert_defines(load_layer(write_folder(tmp_path, config, exported), 0), model)


def test_an_mlx_export_is_read_and_written_back_in_its_layout(tmp_path):
    config, tensors = saved("qwen4")
    tensors = {f"language_model.{n}": x.mT.copy() if "conv" in n else x for n, x in tensors.items()}
    layer = load_layer(write_folder(tmp_path, {"text_config": config}, tensors), 0)
    assert_defines(layer, "qwen4")
    chex.assert_trees_all_equal(export_layer(layer), tensors, strict=True)


@pytest.mark.parametrize(
    ("model", "keys", "fields"),
    [
        ("qwen3_5_moe", {"output_gate_type": "sigmoid"}, {"output_gate_type": "sigmoid"}),
        ("qwen3_5_moe", {"output_gate_type": "swish", "allow_neg_eigval": False}, {}),
        ("olmo_hybrid", {"linear_use_gate": False}, {"use_gate": False}),
        ("gated_deltanet", {"output_gate_activation": "sigmoid"}, {"output_gate_type": "sigmoid"}),
        ("glm5_next-unbounded", {"linear_attn_config": {"head_dim": 6}}, {"decay_lower_bound": -5}),
        (
            "kimi_linear",
            {"linear_attn_config": {"gate_lower_bound": -4, "use_full_rank_gate": True}},
            {"decay_lower_bound": -4, "output_gate_rank": None},
        ),
    ],
)
def test_a_key_is_honoured(model, keys, fields):
    config = saved(model)[0]
    assert as_config(config | keys) == dataclasses.replace(as_config(config), **fields)


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("qwen4", "output_gate_type", "tanh"),
        ("qwen4", "hidden_act", "relu"),
        ("qwen4", "linear_allow_neg_eigval", True),
        ("qwen4", "conv_bias", True),
        ("qwen4", "linear_qk_norm", "rms"),
        ("qwen4", "model_type", "qwen9_text"),
        ("olmo_hybrid", "output_gate_type", "sigmoid"),
        ("olmo_hybrid", "linear_allow_neg_eigval", "false"),
        ("gated_deltanet", "model_type", "comba"),
        ("gated_deltanet", "expand_v", 1.3),
        ("gated_deltanet", "num_heads", None),
        ("gated_deltanet", "lower_bound", -5),
        ("kda", "lower_bound", 5),
        ("kimi_linear", "linear_attn_config", {"use_rope": True}),
        ("bailing_hybrid", "no_kda_lora", False),
    ],
)
def test_a_key_that_is_not_modelled_is_refused_by_name(model, key, value):
    with pytest.raises((TypeError, ValueError), match=key):
        as_config(saved(model)[0] | {key: value})


@pytest.mark.parametrize(
    ("keys", "stored", "message"),
    [
        ({}, "qweight", "the layer is quantized"),
        ({}, "weight_packed", "the layer is quantized"),
        ({"quantization_config": {"quant_method": "exl3"}}, "trellis", "the layer is quantized"),
        ({}, "base_layer.weight", "merge adapters first"),
        ({"model_type": "mamba2"}, "weight", "'mamba2' is an unknown family"),
    ],
)
def test_a_quantized_or_unknown_model_is_refused_as_that(keys, stored, message, tmp_path):
    config, tensors = saved("qwen4")
    tensors[f"{QWEN}in_proj_qkv.{stored}"] = tensors.pop(f"{QWEN}in_proj_qkv.weight")
    with pytest.raises(ValueError, match=message):
        load_layer(write_folder(tmp_path, config | keys, tensors), 0)


def test_a_key_beside_the_text_config_is_not_passed_over():
    with pytest.raises(ValueError, match="output_gate_type='sigmoid'"):
        as_config({"text_config": saved("qwen3_5_moe")[0], "output_gate_type": "sigmoid"})


def test_a_config_can_stand_in_for_a_family_that_is_not_named(tmp_path):
    config, tensors = saved("olmo_hybrid")
    sizes = {key: x for key, x in config.items() if key != "model_type"}
    with pytest.raises(ValueError, match="must have a model_type"):
        load_layer(write_folder(tmp_path, sizes, tensors), 0)
    assert_defines(load_layer(tmp_path, 0, config=as_config(config)), "olmo_hybrid")


def test_a_parameter_stored_twice_is_refused(tmp_path):
    config, tensors = saved("qwen4")
    tensors[f"{QWEN}g_proj.weight"] = tensors[f"{QWEN}in_proj_z.weight"]
    with pytest.raises(ValueError, match=r"more than once, in \S*g_proj.weight, \S*in_proj_z"):
        load_layer(write_folder(tmp_path, config, tensors), 0)


def test_a_layer_is_not_exported_to_a_family_that_would_run_it_differently():
    layer = new_layer(dataclasses.replace(CONFIG, linear_allow_neg_eigval=True))
    assert export_layer(layer).keys() <= set(FAMILIES["gated_deltanet"].tensors)
    with pytest.raises(ValueError, match="qwen3_5 always has linear_allow_neg_eigval=False"):
        export_layer(layer, family="qwen3_5")
    with pytest.raises(ValueError, match="conv_bias=True needs use_short_conv=True"):
        Config(8, 1, 1, 4, 4, conv_bias=True, use_short_conv=False)
