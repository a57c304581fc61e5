"""Copies between memories."""

from collections.abc import Sequence

from npu_model.arguments import ceil_div, whole_number
from npu_model.ir.index import Int, checked_size
from npu_model.ir.tensor import Access, Tensor, rows_of
from npu_model.isa import copy
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, FRACTAL_BYTES, RESULT_FRACTAL_BYTES
from npu_model.tile.loops import Loops
from npu_model.tile.recorder import element_bytes
from npu_model.tile.scalar import ScalarCalls


class CopyCalls(Loops, ScalarCalls):
    def data_copy(
        self,
        dst: Tensor,
        src: Tensor,
        count: Int | None = None,
        *,
        block_count: Int = 1,
        block_len: Int | None = None,
        src_stride: Int = 0,
        dst_stride: Int = 0,
    ) -> None:
        """Copies `count` elements, or `block_count` bursts of `block_len` blocks.

        The strides are the gaps between bursts. A block is 32 bytes; from L0C it is a 16x16
        fractal of fp32, as in the vendor's matrix mode.
        """
        size = element_bytes(copy.DATA_COPY, dst, src)
        if (count is None) == (block_len is None):
            raise TypeError("data_copy takes either count, in elements, or block_len, in blocks")
        block = RESULT_FRACTAL_BYTES if src.memory == "L0C" else BLOCK_BYTES
        if block_len is not None:
            count = checked_size("block_len", block_len) * (block // size)
        assert count is not None
        written, read = (
            _bursts(tensor, block_count, count, checked_size(name, gap) * block)
            for tensor, name, gap in (
                (dst, "dst_stride", dst_stride),
                (src, "src_stride", src_stride),
            )
        )
        self._record(copy.DATA_COPY, written, read)

    def data_copy_pad(
        self, dst: Tensor, src: Tensor, count: Int, *, rows: Int = 1, pitches: tuple[Int, Int]
    ) -> None:
        """Copies rows of any length between GM and UB. `pitches` is (dst, src), in elements.

        The rest of a row's last block in UB is left as it was. The 310P lacks this call.
        """
        size = element_bytes(copy.DATA_COPY_PAD, dst, src)
        written, read = (
            rows_of(tensor, checked_size("rows", rows), checked_size("count", count), pitch * size)
            for tensor, pitch in zip((dst, src), _checked_pitches(pitches), strict=True)
        )
        self._record(copy.DATA_COPY_PAD, written, read)

    def data_copy_nd2nz(
        self, dst: Tensor, src: Tensor, rows: int, columns: int, *, src_pitch: int | None = None
    ) -> None:
        """Copies a row-major matrix from GM into L1 as NZ fractals. `src_pitch` is in elements."""
        size = element_bytes(copy.DATA_COPY_ND2NZ, dst, src)
        whole_number("rows", rows, least=1)
        whole_number("columns", columns, least=1)
        pitch = columns if src_pitch is None else whole_number("src_pitch", src_pitch, least=1)
        written = rows_of(dst, rows, columns, BLOCK_BYTES, ceil_div(rows, FRACTAL) * FRACTAL_BYTES)
        self._record(copy.DATA_COPY_ND2NZ, written, rows_of(src, rows, columns, pitch * size))

    def data_copy_transposed(
        self, dst: Tensor, src: Tensor, rows: Int, columns: int, *, dst_pitch: int
    ) -> None:
        """Copies a packed row-major matrix from GM so that each column becomes a row in UB.

        It is the 950's multi-dimensional DataCopy. `dst_pitch` is in elements.
        """
        size = element_bytes(copy.DATA_COPY_TRANSPOSED, dst, src)
        whole_number("columns", columns, least=1)
        written = rows_of(dst, columns, checked_size("rows", rows), dst_pitch * size)
        read = Access(src, columns, rows, size, 1, columns * size, 0)
        self._record(copy.DATA_COPY_TRANSPOSED, written, read)

    def copy_rows(
        self, dst: Tensor, src: Tensor, count: int, *, rows: int = 1, pitches: tuple[int, int]
    ) -> None:
        """`data_copy_pad` where the chip has it, and otherwise what a port has to do instead.

        On the 310P each row's whole blocks go by `data_copy` and the rest through the scalar
        unit. Flags make all of it count as work of the copy's own pipe.
        """
        if copy.DATA_COPY_PAD.name not in self.chip["missing_calls"]:
            self.data_copy_pad(dst, src, count, rows=rows, pitches=pitches)
            return
        block = BLOCK_BYTES // element_bytes(copy.DATA_COPY, dst, src)
        blocks, rest = divmod(whole_number("count", count, least=0), block)
        _checked_pitches(pitches)
        if blocks and all(pitch >= count and not pitch % block for pitch in pitches):
            dst_gap, src_gap = (pitch // block - blocks for pitch in pitches)
            strides = {"dst_stride": dst_gap, "src_stride": src_gap}
            self.data_copy(dst, src, block_count=rows, block_len=blocks, **strides)
        elif blocks:
            for row in self.repeat(rows):
                self.data_copy(dst[row * pitches[0]], src[row * pitches[1]], blocks * block)
        if rest:
            pipe = "MTE3" if dst.memory == "GM" else "MTE2"
            self._order(pipe, "S")
            for row in self.repeat(rows):
                for column in self.repeat(rest):
                    at = blocks * block + column
                    value = self.get_value(src, row * pitches[1] + at)
                    self.set_value(dst, row * pitches[0] + at, value)
            self._order("S", pipe)


def _checked_pitches(pitches: tuple[Int, Int]) -> list[Int]:
    if not isinstance(pitches, Sequence) or len(pitches) != 2:
        raise TypeError(f"pitches must be a pair (dst, src), in elements; got {pitches!r}")
    return [checked_size("each of pitches", pitch) for pitch in pitches]


def _bursts(tensor: Tensor, bursts: Int, count: Int, gap_bytes: Int) -> Access:
    step = checked_size("count", count) * tensor.dtype.itemsize + gap_bytes
    return rows_of(tensor, checked_size("block_count", bursts), count, step)
