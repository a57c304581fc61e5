"""`build_program`: deals a template's tiles to the vector cores."""

from collections.abc import Callable, Mapping

from npu_model.chips import Chip, get_chip
from npu_model.tile import Builder, Program
from softmax_jax.definition import Problem, check_problem
from softmax_jax.program.columns import FullLoadColumns, OnlineColumns, RecomputeColumns
from softmax_jax.program.rows import BatchedRows, FullLoadRows, RecomputeRows, SmallRows
from softmax_jax.program.template import TemplateProgram
from softmax_jax.tiling.host import check_tiling, default_tiling, in_batches
from softmax_jax.tiling.tiles import Tiling

# Recording takes some 20 bytes for each bin.
MAX_BINS = 2**24

_TEMPLATES: Mapping[str, Callable[[Builder, Problem, Tiling], TemplateProgram]] = {
    "ara_recompute": RecomputeColumns,
    "ara_full_load": FullLoadColumns,
    "ara_online": OnlineColumns,
    "ar_recompute": RecomputeRows,
    "ar_full_load": FullLoadRows,
    "ar_small_r": SmallRows,
}


def build_program(problem: Problem, *, chip: Chip | str, tiling: Tiling | None = None) -> Program:
    """The kernel as a tile program, for `execute`, `check` and `estimate`.

    Args:
        problem: The sizes. An empty one gives a program that does nothing.
        chip: A chip or its name. The kernel is the 950's; on others it is a what-if.
        tiling: None for `default_tiling`.

    Returns:
        A program from `x` to `y`.

    Raises:
        ValueError, TypeError: If the tiling or the types do not suit the chip, or the axis has
            over 2^24 bins.

    Example:
        >>> program = build_program(Problem((1, 700, 8), 1, "float32"), chip="950PR")
        >>> counts = program.lowered_counts()
        >>> counts["dma_in"], counts["exp"], counts["add"]
        (18, 1400, 699)
    """
    check_problem(problem)
    b = Builder(chip := get_chip(chip))
    what_if = chip.family != "950"
    if 0 in problem.shape:
        b.input("x", problem.shape, problem.x_dtype)
        b.output("y", problem.shape, problem.y_dtype)
        return b.finish(name="softmax", what_if=what_if)
    tiling = default_tiling(problem, chip) if tiling is None else tiling
    if what_if and isinstance(tiling, Tiling) and tiling.template == "ar_small_r":
        raise ValueError(
            f"template ar_small_r needs a transposing copy, which the {chip.name} lacks; "
            "use ar_full_load"
        )
    check_tiling(problem, tiling, chip)
    if tiling.bins > MAX_BINS:
        raise ValueError(
            f"the axis may hold at most {MAX_BINS * tiling.bin_size:,} values in a program with "
            f"bins of {tiling.bin_size}; got {tiling.r:,}"
        )
    if problem.dtype == "bfloat16" and chip["bf16"] == "none":
        raise TypeError(f"dtype is bfloat16, which the {chip.name} lacks; use float16")
    b.fixed_input("axis", frozenset({problem.axis, problem.axis - max(len(problem.shape), 1)}))
    b.fixed_input("where", None)
    kind = BatchedRows if in_batches(tiling, chip) else _TEMPLATES[tiling.template]
    template = kind(b, problem, tiling)
    for core in range(tiling.block_dim):
        first = core * tiling.items_per_core
        with b.vector_core(core):
            template.run(first, min(first + tiling.items_per_core, tiling.work_items))
    template.y.finish(tiling.block_dim)
    return b.finish(name=f"softmax ({tiling.template})", what_if=what_if)
