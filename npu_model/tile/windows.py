"""The load that unrolls the windows of a convolution into a matrix, known as im2col."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_model.arguments import ceil_div, round_up, whole_number
from npu_model.ir.tensor import Access, Tensor, broadcast
from npu_model.isa import cube
from npu_model.isa.types import BLOCK_BYTES, FRACTAL, FRACTAL_BYTES
from npu_model.tile.copy import CopyCalls
from npu_model.tile.recorder import Number, element_bytes

Pair = tuple[int, int]
_PADDING, _PAST_THE_END = -1, -2  # in place of a pixel's number


class _Axis(NamedTuple):
    """The height or the width of an image, and how a window moves along it."""

    size: int
    before: int
    after: int
    window: int
    stride: int
    dilation: int

    @property
    def places(self) -> int:
        reach = (self.window - 1) * self.dilation + 1
        return max((self.before + self.size + self.after - reach) // self.stride + 1, 0)

    def pixel(self, place: int, tap: int) -> int | None:
        found = place * self.stride + tap * self.dilation - self.before
        return found if 0 <= found < self.size else None


class _Layout(NamedTuple):
    """Where row `m` of strip `n` goes. A strip is one block's worth of the matrix's columns."""

    size: int  # of an element
    transposes: bool
    down_bytes: int  # from one fractal to the next along m
    across_bytes: int  # the same along k

    @property
    def rows(self) -> int:
        """Those that share a fractal."""
        return BLOCK_BYTES // self.size if self.transposes else FRACTAL

    @property
    def strips(self) -> int:
        """Those that share a fractal."""
        return FRACTAL // self.rows

    def access(self, dst: Tensor, m: int, rows: int, n: int, strips: int, step: int) -> Access:
        """Rows within one fractal, of every `step`th strip."""
        block = BLOCK_BYTES // self.size
        row, lane = (self.size, BLOCK_BYTES) if self.transposes else (BLOCK_BYTES, self.size)
        start = m // self.rows * self.down_bytes + m % self.rows * row
        start += n // self.strips * self.across_bytes + n % self.strips * block * lane
        leap = step // self.strips * self.across_bytes
        return Access(dst[start // self.size], rows, strips * block, row, block, leap, lane)


class WindowCalls(CopyCalls):
    def load_data_3d(
        self,
        dst: Tensor,
        src: Tensor,
        m: int,
        k: int,
        *,
        image: Pair,
        channels: int,
        window: Pair = (1, 1),
        strides: Pair = (1, 1),
        dilations: Pair = (1, 1),
        padding: tuple[int, int, int, int] = (0, 0, 0, 0),
        value: Number = 0,
        m_start: int = 0,
        k_start: int = 0,
        transpose: bool = False,
    ) -> None:
        """Loads m x k values of the matrix that has a row for each place of a window on an image.

        Its columns run through a block of channels, then the window's taps, then further blocks.
        With a window of one pixel it is the NZ matrix in L1 itself. Pairs are (height, width).
        Rows that only fill the last fractal are undefined. The 950's form is not modelled.

        Args:
            dst: In L0A or L0B.
            src: In L1, as [blocks of channels, height, width, 32 bytes].
            m: The rows to load.
            k: The columns to load.
            image: Its size.
            channels: Those of the image, in whole blocks.
            window: Its taps.
            strides: From one place of the window to the next.
            dilations: From one tap to the next.
            padding: Pixels around the image: (left, right, top, bottom).
            value: What they hold.
            m_start: The first row.
            k_start: The first column, in whole blocks.
            transpose: Whether m is the depth of the product. L0B takes no other form.
        """
        row, size = cube.LOAD_DATA_3D, element_bytes(cube.LOAD_DATA_3D, dst, src)
        if self.chip.family not in row.types:
            raise ValueError(f"{row.name} is not modelled on the {self.chip.name}")
        if (transpose and size == 1) or (dst.memory == "L0B" and not transpose):
            raise ValueError(
                f"{row.name} transposes all that goes to L0B, and no 8-bit type; "
                f"got {src.dtype} to {dst.memory} with {transpose=}"
            )
        down, across = _axes(image, padding, window, strides, dilations)
        fields = {"m": m, "k": k, "m_start": m_start, "k_start": k_start, "channels": channels}
        for name, number in fields.items():
            whole_number(name, number, least=0)
        block, taps = BLOCK_BYTES // size, window[0] * window[1]
        if not all((m, k, channels, taps, *image)):
            return
        layout, height = _layout(dst.memory, size, transpose, m, k)
        strips, first = ceil_div(k, block), k_start // block
        fields[cube.SPARE_COLUMNS.field] = channels * taps - k_start - k
        # The whole call gives the time, and its parts the values and the bytes that it touches.
        with self._within(runs=False):
            lanes = strips * height * block
            self._record(row, broadcast(dst, 1, lanes), broadcast(src, 1, lanes), fields=fields)
        period = taps * layout.strips
        with self._part_of(row):
            for n in range(min(period, strips)):
                count, (plane, tap) = ceil_div(strips - n, period), divmod(first + n, taps)
                pixels = [_pixel(down, across, m_start + each, tap) for each in range(m)]
                pixels += [_PAST_THE_END] * (height - m)
                for at, rows, pixel in _runs(pixels, layout.rows, across.stride):
                    written = layout.access(dst, at, rows, n, count, period)
                    if pixel < 0:
                        self._fill_rows(written, value if pixel == _PADDING else None)
                        continue
                    area, step = image[0] * image[1], across.stride * BLOCK_BYTES
                    source, leap = src[(plane * area + pixel) * block], area * BLOCK_BYTES
                    read = Access(
                        source, rows, count * block, step, block, layout.strips * leap, size
                    )
                    self._record(cube.WINDOW_ROWS, written, read)

    def _fill_rows(self, written: Access, value: Number | None) -> None:
        dtype = written.tensor.dtype
        filler = (
            Tensor(self._undefined, dtype) if value is None else self._in_register(value, dtype)
        )
        self._record(cube.WINDOW_PADDING, written, broadcast(filler, *written[1:3]))


def _axes(
    image: Pair, padding: Sequence[int], window: Pair, strides: Pair, dilations: Pair
) -> list[_Axis]:
    for name, given, length, least, most in (
        ("image", image, 2, 0, 32767),
        ("padding", padding, 4, 0, 255),
        ("window", window, 2, 0, 511),
        ("strides", strides, 2, 1, 63),
        ("dilations", dilations, 2, 1, 255),
    ):
        if not isinstance(given, Sequence) or len(given) != length:
            raise TypeError(f"{name} must be {length} numbers; got {given!r}")
        for each in given:
            whole_number(f"each of {name}", each, least=least, most=most)
    before, after = (padding[2], padding[0]), (padding[3], padding[1])
    return list(map(_Axis, image, before, after, window, strides, dilations))


def _layout(memory: str, size: int, transposes: bool, m: int, k: int) -> tuple[_Layout, int]:
    """Also the rows that the call writes."""
    block = BLOCK_BYTES // size
    if not transposes:
        wide = ceil_div(k, block) * FRACTAL_BYTES
        return _Layout(size, False, wide, FRACTAL_BYTES), round_up(m, FRACTAL)
    if memory == "L0B":
        wide = ceil_div(k, FRACTAL) * FRACTAL_BYTES
        return _Layout(size, True, wide, FRACTAL_BYTES), round_up(m, block)
    deep = round_up(m, FRACTAL) // block * FRACTAL_BYTES
    return _Layout(size, True, FRACTAL_BYTES, deep), round_up(m, block)


def _pixel(down: _Axis, across: _Axis, row: int, tap: int) -> int:
    if row >= down.places * across.places:
        return _PAST_THE_END
    y = down.pixel(row // across.places, tap // across.window)
    x = across.pixel(row % across.places, tap % across.window)
    return _PADDING if y is None or x is None else y * across.size + x


def _runs(pixels: Sequence[int], most: int, step: int) -> Iterator[tuple[int, int, int]]:
    """The first row, the length and the first pixel of each run that one access describes."""

    def run_of(row: int) -> tuple[int, bool, int]:
        is_read = pixels[row] >= 0
        return row // most, is_read, pixels[row] - row * step * is_read

    for _, group in itertools.groupby(range(len(pixels)), run_of):
        rows = list(group)
        yield rows[0], len(rows), pixels[rows[0]]
