"""The program that stands for a softmax in a table of timings.

The 950's library kernel is this package's. The other chips' is unpublished, so this package's
port stands for it. The 310P's library is taken to keep rows padded to whole blocks.
"""

from npu_model.arguments import round_up
from npu_model.chips import Chip, get_chip
from npu_model.isa.types import BLOCK_BYTES
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, sizes, type_of, with_vector_only_cores
from softmax_jax.definition import Problem
from softmax_jax.program import build_program
from softmax_jax.tiling.host import library_tiling


def program_for(row: Measurement, chip: Chip) -> Program:
    types = type_of(row.dtype), type_of(row.out_dtype or row.dtype)
    problem = Problem(sizes("shape x", row.shape.get("x")), row.shape.get("axis", -1), *types)
    *outer, last = problem.sizes[: 2 + (problem.sizes[2] > 1)]
    if chip.unified:
        last = round_up(last, BLOCK_BYTES // problem.x_dtype.itemsize)
    if row.cores and row.cores < chip.vector_cores:
        chip = get_chip(chip, vector_cores=row.cores)
    else:
        chip = with_vector_only_cores(chip)
    problem = Problem((*outer, last), 1, *types)
    return build_program(problem, chip=chip, tiling=library_tiling(problem, chip))
