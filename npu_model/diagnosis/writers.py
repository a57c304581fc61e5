"""Ties a dump to the program that made it, and finds the call that wrote one of its values."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from npu_model.ascendc.launch import Launch
from npu_model.diagnosis.report import Diagnosis
from npu_model.ir.arrays import Ints
from npu_model.ir.expansion import Expansion
from npu_model.ir.program import Program
from npu_model.ir.table import CallTable, core_name, expanded
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.kernel.guide import Values

MAX_SEARCHED = 16_000_000
_ROWS_AT_ONCE = 1_000_000


def paired(wanted: Mapping[str, Values], sizes: Mapping[str, int], what: str) -> dict[str, str]:
    """For each of the `wanted` results, the one of `sizes` that stands for it.

    They go by name. The others go by their number of values, and in order where those are equal.
    """
    pairs = {name: name for name in wanted if name in sizes}
    for size in dict.fromkeys(x.size for name, x in wanted.items() if name not in pairs):
        ours = [name for name, x in wanted.items() if x.size == size and name not in sizes]
        theirs = [name for name, held in sizes.items() if held == size and name not in wanted]
        if theirs and len(theirs) != len(ours):
            raise ValueError(
                f"cannot tell which of {what}'s {', '.join(theirs)} is {' and '.join(ours)}; "
                "let the function return a dict with the kernel's names as keys"
            )
        pairs |= dict(zip(ours, theirs, strict=False))
    return pairs


def with_writer(found: Diagnosis, program: Program | Launch) -> Diagnosis:
    """Adds the call that wrote the first wrong value."""
    if found.place is None:
        return found
    runs, name, index = found._shown.runs, found.place["array"], found.place["index"]
    if name not in runs.kernel.outputs:
        note = f"{name} is no output, so the call that wrote it was not looked for."
        return dataclasses.replace(found, notes=(*found.notes, note))
    outputs = {each: runs.reference[each] for each in runs.kernel.outputs}
    if not isinstance(program, Launch):
        return dataclasses.replace(found, writer=_writer_of(program, outputs, name, index))
    writer = _writer_of(program.program, outputs, name, index)
    for call in filter(None, (writer, writer["source"])):
        call["call"] = call["call"] and program._name_of(call["call"], call["line"])
    return dataclasses.replace(found, writer=writer)


def _writer_of(
    program: Program, outputs: Mapping[str, Values], name: str, index: tuple[int, ...]
) -> dict[str, Any]:
    """`Diagnosis.writer` for one value of the result `name`.

    Args:
        program: What ran.
        outputs: The reference's results.
        name: One of them.
        index: The value's.
    """
    recording = program.recording
    buffers = {x.name: x for x in recording.buffers if x.memory == "GM" and x.is_returned}
    sizes = {own: x.size_bytes // x.dtype.itemsize for own, x in buffers.items()}
    own = paired(outputs, sizes, program.name).get(name)
    if own is None or sizes[own] != outputs[name].size:
        held = ", ".join(f"{own} ({size:,})" for own, size in sizes.items()) or "none"
        raise ValueError(
            f"program must have an output of {outputs[name].size:,} values for {name}; "
            f"{program.name} has {held}"
        )
    buffer, shape = buffers[own], outputs[name].shape
    flat = sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))
    recording.require_size(recording.whole, MAX_SEARCHED, "search")
    found: dict[str, dict[str, Any]] = {}
    for groups in recording.batches(recording.whole, _ROWS_AT_ONCE):
        table = expanded(recording, groups, Expansion())
        at = buffer.at + flat * buffer.dtype.itemsize
        for row, element in reversed(list(_writes(table, np.arange(len(table)), buffer, at))):
            core = core_name(program.chip, table.core[row])
            found[core] = _described(table.op_at(row)) | {"source": _source(table, row, element)}
    if not found:
        return {
            "output": own,
            **dict.fromkeys(("core", "call", "line", "source")),
            "other_cores": [],
        }
    core, *others = found
    return {"output": own, "core": core, **found[core], "other_cores": others}


def _described(op: Op) -> dict[str, Any]:
    return {"call": op.call, "line": op.line}


def _writes(table: CallTable, rows: Ints, buffer: Buffer, at: int) -> Iterator[tuple[int, int]]:
    """Those of `rows` that write the byte `at`, the last first, each with the element's number."""

    def same_memory(other: Buffer) -> bool:
        return other is buffer if buffer.memory == "GM" else other.memory == buffer.memory

    def writes(op: Op) -> bool:
        return op.runs and op.writes(0) and same_memory(op.operands[0].buffer)

    rows = rows[table.static(writes, bool, rows)]
    geometry = table.geometry(0, rows)
    for place in np.flatnonzero((geometry.at <= at) & (at < geometry.at + geometry.span))[::-1]:
        offsets = at - geometry.addresses(place)
        if len(hits := np.flatnonzero((offsets >= 0) & (offsets < geometry.size[place]))):
            yield int(rows[place]), int(hits[-1])


def _source(table: CallTable, row: int, element: int) -> dict[str, Any] | None:
    """For a copy out of UB, the call that put the value there."""
    op = table.op_at(row)
    if op.path != ("UB", "GM"):
        return None
    written, read = (table.geometry(slot, np.array([row])).addresses(0) for slot in (0, 1))
    if len(written) != len(read):
        return None
    earlier = np.flatnonzero(table.core[:row] == table.core[row])
    for before, _ in _writes(table, earlier, op.operands[1].buffer, int(read[element])):
        return _described(table.op_at(before))
    return None
