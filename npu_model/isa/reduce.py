"""The vector unit's instructions that move values between lanes: sums, gathers and transposes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from npu_model.isa.instruction import (
    ELEMENT,
    REPEAT,
    Context,
    Instruction,
    Limit,
    Meaning,
    Parameter,
    VectorCost,
    everywhere,
    move,
)
from npu_model.isa.types import MAX_REPEATS
from npu_model.isa.vector import DST, FILL, MOVABLE, REPEAT_LIMITS, SRC0, UNARY


def reduce_sum(x: Context, a: Array) -> Array:
    # Adding -0 changes no value, not even the sign of a zero.
    level = jnp.where(x.active[1], x.arithmetic.widen(a), -0.0)
    while level.size > 1:
        level = x.arithmetic.widen(x.stored(x.arithmetic.add(level[0::2], level[1::2])))
    return level


def reduce_max(x: Context, a: Array) -> Array:
    return jnp.max(jnp.where(x.active[1], x.arithmetic.widen(a), -jnp.inf), keepdims=True)


def gather(x: Context, read: Callable[[Array], Array], offsets: Array) -> Array:
    return read(x.numbers["base"] + offsets.astype(jnp.int32))


def _whole_reduce(name: str, cost: str, meaning: Meaning) -> Instruction:
    return Instruction(
        name,
        "V",
        VectorCost(cost),
        (DST._replace(alignment=ELEMENT, masked=False), SRC0),
        everywhere("float16 float32") | {"950": "float16 bfloat16 float32"},
        meaning,
        REPEAT_LIMITS,
        flow=REPEAT,
        register_op="reduce",
    )


_REPEATS = (Limit("repeats", most=MAX_REPEATS),)

WHOLE_REDUCE_SUM = _whole_reduce("whole_reduce_sum", "reduce_sum", reduce_sum)
WHOLE_REDUCE_MAX = _whole_reduce("whole_reduce_max", "reduce_max", reduce_max)
BRCB = Instruction("brcb", "V", FILL, UNARY, MOVABLE, move, _REPEATS, register_op="")
GATHER = Instruction(
    "gather",
    "V",
    VectorCost("gather"),
    (DST, SRC0._replace(alignment=ELEMENT, indirect=True), Parameter("offsets", type="int32")),
    MOVABLE,
    gather,
    (Limit("base", -(2**31), 2**31 - 1),),
    numbers=("base",),
    keeps_bits=True,
)
TRANS_DATA_TO_5HD = Instruction(
    "trans_data_to_5hd", "V", VectorCost("transpose"), UNARY, MOVABLE, move, _REPEATS
)
