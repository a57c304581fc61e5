"""The features of calls that depend on their addresses, as means over a sample of their runs.

Calls of one instruction on the same buffers in one stage form a class, and share these means. So
iterations of a loop that differ only in addresses all cost the same, and a long loop can be
extended. The sample is taken by position, so it is the same for a loop and for its unrolled calls.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import NONE, Bools, Floats, Ints, combined, distinct, spread_over
from npu_model.ir.recording import Recording
from npu_model.ir.sampling import Sampler
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Op
from npu_model.isa.instruction import AccessCost, VectorCost
from npu_model.isa.types import BLOCK_BYTES, CACHE_LINE_BYTES, REPEAT_BYTES, UNITS

LINE_BYTES = 512  # of L2
# UB has 16 groups of banks, one block wide each, and a new bank in each group every 64 KiB.
_BANK_GROUPS, BANK_BYTES = 16, 2**16

_SAMPLES = 64  # of each class on each core
_LINES_KEPT = 4  # a scalar access may find its bytes in the line of any of this many before it


class Sampled(NamedTuple):
    """A value for each op.

    Attributes:
        alignment: The largest power of two, up to a line, that its copies start on in GM.
        other_readers: For each element read from GM, the cores that read it at the same moment.
        new_line_share: How much of a cache line each of its scalar accesses of GM newly needs.
        conflict_free_share: The share of its repeats that meet no bank conflict.
    """

    alignment: Ints
    other_readers: Floats
    new_line_share: Floats
    conflict_free_share: Floats


def _class_of(op: Op) -> Hashable:
    cost, slot = op.instruction.cost, op.gm_slot
    if not op.timed:
        return None
    if slot is not None:
        stage = None if isinstance(cost, AccessCost) else op.stage
        return op.instruction, stage, op.operands[slot].buffer, slot, op.runs
    if _may_conflict(op):
        return op.instruction, op.stage, op.operands
    return None


def _may_conflict(op: Op) -> bool:
    cost, in_ub = op.instruction.cost, all(o.buffer.memory == "UB" for o in op.operands)
    return isinstance(cost, VectorCost) and cost.banked and in_ub and not op.in_routine


def sampled_features(recording: Recording, chip: Chip) -> Sampled:
    classes: dict[Hashable, int] = {None: 0}
    class_of_op = np.array(
        [classes.setdefault(_class_of(op), len(classes)) for op in recording.ops], int
    )
    if len(classes) == 1:
        return Sampled(np.ones(len(class_of_op), np.int64), *np.zeros((3, len(class_of_op))))
    table, position, before = _sample(recording, class_of_op)
    own = np.flatnonzero(before[0] != NONE)
    number, at = class_of_op[table.op[own]], _gm_address(table)
    repeats, _, elements = table.extent(0, own)

    def mean(values: Ints | Floats | Bools, weights: Ints) -> Floats:
        totals = np.bincount(number, weights, len(classes))
        sums = np.bincount(number, values * weights, len(classes))
        means: Floats = (sums / np.maximum(totals, 1))[class_of_op]
        return means

    alignment = np.full(len(classes), LINE_BYTES)
    np.gcd.at(alignment, number, at[own])
    # Cores are taken to start together, and to stay in step if they read the same address.
    together = combined(number, position[own], at[own])
    readers, _ = distinct(together, table.core[own] // (UNITS if chip["group_shares_reads"] else 1))
    reads = table.static(lambda op: op.runs and op.gm_slot == 1, rows=own)
    others = (np.bincount(together[readers])[together] - 1) * reads
    apart = np.where(before[1:, own] == NONE, CACHE_LINE_BYTES, abs(at[before[1:, own]] - at[own]))
    new_line = np.minimum(apart.min(axis=0), CACHE_LINE_BYTES) / CACHE_LINE_BYTES
    free = _conflict_free(table, own) & table.static(_may_conflict, rows=own)
    return Sampled(
        alignment[class_of_op],
        mean(others, elements),
        mean(new_line, elements),
        mean(free, repeats),
    )


def _sample(recording: Recording, class_of_op: Ints) -> tuple[CallTable, Ints, Ints]:
    """Runs of each class at the same positions on every core, and those before scalar accesses.

    Returns their table, each one's position, and as [distance, rows] the row that lies that far
    before each sampled one. Rows that are there only as such a neighbour have `NONE` throughout.
    """
    units = np.array([op.unit for op in recording.ops])
    sampled = np.flatnonzero(class_of_op)
    examples, which = distinct(class_of_op[sampled], units[sampled])
    series_of_op = np.full(len(class_of_op), NONE)
    series_of_op[sampled] = which
    sampler, first_ops = Sampler(recording, series_of_op), sampled[examples]
    totals, class_of_series = sampler.totals(), class_of_op[first_ops]
    most = np.zeros(class_of_op.max() + 1, np.int64)
    np.maximum.at(most, class_of_series, totals.max(axis=0))
    places = np.array([spread_over(max(n, _SAMPLES), _SAMPLES) for n in most[class_of_series]])
    stream, series, place = np.nonzero(places < totals[..., None])
    position = places[series, place]

    scalar = np.array(
        [isinstance(recording.ops[n].instruction.cost, AccessCost) for n in first_ops]
    )
    distances = np.arange(_LINES_KEPT + 1)[:, None]
    distance, row = np.nonzero((distances <= position) & (scalar[series] | (distances == 0)))
    before = np.full((len(distances), len(row)), NONE)
    before[distance, row] = np.arange(len(row))
    group, position = np.array(list(recording.streams))[stream[row]], position[row] - distance
    return sampler.table(group, series[row], position), position, before


def _gm_address(table: CallTable) -> Ints:
    slot = table.static(lambda op: op.gm_slot or 0, int)
    addresses: Ints = np.choose(slot, [table.column((n, "at")) for n in table.recording.slots])
    return addresses


def _conflict_free(table: CallTable, rows: Ints) -> Bools:
    """A repeat spans half the groups. Its write meets the next repeat's reads, if in their bank."""
    dst, left, right = (table.column((slot, "at"), rows) for slot in range(3))

    def opposite(a: Ints, b: Ints) -> Bools:
        apart: Bools = (a - b) // BLOCK_BYTES % _BANK_GROUPS == _BANK_GROUPS // 2
        return apart

    free = opposite(left, right)
    for source in (left, right):
        free &= (source // BANK_BYTES != dst // BANK_BYTES) | opposite(source + REPEAT_BYTES, dst)
    return free
