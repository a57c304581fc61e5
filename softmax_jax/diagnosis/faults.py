"""Known faults. Each makes the first stage that it spoils, and later stages then run as usual.

Example:
    >>> FAULTS["last_bin_dropped"].stage
    'bin_sums'
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.kernel.faults import FaultTable
from npu_model.kernel.stages import Results
from softmax_jax.exact.api import SoftmaxCall, make_call
from softmax_jax.exact.bin_fold import neighbours, row_by_row
from softmax_jax.exact.stages import masked
from softmax_jax.tiling.host import default_tiling

FAULTS = FaultTable(make_call)


def _x(call: SoftmaxCall) -> Array:
    """x as the stages read it: masked, and [A1, R, A0]."""
    x = masked(call.arithmetic.widen(call.x), call.where, call.problem.axis)
    return x.reshape(call.problem.sizes)


def _first_bin(call: SoftmaxCall) -> Array:
    return _x(call)[:, : call.tiling.bin_size]


@FAULTS.add("max", "the maximum starts from 0, so very negative inputs underflow")
def max_starts_at_zero(call: SoftmaxCall) -> Results:
    return call.run_with(max=jnp.maximum(call.values["max"], 0))


@FAULTS.add("max", "the maximum is not subtracted, so exp can overflow")
def max_not_subtracted(call: SoftmaxCall) -> Results:
    return call.run_with(max=jnp.zeros_like(call.values["max"]))


@FAULTS.add("max", "only the first bin enters the maximum, so exp can overflow")
def max_of_first_bin(call: SoftmaxCall) -> Results:
    return call.run_with(max=_first_bin(call).max(axis=1))


@FAULTS.add("exponentials", "inf - inf is taken as 0, giving numbers where NaN is due")
def infinity_hidden(call: SoftmaxCall) -> Results:
    is_peak = _x(call) == call.values["max"][:, None]
    return call.run_with(exponentials=jnp.where(is_peak, 1, call.values["exponentials"]))


@FAULTS.add("bin_sums", "the last bin, whole or short, is left out of the sum")
def last_bin_dropped(call: SoftmaxCall) -> Results:
    return _summing_only(call, bins=call.tiling.bins - 1)


@FAULTS.add("bin_sums", "the bins past a power of two are left out of the sum")
def fold_bins_dropped(call: SoftmaxCall) -> Results:
    return _summing_only(call, bins=call.tiling.main_bins)


def _summing_only(call: SoftmaxCall, bins: int) -> Results:
    """The results if only the first `bins` are counted, and at least one."""
    tiling, bins = call.tiling, max(1, bins)
    if tiling.template == "ara_online":
        counted = np.arange(tiling.bins) < bins
        return call.run_with(bin_sums=jnp.where(counted[:, None], call.values["bin_sums"], 0))
    counted = np.arange(tiling.r) < bins * tiling.bin_size
    given = {"exponentials": jnp.where(counted[:, None], call.values["exponentials"], 0)}
    return call.run_with(bin_sums=call.replace(given=given).stage("bin_sums"))


@FAULTS.add("sum", "the sum is read one cache slot early: half of the main bins")
def wrong_cache_slot(call: SoftmaxCall) -> Results:
    half = call.tiling.main_bins // 2
    if not half or call.tiling.template == "ara_online":
        return call.run()
    return call.run_with(sum=neighbours(call.arithmetic.add, call.values["bin_sums"][:, :half]))


@FAULTS.add("sum", "the last bin is padded with x = 0, and the padding is summed")
def padding_counted(call: SoftmaxCall) -> Results:
    ar, padding = call.arithmetic, call.tiling.bin_size - call.tiling.bin_tail
    if not padding:
        return call.run()
    extra = ar.mul(ar.exponential(-call.values["max"]), padding)
    return call.run_with(sum=ar.add(call.values["sum"], extra))


@FAULTS.add("sum", "a running maximum meets a first bin of -inf, and gives NaN")
def leading_infinity(call: SoftmaxCall) -> Results:
    all_masked = (_first_bin(call) == -np.inf).all(axis=1)
    return call.run_with(sum=jnp.where(all_masked, np.nan, call.values["sum"]))


@FAULTS.add("sum", "the sum runs row by row in x's 16-bit type, and stalls", less_precise=True)
def sum_in_16_bits(call: SoftmaxCall) -> Results:
    ar, dtype = call.arithmetic, call.problem.x_dtype
    if dtype.itemsize > 2:
        return call.run()
    terms = ar.round_to(call.values["exponentials"], dtype)
    return call.run_with(sum=row_by_row(lambda a, b: ar.round_to(ar.add(a, b), dtype), terms))


@FAULTS.add("sum", "the sum is cast to x's 16-bit type, and can overflow", less_precise=True)
def sum_stored_in_16_bits(call: SoftmaxCall) -> Results:
    if call.problem.x_dtype.itemsize > 2:
        return call.run()
    return call.run_with(sum=call.arithmetic.round_to(call.values["sum"], call.problem.x_dtype))


@FAULTS.add("y", "the division is a product with 1 / sum")
def times_reciprocal(call: SoftmaxCall) -> Results:
    if call.arithmetic.working_type == "float64":
        return call.run()
    return call.replace(arithmetic=dataclasses.replace(call.arithmetic, div="reciprocal")).run()


@FAULTS.add("y", "the cast to 16 bits rounds towards zero", less_precise=True)
def truncating_cast(call: SoftmaxCall) -> Results:
    y = call.values["y"]
    if y.dtype.itemsize > 2:
        return call.run()
    wide = call.replace(y_dtype=np.dtype(np.float32), given=call.values).stage("y")
    rounded_up = call.arithmetic.widen(y) > wide
    bits = lax.bitcast_convert_type(y, np.uint16) - rounded_up.astype(np.uint16)
    return call.run_with(y=lax.bitcast_convert_type(bits, y.dtype))


@FAULTS.add("y", "the caller leaves axis at its default of -1")
def last_axis(call: SoftmaxCall) -> Results:
    shape = call.problem.shape
    if call.problem.axis >= len(shape) - 1:
        return call.run()
    problem = dataclasses.replace(call.problem, axis=-1)
    tiling = default_tiling(
        dataclasses.replace(problem, shape=(math.prod(shape[:-1]), shape[-1]), axis=-1)
    )
    return call.run_with(y=call.replace(problem=problem, tiling=tiling, given={}).stage("y"))


@FAULTS.add("y", "the kernel takes bfloat16 data for float16, or the reverse")
def other_16_bit_type(call: SoftmaxCall) -> Results:
    if call.x.dtype.itemsize > 2:
        return call.run()
    other = jnp.dtype("float16" if call.problem.dtype == "bfloat16" else "bfloat16")
    wrong = call.replace(x=lax.bitcast_convert_type(call.x, other), given={})
    if (stored := call.values["y"].dtype).itemsize > 2:
        return call.run_with(y=wrong.stage("y"))
    y = wrong.replace(y_dtype=other).stage("y")
    return call.run_with(y=lax.bitcast_convert_type(y, stored))
