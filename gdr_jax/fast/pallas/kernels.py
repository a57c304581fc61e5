"""Which kernels make up a pass, and the primitive through which JAX calls them.

A TPU has one large core, so one kernel does all of a pass. A GPU has more cores than a call has
strips, so whatever need not run in order is a kernel of its own, over all chunks at once.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from gdr_jax.fast.pallas import chunk
from gdr_jax.fast.pallas.chunk import Chunk, Head, State, Strip
from gdr_jax.fast.pallas.tiles import Kernel, Ops, Stored, Tiles

Arrays = dict[str, Stored]
# The outputs that have an input's shape. The others are stacks of tiles.
SHAPED_LIKE = {
    "out": "v",
    "last": "first",
    "d_q": "q",
    "d_k": "k",
    "d_v": "d_out",
    "d_vectors": "vectors",
}


class Plan(NamedTuple):
    """The sizes and choices of a call."""

    platform: str  # "tpu" or "cuda"
    size: int  # C
    key_heads: int
    heads: int
    key_tiles: int
    strips: int  # in a head
    parts: int
    l2_norm: bool


def _cut(items: Sequence[Any], count: int) -> list[Any]:
    width = len(items) // count
    return [items[i * width : (i + 1) * width] for i in range(count)]


def _prepare(ops: Ops, tiles: Tiles) -> None:
    q, k, vectors = (ops.fetch(*tiles[name]) for name in ("q", "k", "vectors"))
    overlaps, scores = chunk.find_squares(ops, q, k, vectors[0])
    ops.write(tiles["scores"], [scores])
    ops.write(tiles["coupling"], [chunk.find_coupling(ops, overlaps, vectors[0])])


def _chunk_of(tiles: Tiles, strip: int, strips: int) -> Chunk:
    """That of the value head which a strip is in."""
    head = strip * len(tiles["vectors"]) // strips
    own = (tiles[name][head] for name in ("vectors", "coupling", "scores"))
    return Chunk(tiles["q"], tiles["k"], *own)


def _advance(ops: Ops, tiles: Tiles, state: State) -> State:
    strips, after = len(tiles["v"]), []
    for i, strip in enumerate(_cut(state, strips)):
        saved = [tiles["errors"][i], *_cut(tiles["states"], strips)[i]] if "states" in tiles else []
        own = _chunk_of(tiles, i, strips)
        after += chunk.advance(ops, own, strip, tiles["v"][i], tiles["out"][i], saved)
    return after


def _prepare_and_advance(ops: Ops, tiles: Tiles, state: State) -> State:
    coupling, scores = [], []
    for vectors in tiles["vectors"]:
        overlaps, own_scores = chunk.find_squares(ops, tiles["q"], tiles["k"], vectors)
        coupling.append(chunk.find_coupling(ops, overlaps, vectors))
        scores.append(own_scores)
    if "coupling" in tiles:
        ops.write([*tiles["coupling"], *tiles["scores"]], coupling + scores)
    return _advance(ops, {**tiles, "coupling": coupling, "scores": scores}, state)


def _retreat(ops: Ops, tiles: Tiles, d_state: State, *, l2_norm: bool) -> State:
    """Stores what `_differentiate` needs if there are places for it, and else runs that too."""
    strips, before, d_updates = len(tiles["d_out"]), [], []
    d_states = [ops.split(x) for x in d_state]
    if "d_states" in tiles:
        ops.write(tiles["d_states"], d_states)
    for i in range(strips):
        own = _chunk_of(tiles, i, strips)
        whole, split = _cut(d_state, strips)[i], _cut(d_states, strips)[i]
        strip, d_update = chunk.retreat(ops, own, whole, split, tiles["d_out"][i], tiles["d_v"][i])
        before += strip
        d_updates.append(d_update)
    if "d_states" in tiles:
        ops.write(tiles["d_updates"], d_updates)
    else:
        _differentiate(
            ops, {**tiles, "d_states": d_states, "d_updates": d_updates}, l2_norm=l2_norm
        )
    return before


def _differentiate(ops: Ops, tiles: Tiles, *, l2_norm: bool) -> None:
    count = len(tiles["d_out"])
    states = (_cut(tiles[name], count) for name in ("states", "d_states"))
    strips = list(map(Strip, tiles["d_out"], tiles["errors"], tiles["d_updates"], *states))
    heads = map(Head, tiles["vectors"], tiles["d_vectors"], _cut(strips, len(tiles["vectors"])))
    q, k = ops.fetch(*tiles["q"]), ops.fetch(*tiles["k"])
    chunk.key_gradients(ops, q, k, list(heads), (tiles["d_q"], tiles["d_k"]), l2_norm)


def _run(
    plan: Plan, name: str, body: Any, units: int, arrays: Arrays, counts: Array, names: str
) -> Arrays:
    """Runs a body. `names` lists its inputs, then "->", then its outputs."""
    chunks, strips = len(arrays["k"][0]), plan.heads * plan.strips
    tiles = {"coupling": plan.heads, "scores": plan.heads, "errors": strips, "d_updates": strips}

    def shapes(name: str) -> Stored:
        if name in SHAPED_LIKE:
            return tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in arrays[SHAPED_LIKE[name]])
        shape = (chunks, tiles.get(name, strips * plan.key_tiles), plan.size, plan.size)
        return (jax.core.ShapedArray(shape, jnp.bfloat16),) * plan.parts

    inputs, outputs = (side.split() for side in names.split("->"))
    kernel = Kernel(
        f"gated_delta_rule_{name}",
        body,
        units,
        {name: shapes(name) for name in outputs},
        plan.parts,
        plan.key_tiles,
        reverse=name == "retreat",
    )
    return _launch(kernel, {name: arrays[name] for name in inputs}, counts, plan.platform)


def forward(plan: Plan, arrays: Arrays, counts: Array, save: bool) -> Arrays:
    """From q, k, v, vectors and first: out and last, and with `save` what `backward` needs."""
    results = "out last" + " errors states" * save
    if plan.platform == "tpu":
        names = f"q k v vectors first -> {results}" + " coupling scores" * save
        return _run(plan, "advance", _prepare_and_advance, plan.key_heads, arrays, counts, names)
    names = "q k vectors -> coupling scores"
    found = _run(plan, "prepare", _prepare, plan.heads, arrays, counts, names)
    names = f"q k v vectors coupling scores first -> {results}"
    strips = plan.heads * plan.strips
    return found | _run(plan, "advance", _advance, strips, arrays | found, counts, names)


def backward(plan: Plan, arrays: Arrays, counts: Array) -> Arrays:
    """d_q, d_k, d_v, d_vectors and last. Here first and last are the states' gradients."""
    body, inputs = partial(_retreat, l2_norm=plan.l2_norm), "q k vectors d_out"
    if plan.platform == "tpu":
        names = f"{inputs} coupling scores errors states first -> d_q d_k d_v d_vectors last"
        return _run(plan, "retreat", body, plan.key_heads, arrays, counts, names)
    names = f"{inputs} coupling scores first -> d_v d_updates d_states last"
    found = _run(plan, "retreat", body, plan.heads * plan.strips, arrays, counts, names)
    names = f"{inputs} errors states d_updates d_states -> d_q d_k d_vectors"
    finish = partial(_differentiate, l2_norm=plan.l2_norm)
    return found | _run(plan, "gradients", finish, plan.key_heads, arrays | found, counts, names)


# A primitive of our own waits until it is lowered to choose between the device and the
# interpreter. It also spares the kernels from knowing of `jax.vmap` and `jax.shard_map`.
_kernel_p = Primitive("gated_delta_rule_kernel")
_kernel_p.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    """The primitive's parameter."""

    kernel: Kernel
    platform: str
    inputs: Any  # the tree of the operands


def _launch(kernel: Kernel, inputs: Arrays, counts: Array, platform: str) -> Arrays:
    leaves, tree = jax.tree.flatten(inputs)
    results = _kernel_p.bind(counts, *leaves, call=_Call(kernel, platform, tree))
    outputs: Arrays = jax.tree.unflatten(jax.tree.structure(kernel.outputs), results)
    return outputs


def _result_types(counts: Any, like: Any, *_: Any, call: _Call) -> list[Any]:
    def result(x: Any) -> Any:
        sharding = like.sharding.update(spec=jax.P(*(None,) * x.ndim))
        return like.update(shape=x.shape, dtype=x.dtype, sharding=sharding)

    return [result(x) for x in jax.tree.leaves(call.kernel.outputs)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    """A batch of calls is one call with more sequences."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in zip(arrays, axes, strict=True))
    outputs = jax.tree.map(
        lambda x: x.update(shape=(size * x.shape[0], *x.shape[1:])), call.kernel.outputs
    )
    longer = _Call(call.kernel._replace(outputs=outputs), call.platform, call.inputs)
    results = _kernel_p.bind(*(jax.lax.collapse(x, 0, 2) for x in stacked), call=longer)
    return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)


def _launcher(platform: str) -> Callable[..., Mapping[str, Stored]]:
    # Pallas is slow to import, and most programs never get here.
    if platform == "cuda":
        from gdr_jax.fast.pallas import hopper

        return hopper.launch
    from gdr_jax.fast.pallas import tpu

    return partial(tpu.launch, interpret=platform == "cpu")


def _lower(platform: str, context: Any, *values: Any, call: _Call) -> Any:
    if platform not in ("cpu", call.platform):
        raise ValueError(
            f"implementation names a kernel for {call.platform}; got a {platform} device"
        )

    def run(counts: Array, *leaves: Array) -> list[Array]:
        inputs = call.inputs.unflatten(leaves)
        return jax.tree.leaves(_launcher(platform)(call.kernel, inputs, counts))

    # The kernels see one device's arrays, and none of the caller's settings.
    local = [jax.core.ShapedArray(x.shape, x.dtype) for x in context.avals_in]
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(run, multiple_results=True)(context.replace(avals_in=local), *values)


def _run_now(*arrays: Array, call: _Call) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_kernel_p.bind, call=call))(*arrays)


_kernel_p.def_abstract_eval(_result_types)
_kernel_p.def_impl(_run_now)
batching.primitive_batchers[_kernel_p] = _batch
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_kernel_p, partial(_lower, _platform), _platform)
