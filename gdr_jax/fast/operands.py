"""The arrays of a call, its skipped tokens, and what its forward pass saves."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from gdr_jax.fast.tokens import Tokens, keep

Results = tuple[Array, Array]  # outputs and states


class Operands(NamedTuple):
    """The arrays of a call. `scale` and `states` have the type that the work is done in."""

    tokens: Tokens
    # One for each row and head, so that no loop must add up its gradient across devices.
    scale: Float[Array, "B Hv"]
    states: Float[Array, "N Hv Dk Dv"]
    # 1 for a token that takes part. The rest are skipped, and have this number (0 or NaN) for
    # their output and gradients.
    presence: Float[Array, "B T Hv"] | None = None
    offsets: Int[Array, " N+1"] | None = None


class Saved(NamedTuple):
    """What the backward pass needs from the forward one, in the working type."""

    errors: Float[Array, "B T Hv Dv"]  # E, which does not depend on the chunk size
    checkpoints: Float[Array, "spans B Hv Dk Dv"]  # the state at the start of each span


class Method(NamedTuple):
    """The choices of a call that are fixed when it is compiled."""

    l2_norm: bool
    precision: jax.lax.Precision


def _presence_by_group(presence: Array, x: Array) -> Array:
    """`[B, T, heads of x, value heads that each serves]`."""
    return presence.reshape(*x.shape[:3], -1)


def blank_absent(x: Array, presence: Array | None) -> Array:
    """Zeroes the tokens to be skipped. A key head's are kept while any of its group takes part."""
    return x if presence is None else keep((_presence_by_group(presence, x) == 1).any(-1), x)


def fill_absent(x: Array, presence: Array | None) -> Array:
    """Gives the skipped tokens their result. NaN in one value head is NaN in its key head."""
    if presence is None:
        return x
    least = _presence_by_group(presence, x).prod(-1)
    return keep(least == 1, x, least)
