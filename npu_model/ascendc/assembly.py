"""Makes a `Program` of a finished trace."""

from collections.abc import Mapping

import numpy as np

from npu_model.ascendc.polling import Poll, with_polls_as_waits
from npu_model.ascendc.trace import Batch, Trace
from npu_model.ir.arrays import ragged_range
from npu_model.ir.folding import FlatCalls, fold
from npu_model.ir.program import Program
from npu_model.ir.recording import Recording
from npu_model.ir.routing import route
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Body, Call
from npu_model.isa.types import REGISTER_BYTES
from npu_model.sim.execute.stepping import Rows, table_of


def assemble(
    trace: Trace, name: str, line: str, settled: Mapping[Buffer, Buffer]
) -> tuple[Program, list[Poll]]:
    """`settled` has each allocation of GM with its role. `line` is where the kernel ends."""
    calls = list[Call]()
    for template in trace.templates:
        for call in template.calls:
            operands = (
                o._replace(buffer=settled.get(o.buffer, o.buffer)) for o in call.op.operands
            )
            calls.append(call.changed(operands=tuple(operands)))
    whole = _joined(trace.batches)
    # Scalars become constants that follow the Builder's own registers.
    own = np.frombuffer(bytes(trace.builder.registers), np.uint8)
    scalars, place = np.unique(whole.values[whole.scalars], return_inverse=True)
    whole.values[whole.scalars] = len(own) // REGISTER_BYTES + place
    counts = np.array([len(template.calls) for template in trace.templates], np.int64)
    row, step = ragged_range(counts[whole.template])
    numbers = (np.cumsum(counts) - counts)[whole.template[row]] + step
    rows = Rows(numbers, whole.group[row], whole.start[row], whole.values)
    calls, rows, polls = with_polls_as_waits(trace.chip, calls, rows)
    streams = dict[int, Body]()
    for group in np.unique(rows.group).tolist():
        table = table_of(trace.chip, calls, rows.take(np.flatnonzero(rows.group == group)))
        ops = table.recording.ops
        columns = {
            name: table.column(name) for name in dict.fromkeys(c for op in ops for c in op.columns)
        }
        streams |= fold(
            FlatCalls(ops, table.op.astype(np.int64), table.group.astype(np.int64), columns)
        )
    routed, added = route(streams, trace.chip, line)
    buffers = (*settled.values(), *trace.local_buffers, *trace.builder.own_buffers, *added)
    registers = np.concatenate([own, scalars.view(np.uint8)])
    recording = Recording(name, trace.chip, False, 1, buffers, {}, {}, registers, routed)
    return Program(recording), polls


def _joined(batches: list[Batch]) -> Batch:
    moved, at = [Batch._make(np.zeros((len(Batch._fields), 0), np.int64))], 0
    for batch in batches:
        moved.append(batch._replace(start=batch.start + at, scalars=batch.scalars + at))
        at += len(batch.values)
    return Batch._make(map(np.concatenate, zip(*moved, strict=True)))
