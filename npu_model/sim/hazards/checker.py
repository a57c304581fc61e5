"""`check`: chooses the calls to look at and runs every check on them."""

from collections.abc import Iterator

import numpy as np

from npu_model.ir.expansion import Expansion
from npu_model.ir.program import Program, as_program
from npu_model.ir.recording import Recording
from npu_model.ir.table import expanded
from npu_model.ir.tree import Loop, Op
from npu_model.isa.types import ALIGNMENT
from npu_model.progress import track
from npu_model.sim.hazards import races
from npu_model.sim.hazards.addresses import address_hazards, field_hazards
from npu_model.sim.hazards.clashes import ClashJudge
from npu_model.sim.hazards.findings import (
    ERROR,
    WARNING,
    Bytes,
    Findings,
    Hazard,
    Location,
    identity,
)
from npu_model.sim.hazards.operands import operands_of
from npu_model.sim.hazards.ordering import Ordering
from npu_model.sim.hazards.signals import COUNTER_LIMIT, modes_left_set, signal_hazards
from npu_model.sim.hazards.tensors import Party, Tensors
from npu_model.sim.hazards.unwritten import TaintTracker
from npu_model.sim.links import link
from npu_model.sim.memory_map import MemoryMap
from npu_model.sim.support import unsupported

# Up to this many rows, every call is checked. Beyond it, the calls of long loops are sampled,
# and GM is checked from the address ranges of all of them.
CHECKED_WHOLE = 500_000
MAX_CHECKED = 4_000_000

_FIRST_RESERVED_EVENT = 6
_ROWS_AT_ONCE = 200_000
_ROWS_OF_A_SAMPLE = 4096


def check(program: Program, *, auto_sync: bool = True) -> Findings:
    """Finds a program's hazards from its addresses and flags. Nothing is executed.

    Args:
        program: What to check.
        auto_sync: Whether the compiler orders the vector pipe with itself, and scalar accesses of
            UB with the other pipes, as it does by default.

    Returns:
        A list of `Hazard`, errors first. Its `coverage` says which calls were checked.

    Example:
        >>> from npu_model.tile import Builder
        >>> b = Builder("310P3")
        >>> x, row = b.input("x", 64, "float32"), b.buffer("row", 64, "float32")
        >>> b.data_copy(row, x, 64)
        >>> b.exp(row, row, 64)
        >>> hazard = check(b.finish())[0]
        >>> hazard.kind, hazard.fix
        ('read-after-write', 'flag("MTE2", "V") between them (MTE2_V)')
    """
    recording = as_program(program).recording
    whole = recording.size(recording.whole)
    keep = _sample if whole > CHECKED_WHOLE else lambda _: None
    sizes = Expansion(keep)
    recording.require_size(sizes, MAX_CHECKED, "check")
    all_calls = recording.size(sizes) == whole
    layout, hazards = MemoryMap(recording), [*_static_hazards(recording)]
    taint, tensors = TaintTracker(recording, layout, all_calls=all_calls), Tensors(recording)
    judge = ClashJudge(recording, tensors, of_bytes=not all_calls)
    shared, calls = [races.Accesses._make(np.zeros((len(races.Accesses._fields), 0), np.int64))], 0
    touched = 0
    for groups in track(recording.batches(sizes, _ROWS_AT_ONCE), "Checking"):
        table = expanded(recording, groups, Expansion(keep, with_last=True))
        links = link(table)
        order = np.arange(len(table)) if links.order is None else links.order
        ordering = Ordering(table, links, order, auto_sync=auto_sync)
        hazards += signal_hazards(table, links, ordering)
        hazards += [*field_hazards(table), *modes_left_set(table)]
        calls += int(table.static(lambda op: op.listed, rows=order).sum())
        if not len(table.working(order)):
            continue
        operands, met = operands_of(table, order, layout), set[frozenset[Party]]()
        accesses = races.accesses_of(operands, auto_sync=auto_sync)
        hazards += address_hazards(operands)
        for o in operands:
            ends = (o.geometry.at + o.span)[o.used & o.where("UB") & (o.exact | o.writes)]
            touched = max(touched, int(ends.max(initial=0)))
        raced = [*races.races_within_clusters(table, accesses, ordering, met, auto_sync=auto_sync)]
        # The compiler's flags take time to find, and can only remove races.
        if raced and auto_sync and any(map(_is_scalar_access_of_ub, recording.ops)):
            links = races.with_automatic_flags(operands, links)
            ordering = Ordering(table, links, order, auto_sync=True)
            raced = [*races.races_within_clusters(table, accesses, ordering, met, auto_sync=True)]
        hazards += raced
        hazards += () if len(links.stuck) else judge.within(table, ordering, met)
        taint.follow(operands)
        if all_calls:
            shared.append(races.in_shared_memory(accesses, layout))
    hazards += _reserved_ub_hazards(recording, touched)
    everywhere = races.Accesses._make(map(np.concatenate, zip(*shared, strict=True)))
    hazards += races.races_between_clusters(recording, everywhere)
    hazards += [*judge.between_clusters(), *taint.hazards(), *tensors.unfinished_outputs()]
    found = set(map(identity, hazards))
    from_ranges = [*(() if all_calls else tensors.out_of_bounds()), *tensors.updates_of_unwritten()]
    hazards += [hazard for hazard in from_ranges if identity(hazard) not in found]
    total = program.counts().total()
    return Findings(hazards, _coverage(calls, total, all_calls=all_calls))


def _is_scalar_access_of_ub(op: Op) -> bool:
    return op.pipe == "S" and any(operand.buffer.memory == "UB" for operand in op.operands)


def _sample(loop: Loop) -> int | None:
    """A loop's first iterations and its last, if all of them use the same bytes on chip."""
    if not (loop.uniform and loop.body.local.isdisjoint(loop.bound)):
        return None
    counts = any(signal.kind == "cross" for signal, _ in loop.body.signals)
    least = COUNTER_LIMIT + 3 if counts else 3
    return max(least, _ROWS_OF_A_SAMPLE // max(loop.body.pipe_calls.total(), 1))


def _coverage(calls: int, total: int, *, all_calls: bool) -> str:
    if calls == total:
        return f"Checked all {total:,} calls."
    if all_calls:
        return f"Checked {calls:,} of {total:,} calls: those before the deadlock."
    return (
        f"Checked the GM addresses of every call, and all else for {calls:,} of {total:,} calls: "
        "the first iterations and the last of each long loop that changes only GM addresses."
    )


def _reserved_ub_hazards(recording: Recording, touched: int) -> Iterator[Hazard]:
    """`touched` is the end of the last bytes of UB that some call uses."""
    used, capacity = recording.extent_of("UB"), recording.chip.ub_bytes
    for op in recording.ops:
        reserved = op.instruction.reserved_ub.get(recording.chip.family, 0)
        if reserved and used > capacity - reserved:
            message = f"it takes the last {reserved} bytes of UB for itself, and buffers lie there"
            where = Bytes("UB", "reserved", capacity - reserved, capacity)
            severity = ERROR if touched > where.start else WARNING
            message += "" if severity == ERROR else ", though no call uses that part of them"
            fix = f"keep the buffers below byte {where.start}"
            yield Hazard("over-capacity", severity, message, fix, (Location.of_op(op),), where)


def _static_hazards(recording: Recording) -> Iterator[Hazard]:
    chip = recording.chip
    for op, reason in unsupported(recording, chip):
        fix = f"use what the {chip.name} has; Builder.core routes copies and flags by itself"
        yield Hazard("unsupported", ERROR, reason, fix, (Location.of_op(op),))
    for op in recording.ops:
        calls = (Location.of_op(op),)
        if op.signal and op.signal.kind == "flag" and op.signal.id >= _FIRST_RESERVED_EVENT:
            message = f"event id {op.signal.id} is kept for the library and the compiler"
            fix = f"use an id below {_FIRST_RESERVED_EVENT}"
            yield Hazard("reserved", WARNING, message, fix, calls)
    for buffer in recording.buffers:
        end = buffer.at + buffer.size_bytes
        if buffer.memory in ALIGNMENT and end > (capacity := chip.capacity(buffer.memory)):
            message = (
                f"{buffer.name} ends past the {capacity} bytes of the {chip.name}'s {buffer.memory}"
            )
            where = Bytes(buffer.memory, buffer.name, buffer.at, end)
            yield Hazard("over-capacity", ERROR, message, "use smaller or fewer buffers", (), where)
