"""The `Kernel` records of the matrix product, alone and fused with LeakyReLU."""

import dataclasses

from npu_model.kernel import Kernel, Version
from npu_model.kernel.faults import stage_runner
from streamk_jax.definition import (
    complete_fused_inputs,
    complete_inputs,
    float64_matmul,
    float64_matmul_leaky_relu,
    fused_problem_of,
    problem_of,
    value_counts,
)
from streamk_jax.diagnosis.cases import CASES, FUSED_CASES, cases_for
from streamk_jax.diagnosis.faults import FAULTS, FUSED_FAULTS
from streamk_jax.diagnosis.guide import LeakyReluGuide, MatmulGuide
from streamk_jax.exact import FUSED_STAGES, ROUTE, STAGES, matmul, matmul_leaky_relu
from streamk_jax.program import build_program
from streamk_jax.program.hand_over import HAND_OVERS, PROGRAM_FAULTS
from streamk_jax.tiling.host import DEFAULT_CHIP
from streamk_jax.tiling.tuning import misfits, sample, tilings

KERNEL = Kernel(
    name="matmul",
    definition=float64_matmul,
    reference=matmul,
    stages=STAGES,
    build_program=build_program,
    tilings=tilings,
    misfits=misfits,
    sample=sample,
    cases=CASES,
    faults=FAULTS,
    outputs=("c",),
    problem_of=problem_of,
    run_stages=stage_runner(FAULTS),
    complete_inputs=complete_inputs,
    cases_for=cases_for,
    guide=MatmulGuide,
    size_aliases={"mnk": ("m", "n", "k")},
    chip=DEFAULT_CHIP,
    route=ROUTE,
    value_counts=value_counts,
)

FUSED_KERNEL = dataclasses.replace(
    KERNEL,
    name="matmul-leaky-relu",
    definition=float64_matmul_leaky_relu,
    reference=matmul_leaky_relu,
    stages=FUSED_STAGES,
    cases=FUSED_CASES,
    faults=FUSED_FAULTS,
    outputs=("y",),
    problem_of=fused_problem_of,
    run_stages=stage_runner(FUSED_FAULTS),
    complete_inputs=complete_fused_inputs,
    guide=LeakyReluGuide,
    variants={
        **{name: Version({"hand_over": name}) for name in HAND_OVERS},
        **{name.replace("_", "-"): Version({"bugs": [name]}) for name in PROGRAM_FAULTS},
    },
    chip="910B3",
    route=None,
)
