"""The layer's arithmetic as pure functions: its cache, its convolution, its rule and its norm."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float, Int

from gdr_jax.exact import reference
from gdr_jax.fast.checks import float_array
from gdr_jax.fast.chunked import Options, run_chunked
from gdr_jax.fast.devices import (
    AxisName,
    continues_document,
    from_last_device,
    on_each_share,
    pass_along,
)
from gdr_jax.fast.operands import Method, Operands, Results
from gdr_jax.fast.packing import documents_from_ids, latest
from gdr_jax.fast.recurrent import run_recurrent
from gdr_jax.fast.sharding import run_on_devices
from gdr_jax.fast.tokens import Tokens, keep, normalize_and_scale
from gdr_jax.nnx.config import Config
from npu_model.numerics import Arithmetic


class Cache(NamedTuple):
    """The convolution's last inputs, oldest first, and the rule's state. All are float32 or wider.

    `state.mT` is the [Dv, Dk] form that Ascend kernels keep.
    """

    q: Float[Array, "B taps-1 H Dk"]
    k: Float[Array, "B taps-1 H Dk"]
    v: Float[Array, "B taps-1 Hv Dv"]
    state: Float[Array, "B Hv Dk Dv"]


def _shapes(config: Config, rows: int) -> list[tuple[int, ...]]:
    kept, heads = config.linear_conv_kernel_dim - 1, config.linear_num_value_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    keys = (rows, kept, config.linear_num_key_heads, key_dim)
    return [keys, keys, (rows, kept, heads, value_dim), (rows, heads, key_dim, value_dim)]


def working_type(dtype: Any) -> type[np.floating]:
    """The type of the cache and of all arithmetic between the projections."""
    return np.float64 if dtype == np.float64 else np.float32


def empty_cache(config: Config, rows: int, dtype: Any) -> Cache:
    return Cache(*(jnp.zeros(shape, working_type(dtype)) for shape in _shapes(config, rows)))


def check_cache(cache: Any, config: Config, rows: int) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a Cache from init_cache; got {type(cache).__name__}")
    for name, part, shape in zip(Cache._fields, cache, _shapes(config, rows), strict=True):
        if float_array(f"cache.{name}", part).shape != shape:
            raise ValueError(
                f"cache.{name} must have shape {list(shape)} for this layer and B={rows}; "
                f"got {list(part.shape)}"
            )


History = Float[Array, "B taps-1 H D"]
# For each token and then for the one to come, the rows 1, 2, ... tokens back. Rows count through
# the history and then the input, and -1 is before the document's start.
Sources = Int[Array, "B T+1 taps-1"]


def _find_sources(segment_ids: Int[Array, "B T"], kept: int) -> Sources:
    live, restarts = documents_from_ids(segment_ids)
    live = jnp.pad(live, ((0, 0), (kept, 0)), constant_values=True)
    previous = jnp.pad(latest(live), ((0, 0), (1, 0)), constant_values=-1)
    previous = jnp.where(jnp.pad(restarts, ((0, 0), (kept, 1))), -1, previous)
    sources = [previous[:, kept:]]
    while len(sources) < kept:
        # Row 0 has -1 before it, so a chain that has ended stays ended.
        sources.append(jnp.take_along_axis(previous, jnp.maximum(sources[-1], 0), axis=1))
    return jnp.stack(sources, axis=-1)


def _take(x: Float[Array, "B R H D"], rows: Int[Array, "B N"]) -> Float[Array, "B N H D"]:
    """Zeros for rows that `x` does not have."""
    taken = jax.vmap(lambda x, rows: jnp.take(x, rows, axis=0, mode="clip"))(x, rows)
    return keep((rows >= 0) & (rows < x.shape[1]), taken)


def _pass_history(
    u: Array, history: History, segment_ids: Array, sources: Sources, axis: AxisName
) -> tuple[History, History]:
    """The history that enters this device's tokens, and the one that leaves the last device."""
    continues, last_rows = continues_document(segment_ids, axis), sources[:, -1, ::-1]
    own = _take(u, last_rows - history.shape[1])

    def advance(entering: History) -> History:
        return own + _take(keep(continues, entering), last_rows)

    entering = pass_along(advance, history, axis)
    return keep(continues, entering), from_last_device(advance(entering), axis)


@jax.named_scope("short_convolution")
def convolve(
    u: Float[Array, "B T H*D"],
    weights: Float[Array, "taps H*D"],
    history: History,
    segment_ids: Int[Array, "B T"] | None,
    sequence_axis: AxisName | None,
) -> tuple[Float[Array, "B T H D"], History]:
    """`silu(sum over j of weights[-1 - j] * u[t - j])`, and the history for the next call.

    It skips padding and never looks into another document. The work is done in the history's
    type, and the result has u's.
    """
    (rows, length), kept = u.shape[:2], history.shape[1]
    wide, following = u.astype(history.dtype).reshape(rows, length, *history.shape[2:]), None
    if not kept or (segment_ids is None and sequence_axis is None):
        joined = jnp.concatenate([history, wide], axis=1)
        earlier = [joined[:, kept - back :][:, :length] for back in range(1, kept + 1)]
        following = joined[:, length:] if kept else history
    else:
        ids = jnp.ones((rows, length), np.int32) if segment_ids is None else segment_ids
        sources = _find_sources(ids, kept)
        if sequence_axis is not None:
            history, following = _pass_history(wide, history, ids, sources, sequence_axis)
        joined = jnp.concatenate([history, wide], axis=1)
        earlier = [_take(joined, sources[:, :-1, tap]) for tap in range(kept)]
        if following is None:
            following = _take(joined, sources[:, -1, ::-1])
    taps = weights.astype(history.dtype).reshape(-1, 1, 1, *history.shape[2:])[::-1]
    total = reduce(jnp.add, (taps[back] * x for back, x in enumerate([wide, *earlier])))
    return jax.nn.silu(total).astype(u.dtype), following


Layout = tuple[tuple[int, ...], ...]  # segment ids that can be a static argument


def static_layout(segment_ids: Any) -> Layout:
    """The kernel treats a document's tail in another way, so lengths decide what is compiled."""
    if isinstance(segment_ids, jax.core.Tracer):
        raise TypeError(
            "with an arithmetic, segment_ids and mask must be known when tracing; got a traced "
            "array (close over a NumPy array, or pass nested tuples as a static argument)"
        )
    return tuple(map(tuple, np.asarray(segment_ids).tolist()))


def _document_lengths(ids: npt.NDArray[np.integer]) -> list[int]:
    live = ids[ids != 0]
    starts = np.flatnonzero(live[1:] != live[:-1]) + 1
    return [len(document) for document in np.split(live, starts) if len(document)]


def rounded_rule(
    tokens: Tokens,
    states: Float[Array, "B Hv Dk Dv"],
    layout: Layout | None,
    arithmetic: Arithmetic,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "B Hv Dk Dv"]]:
    """The rule as the 310P's kernel rounds it. Each document is a sequence of its own."""
    rows, length = tokens.v.shape[:2]
    ids = np.ones((rows, length), np.int32) if layout is None else np.array(layout)
    lengths = [_document_lengths(row) for row in ids]
    counts, live = np.array([len(row) for row in lengths]), np.flatnonzero(ids)
    if not live.size:
        return jnp.zeros_like(tokens.v), states
    used = np.flatnonzero(counts)
    ends = np.cumsum(counts)[used]

    # In fp32, so that the gradients are not rounded to 16 bits.
    packed = Tokens(*(x.reshape(-1, *x.shape[2:])[live].astype(states.dtype) for x in tokens))
    q, k, v, g, beta = normalize_and_scale(packed, jnp.ones((1, 1), states.dtype), l2_norm=True)
    initial = jnp.zeros((ends[-1], *states.mT.shape[1:]), states.dtype)
    out, final = reference(
        q,
        k,
        v,
        beta=beta,
        g=g,
        initial_state=initial.at[ends - counts[used]].set(states[used].mT),
        actual_seq_lengths=[size for row in lengths for size in row],
        scale=q.shape[-1] ** -0.5,
        arithmetic=arithmetic,
    )
    position = np.maximum(np.cumsum(ids != 0) - 1, 0).reshape(rows, length)
    out = keep(jnp.asarray(ids != 0), out[position]).astype(states.dtype)
    return out, states.at[used].set(final[ends - 1].mT.astype(states.dtype))


class Weights(NamedTuple):
    """The parameters. Channels are head by head, and the last tap is the current token's."""

    q_kernel: Float[Array, "hidden H*Dk"]
    k_kernel: Float[Array, "hidden H*Dk"]
    v_kernel: Float[Array, "hidden Hv*Dv"]
    z_kernel: Float[Array, "hidden Hv*Dv"]
    a_kernel: Float[Array, "hidden Hv"]
    b_kernel: Float[Array, "hidden Hv"]
    q_conv: Float[Array, "taps H*Dk"]
    k_conv: Float[Array, "taps H*Dk"]
    v_conv: Float[Array, "taps Hv*Dv"]
    A_log: Float[Array, " Hv"]
    dt_bias: Float[Array, " Hv"]
    norm_scale: Float[Array, " Dv"]
    out_kernel: Float[Array, "Hv*Dv hidden"]


class Settings(NamedTuple):
    """What is fixed when a call is compiled."""

    config: Config
    precision: jax.lax.Precision
    arithmetic: Arithmetic | None
    implementation: str | None
    sequence_axis: AxisName | None


def log_decay(a: Array, a_log: Array, dt_bias: Array) -> Array:
    """`g = -exp(A_log) softplus(a + dt_bias)`, in a's type."""
    a_log, dt_bias = (x.astype(a.dtype)[None, None] for x in (a_log, dt_bias))
    return -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias)


def _gated_norm(out: Array, z: Array, scale: Array, epsilon: float) -> Array:
    unit = out * jax.lax.rsqrt(jnp.mean(out * out, axis=-1, keepdims=True) + epsilon)
    return scale[None, None, None] * unit * jax.nn.silu(z)


def _fast_rule(
    tokens: Tokens,
    states: Array,
    segment_ids: Array | None,
    settings: Settings,
    sequence_axis: AxisName | None,
) -> Results:
    scale = jnp.asarray(tokens.q.shape[-1] ** -0.5, states.dtype)
    options = Options(Method(True, settings.precision), None, True, settings.implementation)
    run = partial(run_chunked, options=options)
    if tokens.v.shape[1] == 1:
        run = partial(run_recurrent, l2_norm=True)
    return run_on_devices(run, Operands(tokens, scale, states), segment_ids, sequence_axis)


def _mix(
    settings: Settings,
    layout: Layout | None,
    projected: list[Array],
    convolutions: list[Array],
    gate_weights: tuple[Array, Array],
    norm_scale: Array,
    cache: Cache,
    segment_ids: Array | None,
    sequence_axis: AxisName | None,
) -> tuple[Float[Array, "B T Hv*Dv"], Cache]:
    """All that lies between the projections. It works on any share of the heads."""
    (q, past_q), (k, past_k), (v, past_v) = (
        convolve(u, taps, history, segment_ids, sequence_axis)
        for u, taps, history in zip(projected[:3], convolutions, cache[:3], strict=True)
    )
    wide = cache.state.dtype
    z, a, b = projected[3].astype(wide), *projected[4:]
    tokens = Tokens(q, k, v, log_decay(a, *gate_weights), jax.nn.sigmoid(b))
    if settings.arithmetic is None:
        out, state = _fast_rule(tokens, cache.state, segment_ids, settings, sequence_axis)
    elif sequence_axis is not None or (layout is not None and len(layout) != len(v)):
        raise ValueError("a layer with an arithmetic can shard heads and unpacked rows, no more")
    else:
        out, state = rounded_rule(tokens, cache.state, layout, settings.arithmetic)
    epsilon = settings.config.rms_norm_eps
    out = _gated_norm(out.astype(wide), z.reshape(out.shape), norm_scale.astype(wide), epsilon)
    return out.astype(v.dtype).reshape(z.shape), Cache(past_q, past_k, past_v, state)


@partial(jax.jit, static_argnames=("settings", "layout"))
@jax.named_scope("gated_delta_net")
def _apply(
    weights: Weights,
    x: Array,
    cache: Cache,
    segment_ids: Array | None,
    settings: Settings,
    layout: Layout | None,
) -> tuple[Array, Cache]:
    project = partial(jnp.matmul, precision=settings.precision)
    if segment_ids is not None:
        x = keep(segment_ids.astype(bool), x)
    wide = working_type(x.dtype)
    # The gates a and b are few, and an error in a decay compounds: they are not narrowed.
    projected = [
        project(x, kernel.astype(x.dtype), preferred_element_type=dtype)
        for kernel, dtype in zip(weights[:6], [x.dtype] * 4 + [wide] * 2, strict=True)
    ]
    cache = Cache(*(part.astype(wide) for part in cache))
    cache_letters = Cache("B.H", "B.H", "B.H", "BH")  # type: ignore[arg-type]
    out, cache = on_each_share(
        partial(_mix, settings, layout),
        (projected, list(weights[6:9]), weights[9:11], weights.norm_scale, cache, segment_ids),
        ("BTH", ".H", "H", "", cache_letters, "BT"),
        ("BTH", cache_letters),
        like=projected[2],
        sequence_axis=settings.sequence_axis,
        check_vma=settings.arithmetic is None,  # the reference starts its sums from plain zeros
    )
    # With explicitly sharded heads, JAX must be told where their sum goes.
    sharding = jax.typeof(out).sharding
    summed = sharding.update(spec=sharding.spec[:2]) if sharding.spec[2] else None
    return project(out, weights.out_kernel.astype(x.dtype), out_sharding=summed), cache


def apply_layer(
    weights: Weights, x: Array, cache: Cache, segment_ids: Any, settings: Settings
) -> tuple[Array, Cache]:
    """The outputs, in x's type, and the cache after them."""
    layout = None
    if settings.arithmetic is not None and segment_ids is not None:
        layout = static_layout(segment_ids)
    if not x.size:
        return x, cache
    results: tuple[Array, Cache] = _apply(weights, x, cache, segment_ids, settings, layout)
    return results
