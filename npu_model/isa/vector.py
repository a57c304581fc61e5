"""The vector unit's instructions that work lane by lane."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from npu_model.isa.instruction import (
    ACCUMULATOR,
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
from npu_model.isa.types import MAX_REPEATS, REPEAT_BYTES


def add(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.add(a, b) if is_float(a) else a + b


def sub(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.sub(a, b) if is_float(a) else a - b


def mul(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.mul(a, b) if is_float(a) else a * b


def div(x: Context, a: Array, b: Array) -> Array:
    return x.arithmetic.divide(a, b)


def maximum(x: Context, a: Array, b: Array) -> Array:
    return jnp.maximum(x.arithmetic.widen(a), x.arithmetic.widen(b))


def minimum(x: Context, a: Array, b: Array) -> Array:
    return jnp.minimum(x.arithmetic.widen(a), x.arithmetic.widen(b))


def absolute(x: Context, a: Array) -> Array:
    return jnp.abs(x.arithmetic.widen(a))


def leaky_relu(x: Context, a: Array, slope: Array) -> Array:
    return x.arithmetic.leaky_relu(a, slope)


def exp(x: Context, a: Array) -> Array:
    return x.arithmetic.exponential(a)


def sqrt(x: Context, a: Array) -> Array:
    return x.arithmetic.sqrt(a)


def multiply_add(x: Context, dst: Array, a: Array, b: Array) -> Array:
    if x.arithmetic.fused_multiply_add:
        return x.arithmetic.multiply_add(a, b, dst)
    return x.arithmetic.add(x.stored(x.arithmetic.mul(a, b)), dst)


def count_up(x: Context) -> Array:
    return x.numbers["first"] + x.position


REPEAT_LIMITS = (
    Limit("mask", most=REPEAT_BYTES, in_bytes=True),
    Limit("repeats", most=MAX_REPEATS),
)

DST, SRC0, SRC1 = Parameter("dst", WRITE), Parameter("src0"), Parameter("src1")
UPDATED, SCALAR = Parameter("dst", UPDATE), register("scalar")
UNARY, BINARY, WITH_SCALAR = (DST, SRC0), (DST, SRC0, SRC1), (DST, SRC0, SCALAR)
ACCUMULATING = (DST, SRC0, SRC1._replace(overlap=ACCUMULATOR))

_FLOATS = everywhere("float16 float32") | {"950": "float16 bfloat16 float32"}
_NUMBERS = {family: f"{types} int32" for family, types in _FLOATS.items()}
_CASTS = "float32/float16 float16/float32"
MOVABLE = everywhere("float16 bfloat16 float32 int32") | {"310P": "float16 float32 int32"}


def lanewise(
    name: str,
    cost: VectorCost,
    parameters: tuple[Parameter, ...],
    types: dict[str, str],
    meaning: Meaning,
    **more: Any,
) -> Instruction:
    """A row on the vector pipe that takes a count, or a mask with repeats and strides."""
    limits = (*more.pop("limits", ()), *REPEAT_LIMITS)
    return Instruction(name, "V", cost, parameters, types, meaning, limits, **more)


_BINARY, _UNARY, FILL = VectorCost("binary", banked=True), VectorCost("unary"), VectorCost("fill")

ADD = lanewise("add", _BINARY, ACCUMULATING, _NUMBERS, add)
SUB = lanewise("sub", _BINARY, ACCUMULATING, _FLOATS, sub)
MUL = lanewise("mul", _BINARY, ACCUMULATING, _NUMBERS, mul)
DIV = lanewise("div", VectorCost("div", banked=True), BINARY, _FLOATS, div)
MAX = lanewise("max", _BINARY, ACCUMULATING, _FLOATS, maximum)
MIN = lanewise("min", _BINARY, ACCUMULATING, _FLOATS, minimum)
ADDS = lanewise("adds", _UNARY, WITH_SCALAR, _NUMBERS, add)
MULS = lanewise("muls", _UNARY, WITH_SCALAR, _NUMBERS, mul)
MAXS = lanewise("maxs", _UNARY, WITH_SCALAR, _FLOATS, maximum)
MINS = lanewise("mins", _UNARY, WITH_SCALAR, _FLOATS, minimum)
LEAKY_RELU = lanewise("leaky_relu", _UNARY, WITH_SCALAR, everywhere("float16 float32"), leaky_relu)
ABS = lanewise("abs", _UNARY, UNARY, _FLOATS, absolute)
EXP = lanewise("exp", VectorCost("exp"), UNARY, _FLOATS, exp)
SQRT = lanewise("sqrt", VectorCost("sqrt"), UNARY, _FLOATS, sqrt)
AXPY = lanewise("axpy", VectorCost("axpy"), (UPDATED, SRC0, SCALAR), _FLOATS, multiply_add)
MUL_ADD_DST = lanewise(
    "mul_add_dst", VectorCost("mul_add"), (UPDATED, SRC0, SRC1), _FLOATS, multiply_add
)
CAST = lanewise(
    "cast",
    _UNARY,
    (DST, SRC0._replace(type="U")),
    everywhere(f"{_CASTS} float32/bfloat16 bfloat16/float32") | {"310P": _CASTS},
    move,
)
DUPLICATE = lanewise("duplicate", FILL, (DST, SCALAR), MOVABLE, move, register_op="dup")
COPY = lanewise("copy", FILL, UNARY, {f: MOVABLE[f] for f in ("A2", "950")}, move, register_op="")
CREATE_VEC_INDEX = lanewise(
    "create_vec_index",
    FILL,
    (DST,),
    everywhere("int32"),
    count_up,
    limits=(Limit("first", -(2**31), 2**31 - 1),),
    numbers=("first",),
)

# The launch of a vector function on the 950.
ROUTINE = Instruction(
    "routine",
    "V",
    FixedCost("issue_cycles", "routine_start_cycles"),
    types={"950": ""},
    register_op="routines",
)
