"""Cast: which pairs of types each chip converts, in which rounding modes, and to what values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_model.isa.instruction import (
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
    move,
    register,
)
from npu_model.isa.masks import SETTING
from npu_model.isa.types import FLOAT32, FLOATS, INT32
from npu_model.isa.vector import DST, SRC0, lanewise
from npu_model.numerics import conversion

# AscendC's RoundMode, without the prefix CAST_, and the same modes in `numerics`.
ROUND_MODES = {
    "none": "ties_even",
    "rint": "ties_even",
    "floor": "down",
    "ceil": "up",
    "round": "ties_away",
    "trunc": "towards_zero",
    "odd": "to_odd",
}


def convert(x: Context, a: Array) -> Array:
    mode = ROUND_MODES[x.attributes["round_mode"]]
    if x.dtype not in FLOATS:
        return conversion.to_integer(a, x.dtype, mode)
    if a.dtype == x.dtype:
        return conversion.to_whole_number(a, mode)
    if is_float(a) and mode == "ties_even":
        return x.arithmetic.widen(a)  # storing it rounds
    return conversion.to_float(a, x.dtype, mode)


def dequantise(x: Context, a: Array, scale: Array) -> Array:
    return x.arithmetic.mul(conversion.to_float(a, FLOAT32, "ties_even"), scale)


def pack_int4(x: Context, a: Array) -> Partial:
    whole = conversion.to_integer(a, INT32, ROUND_MODES[x.attributes["round_mode"]])
    halves = jnp.clip(whole, -8, 7) & 0xF
    return Partial((halves[::2] | halves[1::2] << 4).astype(np.uint8), x.active[1][::2])


def unpack_int4(x: Context, packed: Array) -> Array:
    signed = packed.astype(np.int8)
    values = jnp.stack([signed << 4 >> 4, signed >> 4], axis=1).ravel()
    return values.astype(FLOAT32 if x.dtype in FLOATS else x.dtype)


Modes = dict[str, dict[str, tuple[str, ...]]]  # for each family, by "destination/source"

_NONE, _FIVE = ("none",), ("rint", "floor", "ceil", "round", "trunc")
_SIX = (*_NONE, *_FIVE)


def _pairs(modes: tuple[str, ...], **destinations_by_source: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{destination}/{source}": modes
        for source, destinations in destinations_by_source.items()
        for destination in destinations.split()
    }


_COMMON = {
    **_pairs(_NONE, int8="float16", uint8="float16", float16="float32", int32="int16"),
    # The manual's table for the 310P has int64 for the second; its library converts to int32.
    **_pairs(_FIVE, float16="int32", float32="int32"),
}
_310P = {
    **_COMMON,
    **_pairs(_NONE, int16="float16", int32="float32"),
    **_pairs(("none", "floor", "ceil", "round", "trunc"), float16="int8 uint8"),
    **_pairs(("rint",), float16="int16"),
    **_pairs(("none", "odd"), float32="float16"),
}
_A2 = {
    **_COMMON,
    **_pairs(_NONE, int16="float32", bfloat16="float32", int32="int64", int64="int32"),
    **_pairs(_SIX, int16="float16", float16="int8 uint8", int32="float32"),
    **_pairs(_FIVE, float16="int16", bfloat16="int32", int64="float32"),
    **_pairs(_FIVE, float32="int16 bfloat16 float32 int64"),
    **_pairs((*_SIX, "odd"), float32="float16"),
}
_950 = {
    **_A2,
    **_pairs(_NONE, int8="int16 int32", uint8="uint16 uint32", int16="uint8 int32 uint32"),
    **_pairs(_NONE, uint16="uint8 uint32", int32="uint8 uint16", uint32="uint8 int16 uint16"),
    **_pairs(_FIVE, int16="float16", float16="int8 uint8 bfloat16", int32="float32"),
    **_pairs(_FIVE, bfloat16="float16"),
}


def _cast(
    parameters: tuple[Parameter, ...], meaning: Meaning, modes: Modes, **more: Any
) -> Instruction:
    return lanewise(
        "cast",
        VectorCost("unary"),
        parameters,
        {family: " ".join(pairs) for family, pairs in modes.items()},
        meaning,
        attributes={"round_mode": tuple(ROUND_MODES)},
        options_by_type={
            (family, pair): {"round_mode": listed}
            for family, pairs in modes.items()
            for pair, listed in pairs.items()
        },
        count_only="",
        **more,
    )


_SOURCE = SRC0._replace(type="U")
CAST = _cast((DST, _SOURCE), convert, {"310P": _310P, "A2": _A2, "950": _950})

# Two int4 values share a byte, the first in its low half.
_PACKED: dict[str, Any] = {"type": "int8 uint8", "masked": False}
_IN_PAIRS = (Limit("count of int4 values", step=2),)
CAST_TO_INT4 = _cast(
    (DST._replace(**_PACKED), SRC0),
    pack_int4,
    {
        "310P": {"float16": _NONE},
        "A2": {"float16": _SIX},
        "950": {"float16": _FIVE, "int16": _NONE},
    },
    limits=_IN_PAIRS,
)
CAST_FROM_INT4 = _cast(
    (DST, SRC0._replace(**_PACKED)),
    unpack_int4,
    {"A2": {"float16": _NONE}, "950": dict.fromkeys(("float16", "bfloat16", "int16"), _NONE)},
    limits=_IN_PAIRS,
)

CAST_WITH_SCALE = lanewise(
    "cast",
    VectorCost("unary"),
    (DST, _SOURCE, register("scale")),
    everywhere("float16/int32"),
    dequantise,
)
SET_DEQ_SCALE = Instruction(
    "set_deq_scale",
    "S",
    SETTING,
    (register("register", WRITE), register("scale")),
    everywhere("float16"),
    move,
)
