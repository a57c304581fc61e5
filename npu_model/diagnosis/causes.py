"""Explains a wrong dump: its first wrong stage, the faults that reproduce it, and other hints."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import float_info, nrmse, same_value, widen
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.diagnosis.runs import Results, Runs
from npu_model.diagnosis.tolerance import per_value, span_maxima
from npu_model.dumps.forms import Form, arrange, fits
from npu_model.kernel import named_outputs
from npu_model.kernel.guide import Values
from npu_model.numerics.guarded import NARROW_TYPES

# A fault fits if it leaves at most this share of the dump's distance from the reference.
LEFT_OVER = 0.15
# The dump and a fault's values are both rounded, so the limit between them is this much wider.
_FIT_LIMIT = 1.5
# Values this many times too large get a wider tolerance.
_AMPLIFIED = 4
# Values this many times too large are garbage, whose digits depend on every rounding.
_GARBAGE = 1000
_MAX_ERROR = 1e6
# As nrmse: a dump that is read wrongly is at least this far off, and a right bf16 one this near.
_FAR, _NEAR = 0.1, 0.02


class Match(NamedTuple):
    """A fault that reproduces a dump, and the share of the dump's distance that it leaves."""

    left_over: float
    name: str


class Matches(NamedTuple):
    """The faults that reproduce all outputs, and those that reproduce each one. Closest first."""

    of_all: list[Match]
    of_one: dict[str, list[Match]]


def distance(array: DumpedArray, other: Values) -> float:
    """The distance from the dump, in expected errors. Large ones are damped, so none dominates."""
    tolerance = array.tolerance
    with np.errstate(all="ignore"):
        units = np.fmin(abs(array.values - other) / tolerance.sigma, _MAX_ERROR)
    apart = tolerance.judged & ~same_value(array.values, other)
    apart &= np.isfinite(array.values) | np.isfinite(other)
    return float(np.log1p(np.square(units[apart] / 4)).sum())


def unexplained(array: DumpedArray, predicted: Values) -> Values:
    """The spans in which `predicted` does not account for the dump, to within rounding."""
    tolerance, columns = array.tolerance, predicted.shape[2]

    def peaks(x: Values) -> Values:
        magnitudes = np.where(np.isfinite(x), abs(x), np.inf)
        return span_maxima(np.where(tolerance.judged, magnitudes, 0))

    right = peaks(np.nan_to_num(tolerance.reference)) + span_maxima(tolerance.sigma)
    gain, seen = peaks(predicted) / right, peaks(array.values) / right
    centre = tolerance.in_range(predicted)
    finite = np.isfinite(predicted)
    finite_gain = per_value(span_maxima(np.where(finite, abs(centre), 0)) / right, columns)
    sigma = tolerance.sigma * np.maximum(finite_gain, 1) * np.where(finite_gain > _AMPLIFIED, 4, 1)
    sigma = np.fmax(sigma, tolerance.rounding_of(centre) * tolerance.margin)
    errors = tolerance.errors(array.values, centre, sigma)
    both_lost = ~finite & ~np.isfinite(array.values)
    disputed = ~tolerance.numbers & tolerance.judged & (finite != np.isfinite(array.values))
    errors = np.where(disputed, _MAX_ERROR, np.where(both_lost, 0, errors))
    wrong: Values = (tolerance.scores(errors) > _FIT_LIMIT) & ~(
        (gain > _GARBAGE) & (seen > _GARBAGE)
    )
    return wrong


def _remaining(array: DumpedArray, predicted: Values, most: float) -> float:
    """The dump's distance from `predicted`; inf if it is over `most`, or a span is unexplained."""
    if predicted.shape != array.stored.shape:
        return math.inf
    rows = array.wide_rows(predicted)
    left = distance(array, rows)
    return math.inf if left > most or unexplained(array, rows).any() else left


def matching_faults(
    runs: Runs, outputs: Sequence[DumpedArray], advance: Callable[[float], None]
) -> Matches:
    """Tries each of the kernel's known faults on these outputs."""
    guide, faults = runs.guide, runs.kernel.faults
    if not faults:
        return Matches([], {})
    rights = [runs.reference]
    if guide.trial_arithmetic() != guide.arithmetic:
        rights.append(runs.of("trial"))
    distances = ([distance(a, a.wide_rows(right[a.name])) for a in outputs] for right in rights)
    before = min(distances, key=sum)
    most, found = LEFT_OVER * sum(before), Matches([], {})
    for name in faults:
        if most and not _same_bytes(predicted := runs.of_fault(name), rights[-1]):
            after = [_remaining(a, predicted[a.name], most) for a in outputs]
            if sum(after) < most:
                found.of_all.append(Match(sum(after) / sum(before), name))
            for array, was, now in zip(outputs, before, after, strict=True):
                if now < LEFT_OVER * was:
                    found.of_one.setdefault(array.name, []).append(Match(now / was, name))
        advance(1)
    for matches in (found.of_all, *found.of_one.values()):
        matches.sort(key=lambda match: match.left_over)
    return found


def _same_bytes(some: Results, others: Results) -> bool:
    return all(x.tobytes() == others[name].tobytes() for name, x in some.items())


def matching_alternative(runs: Runs, outputs: Sequence[DumpedArray]) -> str | None:
    """The other correct implementation that has the dump's bits, if there is one."""

    def same(array: DumpedArray, theirs: Results) -> bool:
        if array.name not in theirs:
            return False
        return bool(same_value(widen(array.stored), widen(theirs[array.name]))[array.judged].all())

    return next(
        (source for source in runs.alternatives if all(same(a, runs.of(source)) for a in outputs)),
        None,
    )


def first_wrong(runs: Runs, wrong: Sequence[DumpedArray]) -> tuple[DumpedArray, Values]:
    """The first array that is wrong even when computed from the dump's own intermediates.

    The order of the stages cannot tell alone, since a late stage may feed the next round of a loop.

    Returns:
        That array, and the spans in which it goes wrong.
    """
    given = {a.name: _as_given(a) for a in wrong if a.name in runs.stages}
    for array, spoiled in _own_errors(runs, wrong, given):
        if spoiled.any():
            return array, spoiled
    return wrong[0], wrong[0].deviation.scores > 1


def _own_errors(
    runs: Runs, wrong: Sequence[DumpedArray], given: Mapping[str, Values]
) -> Iterator[tuple[DumpedArray, Values]]:
    guide = runs.guide
    for array in wrong:
        spoiled = array.deviation.scores > 1
        others = {n: x for n, x in given.items() if guide.feeds(n, array.name, runs.kernel.stages)}
        if others and array.name in runs.kernel.stages:
            arithmetic = guide.trial_arithmetic()
            again = runs.run_stages(guide.inputs, [array.name], others, arithmetic=arithmetic)
            spoiled &= unexplained(array, array.wide_rows(again[array.name]))
        yield array, spoiled


def _as_given(array: DumpedArray) -> Values:
    """The dump, with the reference's values where it has none, or cannot tell them from its own."""
    right = array.reference
    with np.errstate(all="ignore"):
        unknown = ~array.judged | (abs(widen(array.stored) - right) <= array.resolution)
        return np.where(unknown, right, array.stored.astype(right.dtype))


def _other_type(x: Values) -> Values | None:
    others = [narrow for narrow in NARROW_TYPES if narrow != x.dtype]
    return x.view(others[0]) if len(others) == 1 else None


def _from_nz(x: Values) -> Values | None:
    if x.ndim < 2 or not fits(x.size, form := Form(shape=x.shape, layout="NZ"), x.itemsize):
        return None
    return arrange(x.ravel(), form)


def _transposed(x: Values) -> Values | None:
    return x.reshape(x.mT.shape).mT if x.ndim > 1 else None


# Faults in reading a dump, which make any kernel's right results look wrong. Each has a description
# and a function that reads the same bytes rightly, or gives None if the array rules the fault out.
_READING_FAULTS: Mapping[str, tuple[str, Callable[[Values], Values | None]]] = {
    "dump_type_misread": (
        "the dump holds bfloat16 and is read as float16, or the reverse; give its type, as in "
        "--array NAME=FILE:bf16",
        _other_type,
    ),
    "dump_in_nz": (
        "the dump is in the NZ layout and is read as rows; read it as --array NAME=FILE:NZ",
        _from_nz,
    ),
    "dump_transposed": (
        "the dump has its last two axes swapped; transpose it, or store it as the reference does",
        _transposed,
    ),
}


def reading_fault(wrong: Sequence[DumpedArray], stage: str) -> dict[str, str]:
    """The fields of a diagnosis for a fault in reading these arrays, if one explains them all."""

    def is_right_as(array: DumpedArray, stored: Values | None) -> bool:
        # Most readings are far off, which is quicker to see than that they are wrong.
        if stored is None or _nrmse(array, stored, array.reference) > _FAR:
            return False
        return not dataclasses.replace(array, stored=stored).is_wrong

    for name, (description, reread) in _READING_FAULTS.items():
        if all(is_right_as(array, reread(array.stored)) for array in wrong):
            return {"fault": name, "explanation": description, "stage": stage}
    if not _all_types_are_swapped(wrong):
        return {}
    return {
        "fault": "all_types_misread",
        "explanation": "the inputs and the dump hold bfloat16 and are read as float16, or the "
        "reverse; give each one's type, as in --array NAME=FILE:bf16",
    }


def _all_types_are_swapped(wrong: Sequence[DumpedArray]) -> bool:
    """Whether the outputs fit the inputs once both are read as the other 16-bit type."""
    runs = wrong[0].runs
    outputs = [a for a in wrong if a.name in runs.kernel.outputs]
    if not outputs or any(
        a.stored.itemsize != 2 or _nrmse(a, a.stored, a.reference) < _FAR for a in outputs
    ):
        return False

    def reread(x: Any) -> Any:
        other = _other_type(np.asarray(x)) if hasattr(x, "dtype") else None
        return x if other is None else other

    inputs = {name: reread(x) for name, x in runs.guide.inputs.items()}
    if all(inputs[name] is x for name, x in runs.guide.inputs.items()):
        return False
    try:
        truth = named_outputs(runs.kernel, runs.kernel.definition(**inputs))
    except (TypeError, ValueError):
        return False  # the kernel does not take that type
    return all(_nrmse(a, reread(a.stored), truth[a.name]) < _NEAR for a in outputs)


def _nrmse(array: DumpedArray, values: Values, expected: Any) -> float:
    return nrmse(values[array.judged], np.asarray(expected)[array.judged])


def notes_on_a_named_fault(outputs: Sequence[DumpedArray]) -> Iterator[str]:
    values = (a.values[a.own_tolerance.judged] for a in outputs)
    if not any(x[np.isfinite(x)].any() for x in values):
        yield "The outputs hold only NaN or 0, as if never written: the fault may be another."


def notes_on_an_unknown_fault(wrong: Sequence[DumpedArray], matches: Matches) -> Iterator[str]:
    for array in wrong:
        if factor := common_factor(array):
            yield f"All of {array.name} is the reference's times {_factor_text(array, factor)}."
        elif array.name in matches.of_one:
            name = matches.of_one[array.name][0].name
            description = array.runs.kernel.faults[name].description
            yield f"Taken alone, {array.name} fits {name}: {description}."


def notes_on_overflow(arrays: Sequence[DumpedArray]) -> Iterator[str]:
    for a in arrays:
        truth = a.runs.of("truth")[a.name]
        if lost := int((a.judged & ~np.isfinite(a.reference) & np.isfinite(truth)).sum()):
            yield f"The reference itself overflows in {lost:,} values of {a.name}."


def notes_on_resolution(arrays: Sequence[DumpedArray]) -> Iterator[str]:
    for a in arrays:
        if a.resolution and a.differing:
            yield (
                f"{a.name} is known only to within {a.resolution:g}, as when printed in decimal. "
                "That shows in its bits and its nrmse, and is left out of its score."
            )


def common_factor(array: DumpedArray) -> float | None:
    """The factor without which the array would be right, if there is one."""
    tolerance = array.tolerance
    seen, own = (x[tolerance.numbers] for x in (array.values, tolerance.reference))
    factor = float(seen @ own / (own @ own))
    # Most wrong arrays fail this, which is quicker to see than their scores.
    if not (factor and np.linalg.norm(seen - factor * own) < np.linalg.norm(seen - own) / 2):
        return None
    if tolerance.deviation(array.values / factor).scores.max() > _FIT_LIMIT:
        return None
    return factor


def _factor_text(array: DumpedArray, factor: float) -> str:
    if abs(factor - 1) < 1e-3:
        return f"1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g}"
    return f"{factor:.{min(float_info(array.dtype).precision + 1, 6)}g}"
