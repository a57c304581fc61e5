"""The arrays of a call, and how a window of them becomes a chunk and its results go back."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gdr_jax.fast.chunk import Chunk, prepare
from gdr_jax.fast.schedule import Tile, Window
from gdr_jax.fast.tokens import (
    Tokens,
    keep,
    normalize_and_scale,
    normalize_and_scale_gradient,
    repeat_key_heads,
)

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


class View(NamedTuple):
    """One window of one tile. Its arrays are [rows, heads, C, ...]."""

    operands: Operands
    tile: Tile
    window: Window

    def read(self, x: Array) -> Array:
        """Zeroes the tokens to be skipped: with all inputs 0, a token changes nothing."""
        return self._blank_absent(self.tile.read(x, self.window))

    def read_chunk(self, method: Method) -> tuple[Chunk, Array]:
        """The prepared chunk and its values."""
        tokens = normalize_and_scale(self._tokens(), self._scale(), l2_norm=method.l2_norm)
        return prepare(tokens, method.precision), tokens.v

    def fill_absent(self, x: Array) -> Array:
        """Gives the skipped tokens their result."""
        if self.operands.presence is None:
            return x
        presence = self.tile.read(self.operands.presence, self.window)
        return keep(presence == 1, x, presence)

    def input_gradients(self, d_chunk: Tokens, method: Method) -> tuple[Tokens, Array]:
        """Takes gradients back through `read_chunk`, to the tokens and the scale."""
        d_tokens, d_scale = normalize_and_scale_gradient(
            self._tokens(), self._scale(), d_chunk, l2_norm=method.l2_norm
        )
        d_q, d_k, *rest = map(self.fill_absent, d_tokens)
        return Tokens(self._add_up_groups(d_q), self._add_up_groups(d_k), *rest), d_scale.sum(-1)

    def _tokens(self) -> Tokens:
        raw = Tokens(*(self.tile.read(x, self.window) for x in self.operands.tokens))
        q, k, *rest = repeat_key_heads(raw, axis=1)
        if self.operands.presence is None and self.operands.offsets is None:
            # A short last chunk rereads its own sequence, and zero gates are enough to skip that.
            q, k = (x.astype(self.operands.scale.dtype) for x in (q, k))
        else:
            q, k = map(self._blank_absent, (q, k))
        return Tokens(q, k, *map(self._blank_absent, rest))

    def _scale(self) -> Array:
        return self.tile.read_states(self.operands.scale)[..., None]

    def _blank_absent(self, x: Array) -> Array:
        mask = None if self.window.owned is None else self.window.owned[None, None]
        if self.operands.presence is not None:
            present = self.tile.read(self.operands.presence, self.window) == 1
            mask = present if mask is None else mask & present
        x = x.astype(self.operands.scale.dtype)
        return x if mask is None else keep(mask, x)

    def _add_up_groups(self, gradient: Array) -> Array:
        """The transpose of `repeat_key_heads`."""
        group = self.operands.tokens.v.shape[2] // self.operands.tokens.k.shape[2]
        grouped = gradient.reshape(len(gradient), -1, group, *gradient.shape[2:])
        return reduce(jnp.add, (grouped[:, :, member] for member in range(group)))
