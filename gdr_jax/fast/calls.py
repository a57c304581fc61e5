"""The two public calls. They check their arguments alike and differ in the loop they run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from gdr_jax.exact.routed import routed_rule
from gdr_jax.fast import checks
from gdr_jax.fast.chunked import Options, run_chunked
from gdr_jax.fast.devices import AxisName
from gdr_jax.fast.gates import Gates, apply_gates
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
    g: Float[ArrayLike, "B T Hv *Dk"] | None,
    beta: Float[ArrayLike, "B T Hv"],
    scale: Float[ArrayLike, ""] | None = None,
    initial_state: Float[ArrayLike, "N Hv Dk Dv"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Float[ArrayLike, " Hv"] | None = None,
    dt_bias: Float[ArrayLike, "Hv *Dk"] | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    state_dtype: DTypeLike | None = None,
    cu_seqlens: Int[ArrayLike, " N+1"] | Sequence[int] | None = None,
    cu_seqlens_cpu: Int[ArrayLike, " N+1"] | Sequence[int] | None = None,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.Precision | str | None = None,
    custom_vjp: bool = True,
    sequence_axis: str | tuple[str, ...] | None = None,
    implementation: str | None = None,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "N Hv Dk Dv"] | None]:
    """The gated delta rule, a chunk of tokens at a time: the call for training and prefill.

    For each token and value head, with a state S of shape [Dk, Dv]:

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   o = S^T (scale q)

    The work is done in float32, or in float64 if q, k or v is. Padding gives zero outputs
    and gradients whatever it holds. A NaN or infinite input stays within its head and document,
    but without `segment_ids` it also reaches the earlier outputs of its own chunk.

    Args:
        q: Queries, in float32, bfloat16, float16 or float64.
        k: Keys, in any of those types. The rule is stable for unit keys and beta from 0 to 2.
        v: Values, in any of those types. Value head h uses key head `h // (Hv / H)`.
        g: The logarithm of each token's decay, not its running sum. -inf wipes the state.
            None means no decay. With shape [B, T, Hv, Dk], each row of S has its own decay.
        beta: How strongly each token writes.
        scale: Multiplies q; `Dk ** -0.5` by default. It may be traced, and has a gradient.
        initial_state: One state for each row, or for each sequence of `cu_seqlens`. None is zero.
        output_final_state: Whether to return the final states.
        use_qk_l2norm_in_kernel: First divide q and k by `sqrt(sum of squares + 1e-6)`.
        use_gate_in_kernel: First replace g by `-exp(A_log) softplus(g + dt_bias)`.
        A_log: Needed for that: the logarithm of each value head's rate of decay. For per-channel
            decay it may also be [1, 1, Hv, 1].
        dt_bias: Optional for that. For per-channel decay it is [Hv, Dk] or [Hv * Dk].
        use_beta_sigmoid_in_kernel: First replace beta by its sigmoid.
        allow_neg_eigval: Double that sigmoid, so that beta goes from 0 to 2.
        state_v_first: States come and go as [N, Hv, Dv, Dk], as Ascend kernels keep them.
        state_dtype: The returned states are rounded once to this type. None is the working type.
        cu_seqlens: For B = 1, the offsets of N sequences, from 0. Tokens past the last offset
            are padding. An empty sequence keeps its state. May be traced.
        cu_seqlens_cpu: flash-linear-attention's copy of those on the host. JAX has no need of
            it, so it is only checked against them.
        segment_ids: 0 marks padding, which is skipped. A token whose id differs from the last
            non-zero one starts from a zero state. So `initial_state` enters a row's first
            document and the final state leaves its last. May be traced.
        chunk_size: Tokens in a chunk. It changes only speed and rounding. None suits the backend.
        precision: Of the matrix products on a GPU or TPU. None is the highest.
        custom_vjp: Use the hand-written gradient, which is faster and stores less than JAX's own.
            Forward mode works either way.
        sequence_axis: Inside `jax.shard_map`, the mesh axis or axes over which each row's tokens
            are split. The states are then the whole row's, the same on each of those devices.
        implementation: "xla" is plain JAX, and None means that. "pallas_tpu" and "pallas_gpu"
            (for H100 and H200) are kernels. A CPU interprets them, and they refuse by name what
            they cannot take.

    Returns:
        `(o, final_state)`: o in v's type, and the states or None.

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
    checks.check_host_offsets(cu_seqlens_cpu, cu_seqlens)
    tokens = checks.check_tokens(q, k, v, g, beta)
    gates = checks.check_gates(
        tokens,
        has_g=g is not None,
        use_gate=use_gate_in_kernel,
        a_log=A_log,
        dt_bias=dt_bias,
        use_sigmoid=use_beta_sigmoid_in_kernel,
        allow_negative=allow_neg_eigval,
    )
    return _check_and_run(
        partial(run_chunked, options=options),
        tokens,
        gates,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        state_dtype=state_dtype,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
        sequence_axis=sequence_axis,
        exact=routed_rule(l2_norm, cu_seqlens, segment_ids, sequence_axis),
    )


def recurrent_gated_delta_rule(
    q: Float[ArrayLike, "B T H Dk"],
    k: Float[ArrayLike, "B T H Dk"],
    v: Float[ArrayLike, "B T Hv Dv"],
    *,
    g: Float[ArrayLike, "B T Hv *Dk"] | None,
    beta: Float[ArrayLike, "B T Hv"],
    scale: Float[ArrayLike, ""] | None = None,
    initial_state: Float[ArrayLike, "N Hv Dk Dv"] | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Float[ArrayLike, " Hv"] | None = None,
    dt_bias: Float[ArrayLike, "Hv *Dk"] | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    state_dtype: DTypeLike | None = None,
    cu_seqlens: Int[ArrayLike, " N+1"] | Sequence[int] | None = None,
    segment_ids: Int[ArrayLike, "B T"] | None = None,
    precision: jax.lax.Precision | str | None = None,
    output_all_states: bool = False,
) -> tuple[Float[Array, "B T Hv Dv"], Float[Array, "... Hv Dk Dv"] | None]:
    """The gated delta rule, one token at a time: the call for decoding and for checking.

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   o = S^T (scale q)

    JAX differentiates it in every mode; a gradient stores one state for each token. A NaN
    reaches no earlier output and no other document. g and beta must be given by name, because
    flash-linear-attention has two other gates between them here.

    Args:
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
            use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval,
            state_v_first, state_dtype, cu_seqlens, segment_ids: As in `chunk_gated_delta_rule`.
        precision: Accepted so that the two calls can be swapped. This one is bound by memory,
            and always works at full precision.
        output_all_states: Return the state after every token, [B, T, Hv, Dk, Dv], in place of the
            final ones. Padding repeats the state before it.

    Returns:
        `(o, final_state)`: o in v's type, and the states or None.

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
    tokens = checks.check_tokens(q, k, v, g, beta)
    gates = checks.check_gates(
        tokens,
        has_g=g is not None,
        use_gate=use_gate_in_kernel,
        a_log=A_log,
        dt_bias=dt_bias,
        use_sigmoid=use_beta_sigmoid_in_kernel,
        allow_negative=allow_neg_eigval,
    )
    all_states = true_or_false("output_all_states", output_all_states)
    kept = checks.check_state_dtype(state_dtype, _working_type(tokens)) if all_states else None
    return _check_and_run(
        partial(run_recurrent, l2_norm=l2_norm, all_states=kept),
        tokens,
        gates,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
        state_dtype=state_dtype,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
        all_states=all_states,
    )


# flash-linear-attention's name for it.
fused_recurrent_gated_delta_rule = recurrent_gated_delta_rule


def _working_type(tokens: Tokens) -> type[np.floating]:
    return np.float64 if any(x.dtype == np.float64 for x in tokens[:3]) else np.float32


def _in_one_type(tokens: Tokens) -> Tokens:
    """Widens q, k and v if their types differ, which rounds none of them."""
    if tokens.q.dtype == tokens.k.dtype == tokens.v.dtype:
        return tokens
    q, k, v = (x.astype(_working_type(tokens)) for x in tokens[:3])
    return tokens._replace(q=q, k=k, v=v)


def _check_packing(
    tokens: Tokens, cu_seqlens: Any, segment_ids: Any, sequence_axis: AxisName | None
) -> tuple[Array | None, Array | None]:
    """The offsets and the segment ids, of which at most one is given."""
    if cu_seqlens is None:
        if segment_ids is None:
            return None, None
        return None, jnp.asarray(checks.check_segment_ids(segment_ids, tokens.v))
    if segment_ids is not None:
        raise ValueError("expected at most one of cu_seqlens and segment_ids; got both")
    if sequence_axis is not None:
        raise ValueError("cu_seqlens cannot be used with sequence_axis; pass segment_ids instead")
    return orderly_offsets(checks.check_offsets(cu_seqlens, tokens), tokens.v.shape[1]), None


def _check_and_run(
    run: Rule,
    tokens: Tokens,
    gates: Gates,
    *,
    scale: Any,
    initial_state: Any,
    output_final_state: Any,
    state_v_first: Any,
    state_dtype: Any,
    cu_seqlens: Any,
    segment_ids: Any,
    sequence_axis: Any = None,
    all_states: bool = False,
    exact: Callable[..., tuple[Array, Array]] | None = None,  # the kernel, if `emulate` asks for it
) -> tuple[Array, Array | None]:
    output_final_state = true_or_false("output_final_state", output_final_state)
    state_v_first = true_or_false("state_v_first", state_v_first)
    rows, length, heads, value_dim = tokens.v.shape
    key_dim, dtype = tokens.k.shape[3], _working_type(tokens)
    state_dtype = checks.check_state_dtype(state_dtype, dtype)
    scale = checks.check_scale(key_dim**-0.5 if scale is None else scale, dtype)
    sequence_axis = checks.check_sequence_axis(sequence_axis)
    offsets, ids = _check_packing(tokens, cu_seqlens, segment_ids, sequence_axis)
    if offsets is not None and initial_state is None and not output_final_state:
        # Nobody sees the sequences' states, so one will do for all of them.
        ids = ids_from_offsets(offsets, length)
        offsets = None

    count = {"B": rows} if offsets is None else {"N": offsets.shape[0] - 1}
    if initial_state is None:
        states = jnp.zeros((*count.values(), heads, key_dim, value_dim), dtype)
    else:
        states = checks.check_state(initial_state, tokens, count, state_v_first).astype(dtype)

    out = tokens.v
    if rows != 0 and length != 0:
        tokens = _in_one_type(apply_gates(tokens, gates, offsets, ids, dtype))
        if exact is None:
            operands = Operands(tokens, scale, states, offsets=offsets)
            wide, states = run_on_devices(run, operands, ids, sequence_axis, all_states=all_states)
        else:
            wide, states = exact(*tokens, scale, states)
        out = wide.astype(out.dtype)
    elif all_states:
        states = jnp.zeros((rows, length, *states.shape[1:]), dtype)
    if not (output_final_state or all_states):
        return out, None
    return out, (states.mT if state_v_first else states).astype(state_dtype)
