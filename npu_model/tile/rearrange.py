"""The vector unit's calls that only move values between lanes: spreads, gathers, transposes."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from npu_model.arguments import one_of, whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Access, Tensor, broadcast, every_nth, rows_of, start_of
from npu_model.isa import rearrange
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, INT32, REPEAT_BYTES
from npu_model.tile.lanewise import checked_strides
from npu_model.tile.masks import Mask, MaskCalls
from npu_model.tile.recorder import element_bytes
from npu_model.tile.scalar import Scalar, ScalarCalls

_BLOCKS = REPEAT_BYTES // BLOCK_BYTES


class RearrangeCalls(MaskCalls, ScalarCalls):
    def brcb(
        self,
        dst: Tensor,
        a: Tensor,
        repeats: Int,
        *,
        dst_block_stride: int = 1,
        dst_repeat_stride: int = _BLOCKS,
    ) -> None:
        """Spreads each of `8 * repeats` values over a whole 32-byte block. Strides are blocks."""
        size = element_bytes(rearrange.BRCB, dst, a)
        lanes, repeats = REPEAT_BYTES // size, checked_size("repeats", repeats)
        strides = _whole(dst_repeat_stride=dst_repeat_stride, dst_block_stride=dst_block_stride)
        self._record(
            rearrange.BRCB,
            rows_of(dst, repeats, lanes, *(stride * BLOCK_BYTES for stride in strides.values())),
            Access(a, repeats, lanes, _BLOCKS * size, BLOCK_BYTES // size, size, 0),
            fields={"repeats": repeats, **strides},
        )

    def gather(
        self,
        dst: Tensor,
        a: Tensor,
        offsets: Tensor,
        base_bytes: Int,
        count: Mask,
        *,
        stride_bytes: int | None = None,
        repeats: Int | None = None,
        dst_repeat_stride: int = _BLOCKS,
    ) -> None:
        """`dst[i]` is the element `base_bytes + offsets[i]` bytes into `a`.

        With `repeats=`, `count` is instead the mask of each repeat. Offsets are data, which
        `check` never sees: it takes all of `a`'s buffer to be read, unless `stride_bytes`
        promises that `offsets[i] == i * stride_bytes`. `execute` refuses one that leaves UB.
        """
        row, counted = rearrange.GATHER, repeats is None
        element_bytes(row, offsets)
        size = element_bytes(row, dst, a)
        if counted and dst_repeat_stride != _BLOCKS:
            raise TypeError("gather takes dst_repeat_stride only together with repeats")
        if a.dtype.name in row.count_only.split() and not counted:
            raise TypeError(f"gather takes {a.dtype} only with a count, not with repeats")
        full, start = REPEAT_BYTES // size, a.offset_bytes + base_bytes
        turns, lanes, bits, total = (
            self._counted(checked_size("count", cast(Int, count)), full)
            if repeats is None
            else self._extent(row, count, repeats, full)
        )
        if stride_bytes is None:
            source, base = _whole_buffer(a), start
        else:
            stride = whole_number("stride_bytes", stride_bytes, least=0)
            first = Tensor(a.buffer, a.dtype, start)
            source, base = Access(first, turns, lanes, full * stride, 1, stride, 0), 0
        # The 950 turns offsets into indices of 16 bits for its narrow types.
        narrow = self.chip.family == "950" and size <= 2
        fields: dict[str, Int] = {"base": base, "mask": lanes, "repeats": turns}
        fields["largest offset"] = (size << 16 if narrow else 2**31) - 1
        fields |= {"base_bytes": base_bytes, "src0 start": start_of(a)}
        if isinstance(base_bytes, Index):
            fields[f"base of {8 * size}-bit values"] = base_bytes
        else:
            fields["bytes from an element to the base"] = base_bytes % size
        if dst.memory == a.memory and isinstance(apart := start_of(dst) - start_of(a), int):
            fields["distance from src0 to dst"] = abs(apart)
        step = _whole(dst_repeat_stride=dst_repeat_stride)
        self._record(
            row,
            rows_of(dst, turns, lanes, step["dst_repeat_stride"] * BLOCK_BYTES),
            source,
            rows_of(offsets, turns, lanes, full * offsets.dtype.itemsize),
            fields=fields | step,
            count=total,
            mask=bits,
        )

    def gatherb(
        self,
        dst: Tensor,
        a: Tensor,
        offsets: Tensor,
        repeats: Int,
        *,
        dst_block_stride: int = 1,
        dst_repeat_stride: int = _BLOCKS,
    ) -> None:
        """Block i of `dst` is the 32 bytes that lie `offsets[i]` bytes into `a`; 8 to a repeat.

        As for `gather`, `check` takes all of `a`'s buffer to be read. The 310P lacks it.
        """
        row = rearrange.GATHERB
        size, word = element_bytes(row, dst, a), element_bytes(row, offsets)
        lanes, repeats = REPEAT_BYTES // size, checked_size("repeats", repeats)
        strides = _whole(dst_repeat_stride=dst_repeat_stride, dst_block_stride=dst_block_stride)
        self._record(
            row,
            rows_of(dst, repeats, lanes, *(stride * BLOCK_BYTES for stride in strides.values())),
            _whole_buffer(a),
            Access(offsets, repeats, lanes, _BLOCKS * word, BLOCK_BYTES // size, word, 0),
            fields={"base": a.offset_bytes, "repeats": repeats, "src0 start": start_of(a)}
            | strides,
        )

    def gather_mask(
        self,
        dst: Tensor,
        a: Tensor,
        pattern: int | Tensor,
        count: Int | None = None,
        *,
        repeats: Int = 1,
        src_block_stride: int = 1,
        src_repeat_stride: int = _BLOCKS,
        pattern_repeat_stride: int = 0,
    ) -> Scalar:
        """Packs the lanes of `a` that `pattern` selects into `dst`, and returns how many.

        Args:
            dst: Takes the lanes of all repeats, without gaps.
            a: The values.
            pattern: 1 or 2 for the first or second of every two lanes, 3 to 6 for one of every
                four, 7 for all; or unsigned integers as wide as `a`'s, with a bit for each lane.
            count: Chooses the vendor's counter mode. It is the lanes of each repeat, which may be
                more than 256 bytes. On the 310P it is those of the whole call.
            repeats: Of 256 bytes each, or of `count` lanes.
            src_block_stride: In 32-byte blocks, as are the other two.
            src_repeat_stride: From one repeat of `a` to the next.
            pattern_repeat_stride: The same for a tensor of bits.
        """
        full = REPEAT_BYTES // element_bytes(rearrange.GATHER_MASK, dst, a)
        strides = _whole(src_repeat_stride=src_repeat_stride, src_block_stride=src_block_stride)
        fields: dict[str, Int] = {"repeats": checked_size("repeats", repeats), **strides}
        fields |= _whole(pattern_repeat_stride=pattern_repeat_stride)
        lanes = self._counted(0, full).lanes  # it leaves counter mode, as a count form does
        total: Int | None = None
        if count is not None:
            fields["mask"] = lanes = checked_size("count", count)
        if count is not None and self.chip.family == "310P":
            if isinstance(repeats, Index) or repeats != 1:
                raise ValueError(
                    f"the {self.chip.name} ignores gather_mask's repeats when it has a count, "
                    f"which is that of the whole call; got repeats={repeats}"
                )
            repeats, lanes, total = 0, full, count
        source = rows_of(a, repeats, lanes, *(stride * BLOCK_BYTES for stride in strides.values()))
        if isinstance(pattern, Tensor):
            return self._gather_by_bits(dst, source, pattern, total, fields)
        return self._gather_by_pattern(dst, source, pattern, total, fields)

    def _gather_by_pattern(
        self, dst: Tensor, source: Access, pattern: int, total: Int | None, fields: dict[str, Int]
    ) -> Scalar:
        first, step = rearrange.PATTERNS[whole_number("pattern", pattern, least=1, most=7)]
        a, repeats, lanes, *_ = source
        lanes = (lanes - first + step - 1) // step
        kept = repeats * lanes if total is None else (total - first + step - 1) // step
        self._record(
            rearrange.GATHER_MASK,
            rows_of(dst, repeats, lanes, lanes * a.dtype.itemsize),
            every_nth(source._replace(lanes=lanes), first, step),
            fields=fields | {"pattern": pattern, "src0 start": start_of(a)},
            count=None if total is None else kept,
        )
        if isinstance(kept, Index):
            return Scalar(self._in_register(kept, INT32), self)
        return Scalar(self._new_register(INT32, np.int32(kept).tobytes()), self)

    def _gather_by_bits(
        self, dst: Tensor, source: Access, bits: Tensor, total: Int | None, fields: dict[str, Int]
    ) -> Scalar:
        size, kept = dst.dtype.itemsize, self._new_register(INT32)
        sizes = [source.repeats, source.lanes] if total is None else [total, 1]
        # How much is written is data, so `dst` stands for the most that it can be and that fits.
        start = dst.offset_bytes if isinstance(dst.offset_bytes, int) else 0
        most = max((dst.buffer.size_bytes - start) // size, 1)
        if isinstance(sizes[0], int) and isinstance(sizes[1], int):
            most = min(most, sizes[0] * sizes[1])
        words = (source.lanes + 8 * size - 1) // (8 * size)
        step = fields["pattern_repeat_stride"] * BLOCK_BYTES
        self._record(
            rearrange.GATHER_MASK_BY_TENSOR,
            rows_of(dst, 1, most, 0)._replace(exact=False),
            broadcast(kept),
            source,
            rows_of(bits, source.repeats, words, step)._replace(group=8 * size),
            fields=fields | {"lanes": source.lanes},
            count=total,
        )
        return Scalar(kept, self)

    def transpose(
        self,
        dst: Tensor,
        a: Tensor,
        *,
        kind: str = "nd2nd_b16",
        shape: tuple[int, int, int, int] | None = None,
        work: Tensor | None = None,
    ) -> None:
        """Transposes 16 x 16 values of 16 bits, in place if `dst` is `a`.

        The kinds "nchw2nhwc" and "nhwc2nchw" instead move the channels of images of `shape`, which
        is (N, C, H, W) for both, and never in place. Except on the 310P they overwrite `work`:
        C + 2 tiles for the first kind and 2 C + 1 for the second, of 512 bytes, or 1,024 for 8-bit
        types.
        """
        if one_of("kind", kind, ("nd2nd_b16", "nchw2nhwc", "nhwc2nchw")) != "nd2nd_b16":
            self._transpose_images(dst, a, shape, work, channels_last=kind == "nchw2nhwc")
            return
        if shape is not None or work is not None:
            raise TypeError("transpose takes shape and work only for 'nchw2nhwc' and 'nhwc2nchw'")
        size = element_bytes(rearrange.TRANSPOSE, dst, a)
        columns = Access(a, 1, FRACTAL**2, 0, FRACTAL, size, BLOCK_BYTES)
        self._record(rearrange.TRANSPOSE, rows_of(dst, 1, FRACTAL**2, 0), columns)

    def _transpose_images(
        self,
        dst: Tensor,
        a: Tensor,
        shape: Sequence[int] | None,
        work: Tensor | None,
        *,
        channels_last: bool,
    ) -> None:
        row = rearrange.TRANSPOSE_IMAGES
        size = element_bytes(row, dst, a)
        if not isinstance(shape, Sequence) or len(shape) != 4:
            raise ValueError(f"transpose's shape must be (N, C, H, W); got {shape!r}")
        n, c, h, w = (whole_number("each size of shape", each, least=0) for each in shape)
        uses_work, count = self.chip.family != "310P", n * c * h * w
        if uses_work and not isinstance(work, Tensor):
            raise TypeError(f"the {self.chip.name}'s transpose needs a work tensor; got {work!r}")
        # The whole call gives the time and the hazards, and a step for each image the values.
        with self._within(runs=False):
            ends = (rows_of(end, 0, REPEAT_BYTES // size, REPEAT_BYTES) for end in (dst, a))
            fields = {"N": n, "C": c, "H * W": h * w, "size of H * W": h * w}
            self._record(row, *ends, fields=fields, count=count)
        if not count:
            return
        with self._steps_of(row):
            if uses_work and work is not None:
                tile = BLOCK_BYTES * max(FRACTAL, BLOCK_BYTES // size)
                scratch = rows_of(work.reinterpret_cast("uint8"), 0, REPEAT_BYTES, REPEAT_BYTES)
                tiles = c + 2 if channels_last else 2 * c + 1
                self._record(rearrange.TRANSPOSE_WORK, scratch, count=tiles * tile)
            rows, columns = (h * w, c) if channels_last else (c, h * w)
            with self._within(timed=False):
                for start in range(0, count, rows * columns):
                    written = rows_of(dst[start], rows, columns, columns * size)
                    self._record(
                        row, written, Access(a[start], rows, columns, size, 1, rows * size, 0)
                    )

    def trans_data_to_5hd(
        self,
        dst: Tensor | Sequence[Tensor],
        a: Tensor | Sequence[Tensor],
        repeats: Int,
        *,
        row_strides: tuple[int, int] | None = None,
        repeat_strides: tuple[int, int],
        high_halves: tuple[bool, bool] = (False, False),
    ) -> None:
        """Transposes 16 blocks in every repeat. The options are (dst, a), and strides are blocks.

        `dst` and `a` may be the vendor's two lists of 16 blocks. Column j of `a`'s blocks then
        becomes block j of `dst`, or blocks 2 j and 2 j + 1 for 32-bit types. As on the chip, a
        single repeat starts one repeat stride after them.

        Or they are two tensors with `row_strides`. That transposes 16 x 16 values, or 8 x 16 of
        32 bits, into 16 rows. An 8-bit row is the half of its block that `high_halves` chooses.
        """
        row = rearrange.TRANS_DATA_TO_5HD
        steps = [n * BLOCK_BYTES for n in checked_strides("repeat_strides", repeat_strides, 2)]
        fields = {"repeats": checked_size("repeats", repeats), "repeat_strides": repeat_strides}
        if len(high_halves) != 2 or not set(high_halves) <= {False, True}:
            raise ValueError(f"high_halves must be two bools, dst first; got {high_halves!r}")
        if isinstance(dst, Tensor) and isinstance(a, Tensor):
            gaps = [n * BLOCK_BYTES for n in checked_strides("row_strides", row_strides, 2)]  # type: ignore[arg-type]
            lanes = min(FRACTAL, BLOCK_BYTES // element_bytes(row, dst, a))
            operands, lists = _transposing(dst, a, (lanes, lanes), gaps), [[dst], [a]]
            if isinstance(repeats, int) and repeats == 1:
                fields["stride of a single repeat"] = max(repeat_strides)
        else:
            lists = [_blocks("dst", dst), _blocks("a", a)]
            operands = _listed(lists[0], lists[1], repeats, steps, row_strides)
            if len(operands) > 2:
                row = rearrange.TRANS_DATA_TO_5HD_BY_BLOCK
        for name, blocks in zip(("dst", "src0"), lists, strict=True):
            fields[f"{name} start"] = start_of(next(filter(_is_misaligned, blocks), blocks[0]))
        size, accesses = lists[0][0].dtype.itemsize, []
        for n, operand in enumerate(operands):
            side = 2 * n // len(operands)
            start = operand.tensor[FRACTAL if size == 1 and high_halves[side] else 0]
            accesses.append(
                operand._replace(tensor=start, repeats=repeats, repeat_stride=steps[side])
            )
        self._record(row, *accesses, fields=fields)


def _whole(**strides: int) -> dict[str, int]:
    return {name: whole_number(name, stride, least=0) for name, stride in strides.items()}


def _whole_buffer(a: Tensor) -> Access:
    """It has its own repeats, so it is not cut to the call's count."""
    count = a.buffer.size_bytes // a.dtype.itemsize
    return rows_of(Tensor(a.buffer, a.dtype), 1, count, 0)._replace(exact=False)


def _is_misaligned(block: Tensor) -> bool:
    start = start_of(block)
    return isinstance(start, int) and start * block.dtype.itemsize % BLOCK_BYTES != 0


def _blocks(name: str, blocks: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(blocks, Sequence) or len(blocks) != FRACTAL:
        came = f"{len(blocks)}" if isinstance(blocks, Sequence) else "no list"
        raise ValueError(f"trans_data_to_5hd's {name} must list {FRACTAL} blocks; got {came}")
    element_bytes(rearrange.TRANS_DATA_TO_5HD, *blocks)
    return list(blocks)


def _transposing(
    dst: Tensor, a: Tensor, rows: tuple[int, int], gaps: Sequence[int]
) -> list[Access]:
    """One repeat. `rows` are the lanes in a row of `dst` and the rows of `a`; `gaps` are bytes."""
    size = a.dtype.itemsize
    lanes = FRACTAL * min(FRACTAL, BLOCK_BYTES // size)
    return [
        Access(dst, 1, lanes, 0, rows[0], gaps[0], size),
        Access(a, 1, lanes, 0, rows[1], size, gaps[1]),
    ]


def _spacing(blocks: Sequence[Tensor]) -> int | None:
    """The bytes from each block to the next, if they are the same and go up."""
    gaps = [b.offset_bytes - a.offset_bytes for a, b in itertools.pairwise(blocks)]
    first, kinds = gaps[0], {(block.buffer, block.dtype) for block in blocks}
    if len(kinds) > 1 or not isinstance(first, int) or first < 0:
        return None
    return first if all(isinstance(gap, int) and gap == first for gap in gaps) else None


def _listed(
    dst: list[Tensor], a: list[Tensor], repeats: Int, steps: list[int], row_strides: object
) -> list[Access]:
    """The first repeat of two lists: as two operands if strides describe them, else as 32."""
    if row_strides is not None:
        raise TypeError("trans_data_to_5hd takes row_strides or lists of blocks, not both")
    if isinstance(repeats, Index) and any(steps):
        raise TypeError(
            "trans_data_to_5hd starts elsewhere if it has a single repeat, so with lists of "
            "blocks its repeats must be a plain number; got a loop index"
        )
    size = a[0].dtype.itemsize
    if isinstance(repeats, int) and repeats == 1:
        dst, a = ([t[step // size] for t in ts] for ts, step in zip((dst, a), steps, strict=True))
    lanes = min(FRACTAL, BLOCK_BYTES // size)
    row, dst_gap, src_gap = lanes, _spacing(dst), _spacing(a)
    if size == 4 and all(_spacing(dst[n : n + 2]) == BLOCK_BYTES for n in range(0, FRACTAL, 2)):
        row, dst_gap = FRACTAL, _spacing(dst[::2])
    if dst_gap is None or src_gap is None:
        return [rows_of(block, 1, lanes, 0) for block in (*dst, *a)]
    return _transposing(dst[0], a[0], (row, FRACTAL), (dst_gap, src_gap))
