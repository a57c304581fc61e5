"""`emulate`, and the function that it returns."""

import dataclasses
import functools
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from npu_model.chips import Chip, get_chip
from npu_model.kernel import Kernel
from npu_model.kernel.routes import ROUTED_CALLS
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import (
    SEALED,
    Function,
    Operation,
    as_arithmetic,
    sealed,
    working_types,
)
from npu_model.numerics.sites import (
    Changed,
    Site,
    Sited,
    hardware_fields,
    is_mask,
    joined,
    matching_sites,
    on_top_of,
    stored,
    unrounded,
)
from npu_model.precision.emulation import steps
from npu_model.precision.emulation.interpreter import Interpreter, last_sites
from npu_model.precision.emulation.paths import argument_paths, by_position, closed_over
from npu_model.precision.emulation.primitives import EXACT_IN_ANY_TYPE, float_type
from npu_model.precision.emulation.steps import Body, Origin, Step

DEFAULT_CHIP = "910B3"
# By name, as the command line loads kernels: that package stands on this one.
_MATMUL = "streamk_jax:KERNEL"
# Run as written, but no rounding is lost by that.
_NOT_ARITHMETIC = ("iota", "bitcast_convert_type", "debug_callback", "debug_print", "empty")


def emulate(
    fun: Callable[..., Any],
    *,
    chip: Chip | str = DEFAULT_CHIP,
    arithmetic: Arithmetic | None = None,
    kernels: Iterable[Kernel] = (),
) -> "Emulated":
    """`fun` with a chip's arithmetic in place of XLA's.

    Each `dot_general` has the bits of `streamk_jax.matmul` on that chip. Casts, `+ - * /`, exp and
    sums follow the arithmetic, and an operation on 16-bit floats rounds its result as written:
    nothing is fused. No chip was used to confirm that arithmetic.

    The result is compiled as by `jax.jit`, with every argument that is not an array static. It
    works under jit, vmap and grad. Derivatives are those of the unrounded operations, in fp32; to
    round the backward pass too, emulate `jax.grad(fun)`.

    Args:
        fun: A JAX function of any pytrees, or a Flax NNX or Equinox module. float64 arguments are
            read as float32, except under `FLOAT64`.
        chip: A chip or its name.
        arithmetic: None for the chip's own. `change_sites(changes)` gives the chip's own with
            those changes, whose names `rounding_sites` lists. `FLOAT64` rounds nothing.
        kernels: With `softmax_jax.KERNEL`, each softmax runs as that kernel does. With
            `gdr_jax.KERNEL`, so does each `chunk_gated_delta_rule`.

    Returns:
        A function with the arguments and results of `fun`. Its method `left_to_xla` takes the same
        arguments, and lists the operations whose bits are not the chip's.

    Example:
        >>> def scaled(x):
        ...     return (x * 300 * 300).astype("float32")
        >>> [emulate(scaled, chip=chip)(np.float16(1)).item() for chip in ("910B3", "310P3")]
        [inf, 65504.0]
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function; got a {type(fun).__name__}")
    linen = sys.modules.get("flax.linen")  # Not imported here: most functions have no need of it.
    if linen and isinstance(fun, linen.Module) and fun.scope is None:
        raise TypeError(
            f"fun must be a function; got the Linen module {type(fun).__name__}, which holds no "
            "parameters: pass its `apply`, with the variables as the first argument"
        )
    model = get_chip(chip)
    listed = (kernels,) if isinstance(kernels, Kernel | str) else tuple(kernels)
    for kernel in listed:
        if not isinstance(kernel, Kernel) or kernel.route is None:
            raise TypeError(
                f"kernels may hold softmax_jax.KERNEL and gdr_jax.KERNEL; got {kernel!r}"
            )
    chosen = model.arithmetic if arithmetic is None else as_arithmetic(arithmetic)
    return Emulated(fun, model, on_top_of(model.arithmetic, chosen), listed)


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static side of a call: its tree, and each leaf that is not an array, with its type."""

    tree: Any
    statics: tuple[tuple[type, Hashable] | None, ...]

    def filled(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(self.tree, [x[1] if x else next(given) for x in self.statics])

    def array_paths(self, fun: Callable[..., Any]) -> list[str]:
        leaves = zip(argument_paths(fun, self.tree), self.statics, strict=True)
        return [path for path, static in leaves if static is None]


class Emulated:
    """What `emulate` returns."""

    def __init__(
        self, fun: Callable[..., Any], chip: Chip, arithmetic: Arithmetic, kernels: Sequence[Kernel]
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.chip, self.arithmetic, self.kernels = fun, chip, arithmetic, kernels
        self._routes = {x.route.replaces: x.route.run for x in kernels if x.route}

        @functools.partial(jax.jit, static_argnums=0)
        @sealed
        def compiled(call: _Call, arrays: list[Array]) -> Any:
            return self._run(call, arrays)

        self._compiled = compiled

    def __repr__(self) -> str:
        return f"<{getattr(self, '__name__', type(self.fun).__name__)} on the {self.chip.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, arrays = self._split(args, kwargs)
        with working_types(self.arithmetic):
            return self._compiled(call, arrays)

    def left_to_xla(self, /, *args: Any, **kwargs: Any) -> dict[str, list[str]]:
        """The primitives of this call that XLA rounds, each with its scopes. Nothing is run.

        Example:
            >>> emulate(jax.nn.gelu).left_to_xla(np.ones(3, np.float16))
            {'tanh': ['']}
        """
        found: dict[str, set[str]] = {}
        for step in self._traced(*self._split(args, kwargs), self.arithmetic)[0].walk():
            if step.kind == "by_xla" or (step.kind == "as_written" and rounds(step)):
                found.setdefault(step.name, set()).add(step.scope)
        return {name: sorted(scopes) for name, scopes in sorted(found.items())}

    def result_shapes(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and types of the results, as the function is written."""
        return self._traced(*self._split(args, kwargs), self.arithmetic)[1]

    def _split(self, args: Any, kwargs: Any) -> tuple[_Call, list[Any]]:
        # A module is an argument too, so that a change to its weights is seen.
        module = None if jax.tree_util.all_leaves([self.fun]) else self.fun
        leaves, tree = jax.tree.flatten((module, *by_position(self.fun, args, kwargs)))
        statics = tuple(None if _is_array(x) else (type(x), x) for x in leaves)
        for _, value in filter(None, statics):
            if not isinstance(value, Hashable):
                raise TypeError(
                    f"arguments must be arrays or hashable; got a {type(value).__name__}"
                )
        return _Call(tree, statics), list(filter(_is_array, leaves))

    def _traced(self, call: _Call, arrays: list[Any], arithmetic: Arithmetic) -> tuple[Body, Any]:
        """The function's steps, and the shapes of its results."""

        def flat(*arrays: Array) -> Any:
            module, args, kwargs = call.filled(arrays)
            return (self.fun if module is None else module)(*args, **kwargs)

        calls = tuple((name, arithmetic) for name, run in self._routes.items() if run is None)
        with jax.enable_x64(False), ROUTED_CALLS(calls):
            traced, results = jax.make_jaxpr(flat, return_shape=True)(*map(_as_traced, arrays))
        paths = call.array_paths(self.fun)
        body = steps.read(traced, paths, closed_over(self.fun), softmax="softmax" in self._routes)
        met = {step.kind for step in body.walk()}
        met |= {step.equation.params["name"] for step in body.walk() if step.kind == "sealed"}
        for name in self._routes.keys() - {"product"}:
            if met.isdisjoint({name, SEALED + name}):
                raise ValueError(f"kernels has one for {name}, but the function has no {name}")
        return body, results

    def _run(self, call: _Call, arrays: list[Array]) -> Any:
        ar = self.arithmetic
        if isinstance(ar, Changed):
            listing = _Listing(**hardware_fields(ar), scope=ar.scope, cast_scope=ar.cast_scope)
            jax.eval_shape(lambda: self._interpreted(call, arrays, listing)[0])
            matching_sites([pattern for pattern, _ in ar.changes], listing.sites.met)
        values, body, results = self._interpreted(call, arrays, ar)
        outputs = zip(body.jaxpr.outvars, body.origins, values, strict=True)
        return jax.tree.unflatten(jax.tree.structure(results), [_output(ar, *x) for x in outputs])

    def _interpreted(
        self, call: _Call, arrays: list[Array], ar: Arithmetic
    ) -> tuple[list[Any], Body, Any]:
        body, results = self._traced(call, arrays, ar)
        interpreter = Interpreter(ar, self.chip, self._route)

        def entering(atom: Any, x: Array) -> Any:
            if float_type(atom.aval) or x.dtype == atom.aval.dtype:
                return interpreter.entering(atom, x)
            return x.astype(atom.aval.dtype)

        return interpreter.run(body, *map(entering, body.jaxpr.invars, arrays)), body, results

    def _route(self, name: str) -> Function:
        run: Function = self._routes.get(name) or pkgutil.resolve_name(_MATMUL).route.run
        return run


def read_call(
    emulated: Emulated, inputs: Mapping[str, Any]
) -> tuple[Body, Any, list[str], list[Any]]:
    """A call's steps, the shapes of its results, and the paths and values of its arrays."""
    call, arrays = emulated._split((), inputs)
    body, results = emulated._traced(call, arrays, emulated.arithmetic)
    return body, results, call.array_paths(emulated.fun), arrays


class _Met:
    """Sites, in a holder that is hashed by its identity."""

    def __init__(self) -> None:
        self.met: set[str] = set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Listing(Sited):
    """Notes each site, and rounds nothing."""

    sites: _Met = dataclasses.field(default_factory=_Met)

    def __post_init__(self) -> None:
        """The fields are those of a checked arithmetic."""

    @property
    def unsited(self) -> Arithmetic:
        return dataclasses.replace(self, sites=_UNREAD)

    def at_site(self, site: str, operation: Operation, *operands: Any) -> Array:
        if self.sites is not _UNREAD:
            self.sites.met.add(site)
        with jax.enable_x64(True):
            arrays = (x if is_mask(x) else self.widen(x) for x in operands)
            return unrounded(operation.unrounded, *arrays)


_UNREAD = _Met()


def _output(ar: Arithmetic, atom: Any, origin: Origin, value: Any) -> Any:
    """A result in its own type, unless that cannot hold it or nothing is rounded."""
    if not float_type(atom.aval) or ar.narrowing == "none":
        return value
    if isinstance(ar, Changed):
        last = (site for step in origin.steps for site in last_sites(step).items())
        sites = (Site(joined(ar.scope, name), short) for name, short in last)
        if not all(ar.holds(atom.aval.dtype, site) for site in sites):
            return value
    elif ar.names_sites:
        return value
    return stored(value, atom.aval.dtype)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _as_traced(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))  # type: ignore[no-untyped-call]


def rounds(step: Step) -> bool:
    """Whether a step that is run as written can round a float."""
    results = step.equation.outvars
    has_floats = any(float_type(x.aval) or steps.is_wide(x) for x in results)
    exact = step.name in EXACT_IN_ANY_TYPE or step.name in _NOT_ARITHMETIC
    return has_floats and not exact
