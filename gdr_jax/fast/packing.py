"""Where documents start and end in a packed row. All of it works on traced values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gdr_jax.fast.schedule import count_up_to
from gdr_jax.fast.tokens import Tokens


class Documents(NamedTuple):
    """The layout of packed rows."""

    live: Bool[Array, "B T"]  # not padding
    restarts: Bool[Array, "B T"]  # the first token of any document but the row's first


def latest(marks: Bool[Array, "B T ..."]) -> Int[Array, "B T ..."]:
    """The position of the last mark up to each token, or -1."""
    position = jax.lax.broadcasted_iota(np.int32, marks.shape, 1)
    return jax.lax.cummax(jnp.where(marks, position, -1), axis=1)


def documents_from_ids(segment_ids: Int[Array, "B T"]) -> Documents:
    """A document starts wherever the id differs from the last one that was not padding."""
    live = segment_ids.astype(bool)
    previous = jnp.pad(latest(live)[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    previous_id = jnp.take_along_axis(segment_ids, jnp.maximum(previous, 0), axis=1)
    return Documents(live, live & (previous >= 0) & (segment_ids != previous_id))


def orderly_offsets(cu_seqlens: Int[Array, " N+1"], length: int) -> Int[Array, " N+1"]:
    """Traced offsets cannot be checked, so they are made to rise and to stay within the row."""
    return jax.lax.cummax(jnp.clip(cu_seqlens.astype(np.int32), 0, length))


def ids_from_offsets(offsets: Int[Array, " N+1"], length: int) -> Int[Array, "1 T"]:
    """n + 1 for a token of sequence n, and 0 for a token of none."""
    position = jnp.arange(length, dtype=np.int32)
    ids = count_up_to(offsets, position)
    return jnp.where(position < offsets[-1], ids, 0)[None]


def _finite_rows(x: Float[Array, "... D"]) -> Bool[Array, "..."]:
    if x.dtype.itemsize == 2:  # a product would first widen the whole array
        return jnp.isfinite(x).all(-1)
    # The same without a temporary. Half the mean cannot overflow.
    weights = np.full(x.shape[-1], 0.5 / x.shape[-1]).astype(x.dtype)
    return jnp.isfinite(jnp.matmul(x, weights, precision=jax.lax.Precision.HIGHEST))


def find_spoiled(
    tokens: Tokens, states: Float[Array, "B Hv Dk Dv"], documents: Documents
) -> tuple[Bool[Array, "B T Hv"], Bool[Array, "B Hv"]]:
    """Marks, for each head, the rest of a document from its first NaN or infinite input on.

    Returns the marks of the tokens and of the final states. A chunk's matrix products would
    carry such a value into the documents beside it, so these tokens must be kept out of them.
    """
    # XLA would take seconds to fold these reductions over a constant, such as a zero state.
    values = jax.lax.stop_gradient((tokens, states))
    tokens, states = jax.lax.optimization_barrier(values)  # type: ignore[no-untyped-call]
    q, k, v = map(_finite_rows, tokens[:3])
    group = v.shape[2] // k.shape[2]
    g = (tokens.g < np.inf).all(-1) if tokens.per_channel else tokens.g < np.inf
    sound = (q & k).repeat(group, 2) & v & jnp.isfinite(tokens.beta) & g
    live = documents.live[..., None]
    document_start = latest(documents.restarts)[..., None]
    in_spoiled_document = latest(live & ~sound) >= jnp.maximum(document_start, 0)
    bad_start = ~jnp.isfinite(states).all((-2, -1))[:, None]
    in_spoiled_document |= bad_start & (document_start < 0)
    return in_spoiled_document & live, in_spoiled_document[:, -1]
