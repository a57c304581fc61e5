"""The forward and backward pass around the kernels: a call's arrays as tiles, and back again."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jaxtyping import Array, Float, Int

from gdr_jax.fast.operands import Method, Operands, Results, blank_absent, fill_absent
from gdr_jax.fast.pallas import chunk, kernels
from gdr_jax.fast.pallas.kernels import Arrays, Plan
from gdr_jax.fast.pallas.tiles import EXACT_PARTS, Stored
from gdr_jax.fast.tokens import L2_NORM_EPSILON, Tokens

PLATFORMS = {"pallas_tpu": "tpu", "pallas_gpu": "cuda"}
CHUNK_SIZES = {"pallas_tpu": 128, "pallas_gpu": 64}
PARTS = {"bfloat16": 1, "float16": 2, "float32": EXACT_PARTS}  # that hold a type exactly

# A gate is a multiple of the coarse step plus a multiple of the fine one. With 128 gates of at
# least -128, whose exp is already 0, the running sum of each term is exact in float32.
LOWEST_GATE, COARSE_STEP, FINE_STEP = -128.0, 2.0**-10, 2.0**-28


class Layout(NamedTuple):
    """Where a call's tokens are among the chunks. Each sequence starts a chunk of its own."""

    plan: Plan
    counts: Int[Array, " N"]  # the chunks of each sequence, at least one
    # With offsets: the token in each place, and the place of each token. Out of range is none.
    sources: Array | None = None
    places: Array | None = None

    def cut(self, x: Float[Array, "B T ..."]) -> Float[Array, "chunks C ..."]:
        if self.sources is None:
            x = _pad(x, 1, self.plan.size)
        else:
            x = jnp.take(x, self.sources, axis=1, fill_value=0)
        return x.reshape(-1, self.plan.size, *x.shape[2:])

    def join(self, x: Float[Array, "chunks C ..."], like: Array) -> Array:
        x = x.reshape(len(like), -1, *x.shape[2:])
        if self.places is not None:
            x = jnp.take(x, self.places, axis=1, fill_value=0)
        return x[tuple(map(slice, like.shape))].astype(like.dtype)

    def store(self, x: Float[Array, "B T H D"]) -> Stored:
        flat = jax.lax.collapse(_pad(x, 3, self.plan.size), 2)
        return _split(self.cut(flat), min(PARTS[x.dtype.name], self.plan.parts))

    def load(self, parts: Stored, like: Array) -> Array:
        x = _add_up(parts)
        return self.join(x.reshape(*x.shape[:2], like.shape[2], -1), like)

    def store_states(self, states: Float[Array, "N Hv Dk Dv"]) -> Stored:
        plan, size = self.plan, self.plan.size
        x = _pad(_pad(states, 2, size), 3, size)
        x = x.reshape(*x.shape[:2], plan.key_tiles, size, plan.strips, size)
        return _split(jax.lax.collapse(x.transpose(0, 1, 4, 2, 5, 3), 1, 4), EXACT_PARTS)

    def load_states(self, parts: Stored, like: Array) -> Array:
        plan, size = self.plan, self.plan.size
        x = _add_up(parts).reshape(*like.shape[:2], plan.strips, plan.key_tiles, size, size)
        x = x.transpose(0, 1, 3, 5, 2, 4).reshape(*like.shape[:2], plan.key_tiles * size, -1)
        return x[tuple(map(slice, like.shape))]


def _pad(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -n % multiple * (i == axis)) for i, n in enumerate(x.shape)])


def _split(x: Array, count: int) -> Stored:
    if x.dtype == jnp.bfloat16:
        return (x,)
    rest, parts = x.astype(np.float32), []
    for _ in range(count):
        part = jax.lax.reduce_precision(rest, 8, 7)  # XLA may drop a cast that is cast back.
        parts.append(part.astype(jnp.bfloat16))
        rest = rest - part
    return tuple(parts)


def _add_up(parts: Stored) -> Array:
    wide = (x.astype(np.float32) for x in reversed(parts))
    return parts[0] if len(parts) == 1 else reduce(jnp.add, wide)  # type: ignore[no-any-return]


def _layout(operands: Operands, method: Method, implementation: str) -> Layout:
    (rows, length, key_heads, key_dim), v = operands.tokens.k.shape, operands.tokens.v
    size, offsets = CHUNK_SIZES[implementation], operands.offsets
    parts = 1 if method.precision == Precision.DEFAULT else 2
    if method.precision == Precision.HIGHEST and operands.tokens.k.dtype != jnp.bfloat16:
        parts = EXACT_PARTS
    tiles = -(-key_dim // size), -(-v.shape[3] // size)
    plan = Plan(
        PLATFORMS[implementation], size, key_heads, v.shape[2], *tiles, parts, method.l2_norm
    )
    if offsets is None:
        return Layout(plan, jnp.full(rows, -(-length // size), np.int32))

    total = length // size + len(offsets) - 1  # enough for any offsets
    counts = jnp.maximum((jnp.diff(offsets) + (size - 1)) // size, 1)
    starts = jnp.cumsum(counts, dtype=np.int32) - counts
    token = jnp.arange(length, dtype=np.int32)
    sequence = jnp.searchsorted(offsets[1:-1], token, side="right")
    places = (starts * size - offsets[:-1])[sequence] + token
    places = jnp.where((token >= offsets[0]) & (token < offsets[-1]), places, total * size)
    sources = jnp.full(total * size, length, np.int32).at[places].set(token, mode="drop")
    return Layout(plan, counts.at[-1].set(total - starts[-1]), sources, places)


def _inverse_lengths(x: Array, heads: int, l2_norm: bool) -> Float[Array, "B T Hv"]:
    if not l2_norm:
        return jnp.ones((*x.shape[:2], heads), np.float32)
    squares = jnp.square(x.astype(np.float32)).sum(3)
    return jax.lax.rsqrt(squares + L2_NORM_EPSILON).repeat(heads // x.shape[2], 2)


def _vectors(layout: Layout, tokens: Tokens, scale: Array) -> Float[Array, "chunks Hv 8 C"]:
    """Those that `chunk.py` lists."""
    plan = layout.plan
    key, query = (_inverse_lengths(x, plan.heads, plan.l2_norm) for x in (tokens.k, tokens.q))
    per_token = (tokens.g, tokens.beta, key, query * scale[:, None])
    g, beta, key, query = (layout.cut(x.astype(np.float32)).mT for x in per_token)
    g = jnp.maximum(g, LOWEST_GATE)
    coarse = jnp.round(g / COARSE_STEP) * COARSE_STEP
    terms = jnp.stack([coarse, jnp.round((g - coarse) / FINE_STEP) * FINE_STEP])
    sums = jnp.matmul(terms, np.tri(plan.size, dtype=np.float32).T, precision=Precision.HIGHEST)
    from_start, to_end = (jnp.exp(x[0] + x[1]) for x in (sums, sums[..., -1:] - sums))
    whole = jnp.broadcast_to(from_start[..., -1:], g.shape)
    return jnp.stack([*sums, beta, key, query, from_start, to_end, whole], axis=2)


@jax.named_scope("gated_delta_rule_forward")
def forward_pass(
    operands: Operands, method: Method, implementation: str, save: bool
) -> tuple[Results, Arrays]:
    """The outputs and final states, and with `save` what `backward_pass` needs."""
    layout = _layout(operands, method, implementation)
    tokens = Tokens(*(blank_absent(x, operands.presence) for x in operands.tokens))
    arrays = {name: layout.store(getattr(tokens, name)) for name in "qkv"}
    arrays["vectors"] = (_vectors(layout, tokens, operands.scale),)
    arrays["first"] = layout.store_states(operands.states)
    arrays |= kernels.forward(layout.plan, arrays, layout.counts, save)
    out = fill_absent(layout.load(arrays.pop("out"), tokens.v), operands.presence)
    states = layout.load_states(arrays.pop("last"), operands.states)
    return (out, states), {name: x for name, x in arrays.items() if name not in ("v", "first")}


def _gate_gradient(d_vectors: Array, vectors: Array) -> Float[Array, "chunks Hv C"]:
    """Gives each gate the gradients of the exponents that contain it."""
    _, _, beta, key, query, from_start, to_end, whole = jnp.unstack(vectors, axis=2)
    d_spans, _, _, read, recalled, written, kept, _ = jnp.unstack(d_vectors, axis=2)
    d_edges = [from_start * (query * read - beta * key * recalled), to_end * beta * key * written]
    later = np.tri(vectors.shape[-1], dtype=np.float32)
    contains = np.concatenate([later, 1 - later])
    d_gates = jnp.matmul(jnp.concatenate(d_edges, 2), contains, precision=Precision.HIGHEST)
    return d_spans + d_gates + whole * kept.sum(2, keepdims=True)


@jax.named_scope("gated_delta_rule_backward")
def backward_pass(
    operands: Operands, saved: Arrays, d_results: Results, method: Method, implementation: str
) -> Operands:
    """The operands' gradients."""
    layout, tokens = _layout(operands, method, implementation), operands.tokens
    plan, (d_out, d_states) = layout.plan, d_results
    d_out, q = (blank_absent(x, operands.presence) for x in (d_out, tokens.q))
    arrays = saved | {"d_out": layout.store(d_out), "first": layout.store_states(d_states)}
    found = kernels.backward(plan, arrays, layout.counts)
    (d_vectors,), (vectors,) = found["d_vectors"], saved["vectors"]
    d_tokens = (
        *(layout.load(found[f"d_{name}"], getattr(tokens, name)) for name in "qkv"),
        layout.join(_gate_gradient(d_vectors, vectors).mT, tokens.g),
        layout.join(d_vectors[:, :, chunk.D_BETA].mT, tokens.beta),
    )
    # The scale is the same for all heads, so a group's first head takes the gradient of them all.
    group = plan.heads // plan.key_heads
    factors = _inverse_lengths(q, plan.key_heads, plan.l2_norm)
    terms = layout.cut(factors) * d_vectors[:, ::group, chunk.D_QUERY].mT
    d_scale = terms.reshape(len(q), -1, plan.key_heads).sum(1)
    return Operands(
        Tokens(*(fill_absent(x, operands.presence) for x in d_tokens)),
        jax.lax.collapse(_pad(d_scale[..., None], 2, group), 1),
        layout.load_states(found["last"], operands.states),
    )
