"""The corrected keys and values, and the output with its way to GM.

Kc = T (Kb * E), Vn = T Vb - Kc S, and O = (Q * scale * E) S + M Vn.
"""

from gdr_jax.program.chunk import FLOATS_PER_BLOCK, HALVES_PER_BLOCK, MAX_GAP_BLOCKS, Chunk
from gdr_jax.program.cube import (
    Product,
    before_staging_again,
    stage_plain,
    stage_split,
    stage_triangle,
    staged_in,
)
from gdr_jax.program.loads import load_padded_rows
from gdr_jax.program.state import load_state
from gdr_jax.tiling.tiles import CHUNK
from npu_model.ir.index import Int
from npu_model.tile import Tensor
from npu_model.tile.ragged import has_ragged_copies


def add_triangle_row(
    c: Chunk, dst: Tensor, triangle: Tensor, row: Int, rows: Tensor, pitch: int, width: int
) -> None:
    """`dst += triangle[row, :row + 1] @ rows`, one Axpy for each coefficient."""
    for k in c.b.repeat(row + 1):
        c.axpy(dst, rows[k * pitch], c.b.get_value(triangle, row * CHUNK + k), width)


def solve_keys(c: Chunk) -> None:
    b, m = c.b, c.m
    for i in c.each_row():
        decay, row = b.get_value(m.exp_g_cum, i), m.k_cumdecay[i * c.p]
        c.scalar_ready()
        b.muls(row, row, decay, c.dk)
    b.flag("V", "S")
    if c.paths.cube:
        staged = staged_in(c.stage_slot(0), CHUNK * CHUNK, CHUNK * c.p)
        b.flag("S", "V")
        stage_triangle(c, m.scores, m.attn_out, m.chunk_v, staged)
        stage_plain(c, m.k_cumdecay, staged.b, CHUNK * c.p)
        product = Product(c, CHUNK, CHUNK, c.p)
        product.accumulate(staged, init=True)
        product.read_rows(m.chunk_k, m.chunk_v)
        return
    for i in c.each_row():
        c.zero(m.chunk_k[i * c.p], c.dk)
        add_triangle_row(c, m.chunk_k[i * c.p], m.scores, i, m.k_cumdecay, c.p, c.dk)
    b.flag("V", "S")


def correct_values_on_cube(c: Chunk) -> None:
    """Both products add into one accumulator, so Kc is negated first."""
    b, m, size = c.b, c.m, CHUNK * c.p
    staged = staged_in(c.stage_slot(0), size, c.p * c.p)
    stage_triangle(c, m.scores, m.k_cumdecay, m.attn_out, staged)
    stage_plain(c, m.chunk_v, staged.b, size)
    Product(c, CHUNK, CHUNK, c.p, a_room=size).accumulate(staged, init=True)

    load_state(c)
    b.muls(m.chunk_k, m.chunk_k, -1.0, size)
    c.barrier()
    before_staging_again(c)
    stage_split(c, m.chunk_k, m.k_cumdecay, staged.a_hi, staged.a_lo, size)
    stage_plain(c, m.state, staged.b, c.p * c.p)
    product = Product(c, CHUNK, c.p, c.p)
    product.accumulate(staged, init=False)
    product.read_rows(m.chunk_v, m.chunk_k)


def correct_values_by_rows(c: Chunk) -> None:
    b, m = c.b, c.m
    c.zero(m.attn_out, c.rows * c.w)
    for i in c.each_row():
        add_triangle_row(c, m.attn_out[i * c.w], m.scores, i, m.chunk_v, c.w, c.w)
    load_state(c)
    for i in c.each_row():
        row = m.chunk_v[i * c.w]
        c.zero(row, c.w)
        for d in b.repeat(c.dk):
            c.axpy(row, m.state[d * c.w], b.get_value(m.chunk_k, i * c.p + d), c.w)
        b.muls(row, row, -1.0, c.w)
        c.barrier()
        b.add(row, row, m.attn_out[i * c.w], c.w)
        c.barrier()


def output_on_cube(c: Chunk) -> None:
    b, m, size = c.b, c.m, CHUNK * c.p
    # The fp16 state is still in the slot, from the product before.
    staged = staged_in(c.stage_slot(0), size, c.p * c.p)
    load_padded_rows(c, m.k_cumdecay, m.chunk_k, m.query)
    for i in c.each_row():
        row = m.k_cumdecay[i * c.p]
        b.muls(row, row, m.scale * b.get_value(m.exp_g_cum, i), c.p)
    c.barrier()
    stage_split(c, m.k_cumdecay, m.attn_out, staged.a_hi, staged.a_lo, size)
    Product(c, CHUNK, c.p, c.p).accumulate(staged, init=True)

    before_staging_again(c)
    stage_triangle(c, m.decay_mask, m.k_cumdecay, m.attn_out, staged)
    stage_plain(c, m.chunk_v, staged.b, size)
    product = Product(c, CHUNK, CHUNK, c.p, a_room=size)
    product.accumulate(staged, init=False)
    product.read_rows(m.attn_out, m.k_cumdecay)


def output_by_rows(c: Chunk) -> None:
    b, m = c.b, c.m
    for i in c.each_row():
        c.zero(m.attn_out[i * c.w], c.w)
        decay = b.get_value(m.exp_g_cum, i)
        for d in b.repeat(c.dk):
            query = b.get_value(c.keys_in(m.query), i * c.key_pitch + d)
            c.axpy(m.attn_out[i * c.w], m.state[d * c.w], query * m.scale * decay, c.w)
    for i in c.each_row():
        add_triangle_row(c, m.attn_out[i * c.w], m.decay_mask, i, m.chunk_v, c.w, c.w)


def store_output(c: Chunk) -> None:
    b, m, out = c.b, c.m, c.values_in(c.m.out.tensor, c.m.out.pitch)
    local = c.narrow_into_queue(m.attn_out, c.rows * c.w)
    blocks, rest = divmod(c.columns, HALVES_PER_BLOCK)
    exact = rest and not c.has("row_overrun")
    plain = m.out.padded or (exact and has_ragged_copies(b))
    if exact and not plain:
        _shift_last_block(c, local)
    m.out_queue.en_que(local)
    m.out_queue.de_que()

    gap, misaligned = divmod(c.value_pitch - c.columns, HALVES_PER_BLOCK)
    if plain:
        pitches = c.problem.value_heads * m.out.pitch, c.w
        b.copy_rows(out, local, m.out.stored_width(c.columns), rows=c.rows, pitches=pitches)
    elif exact:
        _store_ragged_rows(c, out, local)
    elif rest or misaligned or gap > MAX_GAP_BLOCKS:
        for i in c.each_row():
            b.data_copy(out[i * c.value_pitch], local[i * c.w], block_len=blocks + bool(rest))
            for _ in range(2 if rest else 1):
                b.pipe_barrier("MTE3")
    else:
        padding = c.w // HALVES_PER_BLOCK - blocks
        b.data_copy(
            out, local, block_count=c.rows, block_len=blocks, src_stride=padding, dst_stride=gap
        )
    m.out_queue.free_tensor(local)


def _shift_last_block(c: Chunk, local: Tensor) -> None:
    """Puts each row's last 16 real values into its partly filled block."""
    c.b.cast(
        local[c.columns - c.columns % HALVES_PER_BLOCK],
        c.m.attn_out[c.columns - HALVES_PER_BLOCK],
        HALVES_PER_BLOCK,
        repeats=c.rows,
        repeat_strides=(c.w // HALVES_PER_BLOCK, c.w // FLOATS_PER_BLOCK),
    )
    c.barrier()


def _store_ragged_rows(c: Chunk, out: Tensor, local: Tensor) -> None:
    """Copies move whole blocks, so a row's last block is written to overlap the one before."""
    b, whole = c.b, c.columns - c.columns % HALVES_PER_BLOCK
    for i in c.each_row():
        row = out[i * c.value_pitch]
        b.data_copy(row, local[i * c.w], whole)
        b.pipe_barrier("MTE3")
        b.data_copy(row[c.columns - HALVES_PER_BLOCK], local[i * c.w + whole], HALVES_PER_BLOCK)
