"""Both kernels as named stages, any of which can be read out or replaced."""

import functools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from npu_model.arguments import one_of
from npu_model.kernel.operands import float_operand, given_stages, stage_names, true_or_false
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic, working_types
from npu_model.numerics.guarded import NARROW_TYPES
from streamk_jax.accumulation import (
    Summation,
    accumulate,
    most_partials,
    partial_sums,
    reduce_partials,
    sum_as_a_site,
)
from streamk_jax.defaults import default_tiling
from streamk_jax.inputs import ARGUMENTS, as_slope, batch_shape, problem_of
from streamk_jax.problem import FusedProblem, Problem
from streamk_jax.schedules import Schedule, schedule
from streamk_jax.tiling import Tiling

# One finely split tile makes `partials` up to `cores` times as large as the whole result.
MAX_UNASKED_PARTIALS = 2**26

_SUMS = {
    "partials": "each item's fp32 accumulator; the first of a tile starts from the bias",
    "sum": "a tile's partials added in fp32, in rising k",
}
STAGES: Mapping[str, str] = MappingProxyType(
    {**_SUMS, "cast": "the sum rounded to the result's type", "c": "the result"}
)
FUSED_STAGES: Mapping[str, str] = MappingProxyType(
    {
        **_SUMS,
        "cast": "what the vector cores read: the sum, rounded only with cast_first",
        "activation": "LeakyReLU of that, rounded to the result's type",
        "y": "the result",
    }
)


class Settings(NamedTuple):
    """The static side of a call. `cast_first` is None where there is no activation."""

    problem: Problem
    plan: Schedule
    arithmetic: Arithmetic
    cast_first: bool | None
    names: tuple[str, ...]
    recomputed: bool


def run_stages(
    a: ArrayLike,
    b: ArrayLike,
    *,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
    names: Iterable[str] | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    recomputed: bool = False,
    **options: Any,
) -> dict[str, Array]:
    """Runs `matmul`, whose arguments it shares, and returns intermediates by name.

    Each is [..., M, N] in the working type. `partials` has one more axis in front, as long as
    the most items that any tile has. A tile with fewer is padded with zeros.

    Args:
        names: Keys of `STAGES`. None is all, less `partials` where that has over 2**26 values.
        given: Arrays in that layout, which later stages read in place of the named intermediates.
        recomputed: Return a given intermediate as its stage computes it, not as given. With
            all of a dump given, one run then judges each stage on the dump's own inputs.

    Returns:
        The arrays, in the order of `names`.

    Example:
        >>> ones, tiling = np.ones((40, 1), np.float16), Tiling(4, 16, 16, 16, 16, 16)
        >>> run_stages(ones.T, ones, tiling=tiling)["partials"].ravel().tolist()
        [16.0, 16.0, 8.0]
    """
    return _run({"a": a, "b": b, **options}, None, tiling, arithmetic, names, given, recomputed)


def run_fused_stages(
    a: ArrayLike,
    b: ArrayLike,
    *,
    negative_slope: ArrayLike = FusedProblem.negative_slope,
    cast_first: bool = False,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
    names: Iterable[str] | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    recomputed: bool = False,
    **options: Any,
) -> dict[str, Array]:
    """The same for `matmul_leaky_relu`, with the keys of `FUSED_STAGES`."""
    activation = as_slope(negative_slope), true_or_false("cast_first", cast_first)
    inputs = {"a": a, "b": b, **options}
    return _run(inputs, activation, tiling, arithmetic, names, given, recomputed)


def plan_for(problem: Problem, tiling: Tiling | None) -> Schedule:
    """The schedule that the references follow; without a tiling, the default one on a 950."""
    tiling = _tiling_on_a_950(problem) if tiling is None else tiling
    return schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch)


@functools.lru_cache(maxsize=128)
def _tiling_on_a_950(problem: Problem) -> Tiling:
    return default_tiling(problem)


def cast_to(x: Array, dtype: str, arithmetic: Arithmetic, site: str) -> Array:
    """The value of an fp32 `x` once it is stored as `dtype`."""
    return x if dtype == "float32" else arithmetic.round_to(x, dtype, site=site)


def _run(
    inputs: Mapping[str, Any],
    activation: tuple[Any, bool] | None,
    tiling: Tiling | None,
    arithmetic: Arithmetic,
    names: Iterable[str] | None,
    given: Mapping[str, ArrayLike] | None,
    recomputed: bool,
) -> dict[str, Array]:
    for name in inputs:
        one_of("each input", name, ARGUMENTS)
    problem, (slope, cast_first) = problem_of(inputs), activation or (0.0, None)
    plan, arithmetic = plan_for(problem, tiling), as_arithmetic(arithmetic)
    wanted = _listed(names, STAGES if activation is None else FUSED_STAGES, plan)
    computed = tuple(sorted(set(wanted)))
    settings = Settings(problem, plan, arithmetic, cast_first, computed, bool(recomputed))
    arrays = inputs if problem.bias else {**inputs, "bias": np.zeros(problem.n, np.float32)}
    with working_types(arithmetic):
        a, b, bias = (_operand(float_operand(x, arrays[x]), arithmetic) for x in ("a", "b", "bias"))
        shape = (*batch_shape(a, b), problem.m, problem.n)
        replaced = _checked_given(given, settings, shape)
        results = _compute(settings, a, b, bias, _operand(slope, arithmetic), replaced)
    return {name: results[name] for name in wanted}


@functools.partial(jax.jit, static_argnums=0)
def _compute(
    settings: Settings, a: Array, b: Array, bias: Array, slope: Array, given: dict[str, Array]
) -> dict[str, Array]:
    problem, plan, arithmetic, cast_first, names, recomputed = settings
    results: dict[str, Array] = {}
    # Under a caller's jit these may be constants, which XLA folds by other rules than it runs by.
    a, b, bias, slope, given = jax.tree.map(
        jax.lax.optimization_barrier, (a, b, bias, slope, given)
    )

    def stage(name: str, value: Array) -> Array:
        passed_on = arithmetic.widen(given[name]) if name in given else value
        results[name] = value if recomputed else passed_on
        return passed_on

    summation = Summation(plan, problem.operands, arithmetic)
    arrays = a.mT if problem.trans_a else a, b.mT if problem.trans_b else b, arithmetic.widen(bias)
    with jax.named_scope("sum"):
        if arithmetic.names_sites and "partials" not in given:
            total = sum_as_a_site(summation, *arrays)
            if "partials" in names:
                stage("partials", partial_sums(summation, *arrays))
        elif "partials" in (*names, *given):
            total = reduce_partials(stage("partials", partial_sums(summation, *arrays)), arithmetic)
        else:
            total = accumulate(summation, *arrays)
    x, dtype = stage("sum", total), problem.result_dtype
    x = stage("cast", x if cast_first is False else cast_to(x, dtype, arithmetic, "cast"))
    if cast_first is not None:
        # The slope has the type of the tensor. There is no bf16 LeakyRelu, so that runs in fp32.
        if cast_first and dtype == "float16":
            slope = arithmetic.round_to(slope, dtype, site="slope")
        activated = cast_to(arithmetic.leaky_relu(x, slope), dtype, arithmetic, "activation")
        if cast_first and arithmetic.names_sites:
            # The rest is copied, so its only rounding is that of the site "cast".
            activated = jax.lax.select(x > 0, x, activated)
        x = stage("activation", activated)
    stored = dtype != "float32" and arithmetic.narrowing != "none" and not arithmetic.names_sites
    results["c" if cast_first is None else "y"] = arithmetic.narrow(x, dtype) if stored else x
    return {name: results[name] for name in names}


def _operand(value: Any, arithmetic: Arithmetic) -> Any:
    """`value` in 16 bits or in the working type."""
    if isinstance(value, jax.Array):
        as_it_is = value.dtype in (*NARROW_TYPES, arithmetic.dtype)
        return value if as_it_is else arithmetic.widen(value)
    array = np.asarray(value)
    with np.errstate(over="ignore"):
        return array if array.dtype in NARROW_TYPES else array.astype(arithmetic.dtype, copy=False)


def _listed(names: Iterable[str] | None, stages: Mapping[str, str], plan: Schedule) -> list[str]:
    if names is None:
        fits = most_partials(plan) * plan.batches * plan.m * plan.n <= MAX_UNASKED_PARTIALS
        return [name for name in stages if fits or name != "partials"]
    return stage_names(names, stages)


def _checked_given(
    given: Mapping[str, ArrayLike] | None, settings: Settings, shape: tuple[int, ...]
) -> dict[str, Array]:
    *intermediates, _ = STAGES if settings.cast_first is None else FUSED_STAGES
    checked = {}
    for name, value in given_stages(given, intermediates).items():
        stacked = name == "partials"
        expected = (most_partials(settings.plan), *shape) if stacked else shape
        array = float_operand(f"given[{name!r}]", value)
        if array.shape != expected:
            layout = "[partials, ..., M, N]" if stacked else "[..., M, N]"
            raise ValueError(f"given[{name!r}] must be {layout} = {expected}; got {array.shape}")
        checked[name] = _operand(array, settings.arithmetic)
    return checked
