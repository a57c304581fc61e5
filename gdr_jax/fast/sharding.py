"""A call on many devices. Rows and heads need nothing from each other; tokens need the state."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gdr_jax.fast.devices import (
    AxisName,
    continues_document,
    from_last_device,
    on_each_share,
    pass_along,
    vary_with,
)
from gdr_jax.fast.operands import Operands, Results
from gdr_jax.fast.packing import documents_from_ids
from gdr_jax.fast.tokens import keep

Rule = Callable[[Operands, Array | None], Results]


def _carried(matrix: Array, state: Array) -> Array:
    """`matrix state`, for each row and head: the state's share of a result.

    A NaN state shows in the result but stays out of the product, whose gradient would take it to
    other documents. A NaN in `matrix` is in the rest of the result already.
    """
    finite = (keep(jnp.isfinite(x), x) for x in (matrix, state))
    product = jnp.matmul(*finite, precision=jax.lax.Precision.HIGHEST)
    return keep(jnp.isfinite(state).all((-2, -1)), product, jnp.full((), np.nan, product.dtype))


def _run_split_sequence(
    run: Rule, operands: Operands, segment_ids: Int[Array, "B T"] | None, axis: AxisName
) -> Results:
    """Runs all devices' tokens at once, then adds what the state that enters each contributes.

    The results are linear in that state. So Dk more value channels, which start from the identity
    and are written zeros, give the matrices that take it to the outputs and to the next device.
    """
    if operands.offsets is not None:
        raise ValueError(
            "cu_seqlens cannot take or return states when T is sharded; pass segment_ids instead"
        )
    tokens, states = operands.tokens, operands.states
    (rows, length), (key_dim, value_dim) = tokens.v.shape[:2], states.shape[2:]
    v = jnp.pad(tokens.v.astype(states.dtype), ((0, 0), (0, 0), (0, 0), (0, key_dim)))
    start = jnp.eye(key_dim, value_dim + key_dim, value_dim, states.dtype)
    start = vary_with(jnp.broadcast_to(start, (*states.shape[:2], *start.shape)), states)
    results = run(operands._replace(tokens=tokens._replace(v=v), states=start), segment_ids)
    (out, to_out), (state, to_next) = (jnp.split(x, [value_dim], axis=-1) for x in results)

    reached, passes = jnp.ones((rows, length), bool), jnp.ones(rows, bool)
    if segment_ids is not None:
        documents = documents_from_ids(segment_ids)
        restarted = jnp.cumsum(documents.restarts, axis=1) > 0
        unbroken = continues_document(segment_ids, axis)[:, None] & ~restarted
        reached, passes = unbroken & documents.live, unbroken[:, -1]

    def advance(entering: Array) -> Array:
        return state + keep(passes, _carried(to_next, entering))

    entering = pass_along(advance, states, axis)
    out += keep(reached, _carried(to_out.swapaxes(1, 2), entering).swapaxes(1, 2))
    return out.astype(tokens.v.dtype), from_last_device(advance(entering), axis)


def _run_share(
    run: Rule,
    all_states: bool,
    operands: Operands,
    segment_ids: Array | None,
    sequence_axis: AxisName | None,
) -> Results:
    rows, _, heads, _ = operands.tokens.v.shape
    operands = vary_with(operands, segment_ids)
    operands = operands._replace(scale=jnp.broadcast_to(operands.scale, (rows, heads)))
    if sequence_axis is None:
        return run(operands, segment_ids)
    if all_states:
        raise ValueError("output_all_states needs each row's tokens on one device; got T sharded")
    return _run_split_sequence(run, operands, segment_ids, sequence_axis)


def run_on_devices(
    run: Rule,
    operands: Operands,
    segment_ids: Array | None,
    sequence_axis: AxisName | None,
    *,
    all_states: bool = False,
) -> Results:
    """`run`, on each device's share of arrays that are sharded as v is. The scale is a scalar.

    `all_states` says that `run` returns a state for each token.
    """
    letters = Operands("BTH", "", "BH", None, "")  # type: ignore[arg-type]
    return on_each_share(
        partial(_run_share, run, all_states),
        (operands, segment_ids),
        (letters, "BT"),
        ("BTH", "BTH" if all_states else "BH"),
        like=operands.tokens.v,
        sequence_axis=sequence_axis,
    )
