"""Softmax's `Kernel` record."""

from npu_model.kernel import Kernel
from npu_model.kernel.faults import stage_runner
from softmax_jax.definition import complete_inputs, float64_outputs, problem_of, value_counts
from softmax_jax.diagnosis.cases import CASES, cases_for
from softmax_jax.diagnosis.faults import FAULTS
from softmax_jax.diagnosis.guide import SoftmaxGuide
from softmax_jax.exact import STAGES, softmax
from softmax_jax.exact.api import ROUTE
from softmax_jax.program import build_program
from softmax_jax.tiling.host import DEFAULT_CHIP, misfits, tilings

KERNEL = Kernel(
    name="softmax",
    definition=float64_outputs,
    reference=softmax,
    stages=STAGES,
    build_program=build_program,
    tilings=tilings,
    misfits=misfits,
    cases=CASES,
    faults=FAULTS,
    outputs=("y",),
    problem_of=problem_of,
    run_stages=stage_runner(FAULTS),
    complete_inputs=complete_inputs,
    cases_for=cases_for,
    guide=SoftmaxGuide,
    route=ROUTE,
    value_counts=value_counts,
    chip=DEFAULT_CHIP,
)
