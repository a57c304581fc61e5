"""Layers, inputs and checkpoint folders for the tests. They share sizes to compile less."""

import json
from functools import cache

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from gdr_jax.nnx import Config, GatedDeltaNet, export_layer
from tests.datasets import load_arrays
from tests.gdr_jax.oracle import relative_rms

# Some hundred float32 roundings. A wrong order, tap or mask is off by far more.
TOLERANCE = 1e-5
CONFIG = Config(24, 2, 4, 16, 8)
PREFIXES = {
    "qwen3_5": "model.language_model.layers.2.linear_attn.",
    "qwen3_next": "model.layers.2.linear_attn.",
}


def new_layer(config=CONFIG, **options):
    return GatedDeltaNet(config, rngs=nnx.Rngs(0), **options)


def inputs(rows=2, length=70, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, length, 24), np.float32)


def used_cache(layer, rows=2):
    random = np.random.default_rng(3)
    return jax.tree.map(lambda x: random.standard_normal(x.shape, "f"), layer.init_cache(rows))


def take(tree, *index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def assert_close(actual, expected, tolerance=TOLERANCE):
    errors = jax.tree.map(relative_rms, actual, expected)
    assert all(error <= tolerance for error in jax.tree.leaves(errors)), errors


def results_and_gradients(layer, x, d_y, **options):
    """y, and the gradients of `sum(y * d_y)` under the checkpoint's names."""
    y, pull_back = jax.vjp(lambda layer, x: layer(x, **options), layer, x)
    d_layer, d_x = pull_back(d_y)
    return {"y": y, "x": d_x, **export_layer(d_layer)}


def vectors(family):
    """transformers' results for a family, then its config.json and tensors."""
    data = load_arrays(f"qwen-layer/{family}.npz")
    config = json.loads(str(data["config"]))
    tensors = {
        PREFIXES[family] + name.removeprefix("param."): np.ascontiguousarray(value)
        for name, value in data.items()
        if name.startswith("param.")
    }
    return data, ({"text_config": config} if family == "qwen3_5" else config), tensors


@cache
def recorded():
    return load_arrays("qwen-layer/families.npz")


def saved(model):
    """Its config.json, and its first layer's tensors."""
    start = f"{model}/tensors/"
    tensors = {n.removeprefix(start): x for n, x in recorded().items() if n.startswith(start)}
    return json.loads(recorded()[f"{model}/config"].tobytes()), tensors


def write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.asarray(x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder
