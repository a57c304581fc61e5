"""The exact bytes of GM that a program touches, as strided sets, however long its loops are."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import Bools, Ints, merged, ragged_range
from npu_model.ir.index import Index, Int
from npu_model.ir.recording import Recording
from npu_model.ir.tree import Block, Body, Call, Loop, rewritten
from npu_model.isa.types import CACHE_LINE_BYTES, UNITS

# The most strided sets, or plain ranges, that one step may hold.
MAX_PIECES = 8_000_000


class Footprints(NamedTuple):
    """Set i is the `length` bytes at `start + sum(index * stride)`, over its axes' indices.

    Axes are in order of rising stride, and unused ones come first, with a count of 1.
    """

    op: Ints
    core: Ints
    start: Ints
    length: Ints
    strides: Ints  # [sets, axes]
    counts: Ints  # [sets, axes]

    def take(self, which: Ints | Bools) -> "Footprints":
        return Footprints._make(field[which] for field in self)

    @property
    def stop(self) -> Ints:
        """The byte after the last."""
        stop: Ints = self.start + (self.strides * (self.counts - 1)).sum(axis=1) + self.length
        return stop


def footprints_of(recording: Recording) -> Footprints:
    """Those of every call that runs. A loop whose addresses advance evenly becomes an axis."""
    in_gm = rewritten(recording.streams, lambda c: [c] * (c.op.runs and c.op.gm_slot is not None))
    numbers = {op: number for number, op in enumerate(recording.ops)}
    parts = [
        (numbers[call.op], group * UNITS + (call.op.unit or 0), *piece)
        for group, body in in_gm.items()
        for call, bound, counts in _instances(body, {}, np.ones((1, 0), np.int64))
        for piece in _pieces(call, bound, counts)
    ]
    _require_few(sum(len(part[2]) for part in parts))
    sizes, axes = [len(part[2]) for part in parts], max((p[4].shape[1] for p in parts), default=1)
    op, core = (np.repeat(np.array([part[n] for part in parts], np.int64), sizes) for n in (0, 1))
    start, length = (np.concatenate([op[:0], *(part[n] for part in parts)]) for n in (2, 3))
    strides, counts = np.zeros((len(op), axes), np.int64), np.ones((len(op), axes), np.int64)
    for part, (first, last) in zip(parts, itertools.pairwise(np.cumsum([0, *sizes])), strict=True):
        strides[first:last, : part[4].shape[1]], counts[first:last, : part[5].shape[1]] = part[4:]
    found = Footprints(op, core, start, length, strides, counts)
    return _simplified(found.take((length > 0) & (counts > 0).all(axis=1)))


# For each variable, [instances, 1 + axes]: its first value, then its step along each axis.
_Bound = dict[int, Ints]


def _value(number: Int, bound: _Bound, counts: Ints) -> Ints:
    value = np.zeros((len(counts), 1 + counts.shape[1]), np.int64)
    value[:, 0] = number.constant if isinstance(number, Index) else number
    for variable, factor in number.terms.items() if isinstance(number, Index) else ():
        value += factor * bound[variable]
    return value


def _instances(body: Body, bound: _Bound, counts: Ints) -> Iterator[tuple[Call, _Bound, Ints]]:
    """Each call, with the variables and the axes' counts of every instance of it."""
    for node in body.nodes if len(counts) else ():
        if isinstance(node, Call):
            yield node, bound, counts
        elif not node.body.pipe_calls:
            continue
        elif isinstance(node, Block):
            used = node.body.free & node.bound.keys()
            given = {v: _value(node.bound[v], bound, counts) for v in used}
            yield from _instances(node.body, bound | given, counts)
        else:
            yield from _instances(node.body, *_in_loop(node, bound, counts))


def _in_loop(loop: Loop, bound: _Bound, counts: Ints) -> tuple[_Bound, Ints]:
    turns = np.maximum(_value(loop.count, bound, counts)[:, 0], 0)
    own = {v: table for v, table in loop.bound.items() if v in loop.body.free}
    outer = {v: bound[v] for v in loop.body.free - own.keys()}
    even = all(table is None or not np.diff(table, 2).any() for table in own.values())
    if even and loop.body.sizing.isdisjoint(own):
        inner = {v: np.column_stack([value, 0 * turns]) for v, value in outer.items()}
        for variable, table in own.items():
            first, second = (0, 1) if table is None else table[[0, min(1, len(table) - 1)]]
            inner[variable] = np.zeros((len(turns), counts.shape[1] + 2), np.int64)
            inner[variable][:, [0, -1]] = first, second - first
        return inner, np.column_stack([counts, turns])
    _require_few(turns.sum())
    owner, turn = ragged_range(turns)
    inner = {variable: value[owner] for variable, value in outer.items()}
    for variable, table in own.items():
        inner[variable] = np.zeros((len(turn), counts.shape[1] + 1), np.int64)
        inner[variable][:, 0] = turn if table is None else table[turn]
    return inner, counts[owner]


def _pieces(call: Call, bound: _Bound, counts: Ints) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """The start, length, strides and counts of a call's whole blocks, and then of the rest."""
    access = call.access(call.op.gm_slot or 0)
    at: Ints = _value(access.tensor.offset_bytes, bound, counts)
    size = access.tensor.dtype.itemsize
    repeats, lanes, repeat_stride, block, block_stride, lane_stride = (
        _value(number, bound, counts)[:, 0] for number in access[1:7]
    )
    strides = np.column_stack([at[:, 1:], repeat_stride, block_stride, lane_stride])
    packed = (lane_stride == size) & (block_stride == block * size)
    lanes = np.maximum(lanes, 0)
    block = np.where(packed, np.maximum(lanes, 1), block)
    whole, rest, length = lanes // block, lanes % block, np.full(len(at), size)
    yield at[:, 0], length, strides, np.column_stack([counts, repeats, whole, block])
    if rest.any():
        start = at[:, 0] + whole * block_stride
        yield start, length, strides, np.column_stack([counts, repeats, np.ones_like(rest), rest])


def _simplified(f: Footprints) -> Footprints:
    """The same bytes with rising, positive strides, and as few axes as will do."""
    start = f.start + (np.minimum(f.strides, 0) * (f.counts - 1)).sum(axis=1)
    strides = np.where(f.counts > 1, abs(f.strides), 0)
    strides, counts = _by_stride(strides, np.where(strides > 0, f.counts, 1))
    length = f.length.copy()
    for axis in range(strides.shape[1]):
        stride, count = strides[:, axis], counts[:, axis]
        touching = stride <= length
        length += touching * stride * (count - 1)
        stride[touching], count[touching] = 0, 1
        if axis:
            inner, turns = strides[:, axis - 1], counts[:, axis - 1]
            joins = (inner > 0) & (stride == inner * turns)
            stride[joins], count[joins] = inner[joins], (count * turns)[joins]
            inner[joins], turns[joins] = 0, 1
    strides, counts = _by_stride(strides, counts)
    used = max(int(strides.any(axis=0).sum()), 1)
    return Footprints(f.op, f.core, start, length, strides[:, -used:], counts[:, -used:])


def _by_stride(strides: Ints, counts: Ints) -> tuple[Ints, Ints]:
    order = np.argsort(strides, axis=1, kind="stable")
    return np.take_along_axis(strides, order, axis=1), np.take_along_axis(counts, order, axis=1)


class Ranges(NamedTuple):
    """Plain ranges that stand for some footprints of one tensor.

    All the ranges are real, and within the windows they are complete. Whatever holds of a byte or
    a cache line outside the windows also holds of one inside.
    """

    pieces: Footprints  # with no axes left
    window_start: Ints
    window_stop: Ints


def ranges_of(f: Footprints, size_bytes: int) -> Ranges:
    """Takes away the axes, widest stride first, skipping what only repeats."""
    windows = np.array([[0, size_bytes]])
    while (widest := f.strides[:, -1].max(initial=0)) > 0:
        windows = _shortened(f, windows)
        chosen = f.strides[:, -1] == widest
        cut = _iterations_within(f.take(chosen), int(widest), windows)
        f = Footprints._make(map(np.concatenate, zip(f.take(~chosen), cut, strict=True)))
    return Ranges(f, windows[:, 0], windows[:, 1])


def _shortened(f: Footprints, windows: Ints) -> Ints:
    """Cuts the windows wherever a set starts or stops, and shortens each part.

    Two periods stay, so that a gap which starts in the first is seen to its end.
    """
    stride, stop = f.strides[:, -1], f.stop
    # A set repeats with its widest stride, except within one iteration's reach of either end.
    reach = np.where(stride > 0, stop - f.start - stride * (f.counts[:, -1] - 1), 0)
    edges = np.unique(
        np.concatenate([windows.ravel(), f.start, f.start + reach, stop - reach, stop])
    )

    def covered(start: Ints, stop: Ints) -> Bools:
        ups, downs = (np.searchsorted(np.sort(x), edges[:-1], side="right") for x in (start, stop))
        return ups > downs

    period, length = np.full(len(edges) - 1, CACHE_LINE_BYTES), np.diff(edges)
    for each in np.unique(stride[stride > 0]):
        active = covered(f.start[stride == each], stop[stride == each])
        # A period past the part's length shortens nothing, so it is capped before it overflows.
        factor = np.minimum(each // np.gcd(period, each), length // period + 1)
        period = np.where(active, period * factor, period)
    near_end = covered(f.start, f.start + reach) | covered(stop - reach, stop)
    kept = np.where(near_end, length, np.minimum(length, 2 * period + CACHE_LINE_BYTES))
    # The last bytes of a shortened part stay too: they may share a cache line with the next part.
    last = np.minimum(length - kept, CACHE_LINE_BYTES)
    parts = np.stack([edges[:-1], edges[:-1] + kept, edges[1:] - last, edges[1:]], axis=1)
    parts = parts[covered(windows[:, 0], windows[:, 1])].reshape(-1, 2)
    return np.stack(merged(*parts[parts[:, 1] > parts[:, 0]].T), axis=1)


def _iterations_within(f: Footprints, stride: int, windows: Ints) -> Footprints:
    """Those iterations of the widest axis that meet a window, each as a set without that axis."""
    first = np.searchsorted(windows[:, 1], f.start, side="right")
    meets = np.maximum(np.searchsorted(windows[:, 0], f.stop) - first, 0)
    _require_few(meets.sum())
    owner, place = ragged_range(meets)
    low, high = windows[first[owner] + place].T
    count = f.counts[owner, -1]
    reach = (f.stop - f.start)[owner] - stride * (count - 1)
    begin = np.maximum((low - f.start[owner] - reach) // stride + 1, 0)
    end = np.minimum(-((f.start[owner] - high) // stride), count)
    begin[place > 0] = np.maximum(begin, np.roll(end, 1))[place > 0]
    turns = np.maximum(end - begin, 0)
    _require_few(turns.sum())
    pair, turn = ragged_range(turns)
    cut = f.take(owner[pair])
    strides, counts = (np.roll(x, 1, axis=1) for x in (cut.strides, cut.counts))
    strides[:, 0], counts[:, 0] = 0, 1
    start = cut.start + (begin[pair] + turn) * stride
    return cut._replace(start=start, strides=strides, counts=counts)


def _require_few(pieces: int) -> None:
    if pieces > MAX_PIECES:
        raise ValueError(
            f"the program is too large to check: its accesses of GM make {pieces:,} ranges that "
            f"follow no common stride, and the limit is {MAX_PIECES:,}; use a smaller problem"
        )
