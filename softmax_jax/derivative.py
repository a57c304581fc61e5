"""The output alone, with the analytic derivative in place of that of the stages."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from npu_model.numerics.arithmetic import working_types
from softmax_jax.stages import Settings, compute
from softmax_jax.unguarded import for_softmax


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _output(settings: Settings, x: Array, where: Array | None) -> Array:
    # ARA Online has a product that feeds a sum, so it keeps every guard.
    if settings.template != "ara_online":
        settings = settings._replace(arithmetic=for_softmax(settings.arithmetic))
    with working_types(settings.arithmetic):
        return compute(settings, x, where, {})["y"]


@_output.defjvp
def _derivative(
    settings: Settings, arguments: tuple[Array, Array | None], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    (x, where), (dx, _) = arguments, tangents
    # JAX may trace this long after the caller has left its own x64 context.
    with working_types(settings.arithmetic):
        y = _output(settings, x, where)
        # The checkpoint keeps y itself for the backward pass, and not a widened copy.
        return y, jax.checkpoint(functools.partial(_tangent, settings))(y, dx, where)


def _tangent(settings: Settings, y: Array, dx: Array, where: Array | None) -> Array:
    """`dy = y (dx - sum(y dx))`, in the working type."""

    def kept(values: Array) -> Array:
        # A select and not y's zero, since what is masked out may be infinite or NaN.
        return values if where is None else jnp.where(where, values, 0)

    dtype = settings.arithmetic.dtype
    wide, dx = y.astype(dtype), kept(dx.astype(dtype))
    mean = jnp.sum(wide * dx, settings.axis if y.ndim else None, keepdims=True)
    return kept(wide * (dx - mean)).astype(y.dtype)


@functools.partial(jax.jit, static_argnums=0)
def output(settings: Settings, x: Array, where: Array | None) -> Array:
    # The analytic derivative would hide the roundings from an error budget.
    if settings.arithmetic.names_sites:
        return compute(settings, x, where, {})["y"]
    y: Array = _output(settings, x, where)
    return y
