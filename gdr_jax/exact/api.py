"""The two entry points: the kernel's outputs, and any of its intermediates."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from gdr_jax.exact.chunk import Settings
from gdr_jax.exact.hooks import Call, Hooks, Results
from gdr_jax.exact.layout import AXES, STAGES, intermediate_shape
from gdr_jax.exact.loop import compute, compute_with_local_x64
from gdr_jax.exact.mistakes import MISTAKES
from gdr_jax.exact.plan import Plan, fixed_paths, make_plan
from gdr_jax.host import check_tiling, default_tiling
from gdr_jax.inputs import Lengths, problem_of
from gdr_jax.problem import Problem
from gdr_jax.tiling import CHUNK, Tiling
from gdr_jax.variant import Variant, overridden
from npu_model.kernel.faults import Fault, find_mistake
from npu_model.kernel.operands import given_stages, real_array, stage_names
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic, working_types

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
    results = run_stages(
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
        names=("out", "final_state"),
    )
    return results["out"], results["final_state"]


def run_stages(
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
    names: Iterable[str] | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    recomputed: bool = False,
    fault: str | Fault | None = None,
) -> dict[str, Array]:
    """Runs `reference`, whose arguments it shares, and returns intermediates by name.

    An intermediate is [N, Hv, ...] in the working type, for the N chunks of all sequences:
    beta, G and E are [64]; Kb, Kg and Kc [64, Dk]; D, A, T and M [64, 64]; Vb, Vn and O [64, Dv];
    S [Dk, Dv]. Padding and the unused triangles of A, T and M are 0; that of D is 1, as in the
    kernel. `state_f32` is `final_state` before its rounding.

    Args:
        names: Keys of `KERNEL.stages`; None for all.
        given: Arrays in that layout, which later stages read in place of the named
            intermediates. Their padding and the unused triangles of A, T and M are ignored.
        recomputed: Return a given intermediate as its stage computes it, not as given. With
            all of a dump given, one run then judges each stage on the dump's own inputs.
        fault: One of `KERNEL.faults`, or its name, to get that fault's wrong results.

    Returns:
        The arrays, in the order of `names`.

    Example:
        >>> ones = np.ones((3, 1, 1), np.float16)
        >>> t = run_stages(ones, ones, ones, beta=ones[..., 0] / 2, actual_seq_lengths=[3],
        ...     initial_state=np.zeros((1, 1, 1, 1), np.float16), names=["T"])["T"]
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
    wanted, hooks = stage_names(names, STAGES), _hooks(fault, problem, tiling)
    paths = [overridden(hooks.paths(problem, tiling, n), variant) for n in range(CHUNK + 1)]
    callers_float = jax.dtypes.canonicalize_dtype(np.float64)
    wider = as_arithmetic(arithmetic).dtype.itemsize > callers_float.itemsize

    def run(call: Call, plan: Plan) -> Results:
        computed, in_loop = tuple(sorted(set(wanted))), hooks.in_loop()
        settings = Settings(
            arithmetic, variant, fixed_paths(plan), in_loop, computed, bool(recomputed)
        )
        results: Results = (compute_with_local_x64 if wider else compute)(settings, call, plan)
        return results

    with working_types(arithmetic):
        operands = {name: _operand(name, x, arithmetic) for name, x in arrays.items()}
        call = Call(**operands, given=_checked_given(given, problem, arithmetic))
        results = hooks.around(run, call, make_plan(problem, paths), arithmetic)
    return {name: results[name] for name in wanted}


def _operand(name: str, value: Any, arithmetic: Arithmetic) -> Any:
    """`value` as fp16 or in the working type; on the host if it is there, to compile nothing."""
    array = real_array(name, value)
    if array.dtype == np.float16:
        return array
    if isinstance(array, jax.Array):
        return array if array.dtype == arithmetic.dtype else arithmetic.widen(array)
    return np.asarray(array, arithmetic.dtype)


def _checked_given(
    given: Mapping[str, ArrayLike] | None, problem: Problem, arithmetic: Arithmetic
) -> dict[str, Array]:
    checked = {}
    for name, value in given_stages(given, AXES).items():
        shape = intermediate_shape(name, problem)
        checked[name] = _operand(f"given[{name!r}]", value, arithmetic)
        if checked[name].shape != shape:
            raise ValueError(
                f"given[{name!r}] must be [chunks, Hv, {', '.join(AXES[name])}] = {shape}, with "
                f"tails padded to 64 rows; got {checked[name].shape}"
            )
    return checked


def _hooks(fault: str | Fault | None, problem: Problem, tiling: Tiling) -> Hooks:
    return Hooks() if fault is None else find_mistake(fault, MISTAKES).recipe(problem, tiling)
