"""Known faults: four of the shipped kernel, then the usual ones in calling or porting it.

Example:
    >>> FAULTS["scratch_overflow"].stage
    'T'
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdr_jax import stages
from gdr_jax.exact.api import DeltaRuleCall, make_call
from gdr_jax.exact.loop import AXES, Operands, Settings, Stepped, advance
from gdr_jax.exact.plan import Steps, chunks, make_plan, paths_by_rows
from gdr_jax.stages.inverse import invert_blocks, unit_lower
from gdr_jax.stages.products import LANES, Cube
from gdr_jax.tiling.tiles import CHUNK, chunk_paths, work_split
from npu_model.arguments import ceil_div
from npu_model.kernel.faults import FaultTable
from npu_model.kernel.stages import Recorder, Results

FAULTS = FaultTable(make_call)

# Assumed: the writes of a vector repeat land this many repeats after its reads.
WRITE_DELAY = 5
_STATES = {"state_f32", "final_state"}


def _given_instead(call: DeltaRuleCall, **arrays: Any) -> DeltaRuleCall:
    """The call with other arrays. Each keeps its argument's type, as the kernel requires."""
    typed = {name: x.astype(getattr(call.operands, name).dtype) for name, x in arrays.items()}
    return call.replace(operands=call.operands._replace(**typed))


def _resized(call: DeltaRuleCall, **sizes: Any) -> DeltaRuleCall:
    """The call with the plan of other sizes. A chunk's paths still follow from the real heads."""
    paths = paths_by_rows(call.problem, call.tiling, call.variant)
    return call.replace(plan=make_plan(dataclasses.replace(call.problem, **sizes), paths))


def _has_full_chunk(call: DeltaRuleCall) -> bool:
    return max(call.problem.lengths, default=0) >= CHUNK


@FAULTS.add(
    "beta",
    "beta is widened onto itself: late tokens of a chunk are garbage when there are many heads",
)
def cast_in_place(call: DeltaRuleCall) -> Results:
    """A chunk's [rows, Hv] slab of beta is widened onto itself.

    A late repeat then reads, in place of fp16 value i, one half of the finished fp32 value i // 2.
    """
    right, heads = call.operands.beta, call.problem.value_heads
    intact = LANES * (2 * WRITE_DELAY - 1)
    beta = call.arithmetic.round_to(right, np.float16, site="beta").ravel().astype(np.float32)
    slab_start, in_slab = np.zeros((2, beta.size), np.int32)
    for _, start, rows in chunks(call.problem.lengths):
        if chunk_paths(call.problem, call.tiling, rows).beta_by_dma:
            slab = slice(start * heads, (start + rows) * heads)
            slab_start[slab], in_slab[slab] = start * heads, np.arange(rows * heads)
    # The value read may itself be a wrong one, so each pass reaches twice as far.
    for _ in range(int(in_slab.max(initial=0) // intact).bit_length()):
        source = lax.bitcast_convert_type(beta[slab_start + in_slab // 2], np.uint32)
        half = (source >> (16 * (in_slab % 2)).astype(np.uint32)).astype(np.uint16)
        garbage = lax.bitcast_convert_type(half, np.float16).astype(np.float32)
        beta = jnp.where(in_slab >= intact, garbage, beta)
    beta = jnp.where(in_slab >= intact, beta.astype(right.dtype), right.ravel())
    return _given_instead(call, beta=beta.reshape(right.shape)).run()


@FAULTS.add("T", "with Dk <= 64 the inverse's scratch overwrites rows 1-15 of T")
def scratch_overflow(call: DeltaRuleCall) -> Results:
    """With V tiles of 64 the blocked inverse lacks a block of scratch, and spills onto T."""
    too_narrow = call.tiling.bucket <= call.tiling.v_step <= 64
    if not (too_narrow and _has_full_chunk(call)) or call.variant.inverse == "rows":
        return call.run()
    rows = call.plan.steps.rows[call.plan.step_of]
    blocked = (rows == CHUNK) | (call.variant.inverse == "blocked")
    right = call.replace(names=("A", "T"), given=_without_t(call.given), recomputed=False).run()
    arithmetic = call.arithmetic.at("T")
    t = stages.block_inverse(right["A"], split=call.variant.split, arithmetic=arithmetic)
    spilled = t.at[..., :16, :].set(t[..., 32:, :32].reshape(*rows.shape, 16, CHUNK))
    wrong = jax.vmap(jax.vmap(unit_lower))(spilled)
    return call.run_with(T=jnp.where(blocked[..., None, None], wrong, right["T"]))


def _without_t(given: Any) -> dict[str, Array]:
    return {name: x for name, x in given.items() if name != "T"}


@FAULTS.add("out", "with Dv not a multiple of 16, each stored row zeroes the start of the next")
def row_overrun(call: DeltaRuleCall) -> Results:
    """Rows of `out` are stored in whole blocks of 16, and the extra zeros land on what follows.

    They stay wherever the right value was stored first. Assumed: cores run one after another.
    """
    results, lengths, v_step = call.run(), call.problem.lengths, call.tiling.v_step
    if "out" not in results:
        return results
    tokens, heads, width = results["out"].shape
    sequence = np.repeat(np.arange(len(lengths)), lengths)

    def store_time(place: Any) -> Any:
        token, head, column = np.unravel_index(place, (tokens, heads, width))
        item = (sequence[token] * heads + head) * ceil_div(width, v_step) + column // v_step
        return item * tokens + token

    row_ends = np.arange(1, tokens * heads + 1) * width - 1
    writer, extra = np.meshgrid(row_ends, np.arange(1, -width % 16 + 1))
    inside = writer + extra < tokens * heads * width
    writer, target = writer[inside], (writer + extra)[inside]
    lost = np.unique(target[store_time(writer) > store_time(target)])
    out = results["out"].ravel().at[lost].set(0)
    return results | {"out": out.reshape(tokens, heads, width)}


@FAULTS.add("T", "with Dk > 128 the blocked inverse reads an old state above A's diagonal")
def stale_upper(call: DeltaRuleCall) -> Results:
    """The vector scores leave A's upper triangle unwritten, and the blocked inverse reads it.

    A shares its buffer with the state, so it finds the last state of the same core; assumed: UB
    starts as zeros. That state is one V tile wide, so here each tile runs as a head of its own.
    """
    problem, paths = call.problem, chunk_paths(call.problem, call.tiling, CHUNK)
    if paths.cube or not (paths.blocked and _has_full_chunk(call)):
        return call.run()
    tiles = _TilesAsHeads(problem.value_dim, call.tiling.v_step)
    first_items: dict[int, int] = {}
    for sequence, head, tile, core in work_split(problem, call.tiling):
        first_items.setdefault(core, (sequence * problem.value_heads + head) * tiles.count + tile)
    by_head = ("value", "beta", "g", "initial_state")
    arrays = {name: tiles.split(name, getattr(call.operands, name)) for name in by_head}
    tiled = _resized(_given_instead(call, **arrays), value_heads=problem.value_heads * tiles.count)
    given = {name: tiles.split(name, x) for name, x in call.given.items()}
    results = tiled.replace(given=given, advance=_StaleStep(tuple(first_items.values()))).run()
    return {name: tiles.join(name, x) for name, x in results.items()}


@dataclasses.dataclass(frozen=True)
class _StaleStep:
    """The loop's step under `stale_upper`. T depends on the step before, so it cannot be given."""

    first_items: tuple[int, ...]  # with which each core begins

    def __call__(
        self, settings: Settings, step: Steps, tokens: Operands, record: Recorder, previous: Array
    ) -> Stepped:
        scores = Recorder(("A", "T"), _without_t(record.given))
        *_, right = advance(settings, step, tokens, scores, previous)
        fresh = step.first & (step.item == np.array(self.first_items, np.int32)).any()
        stale = jnp.pad(jnp.where(fresh, 0, previous).ravel(), (0, CHUNK**2))[: CHUNK**2]
        a = jnp.where(jnp.tri(CHUNK, k=-1, dtype=bool), right["A"], stale.reshape(CHUNK, CHUNK))
        cube = Cube(settings.arithmetic.at("T"), settings.variant.split)
        t = jnp.where(step.paths.blocked, unit_lower(invert_blocks(a, cube)), right["T"])
        record = dataclasses.replace(record, given={"T": t, **record.given})
        state, o, results = advance(settings, step, tokens, record, previous)
        return state, o, results | ({"T": t} if record.recomputed and "T" in results else {})


@dataclasses.dataclass(frozen=True)
class _TilesAsHeads:
    """Turns each V tile of an array into a head (axis 1) of its own, and back."""

    value_dim: int
    width: int

    @property
    def count(self) -> int:
        return ceil_div(self.value_dim, self.width)

    def split(self, name: str, x: Array) -> Array:
        if (axis := _value_axis(name)) is None:
            return jnp.repeat(x, self.count, axis=1)
        x = jnp.moveaxis(x, axis, -1)
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % self.width)])
        x = jnp.stack(jnp.split(x, self.count, axis=-1), axis=2)
        return jnp.moveaxis(x.reshape(len(x), -1, *x.shape[3:]), -1, axis)

    def join(self, name: str, x: Array) -> Array:
        """Of an intermediate that has no V axis, the first tile's is kept."""
        axis, tiles = _value_axis(name), [x[:, i :: self.count] for i in range(self.count)]
        if axis is None:
            return tiles[0]
        return lax.slice_in_dim(jnp.concatenate(tiles, axis), 0, self.value_dim, axis=axis)


def _value_axis(name: str) -> int | None:
    if name in ("initial_state", "final_state", "state_f32"):
        return -2
    return -1 if name in ("value", "out") or "Dv" in AXES.get(name, ()) else None


@FAULTS.add("Vn", "each chunk after the first starts from a zero state")
def state_lost(call: DeltaRuleCall) -> Results:
    """Runs every chunk from a zero state too, and keeps that for all but each sequence's first."""
    plan, steps, zeros = call.plan, call.plan.steps, jnp.zeros_like(call.operands.initial_state)
    restarting = plan._replace(steps=steps._replace(first=np.ones_like(steps.first)))
    lost = _given_instead(call, initial_state=zeros).replace(plan=restarting).run()
    later = ~steps.first[plan.step_of[:, 0]]
    has_later = np.array(call.problem.lengths) > CHUNK
    by_name = {"out": later[plan.chunk_of], **dict.fromkeys(_STATES, has_later)}
    return {
        name: jnp.where(by_name.get(name, later).reshape(-1, *[1] * (x.ndim - 1)), lost[name], x)
        for name, x in call.run().items()
    }


@FAULTS.add("Vn", "states are passed and read as [Dk, Dv]")
def state_transposed(call: DeltaRuleCall) -> Results:
    return _read_transposed(initial_state_transposed(call))


@FAULTS.add("Vn", "initial_state is passed as [Dk, Dv]")
def initial_state_transposed(call: DeltaRuleCall) -> Results:
    # The kernel sees only bytes, so this happens even when Dk and Dv differ.
    state = call.operands.initial_state
    return _given_instead(call, initial_state=state.mT.reshape(state.shape)).run()


@FAULTS.add("state_f32", "final_state is read as [Dk, Dv]")
def final_state_transposed(call: DeltaRuleCall) -> Results:
    return _read_transposed(call.run())


def _read_transposed(results: Results) -> Results:
    return {name: x.reshape(x.mT.shape).mT if name in _STATES else x for name, x in results.items()}


@FAULTS.add("Vn", "sequences start from a zero state")
def initial_state_ignored(call: DeltaRuleCall) -> Results:
    return _given_instead(call, initial_state=jnp.zeros_like(call.operands.initial_state)).run()


@FAULTS.add("M", "scale is left at the kernel's default of 1")
def scale_omitted(call: DeltaRuleCall) -> Results:
    return _given_instead(call, scale=np.array(1.0)).run()


@FAULTS.add(
    "M", "scale is Dk ** -0.5, the default of other libraries; if that is meant, give it as scale"
)
def scale_assumed(call: DeltaRuleCall) -> Results:
    return _with_usual_scale(call).run()


def _with_usual_scale(call: DeltaRuleCall) -> DeltaRuleCall:
    return _given_instead(call, scale=np.array(call.problem.key_dim**-0.5))


@FAULTS.add("M", "the queries are scaled by the caller and again by the kernel")
def scale_twice(call: DeltaRuleCall) -> Results:
    scaled = call.arithmetic.mul(call.operands.query, call.operands.scale)
    return _given_instead(call, query=scaled).run()


@FAULTS.add("Kb", "value head h reads key head h % H, not h // group")
def heads_tiled(call: DeltaRuleCall) -> Results:
    copies = (1, call.problem.value_heads // call.problem.key_heads, 1)
    query, key = (jnp.tile(x, copies) for x in (call.operands.query, call.operands.key))
    return _given_instead(call, query=query, key=key).run()


@FAULTS.add("Vn", "actual_seq_lengths holds offsets, as cu_seqlens does")
def offsets_for_lengths(call: DeltaRuleCall) -> Results:
    """The first B of `cu_seqlens` are taken as lengths. Assumed: what is not written holds 0."""
    lengths, states = call.problem.lengths, call.operands.initial_state
    if len(lengths) < 2 or call.given:
        return call.run()
    ends = np.minimum(np.cumsum(np.cumsum([0, *lengths[:-1]])), sum(lengths))
    # One more sequence takes the tokens that none reaches.
    wrong = _resized(call, lengths=np.diff([0, *ends, sum(lengths)]).tolist())
    results = _given_instead(wrong, initial_state=jnp.concatenate([states, states[:1]])).run()
    for name in results.keys() & _STATES:
        results[name] = results[name][:-1]
    if "out" in results:
        results["out"] = results["out"].at[int(ends[-1]) :].set(0)
    return results


@FAULTS.add("Kb", "the dump is of L2-normalised q and k, and the inputs are not normalised")
def l2_norm_skipped(call: DeltaRuleCall) -> Results:
    def unit(x: Array) -> Array:
        ar = call.arithmetic
        squares = ar.add(ar.tree_sum(ar.mul(x, x)), 1e-6)
        return ar.divide(x, ar.sqrt(squares)[..., None])

    return _given_instead(call, query=unit(call.operands.query), key=unit(call.operands.key)).run()


@FAULTS.add("G", "g is already summed within each chunk")
def g_summed(call: DeltaRuleCall) -> Results:
    plan, g = call.plan, call.operands.g
    place = plan.chunk_of, slice(None), plan.row_of
    by_chunk = jnp.zeros((*plan.step_of.shape, CHUNK), g.dtype).at[place].set(g)
    sums = stages.prefix_sum(by_chunk, method="serial", arithmetic=call.arithmetic)
    return _given_instead(call, g=sums[place]).run()


@FAULTS.add("G", "g is the decay, not its logarithm")
def g_exponentiated(call: DeltaRuleCall) -> Results:
    return _given_instead(call, g=call.arithmetic.exponential(call.operands.g)).run()


@FAULTS.add("G", "g has the wrong sign")
def g_negated(call: DeltaRuleCall) -> Results:
    return _given_instead(call, g=-call.operands.g).run()


@FAULTS.add("G", "g is not passed")
def g_ignored(call: DeltaRuleCall) -> Results:
    return _given_instead(call, g=jnp.zeros_like(call.operands.g)).run()


@FAULTS.add("beta", "g and beta change places")
def g_and_beta_swapped(call: DeltaRuleCall) -> Results:
    return _given_instead(call, g=call.operands.beta, beta=call.operands.g).run()


# It is last, so that where one of its two parts changes nothing, the other part is named.
@FAULTS.add(
    "M",
    "scale is Dk ** -0.5 and states are [Dk, Dv], as in other libraries; if that is meant, "
    "give that scale and transpose both states",
)
def other_libraries_defaults(call: DeltaRuleCall) -> Results:
    return state_transposed(_with_usual_scale(call))
