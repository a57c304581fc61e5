"""The cube's instructions that load its operands and multiply them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.atomic import setter
from npu_model.isa.copy import DST, MAX_UINT16, SRC, movable, on
from npu_model.isa.instruction import (
    ELEMENT,
    MATRIX,
    UPDATE,
    WRITE,
    Context,
    CopyCost,
    CubeCost,
    FixedCost,
    Instruction,
    Limit,
    Mode,
    Parameter,
    everywhere,
    is_float,
    move,
    register,
)
from npu_model.isa.types import (
    BLOCK_BYTES,
    FLOAT32,
    INT32,
    MAX_REPEATS,
    REGISTERS,
    RESULT_FRACTAL_BYTES,
    VECTOR_REGISTERS,
    DType,
)

# Two Mmads into one accumulator need a barrier between them only below this many fractals.
SMALL_MMAD_FRACTALS = 10
# The values of a unit flag: not used, waited for, and waited for and then flipped.
UNIT_FLAGS = (0, 2, 3)


def matmul_add(x: Context, c: Array, a: Array, b: Array) -> Array:
    """`c + a @ b`. Integer factors are one fractal deep. A new sum starts from zeros."""
    if is_float(a):
        kind = "hf32" if x.attributes["hf32"] else "float32" if a.dtype == FLOAT32 else "16-bit"
        even = x.attributes.get("hf32_ties_even")
        arithmetic = replace(x.arithmetic, hf32_rounding="ties_even") if even else x.arithmetic
        total = arithmetic.matmul_add(c, a, b, operands=kind)
    elif x.attributes.get("int4"):
        low, high = ((a << n >> 4).astype(INT32) @ (b << n >> 4).astype(INT32) for n in (4, 0))
        total = _saturating_add(c, low + high)
    else:
        total = _saturating_add(c, a.astype(INT32) @ b.astype(INT32))
    if not x.attributes.get("gemv"):
        return total
    # Only the first row means anything. The others read as memory that nothing wrote.
    undefined = lax.bitcast_convert_type(np.int32(-1), total.dtype)
    return jnp.where(lax.broadcasted_iota(INT32, total.shape, 0) == 0, total, undefined)


def paired_int4(x: Context, first: Array, second: Array) -> Array:
    """One half of each of two bytes, as one byte. The earlier value is always the low half."""
    shift = 4 * int(x.attributes["high_halves"])
    return first >> shift & 0xF | second >> shift << 4


def _saturating_add(a: Array, b: Array) -> Array:
    total, bounds = a + b, np.iinfo(INT32)
    limit = jnp.where(b < 0, np.int32(bounds.min), np.int32(bounds.max))
    return jnp.where((a ^ total) & (b ^ total) < 0, limit, total)


def _mmad_step(dtype: DType, attributes: Mapping[str, Any]) -> str:
    if attributes["hf32"]:
        return "mmad_hf32_step_cycles"
    return "mmad_float32_step_cycles" if dtype == FLOAT32 else "mmad_step_cycles"


_LOADED = DST._replace(memories=("L0A", "L0B", "L1")), SRC._replace(memories=("L1", "GM"))
_STEPS = tuple(Limit(field, 0, MAX_UINT16) for field in ("start_index", "src_stride", "dst_gap"))
_FRACTAL_GAPS = Limit("dst_frac_gap", 0, MAX_UINT16), Limit("src_frac_gap", 0, MAX_UINT16)
# How many more squares of two fractals a load could take before two of them share a fractal.
SPARE_SQUARES = Limit("room for squares, before dst_gap and dst_frac_gap make them overlap,")
_SQUARES = "int8 uint8 float16 bfloat16 int32 uint32 float32"

LOAD_DATA = Instruction(
    "load_data",
    None,
    CopyCost(),
    _LOADED,
    movable(8, 16, 32) | on(movable(8, 16), "310P"),
    move,
    (Limit("repeats", most=MAX_REPEATS), *_STEPS),
)
LOAD_DATA_WITH_TRANSPOSE = Instruction(
    "load_data_with_transpose",
    "MTE1",
    CopyCost(),
    (DST._replace(memories=("L0A", "L0B")), SRC._replace(memories=("L1",))),
    {"A2": _SQUARES, "950": _SQUARES},
    move,
    (
        Limit("repeats", 0, MAX_REPEATS, chips=("A2",)),
        Limit("repeats", 1, MAX_REPEATS, chips=("950",)),
        *_STEPS,
        *_FRACTAL_GAPS,
        SPARE_SQUARES,
    ),
)
# A square of two fractals is turned in quarters, and three of them start within a fractal.
TRANSPOSED_QUARTER = replace(
    LOAD_DATA_WITH_TRANSPOSE,
    parameters=tuple(p._replace(alignment=ELEMENT) for p in LOAD_DATA_WITH_TRANSPOSE.parameters),
)
# A square of int4 is turned a half of a fractal at a time: its even rows, then its odd ones.
TRANSPOSED_INT4_ROWS = replace(
    TRANSPOSED_QUARTER,
    parameters=(
        TRANSPOSED_QUARTER.parameters[0]._replace(memories=("L0B",)),
        *(TRANSPOSED_QUARTER.parameters[1]._replace(name=name) for name in ("src0", "src1")),
    ),
    types={"A2": "int8 uint8"},
    meaning=paired_int4,
    attributes={"high_halves": (False, True)},
    keeps_bits=True,
)

SPARE_COLUMNS = Limit("number of the matrix's columns after k_start + k")
LOAD_DATA_3D = replace(
    LOAD_DATA_WITH_TRANSPOSE,
    name="load_data_3d",
    types={"310P": "int8 uint8 float16", "A2": _SQUARES},
    limits=(
        *(Limit(field, 0, MAX_UINT16) for field in "mk"),
        Limit("m_start", 0, 32767),
        *(Limit(field, step=BLOCK_BYTES, in_bytes=True) for field in ("k_start", "channels")),
        SPARE_COLUMNS,
    ),
)
# Its parts: some rows of a fractal, from the image or from the padding around it.
WINDOW_ROWS = replace(LOAD_DATA_3D, parameters=TRANSPOSED_QUARTER.parameters)
WINDOW_PADDING = replace(
    WINDOW_ROWS,
    cost=FixedCost(),
    parameters=(
        WINDOW_ROWS.parameters[0],
        register("value")._replace(memories=(REGISTERS, VECTOR_REGISTERS)),
    ),
)
FILL_CUBE_MEMORY = Instruction(
    "fill",
    None,
    CopyCost(),
    (_LOADED[0], register("value")),
    movable(16, 32) | on(movable(16), "310P"),
    move,
    tuple(Limit(field, 0, 32767) for field in ("repeats", "blocks", "dst_gap")),
)

_RESULT = Parameter("c", WRITE, memories=("L0C",), alignment=RESULT_FRACTAL_BYTES)
_A, _B = Parameter("a", type="U", memories=("L0A",)), Parameter("b", type="U", memories=("L0B",))

MMAD = Instruction(
    "mmad",
    "M",
    CubeCost(_mmad_step),
    (_RESULT, _A, _B),
    everywhere("float32/float16 float32/bfloat16 float32/float32 int32/int8")
    | {"310P": "float32/float16 int32/int8 int32/uint8"},
    matmul_add,
    tuple(Limit(field, 0, 4095) for field in "mnk"),
    attributes={
        **dict.fromkeys(("hf32", "hf32_ties_even", "gemv", "int4"), (False, True)),
        "unit_flag": UNIT_FLAGS,
    },
    numbers=("k",),
    flow=MATRIX,
)
MMAD_ADD = replace(MMAD, parameters=(_RESULT._replace(role=UPDATE), _A, _B))
MMAD_MIXED = replace(
    MMAD, parameters=(_RESULT, _A, _B._replace(type="int8")), types={"310P": "int32/uint8"}
)
MMAD_MIXED_ADD = replace(
    MMAD_MIXED, parameters=(MMAD_ADD.parameters[0], *MMAD_MIXED.parameters[1:])
)
# The part of an Mmad that starts every row of its result from the bias table.
MMAD_BIAS = Instruction(
    "mmad",
    "M",
    FixedCost(),
    (_RESULT, Parameter("bias", memories=("BT",))),
    dict.fromkeys(("A2", "950"), "float32 int32"),
    move,
)
BROADCAST_VEC_TO_MM = Instruction(
    "broadcast_vec_to_mm",
    "V",
    CopyCost(),
    (_RESULT, SRC._replace(memories=("UB",))),
    {"310P": "float32 int32"},
    move,
)

HF32 = Mode("HF32 mode", "set_hf32_mode", harmful=True, reset_by_init=("950",))
SET_HF32_MODE = setter("set_hf32_mode", HF32, "A2", "950")
SET_MM_LAYOUT_TRANSFORM = setter("set_mm_layout_transform", None, "A2", "950")
