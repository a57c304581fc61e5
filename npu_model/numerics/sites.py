"""Rounding sites: arithmetics that know the name of each rounding, and can change chosen ones.

A reference never asks which kind of arithmetic it has. The two things that depend on it, an
analytic derivative and the type of an output, go through `with_derivative` and `as_output`.
"""

import abc
import dataclasses
import difflib
import fnmatch
import functools
import zlib
from collections.abc import Callable, Collection, Mapping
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
from npu_model.numerics.formats import as_format, from_wide, to_wide
from npu_model.numerics.guarded import NARROW_TYPES, pin, with_tangent_of
from npu_model.numerics.rounding import Cast, FormatLike, Rounding, apply_cast, as_rounding

_SITES_SHOWN = 80


class Site(str):
    """A site's full name. It also answers to `short`, which leaves out a caller's scopes."""

    short: str

    def __new__(cls, name: str, short: str = "") -> Self:
        site = super().__new__(cls, name)
        site.short = short or name
        return site


def matches(site: str, pattern: str) -> bool:
    names = site, getattr(site, "short", site)
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def matching_sites(patterns: Collection[str], sites: Collection[str]) -> set[str]:
    """The sites that `patterns` name. One that names none is refused: it is likely a typo."""
    found = set()
    for pattern in patterns:
        if not (named := {site for site in sites if matches(site, pattern)}):
            inside = [x for x in (f"{pattern}.*", f"{pattern}/*") if fnmatch.filter(sites, x)]
            if inside:
                raise ValueError(
                    f"{pattern!r} is a scope, not a rounding site; for the sites in it, write "
                    f"{' and '.join(map(repr, inside))}"
                )
            shown = difflib.get_close_matches(pattern, sites, _SITES_SHOWN, cutoff=0)
            more = f" and {len(sites) - len(shown)} more" if len(sites) > len(shown) else ""
            raise ValueError(
                f"no rounding site is called {pattern!r}; this call has "
                f"{', '.join(sorted(shown)) or 'none'}{more}"
            )
        found |= named
    return found


def change_sites(
    changes: Mapping[str, Rounding | FormatLike], *, arithmetic: Arithmetic = EXACT
) -> Arithmetic:
    """`arithmetic` with some rounding sites changed. All others keep their bits.

    A changed operation is computed in float64 and rounded once; a changed sum or product is
    rounded so at each of its steps. A result keeps its type, unless its own rounding is changed to
    a format that the type cannot hold: it then comes in the working type.
    With a format wider than fp32, such as "exact", the working type becomes float64 and the other
    sites still round as before.

    Args:
        changes: For each site a format, or a `Rounding`. `rounding_sites` lists a kernel's names.
            A name may be a pattern such as "*.lo"; the last that matches holds.
        arithmetic: How the other sites round. It may have changes of its own. With the default,
            a plain function keeps its chip's arithmetic under `emulate`, in a budget and in a
            sweep. To have the fields of `EXACT` there, pass `Arithmetic()`.

    Returns:
        A hashable `Arithmetic` for any reference.

    Example:
        >>> coarse = change_sites({"state": "float8_e5m2"})
        >>> [float(coarse.round_to(1.3, "float16", site=site)) for site in ("state", "other")]
        [1.25, 1.2998046875]
    """
    if not isinstance(changes, Mapping) or not all(isinstance(site, str) for site in changes):
        raise TypeError(f"changes must map site names to formats or Roundings; got {changes!r}")
    listed = [(site, as_rounding(x)) for site, x in changes.items()]
    if not isinstance(as_arithmetic(arithmetic), Changed):
        arithmetic = Changed(**hardware_fields(arithmetic), inherits=arithmetic is EXACT)
    assert isinstance(arithmetic, Changed)
    fields: dict[str, Any] = {"changes": (*arithmetic.changes, *listed)}
    wider = any(not x.cast.element.fits_float32 for _, x in listed)
    if wider and arithmetic.working_type == "float32":
        fields |= {"working_type": "float64", "widened": True}
    return dataclasses.replace(arithmetic, **fields)


def on_top_of(base: Arithmetic, arithmetic: Arithmetic) -> Arithmetic:
    """`base` with the changes of a `change_sites` that named no arithmetic; any other as it is."""
    if not (isinstance(arithmetic, Changed) and arithmetic.inherits):
        return arithmetic
    fields = hardware_fields(arithmetic.plain).items()
    replaced = {name: x for name, x in fields if x != getattr(EXACT, name)}
    result = change_sites({}, arithmetic=dataclasses.replace(base, **replaced))
    for site, rounding in arithmetic.changes:
        result = change_sites({site: rounding}, arithmetic=result)
    return result.at(arithmetic.scope) if arithmetic.scope else result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sited(Arithmetic, abc.ABC):
    """An operation is named by the scope and its kind, as "Vn.mmad", and a cast by its `site`."""

    scope: str = ""
    innermost: str = ""  # the last part of the scope
    cast_scope: str = ""  # the scope without a kernel's own stage: see `in_stage`
    inside: str | None = None  # the site of the composite operation that is running

    @property
    def names_sites(self) -> bool:
        return True

    def at(self, scope: str) -> Self:
        whole = joined(self.scope, scope) if scope else ""
        return dataclasses.replace(self, scope=whole, innermost=scope, cast_scope=whole)

    @property
    @abc.abstractmethod
    def unsited(self) -> Arithmetic:
        """The arithmetic of operations that are no sites, in the same working type."""

    @abc.abstractmethod
    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        """The result of the rounding called `site`."""

    def _apply(self, operation: Operation, *operands: Any, site: str | None = None) -> Array:
        if site is not None:
            site = Site(joined(self.cast_scope, site), site)
        else:
            kind = operation.kind
            site = self.inside or Site(joined(self.scope, kind), joined(self.innermost, kind))
        return self.at_site(site, operation, *operands)


def joined(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name


def in_stage(arithmetic: Arithmetic, stage: str) -> Arithmetic:
    """`arithmetic.at(stage)` for operations alone: a value cast in two stages is one site."""
    if not isinstance(arithmetic, Sited):
        return arithmetic.at(stage)
    return dataclasses.replace(arithmetic.at(stage), cast_scope=arithmetic.cast_scope)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Changed(Sited):
    """What `change_sites` returns."""

    changes: tuple[tuple[str, Rounding], ...] = ()
    widened: bool = False  # float64 only carries the values; unchanged operations round to fp32
    inherits: bool = False  # no arithmetic was named, so `on_top_of` may supply one

    def __post_init__(self) -> None:
        _ = self.plain  # which checks the fields

    @property
    def plain(self) -> Arithmetic:
        """The arithmetic of the sites that are not changed."""
        fields = hardware_fields(self)
        fields["working_type"] = "float32" if self.widened else self.working_type
        return Arithmetic(**fields)

    @property
    def unsited(self) -> Arithmetic:
        return dataclasses.replace(self.at(""), changes=()) if self.widened else self.plain

    def change_at(self, site: str) -> Rounding | None:
        found = [x for pattern, x in self.changes if matches(site, pattern)]
        return found[-1] if found else None

    def rounding_at(self, site: str, operation: Operation) -> Rounding:
        """The site's change, with the site's own format if it names none."""
        change = self.change_at(site)
        if change is not None and change.format is not None:
            return change
        own = dict(operation.options).get("rounding")
        own = own or Rounding(operation.format or self.plain.working_type)
        if change is None:
            return own
        return dataclasses.replace(own, mode=change.mode, key=change.key, saturate=change.saturate)

    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        unchanged = self.change_at(site) is None
        if unchanged and (operation.idle or not self.widened):
            return operation(self.plain, *operands)
        rounding = self.rounding_at(site, operation)
        is_a_sum = operation.kind in ("mmad", "sum") or (
            operation.composite and not operation.method
        )
        if is_a_sum and rounding.cast.scaling is not None:
            raise ValueError(
                f"site {site!r} rounds in several steps, so it cannot have a scale; got "
                f"{rounding.format_text}: change the casts of its operands or result"
            )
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
                change = None if unchanged else rounding
                words = rounding.words
                words[0] ^= zlib.crc32(site.encode())
                alike = dataclasses.replace(self.at(""), changes=(), inside=None)
                value = _rounded_from_float64(alike, change, operation, words, *fixed)
                if operation.method == "narrow" and self.holds(operation.format, site):
                    value = stored(value, jnp.dtype(operation.format))
            return with_tangent_of(value, unrounded(operation.unrounded, *arrays))

    def holds(self, dtype: Any, site: str) -> bool:
        """Whether a type that holds what the site usually gives holds what it gives now."""
        change = self.change_at(site)
        return change is None or change.format is None or change.cast.fits(jnp.dtype(dtype))


def _cast_for(arithmetic: Arithmetic, rounding: Rounding, own_format: str | None) -> Cast:
    """How a chip carries out `rounding` in place of a cast to `own_format`, or of an operation."""
    cast = rounding.cast
    if rounding.format == "hf32":
        cast = cast._replace(element=as_format((8, arithmetic.hf32_bits)))
    if "hf32" in (rounding.format, own_format) and rounding.format != "hifloat8":
        cast = cast._replace(mode=rounding.mode or arithmetic.hf32_rounding)
    saturates = own_format not in (None, "hf32") and arithmetic.narrowing == "saturate"
    return cast._replace(saturate=cast.saturate or saturates)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rounded_from_float64(
    arithmetic: Changed, change: Rounding | None, operation: Operation, words: Array, *xs: Array
) -> Array:
    """It takes no site's name, so that like sites share a trace."""
    cast = _cast_for(arithmetic, change or Rounding("float32"), operation.format)
    wide = list(map(to_wide, xs))

    def rounder(x: Array) -> Array:
        return cast(x, words)

    if operation.method == "matmul_add":
        depth = mmad.STEP_DEPTHS[dict(operation.options)["operands"]]
        return from_wide(mmad.rounded_by(rounder, arithmetic.mmad, depth, *wide), arithmetic.dtype)
    result = rounder(pin(unrounded(operation.unrounded, *wide)))
    if change is None:
        # Operands that no wider site has touched get the hardware's own Exp, Div and flushing.
        narrow = [from_wide(x, arithmetic.plain.dtype) for x in wide]
        exact = [to_wide(x) == y for x, y in zip(narrow, wide, strict=True)]
        own = to_wide(operation(arithmetic.plain, *narrow))
        with jax.numpy_rank_promotion("allow"):
            result = jnp.where(functools.reduce(jnp.logical_and, exact), own, result)
    return from_wide(result, arithmetic.dtype)


def cast_to(arithmetic: Arithmetic, x: Array, format: Rounding | str, site: str) -> Array:
    """`arithmetic.round_to` for any format. To "float32" it is a site that rounds nothing."""
    if format == "float32":
        return rounding_point(arithmetic, x, "float32", site)
    if format == "hf32":
        return arithmetic.round_to_hf32(x, site=site)
    if format in ("float16", "bfloat16"):
        return arithmetic.round_to(x, str(format), site=site)
    rounding = as_rounding(format)
    operation = _ANY_CAST.using(format=rounding.format_text, rounding=rounding)
    return arithmetic._apply(operation, x, site=site)


def rounding_point(arithmetic: Arithmetic, x: Array, format: str, site: str) -> Array:
    """`x`, which has this format already. It is rounded only if `site` is changed."""
    return arithmetic._apply(_IDLE_CAST.using(format=format), x, site=site)


def cube_operands(
    arithmetic: Arithmetic, a: Array, b: Array, format: str, cast: Function
) -> tuple[Array, Array]:
    """[..., M, K] and [..., K, N] through `cast` at the sites "a" and "b".

    Both sites see K as the last axis, since that is where a scaled format's blocks must lie.
    """
    if not arithmetic.names_sites:
        return cast(arithmetic, a, format, "a"), cast(arithmetic, b, format, "b")
    return cast(arithmetic, a, format, "a"), cast(arithmetic, b.mT, format, "b").mT


def _any_cast(arithmetic: Arithmetic, x: Array, rounding: Rounding) -> Array:
    if arithmetic.narrowing == "none":
        return arithmetic.widen(x)
    cast = _cast_for(arithmetic, rounding, str(rounding.format))
    with jax.enable_x64(True):
        rounded: Array = apply_cast(arithmetic.widen(x), rounding.words, cast)
    return rounded


def _same(x: Array) -> Array:
    return x


_ANY_CAST = Operation("round", _any_cast, _same)
_IDLE_CAST = Operation("round", lambda arithmetic, x: x, _same, idle=True)


def hardware_fields(arithmetic: Arithmetic) -> dict[str, Any]:
    """The fields that every `Arithmetic` has."""
    return {field.name: getattr(arithmetic, field.name) for field in dataclasses.fields(Arithmetic)}


def fp32_result_type(arithmetic: Arithmetic) -> np.dtype[Any]:
    """The working type, unless that is float64 only to carry the values of changed sites."""
    return (arithmetic.plain if isinstance(arithmetic, Changed) else arithmetic).dtype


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


def as_output(arithmetic: Arithmetic, x: Array, dtype: np.dtype[Any], *sites: str) -> Array:
    """`x`, which `sites` have rounded to `dtype` already, as an array of that type.

    It stays in the working type if one of them is changed to a format that `dtype` cannot hold,
    and in an error budget, whose derivatives must not be rounded.
    """
    if isinstance(arithmetic, Changed):
        full = (Site(joined(arithmetic.scope, site), site) for site in sites)
        if not all(arithmetic.holds(dtype, site) for site in full):
            return arithmetic.widen(x)
    elif arithmetic.names_sites:
        return x
    return stored(x, dtype)


def stored(x: Array, dtype: np.dtype[Any]) -> Array:
    """Values that `dtype` holds, as an array of it."""
    with jax.enable_x64(True):
        if x.dtype == np.float64 and dtype != np.float64:
            x = with_tangent_of(from_wide(lax.stop_gradient(x), np.dtype(np.float32)), x)
        return EXACT.narrow(x, dtype) if dtype in NARROW_TYPES else x.astype(dtype)
