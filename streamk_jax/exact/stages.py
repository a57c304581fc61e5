"""Both kernels as their stages in order, and the derivatives of their sums."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from npu_model.kernel.stages import Recorder, Results
from npu_model.numerics import Arithmetic, mmad, sites
from npu_model.numerics.arithmetic import Function, sealed
from npu_model.numerics.guarded import hidden
from npu_model.numerics.sites import as_output, with_derivative
from streamk_jax.definition import Problem, batch_shape
from streamk_jax.exact import k_split
from streamk_jax.exact.blocks import stacked
from streamk_jax.exact.k_split import Split, most_partials
from streamk_jax.tiling.schedules import Schedule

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
    cast_first: bool | None


@functools.partial(jax.jit, static_argnums=(0, 1))
@sealed
def compute(
    ar: Arithmetic, settings: Settings, arrays: tuple[Array, ...], record: Recorder
) -> Results:
    """The stages that `record` asks for, from a, b, the bias and the slope."""
    problem, plan, cast_first = settings
    # One by one, so that an array which is held fixed gets no tangent from the others.
    a, b, bias, slope = map(hidden, arrays)
    record = dataclasses.replace(record, given=jax.tree.map(hidden, record.given))
    a, b = a.mT if problem.trans_a else a, b.mT if problem.trans_b else b
    if problem.operands != "hf32":
        a, b = sites.cube_operands(ar, a, b, problem.dtype, sites.rounding_point)
    operands = a, b, ar.widen(bias)
    split, dtype = Split(plan, problem.operands), problem.result_dtype
    with jax.named_scope("sum"):
        if record.needs("partials"):
            sums = _partials_and_sum(ar, split, *operands)
            partials, x = record("partials", sums[:-1]), sums[-1]
            if "partials" in record.given:
                x = ar.chain("sum", k_split.add_partials, lambda p: p.sum(0), partials)
        else:
            x = k_split_sum(ar, split, *operands)
    x = record("sum", x)
    x = record("cast", x if cast_first is False else cast_to(x, dtype, ar, "cast"))
    if cast_first is not None:
        x = record("activation", _activation(ar, x, slope, dtype, cast_first))
    unrounded = dtype == "float32" or ar.narrowing == "none"
    stored = sites.fp32_result_type(ar) if unrounded else jnp.dtype(dtype)
    last = ["cast"] if cast_first is None else ["activation", "cast"][: 1 + cast_first]
    if dtype == "float32":
        last += ["sum", "leaky_relu"]
    record("c" if cast_first is None else "y", as_output(ar, x, stored, *last))
    return record.results


def cast_to(x: Array, dtype: str, arithmetic: Arithmetic, site: str) -> Array:
    """The value of an fp32 `x` once it is stored as `dtype`."""
    return sites.cast_to(arithmetic, x, dtype, site)


def _activation(ar: Arithmetic, x: Array, slope: Array, dtype: str, cast_first: bool) -> Array:
    # The slope has the type of the tensor. There is no bf16 LeakyRelu, so that runs in fp32.
    if cast_first and dtype == "float16":
        slope = ar.round_to(slope, dtype, site="slope")
    activated = cast_to(ar.leaky_relu(x, slope), dtype, ar, "activation")
    # A positive value that was cast first is only copied, so it does not round a second time.
    return lax.select(x > 0, x, activated) if cast_first else activated


def _as_one_site(sums: Function, dot: Function, place_bias: Function) -> Function:
    """Makes a function of `k_split` the rounding site "sum", after the sites "a" and "b" of HF32.

    Its loops have traced bounds, which JAX cannot transpose, so it also gets the derivative of its
    unrounded form: `dot(plan, a, b) + place_bias(plan, bias)`.
    """

    def spread(plan: Schedule, a: Array, b: Array, bias: Array) -> Array:
        return place_bias(plan, jnp.broadcast_to(bias, (*batch_shape(a, b), plan.m, plan.n)))

    @with_derivative
    def with_product_rule(
        ar: Arithmetic, split: Split, _: Array, arrays: Any, tangents: Any
    ) -> Array:
        plan, (a, b, _) = split.plan, map(ar.widen, arrays)
        rules: list[Callable[[Array], Array]] = [
            lambda da: dot(plan, da, b),
            lambda db: dot(plan, a, db),
            lambda dbias: spread(plan, a, b, dbias),
        ]
        # A fixed array adds no term, since 0 times an infinity would be NaN.
        terms = [
            rule(tangent.astype(ar.dtype))
            for rule, tangent in zip(rules, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return functools.reduce(jnp.add, terms)

    differentiable = with_product_rule(sums)

    @with_product_rule
    def site(ar: Arithmetic, split: Split, a: Array, b: Array, bias: Array) -> Array:
        if split.operands == "hf32":
            a, b = sites.cube_operands(ar, a, b, "hf32", sites.cast_to)
            split = split._replace(operands="float32")
        return ar.chain(
            "sum",
            lambda inner, *arrays: differentiable(inner, split, *arrays),
            lambda a, b, bias: dot(split.plan, a, b) + spread(split.plan, a, b, bias),
            *(a, b, bias),
        )

    return site


def _split_dot(plan: Schedule, a: Array, b: Array) -> Array:
    """The unrounded partials of `a @ b` and then their sum, in a form that JAX can transpose."""
    leading, (down, across), items = batch_shape(a, b), plan.grid, plan.table
    rows, cols, count = plan.tiling.base_m, plan.tiling.base_n, most_partials(plan)
    bounds = np.zeros((2, count, plan.batches, down, across, 1), np.int32)
    where = items.k_index, items.batch_index, items.mi, items.ni, 0
    bounds[0][where], bounds[1][where] = items.k_start, items.k_start + items.k_len
    k = jnp.arange(plan.k, dtype=jnp.int32).reshape(1, 1, 1, 1, plan.k)
    inside = ((k >= bounds[0]) & (k < bounds[1])).astype(a.dtype)
    left, from_a = stacked(a, leading, down * rows, plan.k)
    right, from_b = stacked(b, leading, plan.k, across * cols)
    left = left[from_a].reshape(plan.batches, down, rows, plan.k)
    right = right[from_b].reshape(plan.batches, plan.k, across, cols)
    tiles = jnp.einsum("sbijk,bimk,bkjn->sbimjn", inside, left, right, precision="highest")
    joined = tiles.reshape(count, *leading, down * rows, across * cols)
    return jnp.concatenate([joined[..., : plan.m, : plan.n], mmad.matmul(a, b)[None]])


def _in_first_partial_and_sum(plan: Schedule, bias: Array) -> Array:
    return (
        jnp.zeros((most_partials(plan) + 1, *bias.shape), bias.dtype)
        .at[0]
        .set(bias)
        .at[-1]
        .set(bias)
    )


k_split_sum = _as_one_site(
    k_split.k_split_sum, lambda plan, a, b: mmad.matmul(a, b), lambda plan, bias: bias
)
_partials_and_sum = _as_one_site(k_split.partials_and_sum, _split_dot, _in_first_partial_and_sum)
