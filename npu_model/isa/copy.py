"""The instructions that copy between memories. A chip's constants say which paths it has."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from npu_model.isa.atomic import atomic_form, setter
from npu_model.isa.instruction import (
    ELEMENT,
    WRITE,
    CopyCost,
    FixedCost,
    Instruction,
    Limit,
    Mode,
    Parameter,
    everywhere,
    move,
)
from npu_model.isa.types import ALIGNMENT, BLOCK_BYTES, REGISTERS, VECTOR_REGISTERS

MAX_BURSTS, MAX_UINT16 = 4095, 65535
MAX_PAD_GAP_BYTES = 2**32 - 1  # on A2; the 950 takes more
# The field of a call that completes a block: how many elements come before its own.
FILLED = "filled"
GM_GAP, UB_GAP = "gap between rows in GM, in bytes,", "gap between rows on chip, in bytes,"
# The 950 may read the same bytes again, so there this gap can be negative.
READ_GAP = "gap between rows read from GM, in bytes,"
LOOP_START = Limit("start in GM, in bytes, of a copy in loop mode", step=BLOCK_BYTES)

_A2, _950 = ("A2",), ("950",)


def movable(*bits: int) -> dict[str, str]:
    """Every type of these widths that each family has."""
    floats = {16: ["float16", "bfloat16"], 32: ["float32"]}
    names = " ".join(name for n in bits for name in (f"int{n}", f"uint{n}", *floats.get(n, ())))
    return everywhere(names) | {"310P": names.replace(" bfloat16", "")}


def on(types: Mapping[str, str], *families: str) -> dict[str, str]:
    return {family: types[family] for family in families}


def _bursts(least: int) -> tuple[Limit, ...]:
    return (
        Limit("block_count", least, MAX_BURSTS),
        Limit("block_len", least, MAX_UINT16),
        Limit("src_stride", 0, MAX_UINT16),
        Limit("dst_stride", 0, MAX_UINT16),
        LOOP_START,
    )


_ANY = movable(8, 16, 32, 64)
_ANYWHERE = ("GM", *ALIGNMENT)
DST, SRC = Parameter("dst", WRITE, memories=_ANYWHERE), Parameter("src0", memories=_ANYWHERE)
_IN_BLOCKS = DST._replace(unit_bytes=BLOCK_BYTES)
_FROM_L1 = Parameter("src0", type="U", memories=("L1",), unit_bytes=BLOCK_BYTES)

DATA_COPY = Instruction("data_copy", None, CopyCost(), (_IN_BLOCKS, SRC), _ANY, move, _bursts(0))
DATA_COPY_ATOMIC = atomic_form(DATA_COPY)
DATA_COPY_UB_AND_L1 = replace(DATA_COPY, limits=_bursts(1))

# The cube's two small tables are written in larger units. The fields still count 32-byte blocks.
_BIASES = "float32/float32 int32/int32 float32/float16"
DATA_COPY_BIAS = replace(
    DATA_COPY,
    parameters=(DST._replace(memories=("BT",)), _FROM_L1),
    types={"A2": _BIASES, "950": f"{_BIASES} float32/bfloat16"},
    limits=(
        Limit("block_count", 0, MAX_BURSTS),
        Limit("block_len", 0, 2 * MAX_UINT16, 2, _A2),
        Limit("block_len", 0, MAX_UINT16, 2, _950),
        Limit("src_stride", 0, MAX_UINT16),
        Limit("dst_stride", 0, 2 * MAX_UINT16, 2, _A2),
        Limit("dst_stride", 0, MAX_UINT16, 1, _950),
    ),
)
DATA_COPY_SCALES = replace(
    DATA_COPY,
    parameters=(DST._replace(memories=("FB",)), _FROM_L1._replace(type="T")),
    types={"A2": "uint64", "950": "uint64"},
    limits=(
        Limit("block_len", 0, 4 * MAX_UINT16, 4, _A2),
        Limit("block_len", 0, 2 * MAX_UINT16, 2, _950),
    ),
)

_PAD_SIZES = Limit("rows", 0, MAX_BURSTS), Limit("count", 0, 2**21 - 1, in_bytes=True)
_PAD_LIMITS = (
    Limit("left", 0, BLOCK_BYTES, in_bytes=True),
    Limit("right", 0, BLOCK_BYTES, in_bytes=True),
    Limit(GM_GAP, 0, MAX_PAD_GAP_BYTES, chips=_A2),
    Limit(GM_GAP, 0, 2**40 - 1, chips=_950),
    Limit(READ_GAP, -(2**21), 2**40 - 1),
    Limit("src_pitch"),
    LOOP_START,
    # The chip counts this gap in blocks, from the end of a row's last one.
    Limit(UB_GAP, 0, 2**32 * BLOCK_BYTES - 1, chips=_A2),
    Limit(UB_GAP, 0, 2**16 * BLOCK_BYTES - 1, chips=_950),
)
_ROWS_OUT = DST._replace(memories=("GM", "UB"), aligned_repeats=True)
_ROWS_IN = SRC._replace(memories=("GM", "UB"), aligned_repeats=True)
_UNALIGNED = DST._replace(alignment=ELEMENT)

DATA_COPY_PAD = Instruction(
    "data_copy_pad",
    None,
    CopyCost(),
    (_ROWS_OUT, _ROWS_IN),
    on(_ANY, "A2", "950"),
    move,
    (*_PAD_SIZES, *_PAD_LIMITS),
)
DATA_COPY_PAD_ATOMIC = atomic_form(DATA_COPY_PAD)
DATA_COPY_PAD_L1 = replace(
    DATA_COPY_PAD,
    parameters=(_ROWS_OUT._replace(memories=("L1",)), _ROWS_IN),
    types=on(_ANY, "950"),
    limits=(*(limit._replace(least=1) for limit in _PAD_SIZES), *_PAD_LIMITS),
)
DATA_COPY_PAD_COMPACT_L1 = replace(
    DATA_COPY_PAD_L1, parameters=(DST._replace(memories=("L1",)), SRC)
)
# After left padding, it is the padding that starts on a block.
DATA_COPY_PAD_SHIFTED = replace(DATA_COPY_PAD, parameters=(_UNALIGNED, _ROWS_IN))
DATA_COPY_PAD_COMPACT = replace(DATA_COPY_PAD, parameters=(DST, SRC), types=on(_ANY, "950"))
DATA_COPY_PAD_COMPACT_ATOMIC = atomic_form(DATA_COPY_PAD_COMPACT)

# What a copy writes around its data. These are parts of a call, and take no time of their own.
_FILLER = Parameter("value", memories=("GM", REGISTERS, VECTOR_REGISTERS), alignment=ELEMENT)
RIGHT_PADDING = Instruction(
    "data_copy_pad", None, FixedCost(), (_UNALIGNED, _FILLER), DATA_COPY_PAD.types, move
)
LEFT_PADDING = replace(RIGHT_PADDING, parameters=(DST._replace(aligned_repeats=True), _FILLER))
ND2NZ_ZEROS = replace(RIGHT_PADDING, name="data_copy_nd2nz", types=movable(8, 16, 32))

_ND2NZ_LIMITS = (
    Limit("matrices", 0, MAX_BURSTS),
    Limit("rows", 0, 16384),
    Limit("columns", 0, MAX_UINT16),
    Limit("src_pitch", 1, MAX_UINT16),
    Limit("src_matrix_stride", 0, MAX_UINT16),
    Limit("dst_c0_stride", 1, 16384),
    Limit("dst_n_stride", 1, 16384),
)
DATA_COPY_ND2NZ = Instruction(
    "data_copy_nd2nz",
    None,
    CopyCost("nd2nz_request_cycles", merges=False),
    (DST._replace(memories=("L1",)), SRC._replace(memories=("GM",))),
    movable(8, 16, 32) | on(movable(16, 32), "310P"),
    move,
    (*_ND2NZ_LIMITS, Limit("dst_matrix_stride", 0, 16384)),
    reserved_ub={"310P": 8192},
)
DATA_COPY_ND2NZ_UB = replace(
    DATA_COPY_ND2NZ,
    parameters=(DST._replace(memories=("UB",)), SRC._replace(memories=("GM",))),
    types=movable(8, 16, 32),
    limits=(*_ND2NZ_LIMITS, Limit("dst_matrix_stride", 1, MAX_UINT16)),
)
DATA_COPY_ND2NZ_FROM_UB = replace(
    DATA_COPY_ND2NZ,
    parameters=(DATA_COPY_ND2NZ.parameters[0], SRC._replace(memories=("UB",))),
    types=on(DATA_COPY_ND2NZ.types, "950"),
    limits=(Limit("matrices", 1, 1), *(limit._replace(least=1) for limit in _ND2NZ_LIMITS[1:])),
    reserved_ub={},
)


@functools.cache
def nd2nz_from_ub(staged_bytes: int) -> Instruction:
    """The row for one size of result, which the library first lays out in the free end of UB."""
    return replace(DATA_COPY_ND2NZ_FROM_UB, reserved_ub={"950": staged_bytes})


DATA_COPY_NZ2ND = Instruction(
    "data_copy_nz2nd",
    None,
    CopyCost("nd2nz_request_cycles", merges=False),
    (DST._replace(memories=("GM",)), SRC._replace(memories=("UB",))),
    movable(16, 32) | on(_ANY, "950"),
    move,
    (
        Limit("matrices", 0, MAX_BURSTS),
        Limit("rows", 1, 8192),
        Limit("columns", 1, 8192, 16),
        Limit("src_matrix_stride", 1, 512),
        Limit("src_n_stride", 0, 4096),
        Limit("dst_pitch", 1, MAX_UINT16),
        Limit("dst_matrix_stride", 1, MAX_UINT16),
    ),
)
DATA_COPY_NZ2ND_ATOMIC = atomic_form(DATA_COPY_NZ2ND)
DATA_COPY_TRANSPOSED = Instruction(
    "data_copy_transposed",
    None,
    CopyCost(one_burst=True),
    (DST._replace(memories=("UB",)), SRC._replace(memories=("GM",))),
    on(_ANY, "950"),
    move,
    tuple(Limit(field, 0, 2**20 - 1) for field in ("rows", "columns", "dst_pitch")),
)

ND_DMA_DCI = setter("nd_dma_dci", None, "950")
PAD_VALUE = Mode("padding value", "set_pad_value", harmful=None, reset_by_init=())
SET_PAD_VALUE = setter("set_pad_value", PAD_VALUE, "A2", "950")


def _loop_mode(direction: str, in_ub: str, in_gm: str) -> tuple[Instruction, Instruction]:
    mode = Mode(f"loop mode {direction}", "reset_loop_mode_para", harmful=True)
    limits = (
        Limit("sizes", 0, 2**21 - 1),
        Limit(in_ub, 0, 2**21 - 1, BLOCK_BYTES),
        Limit(in_gm, 0, 2**40 - 1),
    )
    setting = replace(setter("set_loop_mode_para", mode, "950"), limits=limits)
    return setting, setter(mode.reset, mode, "950")


SET_LOOP_IN, RESET_LOOP_IN = _loop_mode("OUT_TO_UB", "dst_strides", "src_strides")
SET_LOOP_OUT, RESET_LOOP_OUT = _loop_mode("UB_TO_OUT", "src_strides", "dst_strides")
