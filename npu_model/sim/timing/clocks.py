"""The jit-compiled core of the timing model: a max-plus scan over a table of predecessors.

Each row has three times: when the scalar unit has ISSUED it, when it has LEFT its pipe, and when
it and all before it on that pipe are DONE. Each is the latest of some earlier times, plus a cost:

    issued = max(previous call of the core, a free place in the pipe's queue) + issue
    left   = max(issued, previous row of the pipe, the signal it waits for)   + busy
    done   = max(left + latency, previous row of the pipe is done)

New hardware rules become edges, which keeps the loop's body small enough for XLA to compile it
into one native loop.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax

from npu_model.ir.arrays import Floats, Ints

ISSUED, LEFT, DONE = TIMES = range(3)
CORE_EDGE, QUEUE_EDGE, PIPE_EDGE, SIGNAL_EDGE = EDGES = range(4)

_BATCH_ROWS = 2**14


def node(rows: int | Ints, time: int | Ints) -> Ints:
    """The index of a row's time. Row -1 is the launch, whose times are all 0."""
    index: Ints = (np.asarray(rows) + 1) * len(TIMES) + time
    return index


def scan(edges: npt.NDArray[np.int32], weights: Floats) -> Floats:
    """All times, indexed by `node`.

    Args:
        edges: [rows, 4], the node that each edge comes from. All belong to earlier rows.
        weights: [rows, 7], a delay on each edge, then issue, busy and latency.
    """
    rows = len(edges)
    # Room is a power of two and the table goes in in batches, so that few shapes are compiled.
    room = max(2 ** rows.bit_length(), 4 * _BATCH_ROWS)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        times = _zeros(room * len(TIMES))
        for start in range(0, rows, _BATCH_ROWS):
            batch = [_padded(x[start : start + _BATCH_ROWS]) for x in (edges, weights)]
            times = _advance(
                times, *batch, np.int32(start), np.int32(min(rows - start, _BATCH_ROWS))
            )
        return np.asarray(times)[: (rows + 1) * len(TIMES)]


def _padded(batch: npt.NDArray[np.generic]) -> npt.NDArray[np.generic]:
    missing = _BATCH_ROWS - len(batch)
    return (np.pad(batch, ((0, missing), (0, 0))) if missing else batch).ravel()


@functools.partial(jax.jit, static_argnums=0)
def _zeros(size: int) -> Array:
    return jnp.zeros(size, np.float64)


@functools.partial(jax.jit, donate_argnums=0)
def _advance(times: Array, edges: Array, weights: Array, start: Array, rows: Array) -> Array:
    at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def step(row: Array, times: Array) -> Array:
        sources = [at(edges, 4 * row + edge) for edge in EDGES]
        *delays, issue, busy, latency = (at(weights, 7 * row + i) for i in range(7))
        core, queue, pipe, signal = (at(times, s) + d for s, d in zip(sources, delays, strict=True))
        issued = lax.max(core, queue) + issue
        left = lax.max(issued, lax.max(pipe, signal)) + busy
        done = lax.max(left + latency, at(times, sources[PIPE_EDGE] + 1) + delays[PIPE_EDGE])
        return lax.dynamic_update_slice(
            times,
            jnp.stack([issued, left, done]),
            [(start + row + 1) * len(TIMES)],
            allow_negative_indices=False,
        )

    result: Array = lax.fori_loop(np.int32(0), rows, step, times)
    return result
