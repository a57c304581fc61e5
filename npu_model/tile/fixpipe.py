"""The calls that take sums out of L0C."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npu_model.arguments import one_of, round_up, whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Access, Buffer, Tensor, broadcast, rows_of
from npu_model.isa import fixpipe
from npu_model.isa.cube import UNIT_FLAGS
from npu_model.isa.instruction import Instruction, Mode
from npu_model.isa.types import BLOCK_BYTES, FLOAT16, FLOAT32, FRACTAL, RESULT_FRACTAL_BYTES
from npu_model.tile.copy import require_rows_apart
from npu_model.tile.copy_modes import CopyModes, unless_aligned
from npu_model.tile.recorder import Number, element_bytes

_WORD = np.dtype(np.uint64)
_ROW_BYTES = RESULT_FRACTAL_BYTES // FRACTAL  # one row of a fractal of sums
_SETTINGS = {"scalar": fixpipe.PRE_QUANT, "vector": fixpipe.SCALE_TABLE}


class _Output(NamedTuple):
    """How a Fixpipe lays its result out. `strip` is the columns of one in NZ, and 0 in ND."""

    m: int
    n: Int
    pitch: Int
    strip: int
    src_rows: int


class FixpipeCalls(CopyModes):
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
        scale: Number | Tensor | None = None,
        deq_scalar: Number | None = None,
        relu: bool = False,
        layout: str = "ND",
        channel_split: bool = False,
        unit_flag: int = 0,
        matrices: int = 1,
        src_matrix_stride: int = 0,
        dst_matrix_stride: int = 0,
    ) -> None:
        """Writes an m x n result from L0C, converted to the type of `dst`. Not on the 310P.

        The two types and the kind of scale decide the vendor's quantisation mode.

        Args:
            dst: In GM or L1; on the 950 also in UB.
            src: Sums in L0C; `src[16 * r]` is their row r.
            m: The rows to write.
            n: The columns.
            dst_pitch: Elements from one row to the next; in NZ, from one strip to the next.
            src_rows: The height of the whole result, if it is taller than m.
            atomic_add: Adds to what GM holds, as between `set_atomic_add` and `set_atomic_none`.
            scale: A float, or a uint64 tensor in L1 or FB with a parameter for each column.
            deq_scalar: In place of `scale`, one 64-bit parameter for all columns.
            relu: Whether negative sums become 0.
            layout: "ND" for rows, or "NZ" for strips of 16 columns, or of 32 in an 8-bit type.
            channel_split: Makes strips of 8 columns, from float32 to float32 in GM.
            unit_flag: 2 or 3 to wait for an `mmad` with `unit_flag=3`; 3 also frees the sums.
            matrices: How many results to write in ND.
            src_matrix_stride: From one to the next in L0C, in 16 elements.
            dst_matrix_stride: The same in the destination, in elements.
        """
        element_bytes(fixpipe.FIXPIPE, dst, src)
        strip = self._strip(dst, src, layout, channel_split, unit_flag)
        height = whole_number("src_rows", m if src_rows is None else src_rows, least=0)
        out = _Output(m, checked_size("n", n), dst_pitch, strip, round_up(height, FRACTAL))
        fields = _fields(out, dst, matrices, src_matrix_stride, dst_matrix_stride)
        factor = self._factor(scale, deq_scalar)
        how = self._atomic(dst)
        if atomic_add and how not in (None, "add"):
            raise ValueError(f"atomic_add=True contradicts the atomic mode, which is {how!r}")
        row, attributes = self._form(dst, factor, "add" if atomic_add else how, relu, unit_flag)
        for each in self._passes(row, matrices):
            to, source = dst[each * dst_matrix_stride], src[each * src_matrix_stride * FRACTAL]
            self._write_out(row, to, source, factor, out, fields=fields, attributes=attributes)
        # It leaves its own values in the registers that it uses.
        used = [] if strip else [fixpipe.NZ2ND]
        if factor and factor.memory != "FB":
            used.append(fixpipe.SCALE_TABLE if factor.memory == "L1" else fixpipe.PRE_QUANT)
        for mode in used:
            self._set_state((mode, self._context.unit), None, None)

    def set_fixpipe_nz2nd_flag(self, matrices: int, src_stride: int, dst_stride: int) -> None:
        """Sets up `data_copy_from_l0c(nz2nd=True)`.

        The strides go from one matrix to the next. `src_stride` counts fractals on A2 and 16
        elements on the 950, and `dst_stride` counts elements.
        """
        rows = whole_number("src_stride", src_stride, least=0)
        rows *= FRACTAL if self.chip.family == "A2" else 1
        fields = {"matrices": matrices, "src_matrix_stride": rows, "dst_matrix_stride": dst_stride}
        checked = (
            fields if whole_number("matrices", matrices, least=0) > 1 else {"matrices": matrices}
        )
        self._set_mode(fixpipe.SET_FIXPIPE_NZ2ND_FLAG, tuple(fields.items()), None, fields=checked)

    def set_fixpipe_pre_quant_flag(self, deq_scalar: int) -> None:
        """Sets the 64-bit parameter of `data_copy_from_l0c(quant="scalar")`."""
        word = whole_number("deq_scalar", deq_scalar, least=0, most=2**64 - 1)
        self._set_mode(fixpipe.SET_FIXPIPE_PRE_QUANT_FLAG, word, None)

    def set_fix_pipe_config(
        self, scales: Tensor | None = None, *, clear_unit_flags: bool = False
    ) -> None:
        """Names the parameters in FB for `data_copy_from_l0c(quant="vector")`.

        With `clear_unit_flags`, all of L0C counts as free again, read out or not.
        """
        place = None
        if scales is not None:
            element_bytes(fixpipe.SET_FIX_PIPE_CONFIG, scales)
            if scales.memory != "FB" or scales.dtype != _WORD:
                raise ValueError(
                    f"scales must be uint64 in FB; got {scales.dtype} in {scales.memory}"
                )
            if isinstance(scales.offset_bytes, Index):
                raise TypeError("set_fix_pipe_config needs a fixed address; got a loop index")
            place = scales.buffer, scales.offset_bytes
        self._set_state((fixpipe.SCALE_TABLE, self._context.unit), place, None)
        attributes = {"resets": place is None, "clears_unit_flags": bool(clear_unit_flags)}
        self._record(fixpipe.SET_FIX_PIPE_CONFIG, attributes=attributes, pipe="FIX")

    def data_copy_from_l0c(
        self,
        dst: Tensor,
        src: Tensor,
        m: int,
        n: Int,
        *,
        dst_pitch: Int,
        src_rows: int | None = None,
        quant: str | None = None,
        relu: bool = False,
        nz2nd: bool = False,
        channel_split: bool = False,
        unit_flag: int = 0,
    ) -> None:
        """The DataCopy form of `fixpipe`, which takes its scales and matrices from settings.

        `quant` is None, "scalar" after `set_fixpipe_pre_quant_flag`, or "vector" after
        `set_fix_pipe_config`. `nz2nd` needs `set_fixpipe_nz2nd_flag`. It counts as a `fixpipe`.
        It lacks what the 950 adds to that call: a destination in UB, and more scaled types.
        """
        element_bytes(fixpipe.FIXPIPE, dst, src)
        pair = f"{dst.dtype}/{src.dtype}"
        if dst.memory == "UB" or (quant and pair not in fixpipe.FIXPIPE_SCALED.types["A2"].split()):
            raise ValueError(
                f"data_copy_from_l0c cannot write {dst.dtype} from {src.dtype} to {dst.memory} "
                f"with {quant=}; on the 950, use fixpipe"
            )
        options: dict[str, Any] = dict(self._setting(fixpipe.NZ2ND)) if nz2nd else {"layout": "NZ"}
        if one_of("quant", quant, (None, *_SETTINGS)) == "scalar":
            options["deq_scalar"] = self._setting(fixpipe.PRE_QUANT)
        elif quant:
            place: tuple[Buffer, int] = self._setting(fixpipe.SCALE_TABLE)
            options["scale"] = Tensor(place[0], _WORD, place[1])
        options |= {"relu": relu, "channel_split": channel_split, "unit_flag": unit_flag}
        settings = self._states
        self.fixpipe(dst, src, m, n, dst_pitch=dst_pitch, src_rows=src_rows, **options)
        self._states = settings

    def data_copy_enhanced(
        self,
        dst: Tensor,
        src: Tensor,
        *,
        block_count: Int = 1,
        block_len: Int,
        src_stride: Int = 0,
        dst_stride: Int = 0,
        block_mode: str = "matrix",
        deq_scale: str | None = None,
        deq_value: Number | Tensor | None = None,
        relu: bool = False,
    ) -> None:
        """The 310P's copy from L0C to UB, which can convert, scale and apply ReLU.

        Args:
            dst: In UB.
            src: Sums in L0C.
            block_count: The bursts.
            block_len: The fractals of each.
            src_stride: The gap between bursts in L0C, in fractals.
            dst_stride: The gap in UB, in 32-byte blocks.
            block_mode: "matrix" copies whole fractals, and "vector" the first row of each.
            deq_scale: For int32 sums: "DEQ", "VDEQ", "DEQ16" or "VDEQ16".
            deq_value: For DEQ a float, used as float16. For DEQ16 a 64-bit parameter. For VDEQ 16
                float16 values in UB, one for each column of a fractal. For VDEQ16 16 parameters in
                UB for each burst.
            relu: Whether negative results become 0.
        """
        element_bytes(fixpipe.DATA_COPY_ENHANCED, dst, src)
        fields = {"block_count": block_count, "block_len": block_len}
        fields |= {"src_stride": src_stride, "dst_stride": dst_stride}
        for name, value in fields.items():
            checked_size(name, value)
        each = FRACTAL ** (
            2 if one_of("block_mode", block_mode, ("matrix", "vector")) == "matrix" else 1
        )
        lanes, leap = block_len * each, (block_len + src_stride) * RESULT_FRACTAL_BYTES
        read = Access(src, block_count, lanes, leap, each, RESULT_FRACTAL_BYTES, src.dtype.itemsize)
        written = rows_of(
            dst, block_count, lanes, lanes * dst.dtype.itemsize + dst_stride * BLOCK_BYTES
        )
        attributes = {"relu": bool(relu)}
        if deq_scale is None and deq_value is None:
            self._record(
                fixpipe.DATA_COPY_ENHANCED, written, read, fields=fields, attributes=attributes
            )
            return
        factors = self._deq_values(dst, deq_scale, deq_value)._replace(
            repeats=block_count, lanes=lanes
        )
        attributes["reads_relu_bit"] = deq_scale == "DEQ16"
        self._record(
            fixpipe.DATA_COPY_DEQUANTISED,
            written,
            read,
            factors,
            fields=fields,
            attributes=attributes,
        )

    def _deq_values(self, dst: Tensor, mode: str | None, value: Number | Tensor | None) -> Access:
        if mode in ("DEQ8", "VDEQ8"):
            raise ValueError(
                f"deq_scale {mode} is not modelled: its layout in UB is not established"
            )
        modes = ("DEQ16", "VDEQ16", *(("DEQ", "VDEQ") if dst.dtype == FLOAT16 else ()))
        one_of(f"deq_scale for {dst.dtype}", mode, modes)
        dtype, by_column = FLOAT16 if mode in ("DEQ", "VDEQ") else _WORD, mode in ("VDEQ", "VDEQ16")
        if by_column and isinstance(value, Tensor) and value.dtype == dtype:
            step = FRACTAL * dtype.itemsize * (mode == "VDEQ16")
            return Access(value, 1, 1, step, FRACTAL, 0, dtype.itemsize)
        if by_column or value is None or isinstance(value, Tensor):
            wanted = f"a {dtype} tensor" if by_column else "a number"
            raise TypeError(f"deq_value for {mode} must be {wanted}; got {value!r}")
        return broadcast(self._in_register(value, dtype))

    def _setting(self, mode: Mode) -> Any:
        if (value := self._mode(mode, None)) is None:
            raise ValueError(f"this copy needs {mode.reset} first, and again after a fixpipe")
        return value

    def _strip(self, dst: Tensor, src: Tensor, layout: str, split: bool, unit_flag: int) -> int:
        """The columns of a strip of the result, or 0 if it is written as rows."""
        in_rows = one_of("layout", layout, ("ND", "NZ")) == "ND"
        if in_rows and dst.memory == "L1" and self.chip.family == "A2":
            raise ValueError(f'the {self.chip.name} writes L1 as NZ only; give layout="NZ"')
        plain = not (in_rows or unit_flag) and dst.memory == "GM"
        if split and not (plain and dst.dtype == src.dtype == FLOAT32):
            raise ValueError(
                "channel_split is for float32 to float32, as NZ in GM, with no unit_flag"
            )
        return (
            0
            if in_rows
            else FRACTAL // 2
            if split
            else max(FRACTAL, BLOCK_BYTES // dst.dtype.itemsize)
        )

    def _factor(self, scale: Number | Tensor | None, deq_scalar: Number | None) -> Tensor | None:
        if deq_scalar is not None:
            if scale is not None:
                raise TypeError("fixpipe takes scale or deq_scalar, not both")
            if isinstance(deq_scalar, numbers.Integral):
                low = np.uint32(int(deq_scalar) & fixpipe.SCALE_BITS)
                _require_normal("the scale in deq_scalar", float(low.view(FLOAT32)))
            return self._in_register(deq_scalar, _WORD)
        if isinstance(scale, Tensor) and scale.dtype != _WORD:
            raise TypeError(f"a tensor of scales must be uint64; got {scale.dtype}")
        if scale is None or isinstance(scale, Tensor):
            return scale
        if isinstance(scale, numbers.Real):
            _require_normal("scale", float(scale))
        return self._in_register(scale, FLOAT32)

    def _form(
        self, dst: Tensor, factor: Tensor | None, atomic: str | None, relu: bool, unit_flag: int
    ) -> tuple[Instruction, dict[str, Any]]:
        """A Fixpipe's row and its options."""
        options: dict[str, Any] = {"relu": bool(relu)}
        if one_of("unit_flag", unit_flag, UNIT_FLAGS):
            options["unit_flag"] = unit_flag
        if factor:
            options["shifts"] = self.chip.family == "A2"
        if atomic:
            row = fixpipe.FIXPIPE_SCALED_ATOMIC if factor else fixpipe.FIXPIPE_ATOMIC
            return row, {**options, "atomic": atomic}
        if dst.memory == "L1":
            return fixpipe.FIXPIPE_SCALED_L1 if factor else fixpipe.FIXPIPE_L1, options
        plain = fixpipe.FIXPIPE_RELU if relu else fixpipe.FIXPIPE
        return fixpipe.FIXPIPE_SCALED if factor else plain, options

    def _write_out(
        self,
        row: Instruction,
        dst: Tensor,
        src: Tensor,
        factor: Tensor | None,
        out: _Output,
        **more: Any,
    ) -> None:
        size, (m, n, pitch, strip, src_rows) = dst.dtype.itemsize, out
        # Of 8-bit strips, a last one with only 16 columns stays that narrow.
        rest = n % strip if strip > FRACTAL else 0
        parts = [(0, n - rest, strip), (n - rest, rest, FRACTAL)] if rest else [(0, n, strip)]
        for place in self._places(row, len(parts)):
            first, columns, width = parts[place]
            if strip:
                to = dst[first // strip * pitch]
                written = Access(to, m, columns, width * size, width, pitch * size, size)
            else:
                written = rows_of(dst, m, columns, pitch * size)
            step = src.dtype.itemsize
            read = [
                Access(
                    src[first * src_rows],
                    m,
                    columns,
                    _ROW_BYTES,
                    FRACTAL,
                    src_rows * _ROW_BYTES,
                    step,
                )
            ]
            if factor and factor.memory in ("L1", "FB"):
                read.append(rows_of(factor[first], m, columns, 0))
            elif factor:
                read.append(broadcast(factor, m, columns))
            self._record(row, written, *read, **more)

    def _places(self, row: Instruction, count: int) -> Iterator[int]:
        """Numbers the parts of one call. Only the first is counted."""
        yield 0
        with self._within(listed=False, part_of=row.name):
            yield from range(1, count)


def _require_normal(name: str, scale: float) -> None:
    bounds = np.finfo(FLOAT32)
    if scale and not float(bounds.tiny) <= abs(scale) <= float(bounds.max):
        raise ValueError(f"{name} must be 0 or a normal, finite float32; got {scale}")


def _fields(
    out: _Output, dst: Tensor, matrices: int, src_stride: int, dst_stride: int
) -> dict[str, Int]:
    """A Fixpipe's fields, once its destination is known not to overlap itself."""
    whole_number("m", out.m, least=0)
    fields = {"src_rows": out.src_rows, "dst_pitch": out.pitch, "matrices": matrices}
    if whole_number("matrices", matrices, least=0) > 1:
        fields |= {"src_matrix_stride": src_stride, "dst_matrix_stride": dst_stride}
    if not out.strip:
        require_rows_apart("dst_pitch", out.pitch, out.m, out.n)
        if dst.memory != "GM":
            fields |= unless_aligned(fixpipe.ROW_ON_CHIP, out.n * dst.dtype.itemsize)
        return fields | {"m": out.m, "n": out.n}
    if matrices > 1:
        raise ValueError(f'several matrices need layout="ND"; got {matrices} as NZ')
    if isinstance(out.n, Index) or out.n > out.strip:
        require_rows_apart("dst_pitch", out.pitch, 2, out.m * out.strip)
    fields |= unless_aligned(fixpipe.NZ_START, dst.offset_bytes)
    fields |= unless_aligned(fixpipe.NZ_PITCH, out.pitch * dst.dtype.itemsize)
    kind = "a split" if out.strip < FRACTAL else "an NZ"
    return fields | {"m of an NZ result": out.m, f"n of {kind} result": out.n}
