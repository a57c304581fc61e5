"""The program for a copy benchmark: each core reads its share of a matrix, or all, tile by tile.

As in the vendor's benchmark, every tile lands in one buffer that nothing reads, with no barrier
between them. `check` reports those writes as a race; a barrier would change what is timed.
"""

from npu_model.arguments import ceil_div, round_up, whole_number
from npu_model.chips import Chip
from npu_model.ir.index import Int
from npu_model.isa.types import FRACTAL
from npu_model.tile import Builder, Program
from npu_model.timings.measurement import Measurement, sizes, type_of

_LOAD_TILE = (64, 512)


def program_for(row: Measurement, chip: Chip) -> Program:
    b, params, to_l1 = Builder(chip), row.params, "l1" in row.kernel.lower()
    rows, cols = sizes("shape x", row.shape.get("x"), count=2)
    tall, wide = sizes("tile", params.get("tile", _LOAD_TILE), count=2)
    passes, slices = (
        whole_number(name, params.get(name, 1), least=1) for name in ("passes", "column_slices")
    )
    most = chip.cube_cores if to_l1 else chip.vector_cores
    cores, shared = min(row.cores or most, most), params.get("every_core_reads_all")
    # The vendor's benchmark of shared addresses turns L2 off.
    l2 = "bypass" if shared or params.get("l2_bypass") else "cold"
    x, pitch = b.input("x", (rows, cols), type_of(row.dtype), l2=l2), round_up(wide, FRACTAL)
    room = (round_up(tall, FRACTAL) if to_l1 else tall) * pitch
    tile = b.buffer("tile", room, x.dtype, memory="L1" if to_l1 else "UB")

    def block(height: int, width: int, *, at: Int) -> None:
        for down, count in b.pieces(height, tall):
            for across, length in b.pieces(width, wide):
                source = x[at + down * cols + across]
                if to_l1:
                    b.copy_matrix(tile, source, count, length, src_pitch=cols)
                else:
                    b.copy_rows(tile, source, length, rows=count, pitches=(pitch, cols))

    share = ceil_div(rows, cores)
    for core in range(cores):
        first = min(core * share, rows)
        spans = [(first, min(share, rows - first))]
        if shared:
            spans = [(first, rows - first), (0, first)] if shared == "rotated" else [(0, rows)]
        with b.cube_core(core) if to_l1 else b.vector_core(core):
            for left, width in b.pieces(cols, ceil_div(cols, slices)):
                for _ in b.repeat(passes):
                    for top, height in spans:
                        b.call(block, height, width, at=top * cols + left)
    return b.finish(name="load")
