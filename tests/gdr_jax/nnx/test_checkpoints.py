"""Loading and exporting, against transformers' own files and results."""

import json
import shutil
import subprocess
import sys

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from gdr_jax.nnx import export_layer, load_layer
from tests.datasets import ROOT, data_path, load_arrays
from tests.gdr_jax.nnx.layers import (
    PREFIXES,
    assert_close,
    new_layer,
    results_and_gradients,
    vectors,
    write_folder,
)

pytestmark = pytest.mark.unoptimised
both_families = pytest.mark.parametrize("family", PREFIXES)
PREFIX = PREFIXES["qwen3_5"]
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"  # holds layer 2


def saved_model(family):
    return data_path(f"qwen-layer/tiny_{family}")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(saved_model("qwen3_5"), tmp_path / "model")


@both_families
def test_outputs_and_gradients_match_transformers(family, tmp_path):
    data, config, tensors = vectors(family)
    layer = load_layer(write_folder(tmp_path, config, tensors), 2)
    gradients = {name: data["grad." + name.removeprefix(PREFIXES[family])] for name in tensors}
    expected = {"y": data["y"], "x": data["dx"], **gradients}
    assert_close(results_and_gradients(layer, data["x"], data["dy"]), expected)
    y, cache = layer.extend(data["x"], layer.init_cache(2))
    assert_close((y, cache.state), (data["y_f64"], data["final_state_f64"]))


@both_families
def test_a_model_saved_by_transformers_loads(family):
    outputs = load_arrays("qwen-layer/tiny_outputs.npz")
    layer = load_layer(str(saved_model(family)), 2, param_dtype=jnp.float32)
    assert_close(layer(outputs["x"]), outputs[family])


@pytest.mark.slow
@both_families
def test_stored_types_work_in_float32_and_in_bfloat16(family):
    outputs = load_arrays("qwen-layer/tiny_outputs.npz")
    assert_close(load_layer(saved_model(family), 2)(outputs["x"]), outputs[family])
    y = load_layer(saved_model(family), 2, dtype=jnp.bfloat16)(outputs["x"])
    assert y.dtype == jnp.bfloat16
    # transformers rounds at other places in bfloat16, and is itself 9e-3 off.
    assert_close(y, outputs[family], 1.5 * 9e-3)


@both_families
def test_load_export_load_keeps_names_types_and_bits(family, tmp_path):
    source = saved_model(family)
    stored = {
        name: tensor
        for path in source.glob("*.safetensors")
        for name, tensor in load_file(path).items()
        if name.startswith(PREFIXES[family])
    }
    exported = export_layer(load_layer(source, 2, dtype=jnp.bfloat16))
    chex.assert_trees_all_equal(exported, stored, strict=True)
    write_folder(tmp_path, json.loads((source / "config.json").read_text()), exported)
    chex.assert_trees_all_equal(export_layer(load_layer(tmp_path, 2)), stored, strict=True)


def test_a_new_layer_can_be_written_for_either_family(tmp_path):
    layer, config = new_layer(), vectors("qwen3_next")[1]
    tensors = export_layer(layer, prefix="layers.5.linear_attn.", family="qwen3_next")
    assert "layers.5.linear_attn.in_proj_ba.weight" in tensors
    again = load_layer(write_folder(tmp_path, config, tensors), 5)
    chex.assert_trees_all_equal(
        export_layer(again, prefix="", family="qwen3_5"), export_layer(layer)
    )


def test_a_float32_a_log_in_a_bfloat16_checkpoint_gives_the_right_decay(tmp_path):
    _, config, tensors = vectors("qwen3_5")
    tensors = {name: np.zeros_like(x, jnp.bfloat16) for name, x in tensors.items()}
    tensors[PREFIX + "A_log"] = np.float32([2, 2, 2.001, 2.001])
    layer = load_layer(write_folder(tmp_path, config, tensors), 2, dtype=jnp.bfloat16)
    cache = layer.init_cache(1)
    _, cache = layer.extend(jnp.ones((1, 1, 24)), cache._replace(state=cache.state + 1))
    expected = -5.121703 * np.exp([0, 0, 0.001, 0.001])  # bfloat16 would round 2.001 to 2
    np.testing.assert_allclose(np.log(cache.state[0, :, 0, 0]), expected, rtol=1e-6)


def test_shards_of_other_layers_are_not_needed(folder):
    (folder / "model-00001-of-00002.safetensors").unlink()
    assert load_layer(folder, 2).A_log.shape == (6,)
    with pytest.raises(FileNotFoundError, match=r"model-00001-of-00002\.safetensors is missing"):
        load_layer(folder, 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_keep_them_load_alike(folder, encoding):
    expected = export_layer(load_layer(folder, 2))
    text = (folder / "config.json").read_text().replace("\n", "\r\n")
    assert '"hidden_size": 16,' in text
    text = text.replace('"hidden_size": 16,', '"hidden_size": 16.0,')
    (folder / "config.json").write_bytes(text.encode(encoding))
    (folder / INDEX).unlink()
    (folder / f"._{SHARD}").write_text("macOS leaves these")
    (folder / SHARD).rename(folder.parent / "blob")
    (folder / SHARD).symlink_to("../blob")  # as in the Hugging Face cache
    chex.assert_trees_all_equal(export_layer(load_layer(folder, 2)), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("dt_bias", None, f"lacks {PREFIX}dt_bias"),
        ("in_proj_qkv.weight", None, f"lacks {PREFIX}in_proj_qkv.weight"),
        ("conv1d.weight", np.zeros((96, 2, 2)), "conv1d.weight must have shape [96, 1, 4] to"),
        ("out_proj.weight", np.zeros((32, 24)), "[24, 32] to match config.json; got [32, 24]"),
        ("in_proj_z.weight", np.zeros((32, 24), np.int8), "in_proj_z.weight must have type F32"),
        ("out_proj.weight_scale_inv", np.ones(1), f"holds {PREFIX}out_proj.weight_scale_inv"),
    ],
)
def test_a_wrong_tensor_is_named(name, tensor, message, tmp_path):
    _, config, tensors = vectors("qwen3_5")
    tensors = {n: x for n, x in (tensors | {PREFIX + name: tensor}).items() if x is not None}
    with pytest.raises(ValueError, match=r"linear_attn") as raised:
        load_layer(write_folder(tmp_path, config, tensors), 2)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda data: data[:50], "config.json is not valid JSON"),
        ("config.json", lambda _: b"", "config.json is empty"),
        ("config.json", lambda data: data.replace(b'heads": 6', b'heads": 6.5'), "got 6.5"),
        ("config.json", lambda _: b"[]", "must hold a JSON object; got list"),
        ("config.json", lambda _: b'{"hidden_size": 16}', "lacks linear_num_key_heads"),
        ("config.json", lambda data: data.replace(b'"silu"', b'"gelu"'), "hidden_act must be"),
        ("config.json", lambda data: data.replace(b'heads": 6', b'heads": "6"'), "whole number"),
        (SHARD, lambda data: data[:-9], f"{SHARD} is cut short"),
        (SHARD, lambda _: b"", f"{SHARD} is cut short"),
        (SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (INDEX, lambda _: b"{}", "must have a weight_map"),
        (INDEX, lambda data: data.replace(b'"model-0', b'"../model-0'), "a file of its folder"),
        (INDEX, lambda data: data.replace(b"00002-of", b"00001-of"), "which the index places"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_layer(folder, 2)


@pytest.mark.parametrize("index", [1, 20])
def test_a_layer_that_is_not_there_lists_those_that_are(folder, index):
    with pytest.raises(ValueError, match=rf"layers\.{index}\.linear_attn.* layers are: 0, 2"):
        load_layer(folder, index)


def test_a_folder_without_weights_says_so(folder):
    with pytest.raises(FileNotFoundError, match=r"is not a folder.*downloaded first"):
        load_layer(folder / "config.json", 2)
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors file"):
        load_layer(folder, 2)


@pytest.mark.slow
def test_flax_is_imported_on_first_use_and_torch_never():
    code = (
        "import sys, gdr_jax; assert 'flax' not in sys.modules\n"
        "gdr_jax.nnx.load_layer; assert 'flax' in sys.modules and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
