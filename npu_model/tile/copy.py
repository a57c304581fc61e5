"""Copies between memories."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from npu_model.arguments import round_up, whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Access, Buffer, Tensor, broadcast, rows_of
from npu_model.isa import copy
from npu_model.isa.copy import MAX_BURSTS, MAX_UINT16
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, RESULT_FRACTAL_BYTES, VECTOR_REGISTERS
from npu_model.tile.copy_modes import CopyModes
from npu_model.tile.recorder import Number, element_bytes
from npu_model.tile.scalar import ScalarCalls
from npu_model.tile.system import SystemCalls

_TO_TABLES = {"BT": copy.DATA_COPY_BIAS, "FB": copy.DATA_COPY_SCALES}
# The paths that `data_copy` does not take, and the call that does.
_OTHER_CALLS = {
    **dict.fromkeys(itertools.product(("GM", "L1"), ("L0A", "L0B")), "load_data"),
    **dict.fromkeys((("L0C", "GM"), ("L0C", "L1")), "fixpipe or data_copy_from_l0c"),
    ("UB", "L0C"): "broadcast_vec_to_mm",
}


class CopyCalls(CopyModes, ScalarCalls, SystemCalls):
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
        fractal of 32-bit sums. A copy to the bias table widens 16-bit floats, and its `block_len`
        counts the source's blocks.
        """
        element_bytes(copy.DATA_COPY, dst, src)
        if (count is None) == (block_len is None):
            raise TypeError("data_copy takes either count, in elements, or block_len, in blocks")
        if (path := (src.memory, dst.memory)) in _OTHER_CALLS and self.chip.copy_pipe(*path):
            raise ValueError(
                f"data_copy does not go from {path[0]} to {path[1]}; use {_OTHER_CALLS[path]}"
            )
        if dst.memory == "FB" and not _is_one(block_count):
            raise ValueError("a data_copy of several bursts to FB is not modelled; make one each")
        block = RESULT_FRACTAL_BYTES if src.memory == "L0C" else BLOCK_BYTES
        fields = {"block_count": block_count, "src_stride": src_stride, "dst_stride": dst_stride}
        fields |= self._loop_start(dst, src)
        if block_len is not None:
            fields["block_len"] = checked_size("block_len", block_len)
            count = block_len * (block // src.dtype.itemsize)
        assert count is not None
        within = {dst.memory, src.memory} == {"UB", "L1"}
        row = copy.DATA_COPY_UB_AND_L1 if within else _TO_TABLES.get(dst.memory, copy.DATA_COPY)
        for to, source in self._looped(row, dst, src):
            written = _bursts(
                to, block_count, count, checked_size("dst_stride", dst_stride) * block
            )
            read = _bursts(
                source, block_count, count, checked_size("src_stride", src_stride) * block
            )
            self._copy((row, copy.DATA_COPY_ATOMIC), written, read, fields=fields)

    def data_copy_pad(
        self,
        dst: Tensor,
        src: Tensor,
        count: Int,
        *,
        rows: Int = 1,
        pitches: tuple[Int, Int],
        left: int = 0,
        right: int = 0,
        value: Number | None = None,
        compact: bool = False,
    ) -> None:
        """Copies rows of any length between GM and UB. The 310P lacks this call.

        On chip a row always fills its last block. Without `left` or `right`, the row's first
        element fills it. With either, `value` does.

        Args:
            dst: In GM or UB; on the 950 also in L1.
            src: In UB or GM.
            count: The elements of a row.
            rows: How many rows.
            pitches: From the start of one row to the next, in elements: (dst, src).
            left: Elements of padding before each row on chip, up to 32 bytes.
            right: The same after it.
            value: The padding. By default that of `set_pad_value`, or else undefined.
            compact: The 950's mode in which rows follow each other in UB with no padding.
        """
        size = element_bytes(copy.DATA_COPY_PAD, dst, src)
        rows, count = checked_size("rows", rows), checked_size("count", count)
        dst_pitch, src_pitch = _checked_pitches(pitches)
        padding = whole_number("left", left, least=0) + whole_number("right", right, least=0)
        if (loads := src.memory == "GM") == (dst.memory == "GM"):
            raise ValueError(
                f"data_copy_pad needs exactly one end in GM; got {src.memory} to {dst.memory}"
            )
        if (padding and (compact or not loads)) or (value is not None and not loads):
            raise ValueError("data_copy_pad pads only rows that it brings on chip, unless compact")
        if value is not None and size == 8 and value != 0:
            raise ValueError(f"the padding of a 64-bit type must be 0; got {value!r}")
        fields = {"rows": rows, "count": count, "left": left, "right": right}
        fields |= self._loop_start(dst, src)
        if not _is_one(rows):
            dst_gap, src_gap = (dst_pitch - count - padding) * size, (src_pitch - count) * size
            gaps = (src_gap, dst_gap) if loads else (dst_gap, src_gap)
            fields |= dict(zip((copy.GM_GAP, copy.UB_GAP), gaps, strict=True))
            if loads and self.chip.family == "950":
                fields |= {copy.READ_GAP: fields.pop(copy.GM_GAP), "src_pitch": src_pitch}
            if compact and fields[copy.UB_GAP] != 0:
                raise ValueError("in the compact mode the pitch in UB must be the count")
        forms = _pad_rows(dst, left, compact)
        for to, source in self._looped(forms[0], dst, src):
            written = rows_of(to[left], rows, count, dst_pitch * size)
            read = rows_of(source, rows, count, src_pitch * size)
            self._copy(forms, written, read, fields=fields)
            if loads and compact:
                self._pad(rows_of(to, 1, rows * count, 0), None, (0, 0), value)
            elif loads:
                self._pad(
                    written._replace(tensor=to), None if padding else read, (left, right), value
                )

    def data_copy_nd2nz(
        self,
        dst: Tensor,
        src: Tensor,
        rows: int,
        columns: int,
        *,
        src_pitch: int | None = None,
        dst_c0_stride: int | None = None,
        dst_n_stride: int = 1,
        matrices: int = 1,
        src_matrix_stride: int = 0,
        dst_matrix_stride: int = 0,
    ) -> None:
        """Copies row-major matrices from GM as NZ: strips that are one block wide.

        Zeros fill the last block of each row.

        Args:
            dst: In L1 or UB.
            src: In GM. The 950 also takes one matrix from UB to L1, if UB has room for the result.
            rows: Of each matrix.
            columns: Of each matrix.
            src_pitch: Elements from one row to the next; by default `columns`.
            dst_c0_stride: Blocks from one strip to the next; by default `rows`, rounded up to 16.
            dst_n_stride: Blocks from one row of a strip to the next.
            matrices: How many.
            src_matrix_stride: Elements from one matrix to the next.
            dst_matrix_stride: The same in the destination.
        """
        size = element_bytes(copy.DATA_COPY_ND2NZ, dst, src)
        row = copy.DATA_COPY_ND2NZ_UB if dst.memory == "UB" else copy.DATA_COPY_ND2NZ
        height = round_up(whole_number("rows", rows, least=0), FRACTAL)
        whole, rest = divmod(whole_number("columns", columns, least=0), BLOCK_BYTES // size)
        pitch = max(columns, 1) if src_pitch is None else src_pitch
        strip = max(height, 1) if dst_c0_stride is None else dst_c0_stride
        fields = {"rows": rows, "columns": columns, "src_pitch": pitch}
        fields |= {"dst_c0_stride": strip, "dst_n_stride": dst_n_stride}
        fields |= _of_matrices(matrices, src_matrix_stride, dst_matrix_stride)
        if (src.memory, dst.memory) == ("UB", "L1"):
            whole_number("matrices from UB", matrices, least=1, most=1)
            blocks = (whole + bool(rest) - 1) * strip + (rows - 1) * dst_n_stride + 1
            row = copy.nd2nz_from_ub(blocks * BLOCK_BYTES)
        for n in self._passes(row, matrices):
            to, step = dst[n * dst_matrix_stride], dst_n_stride * BLOCK_BYTES
            written = rows_of(to, rows, columns, step, strip * BLOCK_BYTES)
            read = rows_of(src[n * src_matrix_stride], rows, columns, pitch * size)
            self._record(row, written, read, fields=fields)
            if rest:
                last = rows_of(to[whole * strip * written.block], rows, rest, step)
                zero = broadcast(self._in_register(0, dst.dtype))
                self._complete_blocks(copy.ND2NZ_ZEROS, last, zero, self._copy_pipe(written, read))

    def data_copy_nz2nd(
        self,
        dst: Tensor,
        src: Tensor,
        rows: int,
        columns: int,
        *,
        dst_pitch: int | None = None,
        src_n_stride: int | None = None,
        matrices: int = 1,
        src_matrix_stride: int = 1,
        dst_matrix_stride: int = 1,
    ) -> None:
        """Copies matrices from UB, where they lie in strips of 16 columns, to rows in GM.

        Args:
            dst: In GM.
            src: In UB.
            rows: Of each matrix.
            columns: Of each matrix: a multiple of 16.
            dst_pitch: Elements from one row to the next; by default `columns`.
            src_n_stride: From one strip to the next, in 16 elements; by default `rows`.
            matrices: How many.
            src_matrix_stride: From one matrix to the next, in 256 elements.
            dst_matrix_stride: The same in the destination, in elements.
        """
        size = element_bytes(copy.DATA_COPY_NZ2ND, dst, src)
        pitch = columns if dst_pitch is None else dst_pitch
        strip = rows if src_n_stride is None else src_n_stride
        fields = {"rows": rows, "columns": columns, "dst_pitch": pitch, "src_n_stride": strip}
        fields |= _of_matrices(matrices, src_matrix_stride, dst_matrix_stride)
        require_rows_apart("dst_pitch", pitch, rows, columns)
        forms, line = (copy.DATA_COPY_NZ2ND, copy.DATA_COPY_NZ2ND_ATOMIC), FRACTAL * size
        for n in self._passes(forms[0], matrices):
            source = src[n * src_matrix_stride * FRACTAL**2]
            read = Access(source, rows, columns, line, FRACTAL, strip * line, size)
            written = rows_of(dst[n * dst_matrix_stride], rows, columns, pitch * size)
            self._copy(forms, written, read, fields=fields)

    def data_copy_transposed(
        self, dst: Tensor, src: Tensor, rows: Int, columns: int, *, dst_pitch: int
    ) -> None:
        """Copies a packed row-major matrix from GM so that each column becomes a row in UB.

        It is the 950's multi-dimensional DataCopy. `dst_pitch` is in elements.
        """
        size = element_bytes(copy.DATA_COPY_TRANSPOSED, dst, src)
        whole_number("columns", columns, least=1)
        require_rows_apart("dst_pitch", dst_pitch, columns, checked_size("rows", rows))
        written = rows_of(dst, columns, rows, dst_pitch * size)
        read = Access(src, columns, rows, size, 1, columns * size, 0)
        fields = {"rows": rows, "columns": columns, "dst_pitch": dst_pitch}
        self._record(copy.DATA_COPY_TRANSPOSED, written, read, fields=fields)

    def copy_rows(
        self, dst: Tensor, src: Tensor, count: int, *, rows: int = 1, pitches: tuple[int, int]
    ) -> None:
        """`data_copy_pad` where the chip has it, and otherwise what a port has to do instead.

        On the 310P each row's whole blocks go by `data_copy` and the rest through the scalar
        unit. Flags make all of it count as work of the copy's own pipe. Rows that are too many or
        too far apart for one call take several. Scalar stores into GM are flushed at the end, but
        no other core may be writing to their 64-byte cache lines.
        """
        size = element_bytes(copy.DATA_COPY, dst, src)
        dst_pitch, src_pitch = _checked_pitches(pitches)
        if copy.DATA_COPY_PAD.name in self.chip["missing_calls"]:
            self._copy_rows_by_blocks(dst, src, count, rows, pitches)
            return
        if dst.memory == "L1" and self.chip.family == "A2" and _is_one(rows):
            # Strips of one row, one block apart, are that row again.
            self.data_copy_nd2nz(dst, src, 1, count, dst_c0_stride=1)
            return
        gaps = [(pitch - count) * size for pitch in (dst_pitch, src_pitch)]
        fits = all(isinstance(gap, Index) or 0 <= gap <= copy.MAX_PAD_GAP_BYTES for gap in gaps)
        for first, some in self._in_calls(rows, MAX_BURSTS if fits else 1):
            to, source = dst[first * dst_pitch], src[first * src_pitch]
            self.data_copy_pad(to, source, count, rows=some, pitches=pitches)

    def copy_matrix(
        self, dst: Tensor, src: Tensor, rows: int, columns: int, *, src_pitch: int
    ) -> None:
        """`data_copy_nd2nz` for any pitch. One that its field cannot hold takes a call a row."""
        if whole_number("src_pitch", src_pitch, least=1) <= MAX_UINT16:
            self.data_copy_nd2nz(dst, src, rows, columns, src_pitch=src_pitch)
            return
        block = BLOCK_BYTES // element_bytes(copy.DATA_COPY_ND2NZ, dst, src)
        for row in self.repeat(rows):
            to, source = dst[row * block], src[row * src_pitch]
            self.data_copy_nd2nz(to, source, 1, columns, dst_c0_stride=round_up(rows, FRACTAL))

    def _in_calls(self, rows: Int, most: int) -> Iterable[tuple[Int, Int]]:
        """The first row and the number of rows of each call."""
        if isinstance(rows, Index):
            return [(0, rows)] if most > 1 else ((row, 1) for row in self.repeat(rows))
        return [(0, rows)] if rows <= most else self.pieces(rows, most)

    def _copy_rows_by_blocks(
        self, dst: Tensor, src: Tensor, count: int, rows: int, pitches: tuple[int, int]
    ) -> None:
        block = BLOCK_BYTES // dst.dtype.itemsize
        blocks, rest = divmod(whole_number("count", count, least=0), block)
        if rest and self._atomic(dst):
            raise ValueError("the scalar stores that end a row are not atomic; copy whole blocks")
        dst_gap, src_gap = gaps = [pitch // block - blocks for pitch in pitches]
        aligned = not any(pitch % block for pitch in pitches) and min(pitches) >= count
        if blocks and aligned and max(gaps) <= MAX_UINT16:
            strides = {"block_len": blocks, "dst_stride": dst_gap, "src_stride": src_gap}
            for first, some in self._in_calls(rows, MAX_BURSTS):
                to, source = dst[first * pitches[0]], src[first * pitches[1]]
                self.data_copy(to, source, block_count=some, **strides)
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
            if dst.memory == "GM":
                # A line that is written back later would undo a later copy into it.
                self.data_cache_clean_and_invalid(dst, entire=True)
            self._order("S", pipe)

    def _pad(
        self, rows: Access, first: Access | None, sides: tuple[int, int], value: Number | None
    ) -> None:
        """Writes around `rows`: the first element of each row of `first`, or else the padding."""
        (left, right), dtype = sides, rows.tensor.dtype
        if not isinstance(rows.lanes, Index) and not rows.lanes:
            return
        if first is not None:
            filler = first._replace(block=1, block_stride=0, lane_stride=0)
        elif (value := self._own_mode(copy.PAD_VALUE) if value is None else value) is not None:
            filler = broadcast(self._in_register(value, dtype))
        else:
            filler = broadcast(Tensor(self._undefined, dtype))
        with self._part_of(copy.DATA_COPY_PAD):
            for row, start, lanes in (
                (copy.LEFT_PADDING, 0, left),
                (copy.RIGHT_PADDING, left + rows.lanes, right),
            ):
                if lanes:
                    written = rows._replace(tensor=rows.tensor[start], lanes=lanes)
                    read = filler._replace(repeats=rows.repeats, lanes=lanes)
                    self._record(row, written, read, pipe="MTE2")
        padded = rows._replace(lanes=left + rows.lanes + right)
        self._complete_blocks(copy.RIGHT_PADDING, padded, filler, "MTE2")

    @functools.cached_property
    def _undefined(self) -> Buffer:
        """Bytes that take no room and are never written, so that `check` follows their copies."""
        ends = [b.at + b.size_bytes for b in self._buffers if b.memory == VECTOR_REGISTERS]
        at = round_up(max(ends, default=0), BLOCK_BYTES)
        self._buffers.append(Buffer("padding with no value", VECTOR_REGISTERS, BLOCK_BYTES, at))
        return self._buffers[-1]

    def _complete_blocks(
        self, row: Instruction, rows: Access, filler: Access, pipe: str | None
    ) -> None:
        """Fills what each of `rows` leaves of its last block."""
        fields, filled = {}, rows.lanes
        if isinstance(filled, Index):
            fields, lanes = {copy.FILLED: filled}, rows.block
        elif not (lanes := -filled % rows.block):
            return
        # A buffer owns the rest of its last block, whatever size it was declared with, so these
        # bytes are followed only if they are undefined.
        exact = filler.tensor.memory == VECTOR_REGISTERS
        written = rows._replace(tensor=rows.tensor[filled], lanes=lanes, exact=exact)
        read = filler._replace(repeats=rows.repeats, lanes=lanes)
        with self._part_of(row):
            self._record(row, written, read, fields=fields, pipe=pipe)


def require_rows_apart(name: str, pitch: Int, rows: Int, length: Int) -> None:
    """The chip writes overlapping rows in no fixed order."""
    if not _is_one(rows) and _is_negative(checked_size(name, pitch) - length):
        raise ValueError(f"{name} must be at least {length}, or the rows overlap; got {pitch}")


def _is_one(number: Int) -> bool:
    return not isinstance(number, Index) and number == 1


def _is_negative(number: Int) -> bool:
    return not isinstance(number, Index) and number < 0


def _pad_rows(dst: Tensor, left: int, compact: bool) -> tuple[Instruction, Instruction]:
    if compact:
        row = copy.DATA_COPY_PAD_COMPACT_L1 if dst.memory == "L1" else copy.DATA_COPY_PAD_COMPACT
        return row, copy.DATA_COPY_PAD_COMPACT_ATOMIC
    if dst.memory == "L1":
        if left:
            raise ValueError("left padding of a data_copy_pad into L1 is not modelled")
        return copy.DATA_COPY_PAD_L1, copy.DATA_COPY_PAD_ATOMIC
    return copy.DATA_COPY_PAD_SHIFTED if left else copy.DATA_COPY_PAD, copy.DATA_COPY_PAD_ATOMIC


def _of_matrices(matrices: int, src_stride: int, dst_stride: int) -> dict[str, int]:
    """The strides mean nothing for one matrix."""
    strides = {"src_matrix_stride": src_stride, "dst_matrix_stride": dst_stride}
    return (
        {"matrices": matrices, **strides} if whole_number("matrices", matrices, least=0) > 1 else {}
    )


def _checked_pitches(pitches: tuple[Int, Int]) -> list[Int]:
    if not isinstance(pitches, Sequence) or len(pitches) != 2:
        raise TypeError(f"pitches must be a pair (dst, src), in elements; got {pitches!r}")
    return [checked_size("each of pitches", pitch) for pitch in pitches]


def _bursts(tensor: Tensor, bursts: Int, count: Int, gap_bytes: Int) -> Access:
    step = checked_size("count", count) * tensor.dtype.itemsize + gap_bytes
    return rows_of(tensor, checked_size("block_count", bursts), count, step)
