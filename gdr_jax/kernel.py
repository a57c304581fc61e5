"""The gated delta rule's `Kernel` record."""

from gdr_jax.definition import complete_inputs, float64_outputs, problem_of
from gdr_jax.diagnosis.cases import CASES, cases_for
from gdr_jax.diagnosis.faults import FAULTS
from gdr_jax.diagnosis.guide import DeltaRuleGuide
from gdr_jax.exact import STAGES, reference
from gdr_jax.exact.loop import value_counts
from gdr_jax.exact.plan import VECTOR_ONLY
from gdr_jax.exact.routed import ROUTE
from gdr_jax.program import build_program
from gdr_jax.program.chunk import PROGRAM_FAULTS, REVISIONS
from gdr_jax.tiling.host import DEFAULT_CHIP, misfits, tilings
from npu_model.kernel import Kernel, Version
from npu_model.kernel.faults import stage_runner

KERNEL = Kernel(
    name="gdr",
    definition=float64_outputs,
    reference=reference,
    stages=STAGES,
    build_program=build_program,
    tilings=tilings,
    misfits=misfits,
    cases=CASES,
    faults=FAULTS,
    outputs=("out", "final_state"),
    problem_of=problem_of,
    run_stages=stage_runner(FAULTS),
    variants={
        **{
            name: Version({"revision": name}, {} if revision.batched else {"variant": VECTOR_ONLY})
            for name, revision in REVISIONS.items()
        },
        **{name.replace("_", "-"): Version({"bugs": [name]}) for name in PROGRAM_FAULTS},
    },
    complete_inputs=complete_inputs,
    cases_for=cases_for,
    guide=DeltaRuleGuide,
    route=ROUTE,
    value_counts=value_counts,
    chip=DEFAULT_CHIP,
    size_aliases={
        "tokens": ("lengths",),
        "heads": ("key_heads", "value_heads"),
        "dim": ("key_dim", "value_dim"),
    },
)
