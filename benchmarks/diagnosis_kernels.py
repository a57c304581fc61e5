"""Plain functions, each with a NumPy kernel that can be built rightly or with a planted bug.

Nothing here uses the library. A function's `up` widens to float32, or else does nothing, so that
it is written in its inputs' 16-bit type. A kernel's `o` is its arithmetic, and `o.has(name)` says
whether to take that variant or bug.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special


@dataclasses.dataclass(frozen=True)
class Build:
    """One way to build a kernel: `name` is a variant or a bug, `steps` the intermediates' type."""

    name: str = "plain"
    steps: type = np.float32
    wide: type = np.float32

    def has(self, name):
        return self.name == name

    def pick(self, usual, **others):
        return others.get(self.name, usual)

    def r(self, x):
        return np.asarray(x).astype(self.steps).astype(self.wide)

    def sum(self, x):
        if self.has("serial sums"):
            return np.cumsum(x, -1)[..., -1:]
        if self.has("reversed sums"):
            return np.cumsum(x[..., ::-1], -1)[..., -1:]
        if self.has("sums in lanes") and x.shape[-1] % 8 == 0:
            x = np.cumsum(x.reshape(*x.shape[:-1], -1, 8), -2)[..., -1, :]
        return x.sum(-1, keepdims=True)

    def dot(self, a, b):
        if self.name not in ("serial sums", "reversed sums", "sums in lanes"):
            return self.r(a @ b)
        step = 16 if self.has("sums in lanes") else 1
        starts = range(0, a.shape[-1], step)[:: -1 if self.has("reversed sums") else 1]
        return self.r(sum(a[..., k : k + step] @ b[..., k : k + step, :] for k in starts))

    def div(self, a, b):
        b = np.asarray(b, self.wide)
        return self.r(a * self.r(1 / b) if self.has("reciprocal") else a / b)

    def exp(self, x):
        if self.has("exp by exp2"):
            return self.r(np.exp2(x * self.wide(np.log2(np.e))))
        y = np.exp(x)
        return self.r(np.nextafter(y, np.inf * np.ones_like(y)) if self.has("exp an ulp up") else y)


@dataclasses.dataclass(frozen=True)
class Subject:
    function: Callable
    inputs: Callable
    kernel: Callable
    bugs: str
    variants: str = ""


def _normal(rng, *shape, scale=1.0, mean=0.0):
    return mean + scale * rng.standard_normal(shape)


# The functions on which the method was developed.


def quantise(up, x, smooth):
    y = up(x) * up(smooth)
    scale = jnp.abs(y).max(-1, keepdims=True) / 127
    return jnp.clip(jnp.round(y / scale), -127, 127).astype(jnp.int8), scale.astype(jnp.float32)


def quantise_kernel(o, x, smooth):
    y = o.r(x * o.pick(smooth, smooth_shifted=np.roll(smooth, 1)))
    seen = o.pick(abs(y), max_without_abs=y, max_misses_tail=abs(y[:, :-32]))
    peak = seen.max(o.pick(-1, one_scale_for_all=None), keepdims=True) + 0 * y[:, :1]
    scale = o.div(peak, o.pick(127, scale_128=128, scale_127_5=127.5))
    q = o.div(y, o.pick(scale, stale_scale=np.roll(scale, 1, 0)))
    q = o.pick(q, times_127_over_peak=o.r(y * o.div(127, peak)), zero_point_1=q + 1)
    q = o.pick(np.rint(q), truncated=np.trunc(q), floored=np.floor(q))
    top = o.pick(127, clipped_at_100=100)
    return np.clip(q, -top, top).astype(np.int8), scale


def rope(up, x, cos, sin):
    a, b = jnp.split(up(x), 2, axis=-1)
    return (up(x) * up(cos) + jnp.concatenate([-b, a], -1) * up(sin)).astype(x.dtype)


def rope_kernel(o, x, cos, sin):
    a, b = np.split(x, 2, -1)
    pairs = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    turned = o.pick(
        np.concatenate([-b, a], -1), interleaved=pairs, no_sign=np.concatenate([b, a], -1)
    )
    if o.has("position_off_by_one"):
        cos, sin = np.roll(cos, 1, 0), np.roll(sin, 1, 0)
    if o.has("positions_restart_in_tile"):
        cos, sin = (t[np.arange(len(t)) % 32] for t in (cos, sin))
    cos, sin = o.pick((cos, sin), swapped=(sin, cos), backwards=(cos, -sin))
    y = o.r(x * cos) + o.r(turned * sin)
    if o.has("last_pairs_not_turned"):
        y[..., -8:] = x[..., -8:]
    return y


def rope_inputs(rng):
    angles = np.tile(np.arange(50)[:, None, None] * 1e4 ** -np.linspace(0, 1, 32), 2)
    return {"x": _normal(rng, 2, 50, 3, 64), "cos": np.cos(angles), "sin": np.sin(angles)}


def attention(up, q, k, v):
    scores = up(q) @ up(k).mT * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return (jax.nn.softmax(scores) @ up(v)).astype(q.dtype)


def attention_kernel(o, q, k, v):
    tokens, depth = q.shape[-2:]
    scale = o.pick(depth**-0.5, no_scale=1, scale_of_padded_depth=(depth + 8) ** -0.5)
    k = o.pick(k, keys_of_next_head=np.roll(k, 1, 1))
    s = o.dot(o.r(q * scale), k.mT) if o.has("scaled_first") else o.r(o.dot(q, k.mT) * scale)
    seen = np.tri(tokens, k=o.pick(0, sees_one_ahead=1, no_mask=tokens), dtype=bool)
    seen[:, tokens // 16 * 16 :] &= not o.has("last_keys_dropped")
    s = np.where(seen, s, o.pick(-np.inf, masked_with_zero=0, finite_mask=-3e4))
    if o.name not in ("online", "output_not_rescaled", "sum_not_rescaled"):
        e = o.exp(o.r(s - s.max(-1, keepdims=True)))
        return o.dot(o.div(e, o.r(o.sum(e))), v)
    peak, total, out = np.full_like(q[..., :1], -np.inf), 0, 0
    for at in range(0, tokens, 32):
        new = np.maximum(peak, s[..., at : at + 32].max(-1, keepdims=True))
        e, decay, peak = o.exp(s[..., at : at + 32] - new), np.exp(peak - new), new
        total = total * o.pick(decay, sum_not_rescaled=1) + o.sum(e)
        out = out * o.pick(decay, output_not_rescaled=1) + e @ v[..., at : at + 32, :]
    return out / total


def layer_norm(up, x, gamma, beta):
    mean, variance = up(x).mean(-1, keepdims=True), up(x).var(-1, keepdims=True)
    return ((up(x) - mean) * jax.lax.rsqrt(variance + 1e-5) * gamma + beta).astype(x.dtype)


def layer_norm_kernel(o, x, gamma, beta):
    n = x.shape[-1]
    mean = o.div(o.sum(o.pick(x, mean_misses_tail=x[..., :-8])), n)
    centred = o.r(x - o.pick(mean, stale_mean=np.roll(mean, 1, 1)))
    variance = o.div(
        o.sum(o.pick(centred, not_centred=x) ** 2), o.pick(n, n_minus_1=n - 1, padded_n=n + 8)
    )
    variance = o.pick(variance, one_pass=o.r(o.sum(x * x) / n - (o.sum(x) / n) ** 2))
    root = o.pick(
        np.sqrt(o.r(variance + o.pick(1e-5, large_epsilon=1e-3))),
        epsilon_outside=np.sqrt(variance) + 1e-5,
    )
    return o.r(o.div(centred, o.r(root)) * gamma) + o.pick(beta, no_beta=0)


def gelu(up, x):
    return jax.nn.gelu(up(x), approximate=False).astype(x.dtype)


def gelu_kernel(o, x):
    cubic = np.tanh(0.7978845608 * (x + 0.044715 * x**3))
    erf = o.r(special.erf(o.r(x * o.pick(0.5**0.5, no_root_2=1, constant_0_7=0.7))))
    erf = o.pick(
        erf,
        tanh_form=cubic,
        sigmoid_form=np.tanh(0.851 * x),
        clamped_at_2=erf * (abs(x) < 2) + np.sign(x) * (abs(x) >= 2),
    )
    return o.r(0.5 * x) * o.r(1 + erf)


def route(up, logits):
    weights, experts = jax.lax.top_k(jax.nn.softmax(up(logits)), 4)
    return (weights / weights.sum(-1, keepdims=True)).astype(logits.dtype), experts


def route_kernel(o, logits):
    e = o.exp(o.r(logits - logits.max(-1, keepdims=True)))
    p = o.div(e, o.r(o.sum(e)))
    keys = o.pick(p, last_experts_unseen=p[:, :-4], chosen_by_logit=logits)
    order = np.argsort(-keys, -1, kind="stable")
    order = o.pick(order, last_tie_first=np.argsort(keys, -1, kind="stable")[:, ::-1])
    experts = o.pick(
        order[:, :4], ascending=order[:, 3::-1], fifth_for_fourth=order[:, [0, 1, 2, 4]]
    )
    weights = np.take_along_axis(p, experts, -1)
    weights = o.pick(o.div(weights, o.r(o.sum(weights))), not_renormalised=weights)
    return weights, o.pick(experts, index_within_tile=experts % 32).astype(np.int32)


def cumsum(up, x, keep):
    return jnp.cumsum(jnp.where(keep > 0, up(x), 0), -1).astype(x.dtype)


def cumsum_kernel(o, x, keep):
    x = np.where(keep > o.pick(0, mask_ignored=-1), x, 0)
    if o.has("doubling"):
        for shift in 2 ** np.arange(10):
            x[:, shift:] = o.r(x[:, shift:] + x[:, :-shift])
        return x
    tiles = o.r(np.cumsum(x.reshape(len(x), -1, 64), -1))
    ends = tiles[..., o.pick(-1, carry_one_short=-2), None]
    carry = o.pick(
        np.cumsum(ends, 1) - ends,
        carry_lost=0,
        carry_of_one_tile=np.roll(ends, 1, 1) * (np.arange(ends.shape[1])[:, None] > 0),
    )
    y = o.pick((tiles + carry).reshape(x.shape), serial=np.cumsum(x, -1))
    return o.pick(y, exclusive=y - x)


DEVELOPED_ON = {
    "int8 quantisation": Subject(
        quantise,
        lambda rng: {"x": _normal(rng, 48, 416), "smooth": rng.uniform(0.5, 2, 416)},
        quantise_kernel,
        "smooth_shifted max_without_abs max_misses_tail one_scale_for_all scale_128 scale_127_5 "
        "stale_scale zero_point_1 truncated floored clipped_at_100",
        "times_127_over_peak",
    ),
    "RoPE": Subject(
        rope,
        rope_inputs,
        rope_kernel,
        "interleaved no_sign position_off_by_one positions_restart_in_tile swapped backwards "
        "last_pairs_not_turned",
    ),
    "attention": Subject(
        attention,
        lambda rng: {name: _normal(rng, 1, 3, 72, 40) for name in "qkv"},
        attention_kernel,
        "no_scale scale_of_padded_depth keys_of_next_head sees_one_ahead no_mask last_keys_dropped "
        "masked_with_zero output_not_rescaled sum_not_rescaled",
        "online scaled_first finite_mask",
    ),
    "layer norm": Subject(
        layer_norm,
        lambda rng: {
            "x": _normal(rng, 2, 20, 328, scale=rng.choice([0.1, 2]), mean=0.1),
            "gamma": _normal(rng, 328, scale=0.2, mean=1),
            "beta": _normal(rng, 328, scale=0.2),
        },
        layer_norm_kernel,
        "mean_misses_tail stale_mean not_centred n_minus_1 padded_n large_epsilon epsilon_outside "
        "no_beta",
        "one_pass",
    ),
    "GELU": Subject(
        gelu,
        lambda rng: {"x": _normal(rng, 12000, scale=2)},
        gelu_kernel,
        "no_root_2 constant_0_7 tanh_form sigmoid_form clamped_at_2",
    ),
    "top-k routing": Subject(
        route,
        lambda rng: {"logits": _normal(rng, 200, 64, scale=2)},
        route_kernel,
        "last_experts_unseen ascending fifth_for_fourth not_renormalised index_within_tile",
        "chosen_by_logit last_tie_first",
    ),
    "masked cumsum": Subject(
        cumsum,
        lambda rng: {
            "x": _normal(rng, 12, 640, mean=rng.choice([0, 1])),
            "keep": rng.integers(0, 8, (12, 640), np.int32),
        },
        cumsum_kernel,
        "mask_ignored carry_one_short carry_lost carry_of_one_tile exclusive",
        "doubling serial",
    ),
}


# The functions that are only scored.


def swiglu(up, x, gate, lift, down):
    hidden = jax.nn.silu(up(x) @ up(gate)) * (up(x) @ up(lift))
    return (hidden @ up(down)).astype(x.dtype)


def swiglu_kernel(o, x, gate, lift, down):
    x = o.pick(x, k_tail_dropped=x * (np.arange(x.shape[1]) < 64))
    g, u = o.pick((o.dot(x, gate), o.dot(x, lift)), halves_swapped=(x @ lift, x @ gate))
    act = o.div(g, o.r(1 + o.exp(-g * o.pick(1, gelu_for_silu=1.702, sign_lost=-1))))
    act = o.pick(
        act,
        by_tanh=o.r(g * (0.5 + 0.5 * np.tanh(g / 2))),
        hard_swish=g * np.clip(g / 6 + 0.5, 0, 1),
    )
    hidden = o.r(act * u)
    hidden[:, -1] *= o.pick(1, last_unit_lost=0, last_unit_twice=2)
    return o.dot(hidden, down)


def cross_entropy(up, logits, labels):
    log_p = jax.nn.log_softmax(up(logits))
    loss = -jnp.take_along_axis(log_p, jnp.maximum(labels, 0)[:, None], -1)[:, 0]
    gradient = jnp.exp(log_p) - jax.nn.one_hot(labels, logits.shape[-1], dtype=log_p.dtype)
    kept = labels >= 0
    return (loss * kept).astype(logits.dtype), (gradient * kept[:, None]).astype(logits.dtype)


def cross_entropy_kernel(o, logits, labels):
    peak = logits.max(-1, keepdims=True) * o.pick(1, no_maximum=0)
    shifted = o.r(logits - peak)
    e = o.exp(shifted)
    total = o.sum(o.pick(e, sum_misses_tail=e[:, :-24])) + o.pick(
        0, padding_summed=24 * np.exp(-peak)
    )
    log_p = o.r(shifted - o.r(o.pick(np.log(o.r(total)), log2_for_log=np.log2(total))))
    hot = (
        np.arange(logits.shape[1])
        == o.pick(labels, label_off_by_one=labels + 1, label_in_uint8=labels % 256)[:, None]
    )
    p = o.pick(o.exp(log_p), divided=o.div(e, o.r(total)))
    kept = labels >= o.pick(0, ignored_label_counted=-100)
    target = o.pick(hot, smoothed=0.99 * hot + 0.01 / hot.shape[1]).astype(p.dtype)
    return -(log_p * target).sum(-1) * kept, (p - target) * kept[:, None]


def adamw(up, weight, gradient, m, v):
    m = 0.9 * up(m) + 0.1 * up(gradient)
    v = 0.95 * up(v) + 0.05 * up(gradient) ** 2
    step = m / (1 - 0.9**7) / (jnp.sqrt(v / (1 - 0.95**7)) + 1e-3)
    return tuple(x.astype(weight.dtype) for x in (up(weight) * 0.99 - 0.05 * step, m, v))


def adamw_kernel(o, weight, gradient, m, v):
    g = o.pick(gradient, decay_in_gradient=gradient + 0.01 * weight)
    new_m = o.pick(o.r(o.r(0.9 * m) + o.r(0.1 * g)), as_lerp=o.r(m + 0.1 * (g - m)))
    new_v = o.r(o.r(o.pick(0.95, wrong_beta=0.9) * v) + o.r(0.05 * o.r(g * g)))
    t = o.pick(7, step_off_by_one=6, no_bias_correction=999)
    square = o.div(o.pick(new_v, old_v=v), 1 - 0.95**t)
    root = o.pick(o.r(np.sqrt(square)) + 1e-3, epsilon_inside=np.sqrt(square + 1e-3))
    step = o.div(o.div(new_m, 1 - 0.9**t), o.r(root))
    return o.r(weight * o.pick(0.99, no_decay=1)) - o.r(0.05 * step), new_m, new_v


def w8a8(up, a, b, bias, scale):
    total = jnp.matmul(a, b, preferred_element_type=jnp.int32) + bias
    y = total.astype(jnp.float32) * scale.astype(jnp.float32)
    return jnp.clip(jnp.round(y) + 3, -128, 127).astype(jnp.int8)


def w8a8_kernel(o, a, b, bias, scale):
    a = o.pick(a, read_unsigned=a.view(np.uint8), last_k_dropped=a * (np.arange(a.shape[1]) < 95))
    total = a.astype(np.int32) @ b.astype(np.int32)
    total = o.pick(total, sums_in_int16=total.astype(np.int16))
    scale = o.pick(scale, scale_of_first_tile=scale[np.arange(len(scale)) % 32])
    y = (total + o.pick(bias, no_bias=0)).astype(scale.dtype) * scale
    y = o.pick(
        y, bias_scaled_apart=total.astype(scale.dtype) * scale + bias.astype(scale.dtype) * scale
    )
    q = o.pick(np.rint(y), truncated=np.trunc(y)) + o.pick(3, no_zero_point=0)
    low = o.pick(-128, saturates_at_minus_127=-127)
    return o.pick(np.clip(q, low, 127), wraps=q).astype(np.int32).astype(np.int8)


def short_convolution(up, x, taps, gamma):
    padded, tokens = jnp.pad(up(x), ((0, 0), (3, 0), (0, 0))), x.shape[1]
    y = jax.nn.silu(sum(padded[:, at : at + tokens] * up(taps)[at] for at in range(4)))
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6) * gamma).astype(x.dtype)


def short_convolution_kernel(o, x, taps, gamma):
    tokens = x.shape[1]
    padded = np.pad(
        x, ((0, 0), o.pick((3, 0), centred=(2, 1)), (0, 0)), o.pick("constant", edge_padding="edge")
    )
    y = 0
    for at in o.pick(range(4), newest_first=range(3, -1, -1)):
        term = o.r(padded[:, at : at + tokens] * o.pick(taps, taps_reversed=taps[::-1])[at])
        y = o.r(y + term * o.pick(1, halo_lost=(np.arange(tokens) % 16 >= 3 - at)[:, None]))
    y = o.div(y, o.r(1 + o.exp(-y)))
    squares = o.sum(o.r(o.pick(y, squares_miss_tail=y[..., :-8]) ** 2))
    root = o.r(np.sqrt(o.div(squares, o.pick(y.shape[-1], padded_n=128)) + 1e-6))
    return o.div(y, root) * o.pick(gamma, one_plus_gamma=1 + gamma)


HELD_OUT = {
    "SwiGLU MLP": Subject(
        swiglu,
        lambda rng: {
            "x": _normal(rng, 40, 72),
            "gate": _normal(rng, 72, 200, scale=0.12),
            "lift": _normal(rng, 72, 200, scale=0.12),
            "down": _normal(rng, 200, 72, scale=0.1),
        },
        swiglu_kernel,
        "k_tail_dropped halves_swapped gelu_for_silu sign_lost hard_swish last_unit_lost "
        "last_unit_twice",
        "by_tanh",
    ),
    "cross entropy": Subject(
        cross_entropy,
        lambda rng: {
            "logits": _normal(rng, 24, 1000, scale=2),
            "labels": np.where(np.arange(24) % 7 == 3, -100, rng.integers(0, 999, 24, np.int32)),
        },
        cross_entropy_kernel,
        "sum_misses_tail padding_summed log2_for_log label_off_by_one label_in_uint8 "
        "ignored_label_counted smoothed",
        "no_maximum divided",
    ),
    "AdamW step": Subject(
        adamw,
        lambda rng: {
            **{name: _normal(rng, 30, 200, scale=0.2) for name in ("weight", "gradient", "m")},
            "v": _normal(rng, 30, 200, scale=0.2) ** 2,
        },
        adamw_kernel,
        "decay_in_gradient wrong_beta step_off_by_one no_bias_correction old_v epsilon_inside "
        "no_decay",
        "as_lerp",
    ),
    "int8 matmul": Subject(
        w8a8,
        lambda rng: {
            "a": rng.integers(-128, 128, (56, 96), np.int8),
            "b": rng.integers(-128, 128, (96, 80), np.int8),
            "bias": rng.integers(-3000, 3000, 80, np.int32),
            "scale": rng.uniform(8e-4, 12e-4, 80),
        },
        w8a8_kernel,
        "read_unsigned last_k_dropped sums_in_int16 scale_of_first_tile no_bias truncated "
        "no_zero_point saturates_at_minus_127 wraps",
        "bias_scaled_apart",
    ),
    "convolution and RMS norm": Subject(
        short_convolution,
        lambda rng: {
            "x": _normal(rng, 2, 44, 120),
            "taps": _normal(rng, 4, 120, scale=0.5),
            "gamma": _normal(rng, 120, scale=0.2, mean=1),
        },
        short_convolution_kernel,
        "centred edge_padding taps_reversed halo_lost squares_miss_tail padded_n one_plus_gamma",
        "newest_first",
    ),
}
