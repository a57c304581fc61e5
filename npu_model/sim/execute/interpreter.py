"""The jit-compiled interpreter. It is compiled for kinds of step; the steps are an argument.

Memory is one flat array of 32-bit words, addressed in bytes. A step reads it and works out a
change, perhaps inside a branch. The change is then made outside the branch: memory that came out
of a branch or a reshape would be copied, where XLA otherwise updates it in place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from npu_model.isa.instruction import READ, WRITE, Context, Partial
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, DType, unsigned
from npu_model.numerics import Arithmetic
from npu_model.sim.execute.steps import (
    BLOCK_WORDS,
    BLOCKS,
    RUN,
    STRIDED,
    TILE,
    TILE_DEPTHS,
    WORD_BYTES,
    Kind,
    Place,
    Step,
)

Change = tuple[Array, Array]  # where, in words, and what goes there
State = tuple[Array, Array]  # the number of the next step, and the memory
# The last words of memory note the first bad access by a guarded operand: its op, and its address
# in its own memory. They are unwritten until then.
FAULT_WORDS = 2
NO_FAULT = np.uint32(0xFFFF_FFFF)


def run(
    memory: Array,
    table: ArrayLike,
    start: ArrayLike,
    stop: ArrayLike,
    *,
    kinds: tuple[Kind, ...],
    arithmetic: Arithmetic,
) -> Array:
    """Runs the steps `start..stop`. A step's `kind` indexes `kinds`, unless that has one entry."""
    compiled = _within_a_trace if isinstance(memory, jax.core.Tracer) else _on_one_thread
    result: Array = compiled(memory, table, start, stop, kinds, arithmetic)
    return result


def _run_steps(
    memory: Array,
    table: Array,
    start: Array,
    stop: Array,
    kinds: tuple[Kind, ...],
    arithmetic: Arithmetic,
) -> Array:
    # Kinds whose changes have one shape share a loop, and are the branches of its switch.
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, kind in enumerate(kinds):
        groups.setdefault(_shape_of_change(kind), []).append(number)
    places = {n: (g, b) for g, own in enumerate(groups.values()) for b, n in enumerate(own)}
    group_of, branch_of = jnp.array([places[n] for n in range(len(kinds))], np.int32).T

    def run_step(members: Sequence[int], state: State) -> State:
        row = _entry(table, state[0])
        branches = [functools.partial(_change, arithmetic, kinds[n]) for n in members]
        # Even one kind goes in a branch, which stops XLA from fusing its reads into its write.
        branch = _entry(branch_of, row[0]) if len(members) > 1 else (row[0] < 0).astype(np.int32)
        if len(members) == 1:
            branches.append(functools.partial(_no_change, branches[0]))
        change = lax.switch(branch, branches, state[1], row)
        return state[0] + 1, _changed(kinds[members[0]].form, state[1], change)

    def run_groups(state: State) -> State:
        for group, members in enumerate(groups.values()):

            def goes_on(state: State, group: int = group) -> Array:
                same = len(groups) == 1 or _entry(group_of, _entry(table, state[0])[0]) == group
                return (state[0] < stop) & same

            state = lax.while_loop(goes_on, functools.partial(run_step, members), state)
        return state

    return lax.while_loop(lambda state: state[0] < stop, run_groups, (start, memory))[1]


_jit = functools.partial(jax.jit, _run_steps, static_argnums=(4, 5), donate_argnums=0)
# XLA sizes a step by the whole memory, and so would share it among threads. The hand-over takes
# several times as long as most steps do. Only an outermost jit can have compiler options.
_on_one_thread = _jit(compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})
_within_a_trace = _jit()


def _entry(values: Array, number: Array) -> Array:
    entry: Array = lax.dynamic_index_in_dim(values, number, 0, False, allow_negative_indices=False)
    return entry


def _shape_of_change(kind: Kind) -> tuple[int, ...]:
    written = (t for t, p in zip(kind.types, kind.parameters, strict=True) if p.role != READ)
    words = sum(-(-dtype.itemsize // WORD_BYTES) for dtype in written)
    return kind.form, kind.width, words if kind.form == STRIDED else 1, kind.guarded is not None


def _no_change(branch: Callable[..., Change], *arguments: Array) -> Change:
    where, what = (jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(branch, *arguments))
    return where, what


def _change(arithmetic: Arithmetic, kind: Kind, memory: Array, row: Array) -> Change:
    step = Step.of(row[n] for n in range(len(row)))
    change = {STRIDED: _strided, RUN: _run, BLOCKS: _blocks, TILE: _tile}[kind.form]
    with jax.enable_x64(any(dtype.itemsize > WORD_BYTES for dtype in kind.types)):
        return change(arithmetic, kind, memory, step)


def _changed(form: int, memory: Array, change: Change) -> Array:
    """A place of -1 is one that the step does not use."""
    where, what = change
    if form == RUN:
        return lax.dynamic_update_slice(memory, what, [where], allow_negative_indices=False)
    if form == STRIDED:
        # New less old bits are added, so that two narrow lanes of one word do not undo each other.
        return memory.at[where].add(what, mode="drop", wrap_negative_indices=False)
    layout = lax.ScatterDimensionNumbers((where.ndim,), (), (0,))
    return lax.scatter(memory, where[..., None], what, layout, mode="drop")


def _context(
    arithmetic: Arithmetic, kind: Kind, step: Step, active: Sequence[Array], position: Array
) -> Context:
    numbers = dict(zip(kind.numbers, step.numbers, strict=False))
    return Context(arithmetic, kind.types[0], dict(kind.attributes), numbers, active, position)


def _values(bits: Array, dtype: DType) -> Array:
    return lax.bitcast_convert_type(bits, dtype)


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, unsigned(values.dtype))


def elements_of(words: Array, dtype: DType) -> Array:
    """The elements in some words, along the last axis."""
    if dtype.itemsize > WORD_BYTES:
        low, high = (words[..., half::2].astype(np.uint64) for half in (0, 1))
        return _values(low | high << 32, dtype)
    parts = [words >> 8 * at for at in range(0, WORD_BYTES, dtype.itemsize)]
    bits = jnp.stack(parts, axis=-1).reshape(*words.shape[:-1], -1)
    return _values(bits.astype(unsigned(dtype)), dtype)


def words_of(values: Array) -> Array:
    """The words that hold some elements."""
    bits, size = _bits(values), values.dtype.itemsize
    if size > WORD_BYTES:
        with jax.enable_x64(True):
            return jnp.stack([bits, bits >> 32], axis=-1).astype(np.uint32).ravel()
    step = WORD_BYTES // size
    wide = jnp.pad(bits.astype(np.uint32), (0, -len(bits) % step))
    return functools.reduce(lax.bitwise_or, (wide[n::step] << 8 * size * n for n in range(step)))


def _padded(values: Array, size: int) -> Array:
    return jnp.pad(values[:size], (0, max(size - len(values), 0)))


def _run(arithmetic: Arithmetic, kind: Kind, memory: Array, step: Step) -> Change:
    lanes = kind.width * WORD_BYTES // max(WORD_BYTES, *(dtype.itemsize for dtype in kind.types))

    def start(place: Place) -> Array:
        word: Array = (place.at + step.first * place.lane_stride) >> 2
        return word

    def words(place: Place, count: int) -> Array:
        return lax.dynamic_slice(memory, [start(place)], [count], allow_negative_indices=False)

    def load(place: Place, dtype: DType) -> Array:
        single = _bits(elements_of(words(place, -(-dtype.itemsize // WORD_BYTES)), dtype))[0]
        every = _bits(elements_of(words(place, lanes * dtype.itemsize // WORD_BYTES), dtype))
        return _values(jnp.where(place.lane_stride == 0, single, every), dtype)

    operands = list(zip(kind.parameters, step.places, kind.types, strict=False))
    position = step.first + lax.iota(np.int32, lanes)
    x = _context(arithmetic, kind, step, [position < step.stop] * len(operands), position)
    result = kind.meaning(x, *(load(place, t) for p, place, t in operands if p.role != WRITE))
    values, where = _written(x, result, x.dtype, x.active[0])
    new = _padded(words_of(values), kind.width)
    full = np.array(-1).astype(unsigned(x.dtype))
    taken = _padded(words_of(jnp.where(where, full, 0 * full)), kind.width)
    return start(step.places[0]), new & taken | words(step.places[0], kind.width) & ~taken


def _written(x: Context, result: Array | Partial, dtype: DType, active: Array) -> Partial:
    """The bits of a meaning's result for every lane, and the lanes that are written."""
    if isinstance(result, Partial):
        return _written(x, result.values, dtype, active & _padded(result.where, len(active)))
    return Partial(_padded(_bits(x.stored(result, dtype)), len(active)), active)


def _positions(place: Place, step: Step, width: int) -> tuple[Array, Array, Array]:
    """Each position's repeat and lane, and whether it is in use."""
    position = step.first + lax.iota(np.int32, width)
    repeat, lane = position >> place.lane_bits, position & ((1 << place.lane_bits) - 1)
    return repeat, lane, (position < jnp.minimum(step.stop, place.stop)) & (lane < place.lanes)


def _address(place: Place, repeat: Array, lane: Array) -> Array:
    block, within = lane >> place.block_bits, lane & ((1 << place.block_bits) - 1)
    offset = repeat * place.repeat_stride + block * place.block_stride
    address: Array = place.at + offset + within * place.lane_stride
    return address


def _shift(at: Array) -> Array:
    return ((at & 3) << 3).astype(np.uint32)


def _read_lanes(memory: Array, dtype: DType, at: Array) -> Array:
    def words(at: Array) -> Array:
        return memory.at[at >> 2].get(mode="clip", wrap_negative_indices=False)

    if dtype.itemsize > WORD_BYTES:
        return elements_of(jnp.stack([words(at), words(at + WORD_BYTES)], axis=-1).ravel(), dtype)
    return _values((words(at) >> _shift(at)).astype(unsigned(dtype)), dtype)


def _lane_changes(memory: Array, at: Array, new: Partial) -> Change:
    old, (bits, where) = _read_lanes(memory, new.values.dtype, at), new
    if bits.dtype.itemsize > WORD_BYTES:
        at, where = jnp.stack([at, at + WORD_BYTES], axis=-1).ravel(), jnp.repeat(where, 2)
        bits, old = words_of(bits), words_of(old)
    difference = bits.astype(np.uint32) - old.astype(np.uint32)
    return jnp.where(where, at >> 2, np.int32(-1)), difference << _shift(at)


def _last_of_each_address(at: Array, new: Partial) -> Partial:
    """Of the lanes that write one address, only the last does."""
    key, lane = lax.sort((jnp.where(new.where, at, -1), lax.iota(np.int32, len(at))), num_keys=2)
    is_last = jnp.append(key[:-1] != key[1:], True)
    return Partial(new.values, new.where & jnp.zeros_like(is_last).at[lane].set(is_last))


def _fault(memory: Array, step: Step, at: Array, wrong: Array) -> Change:
    """Notes the first of the `wrong` addresses, unless a fault is already noted."""
    where = len(memory) - FAULT_WORDS + lax.iota(np.int32, FAULT_WORDS)
    is_first = wrong.any() & (memory[-FAULT_WORDS] == NO_FAULT)
    note = jnp.stack([step.op, at[lax.argmax(wrong, 0, np.int32)] - step.low])
    return jnp.where(is_first, where, np.int32(-1)), _bits(note) - NO_FAULT


def _strided(arithmetic: Arithmetic, kind: Kind, memory: Array, step: Step) -> Change:
    active, sources, targets, faults = list[Array](), list[Any](), [], list[Change]()

    def outside(at: Array, dtype: DType) -> Array:
        wrong: Array = (at < step.low) | (at > step.high - dtype.itemsize)
        return wrong | (at % dtype.itemsize != 0)

    def read_at(start: Array, dtype: DType, offsets: Array) -> Array:
        at = start + offsets
        faults.append(_fault(memory, step, at, active[0] & outside(at, dtype)))
        return _read_lanes(memory, dtype, at)

    for parameter, place, dtype in zip(kind.parameters, step.places, kind.types, strict=False):
        repeat, lane, in_use = _positions(place, step, kind.width)
        if parameter.masked:
            word = jnp.stack(step.mask).at[lane >> 5].get(mode="clip")
            in_use &= (word >> (lane & 31)) & 1 == 1
        at = _address(place, repeat, lane)
        if parameter.indirect:
            sources.append(functools.partial(read_at, place.at, dtype))
        elif parameter.role != WRITE:
            sources.append(_read_lanes(memory, dtype, at))
        if parameter.role != READ:
            targets.append((len(active), at, dtype))
        active.append(in_use)
    repeat, lane, _ = _positions(step.places[0], step, kind.width)
    x = _context(arithmetic, kind, step, active, repeat * step.places[0].lanes + lane)
    results, changes = kind.meaning(x, *sources), []
    results = results if len(targets) > 1 else [results]
    for (slot, at, dtype), result in zip(targets, results, strict=True):
        new = _written(x, result, dtype, active[slot])
        if slot == kind.guarded:
            wanted = _padded(result.where, len(at)) if isinstance(result, Partial) else new.where
            faults.append(_fault(memory, step, at, wanted & (outside(at, dtype) | ~active[slot])))
        new = _last_of_each_address(at, new) if kind.coincides else new
        changes.append(_lane_changes(memory, at, new))
    where, what = (jnp.concatenate(part) for part in zip(*changes, *faults, strict=True))
    return where, what


def _read_blocks(memory: Array, at: Array, words: int) -> Array:
    """`words` words from each byte address."""
    layout = lax.GatherDimensionNumbers((at.ndim,), (), (0,))
    return lax.gather(memory, at[..., None] >> 2, layout, (words,), mode="clip")


def _blocks(arithmetic: Arithmetic, kind: Kind, memory: Array, step: Step) -> Change:
    dst, src, *_ = step.places
    repeat, block, active = _positions(dst, step, kind.width)
    blocks = _read_blocks(memory, _address(src, repeat, block), BLOCK_WORDS)
    return jnp.where(active, _address(dst, repeat, block) >> 2, -1), blocks


def _tile(arithmetic: Arithmetic, kind: Kind, memory: Array, step: Step) -> Change:
    """A square of result fractals, through all of K. Those past the edge are not stored."""
    (dst, left, right, *_), x = step.places, _context(arithmetic, kind, step, (), step.first)
    side, spread = kind.width * FRACTAL, lax.iota(np.int32, kind.width)
    fractals_deep, k = TILE_DEPTHS[kind.width], x.numbers["k"]
    depth = fractals_deep * BLOCK_BYTES // kind.types[1].itemsize

    def strip(start: Array, side_stride: Array, k_stride: Array, turn: Array, t: DType) -> Array:
        """[side, depth] of one factor. Zeros stand for what is past k."""
        along = turn * fractals_deep + lax.iota(np.int32, fractals_deep)
        at = start + spread[:, None] * side_stride + along[None, :] * k_stride
        words = _read_blocks(memory, at, FRACTAL * BLOCK_WORDS)
        words = swap_middle(words, *at.shape, FRACTAL, BLOCK_WORDS).reshape(side, -1)
        bits = elements_of(words, unsigned(t))
        return jnp.where(turn * depth + lax.iota(np.int32, depth)[None] < k, bits, 0)

    def add_depth(turn: Array, c: Array) -> Array:
        a = strip(left.at, left.repeat_stride, left.block_stride, turn, kind.types[1])
        b = strip(right.at, right.block_stride, right.repeat_stride, turn, kind.types[2])
        factors = (_values(a, kind.types[1]), _values(b.T, kind.types[2]))
        return x.stored(kind.meaning(x, c, *factors))

    def swap_middle(values: Array, *shape: int) -> Array:
        return values.reshape(shape).transpose(0, 2, 1, 3)

    at = dst.at + spread[:, None] * dst.repeat_stride + spread[None, :] * dst.block_stride
    old = swap_middle(_read_blocks(memory, at, FRACTAL**2), *at.shape, FRACTAL, FRACTAL)
    start = jnp.zeros_like(old) if kind.parameters[0].role == WRITE else old
    turns = (k + depth - 1) // depth
    c = lax.fori_loop(np.int32(0), turns, add_depth, _values(start.reshape(side, side), x.dtype))
    fractals = swap_middle(_bits(c), kind.width, FRACTAL, kind.width, FRACTAL)
    inside = (spread[:, None] < step.first) & (spread[None, :] < step.stop)
    return jnp.where(inside, at >> 2, -1), fractals.reshape(*at.shape, -1)
