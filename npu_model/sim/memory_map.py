"""Lays every modelled memory out in one flat address space."""

import numpy as np

from npu_model.arguments import round_up
from npu_model.ir.arrays import Ints
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.isa.types import ALIGNMENT, REGISTERS, VECTOR_REGISTERS, VECTOR_UNITS

# Kernel arguments start on 512 bytes. The gap after each also takes a small overrun harmlessly.
GUARD_BYTES = 512
_OF_A_VECTOR_CORE = ("UB", VECTOR_REGISTERS)


def _padded(size_bytes: int) -> int:
    return round_up(size_bytes, GUARD_BYTES) + GUARD_BYTES


class MemoryMap:
    """The shared GM tensors come first, then each group's own memories.

    `overread_bytes` is how far a read may pass the end of a tensor in GM and still be executed.
    Only tensors that are added with `append` get a gap of more than `GUARD_BYTES` for that.
    """

    def __init__(self, recording: Recording, overread_bytes: int = GUARD_BYTES) -> None:
        self.overread_bytes = overread_bytes
        self.shared: dict[Buffer, int] = {}
        self.shared_bytes = 0
        sizes: dict[object, int] = {REGISTERS: recording.registers.nbytes}
        for buffer in recording.buffers:
            if buffer.role == "private":
                sizes[buffer] = buffer.size_bytes
            elif buffer.memory == "GM":
                self.shared[buffer] = self.shared_bytes
                self.shared_bytes += _padded(buffer.size_bytes)
        for memory in ALIGNMENT:
            sizes[memory] = max(recording.chip.capacity(memory), recording.extent_of(memory))
        sizes[VECTOR_REGISTERS] = recording.extent_of(VECTOR_REGISTERS)
        if not recording.chip.unified:
            sizes |= {f"second {memory}": sizes[memory] for memory in _OF_A_VECTOR_CORE}
        self._sizes, self._offsets, self.group_bytes = sizes, {}, 0
        for region, size in sizes.items():
            self._offsets[region] = self.group_bytes
            self.group_bytes += _padded(size)
        self._groups = np.array(list(recording.streams), np.int64)
        self.total_bytes = self.shared_bytes + self.group_bytes * len(self._groups)

    def append(self, buffer: Buffer) -> int:
        """Adds a buffer that all groups share, after everything else. Returns where it starts."""
        self.shared[buffer] = self.total_bytes
        self.total_bytes += round_up(buffer.size_bytes, GUARD_BYTES) + self.overread_bytes
        return self.shared[buffer]

    def group_start(self, group: Ints) -> Ints:
        """Where a group's memories start. Its registers come first."""
        return self.shared_bytes + self.group_bytes * np.searchsorted(self._groups, group)

    def base(self, table: CallTable, slot: int, rows: Ints) -> Ints:
        """What to add to an operand's addresses to make them flat."""
        place = table.static(lambda op: self.place(op, slot), np.int64, rows)
        own = self.group_start(table.group[rows].astype(np.int64))
        base: Ints = place[:, 0] + place[:, 1] * own
        return base

    def size(self, table: CallTable, slot: int, rows: Ints) -> Ints:
        """The bytes of the tensor or memory that holds an operand."""
        return table.static(lambda op: self.place(op, slot)[2], np.int64, rows)

    def place(self, op: Op, slot: int) -> tuple[int, bool, int]:
        """Where an operand's memory starts, whether that counts from its group's, and its size."""
        if slot >= len(op.operands):
            return 0, False, 0
        return self.place_of(op.operands[slot].buffer, op.unit)

    def place_of(self, buffer: Buffer, unit: int | None) -> tuple[int, bool, int]:
        """The same for a buffer, as one of a group's cores sees it."""
        if buffer in self.shared:
            return self.shared[buffer], False, buffer.size_bytes
        region: object = buffer if buffer.role == "private" else buffer.memory
        if region in _OF_A_VECTOR_CORE and unit == VECTOR_UNITS[1]:
            region = f"second {region}"
        return self._offsets[region], True, self._sizes[region]
