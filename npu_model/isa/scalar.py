"""The scalar unit's instructions: single reads and writes of memory, and arithmetic."""

from jax import Array

from npu_model.isa import vector
from npu_model.isa.instruction import (
    ANY_TYPE,
    ELEMENT,
    WRITE,
    AccessCost,
    Context,
    FixedCost,
    Instruction,
    Limit,
    Meaning,
    Parameter,
    everywhere,
    move,
    register,
)
from npu_model.isa.types import INTEGERS
from npu_model.numerics.series import taylor_exp


def series_exp(x: Context, a: Array) -> Array:
    return taylor_exp(a[:1], arithmetic=x.arithmetic)


_INTEGERS = " ".join(dtype.name for dtype in INTEGERS)
_ONE_OPERATION = FixedCost(busy="scalar_op_cycles")
_ELEMENT = Parameter("tensor", memories=("UB", "GM"), alignment=ELEMENT)


def _arithmetic(
    name: str,
    sources: int,
    meaning: Meaning,
    types: str = "float32",
    cost: FixedCost = _ONE_OPERATION,
) -> Instruction:
    parameters = (register("dst", WRITE), *(register(f"src{n}") for n in range(sources)))
    return Instruction(name, "S", cost, parameters, everywhere(types), meaning)


GET_VALUE = Instruction(
    "get_value",
    "S",
    AccessCost(),
    (register("value", WRITE, ANY_TYPE), _ELEMENT),
    everywhere(ANY_TYPE),
    move,
)
SET_VALUE = Instruction(
    "set_value",
    "S",
    AccessCost(),
    (_ELEMENT._replace(role=WRITE), register("value", type=ANY_TYPE)),
    everywhere(ANY_TYPE),
    move,
)
SCALAR_MOVE = Instruction(
    "scalar_move",
    "S",
    _ONE_OPERATION,
    (register("dst", WRITE), register("src0", type=ANY_TYPE)),
    everywhere(ANY_TYPE),
    move,
)
SCALAR_ADD = _arithmetic("scalar_add", 2, vector.add, f"float32 {_INTEGERS}")
SCALAR_SUB = _arithmetic("scalar_sub", 2, vector.sub, f"float32 {_INTEGERS}")
SCALAR_MUL = _arithmetic("scalar_mul", 2, vector.mul, f"float32 {_INTEGERS}")
SCALAR_DIV = _arithmetic("scalar_div", 2, vector.div)
SCALAR_SQRT = _arithmetic("scalar_sqrt", 1, vector.sqrt)
SCALAR_EXP = _arithmetic("scalar_exp", 1, series_exp, cost=FixedCost(busy="scalar_exp_cycles"))
# Puts a loop index in a register. It is free, like the constant that an unrolled loop would have.
SCALAR_INDEX = Instruction(
    "scalar_index",
    "S",
    FixedCost(),
    (register("dst", WRITE),),
    everywhere(_INTEGERS),
    vector.count_up,
    (Limit("first", -(2**31), 2**31 - 1),),
    numbers=("first",),
)
