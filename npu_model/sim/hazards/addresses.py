"""Faults of one call by itself: its fields, bounds, alignment, and a source under a destination."""

import itertools
from collections.abc import Iterator

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Bools, first_of_each
from npu_model.ir.table import CallTable, Geometry
from npu_model.ir.tree import Op, Operand
from npu_model.isa.instruction import ACCUMULATED, ACCUMULATOR, ELEMENT, NEVER, PERMUTED, Parameter
from npu_model.isa.types import ALIGNMENT, BLOCK_BYTES
from npu_model.sim.hazards.findings import ERROR, WARNING, Hazard, Location
from npu_model.sim.hazards.operands import Operands
from npu_model.sim.hazards.tensors import outside


def address_hazards(operands: list[Operands]) -> Iterator[Hazard]:
    for operand in operands:
        yield from _out_of_bounds(operand)
        yield from _misaligned(operand)
        yield from _partial_units(operand)
        yield from _written_twice(operand)
    for written, source in itertools.combinations(operands, 2):
        if written.writes.any():
            yield from _overlaps(written, source)


def field_hazards(table: CallTable) -> Iterator[Hazard]:
    """The fields that recording lets pass: loop indices, and those whose limit has advice."""
    chip = table.recording.chip
    for number, op in enumerate(table.recording.ops):
        for field in {limit.field for limit in op.instruction.limits}.intersection(op.fields):
            limit = op.instruction.limit(field, chip.family, op.element_bytes)
            rows = np.flatnonzero(table.op == number)
            values = table.column(field, rows)
            if len(wrong := np.flatnonzero(~limit.allows(values))):
                message = f"its {field} is {values[wrong[0]]}, and the {chip.name} takes {limit}"
                calls, fix = (Location.of_row(table, rows[wrong[0]]),), f"keep the {field} {limit}"
                kind = "misaligned" if limit.advice and limit.step > 1 else "unsupported"
                lenient = kind == "misaligned" and _may_be_misaligned(op, chip)
                severity = WARNING if lenient else ERROR
                yield Hazard(kind, severity, message, limit.advice or fix, calls, None, len(wrong))


def _each_op(o: Operands, wrong: Bools) -> Iterator[tuple[int, tuple[Location], int]]:
    numbers = np.flatnonzero(wrong & (o.span > 0))
    for first, count in first_of_each(o.table.op[o.rows[numbers]]):
        yield numbers[first], (Location.of_row(o.table, o.rows[numbers[first]]),), count


def _out_of_bounds(o: Operands) -> Iterator[Hazard]:
    start = o.static(lambda operand, _: operand.buffer.at, np.int64)
    stop = start + o.static(lambda operand, _: operand.buffer.size_bytes, np.int64)
    at, writes = o.geometry.at, o.writes
    for n, calls, count in _each_op(o, (at < start) | (at + np.where(o.exact, o.span, 0) > stop)):
        yield outside(o.buffer(n), calls, o.bytes(n), count, writes=writes[n])


def _alignment(operand: Operand, parameter: Parameter) -> int:
    if parameter.alignment == ELEMENT or operand.buffer.memory not in ALIGNMENT:
        return int(operand.dtype.itemsize)
    return parameter.alignment or ALIGNMENT[operand.buffer.memory]


def _may_be_misaligned(op: Op, chip: Chip) -> bool:
    return chip.family == "310P" and op.pipe == "V" and not op.path


def _misaligned(o: Operands) -> Iterator[Hazard]:
    g, needed = o.geometry, np.maximum(o.static(_alignment, np.int64), 1)
    each_repeat = o.static(lambda _, parameter: parameter.aligned_repeats) & (g.repeats > 1)
    wrong = (g.at % needed != 0) | (each_repeat & (g.repeat_stride % needed != 0))
    for n, calls, count in _each_op(o, wrong):
        op = o.table.op_at(o.rows[n])
        message = f"its {o.parameter(n).name} does not start on a multiple of {needed[n]} bytes"
        lenient = _may_be_misaligned(op, o.table.recording.chip) and g.at[n] % g.size[n] == 0
        if lenient:
            message += "; the documents forbid that, though it is reported to work on the 310P"
        severity, fix = WARNING if lenient else ERROR, f"align it to {needed[n]} bytes"
        yield Hazard("misaligned", severity, message, fix, calls, o.bytes(n), count)


def _partial_units(o: Operands) -> Iterator[Hazard]:
    burst = o.geometry.lanes * o.geometry.size
    unit = np.maximum(o.static(lambda _, parameter: parameter.unit_bytes, np.int64), 1)
    for n, calls, count in _each_op(o, burst % unit != 0):
        message = f"it copies {burst[n]} bytes, and the chip moves whole {unit[n]}-byte blocks only"
        fix = "round the count to whole blocks, or use data_copy_pad where the chip has it"
        yield Hazard("misaligned", ERROR, message, fix, calls, o.bytes(n), count)


def _written_twice(o: Operands) -> Iterator[Hazard]:
    """A copy moves its parts in no fixed order, so they may not share bytes of the destination."""
    is_copy = o.table.static(lambda op: op.path is not None, rows=o.rows)
    numbers = np.flatnonzero(is_copy & o.writes & o.used & ~o.geometry.unbroken)
    shape = (o.table.op[o.rows[numbers]], *o.geometry.take(numbers)[1:])
    for first, count in first_of_each(*shape):
        if _interleaves(o.geometry.take(n := numbers[first])):
            addresses, times = np.unique(o.geometry.addresses(n), return_counts=True)
            if len(twice := addresses[times > 1]):
                message = "it writes the same bytes more than once, in no fixed order"
                calls = (Location.of_row(o.table, o.rows[n]),)
                where = o.bytes(n, twice[0], twice[-1] + o.geometry.size[n])
                yield Hazard("overlap", ERROR, message, "widen its strides", calls, where, count)


def _interleaves(g: Geometry) -> bool:
    """Whether one of a row's strides is less than all that the smaller ones cover."""
    lanes, blocks, covered = min(g.lanes, g.block), -(-g.lanes // g.block), g.size
    axes = ((g.lane_stride, lanes), (g.block_stride, blocks), (g.repeat_stride, g.repeats))
    for stride, length in sorted(axes):
        if length > 1 and stride < covered:
            return True
        covered = covered + stride * (length - 1)
    return False


def _overlaps(dst: Operands, src: Operands) -> Iterator[Hazard]:
    d, s = dst.geometry, src.geometry
    near = (d.at < s.at + src.span) & (s.at < d.at + dst.span) & (dst.base == src.base)
    in_place = (np.array(d) == np.array(s)).all(axis=0)
    in_place &= (d.repeats == 1) | (d.repeat_stride >= d.span_of_repeat)
    in_place &= src.static(lambda _, parameter: parameter.overlap != NEVER)
    known = dst.used & dst.writes & dst.exact & src.used & src.exact
    numbers = np.flatnonzero(known & near & ~in_place)
    op = dst.table.op[dst.rows[numbers]]
    shape = (op, (s.at - d.at)[numbers], *d.take(numbers)[1:], *s.take(numbers)[1:])
    for first, count in first_of_each(*shape):
        if found := _overlap(dst, src, numbers[first]):
            message, start, stop = found
            calls = (Location.of_row(dst.table, dst.rows[numbers[first]]),)
            fix, where = "give it a separate destination", src.bytes(numbers[first], start, stop)
            yield Hazard("overlap", ERROR, message, fix, calls, where, count)


def _overlap(dst: Operands, src: Operands, n: int) -> tuple[str, int, int] | None:
    """What is wrong with one call, and the bytes of its source that are at risk."""
    d, s, rule = dst.geometry.take(n), src.geometry.take(n), src.parameter(n).overlap
    dtype = dst.table.op_at(dst.rows[n]).operands[0].dtype
    stays = d.repeat_stride == 0 or s.repeat_stride == 0
    accumulates = rule == ACCUMULATOR and stays and dtype.name in ACCUMULATED
    written, read = dst.cells(n, 1), src.cells(n, 1)
    cells, first_write = np.unique(written, return_index=True)
    place = np.minimum(np.searchsorted(cells, read), len(cells) - 1)
    touched, reader = cells[place] == read, src.geometry.in_use(n)[:, None]
    writer = dst.geometry.in_use(n)[first_write[place] // written.shape[1]]
    stale = touched & (writer // d.lanes < reader // s.lanes)
    if accumulates:
        stale &= writer % d.lanes != reader % s.lanes
    message = "a repeat reads what an earlier repeat of the same call has overwritten"
    shrinks = d.at == s.at and d.lanes * d.size < s.lanes * s.size
    permutes = rule == PERMUTED and 0 <= s.at - d.at < BLOCK_BYTES
    if rule == NEVER:
        stale, message = (
            touched,
            f"its {src.parameter(n).name} may not overlap its {dst.parameter(n).name}",
        )
    elif not stale.any() and not (shrinks or permutes):
        stale = touched & (writer // d.lanes == reader // s.lanes) & (writer != reader)
        message = "its source and destination overlap in part within a repeat"
    return (message, read[stale].min(), read[stale].max() + 1) if stale.any() else None
