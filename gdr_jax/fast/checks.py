"""Checks of the public calls' arguments. Each error is one line: what is expected, what came."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.fast.devices import AxisName
from gdr_jax.fast.gates import Gates
from gdr_jax.fast.tokens import Tokens
from npu_model.arguments import one_of
from npu_model.kernel.operands import true_or_false

FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
IMPLEMENTATIONS = ("xla", "pallas_tpu", "pallas_gpu")


def _require_array(name: str, value: Any) -> None:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array; got {type(value).__name__}")


def float_array(name: str, value: Any) -> Array:
    """`value` as a JAX array, if it is an array of a float type."""
    _require_array(name, value)
    if value.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"{name} must have type {', '.join(FLOAT_TYPES)}; got {value.dtype.name}")
    return jnp.asarray(value)


def require_shape(name: str, value: Any, **sizes: int | None) -> None:
    """Axes are given by letter, in order. None allows any size."""
    if value.ndim != len(sizes) or any(
        size not in (None, actual) for size, actual in zip(sizes.values(), value.shape, strict=True)
    ):
        axes = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(f"{name} must have shape [{axes}]; got {list(value.shape)}")


def check_tokens(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Tokens:
    """The five inputs as JAX arrays, with zeros for an absent g."""
    q, k, v = float_array("q", q), float_array("k", k), float_array("v", v)
    require_shape("q", q, B=None, T=None, H=None, Dk=None)
    rows, length, heads, key_dim = q.shape
    require_shape("k", k, B=rows, T=length, H=heads, Dk=key_dim)
    require_shape("v", v, B=rows, T=length, Hv=None, Dv=None)
    for name, x in (("q", q), ("v", v)):
        if 0 in x.shape[2:]:
            raise ValueError(f"{name} must have at least one head and channel; got {list(x.shape)}")
    if v.shape[2] % heads:
        raise ValueError(f"v must have a multiple of q's and k's {heads} heads; got {v.shape[2]}")
    beta = float_array("beta", beta)
    g = jnp.zeros_like(beta) if g is None else float_array("g", g)
    require_shape("beta", beta, B=rows, T=length, Hv=v.shape[2])
    channels = {"Dk": key_dim} if g.ndim > 3 else {}
    require_shape("g", g, B=rows, T=length, Hv=v.shape[2], **channels)
    return Tokens(q, k, v, g, beta)


def check_gates(
    tokens: Tokens,
    *,
    has_g: bool,
    use_gate: Any,
    a_log: Any,
    dt_bias: Any,
    use_sigmoid: Any,
    allow_negative: Any,
) -> Gates:
    """The activations that the flags ask for. A parameter that would go unused is refused."""
    use_sigmoid = true_or_false("use_beta_sigmoid_in_kernel", use_sigmoid)
    if true_or_false("allow_neg_eigval", allow_negative) and not use_sigmoid:
        raise ValueError(
            "allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True; got False "
            "(a beta up to 2 can be passed without either)"
        )
    beta_limit = (2 if allow_negative else 1) if use_sigmoid else None
    if not true_or_false("use_gate_in_kernel", use_gate):
        for name, x in (("A_log", a_log), ("dt_bias", dt_bias)):
            if x is not None:
                raise ValueError(f"{name} needs use_gate_in_kernel=True; got False")
        return Gates(None, None, beta_limit)
    for name, given in (("g", has_g), ("A_log", a_log is not None)):
        if not given:
            raise ValueError(f"use_gate_in_kernel=True needs {name}; got None")
    a_log, shape = float_array("A_log", a_log), tokens.g.shape[2:]
    if tokens.per_channel and a_log.shape == (1, 1, shape[0], 1):  # as Kimi Linear stores it
        a_log = a_log.ravel()
    require_shape("A_log", a_log, Hv=shape[0])
    if dt_bias is None:
        return Gates(a_log, None, beta_limit)
    dt_bias = float_array("dt_bias", dt_bias)
    if tokens.per_channel and dt_bias.ndim == 1:
        require_shape("dt_bias", dt_bias, **{"Hv*Dk": shape[0] * shape[1]})
    else:
        require_shape("dt_bias", dt_bias, **dict(zip(("Hv", "Dk"), shape, strict=False)))
    return Gates(a_log, dt_bias.reshape(shape), beta_limit)


def check_state_dtype(dtype: Any, working: Any) -> np.dtype:
    """The type of the returned states."""
    try:
        name = jnp.dtype(working if dtype is None else dtype).name
    except (TypeError, ValueError):
        name = repr(dtype)
    if name not in FLOAT_TYPES:
        raise TypeError(f"state_dtype must be one of {', '.join(FLOAT_TYPES)}; got {name}")
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(name)))


def check_scale(scale: Any, dtype: Any) -> Array:
    """`scale` as a scalar of the working type."""
    if isinstance(scale, jax.Array | np.ndarray | np.generic):
        if scale.ndim:
            raise ValueError(f"scale must be a scalar; got shape {list(scale.shape)}")
        is_real = scale.dtype.name in FLOAT_TYPES or jnp.issubdtype(scale.dtype, np.integer)
    else:
        is_real = isinstance(scale, int | float) and not isinstance(scale, bool)
    if not is_real:
        kind = getattr(scale, "dtype", type(scale).__name__)
        raise TypeError(f"scale must be a real number or None; got {kind}")
    return jnp.asarray(scale, dtype)


def check_state(state: Any, tokens: Tokens, count: dict[str, int], v_first: bool) -> Array:
    """`initial_state` as `[N, Hv, Dk, Dv]`. `count` names and sizes its first axis."""
    array = float_array("initial_state", state)
    key, value = {"Dk": tokens.k.shape[3]}, {"Dv": tokens.v.shape[3]}
    name = f"initial_state (with state_v_first={v_first})"
    matrix = value | key if v_first else key | value
    require_shape(name, array, **count, Hv=tokens.v.shape[2], **matrix)
    return array.mT if v_first else array


def _index_array(name: str, value: Any, kinds: str) -> Any:
    """Integers from an array or a list, in NumPy wherever the values are known."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of integers; got an uneven list") from None
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold integers; got {array.dtype.name}")
    return array


def check_segment_ids(ids: Any, like: Array, name: str = "segment_ids") -> Any:
    """The ids as a JAX or NumPy array. Booleans count as one document and its padding."""
    if not (isinstance(ids, jax.Array) and ids.dtype.kind in "iub"):
        ids = _index_array(name, ids, "iub")
    require_shape(name, ids, B=like.shape[0], T=like.shape[1])
    if isinstance(ids, np.ndarray) and (ids != ids.astype(np.int32)).any():
        # Without x64, JAX keeps an id's low 32 bits, which can join documents or make padding.
        _, ranks = np.unique(ids, return_inverse=True)
        return np.where(ids == 0, 0, ranks.reshape(ids.shape) + 1).astype(np.int32)
    return ids


def check_offsets(cu_seqlens: Any, tokens: Tokens) -> Array:
    """`cu_seqlens` as a JAX array. Its values are checked unless they are traced."""
    rows, length = tokens.v.shape[:2]
    offsets = _index_array("cu_seqlens", cu_seqlens, "iu")
    if offsets.ndim != 1 or offsets.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have shape [N+1], N >= 1; got {list(offsets.shape)}")
    if rows != 1:
        raise ValueError(f"cu_seqlens needs B=1; got B={rows} (join the rows, or use segment_ids)")
    if isinstance(offsets, np.ndarray):
        if offsets[0] != 0:
            raise ValueError(
                f"cu_seqlens must start at 0 (it holds offsets, not lengths); got {offsets[0]}"
            )
        if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
            before, after = offsets[falls[0] :][:2]
            raise ValueError(
                f"cu_seqlens must not decrease (it holds offsets, not lengths); "
                f"got {after} after {before}"
            )
        if offsets[-1] > length:
            raise ValueError(f"cu_seqlens must end at T={length} or before; got {offsets[-1]}")
    return jnp.asarray(offsets)


def check_host_offsets(copy: Any, cu_seqlens: Any) -> None:
    """`cu_seqlens_cpu` must repeat `cu_seqlens`, as far as their values are known."""
    if copy is None:
        return
    if cu_seqlens is None:
        raise ValueError("cu_seqlens_cpu needs cu_seqlens, which it repeats; got None")
    copy = _index_array("cu_seqlens_cpu", copy, "iu")
    offsets = _index_array("cu_seqlens", cu_seqlens, "iu")
    known = isinstance(copy, np.ndarray) and isinstance(offsets, np.ndarray)
    if copy.shape != offsets.shape or (known and (copy != offsets).any()):
        got = (x.tolist() if known else f"shape {list(x.shape)}" for x in (copy, offsets))
        raise ValueError(f"cu_seqlens_cpu must equal cu_seqlens; got {' and '.join(map(str, got))}")


def check_sequence_axis(name: Any) -> AxisName | None:
    """None, or one or more axes of the `jax.shard_map` that the call stands in."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    names = name if isinstance(name, tuple) and name else (name,)
    if name is not None and not all(isinstance(x, str) and x in axes for x in names):
        raise ValueError(
            f"sequence_axis must name an axis of an enclosing jax.shard_map "
            f"({', '.join(map(str, axes)) or 'there is none'}); got {name!r}"
        )
    checked: AxisName | None = name
    return checked


def check_implementation(name: Any) -> str | None:
    return None if name is None else one_of("implementation", name, IMPLEMENTATIONS)


def check_precision(precision: Any) -> jax.lax.Precision:
    """None means the highest, so that no global setting changes the result."""
    if precision is None:
        return jax.lax.Precision.HIGHEST
    if isinstance(precision, jax.lax.Precision):
        return precision
    names = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")
    return jax.lax.Precision(one_of("precision", precision, names))
