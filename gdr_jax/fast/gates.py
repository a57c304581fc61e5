"""The activations that make g and beta from a layer's projections."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdr_jax.fast.chunk import LOWEST_GATE
from gdr_jax.fast.devices import on_each_share
from gdr_jax.fast.packing import ids_from_offsets
from gdr_jax.fast.tokens import Tokens, keep

# Below this, softplus equals exp in every float type.
SOFTPLUS_TAIL = -40.0
# Its exp is finite in float32, and wipes the state even when multiplied by exp(SOFTPLUS_TAIL).
LARGEST_EXPONENT = 60.0


class Gates(NamedTuple):
    """The activations that a call asks for. None leaves g or beta as it came."""

    a_log: Float[Array, " Hv"] | None
    dt_bias: Float[Array, "Hv *Dk"] | None
    beta_limit: int | None  # beta is this times a sigmoid


def _at_most(x: Array, limit: float) -> Array:
    """Unlike `minimum`, it selects the derivative too, so an infinite one does not become NaN."""
    return jnp.where(x > limit, limit, x)


def log_decay(
    a: Float[Array, "B T Hv *Dk"], a_log: Float[Array, " Hv"], dt_bias: Array | None
) -> Float[Array, "B T Hv *Dk"]:
    """`-exp(A_log) softplus(a + dt_bias)` in a's type, but no lower than `LOWEST_GATE`.

    Either factor can overflow or vanish where the product does not, so the tail adds exponents.
    """
    a_log = jnp.expand_dims(a_log.astype(a.dtype), (0, 1, *range(3, a.ndim)))
    x = a if dt_bias is None else a + dt_bias.astype(a.dtype)[None, None]
    x = _at_most(x, float(jnp.finfo(a.dtype).max))  # type: ignore[no-untyped-call]
    in_tail = jnp.exp(_at_most(a_log + x, LARGEST_EXPONENT))
    elsewhere = jnp.exp(_at_most(a_log, LARGEST_EXPONENT)) * jax.nn.softplus(x)
    return -_at_most(jnp.where(x < SOFTPLUS_TAIL, in_tail, elsewhere), -LOWEST_GATE)


def apply_gates(
    tokens: Tokens, gates: Gates, offsets: Array | None, segment_ids: Array | None, dtype: Any
) -> Tokens:
    """The tokens with their activations applied, in the working type `dtype`."""
    if gates.a_log is None and gates.beta_limit is None:
        return tokens
    if offsets is not None:
        segment_ids = ids_from_offsets(offsets, tokens.v.shape[1])

    def activate(
        g: Array, beta: Array, a_log: Array | None, dt_bias: Array | None, ids: Any, _: Any
    ) -> tuple[Array, Array]:
        def raw(x: Array) -> Array:
            # A NaN in the padding would reach the gradients through the activation's slope.
            return (x if ids is None else keep(ids.astype(bool), x)).astype(dtype)

        if a_log is not None:
            g = log_decay(raw(g), a_log, dt_bias)
        if gates.beta_limit is not None:
            beta = gates.beta_limit * jax.nn.sigmoid(raw(beta))
        return g, beta

    g, beta = on_each_share(
        activate,
        (tokens.g, tokens.beta, gates.a_log, gates.dt_bias, segment_ids),
        ("BTH", "BTH", "H", "H", "BT"),
        ("BTH", "BTH"),
        like=tokens.v,
        sequence_axis=None,
    )
    return tokens._replace(g=g, beta=beta)
