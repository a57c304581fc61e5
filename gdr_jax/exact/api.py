"""`reference`, and the checked call behind it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from gdr_jax.definition import Lengths, Problem, problem_of
from gdr_jax.exact import loop
from gdr_jax.exact.loop import AXES, STAGES, Operands, Settings, intermediate_shape
from gdr_jax.exact.plan import Plan, Variant, fixed_paths, make_plan, paths_by_rows
from gdr_jax.tiling.host import check_tiling, default_tiling
from gdr_jax.tiling.tiles import Tiling
from npu_model.kernel.operands import as_operand, in_working_type, real_array
from npu_model.kernel.stages import Call, Layout, Recorder, Results
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic

AS_THE_KERNEL = Variant()


def reference(
    query: Float[ArrayLike, "T H Dk"],
    key: Float[ArrayLike, "T H Dk"],
    value: Float[ArrayLike, "T Hv Dv"],
    *,
    beta: Float[ArrayLike, "T Hv"],
    initial_state: Float[ArrayLike, "B Hv Dv Dk"],
    actual_seq_lengths: Lengths,
    g: Float[ArrayLike, "T Hv"] | None = None,
    scale: Float[ArrayLike, ""] = 1.0,
    tiling: Tiling | None = None,
    variant: Variant = AS_THE_KERNEL,
    arithmetic: Arithmetic = EXACT,
) -> tuple[Float[Array, "T Hv Dv"], Float[Array, "B Hv Dv Dk"]]:
    """The 310P's ChunkGatedDeltaRule, with every rounding where the kernel has it.

    For each token, with S of shape [Dk, Dv]:
    `S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = S^T (scale q)`.

    The bits equal those of the kernel's source run on a CPU with the same `arithmetic`. No chip
    was used to confirm that arithmetic. Gradients pass through each rounding unchanged.

    The kernel's inputs are fp16, except g. Wider ones are rounded on entry, as `arithmetic` says.

    Args:
        query: Sequences packed end to end. The kernel does not normalise them.
        key: Likewise. Value head h reads key head `h // (Hv // H)`.
        value: The values.
        beta: Write strengths, after their sigmoid.
        initial_state: One state for each sequence, **value axis first**.
        actual_seq_lengths: The B lengths (not offsets), which add up to T. They are static.
        g: Log decays in fp32, not summed. None means no decay.
        scale: The queries' factor. The default is 1, not `Dk ** -0.5`.
        tiling: None for the vendor's choice on a 310P3.
        variant: The algorithm's choices.
        arithmetic: The hardware's choices.

    Returns:
        `(out, final_state)`. Each is fp16 if query, key and value are (and, for the state,
        `initial_state`). Otherwise it holds the same values in fp32, so that small gradients
        survive. `FLOAT32` and `FLOAT64` give unrounded values in their own type. The kernel never
        writes the state of an empty sequence: here it is 0.

    Raises:
        ValueError, TypeError: If the arguments do not fit together, or Dk does not fit UB.

    Example:
        >>> ones = np.ones((3, 1, 1), np.float16)
        >>> out, state = reference(ones, ones, ones, beta=ones[..., 0] / 2,
        ...     initial_state=np.zeros((1, 1, 1, 1), np.float16), actual_seq_lengths=[3])
        >>> out.ravel().tolist(), state.item()
        ([0.5, 0.75, 0.875], 0.875)
    """
    results = make_call(
        query,
        key,
        value,
        beta=beta,
        initial_state=initial_state,
        actual_seq_lengths=actual_seq_lengths,
        g=g,
        scale=scale,
        tiling=tiling,
        variant=variant,
        arithmetic=arithmetic,
    ).run()
    return results["out"], results["final_state"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DeltaRuleCall(Call):
    """A call of `reference`.

    An intermediate is [N, Hv, ...], for the N chunks of all sequences: beta, G and E are [64]; Kb,
    Kg and Kc [64, Dk]; D, A, T and M [64, 64]; Vb, Vn and O [64, Dv]; S [Dk, Dv]. Padding and the
    unused triangles of A, T and M are 0, and are ignored in a given array. That of D is 1, as in
    the kernel. `state_f32` is `final_state` before its rounding.
    """

    problem: Problem
    tiling: Tiling
    variant: Variant
    operands: Operands
    plan: Plan
    local_x64: bool  # the working type is wider than the caller's x64 flag allows
    advance: Callable[..., loop.Stepped] = loop.advance

    @property
    def stages(self) -> Collection[str]:
        return [x for x in STAGES if x not in AXES or self.variant.state_every == "chunk"]

    def layouts(self) -> Mapping[str, Layout]:
        return {
            name: Layout(
                f"chunks, Hv, {', '.join(axes)}",
                intermediate_shape(name, self.problem),
                advice=", with tails padded to 64 rows",
            )
            for name, axes in AXES.items()
            if name in self.stages
        }

    def compute(self, record: Recorder) -> Results:
        settings = Settings(self.arithmetic, self.variant, fixed_paths(self.plan), self.advance)
        compute = loop.compute_with_local_x64 if self.local_x64 else loop.compute
        results: Results = compute(settings, self.operands, record, self.plan)
        return results


def make_call(
    query: Any,
    key: Any,
    value: Any,
    *,
    beta: Any,
    initial_state: Any,
    actual_seq_lengths: Any,
    g: Any = None,
    scale: Any = 1.0,
    tiling: Tiling | None = None,
    variant: Variant = AS_THE_KERNEL,
    arithmetic: Arithmetic = EXACT,
) -> DeltaRuleCall:
    """Checks the arguments of `reference`.

    Example:
        >>> ones = np.ones((3, 1, 1), np.float16)
        >>> t = make_call(ones, ones, ones, beta=ones[..., 0] / 2, actual_seq_lengths=[3],
        ...     initial_state=np.zeros((1, 1, 1, 1), np.float16)).stage("T")
        >>> t.shape, t[0, 0, 2, :4].tolist()
        ((1, 1, 64, 64), [-0.25, -0.5, 1.0, 0.0])
    """
    arrays = {"query": query, "key": key, "value": value, "beta": beta}
    arrays |= {"initial_state": initial_state, "scale": scale}
    problem = problem_of(arrays | {"actual_seq_lengths": actual_seq_lengths, "g": g})
    arrays["g"] = np.zeros(np.shape(beta), np.float32) if g is None else g
    tiling = default_tiling(problem) if tiling is None else tiling
    check_tiling(problem, tiling)
    if not isinstance(variant, Variant):
        raise TypeError(f"variant must be a gdr_jax.Variant; got {variant!r}")
    callers_float = jax.dtypes.canonicalize_dtype(np.float64)
    local_x64 = as_arithmetic(arithmetic).dtype.itemsize > callers_float.itemsize
    operands = {name: as_operand(real_array(name, x), arithmetic) for name, x in arrays.items()}
    operands["scale"] = in_working_type(operands["scale"], arithmetic)
    return DeltaRuleCall(
        arithmetic=arithmetic,
        names=("out", "final_state"),
        problem=problem,
        tiling=tiling,
        variant=variant,
        operands=Operands(**operands),
        plan=make_plan(problem, paths_by_rows(problem, tiling, variant)),
        local_x64=local_x64,
    )
