"""The arrays of a call, and what its forward pass saves."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from gdr_jax.fast.tokens import Tokens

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
