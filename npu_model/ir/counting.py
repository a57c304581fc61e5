"""Counts what a program's calls become on the hardware: register instructions and DMA bursts.

The 950's vector unit computes between registers. There is one instruction set all the same: in
a routine, each repeat of a call loads its operands that lie in UB, computes, and stores a result
that lies in UB. An operand that stays in place over the repeats is loaded or stored once.
"""

import collections
from typing import NamedTuple

import numpy as np

from npu_model.ir.arrays import Floats, Ints
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable, condensed
from npu_model.ir.tree import Op
from npu_model.isa.instruction import READ, WRITE, CopyCost
from npu_model.isa.types import UNITS

_DMA = {("GM", "UB"): "dma_in", ("UB", "GM"): "dma_out"}


class Totals(NamedTuple):
    """For each op, over all cores: its runs, and the repeats and elements that it writes."""

    runs: Floats
    repeats: Floats
    elements: Floats
    by_core: Floats  # [core, op], the elements


def totals_of(recording: Recording) -> Totals:
    if "totals" not in recording.prepared:
        ops, cores = len(recording.ops), UNITS * (max(recording.streams, default=0) + 1)
        runs, repeats, by_core = np.zeros(ops), np.zeros(ops), np.zeros(cores * ops)
        for table in condensed(recording):
            turns, _, written = table.extent(0)
            runs += np.bincount(table.op, table.weight, ops)
            repeats += np.bincount(table.op, table.weight * turns, ops)
            by_core += np.bincount(table.core * ops + table.op, table.weight * written, cores * ops)
        elements = by_core.reshape(cores, ops)
        recording.prepared["totals"] = Totals(runs, repeats, elements.sum(axis=0), elements)
    totals: Totals = recording.prepared["totals"]
    return totals


def register_op(op: Op) -> str:
    """The register instruction that each repeat of a call in a routine runs, or "" for none."""
    own = op.instruction.register_op
    return op.instruction.name if own is None else own


def register_traffic(table: CallTable, rows: Ints) -> tuple[Ints, Ints]:
    """The registers that each of some rows, all in routines, loads and stores."""
    repeats = table.extent(0, rows)[0]
    loads, stores = np.zeros((2, len(rows)), np.int64)
    for slot in table.recording.slots if len(rows) else ():
        stays = table.column((slot, "repeat_stride"), rows) == 0
        in_ub = table.of_operand(slot, lambda o, _: o.buffer.memory == "UB", rows=rows)
        times = np.where(stays, np.minimum(repeats, 1), repeats) * in_ub
        loads += times * table.of_operand(slot, lambda _, p: p.role != WRITE, rows=rows)
        stores += times * table.of_operand(slot, lambda _, p: p.role != READ, rows=rows)
    return loads, stores


def lowered_counts(recording: Recording) -> collections.Counter[str]:
    counts: dict[str, float] = collections.defaultdict(float)
    for table in condensed(recording):
        inside = np.flatnonzero(table.static(lambda op: op.in_routine))
        for name, moved in zip(("load", "store"), register_traffic(table, inside), strict=True):
            counts[name] += float(moved @ table.weight[inside])
    for op, *amounts in zip(recording.ops, *totals_of(recording)[:3], strict=True):
        for name, amount in _of_op(op, *amounts).items():
            counts[name] += amount
    return +collections.Counter({name: round(count) for name, count in counts.items()})


def _of_op(op: Op, calls: float, repeats: float, elements: float) -> dict[str, float]:
    cost = op.instruction.cost
    if op.instruction.register_op and not op.operands:
        return {op.instruction.register_op: calls}
    if op.in_routine:
        return {register_op(op): repeats} if register_op(op) else {}
    if op.path == ("UB", "UB"):
        return {"ub_copies": calls}
    if isinstance(cost, CopyCost) and op.path in _DMA and op.timed:
        dma, size = _DMA[op.path], op.operands[0].dtype.itemsize
        bursts = calls if cost.one_burst else repeats
        return {dma: calls, f"{dma}_bursts": bursts, f"{dma}_bytes": elements * size}
    return {}
