"""Finds the first wrong stage of a dump, and the known faults that reproduce it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.compare.metrics import same_value, widen
from npu_model.diagnosis.exhibit import Exhibit
from npu_model.diagnosis.runs import Results, Runs
from npu_model.diagnosis.yardstick import per_value, span_maxima
from npu_model.guide import Values

# A cause may leave this share of the squared distance between the dump and the reference.
_LEFT_OVER = 0.15
# Both the dump and the cause's values are rounded, so their distance may be this many limits.
FIT_LIMIT = 1.5
# Values this many times the right ones are garbage, whose digits depend on every rounding.
_LOUD, _WILD = 4, 1000
_CAP = 1e6


class Match(NamedTuple):
    """A fault that reproduces a dump, and the share of the dump's distance that it leaves."""

    left_over: float
    name: str


class Matches(NamedTuple):
    """The faults that reproduce all outputs, and by name those for one. Closest first."""

    of_all: list[Match]
    of_one: dict[str, list[Match]]


def _distance(exhibit: Exhibit, other: Values) -> float:
    """The squared distance from the dump, in expected errors, each capped so that none rules."""
    yardstick = exhibit.fair
    with np.errstate(all="ignore"):
        units = np.fmin(abs(exhibit.values - other) / yardstick.sigma, _CAP)
    apart = yardstick.judged & ~same_value(exhibit.values, other)
    apart &= np.isfinite(exhibit.values) | np.isfinite(other)
    return float(np.log1p(np.square(units[apart] / 4)).sum())


def unexplained(exhibit: Exhibit, predicted: Values) -> Values:
    """The spans in which `predicted` does not account for the dump, to within rounding."""
    yardstick, columns = exhibit.fair, predicted.shape[2]

    def loudness(x: Values) -> Values:
        magnitudes = np.where(np.isfinite(x), abs(x), np.inf)
        return span_maxima(np.where(yardstick.judged, magnitudes, 0))

    right = loudness(np.nan_to_num(yardstick.reference)) + span_maxima(yardstick.sigma)
    gain, seen = loudness(predicted) / right, loudness(exhibit.values) / right
    centre = yardstick.in_range(predicted)
    finite = np.isfinite(predicted)
    finite_gain = per_value(span_maxima(np.where(finite, abs(centre), 0)) / right, columns)
    sigma = yardstick.sigma * np.maximum(finite_gain, 1) * np.where(finite_gain > _LOUD, 4, 1)
    sigma = np.fmax(sigma, yardstick.rounding_of(centre) * yardstick.lenience)
    errors = yardstick.errors(exhibit.values, centre, sigma)
    both_lost = ~finite & ~np.isfinite(exhibit.values)
    disputed = ~yardstick.numbers & yardstick.judged & (finite != np.isfinite(exhibit.values))
    errors = np.where(disputed, _CAP, np.where(both_lost, 0, errors))
    wrong: Values = (yardstick.scores(errors) > FIT_LIMIT) & ~((gain > _WILD) & (seen > _WILD))
    return wrong


def _remaining(exhibit: Exhibit, predicted: Values, most: float) -> float:
    """The dump's distance from `predicted`; inf if it is over `most`, or a span is unexplained."""
    if predicted.shape != exhibit.stored.shape:
        return math.inf
    rows = exhibit.wide_rows(predicted)
    distance = _distance(exhibit, rows)
    return math.inf if distance > most or unexplained(exhibit, rows).any() else distance


def matching_faults(
    runs: Runs, outputs: Sequence[Exhibit], advance: Callable[[float], None]
) -> Matches:
    """Tries each of the kernel's known faults on these outputs."""
    guide, faults = runs.guide, runs.kernel.faults
    rights = [runs.reference]
    if faults and guide.trial_arithmetic() != guide.arithmetic:
        rights.append(runs.of("trial"))
    distances = ([_distance(e, e.wide_rows(right[e.name])) for e in outputs] for right in rights)
    before = min(distances, key=sum)
    most, found = _LEFT_OVER * sum(before), Matches([], {})
    for name in faults:
        if most and not _same_bytes(predicted := runs.of_fault(name), rights[-1]):
            after = [_remaining(e, predicted[e.name], most) for e in outputs]
            if sum(after) < most:
                found.of_all.append(Match(sum(after) / sum(before), name))
            for exhibit, was, now in zip(outputs, before, after, strict=True):
                if now < _LEFT_OVER * was:
                    found.of_one.setdefault(exhibit.name, []).append(Match(now / was, name))
        advance(1)
    for matches in (found.of_all, *found.of_one.values()):
        matches.sort(key=lambda match: match.left_over)
    return found


def _same_bytes(some: Results, others: Results) -> bool:
    return all(x.tobytes() == others[name].tobytes() for name, x in some.items())


def matching_rival(runs: Runs, outputs: Sequence[Exhibit]) -> str | None:
    """The other correct implementation that has the dump's bits, if there is one."""

    def same(exhibit: Exhibit, theirs: Results) -> bool:
        if exhibit.name not in theirs:
            return False
        return bool(
            same_value(widen(exhibit.stored), widen(theirs[exhibit.name]))[exhibit.judged].all()
        )

    return next((who for who in runs.rivals if all(same(e, runs.of(who)) for e in outputs)), None)


def first_wrong(runs: Runs, wrong: Sequence[Exhibit]) -> tuple[Exhibit, Values]:
    """The first array that is wrong even when computed from the dump's own intermediates.

    The order of the stages cannot tell alone, since a late stage may feed the next round of a loop.

    Returns:
        That array, and the spans in which it goes wrong.
    """
    given = {e.name: _as_given(e) for e in wrong if e.name in runs.stages}
    for exhibit, spoiled in _own_errors(runs, wrong, given):
        if spoiled.any():
            return exhibit, spoiled
    return wrong[0], wrong[0].marks.scores > 1


def _own_errors(
    runs: Runs, wrong: Sequence[Exhibit], given: Mapping[str, Values]
) -> Iterator[tuple[Exhibit, Values]]:
    guide = runs.guide
    for exhibit in wrong:
        spoiled = exhibit.marks.scores > 1
        others = {
            n: x for n, x in given.items() if guide.feeds(n, exhibit.name, runs.kernel.stages)
        }
        if others and exhibit.name in runs.kernel.stages:
            arithmetic = guide.trial_arithmetic()
            again = runs.run_stages(guide.inputs, [exhibit.name], others, arithmetic=arithmetic)
            spoiled &= unexplained(exhibit, exhibit.wide_rows(again[exhibit.name]))
        yield exhibit, spoiled


def _as_given(exhibit: Exhibit) -> Values:
    """The dump, with the reference's values where it has none, or cannot tell them from its own."""
    right = exhibit.reference
    with np.errstate(all="ignore"):
        unknown = ~exhibit.judged | (abs(widen(exhibit.stored) - right) <= exhibit.resolution)
        return np.where(unknown, right, exhibit.stored.astype(right.dtype))
