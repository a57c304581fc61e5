"""The compiled computation: a chunk's stages in the kernel's order, scanned over chunks and heads.

Columns of V never mix and zero padding adds nothing, so V tiles and Dk buckets reach the bits
only through the choice of paths. One head at a time keeps the working set in the CPU's cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdr_jax import stages
from gdr_jax.definition import IN_FLOAT16, Problem
from gdr_jax.exact.plan import FixedPaths, Plan, Steps, Variant, chunks
from gdr_jax.exact.tokens import run_tokens
from gdr_jax.stages.updates import next_state_of_rows
from gdr_jax.tiling.tiles import CHUNK
from npu_model.arguments import ceil_div
from npu_model.kernel.sizes import ValueCounts
from npu_model.kernel.stages import Recorder, Results
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import sealed
from npu_model.numerics.guarded import hidden
from npu_model.numerics.sites import as_output, cast_to, fp32_result_type, in_stage, rounding_point

# Name: the axes after [chunk, value head], and what it holds.
_INTERMEDIATES = {
    "beta": ("C", "beta as loaded"),
    "G": ("C", "running sum of g"),
    "Kb": ("C Dk", "keys times beta"),
    "E": ("C", "exp(G)"),
    "D": ("C C", "decay between tokens"),
    "A": ("C C", "key-key scores"),
    "T": ("C C", "inverse of I - A"),
    "M": ("C C", "query-key scores"),
    "Kg": ("C Dk", "Kb times E"),
    "Kc": ("C Dk", "T Kg"),
    "Vb": ("C Dv", "values times beta"),
    "Vn": ("C Dv", "T Vb - Kc S"),
    "O": ("C Dv", "output before rounding"),
    "S": ("Dk Dv", "state after the chunk"),
}
AXES = MappingProxyType({name: tuple(axes.split()) for name, (axes, _) in _INTERMEDIATES.items()})
STAGES: Mapping[str, str] = MappingProxyType(
    {name: description for name, (_, description) in _INTERMEDIATES.items()}
    | {
        "out": "output as stored",
        "state_f32": "final state before rounding",
        "final_state": "final state as stored",
    }
)
"""What `run_stages` can return, each after all that it depends on within a chunk."""
# The highest diagonal of each triangular intermediate.
TRIANGLES = {"A": -1, "T": 0, "M": 0}

Stepped = tuple[Array, Array, Results]
"""What one chunk gives: the next state, O, and the recorded stages."""


class Operands(NamedTuple):
    """The kernel's arrays, in fp16 or the working type; or one chunk's, padded to 64 rows."""

    query: Array
    key: Array
    value: Array
    beta: Array
    g: Array
    scale: Array
    initial_state: Array


class Settings(NamedTuple):
    """Everything static about a run."""

    arithmetic: Arithmetic
    variant: Variant
    paths: FixedPaths
    advance: Callable[..., Stepped]  # the loop's body, with the arguments of `advance`


def run_chunk(
    settings: Settings, step: Steps, tokens: Operands, record: Recorder, state: Array
) -> Stepped:
    """One chunk of one head."""
    ar, forms = settings.arithmetic, _Forms(settings, step)
    q, k, v, scale = tokens.query, tokens.key, tokens.value, tokens.scale

    def stage(name: str, value: Array) -> Array:
        return record(name, _without_padding(name, value, step.rows))

    beta = stage("beta", tokens.beta)[:, None]
    g = stage("G", forms.prefix_sum(tokens.g))
    kb = stage("Kb", ar.at("Kb").mul(k, beta))
    e = stage("E", ar.at("E").exponential(g))
    # Padding repeats the last G here. With its own 0, a positive g would overflow Exp.
    padded_g = jnp.where(np.arange(CHUNK, dtype=np.int32) < step.rows, g, g[step.rows - 1])
    decay = stage("D", stages.decay_matrix(padded_g, arithmetic=ar.at("D")))
    a, m = forms.product("scores", stages.scores, kb, ar.at("Qs").mul(q, scale), k, decay)
    a, m = stage("A", a), stage("M", m)
    t = stage("T", forms.inverse(a))
    kg = stage("Kg", ar.at("Kg").mul(kb, e[:, None]))
    kc = stage("Kc", forms.product("Kc", stages.corrected_keys, t, kg))
    vb = stage("Vb", ar.at("Vb").mul(v, beta))
    vn = stage("Vn", forms.product("Vn", stages.new_values, t, vb, kc, state))
    o = stage("O", forms.product("O", stages.chunk_output, q, scale, e, state, m, vn))
    state = forms.product("S", next_state_of_rows, state, k, g, e, vn, step.rows)
    state = cast_to(ar, state, settings.variant.state_type, "carried_state")
    return stage("S", state), o, record.results


@dataclasses.dataclass(frozen=True)
class _Forms:
    """Runs each stage that has two forms in the one that this chunk's paths choose."""

    settings: Settings
    step: Steps

    def prefix_sum(self, g: Array) -> Any:
        scan = functools.partial(stages.prefix_sum, g, arithmetic=self.settings.arithmetic.at("G"))
        return self._either("scan", scan, lambda: scan(method="serial"))

    def inverse(self, a: Array) -> Any:
        split, arithmetic = self.settings.variant.split, in_stage(self.settings.arithmetic, "T")
        return self._either(
            "blocked",
            lambda: stages.block_inverse(a, split=split, arithmetic=arithmetic),
            lambda: stages.row_inverse(a, arithmetic=arithmetic),
        )

    def product(self, scope: str, stage: Callable[..., Any], *operands: Array) -> Any:
        split, arithmetic = self.settings.variant.split, in_stage(self.settings.arithmetic, scope)
        form = functools.partial(stage, *operands, split=split, arithmetic=arithmetic)
        return self._either("cube", lambda: form(on_cube=True), lambda: form(on_cube=False))

    def _either(self, path: str, taken: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        fixed = getattr(self.settings.paths, path)
        if fixed is None:
            return lax.cond(getattr(self.step.paths, path), taken, otherwise)
        return taken() if fixed else otherwise()


def _without_padding(name: str, value: Array, rows: Array) -> Array:
    """A stage of one chunk, with 0 in the rows and columns of the tokens that it lacks."""
    for axis, letter in enumerate(AXES[name]):
        if letter == "C":
            live = lax.broadcasted_iota(np.int32, value.shape, axis) < rows
            value = lax.select(live, value, lax.full_like(value, 0))
    return value


def advance(
    settings: Settings, step: Steps, tokens: Operands, record: Recorder, previous: Array
) -> Stepped:
    """One step of the loop, given the state that the step before it left."""
    state = jnp.where(step.first, tokens.initial_state, previous)
    given = {}
    for name, x in record.given.items():
        used = jnp.tril(x, TRIANGLES[name]) if name in TRIANGLES else x
        given[name] = _without_padding(name, used, step.rows)
    # A gradient then keeps one state for each chunk, not every intermediate of both paths.
    chunk = jax.checkpoint(functools.partial(run_chunk, settings), prevent_cse=False)
    stepped: Stepped = chunk(step, tokens, dataclasses.replace(record, given=given), state)
    return stepped


@functools.partial(jax.jit, static_argnums=0)
@sealed
def compute(settings: Settings, operands: Operands, record: Recorder, plan: Plan) -> Results:
    """The stages that `record` asks for, over all chunks of all heads."""
    ar = settings.arithmetic
    operands, record, plan = hidden((operands, record, plan))
    results = _run(settings, _as_loaded(operands, ar), record, plan)
    if ar.narrowing != "none":
        sources = {"out": operands[:3], "final_state": (*operands[:3], operands.initial_state)}
        for name, arrays in sources.items():
            # A wider input asks for unrounded gradients, which an fp16 output could not carry.
            narrow = all(x.dtype == np.float16 for x in arrays)
            dtype = np.dtype(np.float16) if narrow else fp32_result_type(ar)
            results[name] = as_output(ar, results[name], dtype, name)
    return {name: results[name] for name in record.names}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_with_local_x64(
    settings: Settings, operands: Operands, record: Recorder, plan: Plan
) -> Results:
    """`compute` in float64 for a caller whose x64 flag is off.

    JAX builds a backward pass after the local x64 context has closed, and would mix in fp32.
    """
    with jax.enable_x64(True):
        results: Results = compute(settings, operands, record, plan)
    return results


def _forward(settings: Settings, *arguments: Any) -> tuple[Results, Any]:
    return compute_with_local_x64(settings, *arguments), arguments


def _backward(settings: Settings, saved: Any, cotangents: Results) -> Any:
    *arrays, plan = saved
    with jax.enable_x64(True):
        results, pullback = jax.vjp(functools.partial(compute, settings, plan=plan), *arrays)
        wide = {name: cotangents[name].astype(x.dtype) for name, x in results.items()}
        return *pullback(wide), None


compute_with_local_x64.defvjp(_forward, _backward)


def _as_loaded(operands: Operands, arithmetic: Arithmetic) -> Operands:
    def loaded(name: str) -> Array:
        x = getattr(operands, name)
        cast = rounding_point if x.dtype == np.float16 else cast_to
        return cast(arithmetic, x, "float16", name)

    rounded = {name: loaded(name) for name in IN_FLOAT16}
    return Operands(*map(arithmetic.widen, operands._replace(**rounded)))


def _run(settings: Settings, operands: Operands, record: Recorder, plan: Plan) -> Results:
    ar, shape = settings.arithmetic, operands.initial_state.shape
    sequences, heads, value_dim, key_dim = shape
    states = operands.initial_state.reshape(sequences * heads, value_dim, key_dim).mT
    if len(operands.value) and settings.variant.state_every == "token":
        states, o = run_tokens(ar, settings.variant.state_type, operands, plan)
        results = {}
    elif len(operands.value):
        states, o, recorded = _scan(settings, operands, record, plan.steps, states)
        o = _take(o, plan.step_of[plan.chunk_of], plan.row_of[:, None])
        results = {name: _take(x, plan.step_of) for name, x in recorded.items()}
    else:
        empty = Problem((), heads, heads, key_dim, value_dim)
        results = {name: jnp.zeros(intermediate_shape(name, empty), ar.dtype) for name in AXES}
        states, o = jnp.zeros_like(states), operands.value
    states = states.mT.reshape(shape)
    return results | {
        "out": ar.round_to(o, np.float16, site="out"),
        "state_f32": states,
        "final_state": ar.round_to(states, np.float16, site="final_state"),
    }


def _scan(
    settings: Settings, operands: Operands, record: Recorder, steps: Steps, initial: Array
) -> Stepped:
    """Returns each item's last state, and each step's O and recorded stages."""

    def body(carry: tuple[Array, Array], work: Any) -> tuple[Any, Any]:
        # `finals` is only written: reading it too would make XLA copy all of it at each step.
        (previous, finals), (step, rows, record) = carry, work
        tokens = Operands(*rows, operands.scale, initial[step.item])  # type: ignore[call-arg]
        state, o, recorded = settings.advance(settings, step, tokens, record, previous)
        return (state, lax.dynamic_update_index_in_dim(finals, state, step.item, 0)), (o, recorded)

    rows = [_rows_by_step(x, steps, operands.value.shape[1]) for x in operands[:5]]
    record = jax.tree.map(lambda given: _take(given, steps.chunk, steps.head), record)
    carry = jnp.zeros_like(initial[0]), jnp.zeros_like(initial)
    (_, finals), (o, recorded) = lax.scan(body, carry, (steps, rows, record))
    return finals, o, recorded


def _rows_by_step(x: Array, steps: Steps, value_heads: int) -> Array:
    """[T, heads, ...] as [steps, 64, ...], padded with zeros."""
    row = np.arange(CHUNK, dtype=np.int32)[None]
    live = row < steps.rows[:, None]
    token = jnp.where(live, steps.start[:, None] + row, 0)
    head = lax.div(steps.head, np.int32(value_heads // x.shape[1]))
    rows = _take(x, token, head[:, None])
    return jnp.where(live.reshape(live.shape + (1,) * (x.ndim - 2)), rows, 0)


def _take(x: Array, *index: Array) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def intermediate_shape(name: str, problem: Problem) -> tuple[int, ...]:
    """[chunks of all sequences, Hv, ...], with the axes that `AXES` lists."""
    sizes = {"C": CHUNK, "Dk": problem.key_dim, "Dv": problem.value_dim}
    return len(chunks(problem.lengths)), problem.value_heads, *(sizes[a] for a in AXES[name])


def value_counts(problem: Problem) -> ValueCounts:
    """Every chunk is padded to 64 rows, and every sequence has a state, however short they are."""
    steps = sum(ceil_div(length, CHUNK) for length in problem.lengths) * problem.value_heads
    sizes = {"C": CHUNK, "Dk": problem.key_dim, "Dv": problem.value_dim}
    states = len(problem.lengths) * problem.value_heads * problem.key_dim * problem.value_dim
    rows = steps * CHUNK * max(problem.key_dim, problem.value_dim)
    in_a_step = sum(math.prod(sizes[axis] for axis in axes) for axes in AXES.values())
    out = sum(problem.lengths) * problem.value_heads * problem.value_dim
    # The states are held three times: as they start, and before and after their rounding.
    return ValueCounts(rows + states, steps * in_a_step + out + 3 * states)
