"""`build_program`: checks a problem against its chip, and records either kernel."""

import math
from collections.abc import Iterable, Sequence

from npu_model.arguments import ceil_div, one_of, round_up
from npu_model.chips import Chip, get_chip
from npu_model.ir.index import Int
from npu_model.isa.types import FRACTAL
from npu_model.tile import Builder, Program, Tensor
from npu_model.tile.ragged import RaggedOutput
from streamk_jax.definition import FusedProblem, Problem, check_problem
from streamk_jax.program.cores import Cores
from streamk_jax.program.epilogue import Epilogue, Rows
from streamk_jax.program.hand_over import (
    AT_THE_END,
    HAND_OVERS,
    PROGRAM_FAULTS,
    signal_vector_cores,
)
from streamk_jax.program.product import Loads, batch_axis
from streamk_jax.tiling.host import default_tiling
from streamk_jax.tiling.schedulers import CHUNK
from streamk_jax.tiling.schedules import Schedule, schedule
from streamk_jax.tiling.tiles import Tiling, check_tiling

_OWN_LOADS = Loads()
_PRODUCTS_DONE, _CUBES_DONE, _SUMS_DONE = 9, 10, 13
# The chip family that the vendor's kernel of each scheduler is for. Any cube core can run the rest.
_HOME = {"stream_k": ("950",), "catlass": ("A2", "950")}


def build_program(
    problem: Problem,
    *,
    chip: Chip | str,
    tiling: Tiling | None = None,
    hand_over: str = "fused",
    bugs: Iterable[str] = (),
) -> Program:
    """Either kernel as a tile program, for `execute`, `check` and `estimate`.

    Args:
        problem: A `Problem` for the matmul, or a `FusedProblem` to add LeakyReLU.
        chip: A chip or its name. On a 310P the program is a what-if.
        tiling: None for `default_tiling`.
        hand_over: How sums reach the activation: "fused", "mode-4", "mode-1", "kfc", "mode-0" or
            "unfused". All give the same bits.
        bugs: Faults to put into the hand-over, for `check` to find: "no_signal_back",
            "unequal_counts", "idle_skips_wait" or "tail_offset".

    Returns:
        A program from `a`, `b` and `bias` to `c`, or to `y` with LeakyReLU. A batch has one axis.

    Raises:
        ValueError, TypeError: If the tiling or the types do not suit the chip.

    Example:
        >>> build_program(Problem(256, 256, 1024, "float16"), chip="950PR", tiling=Tiling(
        ...     4, 256, 256, 64, 256, 256)).counts()["mmad"]
        16
    """
    check_problem(problem)
    chip = get_chip(chip)
    tiling = default_tiling(problem, chip) if tiling is None else tiling
    faults = [one_of("bug", x, PROGRAM_FAULTS) for x in ([bugs] if isinstance(bugs, str) else bugs)]
    _check(problem, tiling, chip, hand_over, faults)
    plan = schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch)
    return record(problem, chip, plan, hand_over=hand_over, faults=faults)


def record(
    problem: Problem,
    chip: Chip,
    plan: Schedule,
    *,
    hand_over: str = "fused",
    faults: Sequence[str] = (),
    loads: Loads = _OWN_LOADS,
) -> Program:
    b, tiling = Builder(chip), plan.tiling
    fused, at_the_end = isinstance(problem, FusedProblem), hand_over in AT_THE_END
    shape = (*batch_axis(problem), problem.m, problem.n)
    output = RaggedOutput(
        b, b.output("y" if fused else "c", shape, problem.result_dtype), shape[-1]
    )
    result = sums = output.tensor
    if isinstance(problem, FusedProblem):
        b.fixed_input("cast_first", problem.cast_first)
        if at_the_end:
            dtype = result.dtype if problem.cast_first else "float32"
            sums = b.workspace("sums", (*shape[:-1], output.pitch), dtype)
    for name in ("trans_a", "trans_b", "hf32"):
        b.fixed_input(name, getattr(problem, name))
    if not problem.bias:
        b.fixed_input("bias", None)
    activate, rows = fused and not at_the_end, Rows(sums, output.pitch, output.padded)
    cores = Cores(
        b, problem, plan, rows, activate=activate, hand_over=hand_over, faults=faults, loads=loads
    )
    cores.record()
    if at_the_end and plan.tiles:
        with b.stage("activation"):
            _activate_all(b, cores.epilogue, plan, result, sums)
    output.finish(chip.vector_cores if at_the_end else tiling.cores)
    home = _HOME.get(tiling.scheduler) if plan.split_tiles else None
    return b.finish(
        name=f"{'matmul-leaky-relu' if fused else 'matmul'} ({tiling.scheduler})",
        what_if=chip.unified or (home is not None and chip.family not in home),
        launches=1 + (hand_over == "unfused"),
    )


def _check(
    problem: Problem, tiling: Tiling, chip: Chip, hand_over: str, faults: Sequence[str]
) -> None:
    check_tiling(problem, tiling, chip)
    one_of("hand_over", hand_over, HAND_OVERS)
    asked = faults[0] if faults else hand_over
    if asked != "fused" and not isinstance(problem, FusedProblem):
        raise ValueError(f"{asked} is a form of the fused kernel; give a FusedProblem")
    if faults and hand_over in (*AT_THE_END, "kfc"):
        raise ValueError(f"bug {asked} needs a hand-over by flags, tile by tile; got {hand_over}")
    if chip.unified and asked not in ("fused", "unfused"):
        raise ValueError(
            f"{asked} needs separate cube and vector cores, and the {chip.name} has unified ones; "
            "use fused or unfused"
        )
    if chip.unified and tiling.split_k and problem.k >= 2 * CHUNK:
        raise ValueError(
            f"tiling.split_k needs Fixpipe's atomic adds, which the {chip.name} lacks; unset it"
        )
    if not chip.unified and chip.vector_cores < 2 * tiling.cores:
        raise ValueError(
            f"the kernel needs two vector cores for each of its {tiling.cores} cube cores; the "
            f"{chip.name} has {chip.vector_cores}"
        )


def _activate_all(b: Builder, epilogue: Epilogue, plan: Schedule, y: Tensor, sums: Tensor) -> None:
    """Once every product is in GM, each vector core takes an even run of them."""
    cubes, workers = plan.tiling.cores, b.chip.vector_cores
    for core in () if b.chip.unified else range(cubes):
        with b.cube_core(core):
            b.cross_core_set_flag(_CUBES_DONE, mode=0, pipe="FIX")
            b.call(_wait_for_cube_cores, b, cubes)
    width = round_up(min(plan.tiling.base_n, plan.n), FRACTAL)
    total = math.prod(y.buffer.shape)
    each = round_up(ceil_div(total, workers), width)

    def run(rows: int, cols: int, *, at: Int) -> None:
        epilogue.from_gm(Rows(y[at], width), Rows(sums[at], width), rows, cols, activate=True)

    for worker in range(workers):
        first = min(worker * each, total)
        rows, rest = divmod(min(each, total - first), width)
        with b.vector_core(worker):
            if not b.chip.unified and worker < 2 * cubes:
                b.cross_core_wait_flag(_PRODUCTS_DONE, mode=2)
            b.call(b.sync_all, workers, _SUMS_DONE)
            b.call(run, rows, width, at=first)
            if rest:
                b.call(run, 1, rest, at=first + rows * width)


def _wait_for_cube_cores(b: Builder, cores: int) -> None:
    b.cross_core_wait_flag(_CUBES_DONE, mode=0, pipe="FIX", cores=cores)
    signal_vector_cores(b, _PRODUCTS_DONE, 2)
