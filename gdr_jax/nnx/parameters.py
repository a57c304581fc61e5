"""The layer's parameters: their names, shapes, axes and usual initial values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.nnx.config import Config

# At first exp(A_log) is uniform in one range and softplus(dt_bias) log-uniform in the other, so
# that heads remember from one token to a thousand.
INITIAL_RATES = (1, 16)
INITIAL_STEPS = (0.001, 0.1)


class Parameter(NamedTuple):
    """Channels are head by head, and a convolution's last tap is the current token's."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # "hidden", "heads", or None for one that is never sharded
    kind: str  # its initialiser is the layer's argument `<kind>_init`


def list_parameters(config: Config) -> dict[str, Parameter]:
    """One array for each part, so that each can be sharded over its own heads."""
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    decays = heads * config.linear_key_head_dim if config.per_channel_decay else heads
    convolved = {"q": keys, "k": keys, "v": values}
    widths = convolved | ({"z": values} if config.use_gate else {}) | {"a": decays, "b": heads}
    ranks = {"z": config.output_gate_rank, "a": config.decay_rank}

    found = {}
    for name, width in widths.items():
        if rank := ranks.get(name):
            found[f"{name}_down"] = Parameter((hidden, rank), ("hidden", None), "kernel")
            found[f"{name}_kernel"] = Parameter((rank, width), (None, "heads"), "kernel")
        else:
            found[f"{name}_kernel"] = Parameter((hidden, width), ("hidden", "heads"), "kernel")
    if config.output_gate_bias:
        found["z_bias"] = Parameter((values,), ("heads",), "bias")
    for name, width in convolved.items() if config.use_short_conv else ():
        shape = (config.linear_conv_kernel_dim, width)
        found[f"{name}_conv"] = Parameter(shape, (None, "heads"), "conv")
        if config.conv_bias:
            found[f"{name}_conv_bias"] = Parameter((width,), ("heads",), "bias")
    return found | {
        "A_log": Parameter((heads,), ("heads",), "A_log"),
        "dt_bias": Parameter((decays,), ("heads",), "dt_bias"),
        "norm_scale": Parameter((config.linear_value_head_dim,), (None,), "scale"),
        "out_kernel": Parameter((values, hidden), ("heads", "hidden"), "out_kernel"),
    }


def initial_taps(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.uniform(key, shape, dtype, -(shape[0] ** -0.5), shape[0] ** -0.5)


def initial_a_log(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.log(jax.random.uniform(key, shape, dtype, *INITIAL_RATES))


def initial_dt_bias(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    steps = jnp.exp(jax.random.uniform(key, shape, dtype, *np.log(INITIAL_STEPS).tolist()))
    return jnp.log(jnp.expm1(steps))
