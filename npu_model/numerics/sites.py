"""Rounding sites: arithmetics that know the name of each rounding, and can change chosen ones.

A reference never asks which kind of arithmetic it has. The two things that depend on it, an
analytic derivative and the type of an output, go through `with_derivative` and `as_output`.
"""

import abc
import dataclasses
import fnmatch
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import mmad
from npu_model.numerics.arithmetic import (
    EXACT,
    Arithmetic,
    Function,
    Operation,
    as_arithmetic,
    working_types,
)
from npu_model.numerics.formats import (
    FormatLike,
    Rounding,
    as_format,
    from_wide,
    round_wide,
    to_wide,
)
from npu_model.numerics.guarded import pin, with_tangent_of


def change_sites(
    changes: Mapping[str, Rounding | FormatLike], *, arithmetic: Arithmetic = EXACT
) -> Arithmetic:
    """`arithmetic` with some rounding sites changed. All others keep their bits.

    A changed operation is computed in float64 and rounded once; a changed sum or product is
    rounded so at each of its steps. Outputs may then come in the working type.
    With a format wider than fp32, such as "exact", the working type becomes float64 and the other
    sites still round as before.

    Args:
        changes: For each site a format, or a `Rounding`. `rounding_sites` lists a kernel's names.
            A name may be a pattern such as "*.lo"; the last that matches holds.
        arithmetic: How the other sites round. It may have changes of its own.

    Returns:
        A hashable `Arithmetic` for any reference.

    Example:
        >>> coarse = change_sites({"state": "float8_e5m2"})
        >>> [float(coarse.round_to(1.3, "float16", site=site)) for site in ("state", "other")]
        [1.25, 1.2998046875]
    """
    if not isinstance(changes, Mapping) or not all(isinstance(site, str) for site in changes):
        raise TypeError(f"changes must map site names to formats or Roundings; got {changes!r}")
    listed = [(site, x if isinstance(x, Rounding) else Rounding(x)) for site, x in changes.items()]
    if not isinstance(as_arithmetic(arithmetic), Changed):
        arithmetic = Changed(**hardware_fields(arithmetic))
    assert isinstance(arithmetic, Changed)
    fields: dict[str, Any] = {"changes": (*arithmetic.changes, *listed)}
    wider = any(x.format and not as_format(x.format).fits_float32 for _, x in listed)
    if wider and arithmetic.working_type == "float32":
        fields |= {"working_type": "float64", "widened": True}
    return dataclasses.replace(arithmetic, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sited(Arithmetic, abc.ABC):
    """A cast is named by its `site`, and an operation by the scope and its kind: "Vn.mmad"."""

    scope: str = ""
    inside: str | None = None  # the site of the composite operation that is running

    @property
    def names_sites(self) -> bool:
        return True

    def at(self, scope: str) -> Self:
        return dataclasses.replace(self, scope=scope)

    @abc.abstractmethod
    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        """The result of the rounding called `site`."""

    def _apply(self, operation: Operation, *operands: Any, site: str | None = None) -> Array:
        if site is None:
            scoped = f"{self.scope}.{operation.kind}" if self.scope else operation.kind
            site = self.inside or scoped
        return self.at_site(site, operation, *operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Changed(Sited):
    """What `change_sites` returns."""

    changes: tuple[tuple[str, Rounding], ...] = ()
    widened: bool = False  # float64 only carries the values; unchanged operations round to fp32

    def __post_init__(self) -> None:
        _ = self.plain  # which checks the fields

    @property
    def plain(self) -> Arithmetic:
        """The arithmetic of the sites that are not changed."""
        fields = hardware_fields(self)
        fields["working_type"] = "float32" if self.widened else self.working_type
        return Arithmetic(**fields)

    def change_at(self, site: str) -> Rounding | None:
        found = [x for pattern, x in self.changes if fnmatch.fnmatchcase(site, pattern)]
        return found[-1] if found else None

    def format_at(self, site: str, operation: Operation) -> str:
        change = self.change_at(site) or Rounding()
        return str(change.format or operation.format or self.plain.working_type)

    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        unchanged = self.change_at(site) is None
        if unchanged and not self.widened:
            return operation(self.plain, *operands)
        with jax.enable_x64(True):
            arrays = [x if is_mask(x) else self.widen(x) for x in operands]
            fixed = [lax.stop_gradient(x) for x in arrays]
            if operation.composite:
                value = operation(dataclasses.replace(self, inside=site), *fixed)
            elif operation.format and unchanged:
                # The hardware casts from fp32.
                value = operation(self.plain, from_wide(fixed[0], self.plain.dtype))
                value = value if value.dtype.itemsize == 2 else to_wide(value)
            else:
                value = _rounded_from_float64(self.at(""), site, operation, *fixed)
            return with_tangent_of(value, unrounded(operation.unrounded, *arrays))

    def rounder(self, site: str, operation: Operation) -> mmad.Rounder:
        """Rounds float64 values as this site does."""
        change, is_hf32 = self.change_at(site) or Rounding(), operation.format == "hf32"
        name = self.format_at(site, operation)
        target = as_format((8, self.hf32_bits) if name == "hf32" else name)
        mode = change.mode or (self.hf32_rounding if is_hf32 or name == "hf32" else "ties_even")
        casts_to_16_bits = operation.format is not None and not is_hf32
        saturate = change.saturate or (casts_to_16_bits and self.narrowing == "saturate")
        high, low = change.key or (0, 0)
        words = np.array([high ^ zlib.crc32(site.encode()), low], np.uint32)
        return lambda x: round_wide(x, target, mode, jnp.asarray(words), saturate=saturate)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rounded_from_float64(
    arithmetic: Changed, site: str, operation: Operation, *operands: Array
) -> Array:
    rounder, wide = arithmetic.rounder(site, operation), list(map(to_wide, operands))
    if operation.method == "matmul_add":
        depth = mmad.STEP_DEPTHS[dict(operation.options)["operands"]]
        return from_wide(mmad.rounded_by(rounder, arithmetic.mmad, depth, *wide), arithmetic.dtype)
    result = rounder(pin(unrounded(operation.unrounded, *wide)))
    if arithmetic.change_at(site) is None:
        # Operands that no wider site has touched get the hardware's own Exp, Div and flushing.
        narrow = [from_wide(x, arithmetic.plain.dtype) for x in wide]
        exact = [to_wide(x) == y for x, y in zip(narrow, wide, strict=True)]
        own = to_wide(operation(arithmetic.plain, *narrow))
        with jax.numpy_rank_promotion("allow"):
            result = jnp.where(functools.reduce(jnp.logical_and, exact), own, result)
    return from_wide(result, arithmetic.dtype)


def hardware_fields(arithmetic: Arithmetic) -> dict[str, Any]:
    """The fields that every `Arithmetic` has."""
    return {field.name: getattr(arithmetic, field.name) for field in dataclasses.fields(Arithmetic)}


def unrounded(mathematics: Function, *operands: Array) -> Array:
    """An operation's unrounded result, whatever the caller's flags say about ranks."""
    with jax.numpy_rank_promotion("allow"):
        return mathematics(*operands)


def is_mask(x: Any) -> bool:
    return getattr(x, "dtype", None) == np.bool_


def with_derivative(tangent: Function) -> Callable[[Function], Function]:
    """Gives `function(arithmetic, settings, *arrays)` an analytic derivative.

    That would hide the function's roundings from an error budget, so it is left off where they are
    named sites. JAX then differentiates the function itself.

    Args:
        tangent: `(arithmetic, settings, result, arrays, tangents)`: the result's tangent. That of
            an array which is held fixed is a `SymbolicZero`.
    """

    def decorate(function: Function) -> Function:
        # JAX may trace these two long after the caller has left its own x64 context.
        @functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
        def analytic(arithmetic: Arithmetic, settings: Any, *arrays: Any) -> Array:
            with working_types(arithmetic):
                return function(arithmetic, settings, *arrays)

        @functools.partial(analytic.defjvp, symbolic_zeros=True)
        def rule(arithmetic: Arithmetic, settings: Any, arrays: Any, tangents: Any) -> Any:
            with working_types(arithmetic):
                result = analytic(arithmetic, settings, *arrays)
                return result, tangent(arithmetic, settings, result, arrays, tangents)

        @functools.wraps(function)
        def chosen(arithmetic: Arithmetic, settings: Any, *arrays: Any) -> Array:
            holds_sites = isinstance(arithmetic, Sited) and arithmetic.inside is None
            return (function if holds_sites else analytic)(arithmetic, settings, *arrays)

        return chosen

    return decorate


def as_output(arithmetic: Arithmetic, x: Array, dtype: np.dtype[Any]) -> Array:
    """`x`, which is rounded to `dtype` already, as an array of that type.

    Where sites are named it stays in the working type, since a changed cast may give values that
    `dtype` cannot hold.
    """
    if arithmetic.names_sites:
        return x
    return arithmetic.narrow(x, dtype) if dtype.itemsize == 2 else x.astype(dtype)
