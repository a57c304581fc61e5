"""A pass that spells out the calls which a chip's library does in software.

Such a call still runs as one instruction, but takes no time itself. It is followed by steps that
run nothing, and that give its cost and its flags.
"""

from collections.abc import Callable, Iterator

from npu_model.arguments import ceil_div
from npu_model.chips import Chip
from npu_model.ir.index import Int
from npu_model.ir.tensor import Access, Buffer, Tensor, broadcast, rows_of
from npu_model.ir.tree import (
    ELEMENTS,
    Body,
    Call,
    Loop,
    Node,
    Op,
    Signal,
    Streams,
    call_of,
    rewritten,
)
from npu_model.isa import copy, rearrange, scalar, sync, vector
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, FLOAT32, REGISTER_BYTES, REGISTERS, REPEAT_BYTES

_BLOCKS = REPEAT_BYTES // BLOCK_BYTES
# The 310P turns rows into fractals through UB, in tiles of this many bytes each way.
_TILE_BYTES = 64
# These stand for the UB and the registers that the library borrows.
_SCRATCH = Tensor(Buffer("library scratch", "UB", 8192), FLOAT32)
_REGISTER = Tensor(Buffer("library register", REGISTERS, REGISTER_BYTES), FLOAT32)


class _Steps:
    """Makes the steps of one call."""

    def __init__(self, call: Call, chip: Chip) -> None:
        self.call, self.chip = call, chip

    def size(self, number: Int) -> int:
        if not isinstance(number, int):
            raise TypeError(
                f"the {self.chip.name} does {self.call.op.call} in software, so its sizes must be "
                f"plain numbers; got a loop index at {self.call.op.line}"
            )
        return number

    def of(self, instruction: Instruction, pipe: str, *accesses: Access) -> Call:
        op = self.call.op
        step = Op(instruction, pipe, op.unit, op.stage, op.line, part_of=op.instruction.name)
        return call_of(step._replace(listed=False, runs=False), accesses, {})

    def adds(self, lanes: int, repeats: int) -> Call:
        values = rows_of(_SCRATCH, repeats, lanes, REPEAT_BYTES)
        return self.of(vector.ADDS, "V", values, values, broadcast(_REGISTER, repeats, lanes))

    def adds_in_turn(self, count: int) -> Iterator[Node]:
        """One-repeat vector instructions, each followed by a barrier."""
        barrier = self.of(sync.PIPE_BARRIER, "V").changed(drains="V")
        return _repeated(count, self.adds(_BLOCKS, 1), barrier)

    def copy(self, dst: Tensor, src: Tensor, bursts: int, blocks: int) -> Call:
        pipe, size = self.chip.copy_pipe(src.memory, dst.memory) or "MTE3", blocks * BLOCK_BYTES
        ends = (rows_of(end, bursts, size // end.dtype.itemsize, size) for end in (dst, src))
        return self.of(copy.DATA_COPY, pipe, *ends)

    def flag(self, source: str, target: str) -> Iterator[Call]:
        for instruction, pipe in ((sync.SET_FLAG, source), (sync.WAIT_FLAG, target)):
            yield self.of(instruction, pipe).changed(signal=Signal("software", 0, source, target))


def _repeated(count: int, *nodes: Node) -> Iterator[Node]:
    if count > 0:
        yield Loop(count, {}, Body(nodes))


def _brcb(steps: _Steps) -> Iterator[Node]:
    return steps.adds_in_turn(2 * steps.size(steps.call.access(0).repeats))


def _create_vec_index(steps: _Steps) -> Iterator[Node]:
    """The scalar unit writes one block. An Adds makes each further block, then each repeat."""
    call, dst = steps.call, steps.call.access(0)
    counted = ELEMENTS in call.op.fields
    count = steps.size(call.number(ELEMENTS) if counted else dst.repeats * steps.size(dst.lanes))
    store = steps.of(scalar.SET_VALUE, "S", broadcast(_SCRATCH), broadcast(_REGISTER))
    yield from _repeated(min(count, dst.block), store)
    lanes = max(steps.size(dst.lanes), 1)
    yield from steps.adds_in_turn((min(count, lanes) - 1) // dst.block + (count - 1) // lanes)


def _nd2nz(steps: _Steps) -> Iterator[Node]:
    """Each tile goes into UB, is rearranged there, and goes on to L1."""
    written, read = steps.call.access(0), steps.call.access(1)
    dst, src = (Tensor(end.tensor.buffer, end.tensor.dtype) for end in (written, read))
    scratch, size = _SCRATCH.reinterpret_cast(src.dtype), src.dtype.itemsize
    rows, columns, side = steps.size(read.repeats), steps.size(read.lanes), _TILE_BYTES // size
    for height, down in ((side, rows // side), (rows % side, 1)):
        for width, across in ((side, columns // side), (columns % side, 1)):
            blocks = ceil_div(width * size, BLOCK_BYTES)
            yield from _repeated(
                down * across if height and width else 0,
                steps.copy(scratch, src, height, blocks),
                *steps.flag("MTE2", "V"),
                *[steps.adds(64, ceil_div(height, 8))] * blocks,
                *steps.flag("V", "MTE3"),
                *[steps.copy(dst, scratch, height, 1)] * blocks,
                *steps.flag("MTE3", "MTE2"),
            )


_IN_SOFTWARE: dict[str, Callable[[_Steps], Iterator[Node]]] = {
    rearrange.BRCB.name: _brcb,
    vector.CREATE_VEC_INDEX.name: _create_vec_index,
    copy.DATA_COPY_ND2NZ.name: _nd2nz,
}


def lower(streams: Streams, chip: Chip) -> Streams:
    """Follows each of the chip's `software_calls` with its steps."""
    software = {
        name: steps for name, steps in _IN_SOFTWARE.items() if name in chip["software_calls"]
    }

    def lowered(call: Call) -> list[Node]:
        if call.op.timed and (steps := software.get(call.op.instruction.name)):
            return [call.changed(timed=False), *steps(_Steps(call, chip))]
        return [call]

    return rewritten(streams, lowered) if software else streams
