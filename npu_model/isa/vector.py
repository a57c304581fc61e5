"""The vector unit's arithmetic, logic and fills, which work lane by lane."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.instruction import (
    ACCUMULATOR,
    ANY_TYPE,
    NEVER,
    UPDATE,
    WRITE,
    Context,
    FixedCost,
    Instruction,
    Limit,
    Meaning,
    Parameter,
    VectorCost,
    everywhere,
    is_float,
    move,
    register,
)
from npu_model.isa.types import BLOCK_BYTES, MAX_REPEAT_STRIDE, MAX_REPEATS, REPEAT_BYTES
from npu_model.numerics import functions


def add(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.add(a, b) if is_float(a) else a + b


def sub(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.sub(a, b) if is_float(a) else a - b


def mul(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.mul(a, b) if is_float(a) else a * b


def div(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.divide(a, b) if is_float(a) else lax.div(a, b)


def div_scalar_by(x: Context, a: Array, scalar: Array) -> Array:
    return div(x, scalar, a)


def maximum(x: Context, a: Array, b: Array) -> Array:
    return functions.extreme(x.arithmetic, a, b, largest=True) if is_float(a) else lax.max(a, b)


def minimum(x: Context, a: Array, b: Array) -> Array:
    return functions.extreme(x.arithmetic, a, b, largest=False) if is_float(a) else lax.min(a, b)


def absolute(x: Context, a: Array) -> Array:
    return jnp.abs(x.arithmetic.widen(a) if is_float(a) else a)


def relu(x: Context, a: Array) -> Array:
    return maximum(x, a, jnp.zeros_like(a))


def leaky_relu(x: Context, a: Array, slope: Array) -> Array:
    return x.arithmetic.leaky_relu(a, slope)


def exp(x: Context, a: Array) -> Array:
    return x.arithmetic.exponential(a)


def ln(x: Context, a: Array) -> Array:
    return functions.log(x.arithmetic, a)


def sqrt(x: Context, a: Array) -> Array:
    return x.arithmetic.sqrt(a)


def reciprocal(x: Context, a: Array) -> Array:
    if x.attributes["coarse"]:
        return functions.reciprocal_estimate(x.arithmetic, a)
    return div(x, jnp.ones_like(a), a)


def rsqrt(x: Context, a: Array) -> Array:
    if x.attributes["coarse"]:
        return functions.rsqrt_estimate(x.arithmetic, a)
    return x.arithmetic.divide(1.0, x.arithmetic.sqrt(a))


def multiply_add(x: Context, dst: Array, a: Array, b: Array) -> Array:
    if is_float(a) and x.arithmetic.fused_multiply_add:
        return x.arithmetic.multiply_add(a, b, dst)
    return add(x, x.stored(mul(x, a, b)), dst)


def scale_and_add(x: Context, dst: Array, a: Array, b: Array) -> Array:
    return multiply_add(x, b, a, dst)


def bitwise_and(x: Context, a: Array, b: Array) -> Array:
    return a & b


def bitwise_or(x: Context, a: Array, b: Array) -> Array:
    return a | b


def bitwise_not(x: Context, a: Array) -> Array:
    return ~a


def shift_left(x: Context, a: Array, shift: Array) -> Array:
    """A signed value keeps its sign bit, and loses the bits below that."""
    bounds = np.iinfo(a.dtype)
    shifted = lax.shift_left(a, shift) & a.dtype.type(bounds.max) | a & a.dtype.type(bounds.min)
    return jnp.where(shift > bounds.bits, 0, shifted)


def shift_right(x: Context, a: Array, shift: Array) -> Array:
    return jnp.right_shift(a, shift)


def shift_right_rounding(x: Context, a: Array, shift: Array) -> Array:
    """Adds the last bit that was shifted out. Unsigned values are never rounded."""
    rounds = (shift > 0) & (a.dtype.kind == "i")
    return (a >> shift) + jnp.where(rounds, a >> shift - 1 & 1, 0)


def count_up(x: Context) -> Array:
    return x.numbers["first"] + x.position


def index_from(x: Context, first: Array) -> Array:
    """The library writes one block, then adds to make each further block and each repeat.

    For floats, each of those additions rounds.
    """
    block, full = BLOCK_BYTES // x.dtype.itemsize, REPEAT_BYTES // x.dtype.itemsize
    repeat, lane = jnp.divmod(x.position, jnp.maximum(x.numbers["mask"], 1))
    if not is_float(first):
        return first + (repeat * full + lane).astype(x.dtype)

    def advanced(values: Array, step: int, times: Array) -> Array:
        def once(turn: Array, values: Array) -> Array:
            return jnp.where(turn < times, x.stored(x.arithmetic.add(values, step)), values)

        result: Array = lax.fori_loop(np.int32(0), (times * x.active[0]).max(), once, values)
        return result

    in_block = x.stored(x.arithmetic.add(first, lane % block))
    return advanced(advanced(in_block, block, lane // block), full, repeat)


REPEAT_LIMITS = (
    Limit("mask", most=REPEAT_BYTES, in_bytes=True),
    Limit("repeats", most=MAX_REPEATS),
)


def _strides(block: int, repeat: int) -> tuple[Limit, ...]:
    return (
        Limit("block_strides", most=block),
        Limit("repeat_strides", most=repeat),
        Limit("block stride of dst", 1, block),
    )


# The fields of the vendor's UnaryRepeatParams, BinaryRepeatParams and CopyRepeatParams.
UNARY_STRIDES = _strides(2**16 - 1, MAX_REPEAT_STRIDE)
BINARY_STRIDES = _strides(255, MAX_REPEAT_STRIDE)
_COPY_STRIDES = _strides(2**16 - 1, 4095)[:2]

DST, SRC0, SRC1 = Parameter("dst", WRITE), Parameter("src0"), Parameter("src1")
UPDATED, SCALAR = Parameter("dst", UPDATE), register("scalar")
UNARY, BINARY, WITH_SCALAR = (DST, SRC0), (DST, SRC0, SRC1), (DST, SRC0, SCALAR)
ACCUMULATING = (DST, SRC0, SRC1._replace(overlap=ACCUMULATOR))

_8, _64 = "int8 uint8", "int64 uint64"
_16_AND_32 = "int16 uint16 int32 uint32"
_INTEGERS, _FLOATS = f"{_8} {_16_AND_32} {_64}", "float16 float32"
_NUMBERS = f"{_FLOATS} int16 int32"
MOVABLE = everywhere("float16 bfloat16 float32 int32") | {"310P": "float16 float32 int32"}


def by_chip(types: str, more_on_950: str = "") -> dict[str, str]:
    return everywhere(types) | {"950": f"{types} {more_on_950}".strip()}


def lanewise(
    name: str,
    cost: VectorCost,
    parameters: tuple[Parameter, ...],
    types: dict[str, str],
    meaning: Meaning,
    **more: Any,
) -> Instruction:
    """A row on the vector pipe that takes a count, or a mask with repeats and strides."""
    two_sources = any(parameter.name == SRC1.name for parameter in parameters)
    strides = more.pop("strides", BINARY_STRIDES if two_sources else UNARY_STRIDES)
    limits = (*more.pop("limits", ()), *REPEAT_LIMITS, *strides)
    if all(limit.field != "count" for limit in limits):
        limits += (Limit("count"),)
    more.setdefault("count_only", f"{_8} {_64}")
    return Instruction(name, "V", cost, parameters, types, meaning, limits, **more)


_BINARY, _UNARY, FILL = VectorCost("binary", banked=True), VectorCost("unary"), VectorCost("fill")
_DIV = VectorCost("div", banked=True)

_SUMS = by_chip(_NUMBERS, f"bfloat16 {_8} uint16 uint32 {_64}")
ADD = lanewise("add", _BINARY, ACCUMULATING, _SUMS, add, carries=True)
SUB = lanewise("sub", _BINARY, ACCUMULATING, _SUMS, sub, carries=True)
MAX = lanewise("max", _BINARY, ACCUMULATING, _SUMS, maximum)
MIN = lanewise("min", _BINARY, ACCUMULATING, _SUMS, minimum)
_MULTIPLIED = by_chip(_NUMBERS, f"bfloat16 uint16 uint32 {_64}")
MUL = lanewise("mul", _BINARY, ACCUMULATING, _MULTIPLIED, mul, carries=True)
DIV = lanewise("div", _DIV, BINARY, by_chip(_FLOATS, f"{_16_AND_32} {_64}"), div)

_SCALAR_SUMS = by_chip(_NUMBERS, f"bfloat16 {_8} {_64}")
ADDS = lanewise("adds", _UNARY, WITH_SCALAR, _SCALAR_SUMS, add, carries=True)
MAXS = lanewise("maxs", _UNARY, WITH_SCALAR, _SCALAR_SUMS, maximum)
MINS = lanewise("mins", _UNARY, WITH_SCALAR, _SCALAR_SUMS, minimum)
MULS = lanewise(
    "muls", _UNARY, WITH_SCALAR, by_chip(_NUMBERS, f"bfloat16 {_64}"), mul, carries=True
)
DIVS, DIVS_SCALAR_FIRST = (
    lanewise("divs", VectorCost("div"), WITH_SCALAR, {"950": f"{_FLOATS} {_64}"}, meaning)
    for meaning in (div, div_scalar_by)
)
LEAKY_RELU = lanewise("leaky_relu", _UNARY, WITH_SCALAR, by_chip(_FLOATS), leaky_relu)

ABS = lanewise("abs", _UNARY, UNARY, by_chip(_FLOATS, "int8 int16 int32 int64"), absolute)
RELU = lanewise("relu", _UNARY, UNARY, by_chip(f"{_FLOATS} int32", "int64"), relu)
EXP = lanewise("exp", VectorCost("exp"), UNARY, by_chip(_FLOATS), exp)
LN = lanewise("ln", VectorCost("ln"), UNARY, by_chip(_FLOATS), ln)
SQRT = lanewise("sqrt", VectorCost("sqrt"), UNARY, by_chip(_FLOATS), sqrt)
# Before the 950, these two are looked up in a table.
RECIPROCAL, RSQRT = (
    lanewise(
        meaning.__name__,
        VectorCost("reciprocal"),
        UNARY,
        by_chip(_FLOATS, more),
        meaning,
        attributes={"coarse": (False, True)},
    )
    for meaning, more in ((reciprocal, _64), (rsqrt, ""))
)

_PRODUCTS = by_chip(_FLOATS, f"bfloat16 {_64}")
_WIDENING = everywhere("float32/float16")
_HALF0, _HALF1 = (source._replace(type="U", overlap=NEVER) for source in (SRC0, SRC1))
_AXPY, _MUL_ADD = VectorCost("axpy"), VectorCost("mul_add")
AXPY = lanewise("axpy", _AXPY, (UPDATED, SRC0, SCALAR), _PRODUCTS, multiply_add)
AXPY_WIDENING = lanewise(
    "axpy", _AXPY, (UPDATED, _HALF0, SCALAR._replace(type="U")), _WIDENING, multiply_add
)
MUL_ADD_DST = lanewise(
    "mul_add_dst", _MUL_ADD, (UPDATED, SRC0, SRC1), by_chip(_FLOATS, _64), multiply_add
)
MUL_ADD_DST_WIDENING = lanewise(
    "mul_add_dst", _MUL_ADD, (UPDATED, _HALF0, _HALF1), _WIDENING, multiply_add
)
FUSED_MUL_ADD = lanewise(
    "fused_mul_add", VectorCost("fused_mul_add"), (UPDATED, SRC0, SRC1), _PRODUCTS, scale_and_add
)

_BITS = everywhere("int16 uint16") | {"950": _INTEGERS}
_AND_OR, _SHIFT = VectorCost("and_or", banked=True), VectorCost("shift")
AND = lanewise("and_", _AND_OR, BINARY, _BITS, bitwise_and, keeps_bits=True)
OR = lanewise("or_", _AND_OR, BINARY, _BITS, bitwise_or, keeps_bits=True)
NOT = lanewise(
    "not_", _SHIFT, UNARY, _BITS | {"950": f"{_FLOATS} {_INTEGERS}"}, bitwise_not, keeps_bits=True
)
_SHIFTED = {"A2": _16_AND_32, "950": _INTEGERS}
_SHIFTS = tuple(Limit(f"shift of {bits}-bit values", most=bits, chips=("A2",)) for bits in (16, 32))
SHIFT_LEFT = lanewise("shift_left", _SHIFT, WITH_SCALAR, _SHIFTED, shift_left, limits=_SHIFTS)
SHIFT_RIGHT = lanewise("shift_right", _SHIFT, WITH_SCALAR, _SHIFTED, shift_right, limits=_SHIFTS)
SHIFT_RIGHT_ROUNDING = lanewise(
    "shift_right", _SHIFT, WITH_SCALAR, {"A2": _16_AND_32}, shift_right_rounding, limits=_SHIFTS
)

_FILLED = by_chip(f"float16 bfloat16 float32 {_16_AND_32}", f"{_8} {_64}")
DUPLICATE = lanewise("duplicate", FILL, (DST, SCALAR), _FILLED, move, register_op="dup")
DUPLICATE_ELEMENT = lanewise(
    "duplicate",
    FILL,
    (DST, SRC0._replace(masked=False)),
    {"950": ANY_TYPE},
    move,
    register_op="dup",
    count_only=ANY_TYPE,
)
COPY, COPY_COUNT = (
    lanewise("copy", FILL, UNARY, types, move, register_op="", strides=_COPY_STRIDES, count_only="")
    for types in ({"A2": _FILLED["A2"], "950": ANY_TYPE}, {"950": ANY_TYPE})
)
CREATE_VEC_INDEX = lanewise(
    "create_vec_index",
    FILL,
    (DST, register("first")),
    by_chip(_NUMBERS, "int8 int64"),
    index_from,
    numbers=("mask",),
)

# The launch of a vector function on the 950.
ROUTINE = Instruction(
    "routine",
    "V",
    FixedCost("issue_cycles", "routine_start_cycles"),
    types={"950": ""},
    register_op="routines",
)
