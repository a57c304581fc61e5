"""The short causal convolution. It skips padding and never looks into another document."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdr_jax.fast.devices import AxisName, continues_document, from_last_device, pass_along
from gdr_jax.fast.packing import documents_from_ids, latest
from gdr_jax.fast.tokens import keep

History = Float[Array, "B taps-1 H D"]
# For each token and then for the one to come, the rows 1, 2, ... tokens back. Rows count through
# the history and then the input, and -1 is before the document's start.
Sources = Int[Array, "B T+1 taps-1"]


def _find_sources(segment_ids: Int[Array, "B T"], kept: int) -> Sources:
    live, restarts = documents_from_ids(segment_ids)
    live = jnp.pad(live, ((0, 0), (kept, 0)), constant_values=True)
    previous = jnp.pad(latest(live), ((0, 0), (1, 0)), constant_values=-1)
    previous = jnp.where(jnp.pad(restarts, ((0, 0), (kept, 1))), -1, previous)
    sources = [previous[:, kept:]]
    while len(sources) < kept:
        # Row 0 has -1 before it, so a chain that has ended stays ended.
        sources.append(jnp.take_along_axis(previous, jnp.maximum(sources[-1], 0), axis=1))
    return jnp.stack(sources, axis=-1)


def _take(x: Float[Array, "B R H D"], rows: Int[Array, "B N"]) -> Float[Array, "B N H D"]:
    """Zeros for rows that `x` does not have."""
    taken = jax.vmap(lambda x, rows: jnp.take(x, rows, axis=0, mode="clip"))(x, rows)
    return keep((rows >= 0) & (rows < x.shape[1]), taken)


def _pass_history(
    u: Array, history: History, segment_ids: Array, sources: Sources, axis: AxisName
) -> tuple[History, History]:
    """The history that enters this device's tokens, and the one that leaves the last device."""
    continues, last_rows = continues_document(segment_ids, axis), sources[:, -1, ::-1]
    own = _take(u, last_rows - history.shape[1])

    def advance(entering: History) -> History:
        return own + _take(keep(continues, entering), last_rows)

    entering = pass_along(advance, history, axis)
    return keep(continues, entering), from_last_device(advance(entering), axis)


@jax.named_scope("short_convolution")
def convolve(
    u: Float[Array, "B T H*D"],
    weights: Float[Array, "taps H*D"],
    history: History,
    segment_ids: Int[Array, "B T"] | None,
    sequence_axis: AxisName | None,
) -> tuple[Float[Array, "B T H D"], History]:
    """`silu(sum over j of weights[-1 - j] * u[t - j])`, and the history for the next call.

    The work is done in the history's type, and the result has u's.
    """
    (rows, length), kept = u.shape[:2], history.shape[1]
    wide, following = u.astype(history.dtype).reshape(rows, length, *history.shape[2:]), None
    if not kept or (segment_ids is None and sequence_axis is None):
        joined = jnp.concatenate([history, wide], axis=1)
        earlier = [joined[:, kept - back :][:, :length] for back in range(1, kept + 1)]
        following = joined[:, length:] if kept else history
    else:
        ids = jnp.ones((rows, length), np.int32) if segment_ids is None else segment_ids
        sources = _find_sources(ids, kept)
        if sequence_axis is not None:
            history, following = _pass_history(wide, history, ids, sources, sequence_axis)
        joined = jnp.concatenate([history, wide], axis=1)
        earlier = [_take(joined, sources[:, :-1, tap]) for tap in range(kept)]
        if following is None:
            following = _take(joined, sources[:, -1, ::-1])
    taps = weights.astype(history.dtype).reshape(-1, 1, 1, *history.shape[2:])[::-1]
    total = reduce(jnp.add, (taps[back] * x for back, x in enumerate([wide, *earlier])))
    return jax.nn.silu(total).astype(u.dtype), following
