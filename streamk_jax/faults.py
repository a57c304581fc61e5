"""Known wrong versions of both kernels and of calls to them, for recognising a bad dump.

Example:
    >>> FAULTS["sum_reversed"].stage, "tail_offset" in FAULTS, "tail_offset" in FUSED_FAULTS
    ('sum', False, True)
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from npu_model.kernel.faults import Mistake, fault_table
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import working_types
from streamk_jax import mistakes
from streamk_jax.inputs import fused_problem_of, problem_of
from streamk_jax.stages import plan_for, run_fused_stages, run_stages
from streamk_jax.tiling import Tiling

_Table = dict[str, Mistake[Callable[[mistakes.Trial], Array]]]

_OF_BOTH: _Table = {
    "sum_in_output_type": Mistake(
        "sum", "partials are cast and added in the result's type", mistakes.sum_in_output_type
    ),
    "sum_reversed": Mistake(
        "sum", "partials are added as they arrive, here the last first", mistakes.sum_reversed
    ),
    "middle_partials_missed": Mistake(
        "sum",
        "the core with a tile's last partial waits only for the first, and reads zeros between",
        mistakes.middle_partials_missed,
    ),
    "empty_slice_runs": Mistake(
        "sum", "a core whose slice of K is empty repeats the last Mmad", mistakes.empty_slice_runs
    ),
    "k_tail_dropped": Mistake(
        "partials", "K is rounded down to a multiple of 16", mistakes.k_tail_dropped
    ),
    "last_round_lost": Mistake(
        "c",
        "the tiles fill whole rounds, yet the last round is taken as split and never written",
        mistakes.last_round_lost,
    ),
    "bias_in_every_partial": Mistake(
        "partials", "each slice of K adds the bias", mistakes.bias_in_every_partial
    ),
    "bias_added_last": Mistake(
        "partials", "the bias is added to the sum instead of starting it", mistakes.bias_added_last
    ),
    "bias_left_out": Mistake("partials", "the bias is never read", mistakes.bias_left_out),
    "hf32_switched": Mistake(
        "partials",
        "HF32 is on where it should be off, or the reverse; set hf32 as the kernel ran",
        mistakes.hf32_switched,
    ),
    **{
        f"{name}_transposed": Mistake(
            "partials",
            f"{name} is stored transposed but not declared so, or the reverse; flip trans_{name}",
            functools.partial(mistakes.transposed, name),
        )
        for name in ("a", "b")
    },
    "b_in_nz": Mistake(
        "partials",
        "b is stored as NZ and read as rows; convert it to ND, or declare it as NZ",
        mistakes.b_in_nz,
    ),
    "input_type_misread": Mistake(
        "partials",
        "bfloat16 operands are read as float16; give the kernel their real type",
        mistakes.input_type_misread,
    ),
}
_FUSED: _Table = {
    **{name: m._replace(stage="y") if m.stage == "c" else m for name, m in _OF_BOTH.items()},
    "activation_on_partials": Mistake(
        "sum", "each partial is activated, and not their sum", mistakes.activation_on_partials
    ),
    "cast_order_swapped": Mistake(
        "cast", "the cast is on the other side of the activation", mistakes.cast_order_swapped
    ),
    "slope_in_float32": Mistake(
        "activation", "a float16 sum meets a slope that is not rounded", mistakes.slope_in_float32
    ),
    "tail_offset": Mistake(
        "activation",
        "in a short tile the second vector core starts at base_m / 2, so rows are not activated",
        mistakes.tail_offset,
    ),
}


def _wrong_outputs(
    output: str,
    name: str,
    inputs: Mapping[str, Any],
    *,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> dict[str, Array]:
    run, read = (run_stages, problem_of) if output == "c" else (run_fused_stages, fused_problem_of)
    problem = read(inputs)
    trial = mistakes.Trial(run, output, inputs, problem, plan_for(problem, tiling), arithmetic)
    with working_types(arithmetic):
        return {output: _FUSED[name].recipe(trial)}


FAULTS = fault_table(_OF_BOTH, functools.partial(_wrong_outputs, "c"))
FUSED_FAULTS = fault_table(_FUSED, functools.partial(_wrong_outputs, "y"))
