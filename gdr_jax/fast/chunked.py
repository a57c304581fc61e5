"""The chunked rule on checked arrays: packing, the choice of schedule, and the derivative rule."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gdr_jax.fast.packing import documents_from_ids, find_spoiled
from gdr_jax.fast.passes import Method, Operands, backward_pass, forward_pass
from gdr_jax.fast.schedule import Schedule
from gdr_jax.fast.tokens import keep

Result = TypeVar("Result")

# On a CPU, short chunks waste the least arithmetic and a tile's states should stay in cache.
# The backward pass stores a state for each chunk of a tile: longer chunks and smaller tiles.
CPU_FORWARD = Schedule(chunk_size=8, tile_state_bytes=2**20)
CPU_BACKWARD = Schedule(chunk_size=16, tile_state_bytes=2**16)
ACCELERATOR = Schedule(chunk_size=64, tile_state_bytes=None)


class Options(NamedTuple):
    """What the caller fixed at compile time."""

    method: Method
    chunk_size: int | None
    custom_vjp: bool


def _on_this_platform(
    run: Callable[[Schedule], Result], on_cpu: Schedule, operands: Operands, options: Options
) -> Result:
    length = operands.tokens.v.shape[1]

    def branch(schedule: Schedule) -> Callable[[], Result]:
        size = min(options.chunk_size or schedule.chunk_size, length)
        return lambda: run(schedule._replace(chunk_size=size))

    result: Result = jax.lax.platform_dependent(cpu=branch(on_cpu), default=branch(ACCELERATOR))
    return result


def _forward(operands: Operands, options: Options) -> tuple[Array, Array]:
    run = partial(forward_pass, operands, options.method)
    return _on_this_platform(run, CPU_FORWARD, operands, options)


def _forward_keeping_inputs(
    operands: Operands, options: Options
) -> tuple[tuple[Array, Array], Operands]:
    return _forward(operands, options), operands


def _backward(options: Options, operands: Operands, d: tuple[Array, Array]) -> tuple[Operands]:
    run = partial(backward_pass, operands, *d, options.method)
    return (_on_this_platform(run, CPU_BACKWARD, operands, options),)


_forward_with_rule = jax.custom_vjp(_forward, nondiff_argnums=(1,))
_forward_with_rule.defvjp(_forward_keeping_inputs, _backward)


@partial(jax.jit, static_argnames="options")
def run_chunked(
    operands: Operands, segment_ids: Int[Array, "B T"] | None, options: Options
) -> tuple[Array, Array]:
    """The outputs and final states of a call with at least one token."""
    run = _forward_with_rule if options.custom_vjp else _forward
    if segment_ids is None:
        return run(operands, options)

    tokens, states = operands.tokens, operands.states
    documents = documents_from_ids(segment_ids)
    spoiled, ends_spoiled = find_spoiled(tokens, states, documents)
    presence = jnp.where(spoiled, np.nan, documents.live[..., None].astype(np.float32))
    # A gate of -inf forgets exactly, since no decay here is a difference of running sums.
    tokens = tokens._replace(g=jnp.where(documents.restarts[..., None], -np.inf, tokens.g))
    states = keep(jnp.isfinite(states), states)
    out, states = run(Operands(tokens, operands.scale, states, presence), options)
    return out, jnp.where(ends_spoiled[..., None, None], np.nan, states)
