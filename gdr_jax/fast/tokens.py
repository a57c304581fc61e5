"""The per-token inputs, and what happens to them before the rule sees them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

L2_NORM_EPSILON = 1e-6


class Tokens(NamedTuple):
    """Inputs or their gradients. Leading axes are `B T H` in a call and `... C` in a chunk."""

    q: Float[Array, "... Dk"]
    k: Float[Array, "... Dk"]
    v: Float[Array, "... Dv"]
    g: Float[Array, "..."]  # with a last axis of Dk for per-channel decay
    beta: Float[Array, "..."]

    @property
    def per_channel(self) -> bool:
        """Whether each key channel has a decay of its own."""
        return self.g.ndim > self.beta.ndim


def keep(mask: Bool[Array, "..."], x: Array, otherwise: Array | None = None) -> Array:
    """`x` where `mask` holds, else `otherwise` or 0. Missing axes are added on the right.

    A selection, since a product with 0 would let NaN through.
    """

    def spread(y: Array) -> Array:
        return jax.lax.broadcast_in_dim(y, x.shape, range(y.ndim))

    other = jnp.zeros_like(x) if otherwise is None else spread(otherwise).astype(x.dtype)
    return jnp.where(spread(mask), x, other)


def repeat_key_heads(tokens: Tokens, *, axis: int) -> Tokens:
    """Gives value head h its own copy of key head `h // (Hv / H)`."""
    group = tokens.v.shape[axis] // tokens.k.shape[axis]
    return tokens._replace(q=tokens.q.repeat(group, axis), k=tokens.k.repeat(group, axis))


def row_sums(x: Float[Array, "... D"]) -> Float[Array, "..."]:
    """`x.sum(-1)` as a product with ones, which XLA's CPU backend runs several times faster."""
    return jnp.matmul(x, np.ones(x.shape[-1], x.dtype), precision=jax.lax.Precision.HIGHEST)


def _inverse_length(x: Array) -> Array:
    return jax.lax.rsqrt(row_sums(x * x) + L2_NORM_EPSILON)[..., None]


def _l2_norm_gradient(x: Array, d_unit: Array) -> Array:
    factor = _inverse_length(x)
    return factor * (d_unit - x * (factor * factor * row_sums(x * d_unit)[..., None]))


def normalize_and_scale(tokens: Tokens, scale: Float[Array, "..."], *, l2_norm: bool) -> Tokens:
    """Brings q and k to unit length if asked, then scales q. `scale` broadcasts against beta."""
    q, k, scale = tokens.q, tokens.k, scale[..., None]
    if l2_norm:
        return tokens._replace(q=q * (_inverse_length(q) * scale), k=k * _inverse_length(k))
    return tokens._replace(q=q * scale)


def normalize_and_scale_gradient(
    tokens: Tokens, scale: Float[Array, "..."], d_result: Tokens, *, l2_norm: bool
) -> tuple[Tokens, Float[Array, "..."]]:
    """The gradients of `normalize_and_scale`'s tokens, and each token's share of scale's."""
    q, d_q, d_k = tokens.q, d_result.q * scale[..., None], d_result.k
    if l2_norm:
        d_q, d_k = _l2_norm_gradient(q, d_q), _l2_norm_gradient(tokens.k, d_k)
        q = q * _inverse_length(q)
    return d_result._replace(q=d_q, k=d_k), row_sums(q * d_result.q)
