"""What every kernel package checks alike: arrays, types, flags and sizes."""

from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npu_model.numerics import Arithmetic
from npu_model.numerics.formats import ALIASES
from npu_model.numerics.guarded import NARROW_TYPES

DTYPES = ("float16", "bfloat16", "float32")
# NumPy would read "f16" as a float of 16 bytes.
_SHORT_NAMES = ALIASES | {"f16": "float16", "f32": "float32"}
# The limit on a call's inputs and on a dump. Judging a dumped value takes about 200 bytes.
MAX_VALUES = 2**27


def check_size(what: str, values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(
            f"{what} may hold at most {MAX_VALUES:,} values; got {values:,}: use a part"
        )


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array, which compiles nothing."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array; got a {type(value).__name__}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def real_array(name: str, value: Any) -> Any:
    """`as_array`, if it holds floats or integers."""
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(
            f"{name} must hold real numbers; got {type(value).__name__} of {array.dtype}"
        )
    return array


def float_operand(name: str, value: Any) -> Any:
    """`as_array`, if it holds one of `DTYPES` or float64."""
    array = as_array(name, value)
    if array.dtype.name not in (*DTYPES, "float64"):
        raise TypeError(
            f"{name} must be an array of {', '.join(DTYPES)}; got {type(value).__name__} of "
            f"{array.dtype}"
        )
    return array


def as_operand(array: Any, arithmetic: Arithmetic) -> Any:
    """A real array in 16 bits if it has them, and otherwise in the working type."""
    return array if array.dtype in NARROW_TYPES else in_working_type(array, arithmetic)


def in_working_type(array: Any, arithmetic: Arithmetic) -> Any:
    """A NumPy array is converted on the host, which compiles nothing."""
    if isinstance(array, jax.Array):
        return array if array.dtype == arithmetic.dtype else arithmetic.widen(array)
    with np.errstate(over="ignore"):
        return np.asarray(array, arithmetic.dtype)


def type_name(name: str, dtype: Any) -> str:
    """The name of one of `DTYPES`, however it was given."""
    try:
        found = jnp.dtype(_SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype).name
    except TypeError:
        found = repr(dtype)
    if dtype is None or found not in DTYPES:
        came = "None" if dtype is None else found
        raise TypeError(f"{name} must be one of {', '.join(DTYPES)}; got {came}")
    return str(found)


def true_or_false(name: str, value: Any) -> bool:
    """A flag decides what is compiled, so it cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be True or False, static under jit; got a traced value")
    if not isinstance(value, bool | np.bool_):
        came = repr(value) if np.isscalar(value) or value is None else type(value).__name__
        raise TypeError(f"{name} must be True or False; got {came}")
    return bool(value)


def single_value(name: str, value: Any, *, flag: bool = False) -> Any:
    """A setting that a file holds as an array, as Python's own. A flag may be stored as 0 or 1."""
    array = np.asarray(value)
    if array.size != 1:
        raise ValueError(f"{name} must be a single value; got shape {array.shape}")
    single = array.item()
    return bool(single) if flag and single in (0, 1) else single


def ignored_inputs(names: Iterable[str], known: Collection[str]) -> list[str]:
    """A note on the arrays of a file that the kernel does not take, if there are any."""
    unused = [name for name in names if name not in known]
    return [f"Not inputs, so ignored: {', '.join(unused)}."] if unused else []
