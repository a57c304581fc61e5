"""Softmax as its stages in order, on x collapsed to [A1, R, A0], and its derivative."""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from npu_model.kernel.stages import Recorder, Results
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import sealed
from npu_model.numerics.guarded import hidden
from npu_model.numerics.sites import as_output, rounding_point, with_derivative
from npu_model.numerics.unguarded import unguarded
from softmax_jax.definition import collapse
from softmax_jax.exact.bin_fold import ORDER_IN_BIN, bin_fold_sum, row_by_row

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
    """All that decides the bits, other than the arrays and the arithmetic."""

    axis: int
    template: str
    bin_size: int
    y_dtype: np.dtype[Any]
    casts: bool = True  # if not, the caller has the site "y"


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute(
    ar: Arithmetic,
    settings: Settings,
    x: Float[Array, "*shape"],
    where: Bool[Array, "..."] | None,
    record: Recorder,
) -> Results:
    """The stages that `record` asks for."""
    shape = x.shape
    x = masked(ar.widen(hidden(x)), where, settings.axis).reshape(collapse(shape, settings.axis))
    peak = record("max", _maximum(x))
    e = record("exponentials", _exponentials(x, peak, ar.at("exponentials")))
    in_bins, across_bins = ar.at("bin_sums"), ar.at("sum")
    if settings.template == "ara_online":
        total = _online_sum(x, settings.bin_size, in_bins, across_bins, record)
    else:
        order = ORDER_IN_BIN[settings.template]
        total = bin_fold_sum(e, settings.bin_size, order, in_bins, across_bins, record)
    y = _kept(_quotients(e, total, ar.at("y")).reshape(shape), where)
    record("y", _stored(y, settings.y_dtype, ar) if settings.casts else y)
    return record.results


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


@functools.partial(jax.named_call, name="max")
def _maximum(x: Array) -> Array:
    return _squeezed(x).max(axis=1).reshape(x.shape[::2])


@functools.partial(jax.named_call, name="exponentials")
def _exponentials(x: Array, peak: Array, ar: Arithmetic) -> Array:
    return ar.exponential(ar.sub(_squeezed(x), _squeezed(peak[:, None]))).reshape(x.shape)


@functools.partial(jax.named_call, name="y")
def _quotients(e: Array, total: Array, ar: Arithmetic) -> Array:
    return ar.divide(_squeezed(e), _squeezed(total[:, None]))


def _kept(values: Array, where: Array | None) -> Array:
    """0 where x is left out. A product with the mask would let an infinity or NaN through."""
    return values if where is None else jnp.where(where, values, 0)


def _stored(y: Array, dtype: np.dtype[Any], ar: Arithmetic) -> Array:
    if dtype.itemsize == 2:
        return ar.narrow(y, dtype, site="y")
    return as_output(ar, rounding_point(ar, y, dtype.name, "y"), dtype, "y", "y.div")


def _online_sum(
    x: Array, bin_size: int, in_bins: Arithmetic, across_bins: Arithmetic, record: Recorder
) -> Array:
    """ARA Online's sum, built from its published formulas alone: no golden confirms it.

    For each bin: `m' = max(m, max(bin));  l = l exp(m - m') + sum(exp(bin - m'))`. A bin is taken
    to be summed row by row, and the product to be rounded before the sum.
    """
    a1, r, a0 = x.shape
    padded = jnp.pad(x, ((0, 0), (0, -r % bin_size), (0, 0)), constant_values=-np.inf)
    bins = padded.reshape(a1, -1, bin_size, a0)
    # m starts from the lowest finite value. From -inf, as the formulas have it, a leading bin of
    # -inf would give -inf - (-inf) = NaN; any other column gets the same bits either way.
    m = jnp.maximum(lax.cummax(bins.max(axis=2), axis=1), np.finfo(x.dtype).min)
    with jax.named_scope("bin_sums"):
        e = in_bins.exponential(in_bins.sub(bins, m[:, :, None]))
        sums = in_bins.chain("add", lambda ar, v: row_by_row(ar.add, v), lambda v: v.sum(2), e)
        sums = record("bin_sums", sums)

    def add_bin(total: Array, scale_and_sum: tuple[Array, Array]) -> tuple[Array, None]:
        scale, bin_sum = scale_and_sum
        return across_bins.add(across_bins.mul(total, scale), bin_sum), None

    with jax.named_scope("sum"):
        scales = across_bins.exponential(across_bins.sub(m[:, :-1], m[:, 1:]))
        later = scales.swapaxes(0, 1), sums[:, 1:].swapaxes(0, 1)
        return record("sum", lax.scan(add_bin, sums[:, 0], later)[0])


def _tangent(ar: Arithmetic, settings: Settings, y: Array, arrays: Any, tangents: Any) -> Array:
    """`dy = y (dx - sum(y dx))`, in the working type."""

    # The checkpoint keeps y itself for the backward pass, and not a widened copy.
    @jax.checkpoint
    def rule(y: Array, dx: Array, where: Array | None) -> Array:
        wide, dx = y.astype(ar.dtype), _kept(dx.astype(ar.dtype), where)
        mean = jnp.sum(wide * dx, settings.axis if y.ndim else None, keepdims=True)
        return _kept(wide * (dx - mean), where).astype(y.dtype)

    (_, where), (dx, _) = arrays, tangents
    return jnp.zeros_like(y) if isinstance(dx, SymbolicZero) else rule(y, dx, where)


@functools.partial(jax.jit, static_argnums=(0, 1))
@sealed
@with_derivative(_tangent)
def output(ar: Arithmetic, settings: Settings, x: Array, where: Array | None) -> Array:
    """y alone. It has the bits of `compute`, with fewer guards and the analytic derivative."""
    # ARA Online has a product that feeds a sum, so it keeps every guard.
    ar = ar if settings.template == "ara_online" else unguarded(ar)
    y: Array = compute(ar, settings, x, where, Recorder(("y",)))["y"]
    return y
