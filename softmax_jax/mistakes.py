"""What each fault makes of the first stage that it spoils. Later stages then run as usual."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.kernel.faults import Mistake
from softmax_jax import orders
from softmax_jax.host import default_tiling
from softmax_jax.problem import Problem
from softmax_jax.stages import Settings, masked, selected_stages
from softmax_jax.tiling import Tiling


class Call(NamedTuple):
    """One call, with the stages of the correct kernel."""

    problem: Problem
    tiling: Tiling
    settings: Settings
    x: Any
    where: Any
    right: Mapping[str, Array]


def _max_starts_at_zero(call: Call) -> Array:
    return jnp.maximum(call.right["max"], 0)


def _max_not_subtracted(call: Call) -> Array:
    return jnp.zeros_like(call.right["max"])


def _max_of_first_bin(call: Call) -> Array:
    return _first_bin(call).max(axis=1)


def _infinity_hidden(call: Call) -> Array:
    return jnp.where(_x(call) == call.right["max"][:, None], 1, call.right["exponentials"])


def _last_bin_dropped(call: Call) -> Array:
    return _bin_sums_of_first(call, max(1, call.tiling.bins - 1) * call.tiling.bin_size)


def _fold_bins_dropped(call: Call) -> Array:
    return _bin_sums_of_first(call, max(1, call.tiling.main_bins) * call.tiling.bin_size)


def _wrong_cache_slot(call: Call) -> Array:
    half = call.tiling.main_bins // 2
    if not half or call.tiling.template == "ara_online":
        return call.right["sum"]
    return orders.neighbours(call.settings.arithmetic.add, call.right["bin_sums"][:, :half])


def _padding_counted(call: Call) -> Array:
    arithmetic, padding = call.settings.arithmetic, call.tiling.bin_size - call.tiling.bin_tail
    if not padding:
        return call.right["sum"]
    each = arithmetic.exponential(-call.right["max"])
    return arithmetic.add(call.right["sum"], arithmetic.mul(each, padding))


def _leading_infinity(call: Call) -> Array:
    return jnp.where((_first_bin(call) == -np.inf).all(axis=1), np.nan, call.right["sum"])


def _sum_in_16_bits(call: Call) -> Array:
    arithmetic, dtype = call.settings.arithmetic, call.problem.x_dtype
    if dtype.itemsize > 2:
        return call.right["sum"]
    return orders.row_by_row(
        lambda a, b: arithmetic.round_to(arithmetic.add(a, b), dtype),
        arithmetic.round_to(call.right["exponentials"], dtype),
    )


def _sum_stored_in_16_bits(call: Call) -> Array:
    total, dtype = call.right["sum"], call.problem.x_dtype
    return total if dtype.itemsize > 2 else call.settings.arithmetic.round_to(total, dtype)


def _times_reciprocal(call: Call) -> Array:
    if call.settings.arithmetic.working_type == "float64":
        return call.right["y"]
    arithmetic = dataclasses.replace(call.settings.arithmetic, div="reciprocal")
    return _stage(call, "y", call.right, arithmetic=arithmetic)


def _truncating_cast(call: Call) -> Array:
    y = call.right["y"]
    if y.dtype.itemsize > 2:
        return y
    wide = _stage(call, "y", call.right, y_dtype=np.dtype(np.float32))
    rounded_up = call.settings.arithmetic.widen(y) > wide
    bits = lax.bitcast_convert_type(y, np.uint16) - rounded_up.astype(np.uint16)
    return lax.bitcast_convert_type(bits, y.dtype)


def _last_axis(call: Call) -> Array:
    shape = call.problem.shape
    if call.problem.axis >= len(shape) - 1:
        return call.right["y"]
    rows = math.prod(shape[:-1]), shape[-1]
    tiling = default_tiling(dataclasses.replace(call.problem, shape=rows, axis=-1))
    changes = {"axis": len(shape) - 1, "template": tiling.template, "bin_size": tiling.bin_size}
    return _stage(call, "y", {}, **changes)


def _other_16_bit_type(call: Call) -> Array:
    y = call.right["y"]
    if call.x.dtype.itemsize > 2:
        return y
    other = jnp.dtype("float16" if call.problem.dtype == "bfloat16" else "bfloat16")
    misread = call._replace(x=lax.bitcast_convert_type(call.x, other))
    if y.dtype.itemsize > 2:
        return _stage(misread, "y", {})
    return lax.bitcast_convert_type(_stage(misread, "y", {}, y_dtype=other), y.dtype)


def _x(call: Call) -> Array:
    x = masked(call.settings.arithmetic.widen(call.x), call.where, call.problem.axis)
    return x.reshape(call.problem.sizes)


def _first_bin(call: Call) -> Array:
    return _x(call)[:, : call.tiling.bin_size]


def _bin_sums_of_first(call: Call, rows: int) -> Array:
    """The bins' sums if only the first `rows` along R are counted."""
    if call.tiling.template == "ara_online":
        counted = np.arange(call.tiling.bins) * call.tiling.bin_size < rows
        return jnp.where(counted[:, None], call.right["bin_sums"], 0)
    counted = np.arange(call.tiling.r) < rows
    exponentials = jnp.where(counted[:, None], call.right["exponentials"], 0)
    return _stage(call, "bin_sums", {"exponentials": exponentials})


def _stage(call: Call, name: str, given: Mapping[str, Array], **changes: Any) -> Array:
    settings = call.settings._replace(**changes)
    value: Array = selected_stages(settings, (name,), call.x, call.where, dict(given))[name]
    return value


MISTAKES: Mapping[str, Mistake[Callable[[Call], Array]]] = {
    "max_starts_at_zero": Mistake(
        "max", "the maximum starts from 0, so very negative inputs underflow", _max_starts_at_zero
    ),
    "max_not_subtracted": Mistake(
        "max", "the maximum is not subtracted, so exp can overflow", _max_not_subtracted
    ),
    "max_of_first_bin": Mistake(
        "max", "only the first bin enters the maximum, so exp can overflow", _max_of_first_bin
    ),
    "infinity_hidden": Mistake(
        "exponentials", "inf - inf is taken as 0, giving numbers where NaN is due", _infinity_hidden
    ),
    "last_bin_dropped": Mistake(
        "bin_sums", "the last bin, whole or short, is left out of the sum", _last_bin_dropped
    ),
    "fold_bins_dropped": Mistake(
        "bin_sums", "the bins past a power of two are left out of the sum", _fold_bins_dropped
    ),
    "wrong_cache_slot": Mistake(
        "sum", "the sum is read one cache slot early: half of the main bins", _wrong_cache_slot
    ),
    "padding_counted": Mistake(
        "sum", "the last bin is padded with x = 0, and the padding is summed", _padding_counted
    ),
    "leading_infinity": Mistake(
        "sum", "a running maximum meets a first bin of -inf, and gives NaN", _leading_infinity
    ),
    "sum_in_16_bits": Mistake(
        "sum", "the sum runs row by row in x's 16-bit type, and stalls", _sum_in_16_bits
    ),
    "sum_stored_in_16_bits": Mistake(
        "sum", "the sum is cast to x's 16-bit type, and can overflow", _sum_stored_in_16_bits
    ),
    "times_reciprocal": Mistake("y", "the division is a product with 1 / sum", _times_reciprocal),
    "truncating_cast": Mistake("y", "the cast to 16 bits rounds towards zero", _truncating_cast),
    "last_axis": Mistake("y", "the caller leaves axis at its default of -1", _last_axis),
    "other_16_bit_type": Mistake(
        "y", "the kernel takes bfloat16 data for float16, or the reverse", _other_16_bit_type
    ),
}
