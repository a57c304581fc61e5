"""The chunk's 64 x 64 matrices: the scores, and their inverse.

A = -(Kb K^T) * D below the diagonal, M = (Qs K^T) * D on and below it, and T = (I - A)^-1 in place.
"""

from gdr_jax.program.chunk import FLOATS_PER_BLOCK, FLOATS_PER_REPEAT, Chunk, as_float16
from gdr_jax.program.cube import Product, stage_split, staged_in
from gdr_jax.program.loads import caches_query
from gdr_jax.tiling.tiles import CHUNK
from npu_model.ir.index import Int
from npu_model.tile import Scalar, Tensor

_SMALLEST = 16


def scores_on_cube(c: Chunk) -> None:
    """Both products share K^T, which stays in L0B for all four Mmads."""
    b, m, size = c.b, c.m, CHUNK * c.p
    keys, queries = (staged_in(c.stage_slot(slot), size, size) for slot in (0, 1))
    local = m.out_queue.alloc_tensor()
    b.cast(local, m.chunk_k, size)
    c.barrier()
    c.transpose(as_float16(m.chunk_v), local, CHUNK, c.p)
    b.flag("V", "MTE3")
    b.data_copy(keys.b, as_float16(m.chunk_v), size)
    m.out_queue.free_tensor(local)
    stage_split(c, m.k_cumdecay, m.chunk_v, keys.a_hi, keys.a_lo, size)
    b.pipe_barrier("ALL")

    product = Product(c, CHUNK, c.p, CHUNK)
    product.fetch_b(keys.b)
    product.take_a(keys.a_hi)
    product.load_b()
    product.mmad(init=True)
    product.add_residual(keys.a_lo)
    stage_split(c, m.attn_out, m.chunk_v, queries.a_hi, queries.a_lo, size)
    product.release()
    product.read_rows(m.scores, m.chunk_v)

    b.flag("MTE3", "MTE2")
    product.take_a(queries.a_hi)
    product.mmad(init=True)
    product.add_residual(queries.a_lo)
    product.release()
    product.read_rows(m.attn_out, m.chunk_v)
    _mask(c)


def _mask(c: Chunk) -> None:
    b, m, size = c.b, c.m, CHUNK * CHUNK
    b.mul(m.scores, m.scores, m.decay_mask, size)
    c.barrier()
    b.muls(m.scores, m.scores, -1.0, size)
    b.mul(m.decay_mask, m.attn_out, m.decay_mask, size)
    c.barrier()
    if c.aligns_operands:
        c.clear_by_blocks(m.scores, from_diagonal=0)
        c.clear_by_blocks(m.decay_mask, from_diagonal=1)
    else:
        for row in b.repeat(CHUNK - 1):
            b.duplicate(m.scores[row * (CHUNK + 1)], 0.0, CHUNK - row)
            b.duplicate(m.decay_mask[row * (CHUNK + 1) + 1], 0.0, CHUNK - 1 - row)
        b.duplicate(m.scores[size - 1], 0.0, 1)
    b.flag("V", "S")


def key_scores_by_dots(c: Chunk) -> None:
    b, m = c.b, c.m
    for i in c.each_row():
        for j in b.repeat(i):
            dot = _dot(c, m.k_cumdecay[i * c.p], m.chunk_k[j * c.p])
            b.set_value(m.scores, i * CHUNK + j, -dot * b.get_value(m.decay_mask, i * CHUNK + j))
    if c.paths.blocked and not c.has("stale_upper"):
        # The blocked inverse multiplies whole 32x32 blocks.
        c.clear_above_diagonal(m.scores)


def query_scores_by_dots(c: Chunk) -> None:
    b, m = c.b, c.m
    for i in c.each_row():
        query = _scaled_query_row(c, i)
        for j in b.repeat(i + 1):
            dot, at = _dot(c, query, m.chunk_k[j * c.p]), i * CHUNK + j
            b.set_value(m.decay_mask, at, dot * b.get_value(m.decay_mask, at))


def _scaled_query_row(c: Chunk, row: Int) -> Tensor:
    if caches_query(c):
        return c.m.attn_out[row * c.p]
    for d in c.b.repeat(c.dk):
        value = c.b.get_value(c.keys_in(c.m.query), row * c.key_pitch + d)
        c.b.set_value(c.m.delta, d, value * c.m.scale)
    c.b.flag("S", "V")
    return c.m.delta


def _dot(c: Chunk, x: Tensor, y: Tensor) -> Scalar:
    """Each whole repeat is summed as a tree; the scalar unit adds those sums and the rest."""
    b, products = c.b, c.m.dot_product
    whole, rest = divmod(c.dk, FLOATS_PER_REPEAT)
    b.mul(products, x, y, c.dk)
    if whole:
        b.whole_reduce_sum(
            products, products, FLOATS_PER_REPEAT, whole, dst_repeat_stride=FLOATS_PER_BLOCK
        )
    b.flag("V", "S")
    total = b.scalar(0.0)
    for part in range(whole):
        total += b.get_value(products, part * FLOATS_PER_BLOCK)
    for d in b.repeat(rest):
        total += b.get_value(products, c.dk - rest + d)
    return total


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
            top = k * (CHUNK + 1) + CHUNK
            source, base_bytes = (corner, 4 * top) if c.aligns_operands else (corner[top], 0)
            b.gather(c.m.delta, source, offsets, base_bytes, rows, stride_bytes=row_bytes)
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
