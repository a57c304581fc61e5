"""Makes a `Program` of a finished trace."""

from collections.abc import Mapping

import numpy as np

from npu_model.ascendc.trace import Batch, Trace, calls_of
from npu_model.ir.folding import FlatCalls, fold
from npu_model.ir.program import Program
from npu_model.ir.recording import Recording
from npu_model.ir.routing import route
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Body, Call
from npu_model.isa.types import REGISTER_BYTES
from npu_model.sim.execute.stepping import Rows, table_of


def assemble(trace: Trace, name: str, line: str, settled: Mapping[Buffer, Buffer]) -> Program:
    """`settled` has each allocation of GM with its role. `line` is where the kernel ends."""
    calls, listed = list[Call](), []
    for template in trace.templates:
        listed.append(range(len(calls), len(calls) + len(template.calls)))
        for call in template.calls:
            operands = (
                o._replace(buffer=settled.get(o.buffer, o.buffer)) for o in call.op.operands
            )
            calls.append(call.changed(operands=tuple(operands)))
    whole = _joined(trace.batches)
    # Scalars become constants that follow the Builder's own registers.
    own = np.frombuffer(bytes(trace.builder.registers), np.uint8)
    scalars, place = np.unique(whole.values[whole.is_scalar], return_inverse=True)
    whole.values[whole.is_scalar] = len(own) // REGISTER_BYTES + place
    numbers, row = calls_of(whole.template, listed)
    rows, streams = (
        Rows(numbers, whole.group[row], whole.start[row], whole.values),
        dict[int, Body](),
    )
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
    return Program(Recording(name, trace.chip, False, 1, buffers, {}, {}, registers, routed))


def _joined(batches: list[Batch]) -> Batch:
    none = np.zeros(0, np.int64)
    batches = [Batch(none, none, none, none, none.astype(bool)), *batches]
    offsets = np.cumsum([len(batch.values) for batch in batches])
    moved = (
        b._replace(start=b.start + at - len(b.values))
        for b, at in zip(batches, offsets, strict=True)
    )
    return Batch._make(map(np.concatenate, zip(*moved, strict=True)))
