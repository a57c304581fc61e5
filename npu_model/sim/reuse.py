"""Which re-reads of GM come too late for L2, going by the order of the program's own accesses.

A few hundred bytes of each tensor are followed through the program. The gaps between their
accesses give the distinct bytes that any stretch of the run touches, as in working-set theory.
A re-read hits if those since the last access fit in L2, as under least-recently-used replacement.
"""

import collections
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.sim.sweeps import COUNT, STEP, STRIDE, Sweeps, sweeps_of
from npu_model.tile import Program
from npu_model.tile.expansion import Floats
from npu_model.tile.index import Ints
from npu_model.tile.tensor import Buffer

Reader = tuple[Buffer, str]  # a tensor, and a stage that reads it

_SAMPLES = (32, 1024)
_TRIALS = 1_000_000  # samples times sweeps, for one tensor
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Gaps(NamedTuple):
    """Accesses of the followed bytes: the time since the last one, and the bytes they stand for."""

    site: Ints
    writes: Ints
    gap: Floats
    weight: Floats


def evicted_shares(program: Program, chip: Chip) -> dict[Reader, float]:
    """For each reader, the share of its re-reads whose bytes have left L2."""
    sweeps = sweeps_of(program)
    by_buffer: dict[Buffer, list[int]] = collections.defaultdict(list)
    accesses = 2 * sweeps.site + sweeps.writes
    for access in np.unique(accesses).tolist():
        operand = program.sites[access // 2].operands[1 - access % 2]
        assert operand is not None
        by_buffer[operand.buffer].append(access)
    found = [
        _gaps(sweeps.take(np.flatnonzero(np.isin(accesses, own))), buffer.size_bytes)
        for buffer, own in by_buffer.items()
        if buffer.role != "private"
    ]
    if not any(len(part.gap) for part in found):
        return {}
    site, writes, gap, weight = (np.concatenate(field) for field in zip(*found, strict=True))
    again = np.flatnonzero(np.isfinite(gap) & (writes == 0))
    distance = _distinct_bytes(gap, weight)[again] / chip.capacity("L2")
    lost = np.interp(distance, [1, max(chip["l2_thrash_ratio"], 1)], [0, 1])
    totals: dict[Reader, Floats] = collections.defaultdict(lambda: np.zeros(2))
    by_site = np.stack([np.bincount(site[again], weight[again] * x) for x in (lost, 1)], axis=1)
    for number in np.flatnonzero(by_site[:, 1]):
        reader = program.sites[number]
        assert reader.operands[1] is not None
        totals[reader.operands[1].buffer, reader.stage] += by_site[number]
    return {reader: float(missed / read) for reader, (missed, read) in totals.items()}


def _gaps(sweeps: Sweeps, size_bytes: int) -> _Gaps:
    samples = int(np.clip(_TRIALS // len(sweeps.site), *_SAMPLES))
    # One in each of as many equal parts, at offsets that share no period with a row's pitch.
    places = np.arange(samples) + np.arange(1, samples + 1) * _GOLDEN_RATIO % 1
    sample, sweep, time = _touches(sweeps, np.floor(places * size_bytes / samples))
    order = np.lexsort((time, sample))
    sample, sweep, time = sample[order], sweep[order], time[order]
    gaps = [np.where(np.diff(sample, prepend=-1) > 0, np.inf, np.diff(time, prepend=0))]
    # A loop that stays on the same bytes touches them again in each of its later iterations.
    weights, outer = [np.ones(len(sweep))], np.ones(len(sweep))
    for axis in sweeps.axes[sweep].transpose(1, 0, 2)[::-1]:
        turns = np.where(axis[:, STRIDE] == 0, axis[:, COUNT], 1)
        gaps.append(axis[:, STEP])
        weights.append(outer * (turns - 1))
        outer = outer * turns
    weight = np.concatenate(weights) * size_bytes / samples
    real, sweep = weight > 0, np.tile(sweep, len(gaps))
    site, writes = sweeps.site[sweep[real]], sweeps.writes[sweep[real]]
    return _Gaps(site, writes, np.concatenate(gaps)[real], weight[real])


def _touches(sweeps: Sweeps, addresses: Floats) -> tuple[Ints, Ints, Floats]:
    """Each pair of an address and a sweep that touches it, and when it first does."""
    backwards = np.where(sweeps.axes[..., STRIDE] < 0, sweeps.axes[..., COUNT] - 1, 0)
    start = sweeps.start + (backwards * sweeps.axes[..., STRIDE]).sum(axis=1)
    time = sweeps.time + (backwards * sweeps.axes[..., STEP]).sum(axis=1)
    stride, last = np.abs(sweeps.axes[..., STRIDE]), sweeps.axes[..., COUNT] - 1
    step = np.sign(sweeps.axes[..., STRIDE]) * sweeps.axes[..., STEP]
    rest = addresses[:, None] - start
    sample, sweep = np.nonzero((rest >= 0) & (rest < (stride * last).sum(axis=1) + sweeps.length))
    rest, time = rest[sample, sweep], time[sweep]
    # The indices are the digits of the offset, with the strides as place values.
    for axis in np.argsort(-stride, axis=1)[sweep].T:
        index = np.minimum(rest // np.maximum(stride[sweep, axis], 1), last[sweep, axis])
        rest, time = rest - index * stride[sweep, axis], time + index * step[sweep, axis]
    inside = rest < sweeps.length[sweep]
    return sample[inside], sweep[inside], time[inside]


def _distinct_bytes(gap: Floats, weight: Floats) -> Floats:
    """The distinct bytes in a stretch as long as each gap: the mean of `min(gaps, that)`."""
    order = np.argsort(gap)
    length, share = np.where(np.isfinite(gap), gap, 0)[order], weight[order] / weight.sum()
    distinct = np.empty(len(gap))
    distinct[order] = np.cumsum(share * length) + (1 - np.cumsum(share)) * length
    return distinct
