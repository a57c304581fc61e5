"""Grouping and searching in columns of whole numbers, which is how programs are read in bulk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]
Bools = npt.NDArray[np.bool_]

NONE = -1  # as an index: there is no such entry

_PAIRS_AT_ONCE = 2_000_000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def ragged_range(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of the given lengths laid end to end: each element's run, and its place in it."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def spread_over(size: int, samples: int) -> Ints:
    """One place in each of `samples` equal parts of `size`, at offsets that have no period."""
    places = np.arange(samples) + np.arange(1, samples + 1) * _GOLDEN_RATIO % 1
    return np.floor(places * (size / samples)).astype(np.int64)


def combined(*keys: npt.NDArray[Any]) -> Ints:
    """Numbers the combinations of keys from 0: equal where all the keys are."""
    order = np.lexsort(keys)
    new = np.zeros(len(order), bool)
    for key in keys:
        new[1:] |= np.diff(key[order]) != 0
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(new)
    return numbers


def distinct(*keys: npt.NDArray[Any]) -> tuple[Ints, Ints]:
    """Where each combination of keys first occurs, and for each entry, which one it has."""
    which = combined(*keys)
    first = np.empty(which.max(initial=NONE) + 1, np.int64)
    first[which[::-1]] = np.arange(len(which))[::-1]
    return first, which


def first_of_each(*keys: npt.NDArray[Any]) -> Iterator[tuple[int, int]]:
    """For each combination of keys, in order: where it first occurs, and how often it does."""
    first, which = distinct(*keys)
    yield from sorted(zip(first.tolist(), np.bincount(which).tolist(), strict=True))


def ordinals(keys: npt.NDArray[Any]) -> Ints:
    """How many earlier entries have the same key."""
    order = np.argsort(keys, kind="stable")
    result = np.empty(len(keys), np.int64)
    result[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return result


def earlier_with_same(keys: npt.NDArray[Any], *distances: int) -> list[Ints]:
    """For each distance, the entry that many places back among those with the same key."""
    order = np.argsort(keys, kind="stable")
    results = []
    for distance in distances:
        later, earlier = order[distance:], order[: max(len(order) - distance, 0)]
        result = np.full(len(keys), NONE)
        result[later] = np.where(keys[later] == keys[earlier], earlier, NONE)
        results.append(result)
    return results


def last_before(keys: npt.NDArray[Any], wanted: npt.NDArray[Any], rows: Ints) -> Ints:
    """For each of `rows`, the last entry before it whose key is `wanted`, or `NONE`."""
    order = np.argsort(keys, kind="stable")
    places = keys[order].astype(np.int64) * len(keys) + order
    found = np.searchsorted(places, wanted.astype(np.int64) * len(keys) + rows) - 1
    return np.where((found >= 0) & (keys[order[found]] == wanted), order[found], NONE)


def merged(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """The fewest ranges that cover the same bytes."""
    order = np.argsort(start)
    start, reach = start[order], np.maximum.accumulate(stop[order])
    gaps = np.flatnonzero(start[1:] > reach[:-1])
    return np.append(start[:1], start[gaps + 1]), np.append(reach[gaps], reach[-1:])


def overlapping_pairs(start: Ints, stop: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Every pair of ranges that share a byte, in batches."""
    order = np.argsort(start, kind="stable")
    later = np.searchsorted(start[order], stop[order]) - np.arange(len(order)) - 1
    batch = np.cumsum(later) // _PAIRS_AT_ONCE
    for own in np.split(np.arange(len(order)), np.flatnonzero(np.diff(batch)) + 1):
        first, distance = ragged_range(later[own])
        yield order[own[first]], order[own[first] + distance + 1]
