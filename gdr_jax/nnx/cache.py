"""What the layer carries from one call to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from gdr_jax.fast.checks import float_array
from gdr_jax.nnx.config import Config


class Cache(NamedTuple):
    """The convolution's last inputs, oldest first, and the rule's state.

    `state.mT` is the [Dv, Dk] form that Ascend kernels keep.
    """

    q: Float[Array, "B taps-1 H Dk"]
    k: Float[Array, "B taps-1 H Dk"]
    v: Float[Array, "B taps-1 Hv Dv"]
    state: Float[Array, "B Hv Dk Dv"]


def _shapes(config: Config, rows: int) -> list[tuple[int, ...]]:
    kept = config.linear_conv_kernel_dim - 1 if config.use_short_conv else 0
    heads = config.linear_num_value_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    keys = (rows, kept, config.linear_num_key_heads, key_dim)
    return [keys, keys, (rows, kept, heads, value_dim), (rows, heads, key_dim, value_dim)]


def empty_cache(config: Config, rows: int, dtype: Any) -> Cache:
    return Cache(*(jnp.zeros(shape, dtype) for shape in _shapes(config, rows)))


def check_cache(cache: Any, config: Config, rows: int, letter: str) -> None:
    """`letter` is what an error calls the number of rows."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a Cache from init_cache; got {type(cache).__name__}")
    for name, part, shape in zip(Cache._fields, cache, _shapes(config, rows), strict=True):
        if float_array(f"cache.{name}", part).shape != shape:
            raise ValueError(
                f"cache.{name} must have shape {list(shape)} for this layer and {letter}={rows}; "
                f"got {list(part.shape)}"
            )
