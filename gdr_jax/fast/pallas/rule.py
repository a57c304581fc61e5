"""The kernels as one differentiable function, and the calls that they can take."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gdr_jax.fast.operands import Method, Operands, Results
from gdr_jax.fast.pallas.kernels import Arrays
from gdr_jax.fast.pallas.passes import CHUNK_SIZES, backward_pass, forward_pass

# On-chip memory sets these. On a GPU, types wider than bfloat16 halve the first.
MOST_KEY_CHANNELS = 256
MOST_TPU_STATE_TILES = 16


def check_call(
    implementation: str, operands: Operands, chunk_size: int | None, custom_vjp: bool
) -> None:
    """Refuses a call that these kernels cannot take."""

    def require(holds: bool, what: str, got: object) -> None:
        if not holds:
            raise ValueError(
                f"implementation={implementation!r} takes {what}; got {got} "
                f"('xla' has no such limit)"
            )

    k, v, size = operands.tokens.k, operands.tokens.v, CHUNK_SIZES[implementation]
    group, key_dim, value_dim = v.shape[2] // k.shape[2], k.shape[3], v.shape[3]
    on_gpu = implementation == "pallas_gpu"
    most = MOST_KEY_CHANNELS // (2 if on_gpu and k.dtype != jnp.bfloat16 else 1)
    tiles = group * -(-key_dim // size) * -(-value_dim // size)
    require(k.dtype != jnp.float64, "q, k and v in bfloat16, float16 or float32", k.dtype)
    require(key_dim <= most, f"Dk up to {most} in {k.dtype}", key_dim)
    require(
        on_gpu or tiles <= MOST_TPU_STATE_TILES,
        f"up to {MOST_TPU_STATE_TILES} tiles of {size} x {size} in the states of one key head",
        f"{tiles}, for Hv / H = {group}, Dk = {key_dim} and Dv = {value_dim}",
    )
    require(chunk_size in (None, size), f"chunk_size None or {size}", chunk_size)
    require(custom_vjp, "only custom_vjp=True", custom_vjp)


def run_kernels(
    operands: Operands, method: Method, implementation: str, plain: Callable[[Operands], Results]
) -> Results:
    """The outputs and final states. `plain`, the same rule in JAX, gives higher derivatives."""
    forward = partial(forward_pass, method=method, implementation=implementation)

    @jax.custom_jvp
    def saving(operands: Operands) -> tuple[Results, Arrays]:
        return forward(operands, save=True)

    @saving.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        results, saved = saving(*primals)
        changes = jax.jvp(plain, primals, tangents)[1]
        return (results, saved), (changes, jax.tree.map(jnp.zeros_like, saved))

    @jax.custom_jvp
    def gradients(saved: Arrays, operands: Operands, d_results: Results) -> Operands:
        return backward_pass(operands, saved, d_results, method, implementation)

    def plain_gradients(operands: Operands, d_results: Results) -> Operands:
        return Operands(*jax.vjp(plain, operands)[1](d_results)[0][:3])

    @gradients.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return gradients(*primals), jax.jvp(plain_gradients, primals[1:], tangents[1:])[1]

    def forward_for_rule(operands: Operands) -> tuple[Results, tuple[Arrays, Operands]]:
        results, saved = saving(operands)
        return results, (saved, operands)

    rule = jax.custom_vjp(lambda operands: forward(operands, save=False)[0])
    rule.defvjp(forward_for_rule, lambda kept, d_results: (gradients(*kept, d_results),))
    results: Results = rule(operands)
    return results
