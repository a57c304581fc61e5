"""Products of integers and of 8- and 4-bit floats, with their scales.

The cube multiplies the elements. Where the scales come in follows the golden scripts of the
vendor's QuantBatchMatmulV3:

    one for a tensor, or for each row and column    (A @ B) * scale_b * scale_a
    one for each block of K                         sum over blocks of (A @ B) * (scale_a * scale_b)
    MX, a power of two for each 32 values of k      inside the cube, where it is exact
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.arguments import ceil_div
from npu_model.chips import Chip
from npu_model.kernel.operands import as_array, float_operand, type_name
from npu_model.numerics import Arithmetic, Rounding, mmad
from npu_model.numerics.arithmetic import sealed, working_types
from npu_model.numerics.contraction import EIGHT_BIT_FLOATS, step_kind
from npu_model.numerics.formats import MX_ELEMENTS, from_wide, to_wide
from npu_model.numerics.guarded import hidden, with_tangent_of
from npu_model.numerics.rounding import as_rounding
from npu_model.numerics.scaling import MX_BLOCK
from npu_model.numerics.sites import cast_to, stored
from streamk_jax.definition import problem_of

STORED_TYPES = ("int8", "int4", *EIGHT_BIT_FLOATS)
# What one Mmad can multiply, and on which chips: the tables of Mmad and MmadMx in the manual.
_PAIRS = {
    ("int8",): ("310P", "A2", "950"),
    ("int4",): ("310P", "A2"),
    ("float8_e4m3fn", "float8_e5m2"): ("950",),
    ("hifloat8",): ("950",),
    ("mxfp8_e4m3", "mxfp8_e5m2"): ("950",),
    ("mxfp4_e2m1", "mxfp4_e1m2"): ("950",),
}
_FLOAT32 = np.dtype(np.float32)


def check_formats(left: str, right: str, chip: Chip | None) -> None:
    families = next((x for group, x in _PAIRS.items() if {left, right} <= set(group)), None)
    if families is None:
        groups = "; ".join(" or ".join(group) for group in _PAIRS)
        raise TypeError(
            f"no cube multiplies {left} by {right}. Both must be from one of: {groups}. To only "
            "round the operands, change the sites 'a' and 'b'"
        )
    if chip is not None and chip.family not in families:
        raise TypeError(
            f"the {chip.name}'s cube has no {left}; it is on the {' and '.join(families)}"
        )


def quantized_matmul(
    a: Any, b: Any, format: Any, chip: Chip | None, arithmetic: Arithmetic, **options: Any
) -> Array:
    """`matmul` for operands of `STORED_TYPES`, or for floats that are first cast to `format`."""
    if arithmetic.names_sites:
        raise ValueError(
            "a quantized product has no rounding sites; change 'a' and 'b' of a float one instead"
        )
    roundings = None if format is None else _roundings(format)
    names = [str(x.format) for x in roundings] if roundings else [a.dtype.name, b.dtype.name]
    check_formats(names[0], names[1], chip)
    whole = roundings is None and names[0].startswith("int")
    bias, out_dtype = options.pop("bias"), options.pop("out_dtype")
    if roundings is None:
        a, b = (x.astype(np.int8 if whole else np.float32) for x in (a, b))
    shapes = (np.broadcast_to(np.float32(0), x.shape) for x in (a, b))
    like = problem_of(dict(zip("ab", shapes, strict=True)) | options)
    if bias is not None and (bias := as_array("bias", bias)).shape != (like.n,):
        raise ValueError(f"bias must be [N] = ({like.n},); got {bias.shape}")
    a, b = a.mT if like.trans_a else a, b.mT if like.trans_b else b
    if whole:
        return _integer_matmul(a, b, bias, out_dtype)
    own = problem_of({"a": a, "b": b}).dtype
    dtype = type_name("out_dtype", own if out_dtype is None else out_dtype)
    bias = None if bias is None else float_operand("bias", bias)
    with working_types(arithmetic):
        arrays = jax.tree.map(arithmetic.widen, (a, b, bias))
        c: Array = _float_matmul(arithmetic, roundings, step_kind(names[0]), dtype, *arrays)
    return c


def _roundings(format: Any) -> tuple[Rounding, Rounding]:
    if isinstance(format, Mapping) and set(format) != {"a", "b"}:
        raise ValueError(f"format, as a dict, must have the keys a and b; got {list(format)}")
    left, right = (as_rounding(format[x] if isinstance(format, Mapping) else format) for x in "ab")
    for rounding in (left, right):
        scaling = rounding.cast.scaling
        if rounding.axis != -1:
            raise ValueError(f"a product's blocks lie along K, so it takes no axis; got {rounding}")
        is_mx = rounding.format in MX_ELEMENTS
        if scaling and is_mx and (scaling.block != MX_BLOCK or not scaling.in_powers_of_two):
            raise ValueError(f"MX scales are powers of two for {MX_BLOCK} values; got {rounding}")
    return left, right


def _integer_matmul(a: Any, b: Any, bias: Any, out_dtype: Any) -> Array:
    if out_dtype is not None and str(getattr(out_dtype, "__name__", out_dtype)) != "int32":
        raise TypeError(f"out_dtype must be int32 for integer operands; got {out_dtype}")
    if bias is not None and bias.dtype != np.int32:
        raise TypeError(f"bias must be int32 for integer operands; got {bias.dtype}")
    with jax.enable_x64(True):
        c: Array = _integer_sums(a, b, np.zeros(b.shape[-1], np.int32) if bias is None else bias)
    return c


@jax.jit
@sealed
def _integer_sums(a: Array, b: Array, bias: Array) -> Array:
    """In float64, which holds every sum in any order and has the backend's fast product."""
    total = mmad.matmul(a.astype(np.float64), b.astype(np.float64))
    total += jnp.broadcast_to(bias.astype(np.float64), total.shape)
    return jnp.clip(total, -(2.0**31), 2.0**31 - 1).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
@sealed
def _float_matmul(
    ar: Arithmetic,
    roundings: tuple[Rounding, Rounding] | None,
    kind: str,
    dtype: str,
    a: Array,
    b: Array,
    bias: Array | None,
) -> Array:
    left, right = hidden((lax.stop_gradient(a), lax.stop_gradient(b)))
    if roundings is None:
        c = ar.matmul_add(0, left, right, operands=kind)
    else:
        c = _scaled_product(ar, roundings, kind, left, right)
    c = with_tangent_of(c, mmad.matmul(a, b))
    c = cast_to(ar, c if bias is None else ar.add(c, bias), dtype, "cast")
    return c if ar.narrowing == "none" else stored(c, jnp.dtype(dtype))


def _scaled_product(
    ar: Arithmetic, roundings: tuple[Rounding, Rounding], kind: str, a: Array, b: Array
) -> Array:
    k, cube = a.shape[-1], functools.partial(_cube, ar, roundings[0].cast.element.is_integer, kind)
    (a, scale_a), (b, scale_b) = _quantized(a, roundings[0]), _quantized(b.mT, roundings[1])
    if not k:
        return cube(a, b)
    if roundings[0].format in MX_ELEMENTS:
        keeping = Arithmetic(subnormals="keep") if ar.dtype == _FLOAT32 else ar
        return cube(keeping.mul(a, scale_a), keeping.mul(b, scale_b))
    scalings = (x.cast.scaling for x in roundings)
    lengths = [x.block_shape(y.shape)[-1] for x, y in zip(scalings, (a, b), strict=True) if x]
    depth = math.gcd(*(length for length in lengths if length < k))
    if not depth:
        return ar.mul(ar.mul(cube(a, b), scale_b[..., :1].mT), scale_a[..., :1])

    def in_blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -k % depth)])
        return jnp.moveaxis(padded.reshape(*x.shape[:-1], ceil_div(k, depth), depth), -2, 0)

    def add_block(total: Array, block: list[Array]) -> tuple[Array, None]:
        left, right, left_scale, right_scale = block
        scale = ar.mul(left_scale[..., :1], right_scale[..., :1].mT)
        return ar.add(total, ar.mul(cube(left, right), scale)), None

    start = jnp.zeros_like(jax.eval_shape(cube, a, b))
    return lax.scan(add_block, start, [in_blocks(x) for x in (a, b, scale_a, scale_b)])[0]


def _quantized(x: Array, rounding: Rounding) -> tuple[Array, Array]:
    """Elements and their scales, for an operand with K last."""
    cast, words = rounding.cast, jnp.asarray(rounding.words)
    with jax.enable_x64(True):
        if cast.scaling is None:
            return from_wide(cast(to_wide(x), words), x.dtype), jnp.ones_like(x)
        elements, scales = cast.quantize(to_wide(x), words)
        return from_wide(elements, x.dtype), from_wide(scales, x.dtype)


def _cube(ar: Arithmetic, whole: bool, kind: str, a: Array, b: Array) -> Array:
    """`a @ b.mT`. Integers sum exactly, and are then cast to the working type."""
    if not whole:
        return ar.matmul_add(0, a, b.mT, operands=kind)
    with jax.enable_x64(True):
        total = mmad.matmul(a.astype(np.float64), b.mT.astype(np.float64))
        return from_wide(jnp.clip(total, -(2.0**31), 2.0**31 - 1), ar.dtype)
