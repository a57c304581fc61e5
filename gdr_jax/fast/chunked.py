"""The chunked rule on checked arrays: packing, the choice of schedule, and the derivative rule."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gdr_jax.fast.packing import documents_from_ids, find_spoiled
from gdr_jax.fast.passes import Method, Operands, Results, backward_pass, forward_pass
from gdr_jax.fast.schedule import Schedule
from gdr_jax.fast.slicing import with_bfloat16_as_bits
from gdr_jax.fast.tokens import keep

Result = TypeVar("Result")

# On a CPU, short chunks waste the least arithmetic and a tile's states should stay in cache.
# The backward pass stores a state for each chunk of a tile: longer chunks and smaller tiles.
CPU_FORWARD = Schedule(chunk_size=8, tile_state_bytes=2**20)
CPU_BACKWARD = Schedule(chunk_size=32, tile_state_bytes=2**17)
ACCELERATOR = Schedule(chunk_size=64, tile_state_bytes=None)


class Options(NamedTuple):
    """What the caller fixed at compile time."""

    method: Method
    chunk_size: int | None
    custom_vjp: bool


def _run_on_this_platform(
    run: Callable[..., Result], on_cpu: Schedule, options: Options, operands: Operands, *rest: Array
) -> Result:
    length = operands.tokens.v.shape[1]

    def following(schedule: Schedule) -> Callable[..., Result]:
        size = min(options.chunk_size or schedule.chunk_size, length)
        return partial(run, method=options.method, schedule=schedule._replace(chunk_size=size))

    result: Result = jax.lax.platform_dependent(
        operands,
        *rest,
        cpu=partial(with_bfloat16_as_bits, following(on_cpu)),
        default=following(ACCELERATOR),
    )
    return result


def _forward(operands: Operands, options: Options) -> Results:
    return _run_on_this_platform(forward_pass, CPU_FORWARD, options, operands)


def _forward_keeping_inputs(operands: Operands, options: Options) -> tuple[Results, Operands]:
    return _forward(operands, options), operands


def _backward(options: Options, operands: Operands, d_results: Results) -> tuple[Operands]:
    return (_run_on_this_platform(backward_pass, CPU_BACKWARD, options, operands, *d_results),)


_forward_with_rule = jax.custom_vjp(_forward, nondiff_argnums=(1,))
_forward_with_rule.defvjp(_forward_keeping_inputs, _backward)


@partial(jax.jit, static_argnames="options")
def run_chunked(
    operands: Operands, segment_ids: Int[Array, "B T"] | None, options: Options
) -> Results:
    """The outputs and final states of a call with at least one token."""
    run = _forward_with_rule if options.custom_vjp else _forward
    # Under `shard_map`, each device's share of scale's gradient differs as the tokens do.
    zero = jnp.zeros_like(operands.tokens.v, operands.scale.dtype, ())
    operands = operands._replace(scale=operands.scale + zero)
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
