"""Accesses as unbroken ranges of bytes, and the pairs of them that conflict."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import Bools, Ints, distinct, merged, ragged_range
from npu_model.ir.table import Geometry

_PIECES_AT_ONCE = 500_000


class Conflicts(NamedTuple):
    """Pairs of segments, and bytes that they share."""

    earlier: Ints
    later: Ints
    start: Ints
    stop: Ints


def segments_of(geometry: Geometry) -> tuple[Ints, Ints, Ints]:
    """Each segment's row of `geometry`, start and stop."""
    examples, shape = distinct(*geometry[1:])
    unplaced = geometry.take(examples)._replace(at=np.zeros(len(examples), np.int64))
    patterns = [_pattern(unplaced.take([number])) for number in range(len(examples))]
    lengths = np.array([len(starts) for starts, _ in patterns], np.int64)
    owner, place = ragged_range(lengths[shape])
    place += (np.cumsum(lengths) - lengths)[shape[owner]]
    start, stop = (np.concatenate([lengths[:0], *(p[end] for p in patterns)]) for end in (0, 1))
    return owner, geometry.at[owner] + start[place], geometry.at[owner] + stop[place]


def _pattern(one: Geometry) -> tuple[Ints, Ints]:
    if one.unbroken[0]:
        return one.at, one.elements * one.size
    packed = (one.lane_stride == one.size) & (one.block_stride == one.block * one.size)
    if (packed & ~one.has_holes)[0]:
        starts = np.arange(one.repeats[0]) * one.repeat_stride
        return merged(starts, starts + one.lanes * one.size)
    starts = one.addresses(0)
    return merged(starts, starts + one.size)


def conflicts(start: Ints, stop: Ints, writes: Bools) -> Iterator[Conflicts]:
    """Among segments in running order: each with the write before it, each read with the next.

    If all these pairs are ordered then every two accesses of a byte, one a write, are.
    """
    bounds = np.unique(np.concatenate([start, stop]))
    first, last = np.searchsorted(bounds, start), np.searchsorted(bounds, stop)
    depth = np.cumsum(np.bincount(first, None, len(bounds)) - np.bincount(last, None, len(bounds)))
    # The bounds cut memory into pieces. A piece number fits 16 bits within a part, to sort fast.
    part = np.cumsum(depth) // _PIECES_AT_ONCE + np.arange(len(bounds)) // 2**15
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(part)) + 1), len(bounds)]):
        inside = np.flatnonzero((first < high) & (last > low))
        begin = np.maximum(first[inside], low)
        owner, offset = ragged_range(np.minimum(last[inside], high) - begin)
        piece = (begin[owner] + offset - low).astype(np.int16)
        order = np.argsort(piece, kind="stable")
        segment, piece = inside[owner[order]], piece[order]
        for earlier, later in _neighbours(writes[segment]):
            same = piece[earlier] == piece[later]
            earlier, later = earlier[same], later[same]
            at = piece[later].astype(np.int64) + low
            yield Conflicts(segment[earlier], segment[later], bounds[at], bounds[at + 1])


def _neighbours(writes: Bools) -> Iterator[tuple[Ints, Ints]]:
    written = np.flatnonzero(writes)
    before: Ints = np.cumsum(writes) - writes
    after_a_write = np.flatnonzero(before > 0)
    yield written[before[after_a_write] - 1], after_a_write
    overwritten = np.flatnonzero(~writes & (before < len(written)))
    yield overwritten, written[before[overwritten]]
