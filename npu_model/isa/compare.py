"""Compare, which makes a bit for each lane, and Select, which picks lanes by such bits."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_model.isa.instruction import (
    ANY_TYPE,
    WRITE,
    Context,
    Instruction,
    Limit,
    Parameter,
    VectorCost,
    everywhere,
    is_float,
    move,
    register,
)
from npu_model.isa.types import REPEAT_BYTES
from npu_model.isa.vector import BINARY_STRIDES, DST, FILL, SCALAR, SRC0, SRC1, lanewise
from npu_model.numerics import functions

LANES_IN_A_BYTE = 8
CMP_MASK_BYTES = 16
CMP_MODES = ("lt", "gt", "eq", "le", "ge", "ne")


def compare(x: Context, a: Array, b: Array) -> Array:
    """The first lane is the lowest bit. A lane that the mask leaves out gives 0."""
    relation = getattr(operator, x.attributes["mode"])
    holds = functions.compare(x.arithmetic, relation, a, b) if is_float(a) else relation(a, b)
    return jnp.packbits(holds & x.active[1], bitorder="little")


def select(x: Context, bits: Array, a: Array, b: Array) -> Array:
    chosen = jnp.unpackbits(bits[: len(a) // LANES_IN_A_BYTE].astype(np.uint8), bitorder="little")
    return jnp.where(chosen == 1, a, b)


_FLOATS = everywhere("float16 float32")
_ANY_ON_950 = _FLOATS | {"950": ANY_TYPE}
_CMP_MASK = register("the compare mask", type="uint8")


def _compare(name: str, bits: str, second: Parameter) -> Instruction:
    return lanewise(
        name,
        VectorCost("compare"),
        (DST._replace(type=bits, masked=False), SRC0, second),
        _ANY_ON_950 | {"A2": "float16 float32 int32"},
        compare,
        limits=(Limit("count", step=REPEAT_BYTES, in_bytes=True),),
        attributes={"mode": CMP_MODES},
        options_by_type={("A2", "int32"): {"mode": ("eq",)}},
    )


COMPARE = _compare("compare", "uint8 int8", SRC1)
COMPARES = _compare("compares", "uint8", SCALAR)
COMPARE_SCALAR = _compare("compare_scalar", "uint8", SCALAR)
COMPARE_TO_REGISTER = lanewise(
    "compare",
    VectorCost("compare"),
    (_CMP_MASK._replace(role=WRITE), SRC0, SRC1),
    _FLOATS,
    compare,
    attributes={"mode": CMP_MODES},
)


def _select(bits: Parameter, second: Parameter, reserved_ub: dict[str, int]) -> Instruction:
    return lanewise(
        "select",
        VectorCost("select"),
        (DST, bits, SRC0, second),
        _ANY_ON_950,
        select,
        strides=BINARY_STRIDES,
        keeps_bits=True,
        reserved_ub=reserved_ub,
    )


_SEL_MASK = Parameter("sel_mask", type="uint8", masked=False)
# The 8 KiB that calls borrow on the 950 lie outside the UB that kernels may use.
_SCRATCH = {"310P": 8192, "A2": 8192}
SELECT_SAME_BITS = _select(_SEL_MASK, SRC1, {})
SELECT_SCALAR = _select(_SEL_MASK, SCALAR, _SCRATCH)
SELECT = _select(_SEL_MASK, SRC1, _SCRATCH)
SELECT_BY_REGISTER = _select(_CMP_MASK, SRC1, {})

_IN_UB = Parameter("tensor", type="uint8", memories=("UB",), alignment=CMP_MASK_BYTES)
GET_CMP_MASK = Instruction(
    "get_cmp_mask", "V", FILL, (_IN_UB._replace(role=WRITE), _CMP_MASK), meaning=move
)
SET_CMP_MASK = Instruction(
    "set_cmp_mask", "V", FILL, (_CMP_MASK._replace(role=WRITE), _IN_UB), meaning=move
)
