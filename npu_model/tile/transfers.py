"""Copies between memories, and the cube's Mmad."""

from npu_model.arguments import whole_number
from npu_model.chips import Chip
from npu_model.tile import isa
from npu_model.tile.flags import Flag
from npu_model.tile.index import Index, Int, checked_size
from npu_model.tile.isa import Instruction
from npu_model.tile.tensor import (
    BLOCK_BYTES,
    FLOAT32,
    FLOATS,
    FRACTAL,
    FRACTAL_BYTES,
    Access,
    Buffer,
    Tensor,
    rows_of,
)
from npu_model.tile.vectors import LIBRARY_SCRATCH, Vectors

# The 310P turns rows into fractals through UB, in tiles of this many bytes each way.
_SOFTWARE_TILE_BYTES = 64
_RESULT_FRACTAL_BYTES = 2 * FRACTAL_BYTES


class Transfers(Vectors):
    def __init__(self, chip: Chip | str) -> None:
        super().__init__(chip)
        self._hand_over: Buffer | None = None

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
        size = _same_type("data_copy", dst, src)
        if (count is None) == (block_len is None):
            raise TypeError("data_copy takes either count, in elements, or block_len, in blocks")
        block = _RESULT_FRACTAL_BYTES if src.memory == "L0C" else BLOCK_BYTES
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
        if self._routing and (src.memory, dst.memory) == ("L0C", "UB"):
            self._hand_result_over(written, read)
        else:
            self._copy(isa.DATA_COPY, written, read)

    def data_copy_pad(
        self, dst: Tensor, src: Tensor, count: Int, *, rows: Int = 1, pitches: tuple[Int, Int]
    ) -> None:
        """Copies rows of any length between GM and UB. `pitches` is (dst, src), in elements.

        The rest of a row's last block in UB is left as it was. The 310P lacks this call.
        """
        size = _same_type("data_copy_pad", dst, src)
        written, read = (
            rows_of(tensor, checked_size("rows", rows), checked_size("count", count), pitch * size)
            for tensor, pitch in zip((dst, src), pitches, strict=True)
        )
        self._copy(isa.DATA_COPY_PAD, written, read)

    def data_copy_nd2nz(
        self, dst: Tensor, src: Tensor, rows: int, columns: int, *, src_pitch: int | None = None
    ) -> None:
        """Copies a row-major matrix from GM into L1 as NZ fractals. `src_pitch` is in elements."""
        size = _same_type("data_copy_nd2nz", dst, src)
        whole_number("rows", rows, least=1)
        whole_number("columns", columns, least=1)
        pitch = columns if src_pitch is None else whole_number("src_pitch", src_pitch, least=1)
        written = rows_of(dst, rows, columns, BLOCK_BYTES, _fractals(rows) * FRACTAL_BYTES)
        software = self._in_software(isa.DATA_COPY_ND2NZ)
        with self._within(timed=not software):
            self._copy(isa.DATA_COPY_ND2NZ, written, rows_of(src, rows, columns, pitch * size))
        if not software:
            return
        side = _SOFTWARE_TILE_BYTES // size
        with self._steps_of(isa.DATA_COPY_ND2NZ):
            for height, down in ((side, rows // side), (rows % side, 1)):
                for width, across in ((side, columns // side), (columns % side, 1)):
                    for _ in self.repeat(down * across if height and width else 0):
                        self._software_tile(dst, src, height, -(-width * size // BLOCK_BYTES))

    def load_data(
        self,
        dst: Tensor,
        src: Tensor,
        repeats: Int,
        *,
        src_stride: int = 1,
        dst_gap: int = 0,
        transpose: bool = False,
    ) -> None:
        """Moves `repeats` 512-byte fractals to L0A or L0B. Stride and gap are in fractals."""
        size = _same_type("load_data", dst, src)
        checked_size("repeats", repeats, 255)
        lanes = FRACTAL_BYTES // size
        read = rows_of(src, repeats, lanes, checked_size("src_stride", src_stride) * FRACTAL_BYTES)
        if transpose:
            if size != 2:
                raise TypeError(f"load_data transposes 16-bit values only; got {src.dtype}")
            read = read._replace(block_stride=size, lane_stride=BLOCK_BYTES)
        step = (checked_size("dst_gap", dst_gap) + 1) * FRACTAL_BYTES
        self._copy(isa.LOAD_DATA, rows_of(dst, repeats, lanes, step), read)

    def mmad(
        self, c: Tensor, a: Tensor, b: Tensor, m: int, n: int, k: int, *, init: bool = True
    ) -> None:
        """`c = a @ b`, or `c += a @ b` if `init` is false, on whole 16x16 fractals.

        `c` is fp32 in L0C as NZ, `a` in L0A as the chip's `l0a_layout`, `b` in L0B as ZN.
        """
        for name, tensor, memory in (("c", c, "L0C"), ("a", a, "L0A"), ("b", b, "L0B")):
            if tensor.memory != memory:
                raise ValueError(f"mmad's {name} must be in {memory}; got {tensor.memory}")
        if _same_type("mmad", a, b) != 2 or c.dtype != FLOAT32:
            raise TypeError(f"mmad takes 16-bit floats into float32; got {a.dtype} into {c.dtype}")
        down, across, deep = (
            _fractals(whole_number(name, size, least=1))
            for name, size in (("m", m), ("n", n), ("k", k))
        )
        if k % FRACTAL:
            raise ValueError(f"k must be a multiple of 16, with zeros as padding; got {k}")
        a_steps = (deep, 1) if self.chip["l0a_layout"] == "ZZ" else (1, down)
        self._emit(
            isa.MMAD if init else isa.MMAD_ACCUMULATE,
            _fractal_grid(c, down, across, (1, down)),
            _fractal_grid(a, down, deep, a_steps),
            _fractal_grid(b, deep, across, (across, 1)),
        )

    def fixpipe(self, dst: Tensor, src: Tensor, m: int, n: Int, *, dst_pitch: Int) -> None:
        """Writes an m x n result from L0C as rows, cast to the type of `dst`. Not on the 310P."""
        if src.memory != "L0C" or src.dtype != FLOAT32 or dst.dtype not in FLOATS:
            raise TypeError(
                f"fixpipe takes float32 in L0C to a float type; got {src.dtype} in {src.memory} "
                f"to {dst.dtype}"
            )
        column_bytes = _fractals(whole_number("m", m, least=1)) * _RESULT_FRACTAL_BYTES
        size = FLOAT32.itemsize
        read = Access(src, m, checked_size("n", n), FRACTAL * size, FRACTAL, column_bytes, size)
        written = rows_of(dst, m, n, dst_pitch * dst.dtype.itemsize)
        self._emit(isa.FIXPIPE, written, read, pipe="FIX")

    def _copy(self, instruction: Instruction, written: Access, read: Access) -> None:
        # A path that the chip lacks is recorded all the same, for `check` to report.
        pipe = self.chip.copy_pipe(read.tensor.memory, written.tensor.memory) or "MTE3"
        self._emit(instruction, written, read, pipe=pipe)

    def _software_tile(self, dst: Tensor, src: Tensor, height: int, blocks: int) -> None:
        """The cost and the flags of one tile: into UB, rearranged, and on to L1."""
        scratch = LIBRARY_SCRATCH.reinterpret_cast(src.dtype)
        dst, src = Tensor(dst.buffer, dst.dtype), Tensor(src.buffer, src.dtype)
        self.data_copy(scratch, src, block_count=height, block_len=blocks)
        self._order(Flag("MTE2", "V", 0, "software"))
        for _ in range(blocks):
            self.adds(LIBRARY_SCRATCH, LIBRARY_SCRATCH, 0.0, 64, repeats=-(-height // 8))
        self._order(Flag("V", "MTE3", 0, "software"))
        for _ in range(blocks):
            self.data_copy(dst, scratch, block_count=height, block_len=1)
        self._order(Flag("MTE3", "MTE2", 0, "software"))

    def _hand_result_over(self, written: Access, read: Access) -> None:
        """L0C to UB on split cores, keeping the order that the vector pipe would give it."""

        def order(source: str, target: str, *, to_cube: bool) -> None:
            for instruction in (isa.SET_FLAG, isa.WAIT_FLAG):
                self._across(instruction, Flag(source, target, 0, "result"), to_cube=to_cube)

        order("V", "FIX", to_cube=True)
        if self.chip.copy_pipe("L0C", "UB"):
            self._copy(isa.DATA_COPY, written, read)
            order("FIX", "V", to_cube=False)
            return
        if self._hand_over is None:
            self._hand_over = Buffer("hand-over", "GM", self.chip.capacity("L0C"), role="private")
            self._buffers.append(self._hand_over)
        if isinstance(read.lanes, Index):
            raise TypeError("a copy from L0C that is routed through GM needs a fixed block_len")
        staged = _bursts(Tensor(self._hand_over, FLOAT32), read.repeats, read.lanes, 0)
        self._copy(isa.DATA_COPY, staged, read)
        order("FIX", "MTE2", to_cube=False)
        with self._within(listed=False):
            self._copy(isa.DATA_COPY, written, staged)
            self._order(Flag("MTE2", "V", 0, "software"))


def _same_type(name: str, dst: Tensor, src: Tensor) -> int:
    for tensor in (dst, src):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes tensors; got {tensor!r}")
    if dst.dtype != src.dtype:
        raise TypeError(f"{name} takes one type; got {src.dtype} and {dst.dtype}")
    return int(src.dtype.itemsize)


def _bursts(tensor: Tensor, bursts: Int, count: Int, gap_bytes: Int) -> Access:
    step = checked_size("count", count) * tensor.dtype.itemsize + gap_bytes
    return rows_of(tensor, checked_size("block_count", bursts), count, step)


def _fractals(size: int) -> int:
    return -(-size // FRACTAL)


def _fractal_grid(tensor: Tensor, rows: int, columns: int, steps: tuple[int, int]) -> Access:
    """A matrix of fractals: a repeat is a row of them and a block is one. Steps are in fractals."""
    size = tensor.dtype.itemsize
    row_step, column_step = (step * FRACTAL**2 * size for step in steps)
    return Access(tensor, rows, columns * FRACTAL**2, row_step, FRACTAL**2, column_step, size)
