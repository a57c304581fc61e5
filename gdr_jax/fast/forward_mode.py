"""Forward-mode derivatives for a function that has a hand-written gradient.

JAX refuses `jax.jvp` of a `jax.custom_vjp`. But it gets reverse mode by transposing forward mode.
So the derivative here is one linear primitive, which runs as the plain function's JVP and
transposes to the hand-written gradient. Whichever of the two is not used is never compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Inputs = TypeVar("Inputs")
Arrays = Sequence[Array]
Outputs = tuple[Array, Array]


class LinearMap(NamedTuple):
    """A map and its transpose. Both take `fixed` arrays first, in which they are not linear."""

    apply: Callable[[Arrays, Arrays], Arrays]
    transpose: Callable[[Arrays, Arrays], Arrays]
    fixed: int
    result_types: tuple[Any, ...]


def _apply(*arrays: Array, linear: LinearMap) -> Arrays:
    return linear.apply(arrays[: linear.fixed], arrays[linear.fixed :])


def _transpose(cotangents: Any, *arrays: Any, linear: LinearMap) -> list[Array | None]:
    cotangents = [ad.instantiate_zeros(x) for x in cotangents]  # type: ignore[no-untyped-call]
    found = [None] * linear.fixed + list(linear.transpose(arrays[: linear.fixed], cotangents))
    return [d if ad.is_undefined_primal(x) else None for x, d in zip(arrays, found, strict=True)]  # type: ignore[no-untyped-call]


def _differentiate(arrays: Any, tangents: Any, *, linear: LinearMap) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *x: _apply(*x, linear=linear), tuple(arrays), tangents)


def _batch(arrays: Any, axes: Any, *, linear: LinearMap) -> tuple[Arrays, list[int]]:
    fixed_axes, tangent_axes = tuple(axes[: linear.fixed]), tuple(axes[linear.fixed :])

    def apply(fixed: Arrays, tangents: Arrays) -> Arrays:
        return jax.vmap(linear.apply, (fixed_axes, tangent_axes))(tuple(fixed), tuple(tangents))

    def transpose(fixed: Arrays, cotangents: Arrays) -> Arrays:
        found = jax.vmap(linear.transpose, (fixed_axes, 0))(tuple(fixed), cotangents)
        pairs = zip(found, tangent_axes, strict=True)
        return [d.sum(0) if axis is None else jnp.moveaxis(d, 0, axis) for d, axis in pairs]

    def zeros(*_: Array) -> Arrays:
        return [ad.zeros_like_aval(x) for x in linear.result_types]

    types = jax.make_jaxpr(jax.vmap(zeros, tuple(axes)))(*arrays).out_avals
    batched = LinearMap(apply, transpose, linear.fixed, tuple(types))
    return _linear_p.bind(*arrays, linear=batched), [0] * len(types)  # type: ignore[no-untyped-call]


_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)  # type: ignore[no-untyped-call]
_linear_p.def_abstract_eval(lambda *_, linear: linear.result_types)  # type: ignore[no-untyped-call]
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _differentiate
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=True))


def with_forward_mode(
    function: Callable[[Inputs], Outputs], plain: Callable[[Inputs], Outputs]
) -> Callable[[Inputs], Outputs]:
    """`function` with its own gradient, and the JVP of `plain`, which computes the same values."""

    def derivative(primals: tuple[Inputs], tangents: tuple[Inputs]) -> Any:
        (point, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [n for n, x in enumerate(changes) if not isinstance(x, SymbolicZero)]

        def of_moving(run: Callable[..., Outputs], point: Arrays) -> Callable[..., Arrays]:
            def moved(*values: Array) -> Arrays:
                given = dict(zip(moving, values, strict=True))
                leaves = [given.get(n, x) for n, x in enumerate(point)]
                return list(run(*jax.tree.unflatten(structure, leaves)))

            return moved

        results, pull_back = jax.vjp(of_moving(function, point), *(point[n] for n in moving))
        fixed, fixed_structure = jax.tree.flatten((point, pull_back))

        def apply(fixed: Arrays, changes: Arrays) -> Arrays:
            point, _ = jax.tree.unflatten(fixed_structure, fixed)
            start = [point[n] for n in moving]
            return jax.jvp(of_moving(plain, point), start, list(changes))[1]  # type: ignore[no-any-return]

        def transpose(fixed: Arrays, cotangents: Arrays) -> Arrays:
            _, pull_back = jax.tree.unflatten(fixed_structure, fixed)
            return pull_back(list(cotangents))  # type: ignore[no-any-return]

        linear = LinearMap(apply, transpose, len(fixed), tuple(map(jax.typeof, results)))
        slopes = _linear_p.bind(*fixed, *(changes[n] for n in moving), linear=linear)  # type: ignore[no-untyped-call]
        return tuple(results), tuple(slopes)

    both = jax.custom_jvp(function)
    both.defjvp(derivative, symbolic_zeros=True)
    return both
