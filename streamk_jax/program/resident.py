"""CATLASS's single-core split-K, for timing: a panel of A stays in L1 while B's panels pass by.

Each core takes a run of tiles, row after row. The product of each pair of panels is added to
float32 sums in GM, which a later pass casts.
"""

from npu_model.arguments import ceil_div, round_up
from npu_model.chips import Chip
from npu_model.ir.index import Int
from npu_model.isa.types import BLOCK_BYTES, FRACTAL
from npu_model.tile import Builder, Program, Queue, Tensor
from streamk_jax.definition import Problem
from streamk_jax.tiling.tiles import Tiling


def with_resident_panel(problem: Problem, chip: Chip, tiling: Tiling) -> Program:
    if problem.trans_a or problem.bias or problem.batch or chip.unified:
        raise ValueError("split_k in core is modelled on A2 and the 950, for a plain A @ B")
    b = Builder(chip)
    kernel = _Kernel(b, problem, tiling)
    across = ceil_div(problem.n, tiling.base_n)
    tiles = ceil_div(problem.m, tiling.base_m) * across
    for core in range(tiling.cores):
        first, stop = (n * tiles // tiling.cores for n in (core, core + 1))
        with b.cube_core(core):
            for row in range(first // across, ceil_div(stop, across) if stop > first else 0):
                top, left = row * tiling.base_m, max(first - row * across, 0) * tiling.base_n
                width = min((stop - row * across) * tiling.base_n, problem.n) - left
                b.call(kernel.band, min(tiling.base_m, problem.m - top), width, top=top, left=left)
    return b.finish(name="matmul (split-K in a core)")


class _Kernel:
    def __init__(self, b: Builder, problem: Problem, tiling: Tiling) -> None:
        self.b, self._problem, self._tiling = b, problem, tiling
        m, n, k, dtype = problem.m, problem.n, problem.k, problem.dtype
        self._a, self._b = b.input("a", m * k, dtype), b.input("b", k * n, dtype)
        self._sums = b.output("sums", m * n, "float32", zeroed=True)

        def queue(name: str, count: int, memory: str, pipes: str, depth: int = 2) -> Queue:
            source, target = pipes.split()
            return b.queue(
                name, count, dtype, producer=source, consumer=target, depth=depth, memory=memory
            )

        rows, cols, panel = tiling.base_m, tiling.base_n, round_up(tiling.k_l1, FRACTAL)
        self._a_panel = queue("a panel", rows * panel, "L1", "MTE2 MTE1", 1)
        self._b_panels = queue("b panels", cols * panel, "L1", "MTE2 MTE1")
        self._a_steps = queue("a steps", rows * tiling.base_k, "L0A", "MTE1 M")
        self._b_steps = queue("b steps", cols * tiling.base_k, "L0B", "MTE1 M")
        # With the unit flag, L0C passes to Fixpipe piece by piece: timed as if there were two.
        self._tiles = b.queue(
            "tile",
            rows * cols,
            "float32",
            producer="M",
            consumer="FIX",
            depth=2,
            memory="L0C",
            at=0,
        )

    def band(self, rows: int, width: int, *, top: Int, left: Int) -> None:
        """Each panel of B is fetched before the one ahead of it is multiplied."""
        b, n, k, side = self.b, self._problem.n, self._problem.k, self._tiling.base_n
        last = (width - 1) % side + 1
        for first, depth in b.pieces(k, self._tiling.k_l1):
            self._fetch(min(side, width), depth, first, left)
            _load(b, self._a_panel, self._a[top * k + first], rows, depth, k)
            a, out = self._a_panel.de_que(), top * n + left
            for start, cols in b.pieces(max(width - side, 0), side):
                self._fetch(cols, depth, first, left + side + start)
                b.call(self._multiply, a, rows, side, depth, out=out + start)
            b.call(self._multiply, a, rows, last, depth, out=out + width - last)
            self._a_panel.free_tensor(a)

    def _fetch(self, cols: int, depth: int, first: Int, left: Int) -> None:
        n, k = self._problem.n, self._problem.k
        if self._problem.trans_b:
            _load(self.b, self._b_panels, self._b[left * k + first], cols, depth, k)
        else:
            _load(self.b, self._b_panels, self._b[first * n + left], depth, cols, n)

    def _multiply(self, a: Tensor, rows: int, cols: int, depth: int, *, out: Int) -> None:
        b, c, turned = self.b, self._tiles.alloc_tensor(), not self._problem.trans_b
        panel = self._b_panels.de_que()
        step = BLOCK_BYTES // a.dtype.itemsize if turned else round_up(cols, FRACTAL)
        for first in range(0, depth, self._tiling.base_k):
            k = min(self._tiling.base_k, depth - first)
            left = self._a_steps.alloc_tensor()
            b.load_matrix(left, a[first * round_up(rows, FRACTAL)], rows, k, src_rows=rows)
            right, stored = self._b_steps.alloc_tensor(), depth if turned else cols
            b.load_matrix(right, panel[first * step], cols, k, src_rows=stored, transpose=turned)
            self._a_steps.en_que(left)
            self._b_steps.en_que(right)
            operands = self._a_steps.de_que(), self._b_steps.de_que()
            b.mmad(c, *operands, max(rows, 2), cols, k, init=not first, hf32=self._problem.hf32)
            self._a_steps.free_tensor(left)
            self._b_steps.free_tensor(right)
        self._b_panels.free_tensor(panel)
        self._tiles.en_que(c)
        sums, pitch = self._sums[out], self._problem.n
        b.fixpipe(sums, self._tiles.de_que(), rows, cols, dst_pitch=pitch, atomic_add=True)
        self._tiles.free_tensor(c)


def _load(b: Builder, queue: Queue, source: Tensor, rows: int, cols: int, pitch: int) -> None:
    b.copy_matrix(panel := queue.alloc_tensor(), source, rows, cols, src_pitch=pitch)
    queue.en_que(panel)
