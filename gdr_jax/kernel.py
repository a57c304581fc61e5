"""The gated delta rule's `Kernel` record."""

from typing import Any

import numpy as np

from gdr_jax.cases import CASES
from gdr_jax.coverage import cases_for
from gdr_jax.exact import STAGES, float64_outputs, reference, run_stages
from gdr_jax.faults import FAULTS
from gdr_jax.guide import DeltaRuleGuide
from gdr_jax.inputs import ARGUMENTS, problem_of
from gdr_jax.program import build_program
from gdr_jax.program.revisions import BUGS, REVISIONS
from gdr_jax.tiling import misfits, tilings
from gdr_jax.variant import VECTOR_ONLY
from npu_model.kernel import Inputs, Kernel, Version

_SHORT_NAMES = {"q": "query", "k": "key", "v": "value"}
_IN_FLOAT16 = ("query", "key", "value", "beta", "initial_state")


def complete_inputs(arrays: Inputs) -> tuple[dict[str, Any], list[str]]:
    """A file's arrays under the reference's names, with what it leaves out filled in."""
    for short, name in _SHORT_NAMES.items():
        if short in arrays and name in arrays:
            raise ValueError(f"the inputs hold both {short} and {name}; keep one")
    named = {_SHORT_NAMES.get(name, name): np.asarray(x) for name, x in arrays.items()}
    inputs: dict[str, Any] = {name: x for name, x in named.items() if name in ARGUMENTS}
    if missing := [name for name in _IN_FLOAT16[:-1] if name not in inputs]:
        raise ValueError(
            f"the inputs lack {', '.join(missing)}; they need q, k, v and beta (or query, key, "
            f"value), and hold {', '.join(arrays)}"
        )
    if "cu_seqlens" in named and "actual_seq_lengths" not in named:
        raise ValueError("the kernel takes actual_seq_lengths; save numpy.diff(cu_seqlens) as that")
    notes = _fill_in(inputs)
    problem_of(inputs)
    if wide := [name for name in _IN_FLOAT16 if inputs[name].dtype != np.float16]:
        with np.errstate(over="ignore"):
            inputs |= {name: inputs[name].astype(np.float16) for name in wide}
        notes.append(f"Rounded {', '.join(wide)} to float16, the kernel's type.")
    if unused := [name for name in named if name not in ARGUMENTS]:
        notes.append(f"Not inputs, so ignored: {', '.join(unused)}.")
    return inputs, notes


def _fill_in(inputs: dict[str, Any]) -> list[str]:
    # A wrong rank is for `problem_of` to report, so the shapes are padded rather than trusted.
    tokens, *_, key_dim = (*inputs["query"].shape, 0, 0)[: max(inputs["query"].ndim, 2)]
    heads, value_dim = (0, 0, *inputs["value"].shape)[-2:]
    notes = []
    if "actual_seq_lengths" not in inputs:
        inputs["actual_seq_lengths"] = np.array([tokens], np.int32)
        notes.append(f"No actual_seq_lengths: taking one sequence of {tokens} tokens.")
    inputs["actual_seq_lengths"] = np.atleast_1d(inputs["actual_seq_lengths"])
    if "initial_state" not in inputs:
        shape = (len(inputs["actual_seq_lengths"]), heads, value_dim, key_dim)
        inputs["initial_state"] = np.broadcast_to(np.float16(0), shape)
        notes.append("No initial_state: starting from zeros.")
    if "g" not in inputs:
        notes.append("No g: running without decay.")
    if "scale" not in inputs:
        notes.append("No scale: using the kernel's default of 1, not Dk ** -0.5.")
    elif inputs["scale"].size == 1:
        inputs["scale"] = inputs["scale"].reshape(())
    return notes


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
    run_stages=run_stages,
    variants={
        **{
            name: Version({"revision": name}, {} if revision.batched else {"variant": VECTOR_ONLY})
            for name, revision in REVISIONS.items()
        },
        **{bug.replace("_", "-"): Version({"bugs": [bug]}) for bug in BUGS},
    },
    complete_inputs=complete_inputs,
    cases_for=cases_for,
    guide=DeltaRuleGuide,
    size_aliases={
        "tokens": ("lengths",),
        "heads": ("key_heads", "value_heads"),
        "dim": ("key_dim", "value_dim"),
    },
)
