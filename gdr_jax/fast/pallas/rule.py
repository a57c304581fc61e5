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


def find_refusal(
    implementation: str, operands: Operands, chunk_size: int | None, custom_vjp: bool
) -> str | None:
    """Why these kernels cannot take a call, if they cannot."""
    k, v, size = operands.tokens.k, operands.tokens.v, CHUNK_SIZES[implementation]
    group, key_dim, value_dim = v.shape[2] // k.shape[2], k.shape[3], v.shape[3]
    on_gpu, name = implementation == "pallas_gpu", f"implementation={implementation!r}"
    most = MOST_KEY_CHANNELS // (2 if on_gpu and k.dtype != jnp.bfloat16 else 1)
    tiles = group * -(-key_dim // size) * -(-value_dim // size)
    if k.dtype == jnp.float64:
        return f"{name} takes q, k and v in bfloat16, float16 or float32; got float64"
    if key_dim > most:
        return f"{name} takes Dk up to {most} in {k.dtype}; got {key_dim}"
    if not on_gpu and tiles > MOST_TPU_STATE_TILES:
        return (
            f"{name} takes up to {MOST_TPU_STATE_TILES} tiles of {size} x {size} in the states of "
            f"one key head; got {tiles}, for Hv / H = {group}, Dk = {key_dim} and Dv = {value_dim}"
        )
    if chunk_size not in (None, size):
        return f"{name} takes chunk_size None or {size}; got {chunk_size}"
    if not custom_vjp:
        return f"{name} takes only custom_vjp=True, since JAX cannot differentiate a kernel"
    return None


def suits_gpu(operands: Operands) -> bool:
    """Whether the GPU kernels should be the default: for bfloat16, where they have been run."""
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    return bool(capability == "9.0" and operands.tokens.k.dtype == jnp.bfloat16)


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
