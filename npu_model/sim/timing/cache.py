"""A program's traffic, and the share of it that L2 cannot serve.

Which re-reads come too late for L2 follows from the order of the program's own accesses. About a
thousand bytes of each tensor are followed through the program. Those touched between two accesses
of a byte tell how much else passed through L2 meanwhile. The second access hits if that fits, as
under least-recently-used replacement.

The same accesses tell whether the misses come in bursts, as when a loop reads a tensor once from
memory and then several times from L2. The memory then limits the bursts, and is idle in between.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Floats, Ints, ragged_range, spread_over
from npu_model.ir.patterns import COUNT, STEP, STRIDE, Patterns, patterns_of
from npu_model.ir.recording import Recording
from npu_model.ir.tensor import Buffer

Reader = tuple[Buffer, str]  # a tensor, and a stage that reads it

_SAMPLES = (32, 1024)
_TRIALS = 2**13  # samples times the mean accesses of a byte, for one tensor
_MOST_ACCESSES = 50_000
_QUERIES = 128
# Misses are counted in windows of this share of L2, and of at least so many followed accesses.
_WINDOW_SHARE, _LEAST_IN_WINDOW = 1 / 8, 32


class Traffic(NamedTuple):
    """Bytes on each path and to and from each tensor, and what L2 makes of them.

    Attributes:
        misses: The share of each reader's bytes that L2 lacks.
        recent: The further share that a model's earlier operators may have left there.
        bursts: The share of its bytes among which those misses fall; 1 if they are spread evenly.
        overflow: The share of a repeated launch's tensors that does not last until the next.
    """

    paths: dict[tuple[str, str], float]
    read: dict[Reader, float]
    written: dict[Buffer, float]
    misses: dict[Reader, float]
    recent: dict[Reader, float]
    bursts: dict[Reader, float]
    overflow: float

    def hit_rate(self, stage: str | None, found: float) -> float:
        """The share of bytes read from GM, in one stage or in all, that L2 serves.

        `found` is the share of the recent ones that is still there.
        """
        read = sum(size for reader, size in self.read.items() if stage in (None, reader[1]))
        missed = self.missed_bytes(stage) + (1 - found) * self.recent_bytes(stage)
        return 1 - missed / read if read else 0.0

    def recent_bytes(self, stage: str | None = None) -> float:
        return sum(
            size * self.recent[reader]
            for reader, size in self.read.items()
            if stage in (None, reader[1])
        )

    def missed_bytes(self, stage: str | None = None, *, cached_only: bool = False) -> float:
        return sum(
            size * self.misses[buffer, own]
            for (buffer, own), size in self.read.items()
            if stage in (None, own) and not (cached_only and buffer.l2 == "bypass")
        )

    @property
    def dirty_bytes(self) -> float:
        """The distinct bytes that the program writes."""
        return sum(min(buffer.size_bytes, size) for buffer, size in self.written.items())


def traffic_of(recording: Recording, chip: Chip, elements: Floats) -> Traffic:
    paths: dict[tuple[str, str], float] = collections.defaultdict(float)
    read: dict[Reader, float] = collections.defaultdict(float)
    written: dict[Buffer, float] = collections.defaultdict(float)
    for op, count in zip(recording.ops, elements.tolist(), strict=True):
        if not (count and op.timed and len(op.operands) > 1):
            continue
        dst, src, *_ = op.operands
        if op.path:
            paths[op.path] += count * dst.dtype.itemsize
        if src.buffer.memory == "GM":
            read[src.buffer, op.stage] += count * src.dtype.itemsize
        if dst.buffer.memory == "GM":
            written[dst.buffer] += count * dst.dtype.itemsize
    return Traffic(dict(paths), dict(read), dict(written), *_misses(recording, chip, read, written))


def _misses(
    recording: Recording, chip: Chip, read: Mapping[Reader, float], written: Mapping[Buffer, float]
) -> tuple[dict[Reader, float], dict[Reader, float], dict[Reader, float], float]:
    """An input is first read in its earliest stages. Later reads miss if it was evicted."""
    tensors = [buffer for buffer in recording.buffers if buffer.memory == "GM"]
    unread = {b: float(b.size_bytes * b.is_given) for b in tensors}
    first = {}
    for (buffer, stage), size in read.items():
        first[buffer, stage] = size if buffer.l2 == "bypass" else min(size, unread[buffer])
        unread[buffer] -= first[buffer, stage]
    fits = sum(buffer.size_bytes for buffer in tensors) <= chip.capacity("L2")
    small = fits and sum(first.values()) < _WINDOW_SHARE * chip.capacity("L2")
    evicted, bursts = ({}, {}) if small or first == read else _rereads(recording, chip, fits)

    start = chip["l2_start"]
    touched = sum(size for (buffer, _), size in first.items() if buffer.l2 != "bypass")
    touched += sum(min(buffer.size_bytes, size) for buffer, size in written.items())
    overflow = float(_lost([touched], chip)[0]) if start == "warm" else 0.0
    # In a model, a program that marks some inputs as warm says that the others are weights.
    activations = "warm" if any(buffer.l2 == "warm" for buffer in tensors) else "cold"
    misses, recent = {}, {}
    for reader, size in read.items():
        declared, share = reader[0].l2, first[reader] / size
        recent[reader] = share * (start == "in_model" and declared == activations)
        if declared != "bypass" and start == "warm":
            share *= overflow
        elif recent[reader] or (start, declared) == ("declared", "warm"):
            share = 0
        misses[reader] = share + (1 - first[reader] / size) * evicted.get(reader, 0)
    return misses, recent, bursts, overflow


def _lost(distances: Sequence[float], chip: Chip) -> Floats:
    """The chance that a byte has left L2 when so many others have passed through."""
    capacity = chip.capacity("L2")
    ends = [capacity, capacity * max(chip["l2_thrash_ratio"], 1)]
    return np.interp(distances, ends, [0, 1]).astype(np.float64)


class _Accesses(NamedTuple):
    """Accesses of the followed bytes. Each byte stands for `size` of its tensor."""

    op: Ints
    writes: Ints
    time: Floats
    previous: Floats  # the time of the last access of that byte
    size: Floats
    weight: Floats  # the accesses that it stands for


def _rereads(
    recording: Recording, chip: Chip, fits: bool
) -> tuple[dict[Reader, float], dict[Reader, float]]:
    """For each reader, the share of its re-reads whose bytes have left L2, and its `bursts`."""
    patterns = patterns_of(recording)
    by_buffer: dict[Buffer, list[int]] = collections.defaultdict(list)
    by_reader: dict[Reader, list[int]] = collections.defaultdict(list)
    for number in np.unique(patterns.op).tolist():
        op = recording.ops[number]
        buffer = op.operands[op.gm_slot or 0].buffer
        if buffer.role != "private" and buffer.l2 != "bypass":
            by_buffer[buffer].append(number)
            by_reader[buffer, op.stage].append(number)
    found = [
        _accesses(patterns.take(np.flatnonzero(np.isin(patterns.op, own))), buffer.size_bytes)
        for buffer, own in by_buffer.items()
    ]
    if not found:
        return {}, {}
    every = _Accesses._make(np.concatenate(field) for field in zip(*found, strict=True))
    every = _Accesses._make(field[np.argsort(every.time, kind="stable")] for field in every)
    evicted, bursts = {}, {}
    for reader, ops in by_reader.items():
        reads = np.flatnonzero((every.writes == 0) & np.isin(every.op, ops))
        again = np.isfinite(every.previous[reads])
        if again.any():
            evicted[reader] = 0.0 if fits else _evicted_share(every, reads[again], chip)
            missed = np.where(again, evicted[reader], reader[0].is_given)
            bursts[reader] = _burst_share(every, reads, missed, chip)
    return evicted, bursts


def _burst_share(every: _Accesses, reads: Ints, missed: Floats, chip: Chip) -> float:
    """If a share s of the windows has all the misses, then mean(rate)^2 / mean(rate^2) is s."""
    length = round(_WINDOW_SHARE * chip.capacity("L2") / every.size[reads[0]])
    window, weight = np.arange(len(reads)) // max(length, _LEAST_IN_WINDOW), every.weight[reads]
    total, misses = np.bincount(window, weight), np.bincount(window, weight * missed)
    return float(misses.sum() ** 2 / total.sum() / (misses**2 / total).sum()) if any(misses) else 1


def _evicted_share(every: _Accesses, own: Ints, chip: Chip) -> float:
    # Time is counted in bytes moved, so a gap shorter than L2 is a hit whatever they were.
    capacity, gap = chip.capacity("L2"), every.time[own] - every.previous[own]
    late = own[gap > capacity][np.argsort(gap[gap > capacity])]
    if not len(late):
        return 0.0
    weight = np.cumsum(every.weight[late])
    picked = np.searchsorted(weight, (np.arange(_QUERIES) + 0.5) * weight[-1] / _QUERIES)
    distances = []
    for access in late[picked]:
        since = every.previous[access]
        between = slice(np.searchsorted(every.time, since, "right"), access)
        distances.append(every.size[between] @ (every.previous[between] <= since))
    return float(_lost(distances, chip).mean() * weight[-1] / every.weight[own].sum())


def _accesses(patterns: Patterns, size_bytes: int) -> _Accesses:
    touched = patterns.length @ patterns.axes[..., COUNT].prod(axis=1)
    samples = int(np.clip(_TRIALS * size_bytes // touched, *_SAMPLES))
    sample, pattern, time = _touches(patterns, spread_over(size_bytes, samples))
    weight = np.ones(len(time))
    # A loop that stays on the same bytes touches them again. Its last turn stands for the rest.
    for axis in patterns.axes.transpose(1, 0, 2):
        turns = np.where(axis[pattern, STRIDE] == 0, axis[pattern, COUNT], 1).astype(np.int64)
        most = max(2, _MOST_ACCESSES // max(len(turns), 1))
        owner, turn = ragged_range(np.minimum(turns, most))
        weight = weight[owner] * np.where(turn == most - 1, turns[owner] - turn, 1)
        sample, pattern = sample[owner], pattern[owner]
        time = time[owner] + turn * axis[pattern, STEP]
    order = np.lexsort((time, sample))
    sample, pattern, time = sample[order], pattern[order], time[order]
    previous = np.where(np.diff(sample, prepend=-1) > 0, -np.inf, np.roll(time, 1))
    size = np.full(len(time), size_bytes / samples)
    return _Accesses(
        patterns.op[pattern], patterns.writes[pattern], time, previous, size, weight[order]
    )


def _touches(patterns: Patterns, addresses: Ints) -> tuple[Ints, Ints, Floats]:
    """Each pair of an address and a pattern that touches it, and when it first does."""
    backwards = np.where(patterns.axes[..., STRIDE] < 0, patterns.axes[..., COUNT] - 1, 0)
    start = patterns.start + (backwards * patterns.axes[..., STRIDE]).sum(axis=1)
    time = patterns.time + (backwards * patterns.axes[..., STEP]).sum(axis=1)
    stride, last = np.abs(patterns.axes[..., STRIDE]), patterns.axes[..., COUNT] - 1
    step = np.sign(patterns.axes[..., STRIDE]) * patterns.axes[..., STEP]
    stop = start + (stride * last).sum(axis=1) + patterns.length
    first = np.searchsorted(addresses, start)  # they come sorted
    pattern, place = ragged_range(np.searchsorted(addresses, stop) - first)
    sample = first[pattern] + place
    rest, time = addresses[sample] - start[pattern], time[pattern]
    # The indices are the digits of the offset, with the strides as place values.
    for axis in np.argsort(-stride, axis=1)[pattern].T:
        index = np.minimum(rest // np.maximum(stride[pattern, axis], 1), last[pattern, axis])
        rest, time = rest - index * stride[pattern, axis], time + index * step[pattern, axis]
    inside = rest < patterns.length[pattern]
    return sample[inside], pattern[inside], time[inside]
