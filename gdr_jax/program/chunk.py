"""What every phase works with: the kernel's revision, its memory, and the present chunk."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gdr_jax.definition import Problem
from gdr_jax.tiling.tiles import CHUNK, Paths, Tiling, chunk_paths
from npu_model.arguments import ceil_div, one_of, round_up
from npu_model.ir.index import Int
from npu_model.tile import Builder, Scalar, Tensor
from npu_model.tile.ragged import RaggedOutput

PROGRAM_FAULTS = (
    "cast_in_place",  # beta is widened onto itself
    "scratch_overflow",  # the blocked inverse runs with too little scratch when Dk <= 64
    "missing_flags",  # L0C is read, and L1 and the final state's buffer refilled, with no flag
    "row_overrun",  # output rows are stored rounded up to 16 values
    "stale_upper",  # the blocked inverse reads an upper triangle that was never cleared
)

STAGE_SLOT_BYTES = 64 * 1024
SLOTS_PER_CORE = 2
HALVES_PER_BLOCK, FLOATS_PER_BLOCK, FLOATS_PER_REPEAT = 16, 8, 64
# A copy's gaps are 16-bit counts of blocks.
MAX_GAP_BLOCKS = 65535


class Revision(NamedTuple):
    batched: bool  # whole-tile vector calls and the cube, rather than a call for each row
    faults: frozenset[str]
    vendors: bool = True  # kept as its authors wrote it, whatever the chip allows


REVISIONS = {
    "vector-only": Revision(batched=False, faults=frozenset({"row_overrun"})),
    "batched": Revision(
        batched=True, faults=frozenset({"missing_flags", "row_overrun", "stale_upper"})
    ),
    "repaired": Revision(batched=True, faults=frozenset(), vendors=False),
}


def revision_with(name: str, bugs: Iterable[str]) -> Revision:
    revision = REVISIONS[one_of("revision", name, REVISIONS)]
    named = [bugs] if isinstance(bugs, str) else bugs
    return revision._replace(
        faults=revision.faults | {one_of("bug", x, PROGRAM_FAULTS) for x in named}
    )


class Memory:
    """UB buffers carry the vendor's names. Most are borrowed for several things in one chunk."""

    def __init__(self, b: Builder, problem: Problem, tiling: Tiling, revision: Revision) -> None:
        self._declare_global(b, problem, tiling)
        self._declare_outputs(b, problem, tiling, revision)
        sizes = tiling.buffer_bytes
        self.out_queue = b.queue(
            "state_out_queue",
            sizes.pop("state_out_queue") // 2,
            "float16",
            producer="V",
            consumer="MTE3",
        )
        ub = {name: b.buffer(name, size // 4, "float32") for name, size in sizes.items()}
        self.chunk_k, self.k_cumdecay = ub["chunk_k"], ub["k_cumdecay"]
        self.decay_mask, self.chunk_v = ub["decay_mask"], ub["chunk_v"]
        # The state shares the scores' buffer, so it must pass through GM in every chunk.
        self.scores = self.state = ub["chunk_scores"]
        self.attn_out, self.g_cumsum = ub["chunk_attn_out"], ub["g_cumsum"]
        self.delta, self.dot_product = ub["delta"], ub["dot_product"]
        self.exp_g_cum, self.beta = ub["exp_g_cum"], ub["chunk_beta"]

        p = min(tiling.align_k, 128)
        self.state_rows_per_product = p if p <= 96 else CHUNK
        result = self.state_rows_per_product * p
        self.state_product = b.buffer("state_product", result, "float32", at=self.chunk_k.buffer.at)
        self.l1 = b.buffer("l1", (CHUNK + p) * p, "float16", memory="L1")
        self.l0a = b.buffer("l0a", CHUNK * p, "float16", memory="L0A")
        self.l0b = b.buffer("l0b", p * p, "float16", memory="L0B")
        self.l0c = b.buffer("l0c", result, "float32", memory="L0C")

    def _declare_global(self, b: Builder, problem: Problem, tiling: Tiling) -> None:
        tokens, heads = sum(problem.lengths), problem.value_heads
        keys = (tokens, problem.key_heads, problem.key_dim)
        values = (tokens, heads, problem.value_dim)
        states = (len(problem.lengths), heads, problem.value_dim, problem.key_dim)
        self.query, self.key = b.input("query", keys, "float16"), b.input("key", keys, "float16")
        self.value = b.input("value", values, "float16")
        self.beta_gm = b.input("beta", (tokens, heads), "float16")
        self.g = b.input("g", (tokens, heads), "float32") if problem.has_g else None
        self.initial_state = b.input("initial_state", states, "float16")
        self.scale = b.argument("scale", default=1.0)
        b.fixed_input("actual_seq_lengths", problem.lengths)
        if not problem.has_g:
            b.fixed_input("g", None)

        self.saved_state_pitch = round_up(problem.value_dim, 8)
        saved = len(problem.lengths) * heads * problem.key_dim * self.saved_state_pitch
        staging = tiling.cores * SLOTS_PER_CORE * STAGE_SLOT_BYTES // 4
        self.saved_states = b.workspace("workspace", saved + staging, "float32")
        self.stage_slots = self.saved_states[saved].reinterpret_cast("float16")

    def _declare_outputs(
        self, b: Builder, problem: Problem, tiling: Tiling, revision: Revision
    ) -> None:
        out = b.output("out", self.value.buffer.shape, "float16")
        # A wider V tile can lay its last block back within its own columns.
        narrow = 0 < problem.value_dim % tiling.v_step < HALVES_PER_BLOCK
        shared = narrow and "row_overrun" not in revision.faults
        self.out = RaggedOutput(b, out, problem.value_dim, shared=shared)
        states = b.output("final_state", self.initial_state.buffer.shape, "float16")
        self.final_state = RaggedOutput(b, states, problem.key_dim, shared=not revision.vendors)


@dataclasses.dataclass(frozen=True, eq=False)
class Chunk:
    """One chunk of one work item. The sizes are fixed; the positions are loop indices."""

    b: Builder  # short, as nearly every line of a phase names one of these two
    m: Memory
    problem: Problem
    tiling: Tiling
    revision: Revision
    rows: int
    columns: int  # the real columns of this V tile
    first: bool
    last: bool
    core: Int
    sequence: Int
    token: Int
    head: Int
    key_head: Int
    column: Int

    @property
    def p(self) -> int:
        """P, the width of a padded row of keys."""
        return self.tiling.align_k

    @property
    def w(self) -> int:
        """W, the width of a V tile."""
        return self.tiling.v_step

    @property
    def dk(self) -> int:
        return self.problem.key_dim

    @property
    def paths(self) -> Paths:
        if not self.revision.batched:
            return Paths(cube=False, blocked=False, scan=False, beta_by_dma=False)
        paths = chunk_paths(self.problem, self.tiling, self.rows)
        if self.has("scratch_overflow"):
            return paths._replace(blocked=self.rows == CHUNK and self.w >= self.tiling.bucket)
        return paths

    def has(self, fault: str) -> bool:
        return fault in self.revision.faults

    @property
    def aligns_operands(self) -> bool:
        """Only the 310P runs vector calls whose operands start within a block."""
        return not self.revision.vendors and self.b.chip.family != "310P"

    @property
    def key_pitch(self) -> int:
        return self.problem.key_heads * self.dk

    @property
    def value_pitch(self) -> int:
        return self.problem.value_heads * self.problem.value_dim

    def keys_in(self, tensor: Tensor) -> Tensor:
        """This chunk's first row of the queries or keys."""
        return tensor[self.token * self.key_pitch + self.key_head * self.dk]

    def values_in(self, tensor: Tensor, head_pitch: int | None = None) -> Tensor:
        """This chunk's first row of the values or the output, whose heads may be padded."""
        head = self.token * self.problem.value_heads + self.head
        return tensor[head * (head_pitch or self.problem.value_dim) + self.column]

    def gate(self, tensor: Tensor, row: Int) -> Scalar:
        """One token's beta or g, read from GM by the scalar unit."""
        return self.b.get_value(tensor, (self.token + row) * self.problem.value_heads + self.head)

    @property
    def state_number(self) -> Int:
        return self.sequence * self.problem.value_heads + self.head

    def state_in(self, tensor: Tensor, pitch: int | None = None) -> Tensor:
        """This tile of the initial or final state, which are [Dv, Dk] with rows `pitch` apart."""
        row = self.state_number * self.problem.value_dim + self.column
        return tensor[row * (pitch or self.dk)]

    def stage_slot(self, slot: int) -> Tensor:
        return self.m.stage_slots[(self.core * SLOTS_PER_CORE + slot) * (STAGE_SLOT_BYTES // 2)]

    def each_row(self) -> Iterator[Int]:
        return self.b.repeat(self.rows)

    def barrier(self) -> None:
        self.b.pipe_barrier("V")

    def scalar_ready(self) -> None:
        """The first revision flags every scalar operand; later ones rely on issue order."""
        if not self.revision.batched:
            self.b.flag("S", "V")

    def axpy(self, dst: Tensor, src: Tensor, factor: Scalar, count: Int) -> None:
        self.scalar_ready()
        self.b.axpy(dst, src, factor, count)
        self.barrier()

    def zero(self, dst: Tensor, count: int) -> None:
        self.b.duplicate(dst, 0.0, count)
        self.barrier()

    def spread_over_blocks(self, blocks: Tensor, values: Tensor) -> None:
        """One block for each row, so that a repeated call can take a value per row."""
        self.b.brcb(blocks, values, ceil_div(self.rows, FLOATS_PER_BLOCK))
        self.barrier()

    def scale_rows(self, dst: Tensor, src: Tensor, blocks: Tensor, width: int, pitch: int) -> None:
        stride = pitch // FLOATS_PER_BLOCK
        for start in range(0, width, FLOATS_PER_REPEAT):
            self.b.mul(
                *(dst[start], src[start], blocks, min(FLOATS_PER_REPEAT, width - start)),
                repeats=self.rows,
                block_strides=(1, 1, 0),
                repeat_strides=(stride, stride, 1),
            )
        self.barrier()

    def clear_above_diagonal(self, matrix: Tensor) -> None:
        if self.aligns_operands:
            self.clear_by_blocks(matrix, from_diagonal=1)
        else:
            for row in self.b.repeat(self.rows - 1):
                self.b.duplicate(matrix[row * (CHUNK + 1) + 1], 0.0, self.rows - 1 - row)
        self.barrier()

    def clear_by_blocks(self, matrix: Tensor, *, from_diagonal: int) -> None:
        """Clears an upper triangle as squares of 8 x 8. Those on the diagonal take bit masks."""
        side, row_blocks = FLOATS_PER_BLOCK, CHUNK // FLOATS_PER_BLOCK
        squares = ceil_div(self.rows, side)
        for row in range(side - from_diagonal):
            mask = [2**side - 2 ** (row + from_diagonal), 0]
            self.b.duplicate(
                matrix[row * CHUNK], 0.0, mask, repeats=squares, repeat_strides=(CHUNK + 1,)
            )
        for square in self.b.repeat(squares - 1):
            right, count = matrix[side * (square * (CHUNK + 1) + 1)], side * (squares - 1 - square)
            self.b.duplicate(right, 0.0, count, repeats=side, repeat_strides=(row_blocks,))

    def narrow_into_queue(self, src: Tensor, count: int) -> Tensor:
        self.b.muls(src, src, 1.0, count)
        self.barrier()
        local = self.m.out_queue.alloc_tensor()
        self.b.cast(local, src, count)
        self.barrier()
        return local

    def transpose(self, dst: Tensor, src: Tensor, rows: int, columns: int) -> None:
        """A row-major fp16 matrix, in strips of 16 rows."""
        for strip in self.b.repeat(rows // 16):
            self.b.trans_data_to_5hd(
                dst[strip * 16],
                src[strip * 16 * columns],
                columns // 16,
                row_strides=(rows // HALVES_PER_BLOCK, columns // HALVES_PER_BLOCK),
                repeat_strides=(rows, 1) if columns > 16 else (0, 0),
            )
        self.barrier()


def as_float16(tensor: Tensor) -> Tensor:
    return tensor.reinterpret_cast("float16")
