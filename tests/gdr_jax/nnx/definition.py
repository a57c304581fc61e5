"""The layer in NumPy's float64, token by token. transformers' recorded results hold it in place."""

import numpy as np
from flax import nnx
from scipy.special import expit


def parameters_of(layer):
    return {name: np.float64(x) for name, x in nnx.to_pure_dict(nnx.state(layer)).items()}


def run_definition(config, p, x, state=None):
    """The outputs and the last state, for the parameters p."""
    x, heads = np.float64(x), config.linear_num_value_heads
    rows, length = x.shape[:2]

    def project(name):
        inner = x @ p[f"{name}_down"] if f"{name}_down" in p else x
        return inner @ p[f"{name}_kernel"] + p.get(f"{name}_bias", 0)

    def activate(name, width):
        taps = p.get(f"{name}_conv", np.ones((1, 1)))
        padded = np.pad(project(name), ((0, 0), (len(taps) - 1, 0), (0, 0)))
        u = sum(tap * padded[:, at : at + length] for at, tap in enumerate(taps))
        u = u + p.get(f"{name}_conv_bias", 0)
        u = (u * expit(u)).reshape(rows, length, -1, width)
        return u.repeat(heads // u.shape[2], axis=2)

    q, k = (activate(name, config.linear_key_head_dim) for name in "qk")
    q, k = (u / np.sqrt((u * u).sum(-1, keepdims=True) + 1e-6) for u in (q, k))
    v = activate("v", config.linear_value_head_dim)
    beta = expit(project("b")) * (1 + config.linear_allow_neg_eigval)
    step = (project("a") + p["dt_bias"]).reshape(rows, length, heads, -1)
    rate, bound = np.exp(p["A_log"])[:, None], config.decay_lower_bound
    g = -rate * np.logaddexp(step, 0) if bound is None else bound * expit(rate * step)

    state = np.zeros((rows, heads, k.shape[3], v.shape[3])) if state is None else np.float64(state)
    out = np.empty_like(v)
    for t in range(length):
        state = state * np.exp(g[:, t, :, :, None])
        missing = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * missing)[:, :, None]
        out[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state) / np.sqrt(k.shape[3])

    out *= p["norm_scale"] / np.sqrt((out * out).mean(-1, keepdims=True) + config.rms_norm_eps)
    out = out.reshape(rows, length, -1)
    if config.use_gate:
        z = project("z")
        out *= expit(z) * (z if config.output_gate_type == "silu" else 1)
    return out @ p["out_kernel"], state
