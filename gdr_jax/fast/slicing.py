"""Reads and in-place writes of part of an array, at a traced corner.

XLA's CPU backend widens a whole bfloat16 array and narrows it again around every write, which
makes a loop of writes quadratic. So such loops run under `with_bfloat16_as_bits`, and the reads
and writes here take a uint16 array for bfloat16.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gdr_jax.fast.tokens import keep

Result = TypeVar("Result")


def _to_bits(x: Array) -> Array:
    return x.view(np.uint16) if x.dtype == jnp.bfloat16 else x


def _from_bits(x: Array) -> Array:
    return x.view(jnp.bfloat16) if x.dtype == np.uint16 else x


def _widen(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def with_bfloat16_as_bits(loop: Callable[..., Result], *arguments: Any) -> Result:
    """`loop(*arguments)`, with bfloat16 arrays passing in and out as uint16."""
    if not any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(arguments)):
        return loop(*arguments)

    @jax.custom_jvp
    def on_bits(*arguments: Any) -> Any:
        return jax.tree.map(_from_bits, loop(*jax.tree.map(_to_bits, arguments)))

    @on_bits.defjvp
    def derivative(point: Any, direction: Any) -> Any:
        # A bit cast would silently give a zero derivative.
        _, slope = jax.jvp(lambda *x: loop(*jax.tree.map(_widen, x)), point, direction)
        result = on_bits(*point)
        return result, jax.tree.map(lambda d, x: d.astype(x.dtype), slope, result)

    result: Result = on_bits(*arguments)
    return result


def _start(x: Array, corner: Sequence[Array]) -> list[ArrayLike]:
    return [*corner, *(np.int32(0) for _ in x.shape[len(corner) :])]


def read_part(x: Array, corner: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The part of `x` at `corner`. Axes beyond those of `corner` and `shape` are taken whole."""
    start, sizes = _start(x, corner), (*shape, *x.shape[len(shape) :])
    return _from_bits(jax.lax.dynamic_slice(x, start, sizes, allow_negative_indices=False))


def write_part(x: Array, corner: Sequence[Array], part: Array, mask: Array | None = None) -> Array:
    """`x` with `part` at `corner`: all of it, or where a mask over its leading axes holds."""
    start = _start(x, corner)
    part = _to_bits(part.astype(jnp.bfloat16)) if x.dtype == np.uint16 else part.astype(x.dtype)
    if mask is not None:
        old = jax.lax.dynamic_slice(x, start, part.shape, allow_negative_indices=False)
        part = keep(mask, part, old)
    return jax.lax.dynamic_update_slice(x, part, start, allow_negative_indices=False)
