"""The rule as the 310P's kernel rounds it, on a batch of rows that may be packed and padded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float

from gdr_jax.exact import reference
from gdr_jax.fast.tokens import Tokens, keep, normalize_and_scale
from npu_model.numerics import Arithmetic

Layout = tuple[tuple[int, ...], ...]  # segment ids that can be a static argument


def static_layout(segment_ids: Any) -> Layout:
    """The kernel treats a document's tail in another way, so lengths decide what is compiled."""
    if isinstance(segment_ids, jax.core.Tracer):
        raise TypeError(
            "with an arithmetic, segment_ids, cu_seqlens and mask must be known when tracing; got "
            "a traced array (close over a NumPy array, or pass nested tuples as a static argument)"
        )
    return tuple(map(tuple, np.asarray(segment_ids).tolist()))


def _document_lengths(ids: npt.NDArray[np.integer]) -> list[int]:
    live = ids[ids != 0]
    starts = np.flatnonzero(live[1:] != live[:-1]) + 1
    return [len(document) for document in np.split(live, starts) if len(document)]


def rounded_rule(
    tokens: Tokens,
    states: Float[Array, "B Hv Dk Dv"],
    layout: Layout | None,
    arithmetic: Arithmetic,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "B Hv Dk Dv"]]:
    """The outputs and final states. Each document is a sequence of its own."""
    rows, length = tokens.v.shape[:2]
    ids = np.ones((rows, length), np.int32) if layout is None else np.array(layout)
    lengths = [_document_lengths(row) for row in ids]
    counts, live = np.array([len(row) for row in lengths]), np.flatnonzero(ids)
    if not live.size:
        return jnp.zeros_like(tokens.v), states
    used = np.flatnonzero(counts)
    ends = np.cumsum(counts)[used]

    # In fp32, so that the gradients are not rounded to 16 bits.
    packed = Tokens(*(x.reshape(-1, *x.shape[2:])[live].astype(states.dtype) for x in tokens))
    q, k, v, g, beta = normalize_and_scale(packed, jnp.ones((1, 1), states.dtype), l2_norm=True)
    initial = jnp.zeros((ends[-1], *states.mT.shape[1:]), states.dtype)
    out, final = reference(
        q,
        k,
        v,
        beta=beta,
        g=g,
        initial_state=initial.at[ends - counts[used]].set(states[used].mT),
        actual_seq_lengths=[size for row in lengths for size in row],
        scale=q.shape[-1] ** -0.5,
        arithmetic=arithmetic,
    )
    position = np.maximum(np.cumsum(ids != 0) - 1, 0).reshape(rows, length)
    out = keep(jnp.asarray(ids != 0), out[position]).astype(states.dtype)
    return out, states.at[used].set(final[ends - 1].mT.astype(states.dtype))
