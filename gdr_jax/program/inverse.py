"""T = (I - A)^-1, in place."""

from gdr_jax.program.chunk import Chunk
from gdr_jax.program.cube import Product, stage_split
from gdr_jax.tiling import CHUNK
from npu_model.tile import Tensor

_SMALLEST = 16


def invert(c: Chunk) -> None:
    if c.paths.blocked:
        _invert_block(c, c.m.scores, CHUNK)
    else:
        _invert_by_rows(c)
    for i in c.each_row():
        c.b.set_value(c.m.scores, i * (CHUNK + 1), 1.0)


def _invert_by_rows(c: Chunk) -> None:
    b, m = c.b, c.m
    for i in c.each_row():
        for k in b.repeat(i):
            b.set_value(m.delta, k, b.get_value(m.scores, i * CHUNK + k))
        for before in b.repeat(i - 1):
            k = before + 1
            c.axpy(m.scores[i * CHUNK], m.scores[k * CHUNK], b.get_value(m.delta, k), k)
    b.flag("V", "S")


def _invert_block(c: Chunk, corner: Tensor, size: int) -> None:
    """With halves 0 and 1: T10 = T11 (A10 T00)."""
    if size == _SMALLEST:
        _invert_smallest(c, corner)
        return
    half = size // 2
    below, second = corner[half * CHUNK], corner[half * (CHUNK + 1)]
    _invert_block(c, corner, half)
    _invert_block(c, second, half)

    left, right, *scratch, product = (c.m.chunk_v[i * half * half] for i in range(5))
    for row in c.b.repeat(half):
        c.b.muls(left[row * half], below[row * CHUNK], 1.0, half)
        c.b.muls(right[row * half], corner[row * CHUNK], 1.0, half)
    c.barrier()
    _multiply_split(c, product, (left, right), scratch, half)
    _copy_rows(c, left, second, half, pitches=(half, CHUNK))
    _multiply_split(c, product, (left, product), scratch, half)
    _copy_rows(c, below, product, half, pitches=(CHUNK, half))


def _invert_smallest(c: Chunk, corner: Tensor) -> None:
    """Starts from U = I, and adds column k of A times row k of U to the rows below."""
    b, n = c.b, _SMALLEST
    inverse, blocks = c.m.chunk_v, c.m.chunk_v[n * n]
    offsets, row_bytes = c.m.dot_product.reinterpret_cast("int32"), 4 * CHUNK
    b.duplicate(inverse, 0.0, n * n)
    b.flag("V", "S")
    for i in b.repeat(n):
        b.set_value(inverse, i * (n + 1), 1.0)
        b.set_value(offsets, i, i * row_bytes)
    b.flag("S", "V")
    # Brcb takes eight rows a repeat, so the steps fall into two loops.
    for first, steps, brcb_repeats in ((0, 7, 2), (7, 8, 1)):
        for step in b.repeat(steps):
            k, rows = first + step, n - 1 - first - step
            column = corner[k * (CHUNK + 1) + CHUNK]
            b.gather(c.m.delta, column, offsets, 0, rows, stride_bytes=row_bytes)
            c.barrier()
            b.brcb(blocks, c.m.delta, brcb_repeats)
            c.barrier()
            b.mul_add_dst(
                *(inverse[(k + 1) * n], blocks, inverse[k * n], k + 1),
                repeats=rows,
                block_strides=(1, 0, 1),
                repeat_strides=(2, 1, 0),
            )
            c.barrier()
    _copy_rows(c, corner, inverse, n, pitches=(CHUNK, n))


def _copy_rows(c: Chunk, dst: Tensor, src: Tensor, size: int, pitches: tuple[int, int]) -> None:
    for row in c.b.repeat(size):
        c.b.muls(dst[row * pitches[0]], src[row * pitches[1]], 1.0, size)
    c.barrier()


def _multiply_split(
    c: Chunk, dst: Tensor, factors: tuple[Tensor, Tensor], scratch: list[Tensor], size: int
) -> None:
    """Both factors are split into hi and residual, and all four products are kept."""
    count = size * size
    a_hi, b_hi, a_lo, b_lo = (c.stage_slot(0)[i * count] for i in range(4))
    stage_split(c, factors[0], scratch[0], a_hi, a_lo, count)
    stage_split(c, factors[1], scratch[1], b_hi, b_lo, count)
    c.b.pipe_barrier("ALL")
    product = Product(c, size, size, size)
    for right in (b_hi, b_lo):
        if right is b_lo:
            product.before_refill()
        product.take_a(a_hi)
        product.take_b(right)
        product.mmad(init=right is b_hi)
        product.add_residual(a_lo)
        product.release()
    product.read_rows(dst, scratch[0])
