"""The instructions that take sums out of L0C, scaling and converting them on the way."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.atomic import atomic_form, setter
from npu_model.isa.copy import DST, MAX_BURSTS, MAX_UINT16
from npu_model.isa.cube import UNIT_FLAGS
from npu_model.isa.instruction import (
    Context,
    CopyCost,
    Instruction,
    Limit,
    Mode,
    Parameter,
    is_float,
    move,
)
from npu_model.isa.types import BLOCK_BYTES, FLOAT32, FLOATS, INT32, REGISTERS

# Fixpipe multiplies by a float32 of which it reads only the first 10 fraction bits.
SCALE_BITS = 0xFFFF_E000


class _Quantisation(NamedTuple):
    """The fields of the vendor's 64-bit parameter."""

    scale: Array  # bits 0 to 31, those of a float32
    shift: Array  # 32 to 35, plus 1
    shifts: Array  # 36
    offset: Array  # 37 to 45, with a sign
    signed: Array  # 46
    relu: Array  # 47, on the 310P

    @classmethod
    def of(cls, word: Array, *, signed: bool) -> "_Quantisation":
        """A float stands for a word with nothing but that scale and the destination's sign."""
        if is_float(word):
            low, high = lax.bitcast_convert_type(word, np.uint32), jnp.int32(signed << 14)
        else:
            low, high = word.astype(np.uint32), (word >> 32).astype(INT32)
        shifts, is_signed, relu = ((high >> bit) & 1 == 1 for bit in (4, 14, 15))
        return cls(low, (high & 15) + 1, shifts, high << 18 >> 23, is_signed, relu)

    def shifted(self, sums: Array) -> Array:
        return jnp.clip(sums >> self.shift, -(2**15), 2**15 - 1)


def _rectified(values: Array, sums: Array, relu: Array | bool) -> Array:
    """The sign of the sum decides, before any scaling."""
    bits = lax.bitcast_convert_type(sums, INT32)
    negative = (bits < 0) & ~jnp.isnan(sums)
    return jnp.where(negative & relu, jnp.zeros_like(values), values)


def convert(x: Context, sums: Array) -> Array:
    return _rectified(sums, sums, x.attributes["relu"])


def quantise(x: Context, sums: Array, word: Array) -> Array:
    """Fixpipe's scaling. An 8-bit result is rounded and cut to 9 bits before its offset."""
    q, values = _Quantisation.of(word, signed=x.dtype == np.int8), sums
    if x.attributes["shifts"] and not is_float(sums):
        values = jnp.where(q.shifts, q.shifted(sums), sums)
    scale = lax.bitcast_convert_type(q.scale & np.uint32(SCALE_BITS), FLOAT32)
    product = x.arithmetic.mul(values.astype(FLOAT32), scale)
    product = _rectified(product, sums, x.attributes["relu"])
    if x.dtype in FLOATS:
        return product
    whole = jnp.clip(jnp.rint(jnp.nan_to_num(product)), -256, 255).astype(INT32) + q.offset
    return jnp.where(q.signed, jnp.clip(whole, -128, 127), jnp.clip(whole, 0, 255))


def dequantise(x: Context, sums: Array, word: Array) -> Array:
    """The 310P's scaling: by a float16, or as a 64-bit word says."""
    relu = x.attributes["relu"]
    if is_float(word):
        result = x.arithmetic.mul(sums.astype(FLOAT32), word)
    else:
        q = _Quantisation.of(word, signed=True)
        relu, result = relu or (q.relu & x.attributes["reads_relu_bit"]), q.shifted(sums)
        if x.dtype in FLOATS:
            values = jnp.where(q.shifts, result, sums).astype(FLOAT32)
            result = x.arithmetic.mul(values, lax.bitcast_convert_type(q.scale, FLOAT32))
    return jnp.where((result < 0) & relu, jnp.zeros_like(result), result)


_A2, _950 = ("A2",), ("950",)
_SUMS = Parameter("src0", type="U", memories=("L0C",))
_SCALES = Parameter("scale", type="uint64 float32", memories=(REGISTERS, "L1", "FB"))
_OUT, _TO_L1 = DST._replace(memories=("GM", "UB")), DST._replace(memories=("L1",))
_CASTS, _UNCHANGED = "float16/float32 bfloat16/float32", "float32/float32 int32/int32"
_SCALED = "int8/float32 uint8/float32 int8/int32 uint8/int32 float16/int32"
_EITHER = (False, True)
_MATRIX_LIMITS = (
    Limit("matrices", 0, MAX_UINT16),
    # In rows of a fractal: A2 counts whole fractals.
    Limit("src_matrix_stride", 0, 512 * 16, 16, _A2),
    Limit("src_matrix_stride", 0, MAX_UINT16, 1, _950),
    Limit("dst_matrix_stride", 1, MAX_UINT16, chips=_A2),
    Limit("dst_matrix_stride", 1, 2**32 - 1, chips=_950),
)
ROW_ON_CHIP = Limit("length of a row in UB or L1, in bytes,", step=BLOCK_BYTES)
NZ_START = Limit("start of an NZ result, in bytes,", step=BLOCK_BYTES)
NZ_PITCH = Limit("dst_pitch of an NZ result, in bytes,", step=BLOCK_BYTES)

FIXPIPE = Instruction(
    "fixpipe",
    "FIX",
    CopyCost(),
    (_OUT, _SUMS),
    dict.fromkeys(("A2", "950"), f"{_UNCHANGED} {_CASTS}"),
    move,
    (
        Limit("m", 0, 8192, chips=_A2),
        Limit("m", 0, MAX_UINT16, chips=_950),
        Limit("m of an NZ result", 0, MAX_UINT16),
        Limit("n", 0, 4095),
        Limit("n of an NZ result", 0, 4095, 16),
        Limit("n of a split result", 0, 4095, 8),
        Limit("src_rows", 0, MAX_UINT16),
        Limit("dst_pitch", 1, 2**32 - 1),
        *_MATRIX_LIMITS,
        *(ROW_ON_CHIP, NZ_START, NZ_PITCH),
    ),
    attributes={"unit_flag": UNIT_FLAGS},
)
FIXPIPE_RELU = replace(FIXPIPE, meaning=convert, attributes={**FIXPIPE.attributes, "relu": _EITHER})
FIXPIPE_ATOMIC = atomic_form(FIXPIPE_RELU)
FIXPIPE_L1 = replace(
    FIXPIPE_RELU, parameters=(_TO_L1, _SUMS), types={**FIXPIPE.types, "A2": _CASTS}
)
FIXPIPE_SCALED = replace(
    FIXPIPE,
    parameters=(_OUT, _SUMS, _SCALES),
    types={"A2": _SCALED, "950": f"{_SCALED} bfloat16/int32 {_CASTS} float32/float32"},
    meaning=quantise,
    attributes={**FIXPIPE_RELU.attributes, "shifts": _EITHER},
)
FIXPIPE_SCALED_ATOMIC = atomic_form(FIXPIPE_SCALED)
FIXPIPE_SCALED_L1 = replace(FIXPIPE_SCALED, parameters=(_TO_L1, _SUMS, _SCALES))

# The registers that `data_copy_from_l0c` reads. A Fixpipe sets those that it needs by itself.
NZ2ND = Mode("NZ to ND setting", "set_fixpipe_nz2nd_flag", harmful=None, reset_by_init=())
PRE_QUANT = Mode("scalar scale", "set_fixpipe_pre_quant_flag", harmful=None, reset_by_init=())
SCALE_TABLE = Mode("table of scales", "set_fix_pipe_config", harmful=None, reset_by_init=())
SET_FIXPIPE_NZ2ND_FLAG = replace(
    setter(NZ2ND.reset, NZ2ND, "A2", "950"),
    limits=(
        Limit("matrices", 1, MAX_UINT16),
        _MATRIX_LIMITS[1]._replace(least=16),
        *_MATRIX_LIMITS[2:],
    ),
)
SET_FIXPIPE_PRE_QUANT_FLAG = setter(PRE_QUANT.reset, PRE_QUANT, "A2", "950")
SET_FIX_PIPE_CONFIG = setter(SCALE_TABLE.reset, SCALE_TABLE, "A2", "950")

DATA_COPY_ENHANCED = Instruction(
    "data_copy_enhanced",
    "V",
    CopyCost(),
    (DST._replace(memories=("UB",)), _SUMS),
    {"310P": f"{_UNCHANGED} uint32/uint32 float16/float32"},
    convert,
    (
        Limit("block_count", 0, MAX_BURSTS),
        *(Limit(field, 0, MAX_UINT16) for field in ("block_len", "src_stride", "dst_stride")),
    ),
    attributes={"relu": _EITHER},
    options_by_type={("310P", "uint32/uint32"): {"relu": (False,)}},
)
DATA_COPY_DEQUANTISED = replace(
    DATA_COPY_ENHANCED,
    parameters=(
        *DATA_COPY_ENHANCED.parameters,
        Parameter("deq_value", type="uint64 float16", memories=(REGISTERS, "UB")),
    ),
    types={"310P": "float16/int32 int16/int32"},
    meaning=dequantise,
    options_by_type={},
    attributes={"relu": _EITHER, "reads_relu_bit": _EITHER},
)
