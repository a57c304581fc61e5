"""What instructions are made of: element types, memories, pipes and the sizes of their units."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

FAMILIES = ("310P", "A2", "950")

PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
CUBE_ONLY_PIPES = frozenset({"M", "MTE1", "FIX"})

# The cores of a group: a cube core and its two vector cores. A unified core is unit 0 alone.
CUBE_UNIT, VECTOR_UNITS = 0, (1, 2)
UNITS = 3

BLOCK_BYTES = 32
REPEAT_BYTES = 256
MAX_REPEATS = 255
MAX_REPEAT_STRIDE = 255  # in blocks
FRACTAL = 16
FRACTAL_BYTES = 512
RESULT_FRACTAL_BYTES = 1024  # 16 x 16 sums of 32 bits
REGISTER_BYTES = 8
CACHE_LINE_BYTES = 64  # of the scalar unit's data cache

# On-chip memories and the alignment that operands need in each.
ALIGNMENT = {"UB": 32, "L1": 32, "L0A": 512, "L0B": 512, "L0C": 64, "BT": 64, "FB": 128}
CUBE_MEMORIES = frozenset(ALIGNMENT) - {"UB"}
# The scalar unit's registers, constants and arguments.
REGISTERS = "REG"
# Values that pass through the 950's vector registers. They have no capacity and cannot race.
VECTOR_REGISTERS = "VREG"
MEMORIES = ("GM", *ALIGNMENT, REGISTERS, VECTOR_REGISTERS)

DType = np.dtype[Any]
FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u"))
DTYPES = (*FLOATS, *INTEGERS)


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found not in DTYPES:
        raise TypeError(
            f"dtype must be float16, bfloat16, float32 or an integer of 8 to 64 bits; got {dtype!r}"
        )
    return found


def unsigned(dtype: DType) -> DType:
    """The unsigned integer type of the same width, which carries any value's bits unchanged."""
    return np.dtype(f"uint{8 * dtype.itemsize}")
