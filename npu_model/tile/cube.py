"""The cube's calls: loading its operands, Mmad, and taking its result out."""

import contextlib

from npu_model.arguments import ceil_div, whole_number
from npu_model.ir.index import Int, checked_size
from npu_model.ir.tensor import Access, Tensor, rows_of
from npu_model.isa import cube
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, FLOAT32, FRACTAL, FRACTAL_BYTES, RESULT_FRACTAL_BYTES
from npu_model.tile.loops import Loops
from npu_model.tile.recorder import element_bytes


class CubeCalls(Loops):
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
        size = element_bytes(cube.LOAD_DATA, dst, src)
        checked_size("repeats", repeats)
        lanes = FRACTAL_BYTES // size
        read = rows_of(src, repeats, lanes, checked_size("src_stride", src_stride) * FRACTAL_BYTES)
        if transpose:
            if size != 2:
                raise TypeError(f"load_data transposes 16-bit values only; got {src.dtype}")
            read = read._replace(block_stride=size, lane_stride=BLOCK_BYTES)
        step = (checked_size("dst_gap", dst_gap) + 1) * FRACTAL_BYTES
        self._record(
            cube.LOAD_DATA, rows_of(dst, repeats, lanes, step), read, fields={"repeats": repeats}
        )

    def load_matrix(
        self, dst: Tensor, src: Tensor, side: int, k: int, *, src_rows: int, transpose: bool = False
    ) -> None:
        """Lays an operand out in L0A or L0B as `mmad` reads it, by `load_data` calls.

        The 950 needs one call. Other chips need one for each strip of fractals.

        Args:
            dst: In L0A or L0B.
            src: In L1 as `data_copy_nd2nz` leaves it, from the first value of k to load.
            side: m for L0A, n for L0B.
            k: The operand's depth.
            src_rows: The rows of the whole matrix in L1.
            transpose: Whether those rows run along k, as in a row-major B.
        """
        size = element_bytes(cube.LOAD_DATA, dst, src)
        wide = ceil_div(whole_number("side", side, least=1), FRACTAL)
        deep = ceil_div(whole_number("k", k, least=1) * size, BLOCK_BYTES)
        stored = ceil_div(whole_number("src_rows", src_rows, least=1), FRACTAL) * FRACTAL_BYTES
        side_step, k_step = (n * FRACTAL_BYTES for n in self._fractal_steps(dst, wide, deep))
        block, fractal = BLOCK_BYTES // size, FRACTAL_BYTES // size
        at_once = self.chip["loads_whole_matrices"]
        with self._as_one_call(cube.LOAD_DATA, "MTE1") if at_once else contextlib.nullcontext():
            if transpose:
                for strip in self.repeat(deep):
                    target, lanes = dst[strip * (k_step // size)], ceil_div(side, block) * block
                    written = Access(target, block, lanes, size, FRACTAL, side_step, BLOCK_BYTES)
                    read = rows_of(src[strip * block**2], block, lanes, BLOCK_BYTES, stored)
                    self._record(cube.LOAD_DATA, written, read)
            elif side_step < k_step:
                written = rows_of(dst, deep, wide * fractal, k_step)
                self._record(cube.LOAD_DATA, written, rows_of(src, deep, wide * fractal, stored))
            else:
                for strip in self.repeat(wide):
                    written = rows_of(dst[strip * deep * fractal], deep, fractal, k_step)
                    read = rows_of(src[strip * fractal], deep, fractal, stored)
                    self._record(cube.LOAD_DATA, written, read)

    def mmad(
        self,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        m: int,
        n: int,
        k: int,
        *,
        init: bool = True,
        bias: Tensor | None = None,
        hf32: bool = False,
    ) -> None:
        """`c = a @ b`, or `c += a @ b` if `init` is false. m and n are rounded up to 16.

        Args:
            c: fp32 in L0C, as NZ.
            a: In L0A, as the chip's `l0a_layout`. A fractal is 16 rows of 32 bytes.
            b: In L0B, as ZN.
            m: The result's rows.
            n: Its columns.
            k: How many products to sum. The rest of the last fractal is ignored.
            init: Whether to start a new sum.
            bias: n fp32 values in the bias table, "BT", from which every row of a new sum starts.
            hf32: Round float32 operands to HF32 first.
        """
        element_bytes(cube.MMAD, c)
        size = element_bytes(cube.MMAD, a, b)
        down, across = _fractals("m", m), _fractals("n", n)
        deep = ceil_div(whole_number("k", k, least=1) * size, BLOCK_BYTES)
        if bias is not None:
            if not init or bias.memory != "BT":
                raise ValueError(
                    f"mmad's bias must be in BT and needs init=True; got {bias.memory}, {init=}"
                )
            with self._within(listed=False, timed=False, part_of="mmad"):
                self._spread_rows(cube.MMAD_BIAS, c, bias, down, across)
                self._barrier("M")
        self._record(
            cube.MMAD if init and bias is None else cube.MMAD_ADD,
            _fractal_grid(c, down, across, (1, down), RESULT_FRACTAL_BYTES),
            _fractal_grid(a, down, deep, self._fractal_steps(a, down, deep)),
            _fractal_grid(b, deep, across, (across, 1)),
            fields={"k": k},
            attributes={"hf32": bool(hf32) and size == FLOAT32.itemsize},
        )

    def broadcast_vec_to_mm(self, c: Tensor, bias: Tensor, m: int, n: int) -> None:
        """Starts every row of an m x n sum in L0C from n values in UB. On the 310P only."""
        down, across = _fractals("m", m), _fractals("n", n)
        self._spread_rows(cube.BROADCAST_VEC_TO_MM, c, bias, down, across)

    def fixpipe(
        self,
        dst: Tensor,
        src: Tensor,
        m: int,
        n: Int,
        *,
        dst_pitch: Int,
        src_rows: int | None = None,
        atomic_add: bool = False,
    ) -> None:
        """Writes an m x n result from L0C as rows, cast to the type of `dst`. Not on the 310P.

        To write some rows of a taller result, give its height as `src_rows`; `src[16 * r]` is
        its row r. With `atomic_add` the values are added to float32 ones in GM.
        """
        element_bytes(cube.FIXPIPE, dst, src)
        whole_number("m", m, least=1)
        strip = _fractals("src_rows", m if src_rows is None else src_rows) * RESULT_FRACTAL_BYTES
        size = FLOAT32.itemsize
        read = Access(src, m, checked_size("n", n), FRACTAL * size, FRACTAL, strip, size)
        written = rows_of(dst, m, n, dst_pitch * dst.dtype.itemsize)
        self._record(
            cube.FIXPIPE_ADD if atomic_add else cube.FIXPIPE,
            written,
            read,
            attributes={"atomic": "add"} if atomic_add else None,
        )

    def _fractal_steps(self, operand: Tensor, wide: int, deep: int) -> tuple[int, int]:
        """Fractals from one to the next along m or n, and along k."""
        by_rows = operand.memory == "L0A" and self.chip["l0a_layout"] == "ZZ"
        return (deep, 1) if by_rows else (1, wide)

    def _spread_rows(
        self, instruction: Instruction, c: Tensor, bias: Tensor, down: int, across: int
    ) -> None:
        element_bytes(instruction, c, bias)
        lanes, size = down * FRACTAL**2, FLOAT32.itemsize
        written = rows_of(c, across, lanes, lanes * size)
        read = Access(bias, across, lanes, FRACTAL * size, FRACTAL, 0, size)
        self._record(instruction, written, read)


def _fractals(name: str, size: int) -> int:
    return ceil_div(whole_number(name, size, least=1), FRACTAL)


def _fractal_grid(
    tensor: Tensor, rows: int, columns: int, steps: tuple[int, int], each: int = FRACTAL_BYTES
) -> Access:
    """A matrix of fractals: a repeat is a row of them and a block is one. Steps are in fractals."""
    size = tensor.dtype.itemsize
    lanes = each // size
    return Access(tensor, rows, columns * lanes, steps[0] * each, lanes, steps[1] * each, size)
