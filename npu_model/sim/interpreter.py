"""The jit-compiled interpreter. The steps are an argument, so it compiles once for all programs.

Memory is one array of 16-bit cells. It passes only through loops, never through a branch, so XLA
updates it in place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_model.numerics import Arithmetic
from npu_model.sim import steps
from npu_model.sim.steps import BLOCK_CELLS, BRAIN, HALF, RAW32, Head, Place
from npu_model.tile.meanings import Lanes, Meaning
from npu_model.tile.tensor import FRACTAL

_TILE = steps.MMAD_FRACTALS

# `Head` and `Place` describe NumPy columns; here the same fields are scalars of one step.
Step = tuple[Any, Any, Any, Any]


@functools.partial(jax.jit, static_argnames="arithmetic", donate_argnames="memory")
def run(memory: Array, table: Array, *, arithmetic: Arithmetic) -> Array:
    """Runs the steps of `table` up to its first STOP, on memory of shape [blocks, 16]."""
    handlers: dict[int, Callable[[Array, Step], Array]] = {
        steps.NARROW: functools.partial(_lanes, arithmetic, steps.NARROW, steps.MEANINGS),
        steps.WIDE: functools.partial(_lanes, arithmetic, steps.WIDE, steps.WIDE_MEANINGS),
        steps.BLOCKS: _move_blocks,
        steps.CELLS: _move_cells,
        steps.MMAD: functools.partial(_mmad, arithmetic),
    }

    def kind_at(number: Array) -> Array:
        return lax.dynamic_slice(table, (number, jnp.int32(0)), (1, 1))[0, 0]

    def run_of_each_kind(state: tuple[Array, Array]) -> tuple[Array, Array]:
        for kind, handle in handlers.items():
            state = lax.while_loop(
                lambda state, kind=kind: kind_at(state[0]) == kind,  # type: ignore[misc]
                lambda state, handle=handle: (state[0] + 1, handle(state[1], _step(table, state[0]))),  # type: ignore[misc]
                state,
            )
        return state

    start = (jnp.int32(0), memory)
    return lax.while_loop(lambda s: kind_at(s[0]) != steps.STOP, run_of_each_kind, start)[1]


def _step(table: Array, number: Array) -> Step:
    row = lax.dynamic_index_in_dim(table, number, keepdims=False, allow_negative_indices=False)
    fields = iter([row[i] for i in range(steps.WIDTH)])
    head: Any = Head(*(next(fields) for _ in Head._fields))  # type: ignore[arg-type]
    dst, left, right = (Place(*(next(fields) for _ in Place._fields)) for _ in range(3))  # type: ignore[arg-type]
    return head, dst, left, right


def _positions(head: Any, kind: int) -> tuple[Array, Array, Array]:
    """Each position's repeat and lane, and whether it is in use."""
    position = head.first + lax.iota(jnp.int32, steps.LANES[kind])
    repeat, lane = position >> head.lane_bits, position & ((1 << head.lane_bits) - 1)
    return repeat, lane, (position < head.stop) & (lane < head.lanes)


def _address(place: Any, repeat: Array, lane: Array) -> Array:
    block, within = lane >> place.block_bits, lane & ((1 << place.block_bits) - 1)
    offset = repeat * place.repeat_stride + block * place.block_stride
    address: Array = place.at + offset + within * place.lane_stride
    return address


def _read(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _write(array: Array, index: Array, active: Array, values: Array) -> Array:
    return array.at[jnp.where(active, index, -1)].set(
        values, mode="drop", wrap_negative_indices=False
    )


def _move_blocks(memory: Array, step: Step) -> Array:
    head, dst, src, _ = step
    repeat, lane, active = _positions(head, steps.BLOCKS)
    blocks = _settled(_read(memory, _address(src, repeat, lane)), head)
    return _write(memory, _address(dst, repeat, lane), active, blocks)


def _move_cells(memory: Array, step: Step) -> Array:
    head, dst, src, _ = step
    repeat, lane, active = _positions(head, steps.CELLS)
    cells = _settled(_read(memory.ravel(), _address(src, repeat, lane)), head)
    return _write(memory.ravel(), _address(dst, repeat, lane), active, cells).reshape(memory.shape)


def _settled(values: Array, head: Any) -> Array:
    """Finishes a read before the write begins. Fused into it, the read would copy all memory."""
    result: Array = lax.cond(head.kind >= 0, lambda x: x, jnp.zeros_like, values)
    return result


def _lanes(
    arithmetic: Arithmetic, kind: int, meanings: Sequence[Meaning], memory: Array, step: Step
) -> Array:
    head, dst, left, right = step
    cells = memory.ravel()
    repeat, lane, active = _positions(head, kind)
    at, first_at = _address(dst, repeat, lane), _address(left, repeat, lane)
    second = _load(cells, _address(right, repeat, lane))
    written = active
    if kind == steps.NARROW:
        offsets = lax.bitcast_convert_type(second, jnp.int32)
        first_at = jnp.where(head.special == steps.GATHERS, left.at + (offsets >> 1), first_at)
        written &= (head.special != steps.REDUCES) | (lane == 0)
    operands = _load(cells, first_at), second, _load(cells, at) if kind == steps.NARROW else second

    def rounded(x: Array) -> Array:
        return _decoded(arithmetic, _encoded(arithmetic, x, dst.format), dst.format)

    def branch(meaning: Meaning, *bits: Array) -> Array:
        values = [_decoded(arithmetic, x, p.format) for x, p in zip(bits, (left, right, dst), strict=True)]
        position = head.immediate + repeat * head.lanes + lane
        return meaning(arithmetic, Lanes(values[0], values[1], values[2], active, position, rounded))

    result = lax.switch(head.meaning, [functools.partial(branch, m) for m in meanings], *operands)
    bits = _encoded(arithmetic, result, dst.format)
    cells = _write(
        cells,
        jnp.concatenate([at, at + 1]),
        jnp.concatenate([written, written & (dst.format == RAW32)]),
        jnp.concatenate([bits, bits >> 16]).astype(jnp.uint16),
    )
    return cells.reshape(memory.shape)


def _load(cells: Array, at: Array) -> Array:
    """The 32 bits at each address. A 16-bit value is in the low half."""
    return _read(cells, at).astype(jnp.uint32) | (_read(cells, at + 1).astype(jnp.uint32) << 16)


def _decoded(arithmetic: Arithmetic, bits: Array, form: Array) -> Array:
    half = arithmetic.widen(lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16))
    wide = lax.bitcast_convert_type(jnp.where(form == BRAIN, bits << 16, bits), jnp.float32)
    return jnp.where(form == HALF, half, wide)


def _encoded(arithmetic: Arithmetic, values: Array, form: Array) -> Array:
    half, brain = (
        lax.bitcast_convert_type(arithmetic.narrow(values, dtype), jnp.uint16).astype(jnp.uint32)
        for dtype in (jnp.float16, jnp.bfloat16)
    )
    raw = lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(form == HALF, half, jnp.where(form == BRAIN, brain, raw))


def _mmad(arithmetic: Arithmetic, memory: Array, step: Step) -> Array:
    """A 4x4 square of result fractals, through all of K. Those past the edge are not stored."""
    head, dst, left, right = step
    side, spread = _TILE * FRACTAL, lax.iota(jnp.int32, _TILE)

    def blocks_of(cells: Array, count: int) -> Array:
        """The blocks of fractals that start at `cells`, each `count` blocks long."""
        within = lax.broadcasted_iota(jnp.int32, (*cells.shape, count), cells.ndim)
        return cells[..., None] // BLOCK_CELLS + within

    def strip(cells: Array, form: Array) -> Array:
        bits = _read(memory, blocks_of(cells, FRACTAL)).astype(jnp.uint32)
        return _decoded(arithmetic, bits, form).reshape(side, FRACTAL)

    def add_depth(k: Array, c: Array) -> Array:
        a = strip(left.at + spread * left.repeat_stride + k * left.block_stride, left.format)
        b = strip(right.at + k * right.repeat_stride + spread * right.block_stride, right.format)
        return arithmetic.matmul_add(c, a, b.T)

    corners = dst.at + spread[:, None] * dst.repeat_stride + spread[None, :] * dst.block_stride
    at = blocks_of(corners, 2 * FRACTAL)
    pairs = _read(memory, at).reshape(_TILE, _TILE, FRACTAL, FRACTAL, 2)
    old = lax.bitcast_convert_type(pairs, jnp.float32).transpose(0, 2, 1, 3).reshape(side, side)
    c = lax.fori_loop(jnp.int32(0), head.lanes, add_depth, jnp.where(head.immediate == 1, old, 0))
    fractals = c.reshape(_TILE, FRACTAL, _TILE, FRACTAL).transpose(0, 2, 1, 3)
    blocks = lax.bitcast_convert_type(fractals, jnp.uint16).reshape(*at.shape, BLOCK_CELLS)
    inside = (spread[:, None] < head.first) & (spread[None, :] < head.stop)
    return _write(memory, at, inside[..., None], blocks)
