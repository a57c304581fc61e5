"""The vector unit's instructions that only move values between lanes: gathers and transposes."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.instruction import (
    CALL,
    ELEMENT,
    NEVER,
    PERMUTED,
    REPEAT,
    WRITE,
    Context,
    Instruction,
    Limit,
    Parameter,
    Partial,
    VectorCost,
    everywhere,
    move,
    register,
)
from npu_model.isa.reduce import MAX_STRIDE, repeat_and_lane, starts_on
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, MAX_REPEATS, REPEAT_BYTES

# Each built-in pattern of GatherMask keeps every `step`th lane from `first`: (first, step).
PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}
_OUTSIDE = -(2**30)  # an offset that leaves any memory


def gather(x: Context, read: Callable[[Array], Array], offsets: Array) -> Array:
    signed = offsets.astype(np.int32)
    taken = (signed <= x.numbers["largest offset"]) & ((signed >= 0) == (offsets >= 0))
    return read(jnp.where(taken, x.numbers["base"] + signed, _OUTSIDE))


def gather_blocks(x: Context, read: Callable[[Array], Array], offsets: Array) -> Array:
    """Every lane of a block sees that block's offset."""
    start = x.numbers["base"] + offsets.astype(np.int32)
    within = x.position * x.dtype.itemsize % BLOCK_BYTES
    return read(jnp.where(offsets % BLOCK_BYTES == 0, start + within, _OUTSIDE))


def compress(x: Context, a: Array, pattern: Array) -> tuple[Partial, Array]:
    """The lanes whose bits are set, side by side, and how many they are."""
    word_bits, (repeat, lane) = (
        8 * pattern.dtype.itemsize,
        repeat_and_lane(x.numbers["lanes"], len(a)),
    )
    words_in_repeat = jnp.maximum((lane.max() + 1) // word_bits, 1)
    word = pattern.at[repeat * words_in_repeat + lane // word_bits].get(mode="clip")
    kept = x.active[2] & ((word >> (lane % word_bits).astype(word.dtype)) & 1 == 1)
    ends = jnp.cumsum(kept, dtype=np.int32)
    packed = jnp.zeros_like(a).at[jnp.where(kept, ends - 1, len(a))].set(a, mode="drop")
    return Partial(packed, lax.iota(np.int32, len(a)) < ends[-1]), ends[-1:]


def transposed_blocks(x: Context, *blocks: Array) -> tuple[Array, ...]:
    lanes = min(FRACTAL, BLOCK_BYTES // x.dtype.itemsize)
    return tuple(jnp.stack([block[:lanes] for block in blocks], axis=1).reshape(FRACTAL, lanes))


def spoil(x: Context) -> Array:
    """What a library leaves in its work buffer is not modelled. As a float, this is NaN."""
    return jnp.full(x.position.shape, 0xFF, np.uint8)


_DST, _SRC = Parameter("dst", WRITE), Parameter("src0")
_REPEATS = Limit("repeats", most=MAX_REPEATS)
_BYTES, _WIDE = "int8 uint8", "int64 uint64"
_HALVES_AND_WORDS = "float16 float32 int16 uint16 int32 uint32"
_UP_TO_A2 = {"310P": _HALVES_AND_WORDS, "A2": f"{_HALVES_AND_WORDS} bfloat16"}
_ANY_WIDTH = _UP_TO_A2 | {"950": f"{_UP_TO_A2['A2']} {_BYTES} {_WIDE}"}

BRCB = Instruction(
    "brcb",
    "V",
    VectorCost("fill"),
    (_DST, _SRC._replace(overlap=NEVER)),
    _ANY_WIDTH,
    move,
    (
        _REPEATS,
        Limit("dst_block_stride", 1, MAX_STRIDE),
        Limit("dst_repeat_stride", most=MAX_STRIDE),
    ),
    reserved_ub={"310P": 8192},
    register_op="",
)
GATHER = Instruction(
    "gather",
    "V",
    VectorCost("gather"),
    (
        _DST,
        # Its lanes start at the base, so a limit holds the tensor to its alignment.
        _SRC._replace(alignment=ELEMENT, overlap=NEVER, masked=False, indirect=True),
        Parameter("offsets", type="uint32 int32"),
    ),
    _ANY_WIDTH,
    gather,
    (
        Limit("base", -(2**31), 2**31 - 1),
        Limit("bytes from an element to the base", most=0, advice="make base_bytes whole elements"),
        Limit("base_bytes", advice="start src0 further back"),
        *(Limit(f"base of {8 * size}-bit values", step=size) for size in (2, 4, 8)),
        starts_on("src0", BLOCK_BYTES, in_bytes=True),
        Limit("distance from src0 to dst", least=1, advice="give it a separate destination"),
        Limit("mask", most=REPEAT_BYTES, in_bytes=True),
        _REPEATS,
        Limit("dst_repeat_stride", most=255, chips=("310P",)),
        Limit("dst_repeat_stride", most=MAX_STRIDE, chips=("A2", "950")),
    ),
    count_only=_BYTES,
    numbers=("base", "largest offset"),
    keeps_bits=True,
)
GATHERB = dataclasses.replace(
    GATHER,
    name="gatherb",
    cost=VectorCost("gather_mask"),
    types={"A2": "uint16 uint32", "950": _ANY_WIDTH["950"]},
    meaning=gather_blocks,
    limits=(*GATHER.limits, Limit("dst_block_stride", 1, 255)),
    count_only="",
    numbers=("base",),
)

_GATHER_MASK_LIMITS = (
    Limit("mask", 1, 2**32 - 1),
    Limit("repeats", most=MAX_REPEATS, chips=("310P",)),
    Limit("repeats", most=2**16 - 1, chips=("A2", "950")),
    Limit("src_block_stride", most=255),
    Limit("src_repeat_stride", most=MAX_STRIDE),
    Limit("pattern_repeat_stride", most=255),
)
_GATHER_MASK_TYPES = _UP_TO_A2 | {"950": f"{_UP_TO_A2['A2']} {_BYTES}"}

GATHER_MASK = Instruction(
    "gather_mask",
    "V",
    VectorCost("gather_mask", operand=1),
    (_DST, _SRC._replace(alignment=ELEMENT, overlap=PERMUTED)),
    _GATHER_MASK_TYPES,
    move,
    (
        *_GATHER_MASK_LIMITS,
        Limit("pattern", 1, 6, chips=("310P",)),
        Limit("pattern", 1, 7, chips=("A2", "950")),
        starts_on("src0", BLOCK_BYTES, in_bytes=True),
    ),
)
GATHER_MASK_BY_TENSOR = Instruction(
    "gather_mask",
    "V",
    VectorCost("gather_mask", operand=2),
    (_DST, register("count", WRITE, "int32"), _SRC, Parameter("pattern", type="U")),
    {
        family: " ".join(f"{name}/uint{8 * np.dtype(name).itemsize}" for name in listed.split())
        for family, listed in _GATHER_MASK_TYPES.items()
    },
    compress,
    _GATHER_MASK_LIMITS,
    numbers=("lanes",),
    flow=CALL,
    keeps_bits=True,
)

TRANSPOSE = Instruction(
    "transpose",
    "V",
    VectorCost("transpose"),
    (_DST, _SRC._replace(overlap=PERMUTED)),
    everywhere("float16 int16 uint16"),
    move,
)
_TURNED = f"{_HALVES_AND_WORDS} {_BYTES}"
_TURNED_TYPES = everywhere(_TURNED) | {"950": f"{_TURNED} bfloat16"}
# Between NCHW and NHWC. The library makes it of TransDataTo5HD and copies, through a work buffer.
TRANSPOSE_IMAGES = Instruction(
    "transpose",
    "V",
    VectorCost("transpose"),
    (_DST, _SRC._replace(overlap=NEVER)),
    _TURNED_TYPES,
    move,
    (
        Limit("N", most=2**16 - 1),
        Limit("C", most=4095),
        Limit("H * W", most=4095),
        Limit("size of H * W", step=BLOCK_BYTES, in_bytes=True),
    ),
)
TRANSPOSE_WORK = Instruction(
    "transpose", "V", VectorCost("fill"), (_DST._replace(name="work"),), everywhere("uint8"), spoil
)
TRANS_DATA_TO_5HD = Instruction(
    "trans_data_to_5hd",
    "V",
    VectorCost("transpose"),
    (_DST._replace(alignment=ELEMENT), _SRC._replace(alignment=ELEMENT, overlap=PERMUTED)),
    _TURNED_TYPES,
    move,
    (
        _REPEATS,
        Limit("repeat_strides", most=MAX_STRIDE),
        Limit(
            "stride of a single repeat",
            most=0,
            advice="pass repeat_strides=(0, 0): a single repeat starts one stride further on",
        ),
        *(starts_on(operand, BLOCK_BYTES, in_bytes=True) for operand in ("dst", "src0")),
    ),
)
# For lists of blocks that no strides describe.
TRANS_DATA_TO_5HD_BY_BLOCK = dataclasses.replace(
    TRANS_DATA_TO_5HD,
    parameters=tuple(
        parameter._replace(name=f"{parameter.name}[{n}]")
        for parameter in TRANS_DATA_TO_5HD.parameters
        for n in range(FRACTAL)
    ),
    meaning=transposed_blocks,
    flow=REPEAT,
    keeps_bits=True,
)
