"""The jit-compiled interpreter. The steps are an argument, so it compiles once for all programs.

Memory is one flat array of 32-bit words, addressed in 16-bit cells. It passes only through loops,
never through a branch or a reshape, so XLA updates it in place.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from npu_model.numerics import Arithmetic
from npu_model.sim import steps
from npu_model.sim.steps import BLOCK_WORDS, BRAIN, HALF, RAW32, Step
from npu_model.tile.meanings import Lanes
from npu_model.tile.tensor import FRACTAL

T = TypeVar("T")
Handler = Callable[[Array, Step], Array]
State = tuple[Array, Array]  # the number of the next step, and the memory

_TILE = steps.MMAD_FRACTALS


@functools.partial(jax.jit, static_argnames="arithmetic", donate_argnames="memory")
def run(memory: Array, table: Array, *, arithmetic: Arithmetic) -> Array:
    """Runs the steps of `table` up to its first STOP."""
    handlers: dict[int, Handler] = {
        steps.SHORT: functools.partial(_compute_run, arithmetic, steps.LANES[steps.SHORT]),
        steps.BLOCKS: _move_blocks,
        steps.LONG: functools.partial(_compute_run, arithmetic, steps.LANES[steps.LONG]),
        steps.CAST: functools.partial(_cast_run, arithmetic),
        steps.STRIDED: functools.partial(_compute_strided, arithmetic),
        steps.CELLS: _move_cells,
        steps.MMAD: functools.partial(_mmad, arithmetic),
    }

    def step_at(state: State) -> Step:
        row = lax.dynamic_index_in_dim(table, state[0], 0, False, allow_negative_indices=False)
        return steps.fields_of(row[i] for i in range(steps.WIDTH))

    def while_kind(kind: int, handle: Handler, state: State) -> State:
        return lax.while_loop(
            lambda state: step_at(state)[0].kind == kind,
            lambda state: (state[0] + 1, handle(state[1], step_at(state))),
            state,
        )

    def each_kind(state: State) -> State:
        for kind, handle in handlers.items():
            state = while_kind(kind, handle, state)
        return state

    start = (jnp.int32(0), memory)
    return lax.while_loop(lambda state: step_at(state)[0].kind != steps.STOP, each_kind, start)[1]


def _settled(values: T, head: Any) -> T:
    """Stops XLA from fusing a read into its users, which would repeat it or copy all memory."""
    never = functools.partial(jax.tree.map, jnp.zeros_like)
    result: T = lax.cond(head.kind >= 0, lambda x: x, never, values)
    return result


def _floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.uint32)


def _decoded(arithmetic: Arithmetic, bits: Array, form: Array) -> Array:
    """fp32 values from bits that, for a 16-bit type, are in the low half."""
    half = arithmetic.widen(lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16))
    return jnp.where(form == HALF, half, _floats(jnp.where(form == BRAIN, bits << 16, bits)))


def _encoded(arithmetic: Arithmetic, values: Array, form: Array) -> Array:
    half, brain = (
        lax.bitcast_convert_type(arithmetic.narrow(values, dtype), jnp.uint16).astype(jnp.uint32)
        for dtype in (jnp.float16, jnp.bfloat16)
    )
    return jnp.where(form == HALF, half, jnp.where(form == BRAIN, brain, _bits(values)))


def _halves(words: Array) -> Array:
    return jnp.stack([words & 0xFFFF, words >> 16], axis=-1).reshape(*words.shape[:-1], -1)


def _run_start(place: Any, head: Any) -> list[Array]:
    return [(place.at + head.first * place.lane_stride) >> 1]


def _read_run(memory: Array, place: Any, head: Any, words: int) -> Array:
    return lax.dynamic_slice(memory, _run_start(place, head), [words], allow_negative_indices=False)


def _write_run(memory: Array, dst: Any, head: Any, words: Array) -> Array:
    inside = 2 * lax.iota(jnp.int32, len(words)) < (head.stop - head.first) * dst.lane_stride
    words = _settled(jnp.where(inside, words, _read_run(memory, dst, head, len(words))), head)
    return lax.dynamic_update_slice(
        memory, words, _run_start(dst, head), allow_negative_indices=False
    )


def _compute_run(arithmetic: Arithmetic, width: int, memory: Array, step: Step) -> Array:
    """32-bit lanes whose operands are unbroken runs or single values."""
    head, dst, left, right = step

    def load(place: Any) -> Array:
        single = _read_run(memory, place, head, 1)
        return _floats(
            jnp.where(place.lane_stride == 0, single, _read_run(memory, place, head, width))
        )

    lane = lax.iota(jnp.int32, width)
    lanes = Lanes(load(left), load(right), load(dst), lane >= 0, lane, lambda x: x)
    # These meanings cost less than a branch between them would.
    results = [_bits(meaning(arithmetic, lanes)) for meaning in steps.RUN_MEANINGS]
    return _write_run(memory, dst, head, lax.select_n(head.meaning, *results))


def _cast_run(arithmetic: Arithmetic, memory: Array, step: Step) -> Array:
    head, dst, src, _ = step
    width = steps.LANES[steps.CAST]

    def widen(words: Array) -> Array:
        return _bits(_decoded(arithmetic, _halves(words[: width // 2]), src.format))

    def narrow(words: Array) -> Array:
        cells = _settled(_encoded(arithmetic, _floats(words), dst.format), head)
        return jnp.pad(cells[0::2] | (cells[1::2] << 16), (0, width // 2))

    words = lax.cond(dst.format == RAW32, widen, narrow, _read_run(memory, src, head, width))
    return _write_run(memory, dst, head, words)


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


def _read_blocks(memory: Array, at: Array, words: int) -> Array:
    """`words` words from each cell address."""
    layout = lax.GatherDimensionNumbers((at.ndim,), (), (0,))
    return lax.gather(memory, at[..., None] >> 1, layout, (words,), mode="clip")


def _write_blocks(memory: Array, at: Array, active: Array, blocks: Array) -> Array:
    layout = lax.ScatterDimensionNumbers((at.ndim,), (), (0,))
    return lax.scatter(
        memory, jnp.where(active, at >> 1, -1)[..., None], blocks, layout, mode="drop"
    )


def _move_blocks(memory: Array, step: Step) -> Array:
    head, dst, src, _ = step
    repeat, lane, active = _positions(head, steps.BLOCKS)
    blocks = _settled(_read_blocks(memory, _address(src, repeat, lane), BLOCK_WORDS), head)
    return _write_blocks(memory, _address(dst, repeat, lane), active, blocks)


def _shift(at: Array) -> Array:
    return ((at & 1) << 4).astype(jnp.uint32)


def _read_lanes(memory: Array, at: Array, form: Array) -> Array:
    words = memory.at[at >> 1].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(form == RAW32, words, (words >> _shift(at)) & 0xFFFF)


def _write_lanes(memory: Array, at: Array, active: Array, change: Array) -> Array:
    """Adds new less old bits, so that two 16-bit lanes of one word do not undo each other."""
    index = jnp.where(active, at >> 1, -1)
    return memory.at[index].add(change << _shift(at), mode="drop", wrap_negative_indices=False)


def _move_cells(memory: Array, step: Step) -> Array:
    head, dst, src, _ = step
    repeat, lane, active = _positions(head, steps.CELLS)
    at = _address(dst, repeat, lane)
    new = _read_lanes(memory, _address(src, repeat, lane), src.format)
    return _write_lanes(
        memory, at, active, _settled(new - _read_lanes(memory, at, dst.format), head)
    )


def _compute_strided(arithmetic: Arithmetic, memory: Array, step: Step) -> Array:
    head, dst, left, right = step
    repeat, lane, active = _positions(head, steps.STRIDED)
    at = _address(dst, repeat, lane)
    second = _read_lanes(memory, _address(right, repeat, lane), right.format)
    gathered = left.at + (lax.bitcast_convert_type(second, jnp.int32) >> 1)
    first_at = jnp.where(head.special == steps.GATHERS, gathered, _address(left, repeat, lane))
    first, old = _read_lanes(memory, first_at, left.format), _read_lanes(memory, at, dst.format)
    lanes = Lanes(
        src0=_decoded(arithmetic, first, left.format),
        src1=_decoded(arithmetic, second, right.format),
        dst=_decoded(arithmetic, old, dst.format),
        active=active,
        position=head.immediate + repeat * head.lanes + lane,
        rounded=lambda x: _decoded(arithmetic, _encoded(arithmetic, x, dst.format), dst.format),
    )
    branches = [functools.partial(meaning, arithmetic, lanes) for meaning in steps.MEANINGS]
    new = _encoded(arithmetic, lax.switch(head.meaning, branches), dst.format)
    written = active & ((head.special != steps.REDUCES) | (lane == 0))
    return _write_lanes(memory, at, written, _settled(new - old, head))


def _mmad(arithmetic: Arithmetic, memory: Array, step: Step) -> Array:
    """A 4x4 square of result fractals, through all of K. Those past the edge are not stored."""
    head, dst, left, right = step
    side, spread = _TILE * FRACTAL, lax.iota(jnp.int32, _TILE)
    form = left.format
    depth = jnp.where(form == RAW32, BLOCK_WORDS, FRACTAL)

    def strip(at: Array, k: Array) -> Array:
        """One fractal deep. Zeros stand for what is past k, and fill float32's 8 values to 16."""
        words = _read_blocks(memory, at, FRACTAL * BLOCK_WORDS).reshape(side, BLOCK_WORDS)
        wide = _floats(jnp.pad(words, ((0, 0), (0, FRACTAL - BLOCK_WORDS))))
        wide = jnp.where(head.special == steps.HF32, arithmetic.round_to_hf32(wide), wide)
        values = jnp.where(form == RAW32, wide, _decoded(arithmetic, _halves(words), form))
        return jnp.where(k * depth + lax.iota(jnp.int32, FRACTAL)[None] < head.lanes, values, 0)

    def add_depth(k: Array, c: Array) -> Array:
        a = strip(left.at + spread * left.repeat_stride + k * left.block_stride, k)
        b = strip(right.at + k * right.repeat_stride + spread * right.block_stride, k)
        return arithmetic.matmul_add(c, *_settled((a, b.T), head))

    def swap_middle(x: Array, *shape: int) -> Array:
        return x.reshape(shape).transpose(0, 2, 1, 3)

    at = dst.at + spread[:, None] * dst.repeat_stride + spread[None, :] * dst.block_stride
    old = swap_middle(_read_blocks(memory, at, FRACTAL**2), _TILE, _TILE, FRACTAL, FRACTAL)
    start = jnp.where(head.immediate == 1, _floats(old).reshape(side, side), 0)
    c = lax.fori_loop(jnp.int32(0), (head.lanes + depth - 1) // depth, add_depth, start)
    fractals = swap_middle(_bits(c), _TILE, FRACTAL, _TILE, FRACTAL).reshape(_TILE, _TILE, -1)
    inside = (spread[:, None] < head.first) & (spread[None, :] < head.stop)
    return _write_blocks(memory, at, inside, fractals)
