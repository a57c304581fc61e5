"""The layer's arithmetic, as pure functions."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gdr_jax.fast.chunked import Options, run_chunked
from gdr_jax.fast.devices import AxisName, on_each_share
from gdr_jax.fast.operands import Method, Operands, Results
from gdr_jax.fast.recurrent import run_recurrent
from gdr_jax.fast.sharding import run_on_devices
from gdr_jax.fast.tokens import Tokens, keep
from gdr_jax.nnx.cache import Cache, working_type
from gdr_jax.nnx.config import Config
from gdr_jax.nnx.convolution import convolve
from gdr_jax.nnx.rounded import Layout, rounded_rule, static_layout
from npu_model.numerics import Arithmetic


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
    sequence_axis: str | None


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
    precision: jax.lax.Precision,
    sequence_axis: AxisName | None,
) -> Results:
    scale = jnp.asarray(tokens.q.shape[-1] ** -0.5, states.dtype)
    run = partial(run_chunked, options=Options(Method(True, precision), None, custom_vjp=True))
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
        out, state = _fast_rule(tokens, cache.state, segment_ids, settings.precision, sequence_axis)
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
