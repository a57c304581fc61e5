"""The vector unit's calls, under AscendC's names and in its units."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from npu_model.arguments import whole_number
from npu_model.tile import isa
from npu_model.tile.index import Int, checked_size
from npu_model.tile.isa import Instruction
from npu_model.tile.scalars import Number, Scalars
from npu_model.tile.tensor import (
    BLOCK_BYTES,
    FLOAT32,
    FRACTAL,
    INT32,
    REPEAT_BYTES,
    VECTOR_REGISTERS,
    Access,
    Buffer,
    Tensor,
    broadcast,
    rows_of,
)

MAX_REPEATS = 255
_BLOCKS = REPEAT_BYTES // BLOCK_BYTES

# Stands for the UB that the vendor's library borrows inside a call done in software.
LIBRARY_SCRATCH = Tensor(Buffer("library scratch", "UB", 8192), FLOAT32)


class Repeats(TypedDict, total=False):
    """Turns a vector call into its repeated form, in which `count` is the mask of each repeat.

    Strides are in 32-byte blocks, one for each tensor in the call's order. By default blocks
    and repeats follow each other without a gap.
    """

    repeats: Int
    block_strides: Sequence[int]
    repeat_strides: Sequence[int]


class Vectors(Scalars):
    def add(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a + b` over `count` elements. See `Repeats` for the repeated form."""
        self._vector(isa.ADD, (dst, a, b), count, form)

    def sub(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.SUB, (dst, a, b), count, form)

    def mul(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MUL, (dst, a, b), count, form)

    def div(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.DIV, (dst, a, b), count, form)

    def max(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MAX, (dst, a, b), count, form)

    def min(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MIN, (dst, a, b), count, form)

    def mul_add_dst(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]
    ) -> None:
        """`dst += a * b`."""
        self._vector(isa.MUL_ADD_DST, (dst, a, b), count, form)

    def adds(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a + s`, for a number or a `Scalar`, which is first rounded to the type of `a`."""
        self._vector(isa.ADDS, (dst, a), count, form, s)

    def muls(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MULS, (dst, a), count, form, s)

    def maxs(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MAXS, (dst, a), count, form, s)

    def mins(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.MINS, (dst, a), count, form, s)

    def axpy(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst += a * s`."""
        self._vector(isa.AXPY, (dst, a), count, form, s)

    def leaky_relu(
        self, dst: Tensor, a: Tensor, slope: Number, count: Int, **form: Unpack[Repeats]
    ) -> None:
        """`dst = a if a >= 0 else a * slope`, for float16 and float32."""
        self._vector(isa.LEAKY_RELU, (dst, a), count, form, slope)

    def copy(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a`, on the vector unit. The 310P lacks it."""
        self._vector(isa.COPY, (dst, a), count, form)

    def abs(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.ABS, (dst, a), count, form)

    def exp(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.EXP, (dst, a), count, form)

    def sqrt(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        self._vector(isa.SQRT, (dst, a), count, form)

    def cast(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """Converts between fp32 and a 16-bit float, to nearest even."""
        if {dst.dtype.itemsize, a.dtype.itemsize} != {2, 4}:
            raise TypeError(f"cast goes between float32 and 16 bits; got {a.dtype} to {dst.dtype}")
        self._vector(isa.CAST, (dst, a), count, form)

    def duplicate(self, dst: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """Fills `dst` with `s`."""
        self._vector(isa.DUPLICATE, (dst,), count, form, s)

    def whole_reduce_sum(
        self,
        dst: Tensor,
        a: Tensor,
        mask: Int,
        repeats: Int = 1,
        *,
        dst_repeat_stride: int = 1,
        src_repeat_stride: int = _BLOCKS,
    ) -> None:
        """Sums each repeat as a tree of neighbours. The stride of `dst` is in elements."""
        strides = dst_repeat_stride, src_repeat_stride
        self._reduce(isa.WHOLE_REDUCE_SUM, dst, a, mask, repeats, strides)

    def whole_reduce_max(
        self,
        dst: Tensor,
        a: Tensor,
        mask: Int,
        repeats: Int = 1,
        *,
        dst_repeat_stride: int = 1,
        src_repeat_stride: int = _BLOCKS,
    ) -> None:
        """The largest value of each repeat, without its index."""
        strides = dst_repeat_stride, src_repeat_stride
        self._reduce(isa.WHOLE_REDUCE_MAX, dst, a, mask, repeats, strides)

    def brcb(self, dst: Tensor, a: Tensor, repeats: int) -> None:
        """Spreads each of `8 * repeats` values over a whole 32-byte block."""
        size = _checked_operands(isa.BRCB, (dst, a))
        whole_number("repeats", repeats, least=0, most=MAX_REPEATS)
        lanes, software = REPEAT_BYTES // size, self._in_software(isa.BRCB)
        source = Access(a, repeats, lanes, _BLOCKS * size, BLOCK_BYTES // size, size, 0)
        with self._within(timed=not software):
            self._emit(isa.BRCB, rows_of(dst, repeats, lanes, REPEAT_BYTES), source)
        if software:
            self._software_steps(isa.BRCB, 2 * repeats)

    def create_vec_index(self, dst: Tensor, first: Int, count: int) -> None:
        """Writes the int32 values `first, first + 1, ...`."""
        _checked_operands(isa.CREATE_VEC_INDEX, (dst,))
        whole_number("count", count, least=0)
        lanes, software = REPEAT_BYTES // INT32.itemsize, self._in_software(isa.CREATE_VEC_INDEX)
        with self._within(timed=not software):
            access = rows_of(dst, 0, lanes, REPEAT_BYTES)
            self._emit(isa.CREATE_VEC_INDEX, access, count=count, immediate=first)
        if software:
            with self._steps_of(isa.CREATE_VEC_INDEX):
                for _ in self.repeat(min(count, _BLOCKS)):
                    self.set_value(LIBRARY_SCRATCH, 0, 0.0)
            # One Adds for each further block of the first repeat, then for each further repeat.
            adds = (min(count, lanes) - 1) // _BLOCKS + (count - 1) // lanes
            self._software_steps(isa.CREATE_VEC_INDEX, max(adds, 0))

    def gather(
        self,
        dst: Tensor,
        a: Tensor,
        offsets: Tensor,
        base_bytes: Int,
        count: Int,
        *,
        stride_bytes: int | None = None,
    ) -> None:
        """`dst[i]` is the element `base_bytes + offsets[i]` bytes into `a`.

        Offsets are data, which `check` never sees: it takes all of `a`'s buffer to be read,
        unless `stride_bytes` promises that `offsets[i] == i * stride_bytes`.
        """
        size = _checked_operands(isa.GATHER, (dst, a))
        if offsets.dtype != INT32 or offsets.memory != "UB":
            raise TypeError(f"offsets must be int32 in UB; got {offsets.dtype} in {offsets.memory}")
        lanes = REPEAT_BYTES // size
        start = Tensor(a.buffer, a.dtype, a.offset_bytes + base_bytes)
        if stride_bytes is None:
            # An operand with its own repeats is not cut to the call's count.
            source = rows_of(Tensor(a.buffer, a.dtype), 1, a.buffer.size_bytes // size, 0)
        else:
            stride = whole_number("stride_bytes", stride_bytes, least=0)
            source = Access(start, 0, lanes, lanes * stride, 1, stride, 0)
        self._emit(
            isa.GATHER,
            rows_of(dst, 0, lanes, REPEAT_BYTES),
            source,
            rows_of(offsets, 0, lanes, lanes * INT32.itemsize),
            count=checked_size("count", count),
            immediate=start.offset_bytes + a.buffer.at,
        )

    def trans_data_to_5hd(
        self,
        dst: Tensor,
        a: Tensor,
        repeats: Int,
        *,
        row_strides: tuple[int, int],
        repeat_strides: tuple[int, int],
    ) -> None:
        """Makes 16 rows of one block each in every repeat, from 16 columns of `a`.

        That transposes 16 x 16 values of 16 bits, or 8 x 16 of 32 bits.

        `row_strides` replaces the vendor's two lists of 16 row addresses. It and
        `repeat_strides` are (dst, a), in 32-byte blocks.
        """
        size = _checked_operands(isa.TRANS_DATA_TO_5HD, (dst, a))
        block = BLOCK_BYTES // size
        checked_size("repeats", repeats, MAX_REPEATS)
        dst_row, src_row = _strides("row_strides", row_strides, 2)
        dst_repeat, src_repeat = _strides("repeat_strides", repeat_strides, 2)
        self._emit(
            isa.TRANS_DATA_TO_5HD,
            rows_of(dst, repeats, FRACTAL * block, dst_repeat, dst_row),
            Access(a, repeats, FRACTAL * block, src_repeat, block, size, src_row),
        )

    def _vector(
        self,
        instruction: Instruction,
        tensors: Sequence[Tensor],
        count: Int,
        form: Repeats,
        scalar: Number | None = None,
    ) -> None:
        if unknown := form.keys() - Repeats.__annotations__.keys():
            raise TypeError(f"{instruction.name} has no argument {unknown.pop()!r}")
        if form and "repeats" not in form:
            raise TypeError(f"{instruction.name} takes strides only together with repeats")
        full = REPEAT_BYTES // _checked_operands(instruction, tensors)
        repeats = checked_size("repeats", form.get("repeats", 0), MAX_REPEATS)
        lanes = checked_size("the mask", count, full) if form else full
        packed = [full * tensor.dtype.itemsize // BLOCK_BYTES for tensor in tensors]
        steps = _strides("repeat_strides", form.get("repeat_strides", packed), len(tensors))
        gaps = _strides("block_strides", form.get("block_strides", [1] * len(packed)), len(packed))
        accesses = [
            rows_of(tensor, repeats, lanes, step, gap)
            for tensor, step, gap in zip(tensors, steps, gaps, strict=True)
        ]
        if scalar is not None:
            accesses.append(broadcast(self._operand(scalar, tensors[0].dtype), repeats, lanes))
        self._emit(instruction, *accesses, count=-1 if form else checked_size("count", count))

    def _reduce(
        self,
        instruction: Instruction,
        dst: Tensor,
        a: Tensor,
        mask: Int,
        repeats: Int,
        strides: tuple[int, int],
    ) -> None:
        size = _checked_operands(instruction, (dst, a))
        checked_size("mask", mask, REPEAT_BYTES // size)
        checked_size("repeats", repeats, MAX_REPEATS)
        dst_stride, src_stride = _strides("the repeat strides", strides, 2)
        results = rows_of(dst, repeats, 1, dst_stride // BLOCK_BYTES * size)
        self._emit(instruction, results, rows_of(a, repeats, mask, src_stride))

    def _software_steps(self, instruction: Instruction, steps: int) -> None:
        """The cost of one-repeat vector instructions, each followed by a barrier."""
        with self._steps_of(instruction):
            for _ in self.repeat(steps):
                self.adds(LIBRARY_SCRATCH, LIBRARY_SCRATCH, 0.0, _BLOCKS, repeats=1)
                self.pipe_barrier("V")


def _checked_operands(instruction: Instruction, tensors: Sequence[Tensor]) -> int:
    """The size of the widest element, which sets how many lanes a repeat has."""
    name = instruction.name
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes tensors; got {tensor!r}")
        if tensor.memory not in ("UB", VECTOR_REGISTERS):
            raise ValueError(
                f"{name} works on UB; {tensor.buffer.name!r} is in {tensor.memory}: copy it first"
            )
        if not (instruction.integer_meaning if tensor.dtype == INT32 else instruction.meaning):
            raise TypeError(f"{name} does not take {tensor.dtype}")
        if tensor.dtype != tensors[0].dtype and instruction is not isa.CAST:
            raise TypeError(
                f"{name} takes one type; got {tensors[0].dtype} and {tensor.dtype}, so cast first"
            )
    return max(tensor.dtype.itemsize for tensor in tensors)


def _strides(name: str, blocks: Sequence[int], operands: int) -> list[int]:
    if not isinstance(blocks, Sequence) or len(blocks) != operands:
        raise ValueError(f"{name} must list {operands} strides, dst first; got {blocks!r}")
    return [whole_number(name, stride, least=0) * BLOCK_BYTES for stride in blocks]
