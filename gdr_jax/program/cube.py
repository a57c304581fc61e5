"""A product on the cube: its fp16 parts go to GM, then to L1 and L0, and its result to UB."""

from typing import NamedTuple

from gdr_jax.program.chunk import Chunk
from gdr_jax.tiling.tiles import CHUNK
from npu_model.tile import Tensor

_FRACTAL_ELEMENTS = 256


class Staged(NamedTuple):
    """Where a product's fp16 operands wait in GM."""

    a_hi: Tensor
    b: Tensor
    a_lo: Tensor


def staged_in(slot: Tensor, a_elements: int, b_elements: int) -> Staged:
    return Staged(slot, slot[a_elements], slot[a_elements + b_elements])


def _send(c: Chunk, local: Tensor, src: Tensor, gm: Tensor, count: int) -> None:
    c.b.cast(local, src, count)
    c.barrier()
    c.m.out_queue.en_que(local)
    c.b.data_copy(gm, c.m.out_queue.de_que(), count)


def stage_plain(c: Chunk, src: Tensor, gm: Tensor, count: int) -> None:
    local = c.m.out_queue.alloc_tensor()
    _send(c, local, src, gm, count)
    c.m.out_queue.free_tensor(local)


def stage_split(c: Chunk, src: Tensor, scratch: Tensor, hi: Tensor, lo: Tensor, count: int) -> None:
    local = c.m.out_queue.alloc_tensor()
    _send(c, local, src, hi, count)
    residual(c, scratch, src, local, count)
    _send(c, local, scratch, lo, count)
    c.m.out_queue.free_tensor(local)


def residual(c: Chunk, dst: Tensor, src: Tensor, hi: Tensor, count: int) -> None:
    c.b.flag("MTE3", "V")
    c.b.cast(dst, hi, count)
    c.barrier()
    c.b.sub(dst, src, dst, count)
    c.barrier()


def stage_triangle(c: Chunk, src: Tensor, copy: Tensor, scratch: Tensor, staged: Staged) -> None:
    """Stages the lower triangle of a 64x64 matrix as the left operand."""
    c.b.muls(copy, src, 1.0, CHUNK * CHUNK)
    c.barrier()
    c.clear_above_diagonal(copy)
    stage_split(c, copy, scratch, staged.a_hi, staged.a_lo, CHUNK * CHUNK)


def before_staging_again(c: Chunk) -> None:
    """Keeps a slot from being overwritten while the last product still loads from it.

    The 310P needs no flag, because its loads into L1 themselves pass through MTE3.
    """
    if not c.b.chip.unified:
        c.b.flag("MTE2", "MTE3")


class Product:
    """An [m, k] by [k, n] product, whose operands take L1 and L0 from address 0."""

    def __init__(self, c: Chunk, m: int, k: int, n: int, *, a_room: int | None = None) -> None:
        self.c, self.m, self.k, self.n = c, m, k, n
        self.l1_a, self.l1_b = c.m.l1, c.m.l1[a_room or m * k]

    def fetch_a(self, gm: Tensor) -> None:
        self.c.b.data_copy_nd2nz(self.l1_a, gm, self.m, self.k)

    def fetch_b(self, gm: Tensor) -> None:
        self.c.b.data_copy_nd2nz(self.l1_b, gm, self.k, self.n)

    def fetched(self) -> None:
        self.c.b.flag("MTE2", "MTE1")

    def before_refill(self) -> None:
        if not self.c.has("missing_flags"):
            self.c.b.flag("MTE1", "MTE2")

    def load_a(self) -> None:
        b, down, deep = self.c.b, self.m // 16, self.k // 16
        step, gap = (deep, 0) if b.chip["l0a_layout"] == "ZZ" else (1, down - 1)
        for strip in b.repeat(down):
            dst = self.c.m.l0a[strip * step * _FRACTAL_ELEMENTS]
            src = self.l1_a[strip * _FRACTAL_ELEMENTS]
            b.load_data(dst, src, deep, src_stride=down, dst_gap=gap)

    def load_b(self) -> None:
        deep, across = self.k // 16, self.n // 16
        for strip in self.c.b.repeat(deep):
            dst = self.c.m.l0b[strip * across * _FRACTAL_ELEMENTS]
            src = self.l1_b[strip * _FRACTAL_ELEMENTS]
            self.c.b.load_data(dst, src, across, src_stride=deep, transpose=True)

    def take_a(self, gm: Tensor) -> None:
        self.fetch_a(gm)
        self.fetched()
        self.load_a()

    def take_b(self, gm: Tensor) -> None:
        self.fetch_b(gm)
        self.fetched()
        self.load_b()

    def mmad(self, *, init: bool) -> None:
        b, m = self.c.b, self.c.m
        b.flag("MTE1", "M")
        b.mmad(m.l0c, m.l0a, m.l0b, self.m, self.n, self.k, init=init)

    def release(self) -> None:
        self.c.b.flag("M", "MTE1")

    def add_residual(self, gm: Tensor) -> None:
        """The second Mmad of a pair: B stays in L0B, and A is replaced by its residual."""
        self.release()
        self.before_refill()
        self.take_a(gm)
        self.mmad(init=False)

    def accumulate(self, staged: Staged, *, init: bool) -> None:
        """Waits for the staging, then adds hi and residual times B into L0C."""
        self.c.b.pipe_barrier("ALL")
        self.fetch_a(staged.a_hi)
        self.fetch_b(staged.b)
        self.fetched()
        self.load_a()
        self.load_b()
        self.mmad(init=init)
        self.add_residual(staged.a_lo)
        self.release()

    def read_fractals(self, dst: Tensor) -> None:
        b, flagged = self.c.b, not self.c.has("missing_flags")
        if flagged:
            b.flag("M", "V")
        b.data_copy(dst, self.c.m.l0c, block_count=self.n // 16, block_len=self.m // 16)
        if flagged:
            b.flag("V", "M")
        b.pipe_barrier("ALL")

    def read_rows(self, dst: Tensor, scratch: Tensor) -> None:
        """The result as a row-major matrix: each row takes 16 values from every fractal column."""
        self.read_fractals(scratch)
        for row in self.c.b.repeat(self.m):
            self.c.b.data_copy(
                *(dst[row * self.n], scratch[row * 16]),
                block_count=self.n // 16,
                block_len=2,
                src_stride=2 * (self.m - 1),
            )
        self.c.b.pipe_barrier("ALL")
