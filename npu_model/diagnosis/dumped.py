"""`DumpedArray`: one array of a dump, how wrong it is, and where its wrong values lie."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from npu_model.compare.metrics import float_info, is_float, other_bits, round_to, same_value, widen
from npu_model.diagnosis.runs import Runs, in_common_type
from npu_model.diagnosis.tolerance import (
    GAIN_LIMIT,
    SPAN_LIMIT,
    STAGE_MARGIN,
    VALUE_LIMIT,
    Deviation,
    Sample,
    Tolerance,
    is_beyond_order,
    per_value,
    span_maxima,
    span_sums,
)
from npu_model.kernel import FunctionKernel, Kernel, named_outputs
from npu_model.kernel.guide import Values
from npu_model.numerics.guarded import NARROW_TYPES

# An alternative's errors do not excuse a dump that has the reference's bits in this share of the
# spans where the alternative differs from the reference, if there are this many such spans.
_SAME_SHARE, _LEAST_SPANS = 0.75, 8
_RANGES_SHOWN = 6


@dataclasses.dataclass(eq=False)
class DumpedArray:
    """An observed array.

    Attributes:
        name: The output or intermediate that it is.
        stored: Its values, in the reference's shape.
        judged: False where it was not dumped, or the kernel writes nothing.
        resolution: How far its values may be from the kernel's, as when printed in decimal.
        runs: The correct implementations.
    """

    name: str
    stored: Values
    judged: Values
    resolution: float
    runs: Runs

    def rows(self, x: Values) -> Values:
        return np.ascontiguousarray(self.runs.guide.as_rows(self.name, np.asarray(x)))

    def wide_rows(self, x: Values) -> Values:
        """Another implementation's values, as if it had stored them in the dump's type."""
        if float_info(self.dtype).nmant < float_info(_float_type(x)).nmant:
            return round_to(widen(self.rows(x)), self.dtype)
        return widen(self.rows(x))

    @property
    def reference(self) -> Values:
        return self.runs.reference[self.name]

    @functools.cached_property
    def values(self) -> Values:
        return widen(self.rows(self.stored))

    @functools.cached_property
    def differing(self) -> int:
        return int((other_bits(self.stored, self.reference) & self.judged).sum())

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The coarser of the dump's type and the one that the reference rounds to."""
        types = [_float_type(self.stored), _float_type(self.reference)]
        if self.name in self.runs.kernel.outputs and types[1] == np.float32:
            # A reference may hand back 16-bit values in fp32.
            values, truth = widen(self.reference), self.runs.of("truth")[self.name]
            for narrow in NARROW_TYPES:
                fits = same_value(round_to(values, narrow), values).all()
                if fits and (abs(values - truth) > 2.0**-16 * abs(truth)).mean() > 0.25:
                    types.append(narrow)
        return min(types, key=lambda dtype: float_info(dtype).nmant)

    @functools.cached_property
    def own_tolerance(self) -> Tolerance:
        """The tolerance that follows from the errors of the reference alone."""
        own = self._samples("reference")
        margin = 1.0 if self.name in self.runs.kernel.outputs else STAGE_MARGIN
        bare = Tolerance(own[0], self.dtype, self.rows(self.judged), margin)
        units = self.runs.guide.unit_ulps * 2.0**-23 * np.nan_to_num(abs(bare.truth))
        return bare.widened(own, self.resolution + units)

    @functools.cached_property
    def own_deviation(self) -> Deviation:
        return self.own_tolerance.deviation(self.values, self._saturated)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        """`own_tolerance`, widened by the errors of each alternative that the dump could be."""
        tolerance, runs = self.own_tolerance, self.runs
        score = self.own_deviation.scores.max()
        if score > runs.guide.conclusive_score and self.name in runs.kernel.outputs:
            return tolerance
        theirs = (self.wide_rows(runs.of(source)[self.name]) for source in self._others())
        if is_beyond_order(self.values, tolerance, theirs):
            return dataclasses.replace(tolerance, allowance=self.resolution)
        if score <= 1:
            return tolerance
        any_order = runs.guide.order_allowance(self.name, runs.of("truth")[self.name])
        allowance = 0.0 if any_order is None else self.rows(any_order) + tolerance.allowance
        for source in filter(self._could_be_like, self._others()):
            tolerance = tolerance.widened(self._samples(source), allowance)
        return tolerance

    @functools.cached_property
    def deviation(self) -> Deviation:
        if self.tolerance is self.own_tolerance:
            return self.own_deviation
        return self.tolerance.deviation(self.values, self._saturated)

    @property
    def is_wrong(self) -> bool:
        return bool(self.differing and self.deviation.scores.max() > 1)

    @property
    def wrong_values(self) -> Values:
        """In the layout of rows, the values that stand out in the wrong spans."""
        return _standing_out(self.deviation.errors, self.deviation.scores > 1)

    def is_wrong_by_own_error(self) -> bool:
        """Judges by `own_tolerance` from now on, and returns whether the array is wrong."""
        self.tolerance, self.deviation = self.own_tolerance, self.own_deviation
        return self.is_wrong

    @functools.cached_property
    def _truths(self) -> list[tuple[Values, Values | float]]:
        found = []
        for sample in range(len(self.runs.inputs)):
            truth = widen(self.runs.of("truth", sample)[self.name])
            weights = self.runs.guide.weights(self.name, truth, self.dtype)
            found.append((self.rows(truth), 1.0 if weights is None else self.rows(weights)))
        return found

    def _samples(self, source: str) -> list[Sample]:
        return [
            Sample(self.wide_rows(self.runs.of(source, sample)[self.name]), *truth)
            for sample, truth in enumerate(self._truths)
        ]

    @functools.cached_property
    def _saturated(self) -> Values | bool:
        """Where the dump has the number that a saturating chip gives in place of NaN."""
        if not (np.isnan(self.own_tolerance.reference) & np.isfinite(self.values)).any():
            return False
        return np.isclose(self.values, self.wide_rows(self.runs.of("saturating")[self.name]), 0.02)

    def _others(self) -> Iterator[str]:
        """The alternatives and variations that give this array, each run when it is reached."""
        for source in (*self.runs.alternatives, *self.runs.variations):
            theirs = self.runs.of(source).get(self.name)
            if theirs is not None and theirs.shape == self.stored.shape:
                yield source

    def _could_be_like(self, source: str) -> bool:
        """False if the dump has the reference's bits where this implementation has other ones."""
        theirs, own, live = (
            self.runs.of(source)[self.name],
            self.own_tolerance.own.values,
            self.own_tolerance.live,
        )
        moved = ~same_value(self.wide_rows(theirs), own) & live
        distinguishing = span_sums(moved) > 0
        same = span_sums(moved & (self.values != own))[distinguishing] == 0
        return len(same) < _LEAST_SPANS or same.mean() < _SAME_SHARE


def _float_type(x: Values) -> np.dtype[Any]:
    return x.dtype if is_float(x.dtype) else np.dtype(np.float64)


def _is_tree_of_arrays(observed: Any) -> bool:
    """Whether it holds several results, and is not one array written as lists of numbers."""
    if not isinstance(observed, list | tuple):
        return False
    return all(hasattr(x, "dtype") for x in jax.tree.leaves(observed))


def by_name(kernel: Kernel, observed: Any) -> dict[str, Any]:
    """A mapping as it is, a tuple as all outputs, and one array as the main output."""
    if isinstance(observed, Mapping):
        if isinstance(kernel, FunctionKernel) and len(observed) == len(kernel.outputs) == 1:
            return dict(zip(kernel.outputs, observed.values(), strict=True))
        return {name: x for name, x in observed.items() if x is not None}
    if isinstance(kernel, FunctionKernel) and _is_tree_of_arrays(observed):
        observed = tuple(jax.tree.leaves(observed))
    if isinstance(observed, tuple):
        return by_name(kernel, named_outputs(kernel, observed))
    return {kernel.outputs[0]: observed}


def checked_dump(name: str, value: Any, runs: Runs) -> tuple[Values, Values]:
    """An observed array in the reference's shape, and which of its values are judged."""
    reference = runs.reference[name]
    stored = _in_shape(name, _floats(name, value, reference.dtype), reference.shape)
    judged = np.ones(reference.shape, bool)
    if np.ma.is_masked(value):
        judged &= ~np.ma.getmaskarray(value).reshape(reference.shape)
    if (unwritten := runs.guide.unwritten(name)) is not None:
        judged &= ~unwritten
    return stored, judged


def _floats(name: str, value: Any, own: np.dtype[Any]) -> Values:
    try:
        array = in_common_type(np.asarray(value))
    except (TypeError, ValueError):
        raise TypeError(
            f"observed[{name!r}] must be an array; got a {type(value).__name__}"
        ) from None
    if is_float(array.dtype):
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if not is_float(own) and array.dtype.kind in "iub":
        return array
    advice = (
        f"; if these are its bits, use .view('{own}')" if array.itemsize == own.itemsize else ""
    )
    raise TypeError(
        f"observed[{name!r}] must hold floats, such as {own}; got {array.dtype}{advice}"
    )


def _in_shape(name: str, array: Values, shape: tuple[int, ...]) -> Values:
    """Takes a flat array, and ignores axes of length 1. Another reshape could hide a transpose."""
    long_axes, own_long_axes = ([n for n in sizes if n != 1] for sizes in (array.shape, shape))
    if long_axes == own_long_axes or long_axes == [np.prod(shape)]:
        return array.reshape(shape)
    advice = ", which looks transposed" if sorted(long_axes) == sorted(own_long_axes) else ""
    if 0 < array.size < np.prod(shape):
        advice = (
            "; to give only a part, mask the rest (numpy.ma), or name one chunk of the delta rule "
            "as in chunk0_head0_T"
        )
    raise ValueError(f"observed[{name!r}] must have shape {shape}; got {array.shape}{advice}")


def flat_indices(array: DumpedArray) -> Values:
    """For each value in the layout of rows, its index in the flattened array."""
    return array.rows(np.arange(array.stored.size).reshape(array.stored.shape))


def labels_at(array: DumpedArray, flat: Values) -> dict[str, Values]:
    index = np.unravel_index(flat, array.stored.shape) if array.stored.shape else ()
    return array.runs.guide.locate(array.name, index)


def wrong_indices(array: DumpedArray, spans: Values) -> Values:
    """The flat indices, ascending, of the values that stand out in the wrong `spans`."""
    return np.sort(flat_indices(array)[_standing_out(array.deviation.errors, spans)])


def _standing_out(errors: Values, spans: Values) -> Values:
    errors = abs(errors)
    worst = span_maxima(errors)
    least = np.where(
        worst > VALUE_LIMIT, VALUE_LIMIT, np.where(worst > SPAN_LIMIT, SPAN_LIMIT, GAIN_LIMIT)
    )
    least = np.where(spans, np.minimum(least, worst), np.inf)
    marked: Values = errors >= per_value(least, errors.shape[2])
    return marked


def place_of(array: DumpedArray, flat: int) -> dict[str, Any]:
    labels = labels_at(array, np.array([flat]))
    return {
        "array": array.name,
        "index": tuple(map(int, np.unravel_index(flat, array.stored.shape))),
        **{label: int(values[0]) for label, values in labels.items()},
    }


def extent_of(array: DumpedArray, flat: Values) -> dict[str, str]:
    return {label: as_ranges(values) for label, values in labels_at(array, flat).items()}


def as_ranges(numbers: Values) -> str:
    """The distinct numbers, briefly.

    Example:
        >>> as_ranges(np.array([7, 0, 1, 2, 2]))
        '0-2, 7'
    """
    distinct = np.flatnonzero(np.bincount(numbers))
    groups = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    ranges = [f"{g[0]}-{g[-1]}" if len(g) > 1 else f"{g[0]}" for g in groups[:_RANGES_SHOWN]]
    if len(groups) > _RANGES_SHOWN:
        ranges.append(f"... {distinct[-1]} ({len(distinct):,} in all)")
    return ", ".join(ranges)
