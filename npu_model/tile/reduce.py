"""The vector unit's calls that move values between lanes: sums, spreads, gathers, transposes."""

from npu_model.arguments import whole_number
from npu_model.ir.index import Int, checked_size
from npu_model.ir.tensor import Access, Tensor, rows_of
from npu_model.isa import reduce
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, REPEAT_BYTES
from npu_model.tile.lanewise import checked_strides
from npu_model.tile.recorder import Recorder, element_bytes

_BLOCKS = REPEAT_BYTES // BLOCK_BYTES


class ReduceCalls(Recorder):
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
        self._reduce(reduce.WHOLE_REDUCE_SUM, dst, a, mask, repeats, strides)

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
        self._reduce(reduce.WHOLE_REDUCE_MAX, dst, a, mask, repeats, strides)

    def brcb(self, dst: Tensor, a: Tensor, repeats: int) -> None:
        """Spreads each of `8 * repeats` values over a whole 32-byte block."""
        size = element_bytes(reduce.BRCB, dst, a)
        lanes = REPEAT_BYTES // size
        self._record(
            reduce.BRCB,
            rows_of(dst, whole_number("repeats", repeats, least=0), lanes, REPEAT_BYTES),
            Access(a, repeats, lanes, _BLOCKS * size, BLOCK_BYTES // size, size, 0),
            fields={"repeats": repeats},
        )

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
        element_bytes(reduce.GATHER, offsets)
        size = element_bytes(reduce.GATHER, dst, a)
        lanes, start = REPEAT_BYTES // size, a.offset_bytes + base_bytes
        if stride_bytes is None:
            # An operand with its own repeats is not cut to the call's count.
            whole = rows_of(Tensor(a.buffer, a.dtype), 1, a.buffer.size_bytes // size, 0)
            source, base = whole._replace(exact=False), start
        else:
            stride = whole_number("stride_bytes", stride_bytes, least=0)
            first = Tensor(a.buffer, a.dtype, start)
            source, base = Access(first, 0, lanes, lanes * stride, 1, stride, 0), 0
        self._record(
            reduce.GATHER,
            rows_of(dst, 0, lanes, REPEAT_BYTES),
            source,
            rows_of(offsets, 0, lanes, lanes * offsets.dtype.itemsize),
            fields={"base": base},
            count=count,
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
        size = element_bytes(reduce.TRANS_DATA_TO_5HD, dst, a)
        block, repeats = BLOCK_BYTES // size, checked_size("repeats", repeats)
        rows = checked_strides("row_strides", row_strides, 2)
        steps = checked_strides("repeat_strides", repeat_strides, 2)
        dst_row, src_row, dst_step, src_step = (n * BLOCK_BYTES for n in (*rows, *steps))
        self._record(
            reduce.TRANS_DATA_TO_5HD,
            rows_of(dst, repeats, FRACTAL * block, dst_step, dst_row),
            Access(a, repeats, FRACTAL * block, src_step, block, size, src_row),
            fields={"repeats": repeats, "repeat_strides": steps},
        )

    def _reduce(
        self,
        instruction: Instruction,
        dst: Tensor,
        a: Tensor,
        mask: Int,
        repeats: Int,
        strides: tuple[int, int],
    ) -> None:
        size = element_bytes(instruction, dst, a)
        dst_stride, src_stride = checked_strides("the repeat strides", strides, 2)
        self._record(
            instruction,
            rows_of(dst, checked_size("repeats", repeats), 1, dst_stride * size),
            rows_of(a, repeats, checked_size("mask", mask), src_stride * BLOCK_BYTES),
            fields={"mask": mask, "repeats": repeats},
        )
