"""The short causal convolution, which skips padding and never looks into another document."""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gdr_jax.fast.devices import AxisName, continues_document, from_last_device, pass_along
from gdr_jax.fast.packing import documents_from_ids, ids_from_offsets, latest
from gdr_jax.fast.tokens import keep
from gdr_jax.nnx.scaled import Scaled, add, as_scaled, rescale, times_power_of_two


class Packing(NamedTuple):
    """How a call's tokens form sequences. With offsets, each sequence has its own history."""

    segment_ids: Int[Array, "B T"] | None
    offsets: Int[Array, " N+1"] | None
    sequence_axis: AxisName | None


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


def _offset_sources(
    offsets: Int[Array, " N+1"], sequence: Int[Array, " M"], position: Int[Array, " M"], kept: int
) -> Int[Array, "1 M taps-1"]:
    """The rows 1, 2, ... tokens before each position. All N histories come before the input."""
    sequence, start = sequence[:, None], offsets[sequence][:, None]
    earlier = position[:, None] - np.arange(1, kept + 1, dtype=np.int32)[None]
    in_history = (sequence + 1) * kept + earlier - start
    rows = jnp.where(earlier >= start, (offsets.shape[0] - 1) * kept + earlier, in_history)
    return jnp.where(sequence >= 0, rows, -1)[None]


def _earlier_inputs(
    u: Float[Array, "B T H D"], history: History, packing: Packing, all_states: bool
) -> tuple[list[Array], Array]:
    """The inputs 1, 2, ... tokens back, and the history after the last token or after each."""
    (rows, length), kept = u.shape[:2], history.shape[1]
    ids, offsets, axis = packing
    shape = (rows, length, *history.shape[1:]) if all_states else history.shape
    if not kept:
        return [], jnp.zeros_like(history, shape=shape) if all_states else history
    if ids is None and offsets is None and axis is None and not all_states:
        joined = jnp.concatenate([history, u], axis=1)
        starts = range(kept - 1, -1, -1)
        earlier = [jax.lax.slice_in_dim(joined, at, at + length, axis=1) for at in starts]
        return earlier, jax.lax.slice_in_dim(joined, length, length + kept, axis=1)

    following = None
    if offsets is None:
        ids = jnp.ones((rows, length), np.int32) if ids is None else ids
        sources = _find_sources(ids, kept)
        before, after = sources[:, :-1], sources[:, 1:] if all_states else sources[:, -1:]
        if axis is not None:
            history, following = _pass_history(u, history, ids, sources, axis)
    else:
        sequence = ids_from_offsets(offsets, length)[0] - 1
        position = jnp.arange(length, dtype=np.int32)
        before = _offset_sources(offsets, sequence, position, kept)
        ends = (jnp.arange(history.shape[0], dtype=np.int32), offsets[1:])
        after = _offset_sources(offsets, *((sequence, position + 1) if all_states else ends), kept)
        history = history.reshape(1, -1, *history.shape[2:])
    joined = jnp.concatenate([history, u], axis=1)
    if following is None:
        following = _take(joined, after[..., ::-1].reshape(rows, -1)).reshape(shape)
    return [_take(joined, before[..., tap]) for tap in range(kept)], following


@jax.named_scope("short_convolution")
def convolve(
    u: Scaled,
    weights: Float[Array, "taps H*D"],
    bias: Float[Array, " H*D"] | None,
    history: History,
    packing: Packing,
    all_states: bool,
) -> tuple[Scaled, Array]:
    """`bias + sum over j of weights[-1 - j] * u[t - j]`, and the history for the next call.

    u and the result are [B, T, H, D], in the history's type. u has one exponent for each token.
    """
    head_shape = history.shape[2:]
    mantissas, last_mantissas = _earlier_inputs(u.mantissa, history, packing, all_states)
    unscaled = jnp.zeros((*history.shape[:2], 1, 1), np.int32)
    exponents, last_exponents = _earlier_inputs(u.exponent, unscaled, packing, all_states)
    window = [u, *map(Scaled, mantissas, exponents)]
    common = reduce(jnp.maximum, (x.exponent for x in window))

    taps = as_scaled(weights.astype(history.dtype).reshape(-1, 1, 1, *head_shape)[::-1])
    taps = rescale(taps, -1 - math.ceil(math.log2(len(window))), axis=(0, -1))
    terms = (
        taps.mantissa[back] * times_power_of_two(x.mantissa, x.exponent - common)
        for back, x in enumerate(window)
    )
    total = Scaled(reduce(jnp.add, terms), common + taps.exponent[0])
    if bias is not None:
        total = add(total, as_scaled(bias.astype(history.dtype).reshape(1, 1, *head_shape)))
    return total, times_power_of_two(last_mantissas, last_exponents)
