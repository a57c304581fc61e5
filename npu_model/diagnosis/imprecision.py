"""Explains wrong values that no listed fault reproduces: is the kernel less precise, or broken?

A less precise kernel errs a little and all over the array. A broken one errs a lot, or only in some
places, or always the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from npu_model.compare.metrics import float_info, is_float, nrmse, round_to, ulp, widen
from npu_model.diagnosis import integers
from npu_model.diagnosis.causes import LEFT_OVER, common_factor, distance
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.diagnosis.functions import AS_WRITTEN, EXACTLY, FunctionArray
from npu_model.diagnosis.groups import by_size
from npu_model.diagnosis.report import Cause
from npu_model.diagnosis.tolerance import SPAN_LIMIT, VALUE_LIMIT, span_means
from npu_model.kernel.guide import Values
from npu_model.numerics.guarded import NARROW_TYPES
from npu_model.precision.emulation.noisy import Noise

# No kernel with a larger nrmse is called merely less precise.
_SMALL_NRMSE = 0.03
# Each axis is cut into this many parts. In most of them, wrong values must be at most this many
# times rarer than in the worst one.
_PARTS, _UNEVEN = 4, 16
# Errors whose mean is this share of their rms go one way, which rounding to nearest does not.
_ONE_WAY = 0.5
# How many of a function's operations are tried as the one that has a 16-bit result.
_MOST_SITES = 64
# A kernel's 16-bit intermediates are taken to make an rms error of at most this many epsilons.
_EPSILONS = 2.0


def cause_of(wrong: Sequence[DumpedArray]) -> Cause | None:
    """The first of the general causes that accounts for the wrong arrays."""
    floats = [a for a in wrong if is_float(a.reference.dtype)]
    whole = [a for a in wrong if a not in floats]

    def each(
        explain: Callable[[DumpedArray], Cause | None], arrays: list[DumpedArray]
    ) -> Cause | None:
        causes = list(map(explain, arrays))
        if not causes or causes[0] is None or None in causes:
            return None
        # If another array is wrong too, the kernel is not merely less precise.
        return causes[0] if len(arrays) == len(wrong) else causes[0]._replace(less_precise=False)

    if cause := each(integers.wrong_saturation, whole) or each(integers.wrong_rounding, whole):
        return cause
    if (cause := each(_truncation, floats)) and cause.less_precise:
        return cause
    widespread = all(map(_is_widespread, wrong))
    formats = _narrow_types(wrong) if widespread and all(map(is_small, wrong)) else []
    of_function = [a for a in wrong if isinstance(a, FunctionArray)]
    for dtype in formats if of_function else ():
        if cause := _narrow_site(of_function, dtype):
            return cause
    if widespread and (cause := each(integers.wrong_scale, whole)):
        return cause
    if not any(map(common_factor, floats)):
        for dtype in formats:
            if cause := _narrow_steps(of_function, dtype) if of_function else _narrow(wrong, dtype):
                return cause
    return each(integers.wrong_scales, whole)


def is_small(array: DumpedArray) -> bool:
    tolerance = array.tolerance
    seen, truth = (
        x[tolerance.numbers] for x in (tolerance.in_range(array.values), tolerance.truth)
    )
    return nrmse(seen, truth) <= _SMALL_NRMSE


def _is_widespread(array: DumpedArray) -> bool:
    wrong, live = array.wrong_values, array.tolerance.live
    if is_float(array.reference.dtype):
        wrong = wrong | (abs(array.deviation.errors) > SPAN_LIMIT)
    for axis, size in enumerate(wrong.shape):
        others = tuple(other for other in range(wrong.ndim) if other != axis)
        starts = np.unique(np.arange(_PARTS) * size // _PARTS)
        hit, held = (np.add.reduceat(x.sum(others), starts) for x in (wrong, live))
        shares = hit[held > 0] / held[held > 0]
        if 2 * (shares > shares.max(initial=0) / _UNEVEN).sum() <= len(shares):
            return False
    return True


def _narrow_types(wrong: Sequence[DumpedArray]) -> list[np.dtype[Any]]:
    """Those that the call uses, or else both, the more precise first."""
    arrays = [*jax.tree.leaves(dict(wrong[0].runs.guide.inputs)), *(a.stored for a in wrong)]
    used = {x.dtype for x in arrays if hasattr(x, "dtype")}
    both = sorted(map(np.dtype, NARROW_TYPES), key=lambda dtype: float(float_info(dtype).eps))
    return [dtype for dtype in both if dtype in used] or both


def _truncation(array: DumpedArray) -> Cause | None:
    tolerance, seen = array.tolerance, array.values
    if array.dtype.itemsize != 2:
        return None
    restored = seen + np.sign(seen) * ulp(seen, array.dtype) / 2 * (seen != tolerance.truth)
    if tolerance.deviation(restored).scores.max() > 1:
        return None
    if (factor := common_factor(array)) is not None:
        left = (
            tolerance.errors(x, tolerance.truth, tolerance.sigma) for x in (restored, seen / factor)
        )
        if np.diff([np.linalg.norm(x) for x in left]) < 0:
            return None
    return Cause("truncating_cast", f"the cast to {array.dtype} rounds towards zero", True)


def _goes_one_way(errors: Values, counted: Values) -> bool:
    kept = errors[counted]
    return bool(abs(kept.mean()) > _ONE_WAY * np.sqrt(np.mean(kept**2)))


def _narrow(wrong: Sequence[DumpedArray], dtype: np.dtype[Any]) -> Cause | None:
    """For a `Kernel`, whose operations cannot be followed, only the errors' size can tell."""
    for array in wrong:
        tolerance = array.tolerance
        truth = np.where(tolerance.numbers, tolerance.truth, 0)
        sigma = float(float_info(dtype).eps) * np.sqrt(span_means(truth**2)) + tolerance.sigma
        errors = tolerance.errors(array.values, tolerance.truth, sigma)
        if span_means(errors**2).max() > _EPSILONS**2 or _goes_one_way(errors, tolerance.live):
            return None
    return Cause(None, f"its errors are of the size that {dtype} intermediates make", True)


def _narrow_steps(wrong: Sequence[FunctionArray], dtype: np.dtype[Any]) -> Cause | None:
    """Whether the dump would be right if every operation, or every sum too, had this type."""
    # Running sums in bfloat16 err so much that they would excuse most real bugs.
    kinds = {"intermediates": False} | ({"running sums": True} if dtype == np.float16 else {})
    for what, accumulates in kinds.items():
        noise = AS_WRITTEN.narrowed_to(dtype)._replace(accumulates=accumulates)
        found = ((a, a.tolerance_under(noise).deviation(a.values)) for a in wrong)
        if all(
            x.scores.max() <= 1 and not _goes_one_way(x.errors, a.tolerance.live) for a, x in found
        ):
            text = f"its errors are of the size that {dtype} {what} make"
            return Cause(None, text, True, _excused(wrong, noise))
    return None


def _narrow_site(wrong: Sequence[FunctionArray], dtype: np.dtype[Any]) -> Cause | None:
    """The one operation whose result, rounded to this type, reproduces the dump."""
    runs = wrong[0].runs

    def as_dumped(array: DumpedArray, results: dict[str, Values]) -> Values:
        values = widen(array.rows(results[array.name]))
        return round_to(values, array.stored.dtype)

    def apart(results: dict[str, Values]) -> float:
        return sum(distance(a, as_dumped(a, results)) for a in wrong)

    most = LEFT_OVER * apart(runs.of("truth"))
    # The last come first, since an operation that changes nothing repeats its operand's rounding.
    for site in range(len(runs.function.sites))[::-1][:_MOST_SITES]:
        for truncates in (False, True):
            noise = EXACTLY.narrowed_to(dtype)._replace(site=site, truncates=truncates)
            if apart(results := runs.under(noise)) >= most:
                continue
            for array in wrong:
                wide = array.tolerance_under(AS_WRITTEN.narrowed_to(dtype))
                centre = wide.in_range(as_dumped(array, results))
                if abs(wide.errors(array.values, centre, wide.sigma)).max() > VALUE_LIMIT:
                    return None
            how = "truncated" if truncates else "rounded"
            text = f"{runs.function.sites[site]} is {how} to {dtype}"
            return Cause(
                "narrow_intermediate", text, True, _excused(wrong, AS_WRITTEN.narrowed_to(dtype))
            )
    return None


def _excused(wrong: Sequence[FunctionArray], noise: Noise) -> bool:
    """Whether the errors are harmless. If so, the arrays are judged under `noise` from now on."""
    if not all(map(_is_harmless, wrong)):
        return False
    for array in wrong:
        array.tolerance = array.tolerance_under(noise)
        array.deviation = array.tolerance.deviation(array.values)
    return True


def _is_harmless(array: DumpedArray) -> bool:
    """Whether the errors are unbiased, and about as large as those that their row has anyway."""
    tolerance = array.tolerance
    if not is_float(array.reference.dtype):
        return False
    usual = np.sqrt(span_means(np.where(tolerance.numbers, tolerance.sigma, 0) ** 2))
    errors = tolerance.errors(array.values, tolerance.truth, usual)
    classes = by_size(tolerance.truth)
    counts = np.maximum(classes.sums(tolerance.numbers), 1)
    rms = np.sqrt(classes.sums(errors**2) / counts)
    is_biased = abs(classes.sums(errors)) / counts > rms * (_ONE_WAY / 2 + 4 / np.sqrt(counts))
    by_span = np.sqrt(span_means(errors**2))
    is_near = np.sqrt(np.mean(by_span**2)) <= SPAN_LIMIT and by_span.max() <= 2 * SPAN_LIMIT
    return bool(is_near and not is_biased.any())
