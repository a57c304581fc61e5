"""Any `dot_general` as a `matmul`: for Flax's layers, and for `emulate`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from npu_model.chips import Chip
from npu_model.kernel.operands import as_array
from npu_model.kernel.routes import Route
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic, working_types
from npu_model.numerics.contraction import (
    EIGHT_BIT_FLOATS,
    as_matrices,
    operand_format,
    step_kind,
)
from npu_model.numerics.guarded import hidden
from streamk_jax.definition import Problem
from streamk_jax.exact.api import matmul, plan_for
from streamk_jax.exact.k_split import Split
from streamk_jax.exact.quantized import check_formats
from streamk_jax.exact.stages import k_split_sum
from streamk_jax.tiling.tiles import Tiling


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: None = None,
    chip: Chip | str | None = None,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> Array:
    """`jax.lax.dot_general`, computed by `matmul`. Pass it as a Flax layer's `dot_general=`.

    The batch axes are joined into one, and so are the free axes of each side. Contracted axes are
    joined in the order in which `lhs` has them.

    Args:
        lhs: Of a type that `matmul` takes. Two different float types are both read as float32.
        rhs: Likewise.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: "high" takes float32 operands as HF32, and the other levels in full. Of the
            `DotAlgorithmPreset`s, those with one pass and an fp32 accumulator are taken.
        preferred_element_type: `matmul`'s `out_dtype`.
        out_sharding: Only None is taken.
        chip: As in `matmul`, like the next two. Bind them with `functools.partial`.
        tiling: Likewise.
        arithmetic: Likewise.

    Example:
        >>> x, w = np.ones((2, 3, 4), np.float16), np.ones((5, 4), np.float16)
        >>> dot_general(x, w, (((2,), (1,)), ((), ()))).shape
        (2, 3, 5)
    """
    if out_sharding is not None:
        raise ValueError(f"out_sharding is not modelled, so it must be None; got {out_sharding}")
    left, right = as_array("lhs", lhs), as_array("rhs", rhs)
    shapes = (jax.ShapeDtypeStruct(x.shape, np.float32) for x in (left, right))  # type: ignore[no-untyped-call]
    jax.eval_shape(functools.partial(lax.dot_general, dimension_numbers=dimension_numbers), *shapes)
    format, out_dtype = operand_format(left.dtype, right.dtype, precision), preferred_element_type
    with working_types(as_arithmetic(arithmetic)):
        a, b, shape = as_matrices(jnp.asarray(left), jnp.asarray(right), dimension_numbers)
        is_float = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b))
        if is_float and format not in EIGHT_BIT_FLOATS:
            if out_dtype is None:
                out_dtype = operand_format(a.dtype, b.dtype, None)
            a, b = (_in_format(x, format, arithmetic) for x in (a, b))
        options: dict[str, Any] = {"chip": chip, "tiling": tiling, "arithmetic": arithmetic}
        return matmul(a, b, out_dtype=out_dtype, hf32=format == "hf32", **options).reshape(shape)


def _in_format(x: Array, format: str, arithmetic: Arithmetic) -> Array:
    if x.dtype.name == format:
        return x
    return arithmetic.narrow(x, format) if format.endswith("float16") else arithmetic.widen(x)


def _sums(arithmetic: Arithmetic, a: Array, b: Array, format: str, chip: Chip) -> Array:
    """`matmul`'s stage "sum", for operands whose values have `format` already."""
    if format in EIGHT_BIT_FLOATS:
        check_formats(format, format, chip)
        return arithmetic.matmul_add(0, a, b, operands=step_kind(format))
    dtype, batch = "float32" if format == "hf32" else format, len(a) if a.ndim > 2 else None
    (m, k), n = a.shape[-2:], b.shape[-1]
    problem = Problem(m, n, k, dtype, hf32=format == "hf32", batch=batch)
    split = Split(plan_for(problem, None, chip), step_kind(dtype))
    if format == "float16" and type(arithmetic) is Arithmetic:
        # A sum of fp16 products is 0 or at least 2**-48, so no subnormal needs keeping.
        arithmetic = dataclasses.replace(arithmetic, subnormals="flush")
    with working_types(arithmetic):
        sums: Array = _compiled_sums(arithmetic, split, a, b)
    return sums


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_sums(arithmetic: Arithmetic, split: Split, a: Array, b: Array) -> Array:
    no_bias = jnp.zeros(b.shape[-1], arithmetic.dtype)
    return k_split_sum(arithmetic, split, *map(hidden, (a, b, no_bias)))


ROUTE = Route("product", _sums)
