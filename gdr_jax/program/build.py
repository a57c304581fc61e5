"""Puts the phases together into chunks, and the chunks onto cores."""

import functools
import itertools
from collections.abc import Callable, Iterable

from gdr_jax.definition import Problem, check_problem
from gdr_jax.program import loads, scores, state, values
from gdr_jax.program.chunk import Chunk, Memory, revision_with
from gdr_jax.tiling.host import check_tiling, default_tiling
from gdr_jax.tiling.tiles import CHUNK, Tiling, work_split
from npu_model.arguments import ceil_div
from npu_model.chips import Chip, get_chip
from npu_model.ir.index import Int
from npu_model.tile import Builder, Program

Phase = Callable[[Chunk], None]


def build_program(
    problem: Problem,
    *,
    chip: Chip | str,
    tiling: Tiling | None = None,
    revision: str = "repaired",
    bugs: Iterable[str] = (),
) -> Program:
    """The kernel in the tile language, on all cores.

    Args:
        problem: The sizes.
        chip: A 310P; on any other chip the program is a what-if.
        tiling: By default the vendor's choice for the chip.
        revision: "vector-only" is the first one, with a call for each row. "batched" adds the
            cube and whole-tile calls, with the vendor's own synchronisation. "repaired" is that
            with its known hazards removed.
        bugs: Faults of the shipped kernel to put back: "cast_in_place", "scratch_overflow",
            "missing_flags", "row_overrun" or "stale_upper".

    Returns:
        A program from the arguments of `reference` to `out` and `final_state`.

    Example:
        >>> program = build_program(Problem((64,), 1, 1, 128, 128), chip="310P3")
        >>> program.counts()["mmad"], program.counts("scores")["mmad"]
        (42, 4)
    """
    check_problem(problem)
    chip, chosen = get_chip(chip), revision_with(revision, bugs)
    tiling = default_tiling(problem, chip) if tiling is None else tiling
    check_tiling(problem, tiling, chip)
    b = Builder(chip)
    memory = Memory(b, problem, tiling, chosen)
    make_chunk = functools.partial(Chunk, b, memory, problem, tiling, chosen)

    def chunk(rows: int, columns: int, first: bool, last: bool, **position: Int) -> None:
        c = make_chunk(rows, columns, first, last, **position)
        for stage, phase in _phases(c.paths.cube):
            with b.stage(stage):
                phase(c)

    def item(length: int, columns: int, token: Int, **position: Int) -> None:
        before = ceil_div(length, CHUNK) - 1
        if before:
            b.call(chunk, CHUNK, columns, True, False, token=token, **position)
            for i in b.repeat(before - 1):
                start = token + (i + 1) * CHUNK
                b.call(chunk, CHUNK, columns, False, False, token=start, **position)
        done = before * CHUNK
        b.call(chunk, length - done, columns, not before, True, token=token + done, **position)

    for (core, length, v_tiles), heads in _runs_of_heads(problem, tiling):
        with b.core(core):
            for sequence, token, head, key_head in b.each(heads):
                for column in (tile * tiling.v_step for tile in v_tiles):
                    columns = min(tiling.v_step, problem.value_dim - column)
                    where = {"sequence": sequence, "head": head, "key_head": key_head}
                    item(length, columns, token, core=core, column=column, **where)
    memory.out.finish(tiling.cores)
    memory.final_state.finish(tiling.cores, _written_state_rows(problem))
    return b.finish(name=f"gdr ({revision})", what_if=chip.family != "310P")


def _written_state_rows(problem: Problem) -> list[range]:
    """The kernel writes no final state for an empty sequence."""
    runs, first = [], 0
    for has_tokens, run in itertools.groupby(problem.lengths, bool):
        stop = first + len(list(run)) * problem.value_heads * problem.value_dim
        runs += [range(first, stop)] if has_tokens else []
        first = stop
    return runs


def _phases(cube: bool) -> list[tuple[str, Phase]]:
    """Each phase under its stage's name. Without the cube, M is formed after the inverse."""
    late_scores = [] if cube else [("scores", scores.query_scores_by_dots)]
    return [
        ("load_k", loads.load_key),
        ("coefficients", loads.load_coefficients),
        ("k_beta", loads.scale_key),
        ("decay", loads.build_decay),
        ("load_q", loads.cache_scaled_query),
        ("scores", scores.scores_on_cube if cube else scores.key_scores_by_dots),
        ("inverse", scores.invert),
        *late_scores,
        ("k_cumdecay", values.solve_keys),
        ("v_beta", loads.load_scaled_value),
        ("v_new", values.correct_values_on_cube if cube else values.correct_values_by_rows),
        ("output", values.output_on_cube if cube else values.output_by_rows),
        ("store_output", values.store_output),
        ("state", state.update_state_on_cube if cube else state.update_state_by_rows),
        ("store_state", state.store_state),
    ]


def _runs_of_heads(
    problem: Problem, tiling: Tiling
) -> Iterable[tuple[tuple[int, int, tuple[int, ...]], list[tuple[int, ...]]]]:
    """Consecutive heads that share a core, a length and their V tiles, and so one loop."""
    starts = [0, *itertools.accumulate(problem.lengths)]
    group = problem.value_heads // problem.key_heads
    heads = [
        (
            (core, problem.lengths[sequence], tuple(item.v_tile for item in items)),
            (sequence, starts[sequence], head, head // group),
        )
        for (core, sequence, head), items in itertools.groupby(
            work_split(problem, tiling), lambda item: (item.core, item.sequence, item.head)
        )
    ]
    for shape, run in itertools.groupby(heads, lambda head: head[0]):
        yield shape, [position for _, position in run]
