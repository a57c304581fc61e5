"""Carries each site's rounding error to the output, through the reference's own derivative.

Every site has a probe, an array of zeros. A rounding returns the bits that it always does, but
differentiates as `unrounded(operands) + probe * error`. So the output's derivative by a probe is
the first-order effect of that site, and no kernel needs a model of its errors.
The derivative is compiled once for each kernel, shape and setting.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.kernel import FunctionKernel, Inputs, Kernel, named_outputs
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import Function, Operation
from npu_model.numerics.guarded import with_tangent_of
from npu_model.numerics.sites import Changed, Sited, hardware_fields, is_mask, unrounded

# A trace starts with the first number of probes, and starts again with the next if it runs out.
PROBE_COUNTS = (128, 1024, 8192)
# Element i of a site reads entry i of its probe, modulo this. If one value is rounded in two
# places, its two effects are then added before they are squared, which matters where they cancel.
PROBE_SIZE = 4096
INPUTS_SITE = "inputs"
# Up to this many, a tangent for each site costs no more than the cotangents do.
FEW_SITES = 12

Arrays = dict[int, Any]  # by their places among the leaves of the arguments
Probes = list[Array]
Run = Callable[[Probes], Array]


class _OutOfProbes(Exception):
    pass


class SiteTable:
    """The sites that a trace has met so far, with their formats. Those that round have probes."""

    def __init__(self) -> None:
        self.formats: dict[str, str] = {}
        self.probed: dict[str, int] = {}
        self.probes: Sequence[Array] = ()

    def note(self, site: str, format: str) -> None:
        known = self.formats.setdefault(site, format)
        if format not in known.split(" and "):
            self.formats[site] = f"{known} and {format}"

    def probe(self, site: str, format: str) -> Array:
        self.note(site, format)
        if (index := self.probed.setdefault(site, len(self.probed))) == len(self.probes):
            raise _OutOfProbes
        return self.probes[index]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tracked(Sited):
    """`inner`'s values in the working type, with the probes' derivatives."""

    inner: Arithmetic
    table: SiteTable
    casts_only: bool = False  # unchanged operations are then plain `jnp`, which compiles sooner

    def __post_init__(self) -> None:
        """`inner` has checked the fields."""

    @property
    def unsited(self) -> Arithmetic:
        return self.inner.unsited if isinstance(self.inner, Sited) else self.inner

    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        inner, is_cast = self.inner, operation.format is not None
        changed = isinstance(inner, Changed) and inner.change_at(site) is not None
        if operation.idle and not changed:
            self.table.note(site, str(operation.format))
            return operation(inner, *operands)
        with jax.enable_x64(True):
            arrays = [x if is_mask(x) else inner.widen(x) for x in operands]
            if self.casts_only and not (is_cast or changed):
                return unrounded(operation.unrounded, *arrays)
            fixed = [lax.stop_gradient(x) if isinstance(x, Array) else x for x in operands]
            format = operation.format or inner.working_type
            if isinstance(inner, Changed):
                result = inner.at_site(site, operation, *fixed)
                format = inner.rounding_at(site, operation).format_text
            elif operation.method:
                # By its method, which a user's subclass of `Arithmetic` may override.
                result = getattr(inner, operation.method)(*fixed, **dict(operation.options))
            else:
                result = operation(inner, *fixed)
            probe = self.table.probe(site, format)
            probed: Array = _probed(
                operation.unrounded, is_cast, inner.widen(result), probe, *arrays
            )
        return probed

    def read(self, site: str, value: Array, error: Array) -> Array:
        """An input that lost `error` on its way into the working type."""
        return _with_error(value, value, self.table.probe(site, "float32"), error)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probed(
    mathematics: Function, is_cast: bool, result: Array, probe: Array, *operands: Array
) -> Array:
    """`result` with its site's derivative. It takes no name, so that like sites share a trace."""
    # A cast's error is exact in the working type.
    wide = result.dtype if is_cast else np.float64
    fixed = [x if is_mask(x) else lax.stop_gradient(x).astype(wide) for x in operands]
    error = (result.astype(wide) - unrounded(mathematics, *fixed)).astype(result.dtype)
    # Such as -inf - max in a masked softmax. An overflow that matters shows in the output.
    error = lax.select(lax.is_finite(error), error, lax.full_like(error, 0))
    return _with_error(result, unrounded(mathematics, *operands), probe, error)


def _with_error(result: Array, smooth: Array, probe: Array, error: Array) -> Array:
    rounds = -(-error.size // PROBE_SIZE)
    spread = lax.broadcast(probe.astype(error.dtype), (rounds,)).ravel()
    spread = lax.slice_in_dim(spread, 0, error.size).reshape(error.shape)
    return with_tangent_of(result, jnp.add(smooth, spread * error))


class Effects(NamedTuple):
    """Mean squares of the output's error, over the output's own mean square."""

    by_site: Array
    total: Array


@dataclasses.dataclass(frozen=True)
class _Static:
    """An argument that is not traced. It is known by its contents."""

    contents: Hashable
    value: Any = dataclasses.field(compare=False)


class Propagation:
    """The sites of one call of a reference, and their effects on one of its outputs."""

    def __init__(
        self,
        kernel: Kernel,
        output: str,
        arithmetic: Arithmetic,
        casts_only: bool,
        structure: Any,
        statics: tuple[tuple[int, _Static], ...],
        shapes: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]],
    ) -> None:
        def run(table: SiteTable, probes: Probes, arrays: Arrays, lost: Arrays) -> Array:
            table.probes, fields = probes, hardware_fields(arithmetic)
            tracking = Tracked(**fields, inner=arithmetic, table=table, casts_only=casts_only)
            leaves = {at: static.value for at, static in statics} | arrays
            leaves |= {at: tracking.read(INPUTS_SITE, arrays[at], x) for at, x in lost.items()}
            arguments = jax.tree.unflatten(structure, [leaves[at] for at in sorted(leaves)])
            results = kernel.reference(**arguments, arithmetic=tracking)
            return tracking.widen(named_outputs(kernel, results)[output])

        self._dtype, self._exact_total = arithmetic.dtype, isinstance(kernel, FunctionKernel)
        traced, table = _with_enough_probes(run, self._dtype, jax.tree.unflatten(*shapes))
        equations = list(_equations(traced.jaxpr))
        _refuse_hidden_sites(kernel, equations)
        self._traced, self.all_formats = traced, table.formats
        self.formats = {site: table.formats[site] for site in table.probed}
        self.has_while = self._exact_total and any(map(_carries_a_probe_in_a_while, equations))
        has_products = any(
            x.primitive is jax.extend.core.primitives.dot_general_p for x in equations
        )
        options = None if has_products else _without_fusion_emitters()
        self.forward = jax.jit(self._forward, compiler_options=options)
        self.reverse = jax.jit(self._reverse, static_argnums=2, compiler_options=options)

    def _bound(self, operands: Any) -> tuple[Run, Probes]:
        """The output as a function of the probes in use, and their zeros."""
        arrays = jax.tree.leaves(operands)
        zeros = [jnp.zeros(PROBE_SIZE, self._dtype)] * (len(self._traced.in_avals) - len(arrays))
        run, count = jax.extend.core.jaxpr_as_fun(self._traced), len(self.formats)
        rest = *zeros[count:], *arrays
        return lambda probes: run(*probes, *rest)[0], zeros[:count]

    def _forward(self, operands: Any) -> Effects:
        """One tangent for each site. It is exact to first order."""
        run, zeros = self._bound(operands)
        y, linear = jax.linearize(run, zeros)
        unit = _unit(y)
        if len(zeros) > FEW_SITES:
            # In a loop, or the derivative would be compiled once for each site.
            def weighted(weights: Array) -> Array:
                return _squares(linear([jnp.full(PROBE_SIZE, w) for w in weights]), unit)

            each_then_all = np.vstack([np.eye(len(zeros)), np.ones(len(zeros))])
            sums = lax.map(weighted, jnp.asarray(each_then_all, self._dtype))
            return _relative(sums[:-1], sums[-1], _squares(y, unit))

        def effect(site: int) -> Array:
            # Through `jvp`, the other sites' zeros stay symbolic and cost nothing.
            def alone(probe: Array) -> Array:
                change: Array = linear([*zeros[:site], probe, *zeros[site + 1 :]])
                return change

            change: Array = jax.jvp(alone, (zeros[site],), (zeros[site] + 1,))[1]
            return change

        effects = [effect(site) for site in range(len(zeros))]
        size, *squares, total = (
            _squares(x, unit) for x in (y, *effects, sum(effects, jnp.zeros_like(y)))
        )
        return _relative(jnp.array(squares, y.dtype), total, size)

    def _reverse(self, operands: Any, seed: Array, cotangents: int) -> Effects:
        """Random cotangents of +-1. It takes the errors of different values as independent."""
        run, zeros = self._bound(operands)
        y, pullback = jax.vjp(run, zeros)
        unit = _unit(y)
        bits = _random_bits(seed, (cotangents, *y.shape))
        signs = jnp.where(bits, unit, -unit)
        (gradients,) = jax.vmap(pullback)(signs) if cotangents > 1 else pullback(signs[0])
        squares = (
            jnp.square(jnp.stack(gradients)).reshape(len(gradients), -1).sum(axis=1) / cotangents
        )
        total = squares.sum()
        if self._exact_total:
            # A model's output may be one number, such as a loss, whose errors do not average out.
            transposed = jax.linear_transpose(lambda ct: pullback(ct)[0], y)
            total = _squares(transposed([zero + 1 for zero in zeros])[0], unit)
        return _relative(squares, total, _squares(y, unit))


def _with_enough_probes(run: Function, dtype: Any, operands: Any) -> tuple[Any, SiteTable]:
    """The jaxpr of `run(table, probes, *operands)`, and the table that it filled."""
    for count in PROBE_COUNTS:
        table, probes = SiteTable(), [np.zeros(PROBE_SIZE, dtype)] * count
        try:
            return jax.make_jaxpr(functools.partial(run, table))(probes, *operands), table
        except _OutOfProbes:
            continue
        finally:
            table.probes = ()
    raise ValueError(f"a call may have at most {PROBE_COUNTS[-1]} rounding sites; got more")


def _carries_a_probe_in_a_while(equation: Any) -> bool:
    shapes = (getattr(x.aval, "shape", None) for x in equation.invars)
    return equation.primitive.name == "while" and (PROBE_SIZE,) in shapes


@functools.cache
def _without_fusion_emitters() -> dict[str, bool] | None:
    """XLA's option for its older loops, if it has one. They speed up a softmax, not an Mmad."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x, compiler_options=options).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def _random_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """Fair bits from a hash of the position, which compiles in a fraction of threefry's time."""
    z = lax.iota(np.uint32, int(np.prod(shape))) + seed * np.uint32(0x9E3779B9)
    z = (z ^ z >> 16) * np.uint32(0x85EBCA6B)
    z = (z ^ z >> 13) * np.uint32(0xC2B2AE35)
    return (z >> 31).astype(bool).reshape(shape)


def _unit(y: Array) -> Array:
    """The factor that brings `y` near 1, so that squares neither overflow nor vanish."""
    peak = abs(y).max(initial=0)
    return jnp.where(peak > 0, 1 / jnp.minimum(peak, 2.0**126), 1).astype(y.dtype)


def _squares(x: Array, unit: Array) -> Array:
    return jnp.square(x * unit).sum()


def _relative(squares: Array, total: Array, size: Array) -> Effects:
    def relative(x: Array) -> Array:
        return jnp.where(jnp.isfinite(size), jnp.where(x == 0, 0, x / size), np.nan)

    return Effects(relative(squares), relative(total))


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Those of `jaxpr` and of all that it calls, each once."""
    pending, seen = [jaxpr], set()
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            pending.extend(jax.extend.core.subjaxprs(jaxpr))


def _refuse_hidden_sites(kernel: Kernel, equations: list[Any]) -> None:
    """A custom derivative that closes over a probe would drop that site without a word."""
    for equation in (x for x in equations if x.primitive.name.startswith("custom_")):
        closed_over = equation.invars[: equation.params.get("num_consts", 0)]
        if any(x.aval.shape == (PROBE_SIZE,) for x in closed_over):
            raise ValueError(
                f"{kernel.name}'s reference rounds inside a custom derivative, which hides the "
                "error: skip that rule when arithmetic.names_sites is true, or run that part "
                "through arithmetic.chain"
            )


_cached = functools.lru_cache(maxsize=32)(Propagation)


def propagation(
    kernel: Kernel, arguments: Inputs, output: str, arithmetic: Arithmetic, casts_only: bool
) -> tuple[Propagation, tuple[Arrays, Arrays]]:
    """The compiled derivative for a reference's arguments, and the operands that it takes."""
    arrays, lost, statics = {}, {}, []
    is_function = isinstance(kernel, FunctionKernel)
    # A function's arguments may be trees of arrays, such as a model's parameters.
    whole = dict(arguments)
    paths, structure = jax.tree.flatten_with_path(
        whole, is_leaf=None if is_function else lambda x: x is not whole
    )
    for at, (path, value) in enumerate(paths):
        if isinstance(value, jax.core.Tracer):
            name = jax.tree_util.keystr(path)
            raise TypeError(f"inputs{name} is traced; a budget is made outside jit and grad")
        value = np.asarray(value) if isinstance(value, list) and value else value
        if not (isinstance(value, np.ndarray | jax.Array) if is_function else _is_data(value)):
            statics.append((at, _Static(_contents(value), value)))
        elif value.dtype == np.float64 and arithmetic.dtype != np.float64:
            with np.errstate(over="ignore", invalid="ignore"):
                arrays[at] = np.asarray(value, np.float32)
                lost[at] = np.nan_to_num(arrays[at] - np.asarray(value)).astype(np.float32)
        elif value.dtype in (np.int64, np.uint64):
            arrays[at] = value.astype(value.dtype.kind + "4")
        else:
            arrays[at] = value
    leaves, tree = jax.tree.flatten((arrays, lost))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)  # type: ignore[no-untyped-call]
    # A function may close over weights that have changed since it was last traced.
    make = Propagation if is_function else _cached
    call = structure, tuple(statics), (tree, shapes)
    return make(kernel, output, arithmetic, casts_only, *call), (arrays, lost)


def _is_data(value: Any) -> bool:
    """Arrays of floats and masks are traced. Lengths, axes and scalars may decide the algorithm."""
    if not isinstance(value, np.ndarray | jax.Array) or not value.ndim:
        return False
    return bool(jnp.issubdtype(value.dtype, jnp.floating) or value.dtype == np.bool_)


def _contents(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((key, _contents(item)) for key, item in value.items())
    if isinstance(value, list | np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        return array.dtype.name, array.shape, array.tobytes()
    return type(value).__name__, value if isinstance(value, Hashable) else repr(value)
