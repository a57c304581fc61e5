"""Brings a chunk into UB: K, Q and V as padded fp32 rows, beta, G, and the decay matrix."""

from gdr_jax.program.chunk import (
    FLOATS_PER_BLOCK,
    HALVES_PER_BLOCK,
    MAX_GAP_BLOCKS,
    Chunk,
    as_float16,
)
from gdr_jax.tiling.tiles import CHUNK
from npu_model.ir.index import Int
from npu_model.tile import Tensor


def load_key(c: Chunk) -> None:
    if c.rows * c.p <= 2 * CHUNK * c.w:
        load_padded_rows(c, c.m.chunk_k, c.m.chunk_v, c.m.key)
        return
    for i in c.each_row():
        for d in c.b.repeat(c.dk):
            value = c.b.get_value(c.keys_in(c.m.key), i * c.key_pitch + d)
            c.b.set_value(c.m.chunk_k, i * c.p + d, value)


def caches_query(c: Chunk) -> bool:
    return c.rows * c.p <= CHUNK * c.w


def cache_scaled_query(c: Chunk) -> None:
    if caches_query(c):
        load_padded_rows(c, c.m.attn_out, c.m.chunk_v, c.m.query)
        c.b.muls(c.m.attn_out, c.m.attn_out, c.m.scale, c.rows * c.p)
        c.barrier()


def load_padded_rows(c: Chunk, dst: Tensor, borrowed: Tensor, source: Tensor) -> None:
    """Copies move whole blocks, so the scalar unit finishes a row whose length is ragged."""
    b, staging, src = c.b, as_float16(borrowed), c.keys_in(source)
    blocks, rest = divmod(c.dk, HALVES_PER_BLOCK)
    src_blocks, misaligned = divmod(c.key_pitch, HALVES_PER_BLOCK)
    c.zero(staging, c.rows * c.p)
    b.flag("V", "MTE2")

    def copy(first: int, rows: int, count: int) -> None:
        b.data_copy(
            *(staging[first], src[first]),
            block_count=rows,
            block_len=count,
            src_stride=src_blocks - count,
            dst_stride=c.p // HALVES_PER_BLOCK - count,
        )

    if blocks and not misaligned and src_blocks - blocks <= MAX_GAP_BLOCKS:
        copy(0, c.rows, blocks)
    elif blocks:
        for i in c.each_row():
            b.data_copy(staging[i * c.p], src[i * c.key_pitch], block_len=blocks)
    if rest:
        start = c.dk - rest
        # A long remainder is copied as one more block, which reads into the next head. The last
        # row is not, since it might be the end of the tensor.
        as_block = rest > 8 and not misaligned and src_blocks - 1 <= MAX_GAP_BLOCKS
        copied = c.rows - 1 if as_block else 0
        if copied:
            copy(start, copied, 1)
        b.flag("MTE2", "S")
        for i in b.repeat(copied):
            for d in b.repeat(HALVES_PER_BLOCK - rest):
                b.set_value(staging, i * c.p + c.dk + d, 0.0)
        for i in b.repeat(c.rows - copied):
            for d in b.repeat(rest):
                value = b.get_value(src, (copied + i) * c.key_pitch + start + d)
                b.set_value(staging, (copied + i) * c.p + start + d, value)
    b.flag("S" if rest else "MTE2", "V")
    b.cast(dst, staging, c.rows * c.p)
    c.barrier()


def load_scaled_value(c: Chunk) -> None:
    """Vb = V * beta, into chunk_v."""
    b, m, staging = c.b, c.m, as_float16(c.m.attn_out)
    gap, ragged = divmod(c.value_pitch - c.columns, HALVES_PER_BLOCK)
    if ragged or c.columns % HALVES_PER_BLOCK or gap > MAX_GAP_BLOCKS:
        _load_value_by_element(c)
        return
    pitch = c.w if c.revision.batched else c.columns
    c.zero(staging if c.revision.batched else m.chunk_v, c.rows * c.w)
    b.flag("S", "MTE2")
    b.flag("V", "MTE2")
    b.data_copy(
        *(staging, c.values_in(m.value)),
        block_count=c.rows,
        block_len=c.columns // HALVES_PER_BLOCK,
        src_stride=gap,
        dst_stride=(pitch - c.columns) // HALVES_PER_BLOCK,
    )
    b.flag("MTE2", "V")
    if c.revision.batched:
        b.cast(m.chunk_v, staging, c.rows * c.w)
        c.barrier()
        c.spread_over_blocks(m.attn_out, m.beta)
        c.scale_rows(m.chunk_v, m.chunk_v, m.attn_out, c.w, c.w)
    else:
        for i in c.each_row():
            beta, row = c.gate(m.beta_gm, i), m.chunk_v[i * c.w]
            c.scalar_ready()
            b.cast(row, staging[i * pitch], c.columns)
            c.barrier()
            b.muls(row, row, beta, c.columns)
            c.barrier()
    b.flag("V", "S")


def _load_value_by_element(c: Chunk) -> None:
    b, m = c.b, c.m
    c.zero(m.chunk_v, c.rows * c.w)
    for i in c.each_row():
        beta = b.get_value(m.beta, i) if c.revision.batched else c.gate(m.beta_gm, i)
        for j in b.repeat(c.columns):
            value = b.get_value(c.values_in(m.value), i * c.value_pitch + j)
            b.set_value(m.chunk_v, i * c.w + j, value * beta)


def load_coefficients(c: Chunk) -> None:
    """One copy takes the chunk's beta or g for all heads; Gather then picks this head's column."""
    b, m, paths = c.b, c.m, c.paths
    if paths.beta_by_dma:
        landing = as_float16(m.chunk_v if c.has("cast_in_place") else m.attn_out)
        _load_slab(c, landing, m.beta_gm)
        b.cast(m.chunk_v, landing, c.rows * c.problem.value_heads)
        c.barrier()
        _gather_column(c, m.beta, make_offsets=True)
    elif c.revision.batched:
        for i in c.each_row():
            b.set_value(m.beta, i, c.gate(m.beta_gm, i))

    if m.g is None:
        c.zero(m.g_cumsum, c.rows)
    elif paths.scan:
        _load_slab(c, m.chunk_v, m.g)
        _gather_column(c, m.g_cumsum, make_offsets=not paths.beta_by_dma)
        _scan(c)
    else:
        total = b.scalar(0.0)
        for i in c.each_row():
            total += c.gate(m.g, i)
            b.set_value(m.g_cumsum, i, total)


def _load_slab(c: Chunk, dst: Tensor, source: Tensor) -> None:
    heads = c.problem.value_heads
    c.b.flag("V", "MTE2")
    c.b.data_copy(dst, source[c.token * heads], c.rows * heads)
    c.b.flag("MTE2", "V")


def _gather_column(c: Chunk, dst: Tensor, *, make_offsets: bool) -> None:
    _gather(c, dst, c.head, c.problem.value_heads, make_offsets=make_offsets)


def _gather(c: Chunk, dst: Tensor, first: Int, step: int, *, make_offsets: bool) -> None:
    """`dst[i] = chunk_v[first + i * step]` for each row. The offsets stay for the next call."""
    offsets, stride = c.m.dot_product.reinterpret_cast("int32"), 4 * step
    if make_offsets:
        c.b.create_vec_index(offsets, 0, c.rows)
        c.barrier()
        c.b.muls(offsets, offsets, stride, c.rows)
        c.barrier()
    c.b.gather(dst, c.m.chunk_v, offsets, first * 4, c.rows, stride_bytes=stride)
    c.barrier()


def _scan(c: Chunk) -> None:
    """Hillis-Steele, back and forth between two buffers. Muls by 1 is the kernel's UB copy."""
    src, dst = c.m.g_cumsum, c.m.delta
    for step in range((c.rows - 1).bit_length()):
        distance = 2**step
        c.b.muls(dst, src, 1.0, c.rows)
        c.barrier()
        if c.aligns_operands and distance % FLOATS_PER_BLOCK:
            _add_shifted(c, dst, src, distance)
        else:
            c.b.add(dst[distance], src[distance], src, c.rows - distance)
        c.barrier()
        src, dst = dst, src
    if src is not c.m.g_cumsum:
        c.b.muls(c.m.g_cumsum, src, 1.0, c.rows)
        c.barrier()


def _add_shifted(c: Chunk, dst: Tensor, src: Tensor, distance: int) -> None:
    """A shift of less than a block is a Gather. A bit mask skips the lanes left empty."""
    shifted = c.m.exp_g_cum
    c.b.muls(c.m.chunk_v[FLOATS_PER_BLOCK], src, 1.0, c.rows)
    c.barrier()
    _gather(c, shifted, FLOATS_PER_BLOCK - distance, 1, make_offsets=distance == 1)
    c.b.add(dst, src, shifted, [2**c.rows - 2**distance, 0], repeats=1)


def scale_key(c: Chunk) -> None:
    """Kb = K * beta, into k_cumdecay."""
    b, m = c.b, c.m
    b.flag("S", "V")
    if c.revision.batched:
        c.spread_over_blocks(m.chunk_v, m.beta)
        # The cube reads the padding columns too.
        c.zero(m.k_cumdecay, c.rows * c.p)
        c.scale_rows(m.k_cumdecay, m.chunk_k, m.chunk_v, c.dk, c.p)
    else:
        for i in c.each_row():
            beta = c.gate(m.beta_gm, i)
            c.scalar_ready()
            b.muls(m.k_cumdecay[i * c.p], m.chunk_k[i * c.p], beta, c.dk)
    b.flag("V", "S")


def build_decay(c: Chunk) -> None:
    """E = Exp(G) and D[i, j] = Exp(G[i] - G[j])."""
    b, m, n = c.b, c.m, c.rows
    b.muls(m.g_cumsum, m.g_cumsum, 1.0, n)
    c.barrier()
    b.exp(m.exp_g_cum, m.g_cumsum, n)
    c.barrier()
    if not c.revision.batched:
        _decay_by_rows(c)
        return
    decay, row = m.decay_mask, CHUNK // FLOATS_PER_BLOCK
    b.muls(decay, m.g_cumsum, -1.0, n, repeats=n, repeat_strides=(row, 0))
    c.barrier()
    c.spread_over_blocks(m.chunk_v, m.g_cumsum)
    b.add(
        decay, decay, m.chunk_v, n, repeats=n, block_strides=(1, 1, 0), repeat_strides=(row, row, 1)
    )
    c.barrier()
    # Above the diagonal the difference is positive, and its Exp can overflow.
    c.clear_above_diagonal(decay)
    b.exp(decay, decay, n, repeats=n, repeat_strides=(row, row))
    c.barrier()
    b.flag("V", "S")


def _decay_by_rows(c: Chunk) -> None:
    b, m = c.b, c.m
    b.flag("V", "S")
    for i in c.each_row():
        b.duplicate(m.delta, b.get_value(m.g_cumsum, i), CHUNK)
        c.barrier()
        b.sub(m.delta, m.delta, m.g_cumsum, CHUNK)
        c.barrier()
        b.exp(m.decay_mask[i * CHUNK], m.delta, CHUNK)
        c.barrier()
