"""How several cores write an output whose rows are no whole number of 32-byte blocks.

The 310P copies whole blocks only, and its scalar stores reach GM as whole cache lines. Either way,
a core that ends such a row can spoil a neighbour's values. So the cores write whole blocks into a
workspace with padded rows, meet, and then each moves a run of rows to the output.
"""

import math
from collections.abc import Sequence

from npu_model.arguments import ceil_div, round_up
from npu_model.ir.index import Int
from npu_model.ir.tensor import Tensor
from npu_model.isa.types import BLOCK_BYTES, CACHE_LINE_BYTES
from npu_model.tile.builder import Builder

_SLAB_BYTES = 2**15
_ALL_WRITTEN = 12


def has_ragged_copies(b: Builder) -> bool:
    """Whether the chip can copy rows of any length."""
    return "data_copy_pad" not in b.chip["missing_calls"]


def rows_between_lines(row_bytes: int) -> int:
    """Every so many packed rows, one starts on a cache line."""
    return CACHE_LINE_BYTES // math.gcd(row_bytes, CACHE_LINE_BYTES)


class RaggedOutput:
    """Rows of `columns` elements, written in tiles that start on a block of their row.

    Args:
        b: The builder.
        output: The whole tensor.
        columns: The length of its rows.
        shared: False if the kernel already keeps its cores out of each other's cache lines.

    Attributes:
        padded: Whether the rows go through a workspace.
        tensor: Where tiles are to be written.
        pitch: The distance between its rows, in elements.
    """

    def __init__(self, b: Builder, output: Tensor, columns: int, *, shared: bool = True) -> None:
        self._b, self._output, self._columns = b, output, columns
        self._block = BLOCK_BYTES // output.dtype.itemsize
        self._rows = math.prod(output.buffer.shape) // max(columns, 1)
        ragged = self._rows > 0 and columns % self._block > 0
        self.padded = shared and ragged and not has_ragged_copies(b)
        self.tensor, self.pitch = output, self.stored_width(columns)
        if self.padded:
            name = f"padded {output.buffer.name}"
            self.tensor = b.workspace(name, (self._rows, self.pitch), output.dtype)

    def stored_width(self, count: int) -> int:
        """How many elements to copy for `count` of a row."""
        return round_up(count, self._block) if self.padded else count

    def finish(self, cores: int, written: Sequence[range] | None = None) -> None:
        """Records the second pass, if there is one, as the last work of the first `cores`.

        `written` lists the rows to move, if the kernel leaves some as they were.
        """
        if not self.padded:
            return
        b, size = self._b, self._output.dtype.itemsize
        # Rows shorter than a block still need scalar stores.
        step = rows_between_lines(self._columns * size) if self._columns < self._block else 1
        share = round_up(ceil_div(self._rows, cores), step)
        # The kernel's own buffers are free by now.
        room = min(share * self.pitch, _SLAB_BYTES // size)
        slab = b.buffer(f"rows of {self._output.buffer.name}", room, self._output.dtype, at=0)
        for core in range(cores):
            with b.vector_core(core), b.stage("unpad"):
                b.pipe_barrier("ALL")
                b.sync_all(cores, _ALL_WRITTEN)
                for rows in [range(self._rows)] if written is None else written:
                    own = range(max(rows.start, core * share), min(rows.stop, (core + 1) * share))
                    if own:
                        b.call(self._unpad, slab, len(own), first=own.start)

    def _unpad(self, slab: Tensor, rows: int, *, first: Int) -> None:
        """A row's last block is laid back over its neighbour, so that it ends with the row."""
        b, columns, block = self._b, self._columns, self._block
        room = slab.buffer.size_bytes // slab.dtype.itemsize

        def move(left: Int, width: int) -> None:
            pitch = round_up(width, block)
            for top, count in b.pieces(rows, room // pitch):
                src = self.tensor[(first + top) * self.pitch + left]
                b.copy_rows(slab, src, pitch, rows=count, pitches=(pitch, self.pitch))
                b.flag("MTE2", "MTE3")
                dst = self._output[(first + top) * columns + left]
                b.copy_rows(dst, slab, width, rows=count, pitches=(columns, pitch))
                b.flag("MTE3", "MTE2")

        for left, width in b.pieces(columns - columns % block, room):
            move(left, width)
        move(max(columns - block, 0), min(columns, block))
