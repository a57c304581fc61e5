"""The order of the sum inside the cube's matrix product.

No rule uses `dot` or `sum`: XLA picks their order by shape, version and CPU.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from npu_model.numerics import guarded
from npu_model.numerics.guarded import from_float64, is_subnormal, pin, to_float64

Rounder = Callable[[Array], Array]

# Values of k in one step of the cube: a fractal is 32 bytes deep.
STEP_DEPTHS = {"16-bit": 16, "float32": 8, "hf32": 8, "8-bit": 32, "4-bit": 64}
# From this many multiplications on, a faster sum is worth the time to compile a second one.
_LARGE_PRODUCT = 2**21


# A step adds the products of [..., M, depth] and [..., depth, N] to [..., M, N]. Jitted, it is
# traced once for all K.
_step = functools.partial(jax.jit, static_argnames="keep")


@functools.partial(jax.jit, static_argnames=("keep", "depth"))
def _step16(c: Array, a: Array, b: Array, *, keep: bool, depth: int) -> Array:
    """For each `depth` products: sums them and the accumulator in float64, then rounds once.

    An accumulator that keeps subnormals is held in float64, since crossing over takes longer than
    the sum.
    """
    # Products of fp32 values are exact in float64, so a fused multiply-add changes nothing.
    products = [lax.mul(*pair) for pair in _outer_operands(c, a, b)]
    for start in range(0, len(products), depth):
        # A loop's carry is rounded by being stored, so only a second step here needs a guard.
        wide = (pin(c) if start and not keep else c).astype(np.float64)
        total = lax.add(functools.reduce(lax.add, products[start:][:depth]), wide)
        c = _nearest_fp32(total) if keep else total.astype(np.float32)
    return c


def _nearest_fp32(x: Array) -> Array:
    """The fp32 value nearest a float64, subnormals included. The sign of a zero is lost."""
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int64) & 0x7FF << 52, x.dtype)
    # Beside this, a float64 has just the places that fp32 has for x.
    shift = jnp.where(power > 2.0**-126, power, 2.0**-126) * (1.5 * 2**29)
    return lax.select(lax.abs(x) < 2.0**128 - 2.0**103, (x + shift) - shift, x * np.inf)


@_step
def _serial(c: Array, a: Array, b: Array, *, keep: bool) -> Array:
    """Adds each product to the accumulator, k ascending."""
    for pair in _outer_operands(c, a, b):
        c = _add(c, guarded.mul(*pair, keep=keep), keep=keep)
    return c


@_step
def _serial_of_exact_products(c: Array, a: Array, b: Array, *, keep: bool) -> Array:
    """`_serial` without its guards: fusing an exact product into its addition changes nothing."""
    for pair in _outer_operands(c, a, b):
        c = lax.add(c, lax.mul(*pair))
    return pin(c)


@_step
def _tree16(c: Array, a: Array, b: Array, *, keep: bool) -> Array:
    """Sums the products as a tree of neighbours, then adds the sum; every addition rounds."""
    terms = [guarded.mul(*pair, keep=keep) for pair in _outer_operands(c, a, b)]
    while len(terms) > 1:
        terms = [_add(*pair, keep=keep) for pair in zip(terms[::2], terms[1::2], strict=True)]
    return _add(c, terms[0], keep=keep)


def ordered(
    rule: str, depth: int, c: Array, a: Array, b: Array, *, keep: bool, exact_products: bool
) -> Array:
    """`c + a @ b` in the order of `rule`, with `depth` values of k in a step.

    `keep` says whether fp32 subnormals stay. `exact_products` is true of fp16 operands, whose
    products neither round, overflow nor underflow.
    """
    if keep and exact_products:
        # A sum of fp16 products is 0 or at least 2**-48, so the only subnormal is a `c` to which
        # nothing is added. A tiny normal number in its place shows where, without float64.
        tiny, marker = is_subnormal(c), lax.full_like(c, 2.0**-120)
        start = lax.select(tiny, marker, c)
        total = ordered(rule, depth, start, a, b, keep=False, exact_products=True)
        return lax.select(tiny & (total == marker), c, total)
    if rule == "step16":
        if keep and a.size * b.shape[-1] >= _LARGE_PRODUCT:
            return _step16_flushing_where_safe(depth, c, a, b)
        return _step16_sum(depth, c, a, b, keep=keep)
    step = _tree16 if rule == "tree16" else _serial_of_exact_products if exact_products else _serial
    # The serial order has no steps, and XLA vectorises longer ones better.
    depth = 16 if rule == "serial" else depth
    return _in_steps(functools.partial(step, keep=keep), depth, c, a, b)


def _step16_sum(depth: int, c: Array, a: Array, b: Array, *, keep: bool) -> Array:
    a, b = (to_float64(x, keep_subnormals=keep) for x in (a, b))
    # Two steps of 8 in one pass over the accumulator take a third of the time.
    width = 16 if depth < min(16, a.shape[-1]) else depth
    steps = functools.partial(_step16, keep=keep, depth=depth)
    if not keep:
        return pin(_in_steps(steps, width, pin(c), a, b))
    total = _in_steps(steps, width, to_float64(c, keep_subnormals=True), a, b)
    return from_float64(total, keep_subnormals=True)


def _step16_flushing_where_safe(depth: int, c: Array, a: Array, b: Array) -> Array:
    """Keeps subnormals, but takes the faster flushing sum if all terms are multiples of 2**-126."""

    def least_exponent(x: Array) -> Array:
        """Biased, of the values other than 0. It is at most one too low."""
        sizes = lax.bitcast_convert_type(x, np.uint32) & ~guarded.SIGN
        return (sizes - np.uint32(1)).min() >> np.uint32(23)

    # A value with the biased exponent e is a multiple of 2**(e - 150).
    left, right, start = map(least_exponent, (a, b, c))
    at_risk = (left + right < 174) | (jnp.minimum(left, right) < 1) | (start < 24)

    def redone(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.zeros_like(state[0]), _step16_sum(depth, state[1], a, b, keep=True)

    # A loop of no or one round. Under vmap, a `cond` would always run both sums.
    first = jnp.where(at_risk, c, _step16_sum(depth, c, a, b, keep=False))
    return lax.while_loop(lambda state: state[0], redone, (at_risk, first))[1]


def rounded_by(rounder: Rounder, rule: str, depth: int, c: Array, a: Array, b: Array) -> Array:
    """`ordered` for float64 operands and any accumulator format. "native" is taken as "step16"."""

    def step(c: Array, a: Array, b: Array) -> Array:
        products = [lax.mul(*pair) for pair in _outer_operands(c, a, b)]
        if rule not in ("serial", "tree16"):
            return rounder(lax.add(functools.reduce(lax.add, products), c))
        terms = rounder(jnp.stack(products))
        while len(terms) > 1:
            terms = rounder(terms[::2] + terms[1::2])
        return rounder(lax.add(c, terms[0]))

    return _in_steps(step, 1 if rule == "serial" else depth, *batched(c, a, b))


def check_shapes(c: ArrayLike, a: ArrayLike, b: ArrayLike) -> None:
    start, left, right = np.shape(c), np.shape(a), np.shape(b)
    if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
        raise ValueError(f"a and b must be [..., M, K] and [..., K, N]; got {left} and {right}")
    product = left[-2], right[-1]
    if any(size not in (1, due) for size, due in zip(start[::-1], product[::-1], strict=False)):
        raise ValueError(f"c must broadcast to [..., M, N] = {product}; got {start}")


def batched(c: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The three with their common batch axes, and `c` as large as the result."""
    batch = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2], c.shape[:-2])
    c = jnp.broadcast_to(c, (*batch, a.shape[-2], b.shape[-1]))
    a, b = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return c, a, b


def native(c: Array, a: Array, b: Array) -> Array:
    """`c + a @ b` by the backend's own product, in the operands' full precision."""
    return c + matmul(a, b)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. `jnp.matmul` would lose float64 when it is transposed without the x64 flag."""
    leading = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
    if leading:
        a, b = (jnp.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (a, b))
    batch = tuple(range(len(leading)))
    axes = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
    return lax.dot_general(a, b, axes, precision=lax.Precision.HIGHEST)


def _add(a: Array, b: Array, *, keep: bool) -> Array:
    # `_in_steps` fixes the sign of a zero at the end, so an addition needs no guard for that.
    return guarded.add(a, b, keep=True) if keep else pin(lax.add(a, b))


def _outer_operands(c: Array, a: Array, b: Array) -> list[tuple[Array, Array]]:
    """Column k of `a` and row k of `b`, each spread to the shape of `c`."""
    axes = tuple(range(c.ndim))
    return [
        (
            lax.broadcast_in_dim(lax.slice_in_dim(a, k, k + 1, axis=-1), c.shape, axes),
            lax.broadcast_in_dim(lax.slice_in_dim(b, k, k + 1, axis=-2), c.shape, axes),
        )
        for k in range(a.shape[-1])
    ]


def _in_steps(
    step: Callable[[Array, Array, Array], Array], depth: int, c: Array, a: Array, b: Array
) -> Array:
    """Scans `step` over K, padded with zeros to whole steps. A zero result is +0."""
    *batch, rows, k = a.shape
    steps, missing = -(-k // depth), -k % depth
    if missing:
        whole = [(0, 0)] * len(batch)
        a = jnp.pad(a, [*whole, (0, 0), (0, missing)])
        b = jnp.pad(b, [*whole, (0, missing), (0, 0)])
    if steps == 1:
        c = step(c, a, b)
    else:
        a = jnp.moveaxis(a.reshape(*batch, rows, steps, depth), -2, 0)
        b = jnp.moveaxis(b.reshape(*batch, steps, depth, b.shape[-1]), -3, 0)
        c, _ = lax.scan(lambda c, pair: (step(c, *pair), None), c, (a, b))
    if c.dtype == jnp.float64:
        return lax.select(c == 0, lax.full_like(c, 0), c)
    # By its bits, since a comparison would take a kept subnormal for zero too.
    negative_zero = lax.bitcast_convert_type(c, jnp.int32) == jnp.iinfo(jnp.int32).min  # type: ignore[no-untyped-call]
    return lax.select(negative_zero, lax.full_like(c, 0), c)
