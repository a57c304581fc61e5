"""`chunk_gated_delta_rule` as the 310P's kernel, for `emulate(fun, kernels=[KERNEL])`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdr_jax.exact.api import reference
from npu_model.kernel.routes import Route, routed_arithmetic, scope_of
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import sealed

ROUTE = Route("chunk_gated_delta_rule")
_L2_EPSILON = 1e-6


def routed_rule(
    l2_norm: bool, cu_seqlens: Any, segment_ids: Any, sequence_axis: Any
) -> Callable[..., tuple[Array, Array]] | None:
    """`(q, k, v, g, beta, scale, states)` to `(out, states)` in fp32; None unless it is routed."""
    if (arithmetic := routed_arithmetic(ROUTE.replaces)) is None:
        return None
    if segment_ids is not None or sequence_axis is not None:
        raise ValueError("the exact kernel takes no segment_ids or sequence_axis; use cu_seqlens")
    if isinstance(cu_seqlens, jax.core.Tracer):
        raise TypeError(
            "the exact kernel needs cu_seqlens as a list of numbers; got a traced array"
        )
    if scope := scope_of(jax.extend.source_info_util.current_name_stack()):
        arithmetic = arithmetic.at(scope)

    def run(q: Array, k: Array, v: Array, g: Array, beta: Array, *rest: Array) -> Any:
        if g.ndim > beta.ndim:
            raise ValueError(f"the exact kernel has one decay for a head; got g of shape {g.shape}")
        arrays = [jnp.asarray(x, np.float32) for x in (q, k, v, g, beta, *rest)]
        if l2_norm:
            # The kernel does not normalise, so this is work before it.
            for at, x in enumerate(arrays[:2]):
                arrays[at] = x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + _L2_EPSILON)
        rows, length = v.shape[:2]
        offsets = range(0, rows * length + 1, length) if cu_seqlens is None else cu_seqlens
        lengths = tuple(np.diff(np.asarray(offsets)).tolist())
        return chunk_gated_delta_rule(arithmetic.at("gdr"), lengths, *arrays)

    return run


@functools.partial(jax.jit, static_argnums=(0, 1))
@sealed
def chunk_gated_delta_rule(
    arithmetic: Arithmetic, lengths: tuple[int, ...], *arrays: Array
) -> tuple[Array, Array]:
    """`emulate` finds this call by its name, which is the route's."""
    *tokens, scale, states = arrays
    (rows, length), used = tokens[0].shape[:2], sum(lengths)
    q, k, v, g, beta = (x.reshape(-1, *x.shape[2:])[:used] for x in tokens)
    # Where nobody sees the sequences' states, one of zeros stands for all.
    initial = jnp.broadcast_to(states, (len(lengths), *states.shape[1:]))
    options: dict[str, Any] = {"actual_seq_lengths": lengths, "g": g, "beta": beta}
    options["scale"] = scale.ravel()[0]
    out, final = reference(q, k, v, initial_state=initial.mT, arithmetic=arithmetic, **options)
    out = jnp.pad(out.astype(np.float32), ((0, rows * length - used), (0, 0), (0, 0)))
    is_empty = np.equal(lengths, 0).reshape(-1, 1, 1, 1)
    return out.reshape(tokens[2].shape), jnp.where(is_empty, initial, final.mT.astype(np.float32))
