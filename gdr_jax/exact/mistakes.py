"""Every named fault: the kernel's bugs, and the usual slips in calling or porting it."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdr_jax import stages
from gdr_jax.exact import bugs
from gdr_jax.exact.hooks import Call, Compute, Hooks, Results, Wrapper
from gdr_jax.exact.plan import Plan, make_plan
from gdr_jax.problem import Problem
from gdr_jax.tiling import CHUNK, Tiling
from npu_model.kernel.faults import Mistake
from npu_model.numerics import Arithmetic

Change = Callable[[Call, Plan, Arithmetic], Call]
MakeHooks = Callable[[Problem, Tiling], Hooks]


@dataclasses.dataclass(frozen=True)
class Slip(Wrapper):
    """A correct kernel that is given other arguments than were meant, or is read wrongly."""

    change: Change
    reads_state_transposed: bool = False

    def around(self, run: Compute, call: Call, plan: Plan, arithmetic: Arithmetic) -> Results:
        # Arguments keep their types, as they must to be accepted by the kernel.
        changed = self.change(call, plan, arithmetic)
        results = run(jax.tree.map(lambda new, old: new.astype(old.dtype), changed, call), plan)
        if self.reads_state_transposed:
            for name in results.keys() & {"state_f32", "final_state"}:
                results[name] = results[name].reshape(results[name].mT.shape).mT
        return results


class StateLost(Wrapper):
    """Runs every chunk from a zero state too, and keeps that for all but each sequence's first."""

    def around(self, run: Compute, call: Call, plan: Plan, arithmetic: Arithmetic) -> Results:
        steps, blank = plan.steps, jnp.zeros_like(call.initial_state)
        restarting = plan._replace(steps=steps._replace(first=np.ones_like(steps.first)))
        right, lost = run(call, plan), run(call._replace(initial_state=blank), restarting)
        later = ~steps.first[plan.step_of[:, 0]]
        has_later = np.isin(np.arange(len(blank)), steps.item[~steps.first] // blank.shape[1])
        by_name = {"out": later[plan.chunk_of], "state_f32": has_later, "final_state": has_later}
        return {
            name: jnp.where(
                by_name.get(name, later).reshape(-1, *[1] * (x.ndim - 1)), lost[name], x
            )
            for name, x in right.items()
        }


@dataclasses.dataclass(frozen=True)
class OffsetsForLengths(bugs.Bug, Wrapper):
    """The first B of `cu_seqlens` are taken as lengths. Assumed: what is not written holds 0."""

    def around(self, run: Compute, call: Call, plan: Plan, arithmetic: Arithmetic) -> Results:
        lengths, tokens = self.problem.lengths, len(call.value)
        if len(lengths) < 2 or call.given:
            return run(call, plan)
        ends = np.minimum(np.cumsum(np.cumsum([0, *lengths[:-1]])), tokens)
        # One more sequence takes the tokens that none reaches.
        taken = dataclasses.replace(self.problem, lengths=np.diff([0, *ends, tokens]).tolist())
        states = jnp.concatenate([call.initial_state, call.initial_state[:1]])
        results = run(call._replace(initial_state=states), make_plan(taken, plan.paths_by_rows))
        for name in results.keys() & {"state_f32", "final_state"}:
            results[name] = results[name][:-1]
        if "out" in results:
            results["out"] = results["out"].at[int(ends[-1]) :].set(0)
        return results


def _slip(
    stage: str, description: str, change: Change, *, transposed: bool = False
) -> Mistake[MakeHooks]:
    return Mistake(stage, description, lambda problem, tiling: Slip(change, transposed))


def _state_transposed(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    # The kernel sees only bytes, so this happens even when Dk and Dv differ.
    return call._replace(initial_state=call.initial_state.mT.reshape(call.initial_state.shape))


def _scale_assumed(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    return call._replace(scale=jnp.full_like(call.scale, call.key.shape[2] ** -0.5))


def _other_libraries_defaults(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    return _scale_assumed(_state_transposed(call, plan, arithmetic), plan, arithmetic)


def _heads_tiled(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    copies = (1, call.value.shape[1] // call.key.shape[1], 1)
    return call._replace(query=jnp.tile(call.query, copies), key=jnp.tile(call.key, copies))


def _normalised(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    def unit(x: Array) -> Array:
        x = arithmetic.widen(x)
        squares = arithmetic.add(arithmetic.tree_sum(arithmetic.mul(x, x)), 1e-6)
        return arithmetic.divide(x, arithmetic.sqrt(squares)[..., None])

    return call._replace(query=unit(call.query), key=unit(call.key))


def _g_summed(call: Call, plan: Plan, arithmetic: Arithmetic) -> Call:
    place = plan.chunk_of, slice(None), plan.row_of
    g = jnp.zeros((*plan.step_of.shape, CHUNK), call.g.dtype).at[place].set(call.g)
    return call._replace(g=stages.prefix_sum(g, method="serial", arithmetic=arithmetic)[place])


MISTAKES: Mapping[str, Mistake[MakeHooks]] = {
    "cast_in_place": Mistake(
        "beta",
        "beta is widened onto itself: late tokens of a chunk are garbage when there are many heads",
        bugs.CastInPlace,
    ),
    "scratch_overflow": Mistake(
        "T", "with Dk <= 64 the inverse's scratch overwrites rows 1-15 of T", bugs.ScratchOverflow
    ),
    "row_overrun": Mistake(
        "out",
        "with Dv not a multiple of 16, each stored row zeroes the start of the next",
        bugs.RowOverrun,
    ),
    "stale_upper": Mistake(
        "T",
        "with Dk > 128 the blocked inverse reads an old state above A's diagonal",
        bugs.StaleUpper,
    ),
    "state_lost": Mistake(
        "Vn", "each chunk after the first starts from a zero state", lambda *_: StateLost()
    ),
    "state_transposed": _slip(
        "Vn", "states are passed and read as [Dk, Dv]", _state_transposed, transposed=True
    ),
    "initial_state_transposed": _slip(
        "Vn", "initial_state is passed as [Dk, Dv]", _state_transposed
    ),
    "final_state_transposed": _slip(
        "state_f32", "final_state is read as [Dk, Dv]", lambda call, *_: call, transposed=True
    ),
    "initial_state_ignored": _slip(
        "Vn",
        "sequences start from a zero state",
        lambda call, *_: call._replace(initial_state=jnp.zeros_like(call.initial_state)),
    ),
    "scale_omitted": _slip(
        "M",
        "scale is left at the kernel's default of 1",
        lambda call, *_: call._replace(scale=jnp.ones_like(call.scale)),
    ),
    "scale_assumed": _slip(
        "M",
        "scale is Dk ** -0.5, the default of other libraries; if that is meant, give it as scale",
        _scale_assumed,
    ),
    "scale_twice": _slip(
        "M",
        "the queries are scaled by the caller and again by the kernel",
        lambda call, _, ar: call._replace(query=ar.mul(call.query, call.scale)),
    ),
    "heads_tiled": _slip("Kb", "value head h reads key head h % H, not h // group", _heads_tiled),
    "offsets_for_lengths": Mistake(
        "Vn", "actual_seq_lengths holds offsets, as cu_seqlens does", OffsetsForLengths
    ),
    "l2_norm_skipped": _slip(
        "Kb", "the dump is of L2-normalised q and k, and the inputs are not normalised", _normalised
    ),
    "g_summed": _slip("G", "g is already summed within each chunk", _g_summed),
    "g_exponentiated": _slip(
        "G",
        "g is the decay, not its logarithm",
        lambda call, _, ar: call._replace(g=ar.exponential(call.g)),
    ),
    "g_negated": _slip("G", "g has the wrong sign", lambda call, *_: call._replace(g=-call.g)),
    "g_ignored": _slip(
        "G", "g is not passed", lambda call, *_: call._replace(g=jnp.zeros_like(call.g))
    ),
    "g_and_beta_swapped": _slip(
        "beta", "g and beta change places", lambda call, *_: call._replace(g=call.beta, beta=call.g)
    ),
    # Last, so that where one of its two slips changes nothing, the other is named.
    "other_libraries_defaults": _slip(
        "M",
        "scale is Dk ** -0.5 and states are [Dk, Dv], as in other libraries; if that is meant, "
        "give that scale and transpose both states",
        _other_libraries_defaults,
        transposed=True,
    ),
}
