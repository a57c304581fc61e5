"""The vector unit's reductions: of a repeat, a block, a pair, or a whole operand."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.instruction import (
    CALL,
    ELEMENT,
    REPEAT,
    WRITE,
    Context,
    Instruction,
    Limit,
    Meaning,
    Parameter,
    Partial,
    VectorCost,
    everywhere,
    is_float,
)
from npu_model.isa.types import BLOCK_BYTES, MAX_REPEATS, REGISTERS, REPEAT_BYTES, unsigned

MAX_STRIDE = 2**16 - 1
# What a maximum or minimum stores for each repeat, in the order of the vendor's ReduceOrder.
VALUE_INDEX, INDEX_VALUE, VALUE, INDEX = ORDERS = "value_index", "index_value", "value", "index"
# How a sum of many repeats joins them: each repeat's sum in turn, or lane by lane as a tree first.
IN_TURN, BY_LANE = "in turn", "by lane"


def bits_of(values: Array) -> Array:
    return lax.bitcast_convert_type(values, unsigned(values.dtype))


def float_ranks(bits: Array, *, signed_zeros: bool = False) -> Array:
    """Unsigned integers in the order of the floats that have these bits.

    XLA's own comparisons take every subnormal for zero.
    """
    sign = np.array(1 << (8 * bits.dtype.itemsize - 1), bits.dtype)
    negative = bits >= sign if signed_zeros else bits > sign
    return jnp.where(negative, ~bits, bits | sign)


def _first_extreme(a: Array, active: Array, largest: bool, *, signed_zeros: bool) -> Array:
    """Along the last axis, the first active lane that has the extreme. A NaN beats any number."""
    ranks = bits_of(a)
    if is_float(a):
        ranks = float_ranks(ranks, signed_zeros=signed_zeros)
    elif jnp.issubdtype(a.dtype, jnp.signedinteger):
        ranks ^= np.array(1 << (8 * a.dtype.itemsize - 1), ranks.dtype)
    ranks = jnp.where(jnp.isnan(a), ~jnp.zeros_like(ranks), ranks if largest else ~ranks)
    best = jnp.max(jnp.where(active, ranks, 0), axis=-1, keepdims=True)
    return lax.argmax(active & (ranks == best), a.ndim - 1, np.int32)[..., None]


def _extreme(a: Array, active: Array, largest: bool) -> Array:
    """The bits of the extreme along the last axis."""
    lane = _first_extreme(a, active, largest, signed_zeros=True)
    return jnp.take_along_axis(bits_of(a), lane, axis=-1)[..., 0]


def _in_order(x: Context, a: Array, largest: bool, index: Array) -> Array:
    value = _extreme(a, x.active[1], largest)[None]
    index = index.astype(unsigned(x.dtype))
    parts = {VALUE_INDEX: (value, index), INDEX_VALUE: (index, value), VALUE: (value,)}
    stored = jnp.concatenate(parts.get(x.attributes["order"], (index,)))
    return lax.bitcast_convert_type(stored, x.dtype)


def repeat_extreme(largest: bool, x: Context, a: Array) -> Partial:
    lane = _first_extreme(a, x.active[1], largest, signed_zeros=False)
    return Partial(_in_order(x, a, largest, lane), jnp.full(2, x.active[1].any()))


def block_extreme(largest: bool, x: Context, a: Array) -> Partial:
    active = x.active[1].reshape(-1, BLOCK_BYTES // a.dtype.itemsize)
    found, used = _extreme(a.reshape(active.shape), active, largest), active.any(axis=1)
    empty = bits_of(jnp.array(-np.inf if largest else np.inf, a.dtype))
    values = lax.bitcast_convert_type(jnp.where(used, found, empty), a.dtype)
    return Partial(values, used | x.attributes["fills"])


def repeat_and_lane(lanes: Array, width: int) -> tuple[Array, Array]:
    """For each position of an operand of the flow CALL, whose repeats are padded to 2^n lanes."""
    bits, position = 32 - lax.clz(jnp.maximum(lanes, 1) - 1), lax.iota(np.int32, width)
    return position >> bits, position & ((1 << bits) - 1)


def overall_extreme(largest: bool, x: Context, a: Array) -> Array:
    repeat, lane = repeat_and_lane(x.numbers["mask"], len(a))
    place = repeat * x.numbers["src_repeat_stride"] * (BLOCK_BYTES // a.dtype.itemsize) + lane
    return _in_order(
        x, a, largest, place[_first_extreme(a, x.active[1], largest, signed_zeros=False)]
    )


def _terms(x: Context, a: Array) -> Array:
    if not is_float(a):
        return jnp.where(x.active[1], a, 0).astype(x.dtype)
    # Adding -0 changes no value, not even the sign of a zero.
    return jnp.where(x.active[1], x.arithmetic.widen(a), -0.0)


def _add(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.widen(x.stored(x.arithmetic.add(a, b))) if is_float(a) else a + b


def _tree(x: Context, level: Array, terms: int) -> Array:
    """The sum of each `terms` neighbours along the first axis. Every addition is rounded."""
    for _ in range(terms.bit_length() - 1):
        level = _add(x, level[0::2], level[1::2])
    return level


def repeat_sum(x: Context, a: Array) -> Partial:
    return Partial(_tree(x, _terms(x, a), len(a)), x.active[1].any(keepdims=True))


def _group_sums(x: Context, a: Array, terms: int) -> Partial:
    used = x.active[1].reshape(-1, terms).any(axis=1)
    sums = jnp.where(used, _tree(x, _terms(x, a), terms), 0)
    return Partial(sums, used | x.attributes["fills"])


def block_sum(x: Context, a: Array) -> Partial:
    return _group_sums(x, a, BLOCK_BYTES // a.dtype.itemsize)


def pair_sum(x: Context, a: Array) -> Partial:
    return _group_sums(x, a, 2)


def overall_sum(x: Context, a: Array) -> Array:
    terms, lanes = _terms(x, a), REPEAT_BYTES // a.dtype.itemsize
    if x.attributes["joined"] == BY_LANE:
        return _tree(x, _tree(x, terms.reshape(-1, lanes), len(a) // lanes)[0], lanes)
    sums = _tree(x, terms, lanes)[:, None]
    total: Array = lax.scan(lambda so_far, new: (_add(x, so_far, new), None), sums[0], sums[1:])[0]
    return total


def starts_on(operand: str, step: int, *, in_bytes: bool = False) -> Limit:
    """An alignment of the tensor that was passed, where the call's own lanes need not show it.

    The field is the tensor's address in elements.
    """
    unit = "bytes" if in_bytes else "elements"
    advice = f"start its {operand} on a multiple of {step} {unit}"
    return Limit(f"{operand} start", step=step, in_bytes=in_bytes, advice=advice)


_FLOATS, _WIDE = everywhere("float16 float32"), "int64 uint64"
_NUMBERS = _FLOATS | {"950": "float16 float32 int16 uint16 int32 uint32"}
_RESULT, _SRC = Parameter("dst", WRITE, alignment=ELEMENT, masked=False), Parameter("src0")
_MASK = Limit("mask", most=REPEAT_BYTES, in_bytes=True)
_STRIDES = ("dst_repeat_stride", "src_block_stride", "src_repeat_stride")
_LIMITS = (
    Limit("repeats", most=MAX_REPEATS),
    *(Limit(stride, most=MAX_STRIDE) for stride in _STRIDES),
)
_LARGEST, _LEAST = (functools.partial(repeat_extreme, largest) for largest in (True, False))
_NO_VALUE_ALONE = Limit(
    "ReduceOrder",
    most=1,
    chips=("310P",),
    advice="the 310P always stores the index too: pass order='value_index', with room for both",
)


def _whole(name: str, cost: str, meaning: Meaning, *limits: Limit) -> Instruction:
    return Instruction(
        name,
        "V",
        VectorCost(cost),
        (_RESULT, _SRC),
        _NUMBERS,
        meaning,
        (_MASK, *_LIMITS, *limits),
        flow=REPEAT,
        register_op="reduce",
    )


def _whole_extreme(name: str, meaning: Meaning) -> Instruction:
    row = _whole(name, "reduce_max", meaning, _NO_VALUE_ALONE, starts_on("dst", 2))
    return dataclasses.replace(row, attributes={"order": ORDERS[:-1]})


def _index_alone(row: Instruction) -> Instruction:
    return dataclasses.replace(
        row,
        parameters=(_RESULT._replace(type="uint32"), _SRC),
        types={family: _NUMBERS[family] for family in ("A2", "950")},
        limits=(_MASK, *_LIMITS),
        attributes={"order": (INDEX,)},
    )


WHOLE_REDUCE_SUM = dataclasses.replace(
    _whole("whole_reduce_sum", "reduce_sum", repeat_sum),
    types=_FLOATS | {"950": "float16 float32 int32 uint32"},
)
WHOLE_REDUCE_SUM_WIDENING = dataclasses.replace(
    WHOLE_REDUCE_SUM,
    parameters=(_RESULT, _SRC._replace(type="U")),
    types={"950": "int32/int16 uint32/uint16"},
    limits=(Limit("mask", most=REPEAT_BYTES // 2), *_LIMITS),
)
WHOLE_REDUCE_MAX = _whole_extreme("whole_reduce_max", _LARGEST)
WHOLE_REDUCE_MIN = _whole_extreme("whole_reduce_min", _LEAST)
WHOLE_REDUCE_MAX_INDEX = _index_alone(WHOLE_REDUCE_MAX)
WHOLE_REDUCE_MIN_INDEX = _index_alone(WHOLE_REDUCE_MIN)


def _grouped(name: str, cost: str, meaning: Meaning, start: Limit) -> Instruction:
    """With `fills`, a group whose lanes are all masked gets a result too."""
    return Instruction(
        name,
        "V",
        VectorCost(cost),
        (_RESULT, _SRC),
        _FLOATS,
        meaning,
        (_MASK, *_LIMITS, start),
        {"fills": (False, True)},
        register_op="reduce",
    )


_EIGHT = starts_on("dst", 8)
BLOCK_REDUCE_SUM = _grouped("block_reduce_sum", "block_reduce", block_sum, _EIGHT)
BLOCK_REDUCE_MAX = _grouped(
    "block_reduce_max", "block_reduce", functools.partial(block_extreme, True), _EIGHT
)
BLOCK_REDUCE_MIN = _grouped(
    "block_reduce_min", "block_reduce", functools.partial(block_extreme, False), _EIGHT
)
PAIR_REDUCE_SUM = _grouped(
    "pair_reduce_sum", "pair_reduce", pair_sum, starts_on("dst", BLOCK_BYTES, in_bytes=True)
)

_OVERALL_LIMITS = (
    _MASK,
    Limit("repeats", most=2**31 - 1),
    Limit("src_repeat_stride", most=MAX_STRIDE),
    starts_on("work", BLOCK_BYTES, in_bytes=True),
)
# The result may wait in a register while the work buffer is in use.
_OVERALL = (_RESULT._replace(memories=(*_RESULT.memories, REGISTERS)), _SRC)

REDUCE_SUM = Instruction(
    "reduce_sum",
    "V",
    VectorCost("reduce_sum", operand=1),
    _OVERALL,
    _FLOATS | {"950": f"float16 float32 {_WIDE}"},
    overall_sum,
    _OVERALL_LIMITS,
    {"joined": (IN_TURN, BY_LANE)},
    count_only=_WIDE,
    flow=CALL,
    register_op="reduce",
)
REDUCE_MAX = dataclasses.replace(
    REDUCE_SUM,
    name="reduce_max",
    cost=VectorCost("reduce_max", operand=1),
    types=_NUMBERS | {"950": f"{_NUMBERS['950']} {_WIDE}"},
    meaning=functools.partial(overall_extreme, True),
    limits=(*_OVERALL_LIMITS, starts_on("dst", 2), Limit("last 16-bit index", most=2**16 - 1)),
    attributes={"order": (VALUE_INDEX, VALUE)},
    numbers=("mask", "src_repeat_stride"),
)
REDUCE_MIN = dataclasses.replace(
    REDUCE_MAX, name="reduce_min", meaning=functools.partial(overall_extreme, False)
)
