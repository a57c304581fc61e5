"""The two public calls. They check their arguments alike and differ in the loop they run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from gdr_jax.fast import checks
from gdr_jax.fast.chunked import Options, run_chunked
from gdr_jax.fast.operands import Method, Operands
from gdr_jax.fast.packing import ids_from_offsets, orderly_offsets
from gdr_jax.fast.recurrent import run_recurrent
from gdr_jax.fast.sharding import Rule, run_on_devices
from gdr_jax.fast.tokens import Tokens
from npu_model.arguments import whole_number
from npu_model.kernel.operands import true_or_false


def chunk_gated_delta_rule(
    q: Float[ArrayLike, "B T H Dk"],
    k: Float[ArrayLike, "B T H Dk"],
    v: Float[ArrayLike, "B T Hv Dv"],
    *,
    g: Float[ArrayLike, "B T Hv"] | None,
    beta: Float[ArrayLike, "B T Hv"],
    scale: Float[ArrayLike, ""] | None = None,
    initial_state: Float[ArrayLike, "N Hv Dk Dv"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Int[ArrayLike, " N+1"] | Sequence[int] | None = None,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.Precision | str | None = None,
    custom_vjp: bool = True,
    sequence_axis: str | None = None,
    implementation: str | None = None,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "N Hv Dk Dv"] | None]:
    """The gated delta rule, a chunk of tokens at a time: the call for training and prefill.

    For each token and value head, with a state S of shape [Dk, Dv]:

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   o = S^T (scale q)

    The work is done in float32, or in float64 for float64 inputs. Padding gives zero outputs
    and gradients whatever it holds. A NaN or infinite input stays within its head and document,
    but without `segment_ids` it also reaches the earlier outputs of its own chunk.

    Args:
        q: Queries, in float32, bfloat16, float16 or float64.
        k: Keys, of q's type. The rule is stable for unit keys and beta from 0 to 2.
        v: Values, of q's type. Value head h uses key head `h // (Hv / H)`.
        g: The logarithm of each token's decay, not its running sum. -inf wipes the state.
            None means no decay.
        beta: How strongly each token writes.
        scale: Multiplies q; `Dk ** -0.5` by default. It may be traced, and has a gradient.
        initial_state: One state for each row, or for each sequence of `cu_seqlens`. None is zero.
        output_final_state: Whether to return the final states.
        use_qk_l2norm_in_kernel: First divide q and k by `sqrt(sum of squares + 1e-6)`.
        state_v_first: States come and go as [N, Hv, Dv, Dk], as Ascend kernels keep them.
        cu_seqlens: For B = 1, the offsets of N sequences, from 0. Tokens past the last offset
            are padding. An empty sequence keeps its state. May be traced.
        segment_ids: 0 marks padding, which is skipped. A token whose id differs from the last
            non-zero one starts from a zero state. So `initial_state` enters a row's first
            document and the final state leaves its last. May be traced.
        chunk_size: Tokens in a chunk. It changes only speed and rounding. None suits the backend.
        precision: Of the matrix products on a GPU or TPU. None is the highest.
        custom_vjp: Use the hand-written gradient, which is faster and stores less. JAX allows no
            `jax.jvp` through such a rule, so pass False for that.
        sequence_axis: Inside `jax.shard_map`, the mesh axis over which each row's tokens are
            split. The states are then the whole row's, the same on each of those devices.
        implementation: "xla" is plain JAX, and None means that. "pallas_tpu" and "pallas_gpu"
            (for H100 and H200) are kernels. A CPU interprets them, and they refuse by name what
            they cannot take.

    Returns:
        `(o, final_state)`: o in v's type, and the states in the working type or None.

    Example:
        >>> ones = jnp.ones((1, 4, 1, 1))
        >>> o, state = chunk_gated_delta_rule(
        ...     ones, ones, ones, g=None, beta=jnp.full((1, 4, 1), 0.5),
        ...     segment_ids=jnp.array([[1, 1, 2, 0]]), output_final_state=True)
        >>> o.ravel().tolist(), state.item()
        ([0.5, 0.75, 0.5, 0.0], 0.5)

    Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024.
    """
    l2_norm = true_or_false("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    options = Options(
        Method(l2_norm, checks.check_precision(precision)),
        None if chunk_size is None else whole_number("chunk_size", chunk_size, least=1),
        true_or_false("custom_vjp", custom_vjp),
        checks.check_implementation(implementation),
    )
    return _check_and_run(
        partial(run_chunked, options=options),
        checks.check_tokens(q, k, v, g, beta),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
        sequence_axis=sequence_axis,
    )


def recurrent_gated_delta_rule(
    q: Float[ArrayLike, "B T H Dk"],
    k: Float[ArrayLike, "B T H Dk"],
    v: Float[ArrayLike, "B T Hv Dv"],
    *,
    g: Float[ArrayLike, "B T Hv"] | None,
    beta: Float[ArrayLike, "B T Hv"],
    scale: Float[ArrayLike, ""] | None = None,
    initial_state: Float[ArrayLike, "N Hv Dk Dv"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Int[ArrayLike, " N+1"] | Sequence[int] | None = None,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    precision: jax.lax.Precision | str | None = None,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "N Hv Dk Dv"] | None]:
    """The gated delta rule, one token at a time: the call for decoding and for checking.

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   o = S^T (scale q)

    JAX differentiates it in every mode; a gradient stores one state for each token. A NaN
    reaches no earlier output and no other document.

    Args:
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
            state_v_first, cu_seqlens, segment_ids: As in `chunk_gated_delta_rule`.
        precision: Accepted so that the two calls can be swapped. This one is bound by memory,
            and always works at full precision.

    Returns:
        `(o, final_state)`: o in v's type, and the states in the working type or None.

    Example:
        >>> token, beta, state = jnp.ones((1, 1, 1, 1)), jnp.full((1, 1, 1), 0.5), None
        >>> for _ in range(3):
        ...     o, state = recurrent_gated_delta_rule(
        ...         token, token, token, g=None, beta=beta,
        ...         initial_state=state, output_final_state=True)
        ...     print(o.item())
        0.5
        0.75
        0.875
    """
    l2_norm = true_or_false("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    checks.check_precision(precision)
    return _check_and_run(
        partial(run_recurrent, l2_norm=l2_norm),
        checks.check_tokens(q, k, v, g, beta),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
    )


def _check_and_run(
    run: Rule,
    tokens: Tokens,
    *,
    scale: Any,
    initial_state: Any,
    output_final_state: Any,
    state_v_first: Any,
    cu_seqlens: Any,
    segment_ids: Any,
    sequence_axis: Any = None,
) -> tuple[Array, Array | None]:
    output_final_state = true_or_false("output_final_state", output_final_state)
    state_v_first = true_or_false("state_v_first", state_v_first)
    rows, length, heads, value_dim = tokens.v.shape
    key_dim = tokens.k.shape[3]
    dtype = np.float64 if tokens.v.dtype == np.float64 else np.float32
    scale = checks.check_scale(key_dim**-0.5 if scale is None else scale, dtype)

    offsets, count = None, {"B": rows}
    if cu_seqlens is not None and segment_ids is not None:
        raise ValueError("expected at most one of cu_seqlens and segment_ids; got both")
    if segment_ids is not None:
        segment_ids = jnp.asarray(checks.check_segment_ids(segment_ids, tokens.v))
    sequence_axis = checks.check_sequence_axis(sequence_axis)
    if cu_seqlens is not None and sequence_axis is not None:
        raise ValueError("cu_seqlens cannot be used with sequence_axis; pass segment_ids instead")
    if cu_seqlens is not None:
        bounds = orderly_offsets(checks.check_offsets(cu_seqlens, tokens), length)
        if initial_state is None and not output_final_state:
            # Nobody sees the sequences' states, so one will do for all of them.
            segment_ids = ids_from_offsets(bounds, length)
        else:
            offsets, count = bounds, {"N": len(bounds) - 1}

    if initial_state is None:
        states = jnp.zeros((*count.values(), heads, key_dim, value_dim), dtype)
    else:
        states = checks.check_state(initial_state, tokens, count, state_v_first).astype(dtype)

    if rows and length:
        operands = Operands(tokens, scale, states, offsets=offsets)
        out, states = run_on_devices(run, operands, segment_ids, sequence_axis)
    else:
        out = tokens.v
    if not output_final_state:
        return out, None
    return out, (states.mT if state_v_first else states)
