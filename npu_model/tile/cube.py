"""The cube's calls that load its operands and multiply them."""

import contextlib
import itertools
from collections.abc import Iterator

from npu_model.arguments import ceil_div, one_of, round_up, whole_number
from npu_model.ir.index import Int, checked_size
from npu_model.ir.tensor import Access, Tensor, broadcast, rows_of
from npu_model.isa import cube
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import (
    BLOCK_BYTES,
    FLOAT32,
    FRACTAL,
    FRACTAL_BYTES,
    MAX_REPEATS,
    RESULT_FRACTAL_BYTES,
)
from npu_model.tile.copy_modes import CopyModes
from npu_model.tile.recorder import Number, element_bytes

# The rows for a new sum and for adding to one.
_ALIKE, _MIXED = (cube.MMAD, cube.MMAD_ADD), (cube.MMAD_MIXED, cube.MMAD_MIXED_ADD)


class CubeCalls(CopyModes):
    def load_data(
        self,
        dst: Tensor,
        src: Tensor,
        repeats: Int,
        *,
        src_stride: int = 1,
        dst_gap: int = 0,
        transpose: bool = False,
        start_index: Int = 0,
    ) -> None:
        """Moves `repeats` 512-byte fractals to L0A or L0B, or from GM to L1.

        The stride, the gap and `start_index`, the first to read, are in fractals.
        """
        size = element_bytes(cube.LOAD_DATA, dst, src)
        checked_size("repeats", repeats)
        lanes = FRACTAL_BYTES // size
        src = src[start_index * lanes]
        read = rows_of(src, repeats, lanes, checked_size("src_stride", src_stride) * FRACTAL_BYTES)
        if transpose:
            if size != 2:
                raise TypeError(f"load_data transposes 16-bit values only; got {src.dtype}")
            if src.memory != "L1":
                raise ValueError(f"load_data transposes from L1 only; got {src.memory}")
            read = read._replace(block_stride=size, lane_stride=BLOCK_BYTES)
        step = (checked_size("dst_gap", dst_gap) + 1) * FRACTAL_BYTES
        fields = {"repeats": repeats, "start_index": start_index}
        fields |= {"src_stride": src_stride, "dst_gap": dst_gap}
        self._record(cube.LOAD_DATA, rows_of(dst, repeats, lanes, step), read, fields=fields)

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
        if transpose and size == 1 and self.chip.family == "310P":
            raise TypeError(f"the {self.chip.name} has no load that transposes {src.dtype}")
        wide = ceil_div(whole_number("side", side, least=1), FRACTAL)
        deep = ceil_div(whole_number("k", k, least=1) * size, BLOCK_BYTES)
        stored = ceil_div(whole_number("src_rows", src_rows, least=1), FRACTAL) * FRACTAL_BYTES
        side_step, k_step = (n * FRACTAL_BYTES for n in self._fractal_steps(dst, wide, deep))
        block, fractal = BLOCK_BYTES // size, FRACTAL_BYTES // size
        at_once = self.chip["loads_whole_matrices"]
        with self._as_one_call(cube.LOAD_DATA, "MTE1") if at_once else contextlib.nullcontext():
            if transpose:
                for strip in self.repeat(deep):
                    target = dst[strip * (k_step // size)]
                    lanes = round_up(side, min(block, FRACTAL))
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

    def load_data_with_transpose(
        self,
        dst: Tensor,
        src: Tensor,
        repeats: Int,
        *,
        start_index: Int = 0,
        src_stride: int = 1,
        dst_gap: int = 0,
        dst_frac_gap: int = 0,
        src_frac_gap: int = 0,
        int4: bool = False,
    ) -> None:
        """Transposes `repeats` squares from L1 into L0A or L0B. Not on the 310P.

        A square is one fractal of a 16-bit type, two fractals one above the other of an 8-bit
        type, or two side by side of a 32-bit type. The 950 loads L0B only.

        Args:
            dst: In L0A or L0B.
            src: In L1.
            repeats: How many squares.
            start_index: The first to read: in squares on A2, and in fractals on the 950.
            src_stride: From the start of one to the next, in the same unit.
            dst_gap: Fractals between the first fractals of two squares.
            dst_frac_gap: Fractals between the two of one square.
            src_frac_gap: The same in the source, on the 950.
            int4: On A2, into L0B: each byte holds two values, and a square is four fractals.
        """
        row, on_950 = cube.LOAD_DATA_WITH_TRANSPOSE, self.chip.family == "950"
        size = element_bytes(row, dst, src)
        if on_950 and (dst.memory == "L0A" or size == 4):
            raise ValueError(
                f"on the 950, {row.name} loads L0B only, and is not modelled for 32-bit types; "
                f"got {dst.dtype} to {dst.memory}: use load_matrix"
            )
        if src_frac_gap and not on_950:
            raise ValueError(f"only the 950 has src_frac_gap; got {src_frac_gap}")
        fields = {"repeats": repeats, "start_index": start_index, "src_stride": src_stride}
        fields |= {"dst_gap": dst_gap, "dst_frac_gap": dst_frac_gap, "src_frac_gap": src_frac_gap}
        fractal, in_square = FRACTAL_BYTES // size, 4 if int4 else 1 if size == 2 else 2
        unit = fractal * (1 if on_950 else in_square)
        src, lanes = src[start_index * unit], in_square * fractal
        written = rows_of(dst, repeats, lanes, (dst_gap + 1) * FRACTAL_BYTES)
        read = rows_of(src, repeats, lanes, src_stride * unit * size)
        if int4:
            with self._within(runs=False):
                spread = written._replace(block=fractal, block_stride=(dst_frac_gap + 1) * fractal)
                self._record(row, spread, read, fields=fields)
            with self._part_of(row):
                for n, odd in itertools.product(range(in_square), (False, True)):
                    operands = _int4_rows(spread, read, n, odd)
                    self._record(
                        cube.TRANSPOSED_INT4_ROWS, *operands, attributes={"high_halves": odd}
                    )
            return
        if size == 2:
            turned = read._replace(block_stride=size, lane_stride=BLOCK_BYTES)
            self._record(row, written, turned, fields=fields)
            return
        clear, offset = divmod(dst_frac_gap + 1, whole_number("dst_gap", dst_gap, least=0) + 1)
        if not offset:
            fields[cube.SPARE_SQUARES.field] = clear - repeats
        with self._within(runs=False):
            self._record(row, written, read, fields=fields)
        apart = (dst_frac_gap + 1) * fractal, (src_frac_gap + 1) * fractal
        with self._part_of(row):
            for n, quarter in enumerate(_quarters(written, read, *apart)):
                self._record(cube.TRANSPOSED_QUARTER if n else row, *quarter)

    def fill(
        self,
        dst: Tensor,
        value: Number,
        repeats: Int,
        *,
        blocks: int | None = None,
        dst_gap: int = 0,
    ) -> None:
        """Sets `repeats` runs of `blocks` blocks in L1, L0A or L0B to `value`.

        A block is 32 bytes in L1 and 512 in the others, and `dst_gap` counts them too. By default
        a run is 512 bytes, which is all that the 310P takes. The 950 fills L1 only.
        """
        size = element_bytes(cube.FILL_CUBE_MEMORY, dst)
        block = BLOCK_BYTES if dst.memory == "L1" else FRACTAL_BYTES
        run = FRACTAL_BYTES if blocks is None else whole_number("blocks", blocks, least=0) * block
        if self.chip.family == "310P" and (run != FRACTAL_BYTES or dst_gap):
            raise ValueError("fill on the 310P ignores blocks and dst_gap; leave them out")
        written = rows_of(dst, repeats, run // size, run + dst_gap * block)
        read = broadcast(self._in_register(value, dst.dtype), repeats, run // size)
        fields = {"repeats": repeats, "blocks": run // block, "dst_gap": dst_gap}
        self._record(cube.FILL_CUBE_MEMORY, written, read, fields=fields)

    def init_const_value(
        self,
        dst: Tensor,
        value: Number,
        repeats: Int,
        *,
        blocks: int | None = None,
        dst_gap: int = 0,
    ) -> None:
        """The older name of `fill`."""
        self.fill(dst, value, repeats, blocks=blocks, dst_gap=dst_gap)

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
        unit_flag: int = 0,
        disable_gemv: bool = False,
        k_direction_align: bool = False,
        hf32_ties_even: bool = False,
        int4: bool = False,
    ) -> None:
        """`c = a @ b`, or `c += a @ b` if `init` is false. m and n are rounded up to 16.

        With m = 1 the chip multiplies a vector: `a` is then k values side by side, not fractals,
        and only the first row of `c` is defined.

        Args:
            c: In L0C, as NZ: float32, or int32 for 8-bit factors.
            a: In L0A, as the chip's `l0a_layout`. A fractal is 16 rows of 32 bytes.
            b: In L0B, as ZN.
            m: The result's rows.
            n: Its columns.
            k: How many products to sum. The rest of the last fractal is ignored.
            init: Whether to start a new sum.
            bias: n values in the bias table, "BT", from which every row of a new sum starts.
            hf32: Round float32 operands to HF32 first, as after `set_hf32_mode`.
            unit_flag: 2 or 3 to wait until a `fixpipe` has freed `c`; 3 also hands it to the next.
            disable_gemv: On the 950, reads `a` as fractals at m = 1 too.
            k_direction_align: On A2, each row of float32 fractals of `a` has an even number.
            hf32_ties_even: Rounds to HF32 with ties to even, whatever the `Arithmetic` says.
            int4: Each byte of int8 factors holds two values. k counts values, and must be even.
        """
        element_bytes(cube.MMAD, c)
        size, sizes = element_bytes(cube.MMAD, a, b), {"m": m, "n": n, "k": k}
        runs = min(whole_number(name, value, least=0) for name, value in sizes.items()) > 0
        down, across = runs * ceil_div(m, FRACTAL), ceil_div(n, FRACTAL)
        options = self._mmad_options(unit_flag, disable_gemv, k_direction_align)
        if int4:
            if k % 2 or {a.dtype.name, b.dtype.name} != {"int8"} or self.chip.family == "950":
                raise ValueError(
                    "mmad of int4 takes int8 tensors and an even k, and the 950 lacks it; "
                    f"got {a.dtype} and {k=} on the {self.chip.name}"
                )
            options["int4"], sizes["k"] = True, whole_number("k", k, most=4095, least=0) // 2
        if hf32_ties_even:
            options["hf32_ties_even"] = True
        deep = ceil_div(sizes["k"] * size, BLOCK_BYTES)
        if bias is not None:
            if not init or bias.memory != "BT":
                raise ValueError(
                    f"mmad's bias must be in BT and needs init=True; got {bias.memory}, {init=}"
                )
            with self._part_of(cube.MMAD):
                self._spread_rows(cube.MMAD_BIAS, c, bias, down, across, min(unit_flag, 2))
                self._barrier("M")
        is_wide = size == FLOAT32.itemsize
        steps = self._fractal_steps(a, down, deep + (k_direction_align and is_wide) * (deep % 2))
        left = _fractal_grid(a, down, deep, steps)
        if m == 1 and not disable_gemv:
            options["gemv"], left = True, rows_of(a, down, deep * BLOCK_BYTES // size, 0)
        rows = _MIXED if (a.dtype.name, b.dtype.name) == ("uint8", "int8") else _ALIKE
        self._record(
            rows[not init or bias is not None],
            _fractal_grid(c, down, across, (1, down), RESULT_FRACTAL_BYTES),
            left,
            _fractal_grid(b, deep, across, (across, 1)),
            fields=sizes,
            attributes={"hf32": is_wide and bool(hf32 or self._own_mode(cube.HF32)), **options},
        )

    def set_hf32_mode(self, enable: bool) -> None:
        """Whether this core's later `mmad`s round float32 operands to HF32. Not on the 310P."""
        self._set_mode(cube.SET_HF32_MODE, one_of("enable", enable, (False, True)), False)

    def set_mm_layout_transform(self, row_major: bool) -> None:
        """The order in which the cube makes a result's fractals. It changes no value."""
        one_of("row_major", row_major, (False, True))
        self._record(cube.SET_MM_LAYOUT_TRANSFORM)

    def broadcast_vec_to_mm(self, c: Tensor, bias: Tensor, m: int, n: int) -> None:
        """Starts every row of an m x n sum in L0C from n values in UB. On the 310P only."""
        down, across = _fractals("m", m), _fractals("n", n, most=MAX_REPEATS * FRACTAL)
        self._spread_rows(cube.BROADCAST_VEC_TO_MM, c, bias, down, across)

    def _mmad_options(self, unit_flag: int, disable_gemv: bool, k_align: bool) -> dict[str, int]:
        for name, given, families in (
            ("unit_flag", one_of("unit_flag", unit_flag, cube.UNIT_FLAGS), ("A2", "950")),
            ("disable_gemv", disable_gemv, ("950",)),
            ("k_direction_align", k_align, ("A2",)),
        ):
            if given and self.chip.family not in families:
                raise ValueError(f"mmad on the {self.chip.name} has no {name}")
        return {"unit_flag": unit_flag} if unit_flag else {}

    def _fractal_steps(self, operand: Tensor, wide: int, deep: int) -> tuple[int, int]:
        """Fractals from one to the next along m or n, and along k."""
        by_rows = operand.memory == "L0A" and self.chip["l0a_layout"] == "ZZ"
        return (deep, 1) if by_rows else (1, wide)

    def _spread_rows(
        self,
        instruction: Instruction,
        c: Tensor,
        bias: Tensor,
        down: int,
        across: int,
        unit_flag: int = 0,
    ) -> None:
        element_bytes(instruction, c, bias)
        lanes, size = down * FRACTAL**2, FLOAT32.itemsize
        written = rows_of(c, across, lanes, lanes * size)
        read = Access(bias, across, lanes, FRACTAL * size, FRACTAL, 0, size)
        options = {"unit_flag": unit_flag} if unit_flag else None
        self._record(instruction, written, read, attributes=options)


def _fractals(name: str, size: int, most: int | None = None) -> int:
    return ceil_div(whole_number(name, size, least=1, most=most), FRACTAL)


def _fractal_grid(
    tensor: Tensor, rows: int, columns: int, steps: tuple[int, int], each: int = FRACTAL_BYTES
) -> Access:
    """A matrix of fractals: a repeat is a row of them and a block is one. Steps are in fractals."""
    size = tensor.dtype.itemsize
    lanes = each // size
    return Access(tensor, rows, columns * lanes, steps[0] * each, lanes, steps[1] * each, size)


def _quarters(
    written: Access, read: Access, dst_apart: int, src_apart: int
) -> Iterator[tuple[Access, Access]]:
    """The transposition of squares of two fractals, which lie that many elements apart."""
    size = written.tensor.dtype.itemsize
    side = min(FRACTAL, BLOCK_BYTES // size)
    # From one half of a fractal to the other: along its rows for 8 bits, and down them for 32.
    half = side if size == 1 else side * side
    for i, j in itertools.product(range(2), repeat=2):
        to, source = written.tensor[i * dst_apart + j * half], read.tensor[j * src_apart + i * half]
        yield (
            written._replace(tensor=to, lanes=side * side, block=side),
            read._replace(
                tensor=source,
                lanes=side * side,
                block=side,
                block_stride=size,
                lane_stride=BLOCK_BYTES,
            ),
        )


def _int4_rows(written: Access, read: Access, fractal: int, odd: bool) -> Iterator[Access]:
    """Every other row of one fractal of a transposed square, and the two sources of its bytes."""
    rows, two_rows = FRACTAL // 2, 2 * BLOCK_BYTES
    written, read = (
        end._replace(lanes=rows * BLOCK_BYTES, block=BLOCK_BYTES) for end in (written, read)
    )
    start = fractal * written.block_stride + odd * BLOCK_BYTES
    yield written._replace(tensor=written.tensor[start], block_stride=two_rows)
    for row in range(2):
        source = read.tensor[row * BLOCK_BYTES + fractal * rows]
        yield read._replace(tensor=source, block_stride=1, lane_stride=two_rows)
