"""Assertions over arrays and pytrees of them. They run on the host, so not under jit.

`assert_within_rounding` judges an output by the error that one run of a trusted implementation
makes on the same input. `diagnose` asks the same question, but it can run the kernel, so it samples
each value's error many times. Here there is one sample: the error to expect comes from a model of
how sums and quotients err, and the limits are wider, above all on a row's bias.
"""

import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import (
    Floats,
    Values,
    as_arrays,
    index_of,
    is_float,
    other_bits,
    round_to,
    same_value,
    ulp,
    widen,
)

# Fewer values than this say too little about a row's error, so short rows are joined.
_SHORTEST_ROW = 32
# The largest of many rounding errors is several times their rms, and varies from run to run.
_PEAK_TO_RMS, _PEAK_MARGIN = 4, 1.5
# A row that cancels down to 1/16 of the usual size still has the usual absolute error.
_CANCELLATION = 16
# Rounding to 16 bits hides the error of an fp32 sum, except in values that cancel to nearly zero.
# This is that error for about 10,000 terms added in turn: 2^-24 sqrt(terms) / 3, of the row's rms.
_HIDDEN_SUM_ERROR = 2.0**-19
# A mean must be this many standard errors from zero to count as a bias.
_STANDARD_ERRORS = 6


def assert_bit_equal(actual: Any, expected: Any) -> None:
    """Checks that two pytrees have the same structure, shapes, types and bits.

    Zeros of different signs differ. All NaNs are equal, since chips differ in their payloads.

    Raises:
        AssertionError: Names each leaf that differs, with its first such element.

    Example:
        >>> assert_bit_equal({"y": [0.0, 1.0]}, {"y": [0.0, 1.0]})
    """
    __tracebackhide__ = True
    failures = []
    for name, (a, e) in _leaves(actual=actual, expected=expected):
        if a.dtype.name != e.dtype.name:
            failures.append(f"{name} is {a.dtype}; expected {e.dtype}")
        elif (differs := other_bits(a, e)).any():
            at = index_of(differs.argmax(), a.shape)
            failures.append(
                f"{name} differs in {differs.sum():,} of {a.size:,} values, first at {list(at)}: "
                f"{_value(a, at)}; expected {_value(e, at)}"
            )
    if failures:
        raise AssertionError("\n".join(failures))


def assert_within_rounding(
    kernel_output: Any, reference_output: Any, golden: Any, *, factor: float = 4.0
) -> None:
    """Checks that a kernel errs no more than `factor` times as much as a trusted one does.

    No tolerance is given by hand: it is the reference's own error against the golden, row by
    row, and at least that of rounding once to its type. So one wrong row fails, as does a bias of
    under an ulp. NaN and infinity must be where the reference or the golden has them. Integers
    must equal the reference's.

    Args:
        kernel_output: An array or a pytree from the implementation under test.
        reference_output: The same from a correct implementation in the same precision.
        golden: The same in a wider type, such as a kernel's float64 definition.
        factor: The largest ratio of errors that counts as rounding; at least 1.

    Raises:
        AssertionError: Names each leaf that fails, with its worst element.

    Example:
        >>> import numpy as np
        >>> golden = np.linspace(1, 2, 64)
        >>> reference = golden.astype(np.float16)
        >>> assert_within_rounding(np.float16(np.float32(golden)), reference, golden)
    """
    __tracebackhide__ = True
    if not (isinstance(factor, numbers.Real) and 1 <= float(factor) < math.inf):
        raise ValueError(f"factor must be a finite number of at least 1; got {factor!r}")
    failures = []
    trees = {"kernel_output": kernel_output, "reference_output": reference_output}
    for name, (a, r, g) in _leaves(**trees, golden=golden):
        if is_float(r.dtype):
            violation = _find_violation(a, r, g, factor)
        else:
            differs = a != r
            violation = (
                _Violation("integers differ", int(differs.argmax())) if differs.any() else None
            )
        if violation:
            at = index_of(violation.at, a.shape)
            failures.append(
                f"{name} is not within rounding: {violation.what}. At {list(at)} it is "
                f"{_value(a, at)}, the reference {_value(r, at)} and the golden {_value(g, at)}"
            )
    if failures:
        raise AssertionError("\n".join(failures))


def _leaves(**trees: Any) -> Iterator[tuple[str, list[Values]]]:
    """Matching leaves as host arrays, each under the first tree's name and its path."""
    import jax  # Imported late, so that comparing two files does not load jax.

    first = next(iter(trees))
    flat: dict[str, Any] = {name: jax.tree.flatten_with_path(tree) for name, tree in trees.items()}
    for name, (_, structure) in flat.items():
        if structure != flat[first][1]:
            raise AssertionError(
                f"{first} and {name} must have one structure; got {flat[first][1]} and {structure}"
            )
    if not flat[first][0]:
        raise ValueError(f"{first} holds no arrays to compare; got {trees[first]!r}")
    for entries in zip(*(leaves for leaves, _ in flat.values()), strict=True):
        path = jax.tree_util.keystr(entries[0][0])
        named = {name + path: leaf for name, (_, leaf) in zip(trees, entries, strict=True)}
        if any(isinstance(leaf, jax.core.Tracer) for leaf in named.values()):
            raise TypeError(f"{first + path} is being traced; assert outside jit, vmap and grad")
        try:
            arrays = as_arrays(**named)
        except ValueError as error:
            raise AssertionError(str(error)) from None
        yield first + path, arrays


def _value(array: Values, at: tuple[int, ...]) -> str:
    return repr(array[at].item())


class _Violation(NamedTuple):
    """What is wrong, and the flat index of the value that shows it best."""

    what: str
    at: int


def _find_violation(
    actual: Values, reference: Values, golden: Values, factor: float
) -> _Violation | None:
    """The first sign that `actual` errs by more than `factor` times what `reference` does."""
    if actual.size == 0:
        return None
    width = _row_width(actual.shape)
    a, r, g = (widen(array).reshape(-1, width) for array in (actual, reference, golden))
    finite = np.isfinite(a) & np.isfinite(r) & np.isfinite(g)
    right = same_value(a, r) | same_value(a, round_to(g, reference.dtype))
    # Where only the reference overflows, a finite value is still judged against the golden.
    judged = np.isfinite(a) & np.isfinite(g) & (finite | ~right)
    if (wrong := ~judged & ~right).any():
        return _Violation(
            f"NaN or infinity disagrees in {wrong.sum():,} values", int(wrong.argmax())
        )
    with np.errstate(all="ignore"):
        error, own = np.where(judged, a - g, 0), np.where(finite, r - g, 0)
        g = np.where(judged, g, 0)
        gap = ulp(g, reference.dtype)
        inner = _inner_error(_beyond_rounding(own, gap), g, reference.dtype.itemsize)
        unit = np.hypot(inner, gap / math.sqrt(12))
        peak = max(_PEAK_TO_RMS, _PEAK_MARGIN * float((abs(own) / unit).max()))
        # So that the reference passes its own test, however uneven its errors are.
        unit = np.maximum(unit, abs(own) / min(factor, 2))
        outward = np.sign(g) * _beyond_rounding(error, gap) / unit
        ratios = abs(error) / unit
        return _too_large(ratios, factor, factor * peak) or _biased(outward, factor * inner / unit)


def _row_width(shape: tuple[int, ...]) -> int:
    width = 1
    for size in reversed(shape):
        if width < _SHORTEST_ROW:
            width *= size
    return width


def _rms(values: Floats, axis: int | None = 1) -> Floats:
    return np.asarray(np.sqrt(np.square(values).mean(axis, keepdims=True)))


def _beyond_rounding(error: Floats, gap: Floats) -> Floats:
    """The part of an error that the last rounding cannot have made."""
    return np.asarray(np.sign(error) * np.maximum(abs(error) - gap / 2, 0))


def _inner_error(own: Floats, golden: Floats, itemsize: int) -> Floats:
    """The rms error to expect at each value before its last rounding.

    Sums err in proportion to their row, and quotients in proportion to themselves. The reference
    may be lucky in one row, so the typical row counts too.
    """
    working_precision = 2.0**-52 if itemsize == 8 else 2.0**-23
    relative = max(
        np.nan_to_num(_rms(own, None) / _rms(golden, None), posinf=0).item(), working_precision
    )
    rows, sizes = _rms(own), _rms(golden)
    typical = np.minimum(np.median(rows), _CANCELLATION * relative * sizes)
    if itemsize <= 2:
        typical = np.maximum(typical, _HIDDEN_SUM_ERROR * sizes)
    return np.asarray(np.maximum(np.maximum(rows, typical), relative * abs(golden)))


def _too_large(ratios: Floats, factor: float, limit: float) -> _Violation | None:
    rows = _rms(ratios)[:, 0]
    if rows.max() > factor:
        return _Violation(
            f"{(rows > factor).sum():,} of {len(rows):,} rows of {ratios.shape[1]:,} values err by "
            f"up to {rows.max():.3g} times the reference's error (limit {factor:g})",
            _worst_in_row(ratios, int(rows.argmax())),
        )
    if (over := ratios > limit).any():
        return _Violation(
            f"{over.sum():,} values err by up to {ratios.max():.3g} times the reference's rms "
            f"error there (limit {limit:.3g})",
            int(ratios.argmax()),
        )
    return None


def _biased(scaled: Floats, allowed: Floats) -> _Violation | None:
    """Finds values that are all a little too large or too small, as after a dropped term."""
    for width in dict.fromkeys((scaled.size, scaled.shape[1])):
        values = scaled.reshape(-1, width)
        means = values.mean(1)
        chance = _STANDARD_ERRORS * _rms(values)[:, 0] / math.sqrt(width)
        over = abs(means) - chance - allowed.reshape(-1, width).mean(1)
        if over[row := int(over.argmax())] > 0:
            size = "large" if means[row] > 0 else "small"
            return _Violation(
                f"{width:,} values in a row are too {size} on average, by more than rounding and "
                "the reference's error explain",
                _worst_in_row(abs(values), row),
            )
    return None


def _worst_in_row(values: Floats, row: int) -> int:
    return row * int(values.shape[1]) + int(values[row].argmax())
