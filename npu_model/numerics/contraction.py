"""A `dot_general` as the cube sees it: a batch of matrix products, on operands of one format."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from npu_model.numerics.mmad import STEP_DEPTHS

_PRESETS = {
    "DEFAULT": None,
    "F32_F32_F32": "float32",
    "TF32_TF32_F32": "hf32",
    "F16_F16_F32": "float16",
    "BF16_BF16_F32": "bfloat16",
}
EIGHT_BIT_FLOATS = ("float8_e4m3fn", "float8_e5m2", "hifloat8")


def as_matrices(lhs: Array, rhs: Array, dimension_numbers: Any) -> tuple[Array, Array, list[int]]:
    """[B, M, K], [B, K, N] and the result's shape. Without batch axes there is no B.

    Several contracted axes are joined in the order in which `lhs` has them, the last fastest.
    """
    contracted, batch = dimension_numbers
    pairs = sorted(zip(*contracted, strict=True))

    def grouped(x: Array, side: int) -> tuple[Array, list[int]]:
        own = [pair[side] for pair in pairs]
        free = [axis for axis in range(x.ndim) if axis not in (*own, *batch[side])]
        groups = [list(batch[side]), *((own, free) if side else (free, own))]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        moved = lax.transpose(x, [axis for group in groups for axis in group])
        return moved.reshape(sizes if groups[0] else sizes[1:]), [x.shape[axis] for axis in free]

    (a, rows), (b, columns) = grouped(lhs, 0), grouped(rhs, 1)
    return a, b, [*(lhs.shape[axis] for axis in batch[0]), *rows, *columns]


def operand_format(left: Any, right: Any, precision: Any) -> str:
    """What the cube multiplies, given the operands' types and `dot_general`'s `precision`.

    JAX's "high" is TF32 where there is one, so here it is HF32.
    """
    names = {jnp.dtype(x).name for x in (left, right)}
    if names <= set(EIGHT_BIT_FLOATS):
        return str(jnp.dtype(left).name)
    own = names.pop() if names in ({"float16"}, {"bfloat16"}) else "float32"
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision) or lax.Precision(precision)
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        if (name := getattr(precision, "name", precision)) not in _PRESETS:
            raise ValueError(
                f"the cube has no form of precision={name}; it has {', '.join(_PRESETS)}"
            )
        return _PRESETS[str(name)] or own
    levels = precision if isinstance(precision, tuple | list) else (precision,)
    is_high = all(x is not None and lax.Precision(x) == lax.Precision.HIGH for x in levels)
    return "hf32" if is_high and own == "float32" else own


def step_kind(format: str) -> str:
    """The key of `STEP_DEPTHS` for operands of this format."""
    if format in STEP_DEPTHS:
        return format
    return "16-bit" if format.endswith("float16") else "4-bit" if "4_e" in format else "8-bit"
