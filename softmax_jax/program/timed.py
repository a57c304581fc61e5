"""The program that stands for a softmax in a table of timings.

The 950's library kernel is this package's. The other chips' is unpublished, so the rule for them
is the 950's: the first of its templates that fits, without the one that needs a transposing copy.
"""

import contextlib

from npu_model.chips import Chip, get_chip
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, sizes, type_of
from softmax_jax.definition import Problem
from softmax_jax.program import build_program
from softmax_jax.tiling.host import default_tiling


def program_for(row: Measurement, chip: Chip) -> Program:
    types = type_of(row.dtype), type_of(row.out_dtype or row.dtype)
    problem = Problem(sizes("shape x", row.shape.get("x")), row.shape.get("axis", -1), *types)
    chip = get_chip(chip, vector_cores=min(row.cores or chip.vector_cores, chip.vector_cores))
    for template in (
        () if chip.family == "950" else ("ar_full_load", "ar_recompute", "ara_full_load")
    ):
        with contextlib.suppress(ValueError):
            return build_program(
                problem, chip=chip, tiling=default_tiling(problem, chip, template=template)
            )
    return build_program(problem, chip=chip)
