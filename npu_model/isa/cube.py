"""The cube's instructions: loading its operands, Mmad, and taking its result out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from npu_model.isa.copy import DST, IN_BLOCKS, SRC
from npu_model.isa.instruction import (
    MATRIX,
    UPDATE,
    WRITE,
    Context,
    CopyCost,
    CubeCost,
    FixedCost,
    Instruction,
    Limit,
    Parameter,
    everywhere,
    move,
)
from npu_model.isa.types import FLOAT32, MAX_REPEATS, DType
from npu_model.isa.vector import MOVABLE, add

# Two Mmads into one accumulator need a barrier between them only below this many fractals.
SMALL_MMAD_FRACTALS = 10


def matmul_add(x: Context, c: Array, a: Array, b: Array) -> Array:
    """`c + a @ b` for operands that are one fractal deep. A new sum starts from zeros."""
    operands = "hf32" if x.attributes["hf32"] else "float32" if a.dtype == FLOAT32 else "16-bit"
    return x.arithmetic.matmul_add(c, a, b, operands=operands)


def _mmad_step(dtype: DType, attributes: Mapping[str, Any]) -> str:
    if attributes["hf32"]:
        return "mmad_hf32_step_cycles"
    return "mmad_float32_step_cycles" if dtype == FLOAT32 else "mmad_step_cycles"


_RESULT = Parameter("c", WRITE, memories=("L0C",))
_FACTORS = Parameter("a", type="U", memories=("L0A",)), Parameter("b", type="U", memories=("L0B",))
_FROM_RESULT = Parameter("src0", type="U", memories=("L0C",))

LOAD_DATA = Instruction(
    "load_data", None, CopyCost(), IN_BLOCKS, MOVABLE, move, (Limit("repeats", most=MAX_REPEATS),)
)
MMAD = Instruction(
    "mmad",
    "M",
    CubeCost(_mmad_step),
    (_RESULT, *_FACTORS),
    everywhere("float32/float16 float32/bfloat16 float32/float32") | {"310P": "float32/float16"},
    matmul_add,
    (Limit("k", 1),),
    attributes={"hf32": (False, True)},
    numbers=("k",),
    flow=MATRIX,
)
MMAD_ADD = dataclasses.replace(MMAD, parameters=(_RESULT._replace(role=UPDATE), *_FACTORS))
# The part of an Mmad that starts every row of its result from the bias table.
MMAD_BIAS = Instruction(
    "mmad",
    "M",
    FixedCost(),
    (_RESULT, Parameter("bias", memories=("BT",))),
    everywhere("float32"),
    move,
)
BROADCAST_VEC_TO_MM = Instruction(
    "broadcast_vec_to_mm", "V", CopyCost(), (_RESULT, SRC), everywhere("float32"), move
)
FIXPIPE = Instruction(
    "fixpipe",
    "FIX",
    CopyCost(),
    (DST, _FROM_RESULT),
    dict.fromkeys(("A2", "950"), "float32/float32 float16/float32 bfloat16/float32"),
    move,
)
FIXPIPE_ADD = Instruction(
    "fixpipe",
    "FIX",
    CopyCost(),
    (Parameter("dst", UPDATE, memories=("GM",)), _FROM_RESULT),
    dict.fromkeys(("A2", "950"), "float32/float32"),
    add,
)
