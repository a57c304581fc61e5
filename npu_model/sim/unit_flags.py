"""The unit flags, by which L0C passes between the cube and Fixpipe with no other flag.

Each part of L0C is marked full or free. A write with a unit flag waits until its part is free, and
a read until it is full. With the value 3 the call then flips the mark.
"""

import collections
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import NONE, Ints, distinct
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Op
from npu_model.isa.types import RESULT_FRACTAL_BYTES

_FLIPS = 3
_CLEARS_ALL = -1
_MOST_FRACTALS = 4096  # past the end of any L0C; it keeps a wild address from taking memory


class UnitFlags(NamedTuple):
    """Rows that wait and those that they wait for; then rows that misuse the marks."""

    waits: Ints
    sources: Ints
    blocked: Ints  # no earlier call leaves their part as they need it
    left_full: Ints


def _use(op: Op) -> int:
    attributes = dict(op.attributes)
    return _CLEARS_ALL if attributes.get("clears_unit_flags") else attributes.get("unit_flag", 0)


def unit_flags(table: CallTable) -> UnitFlags:
    """Follows the marks in program order. A set of fractals is the bits of a Python integer."""
    pairs: list[tuple[int, int]] = []
    blocked: list[int] = []
    full: dict[int, int] = collections.defaultdict(int)
    # For each group, and for writes and reads: the last row that flipped each set of fractals.
    flips: dict[tuple[int, bool], dict[int, int]] = collections.defaultdict(dict)
    for row, group, use, writes, part in _users(table):
        if use == _CLEARS_ALL:
            full[group] = 0
        elif part:
            if full[group] & part != (0 if writes else part):
                blocked.append(row)
            earlier = (at for other, at in flips[group, not writes].items() if other & part)
            pairs.append((row, max(earlier, default=NONE)))
            if use == _FLIPS:
                flips[group, writes][part] = row
                full[group] = full[group] | part if writes else full[group] & ~part
    left = [
        max(at for part, at in flips[group, True].items() if part & marks)
        for group, marks in full.items()
        if marks
    ]
    waits, sources = np.array(pairs, np.int64).reshape(-1, 2).T
    return UnitFlags(waits, sources, np.array(blocked, np.int64), np.array(left, np.int64))


def _users(table: CallTable) -> list[tuple[int, int, int, bool, int]]:
    """Each row that touches the marks: its group, its use, whether it writes, and its fractals."""
    if not any(map(_use, table.recording.ops)):
        return []
    use = table.static(_use, np.int64)
    rows = np.flatnonzero(use)
    writes = table.of_operand(0, lambda operand, _: operand.buffer.memory == "L0C", rows=rows)
    parts = np.zeros(len(rows), object)
    for slot, own in enumerate((writes, ~writes)):
        if not own.any():
            continue
        geometry = table.geometry(slot, rows[own])
        examples, which = distinct(*geometry)
        fractals = (np.unique(geometry.addresses(n) // RESULT_FRACTAL_BYTES) for n in examples)
        sets = [sum(1 << f for f in some.tolist() if 0 <= f < _MOST_FRACTALS) for some in fractals]
        parts[own] = np.array(sets, object)[which]
    columns = (rows, table.group[rows], use[rows], writes, parts)
    return list(zip(*(column.tolist() for column in columns), strict=True))
