"""The layer's arithmetic as pure functions: its projections, its gates, its rule and its norm."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gdr_jax.fast.calls import chunk_gated_delta_rule, recurrent_gated_delta_rule
from gdr_jax.fast.devices import AxisName, on_each_share
from gdr_jax.fast.gates import LARGEST_EXPONENT, log_decay
from gdr_jax.fast.packing import ids_from_offsets
from gdr_jax.fast.tokens import Tokens, keep, normalize_and_scale
from gdr_jax.nnx.cache import Cache
from gdr_jax.nnx.config import Config
from gdr_jax.nnx.convolution import Packing, convolve
from gdr_jax.nnx.rounded import Layout, rounded_rule
from gdr_jax.nnx.scaled import (
    Scaled,
    add,
    as_scaled,
    magnitude,
    rescale,
    silu,
    times_power_of_two,
    with_exponent,
)
from npu_model.numerics import Arithmetic

# A vector that is about to be normalised is scaled down to this many bits. There the norm's epsilon
# has long ceased to count, and neither the squares nor the norm's slope leave float32's range.
NORMALISED_BITS = 24
# v and the state stay this many bits below overflow, which leaves room for the rule's sums.
RULE_HEADROOM_BITS = 32

Weights = Mapping[str, Array]
Adapters = Mapping[str, tuple[Array, Array]]  # for a kernel, two factors whose product adds to it


class Settings(NamedTuple):
    """What is fixed when a call is compiled."""

    config: Config
    dtype: np.dtype[Any]
    precision: jax.lax.Precision
    arithmetic: Arithmetic | None
    implementation: str | None
    chunk_size: int | None
    sequence_axis: AxisName | None
    all_states: bool
    intermediates: bool
    layout: Layout | None

    @property
    def wide(self) -> type[np.floating]:
        return working_type(self.dtype)

    @property
    def narrow(self) -> Any:
        """The type of the projections and the rule's inputs. float16 has too little range."""
        return np.float32 if self.dtype == np.float16 else self.dtype


def working_type(dtype: Any) -> type[np.floating]:
    """The type of all arithmetic between the projections."""
    return np.float64 if dtype == np.float64 else np.float32


def _narrowed(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`. The very largest float32 values would round to infinity in bfloat16."""
    if x.dtype != np.float32 or dtype != jnp.bfloat16:
        return x.astype(dtype)
    largest = float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x).astype(dtype)


def _multiply(x: Scaled, kernel: Array, settings: Settings, dtype: Any, by_head: bool) -> Scaled:
    """`x kernel`, rounded to `dtype`. With x scaled to a sum below 1/2, any kernel is safe."""
    x = rescale(x, -1 - math.ceil(math.log2(len(kernel))))
    # With explicitly sharded operands, JAX must be told where a sum across devices goes.
    rows, columns = jax.typeof(x.mantissa).sharding, jax.typeof(kernel).sharding
    sharding = None
    if any(rows.spec) or any(columns.spec):
        spec = jax.P(*rows.spec[:2], columns.spec[1] if by_head else None)  # type: ignore[no-untyped-call]
        sharding = (rows if any(rows.spec) else columns).update(spec=spec)
    product = jnp.matmul(
        x.mantissa.astype(settings.narrow),
        _narrowed(kernel, settings.narrow),
        precision=settings.precision,
        preferred_element_type=dtype,
        out_sharding=sharding,
    )
    return Scaled(product.astype(settings.wide), x.exponent)


def _project(
    x: Scaled, name: str, weights: Weights, adapters: Adapters, settings: Settings
) -> Scaled:
    """One of q, k, v, z, a, b and out, with any low-rank factor, adapter and bias that it has."""
    # An error in a decay compounds, so the gates a and b are not narrowed.
    dtype = settings.wide if name in ("a", "b") else settings.narrow
    for stage in (f"{name}_down", f"{name}_kernel"):
        if stage in weights:
            multiply = partial(_multiply, settings=settings, dtype=dtype, by_head=name != "out")
            product = multiply(x, weights[stage])
            if stage in adapters:
                first, second = adapters[stage]
                product = add(product, multiply(multiply(x, first), second))
            x = product
    if (bias := weights.get(f"{name}_bias")) is not None:
        x = add(x, as_scaled(bias.astype(settings.wide)[None, None]))
    return x


def _decay(a: Array, a_log: Array, dt_bias: Array, config: Config) -> Array:
    if config.per_channel_decay:
        a = a.reshape(*a.shape[:2], len(a_log), config.linear_key_head_dim)
    dt_bias = dt_bias.astype(a.dtype).reshape(a.shape[2:])
    if config.decay_lower_bound is None:
        return log_decay(a, a_log, dt_bias)
    largest = float(jnp.finfo(a.dtype).max)  # type: ignore[no-untyped-call]
    rate = jnp.exp(jnp.minimum(a_log.astype(a.dtype), LARGEST_EXPONENT))
    rate = jnp.expand_dims(rate, (0, 1, *range(3, a.ndim)))
    step = jnp.clip(a + dt_bias[None, None], -largest, largest)
    return config.decay_lower_bound * jax.nn.sigmoid(rate * step)


def _rule(tokens: Tokens, states: Array, packing: Packing, settings: Settings) -> tuple[Array, Any]:
    ids, offsets, axis = packing
    if settings.all_states and axis is not None:
        raise ValueError("output_all_states cannot be used when T is sharded; shard rows or heads")
    if settings.arithmetic is not None:
        if axis is not None or (settings.layout and len(settings.layout) != len(tokens.v)):
            raise ValueError(
                "a layer with an arithmetic can shard heads and unpacked rows, no more"
            )
        return rounded_rule(tokens, states, settings.layout, settings.arithmetic)
    if settings.all_states or (tokens.v.shape[1] == 1 and axis is None):
        run = partial(recurrent_gated_delta_rule, output_all_states=settings.all_states)
    else:
        run = partial(
            chunk_gated_delta_rule,
            chunk_size=settings.chunk_size,
            sequence_axis=axis,
            implementation=settings.implementation,
        )
    return run(
        *tokens[:3],
        g=tokens.g,
        beta=tokens.beta,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=offsets,
        segment_ids=ids,
        precision=settings.precision,
    )


def _rule_exponent(v: Scaled, states: Array, axis: AxisName | None) -> Array:
    """[B, 1, Hv, 1]. The rule is linear in v and the state, so one factor can scale them both."""
    of_values = magnitude(v).max(1, keepdims=True)
    if axis is not None:
        of_values = jax.lax.pmax(of_values, axis)  # type: ignore[no-untyped-call]
    of_states = magnitude(as_scaled(states), (-2, -1)).swapaxes(1, 2)
    if of_states.shape[0] != of_values.shape[0]:  # sequences that share one row
        of_states = of_states.max(0, keepdims=True)
    room = np.finfo(states.dtype).maxexp - RULE_HEADROOM_BITS
    return jnp.maximum(jnp.maximum(of_values, of_states) - room, 0)


def _rms_norm(x: Scaled, epsilon: float) -> Array:
    bounded = rescale(x, NORMALISED_BITS).mantissa
    epsilon = max(epsilon, float(np.finfo(bounded.dtype).tiny))
    return bounded * jax.lax.rsqrt(jnp.mean(bounded * bounded, -1, keepdims=True) + epsilon)


def _mix(
    settings: Settings,
    projected: Mapping[str, Scaled],
    convolutions: Weights,
    vectors: Weights,
    norm_scale: Array,
    cache: Cache,
    segment_ids: Array | None,
    offsets: Array | None,
    sequence_axis: AxisName | None,
) -> tuple[Float[Array, "B T Hv*Dv"], Cache, Tokens | None]:
    """From the projections to the normalised output. It works on any share of the heads."""
    config, packing = settings.config, Packing(segment_ids, offsets, sequence_axis)

    def activate(name: str, history: Array) -> tuple[Scaled, Array]:
        flat, exponent = projected[name]
        u = Scaled(flat.reshape(*flat.shape[:2], *history.shape[2:]), exponent[..., None])
        taps = convolutions.get(f"{name}_conv", jnp.ones((1, flat.shape[2]), flat.dtype))
        bias = vectors.get(f"{name}_conv_bias")
        total, history = convolve(u, taps, bias, history, packing, settings.all_states)
        return silu(total), history

    (q, past_q), (k, past_k), (v, past_v) = map(activate, "qkv", cache[:3])
    exponent = _rule_exponent(v, cache.state, sequence_axis)
    scaled = rescale(q, NORMALISED_BITS), rescale(k, NORMALISED_BITS), with_exponent(v, exponent)
    queries, keys, values = (x.mantissa.astype(settings.narrow) for x in scaled)
    g = _decay(projected["a"].value(), vectors["A_log"], vectors["dt_bias"], config)
    beta = (2 if config.linear_allow_neg_eigval else 1) * jax.nn.sigmoid(projected["b"].value())
    tokens = Tokens(queries, keys, values, g, beta)

    of_state = exponent.swapaxes(1, 2)
    out, state = _rule(tokens, times_power_of_two(cache.state, -of_state), packing, settings)
    state = times_power_of_two(state, of_state[:, None] if settings.all_states else of_state)
    out = _rms_norm(Scaled(out.astype(settings.wide), exponent), config.rms_norm_eps)
    out = (out * norm_scale[None, None, None]).reshape(*out.shape[:2], -1)

    seen = None
    if settings.intermediates:
        wide = Tokens(*(x.astype(settings.wide) for x in tokens))
        seen = normalize_and_scale(wide, jnp.ones((1, 1, 1), settings.wide), l2_norm=True)
        seen = seen._replace(v=times_power_of_two(wide.v, exponent))
    return out, Cache(past_q, past_k, past_v, state), seen


def _mix_on_devices(
    projected: Mapping[str, Scaled],
    weights: Weights,
    norm_scale: Array,
    cache: Cache,
    segment_ids: Array | None,
    offsets: Array | None,
    settings: Settings,
) -> tuple[Array, Cache, Tokens | None]:
    convolutions = {name: x for name, x in weights.items() if name.endswith("_conv")}
    vectors = {
        name: x for name, x in weights.items() if name.endswith(("_conv_bias", "A_log", "dt_bias"))
    }
    cache_letters = Cache("B.H", "B.H", "B.H", "BH")  # type: ignore[arg-type]
    every_cache = Cache("B..H", "B..H", "B..H", "B.H")  # type: ignore[arg-type]
    projected_letters = dict.fromkeys(projected, Scaled("BTH", "BT"))  # type: ignore[arg-type]
    return on_each_share(
        partial(_mix, settings),
        (projected, convolutions, vectors, norm_scale, cache, segment_ids, offsets),
        (projected_letters, ".H", "H", "", cache_letters, "BT", ""),
        ("BTH", every_cache if settings.all_states else cache_letters, "BTH"),
        like=projected["v"].mantissa,
        sequence_axis=settings.sequence_axis,
        check_vma=settings.arithmetic is None,  # the reference starts its sums from plain zeros
    )


@partial(jax.jit, static_argnames="settings")
@jax.named_scope("gated_delta_net")
def apply_layer(
    weights: Weights,
    adapters: Adapters,
    x: Array,
    cache: Cache,
    segment_ids: Array | None,
    offsets: Array | None,
    settings: Settings,
) -> tuple[Array, Cache, Tokens | None]:
    """For at least one token: the outputs, the cache after them, and the rule's inputs if asked."""
    config, wide = settings.config, settings.wide
    # XLA would take seconds to fold the search for the largest value of a constant, such as zeros.
    x, state = jax.lax.optimization_barrier((x, cache.state))  # type: ignore[no-untyped-call]
    cache = cache._replace(state=state)
    ids = segment_ids if offsets is None else ids_from_offsets(offsets, x.shape[1])
    inputs = as_scaled((x if ids is None else keep(ids.astype(bool), x)).astype(wide))
    project = partial(_project, weights=weights, adapters=adapters, settings=settings)

    # A normalised entry can reach sqrt(Dv). With this scale it stays below 1, so any gate is safe.
    bits = -1 - math.ceil(math.log2(config.linear_value_head_dim) / 2)
    scale = rescale(as_scaled(weights["norm_scale"].astype(wide)), bits)
    normalised, following, seen = _mix_on_devices(
        {name: project(inputs, name) for name in "qkvab"},
        weights,
        scale.mantissa,
        Cache(*(part.astype(wide) for part in cache)),
        segment_ids,
        offsets,
        settings,
    )
    out = Scaled(normalised, scale.exponent[None, None])
    if config.use_gate:
        z = project(inputs, "z")
        gate = (
            silu(z) if config.output_gate_type == "silu" else as_scaled(jax.nn.sigmoid(z.value()))
        )
        out = Scaled(out.mantissa * gate.mantissa, out.exponent + gate.exponent)
    kept = (
        new.astype(old.dtype) if old.dtype.itemsize == 2 else new
        for new, old in zip(following, cache, strict=True)
    )
    return project(out, "out").value().astype(settings.dtype), Cache(*kept), seen
