"""The chunked rule on checked arrays: packing, the choice of schedule, and the derivative rule."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gdr_jax.fast import pallas, parallel, parallel_channels, serial
from gdr_jax.fast.forward_mode import with_forward_mode
from gdr_jax.fast.operands import Method, Operands, Results, Saved
from gdr_jax.fast.packing import documents_from_ids, find_spoiled
from gdr_jax.fast.schedule import Schedule, choose_span_length, is_symbolic, with_bfloat16_as_bits
from gdr_jax.fast.tokens import Tokens, keep
from npu_model.arguments import round_up

# For the forward and the backward pass. Short chunks waste the least arithmetic, but the backward
# pass goes over each chunk's state several times. A tile should stay in cache, yet be large
# enough for XLA to share each step among threads.
CPU_CHUNKS = (8, 16)
CPU_TILE_STATE_BYTES = (2**20, 2**19)
ACCELERATOR_CHUNK = 64


class Options(NamedTuple):
    """What the caller fixed at compile time."""

    method: Method
    chunk_size: int | None
    custom_vjp: bool
    implementation: str | None


def _may_be_partitioned() -> bool:
    """Whether XLA may yet divide the arrays among devices. A loop over tiles would gather them."""
    return jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().are_all_axes_manual


def _cpu_schedules(operands: Operands, options: Options) -> tuple[Schedule, Schedule]:
    """For the forward and the backward pass. Their spans start at the same tokens."""
    length = operands.tokens.v.shape[1]
    sizes = CPU_CHUNKS
    if options.chunk_size or operands.offsets is not None:
        # Each sequence starts a new window, so windows of two sizes would drift apart.
        sizes = (options.chunk_size or CPU_CHUNKS[1],) * 2
    span_length = choose_span_length(length, sizes[1])
    forward, backward = (
        Schedule(min(size, length), span_length, None if _may_be_partitioned() else tile_bytes)
        for size, tile_bytes in zip(sizes, CPU_TILE_STATE_BYTES, strict=True)
    )
    return forward, backward


def _accelerator_chunk(operands: Operands, options: Options) -> int:
    return min(options.chunk_size or ACCELERATOR_CHUNK, operands.tokens.v.shape[1])


def _forward_and_saved(operands: Operands, options: Options) -> tuple[Results, Saved]:
    schedule, _ = _cpu_schedules(operands, options)
    on_cpu = partial(serial.forward_pass, method=options.method, schedule=schedule)

    def elsewhere(operands: Operands) -> tuple[Results, Saved]:
        size, dtype = _accelerator_chunk(operands, options), operands.tokens.v.dtype
        if not options.custom_vjp:
            # Autodiff would round a 16-bit key's gradient once for each product that it enters.
            tokens = Tokens(*(x.astype(operands.scale.dtype) for x in operands.tokens))
            operands = operands._replace(tokens=tokens)
        passes = parallel_channels if operands.tokens.per_channel else parallel
        (out, states), errors = passes.forward_pass(operands, options.method, size)
        # Nothing reads these checkpoints, but every platform must return the same shapes.
        checkpoints = serial.empty_checkpoints(operands, schedule)
        return (out.astype(dtype), states), Saved(errors, checkpoints)

    found: tuple[Results, Saved] = jax.lax.platform_dependent(
        operands, cpu=partial(with_bfloat16_as_bits, on_cpu), default=elsewhere
    )
    return found


def _forward(operands: Operands, options: Options) -> Results:
    return _forward_and_saved(operands, options)[0]


def _forward_for_rule(
    operands: Operands, options: Options
) -> tuple[Results, tuple[Operands, Saved]]:
    # A derivative rule hides the loops from partial evaluation. That would hoist every window's
    # masks out of them, into temporaries as large as a result.
    forward = partial(_forward_and_saved, options=options)
    opaque = jax.custom_jvp(lambda operands: forward(operands))
    opaque.defjvp(partial(jax.jvp, forward))
    results, saved = opaque(operands)
    return results, (operands, saved)


def _backward(
    options: Options, kept: tuple[Operands, Saved], d_results: Results
) -> tuple[Operands]:
    _, schedule = _cpu_schedules(kept[0], options)
    on_cpu = partial(serial.backward_pass, method=options.method, schedule=schedule)

    def elsewhere(operands: Operands, saved: Saved, d_results: Results) -> Operands:
        size = _accelerator_chunk(operands, options)
        passes = parallel_channels if operands.tokens.per_channel else parallel
        found: Operands = passes.backward_pass(
            operands, saved.errors, d_results, options.method, size
        )
        return found

    gradients: Operands = jax.lax.platform_dependent(
        *kept, d_results, cpu=partial(with_bfloat16_as_bits, on_cpu), default=elsewhere
    )
    return (gradients,)


_forward_with_rule = jax.custom_vjp(_forward, nondiff_argnums=(1,))
_forward_with_rule.defvjp(_forward_for_rule, _backward)


def _check_for_kernels(operands: Operands, implementation: str) -> None:
    """Refuses what only plain JAX takes."""
    for holds, what, got in (
        (operands.tokens.per_channel, "g of shape [B, T, Hv]", "per-channel decay"),
        (is_symbolic(*operands.tokens.v.shape[:2]), "fixed sizes", "a symbolic B or T"),
    ):
        if holds:
            raise ValueError(
                f"implementation={implementation!r} takes {what}; got {got} "
                f"('xla' has no such limit)"
            )


def _run_whole(operands: Operands, options: Options) -> Results:
    method, chunk_size, custom_vjp, implementation = options
    plain = partial(_forward, options=options._replace(custom_vjp=False))
    # No kernel is a default until it has run on its device.
    if implementation is None or implementation == "xla":
        if not custom_vjp:
            return plain(operands)
        return with_forward_mode(lambda x: _forward_with_rule(x, options), plain)(operands)
    _check_for_kernels(operands, implementation)
    pallas.check_call(implementation, operands, chunk_size, custom_vjp)
    return with_forward_mode(lambda x: pallas.run_kernels(x, method, implementation, plain), plain)(
        operands
    )


def _run(operands: Operands, options: Options) -> Results:
    """Pads a symbolic length to whole chunks, so that it is known to hold one."""
    length = operands.tokens.v.shape[1]
    if not is_symbolic(length):
        return _run_whole(operands, options)
    spare = round_up(length, options.chunk_size or ACCELERATOR_CHUNK) - length

    def pad(x: Array) -> Array:
        widths = [(0, spare if axis == 1 else 0, 0) for axis in range(x.ndim)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

    tokens, presence = jax.tree.map(pad, (operands.tokens, operands.presence))
    out, states = _run_whole(operands._replace(tokens=tokens, presence=presence), options)
    return jax.lax.slice_in_dim(out, 0, length, axis=1), states


@partial(jax.jit, static_argnames="options")
def run_chunked(
    operands: Operands, segment_ids: Int[Array, "B T"] | None, options: Options
) -> Results:
    """The outputs and final states of a call with at least one token."""
    if segment_ids is None:
        return _run(operands, options)

    tokens, states = operands.tokens, operands.states
    documents = documents_from_ids(segment_ids)
    spoiled, ends_spoiled = find_spoiled(tokens, states, documents)
    presence = jnp.where(spoiled, np.nan, documents.live[..., None].astype(np.float32))
    # A gate of -inf forgets exactly, since no decay here is a difference of running sums.
    restarts = jnp.expand_dims(documents.restarts, range(2, tokens.g.ndim))
    tokens = tokens._replace(g=jnp.where(restarts, -np.inf, tokens.g))
    states = keep(jnp.isfinite(states), states)
    out, states = _run(Operands(tokens, operands.scale, states, presence), options)
    return out, jnp.where(ends_spoiled[..., None, None], np.nan, states)
