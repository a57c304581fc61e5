"""The state: S = S * E[last] + (K * exp(G[last] - G))^T Vn.

It comes in as fp16 [Dv, Dk], passes through the fp32 workspace between chunks, and leaves as fp16.
"""

from gdr_jax.program.chunk import FLOATS_PER_BLOCK, HALVES_PER_BLOCK, Chunk, as_float16
from gdr_jax.program.cube import Product, Staged, residual, stage_plain, staged_in
from gdr_jax.program.loads import load_padded_rows
from gdr_jax.tiling.tiles import CHUNK
from npu_model.arguments import ceil_div, round_up
from npu_model.tile import Tensor


def load_state(c: Chunk) -> None:
    b, m = c.b, c.m
    c.zero(m.state, c.p * c.w)
    if not c.first:
        b.pipe_barrier("ALL")
        b.flag("V", "MTE2")
        _copy_saved_state(c, to_workspace=False)
        b.pipe_barrier("ALL")
        b.flag("MTE2", "V")
    elif _transposes_by_vector(c, min(c.p, c.w)):
        _load_initial_state(c)
    else:
        if c.revision.batched:
            b.flag("V", "S")
        for d in b.repeat(c.dk):
            for j in b.repeat(c.columns):
                value = b.get_value(c.state_in(m.initial_state), j * c.dk + d)
                b.set_value(m.state, d * c.w + j, value)
        b.flag("S", "V")


def store_state(c: Chunk) -> None:
    b, m = c.b, c.m
    if not c.last:
        b.pipe_barrier("ALL")
        b.flag("V", "MTE3")
        _copy_saved_state(c, to_workspace=True)
        b.pipe_barrier("ALL")
        b.flag("MTE3", "MTE2")
        return
    local = c.narrow_into_queue(m.state, c.p * c.w)
    final = c.state_in(m.final_state.tensor, m.final_state.pitch)
    m.out_queue.en_que(local)
    m.out_queue.de_que()
    if _transposes_by_vector(c, c.p):
        c.transpose(as_float16(m.k_cumdecay), local, c.dk, c.w)
        b.flag("V", "MTE3")
        b.data_copy(final, as_float16(m.k_cumdecay), c.dk * c.columns)
        if not c.has("missing_flags"):
            # The copy reads a borrowed buffer, not the queue's, and the next work item refills it.
            b.flag("MTE3", "V")
    elif c.revision.vendors:
        _transpose_by_scalars(c, final, local, c.dk)
    else:
        # Another core's tile may share a cache line with this one, so it leaves by a copy.
        rows, pitch = as_float16(m.state), round_up(c.dk, HALVES_PER_BLOCK)
        _transpose_by_scalars(c, rows, local, pitch)
        b.flag("S", "MTE3")
        count, pitches = m.final_state.stored_width(c.dk), (m.final_state.pitch, pitch)
        b.copy_rows(final, rows, count, rows=c.columns, pitches=pitches)
        b.flag("MTE3", "S")
    m.out_queue.free_tensor(local)


def _transpose_by_scalars(c: Chunk, dst: Tensor, state: Tensor, pitch: int) -> None:
    c.b.flag("V", "S")
    for j in c.b.repeat(c.columns):
        for d in c.b.repeat(c.dk):
            c.b.set_value(dst, j * pitch + d, c.b.get_value(state, d * c.w + j))


def _transposes_by_vector(c: Chunk, room: int) -> bool:
    """Whether the fp16 state fits a borrowed buffer of `room` fp32 columns."""
    return c.revision.batched and c.dk % 16 == 0 and c.dk * c.w <= 2 * CHUNK * room


def _load_initial_state(c: Chunk) -> None:
    b, m, size = c.b, c.m, c.dk * c.w
    landing, transposed = as_float16(m.k_cumdecay), as_float16(m.chunk_v)
    if c.columns < c.w:
        b.duplicate(landing, 0.0, size)
    b.flag("V", "MTE2")
    b.data_copy(landing, c.state_in(m.initial_state), c.columns * c.dk)
    b.flag("MTE2", "V")
    c.transpose(transposed, landing, c.w, c.dk)
    b.cast(m.state, transposed, size)
    c.barrier()


def _copy_saved_state(c: Chunk, *, to_workspace: bool) -> None:
    pitch, blocks = c.m.saved_state_pitch, ceil_div(c.columns, FLOATS_PER_BLOCK)
    sides = [(c.m.state, c.w), (c.m.saved_states[c.state_number * c.dk * pitch + c.column], pitch)]
    (dst, dst_pitch), (src, src_pitch) = sides[::-1] if to_workspace else sides
    if not c.revision.batched:
        for d in c.b.repeat(c.dk):
            c.b.data_copy(dst[d * dst_pitch], src[d * src_pitch], block_len=blocks)
        return
    c.b.data_copy(
        *(dst, src),
        block_count=c.dk,
        block_len=blocks,
        src_stride=src_pitch // FLOATS_PER_BLOCK - blocks,
        dst_stride=dst_pitch // FLOATS_PER_BLOCK - blocks,
    )


def update_state_on_cube(c: Chunk) -> None:
    b, m, size = c.b, c.m, CHUNK * c.p
    staged = staged_in(c.stage_slot(0), size, size)
    _decay_state_and_keys(c)
    _stage_transposed_keys(c, staged)
    stage_plain(c, m.chunk_v, staged.b, size)
    b.pipe_barrier("ALL")

    height = m.state_rows_per_product
    product = Product(c, height, CHUNK, c.p)
    product.take_b(staged.b)
    b.flag("MTE1", "M")
    for top in b.repeat(c.p // height):
        product.take_a(staged.a_hi[top * height * CHUNK])
        product.mmad(init=True)
        product.add_residual(staged.a_lo[top * height * CHUNK])
        product.release()
        product.read_fractals(m.state_product)
        _add_fractals(c, m.state[top * height * c.p], height)
        c.barrier()


def _decay_state_and_keys(c: Chunk) -> None:
    b, m = c.b, c.m
    total, decay = b.get_value(m.g_cumsum, CHUNK - 1), b.get_value(m.exp_g_cum, CHUNK - 1)
    b.muls(m.state, m.state, decay, c.p * c.p)
    b.duplicate(m.delta, total, CHUNK)
    c.barrier()
    b.sub(m.delta, m.delta, m.g_cumsum, CHUNK)
    c.barrier()
    b.exp(m.delta, m.delta, CHUNK)
    c.barrier()
    load_padded_rows(c, m.attn_out, m.chunk_k, m.key)
    b.flag("V", "S")
    for i in c.each_row():
        b.muls(m.attn_out[i * c.p], m.attn_out[i * c.p], b.get_value(m.delta, i), c.p)
    c.barrier()


def _stage_transposed_keys(c: Chunk, staged: Staged) -> None:
    b, m, size = c.b, c.m, CHUNK * c.p
    local, transposed = m.out_queue.alloc_tensor(), as_float16(m.k_cumdecay)

    def send(src: Tensor, gm: Tensor) -> None:
        b.cast(local, src, size)
        c.barrier()
        c.transpose(transposed, local, CHUNK, c.p)
        b.flag("V", "MTE3")
        b.data_copy(gm, transposed, size)

    send(m.attn_out, staged.a_hi)
    residual(c, m.chunk_k, m.attn_out, local, size)
    send(m.chunk_k, staged.a_lo)
    m.out_queue.free_tensor(local)


def _add_fractals(c: Chunk, state: Tensor, height: int) -> None:
    """Adds the NZ product to the row-major state, 16 columns at a time."""
    b, product = c.b, c.m.state_product
    if height == c.p:
        strides = (c.p // FLOATS_PER_BLOCK, c.p // FLOATS_PER_BLOCK, 2)
        for strip in b.repeat(c.p // 16):
            part, fractals = state[strip * 16], product[strip * 16 * height]
            b.add(part, part, fractals, 16, repeats=height, repeat_strides=strides)
        c.barrier()
        return
    for row in b.repeat(height):
        for strip in b.repeat(c.p // 16):
            part = state[row * c.p + strip * 16]
            b.add(part, part, product[(strip * height + row) * 16], 16)


def update_state_by_rows(c: Chunk) -> None:
    b, m, last = c.b, c.m, c.rows - 1
    decay = b.get_value(m.exp_g_cum, last)
    for d in b.repeat(c.dk):
        b.muls(m.state[d * c.w], m.state[d * c.w], decay, c.w)
        c.barrier()
    for i in c.each_row():
        weight = (b.get_value(m.g_cumsum, last) - b.get_value(m.g_cumsum, i)).exp()
        for d in b.repeat(c.dk):
            key = b.get_value(c.keys_in(m.key), i * c.key_pitch + d)
            c.axpy(m.state[d * c.w], m.chunk_v[i * c.w], key * weight, c.w)
