"""The calls that ask about the core and the launch, and those for caches and for debugging."""

from collections.abc import Iterator
from typing import Self

from npu_model.arguments import one_of, whole_number
from npu_model.ir.index import Int
from npu_model.ir.tensor import Buffer, Tensor, rows_of
from npu_model.isa import system
from npu_model.isa.instruction import Mode
from npu_model.isa.types import BLOCK_BYTES, CUBE_UNIT, VECTOR_UNITS
from npu_model.tile.recorder import Recorder, element_bytes

SYSTEM_WORKSPACE_BYTES = 2**24


class SystemCalls(Recorder):
    _block_num: int | None = None

    def blocks(self, count: int, kind: str = "vector") -> Iterator[int]:
        """Runs the loop's body on each of the first `count` cores, as a launch of that many does.

        Args:
            count: The launch's number of blocks.
            kind: "vector" or "cube". Inside a cube core, `own_vector_core` reaches the other two.
        """
        on_cube = one_of("kind", kind, ("vector", "cube")) == "cube" or self.chip.unified
        most = self.chip.cube_cores if on_cube else self.chip.vector_cores
        self._block_num = whole_number("count", count, least=1, most=most)
        for block in range(count):
            group, unit = (block, CUBE_UNIT) if on_cube else (block // 2, VECTOR_UNITS[block % 2])
            with self._on(group, unit), self._within(vector_launch=not on_cube):
                yield block
        self._block_num = None

    def get_block_num(self) -> int:
        """The count given to `blocks`."""
        if self._block_num is None:
            raise ValueError("get_block_num is known only inside `for _ in b.blocks(count)`")
        return self._block_num

    def get_block_idx(self) -> int:
        """The present core's number among the cube cores, or among the vector cores."""
        if self._in_block:
            raise ValueError("cores share the recording of a call(); pass it the block's index")
        group, unit = self._context[:2]
        return 2 * group + VECTOR_UNITS.index(unit) if unit in VECTOR_UNITS else group

    def get_sub_block_idx(self) -> int:
        """Which of its cube core's two vector cores this is; 0 if it has no partner."""
        self._require_split("get_sub_block_idx")
        return int(self._context.unit == VECTOR_UNITS[1] and not self._context.vector_launch)

    def get_sub_block_num(self) -> int:
        """2 on a vector core, as in a mixed kernel; 1 on a cube core and in vector `blocks`."""
        self._require_split("get_sub_block_num")
        return 2 if self._context.unit in VECTOR_UNITS and not self._context.vector_launch else 1

    def get_data_block_size_in_bytes(self) -> int:
        """The unit of strides and of aligned copies."""
        return BLOCK_BYTES

    def get_t_pipe_ptr(self) -> Self:
        """The builder itself, which hands out buffers and queues as a TPipe does."""
        return self

    def get_sys_work_space_ptr(self) -> Tensor:
        """The 16 MiB of GM that the runtime reserves for the library, as bytes."""
        name = "system workspace"
        found = next((b for b in self._buffers if b.name == name), None)
        return (
            Tensor(found, found.dtype)
            if found
            else self._global(name, SYSTEM_WORKSPACE_BYTES, "uint8", "workspace")
        )

    def init_soc_state(self) -> None:
        """Turns atomic copies off and, except on the 310P, resets the mask and the other modes."""
        modes = [
            key[0]
            for key, _ in self._states
            if isinstance(key, tuple) and isinstance(key[0], Mode) and key[1] == self._context.unit
            if self.chip.family in key[0].reset_by_init
        ]
        for mode in modes:
            self._set_state((mode, self._context.unit), None, None)
        self._record(system.INIT_SOC_STATE)

    def data_cache_clean_and_invalid(self, tensor: Tensor, *, entire: bool = False) -> None:
        """Writes back and drops the scalar unit's cache line at `tensor`, or every line.

        `tensor` is in GM or, except on the 310P, in UB. A call for UB writes nothing back to GM.
        """
        element_bytes(system.DATA_CACHE_CLEAN_AND_INVALID, tensor)
        in_gm = one_of("the memory of a cached tensor", tensor.memory, ("GM", "UB")) == "GM"
        row = system.DATA_CACHE_CLEAN_AND_INVALID if in_gm else system.DATA_CACHE_CLEAN_UB
        self._record(row, attributes={"entire": entire})
        # It is complete when the scalar unit moves on, so whatever is issued later follows it.
        with self._within(listed=False, timed=False):
            self._barrier("S")

    def i_cache_pre_load(self, length: int) -> None:
        """Fetches `length` times 2 KiB of code ahead. Only the cost of the call is modelled."""
        field = "length on a vector core" if self._context.unit in VECTOR_UNITS else "length"
        self._record(system.I_CACHE_PRE_LOAD, fields={field: length})

    def dump_tensor(
        self, tensor: Tensor, name: str, count: int, *, row: Int = 0, rows: int = 1
    ) -> None:
        """Makes `execute` return `count` elements of an on-chip tensor, as they are at this point.

        It takes no time and orders nothing.

        Args:
            tensor: In UB, L1 or L0C. Dumps of GM are not modelled.
            name: Its key among the outputs, where it is `[rows, count]`.
            count: Elements, up to 30 KiB of them. The chip prints nothing for more.
            row: Where this call's values go, such as a loop's index or the core's number.
            rows: How many rows there are; the same in each call with this name.
        """
        size, shape = element_bytes(system.DUMP_TENSOR, tensor), (rows, count)
        found: Buffer | None = next(
            (b for b in self._buffers if (b.name, b.role) == (name, "dump")), None
        )
        dump = (
            Tensor(found, found.dtype) if found else self._global(name, shape, tensor.dtype, "dump")
        )
        if dump.buffer.shape != shape:
            raise ValueError(
                f"the dump {name!r} is {dump.buffer.shape}; got rows and count {shape}"
            )
        ends = (rows_of(end, 1, count, count * size) for end in (dump[row * count], tensor))
        with self._within(timed=False):
            self._record(system.DUMP_TENSOR, *ends, fields={"count": count})

    def _require_split(self, name: str) -> None:
        if self.chip.unified:
            raise ValueError(f"the {self.chip.name} has no {name}: its cores are not split")
