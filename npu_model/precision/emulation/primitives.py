"""What each of JAX's primitives becomes on the chip. One that is in no table is run as written."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import Arithmetic, functions, unguarded
from npu_model.numerics.arithmetic import Function, Operation
from npu_model.numerics.formats import TYPE_NAMES
from npu_model.numerics.guarded import hidden, pin, with_tangent_of

Params = Mapping[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These keep a weight what it is, so that a product can be named after it.
VIEWS = _names(
    """
    broadcast_in_dim convert_element_type copy copy_p device_put dynamic_slice name reshape
    reshard rev sharding_constraint slice split squeeze stop_gradient transpose
    """
)
# These round nothing, and so give the same values in a wider type.
EXACT_IN_ANY_TYPE = VIEWS | _names(
    """
    abs argmax argmin ceil clamp concatenate cummax cummin dynamic_update_slice eq floor gather
    ge gt is_finite le le_to lt lt_to max min ne neg optimization_barrier pad reduce_max
    reduce_min reduce_precision reduce_window_max reduce_window_min rem round scatter
    scatter-max scatter-min select_n sign sort stack tile top_k unstack
    """
)
# The chip's form of these is not known. XLA computes them in the working type.
COMPUTED_BY_XLA = _names(
    """
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt conv_general_dilated cos
    cosh cumlogsumexp cumprod cumsum digamma erf erf_inv erfc exp2 expm1 igamma igammac lgamma
    log1p log2 pow ragged_dot_general reduce_prod reduce_window_sum scatter-add scatter-mul
    scatter-sub sin sinh tan tanh
    """
)
_SCATTERS: dict[str, Function] = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-max": lax.scatter_max,
    "scatter-min": lax.scatter_min,
    "scatter-mul": lax.scatter_mul,
    "scatter-sub": lax.scatter_sub,
}


def float_type(aval: Any) -> str | None:
    """The name of a value's type, if it is a float of at most 32 bits. Those are emulated."""
    name = aval.dtype.name if isinstance(aval, jax.core.ShapedArray) else None
    return name if name in TYPE_NAMES and name != "float64" else None


def bind(primitive: Any, params: Params, *operands: Any) -> Any:
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def bind_widened(primitive: Any, params: Params, *operands: Any) -> Any:
    """`bind` for floats that are wider than those which the primitive was traced with."""
    if primitive.name in _SCATTERS:
        # Its own parameters hold the update as a jaxpr of the old type.
        options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
        return _SCATTERS[primitive.name](*operands, params["dimension_numbers"], **options)
    if "preferred_element_type" in params:
        highest = (lax.Precision.HIGHEST,) * 2
        params = {**params, "preferred_element_type": None, "precision": highest}
    return bind(primitive, params, *operands)


def by_xla(primitive: Any, params: Params, operands: list[Array]) -> tuple[Operation, list[Array]]:
    """One of `COMPUTED_BY_XLA` as an operation on its float operands, and those."""
    floats = [at for at, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.floating)]

    def mathematics(*values: Array) -> Array:
        given = dict(zip(floats, values, strict=True))
        result: Array = bind_widened(
            primitive, params, *(given.get(at, x) for at, x in enumerate(operands))
        )
        return result

    def rounded(arithmetic: Arithmetic, *values: Array) -> Array:
        return pin(mathematics(*hidden(list(map(arithmetic.widen, values)))))

    return Operation(primitive.name, rounded, mathematics), [operands[at] for at in floats]


def _log(arithmetic: Arithmetic, x: Array) -> Array:
    x = arithmetic.widen(x)
    if arithmetic.exp == "native":
        return pin(lax.log(x))
    return with_tangent_of(functions.log(arithmetic, lax.stop_gradient(x)), lax.log(x))


def _rsqrt(ar: Arithmetic, x: Array) -> Array:
    # The Rsqrt instruction is coarse, so the vendor's norms divide by a root.
    return ar.divide(1.0, ar.sqrt(x))


def _logistic(ar: Arithmetic, x: Array) -> Array:
    return ar.divide(1.0, ar.add(1.0, ar.exponential(lax.neg(x))))


def _power(exponent: int, ar: Arithmetic, x: Array) -> Array:
    """By repeated squaring."""
    if exponent < 0:
        return ar.divide(1.0, _power(-exponent, ar, x))
    if exponent < 2:
        return x if exponent else jnp.ones_like(x)
    even = _power(exponent // 2, ar, ar.mul(x, x))
    return ar.mul(x, even) if exponent % 2 else even


def _steps(kind: str, steps: Function, mathematics: Function) -> Callable[..., Array]:
    """Operations that count as one site, and differentiate as `mathematics`."""

    def rounded(ar: Arithmetic, x: Array) -> Array:
        x = ar.widen(x)
        return with_tangent_of(steps(ar, lax.stop_gradient(x)), mathematics(x))

    operation = Operation(kind, rounded, mathematics, composite=True)
    return lambda ar, params, x: ar._apply(operation, x)


@functools.cache
def _integer_power(exponent: int) -> Callable[..., Array]:
    steps = functools.partial(_power, exponent)
    return _steps("integer_pow", steps, lambda x: lax.integer_pow(x, exponent))


def _plain_sum(x: Array) -> Array:
    return x.sum(0)


def _tree_sum(ar: Arithmetic, x: Array) -> Array:
    return unguarded.summed(ar, unguarded.neighbours, x)


_first_axis_sum = _steps("sum", _tree_sum, _plain_sum)


def _sum(ar: Arithmetic, params: Params, x: Array) -> Array:
    axes = sorted(params["axes"])
    terms = jnp.moveaxis(x, axes, range(len(axes)))
    terms = terms.reshape(np.prod(terms.shape[: len(axes)], dtype=int), *terms.shape[len(axes) :])
    return _first_axis_sum(ar, params, terms) if len(terms) else _plain_sum(terms)


def _method(name: str) -> Callable[..., Array]:
    return lambda ar, params, *operands: getattr(ar, name)(*operands)


_LOG = Operation("log", _log, lax.log)

# By primitive: its site's kind, and `(arithmetic, params, *operands)`.
ON_THE_CHIP: dict[str, tuple[str, Callable[..., Array]]] = {
    "add": ("add", _method("add")),
    "add_any": ("add", _method("add")),
    "sub": ("sub", _method("sub")),
    "mul": ("mul", _method("mul")),
    "div": ("div", _method("divide")),
    "exp": ("exp", _method("exponential")),
    "sqrt": ("sqrt", _method("sqrt")),
    "square": ("mul", lambda ar, params, x: ar.mul(x, x)),
    "log": ("log", lambda ar, params, x: ar._apply(_LOG, x)),
    "rsqrt": ("rsqrt", _steps("rsqrt", _rsqrt, lax.rsqrt)),
    "logistic": ("logistic", _steps("logistic", _logistic, lax.logistic)),
    "integer_pow": (
        "integer_pow",
        lambda ar, params, x: _integer_power(params["y"])(ar, params, x),
    ),
    "reduce_sum": ("sum", _sum),
}
