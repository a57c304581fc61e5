"""The stages that every template runs through, on x collapsed to [A1, R, A0]."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from npu_model.numerics import Arithmetic
from softmax_jax import online, orders
from softmax_jax.adding import summed
from softmax_jax.problem import collapse
from softmax_jax.unguarded import hidden

STAGES: Mapping[str, str] = MappingProxyType(
    {
        "max": "the largest x along the axis",
        "exponentials": "exp(x - max)",
        "bin_sums": "each main bin's sum, with its fold bin added",
        "sum": "the denominator",
        "y": "exponentials / sum, in the output type",
    }
)


class Settings(NamedTuple):
    """All that decides the bits, other than the arrays."""

    axis: int
    template: str
    bin_size: int
    y_dtype: np.dtype[Any]
    arithmetic: Arithmetic


def compute(
    settings: Settings,
    x: Float[Array, "*shape"],
    where: Bool[Array, "..."] | None,
    given: Mapping[str, Array],
) -> dict[str, Array]:
    """Every stage as it is computed. A later stage reads a `given` one in its place."""
    arithmetic, shape, results = settings.arithmetic, x.shape, {}

    def stage(name: str, run: Callable[[], Array]) -> Array:
        with jax.named_scope(name):
            results[name] = run()
        return given.get(name, results[name])

    x = masked(arithmetic.widen(hidden(x)), where, settings.axis)
    x = x.reshape(collapse(shape, settings.axis))
    peak = stage("max", lambda: _squeezed(x).max(axis=1).reshape(x.shape[::2]))
    e = stage("exponentials", lambda: _exponentials(x, peak, arithmetic.at("exponentials")))
    in_bins, in_sum = arithmetic.at("bin_sums"), arithmetic.at("sum")
    if settings.template == "ara_online":
        bins = online.in_bins(x, settings.bin_size)
        maxima = online.running_max(bins)
        sums = stage("bin_sums", lambda: online.bin_sums(bins, maxima, in_bins))
        total = stage("sum", lambda: online.rescaled_total(sums, maxima, in_sum))
    else:
        order = orders.ORDER_IN_BIN[settings.template]
        by_bin = functools.partial(orders.bin_sums, bin_size=settings.bin_size, order=order)
        sums = stage("bin_sums", lambda: summed(in_bins, by_bin, e))
        # UpdateCache counts in binary, and so pairs the main bins as neighbours.
        total = stage("sum", lambda: summed(in_sum, orders.neighbours, sums))
    operands = _squeezed(e), _squeezed(total[:, None])
    stage("y", lambda: _stored(settings, arithmetic.at("y").divide(*operands), shape, where))
    return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def selected_stages(
    settings: Settings, names: tuple[str, ...], x: Array, where: Any, given: dict[str, Array]
) -> dict[str, Array]:
    """`compute`, compiled for the named stages alone."""
    results = compute(settings, x, where, given)
    return {name: results[name] for name in names}


def masked(x: Array, where: Array | None, axis: int) -> Array:
    """-inf where x is left out; but 0 in a softmax with nothing left, so that no NaN arises."""
    if where is None:
        return x
    where = jnp.broadcast_to(where, x.shape)
    any_left = where.any(axis, keepdims=True) if x.ndim else where
    return jnp.where(where, x, jnp.where(any_left, x.dtype.type(-np.inf), x.dtype.type(0)))


def _squeezed(v: Array) -> Array:
    """Without an A0 of 1. XLA vectorises along the last axis, and is 20 times slower with it."""
    return v.reshape(v.shape[:2]) if v.shape[2] == 1 else v


def _exponentials(x: Array, peak: Array, arithmetic: Arithmetic) -> Array:
    shifted = arithmetic.sub(_squeezed(x), _squeezed(peak[:, None]))
    return arithmetic.exponential(shifted).reshape(x.shape)


def _stored(settings: Settings, y: Array, shape: tuple[int, ...], where: Array | None) -> Array:
    y = y.reshape(shape) if where is None else jnp.where(where, y.reshape(shape), 0)
    if settings.y_dtype.itemsize == 2:
        return settings.arithmetic.narrow(y, settings.y_dtype, site="y")
    return y if settings.arithmetic.names_sites else y.astype(settings.y_dtype)
