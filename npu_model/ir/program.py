"""`Program`: a finished recording, and what can be read off it without running it."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_model.arguments import one_of
from npu_model.chips import Chip
from npu_model.ir.counting import lowered_counts, totals_of
from npu_model.ir.expansion import Expansion
from npu_model.ir.recording import Recording
from npu_model.ir.table import core_name, expanded
from npu_model.isa.types import ALIGNMENT

MAX_LISTED = 2_000_000


class ListedOperand(NamedTuple):
    """`at` is a byte address on chip, or a byte offset into a GM tensor."""

    buffer: str
    memory: str
    dtype: str
    at: int
    span: int
    repeats: int
    elements: int


class ListedCall(NamedTuple):
    """A call with its first three operands.

    `pipe` is "SOURCE_TARGET" for a flag, and what is drained for a barrier.
    """

    core: str
    stage: str
    call: str
    pipe: str
    line: str
    reads_dst: bool
    dst: ListedOperand | None
    src0: ListedOperand | None
    src1: ListedOperand | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A kernel for one problem on one chip, with its loops kept as loops.

    `Builder.finish` makes one; `execute`, `estimate` and `check` take it. Its one field,
    `recording`, is for those three and is not part of the public API.
    """

    recording: Recording

    @property
    def name(self) -> str:
        """What reports call it."""
        return self.recording.name

    @property
    def chip(self) -> Chip:
        """The chip that it was built for."""
        return self.recording.chip

    @property
    def what_if(self) -> bool:
        """Whether it is a port to a chip that the real kernel does not run on."""
        return self.recording.what_if

    def __repr__(self) -> str:
        return f"<Program {self.name!r} for the {self.chip.name}: {self.counts().total():,} calls>"

    @property
    def stages(self) -> tuple[str, ...]:
        """The stage labels, in order of first use."""
        return self.recording.stages

    @property
    def buffer_use(self) -> dict[str, int]:
        """Bytes of each on-chip memory up to the end of its last buffer."""
        used = {memory: self.recording.extent_of(memory) for memory in ALIGNMENT}
        return {memory: size for memory, size in used.items() if size or memory not in ("BT", "FB")}

    def counts(self, stage: str | None = None) -> collections.Counter[str]:
        """How often each call runs on all cores together, in one stage or in all."""
        if stage is not None:
            one_of("stage", stage, self.stages)
        counts: collections.Counter[str] = collections.Counter()
        for op, runs in zip(self.recording.ops, totals_of(self.recording).runs, strict=True):
            if runs and op.listed and stage in (None, op.stage):
                counts[op.instruction.name] += round(runs)
        return counts

    def lowered_counts(self) -> collections.Counter[str]:
        """What all cores run, below the level of calls.

        In the 950's routines: "routines", and each register "load", "store" and operation
        ("add", "exp", "dup", "reduce", ...). Between GM and UB: "dma_in" and "dma_out", each with
        its "_bursts" and "_bytes". Within UB: "ub_copies".
        """
        return lowered_counts(self.recording)

    def listing(self) -> Iterator[ListedCall]:
        """Every call in program order, core by core, with the bytes that it touches."""
        self.recording.require_size(self.recording.whole, MAX_LISTED, "list", whole=True)
        table = expanded(self.recording, list(self.recording.streams), Expansion())
        rows = np.flatnonzero(table.static(lambda op: op.listed))
        fields = [
            np.stack([g.at, g.span, g.repeats, g.elements], axis=1).tolist()
            for g in (table.geometry(slot, rows) for slot in range(3))
        ]
        for row, *numbers in zip(rows, *fields, strict=True):
            op = table.op_at(row)
            operands: list[ListedOperand | None] = [
                ListedOperand(o.buffer.name, o.buffer.memory, o.dtype.name, *geometry)
                for o, geometry in zip(op.operands, numbers, strict=False)
            ]
            operands += [None] * (len(numbers) - len(operands))
            pipe = op.drains or op.pipe
            if op.signal and not op.signal.crosses_cores:
                pipe = f"{op.signal.source}_{op.signal.target}"
            core, call = core_name(self.chip, table.core[row]), op.instruction
            yield ListedCall(core, op.stage, call.name, pipe, op.line, call.reads_dst, *operands)


def as_program(program: Program) -> Program:
    if not isinstance(program, Program):
        raise TypeError(
            f"program must come from Builder.finish or build_program; got {type(program).__name__}"
        )
    return program
