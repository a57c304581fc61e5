"""`Arithmetic`: how a chip rounds, and the table of operations that follow it.

Each operation is stated once, at the end of this file: its site's name, its mathematics and how it
rounds. Every method hands its operation to `_apply`, which is all that `sites.py` overrides.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from npu_model.arguments import one_of, whole_number
from npu_model.numerics import guarded, mmad

CHOICES = {
    "exp": ("exact", "ulp_up", "ulp_down", "native"),
    "div": ("exact", "ulp_up", "ulp_down", "reciprocal", "native"),
    "mmad": ("step16", "serial", "tree16", "native"),
    "narrowing": ("ieee", "saturate", "none"),
    "subnormals": ("flush", "keep", "keep_add_mul"),
    "working_type": ("float32", "float64"),
    "hf32_rounding": ("ties_away", "ties_even", "towards_zero"),
}

Function = Callable[..., Array]
P = ParamSpec("P")
R = TypeVar("R")
SEALED = "npu_model_"


@dataclasses.dataclass(frozen=True)
class Operation:
    """One kind of rounding. It is hashable, so that equal operations share a trace.

    Attributes:
        kind: Its site's name within a scope, such as "add".
        rounded: `(arithmetic, *operands, **options)`: the result as the hardware rounds it.
        unrounded: `(*operands)`: the mathematics, which gives the derivative and the error.
        method: The method of `Arithmetic` that runs it; None for a caller's `chain`.
        composite: Whether `rounded` is made of other operations, which do the rounding.
        options: The method's static keywords.
        format: What a cast rounds to; None for an operation in the working type.
        idle: Whether it is a cast that does nothing unless its site is changed.
    """

    kind: str
    rounded: Function
    unrounded: Function
    method: str | None = None
    composite: bool = False
    options: tuple[tuple[str, Any], ...] = ()
    format: str | None = None
    idle: bool = False

    def __call__(self, arithmetic: "Arithmetic", *operands: Any) -> Array:
        return self.rounded(arithmetic, *operands, **dict(self.options))

    def using(self, *, format: str | None = None, **options: Any) -> Self:
        """This operation with a cast's format and the method's keywords filled in."""
        return dataclasses.replace(self, format=format, options=tuple(options.items()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The hardware's side of a result's bits. The defaults are `EXACT`.

    The methods broadcast, take operands of any real type, and return the working type. Each
    rounds to nearest even and gives the same bits eager and under any transformation; "native"
    choices make no such promise. Infinities, NaN and signed zeros follow IEEE 754, but a NaN's
    sign and payload are not kept. Derivatives are those of the unrounded operation.

    Attributes:
        exp: "exact" is correctly rounded; "ulp_up" and "ulp_down" are one ulp larger or smaller
            (exp(0) stays 1); "native" is the backend's own.
        div: The same four, and "reciprocal" for `a * (1 / b)` with both steps rounded.
        mmad: The sum in the cube. "step16" rounds once for each 16 products, "serial" after
            every product, "tree16" at each level of a tree of 16; "native" is the backend's.
            With 32-bit operands a step has 8 products.
        fused_multiply_add: Whether `multiply_add` rounds once instead of twice.
        narrowing: Casts to 16 bits. "ieee" overflows to infinity; "saturate" gives the largest
            finite value, and 0 for NaN; "none" leaves values as they are.
        subnormals: fp32 subnormals. "flush" reads and writes them as 0; "keep" keeps them;
            "keep_add_mul" keeps them except in `exponential`, `divide` and `sqrt`.
        working_type: "float32", or "float64" with native `exp`, `div` and `mmad`.
        hf32_bits: The fraction bits that HF32 keeps: 10 on the 950, 11 on A2 and A3.
        hf32_rounding: To HF32: "ties_away" or "ties_even", both to nearest, or "towards_zero".

    Example:
        >>> float(Arithmetic().round_to(1e6, "float16"))
        inf
        >>> float(Arithmetic(narrowing="saturate").round_to(1e6, "float16"))
        65504.0
    """

    exp: str = "exact"
    div: str = "exact"
    mmad: str = "step16"
    fused_multiply_add: bool = False
    narrowing: str = "ieee"
    subnormals: str = "flush"
    working_type: str = "float32"
    hf32_bits: int = 10
    hf32_rounding: str = "ties_away"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        bits = whole_number("hf32_bits", self.hf32_bits, least=1, most=22)
        object.__setattr__(self, "hf32_bits", bits)
        if not isinstance(self.fused_multiply_add, bool):
            raise TypeError(
                f"fused_multiply_add must be True or False; got {self.fused_multiply_add!r}"
            )
        if self.working_type == "float64" and {self.exp, self.div, self.mmad} != {"native"}:
            raise ValueError(
                "working_type 'float64' needs exp, div and mmad to be 'native', since the other "
                "rules describe fp32; start from FLOAT64"
            )

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The working type."""
        return np.dtype(self.working_type)

    @property
    def names_sites(self) -> bool:
        """Whether roundings are told apart by name, as in `change_sites` and `error_budget`.

        A reference must then take no short cut past these methods, such as a `custom_jvp`.
        """
        return False

    def at(self, scope: str) -> Self:
        """The same arithmetic, with its rounding sites named `scope + ".add"` and so on.

        It changes no bit. The names are those of `error_budget` and `change_sites`. Casts get the
        scope too, and scopes nest: `at("a").at("b")` gives "a.b.add".
        """
        return self

    def chain(
        self,
        kind: str,
        rounded: Callable[..., Array],
        unrounded: Callable[..., Array],
        *operands: Array,
    ) -> Array:
        """`rounded(self, *operands)`: many operations that count as one rounding site.

        Args:
            kind: The site's name within the scope, such as "sum".
            rounded: The operations, such as a loop of additions. It need not be differentiable,
                and holds no cast.
            unrounded: `(*operands)`: the same mathematics in plain `jnp`. An error budget takes
                the site's error and its derivative from this.
            operands: Floats of the working type, and masks.
        """
        return self._apply(Operation(kind, rounded, unrounded, composite=True), *operands)

    def add(self, a: ArrayLike, b: ArrayLike) -> Float[Array, "..."]:
        """`a + b`."""
        return self._apply(_add, a, b)

    def sub(self, a: ArrayLike, b: ArrayLike) -> Float[Array, "..."]:
        """`a - b`."""
        return self._apply(_sub, a, b)

    def mul(self, a: ArrayLike, b: ArrayLike) -> Float[Array, "..."]:
        """`a * b`."""
        return self._apply(_mul, a, b)

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Float[Array, "..."]:
        """`a * b + c`, as Axpy and MulAddDst compute it.

        Example:
            >>> x = 1 + 2**-12
            >>> float(Arithmetic().multiply_add(x, x, -1)) == 2**-11
            True
            >>> float(Arithmetic(fused_multiply_add=True).multiply_add(x, x, -1)) == 2**-11 + 2**-24
            True
        """
        operation = _fused_multiply_add if self.fused_multiply_add else _multiply_add
        return self._apply(operation, a, b, c)

    def divide(self, a: ArrayLike, b: ArrayLike) -> Float[Array, "..."]:
        """`a / b` under the `div` rule."""
        return self._apply(_divide, a, b)

    def exponential(self, x: ArrayLike) -> Float[Array, "..."]:
        """`exp(x)` under the `exp` rule."""
        return self._apply(_exponential, x)

    def sqrt(self, x: ArrayLike) -> Float[Array, "..."]:
        """The correctly rounded square root."""
        return self._apply(_sqrt, x)

    def leaky_relu(self, x: ArrayLike, slope: ArrayLike) -> Float[Array, "..."]:
        """`x` where it is at least 0, else `x * slope`. The derivative at either zero is 1."""
        return self._apply(_leaky_relu, x, slope)

    def matmul_add(
        self,
        c: ArrayLike,
        a: Float[ArrayLike, "... M K"],
        b: Float[ArrayLike, "... K N"],
        *,
        operands: str = "16-bit",
    ) -> Float[Array, "... M N"]:
        """The cube's Mmad, `c + a @ b`, summed as the `mmad` rule says.

        K is padded with zeros to whole steps, which are taken in ascending order, so one call
        equals a chain of calls on its fractals. A zero result is +0.

        Args:
            c: The accumulator, or 0 for a fresh one.
            a: The left operand. It is used as it is: round it first with `round_to`.
            b: The right operand, likewise.
            operands: What L0A and L0B hold. "16-bit" takes 16 values of k a step and "float32"
                takes 8. "hf32" also takes 8, after `round_to_hf32` on both operands. "8-bit"
                floats take 32, and "4-bit" ones 64.

        Returns:
            The new accumulator.

        Example:
            >>> a, b = np.ones((1, 16)), np.ones((16, 1))
            >>> [int(Arithmetic(mmad=rule).matmul_add(2**24, a, b)[0, 0]) - 2**24
            ...  for rule in ("step16", "serial")]
            [16, 0]
        """
        mmad.check_shapes(c, a, b)
        if one_of("operands", operands, mmad.STEP_DEPTHS) == "hf32":
            a, b, operands = self.round_to_hf32(a), self.round_to_hf32(b), "float32"
        return self._apply(_matmul_add.using(operands=operands), c, a, b)

    def tree_sum(self, x: ArrayLike, axis: int = -1) -> Float[Array, "..."]:
        """Sums along `axis` as WholeReduceSum does: neighbours first, rounding at every level.

        An element without a neighbour moves up unchanged. An empty axis sums to 0.

        Example:
            >>> int(Arithmetic().tree_sum(np.array([2.0**24, 1, 1, 1]))) - 2**24
            2
        """
        with jax.enable_x64(True):
            terms = jnp.moveaxis(self.widen(x), axis, -1)
        return self._apply(_tree_sum, terms)

    def round_to(
        self, x: ArrayLike, dtype: DTypeLike, *, site: str = "round"
    ) -> Float[Array, "..."]:
        """The value of `x` after a cast to 16 bits and back. Its gradient is never rounded.

        Args:
            x: The values. float64 ones pass through fp32.
            dtype: float16 or bfloat16. The subnormals of both are kept.
            site: The name of this rounding in its kernel. It labels the compiled operations, and
                is what `change_sites` and `error_budget` call it.

        Returns:
            `x` in the working type; unchanged if `narrowing` is "none".
        """
        return self._cast(_round_to, x, dtype, site)

    def round_to_hf32(self, x: ArrayLike, *, site: str = "hf32") -> Float[Array, "..."]:
        """`x` with `hf32_bits` bits of fraction; unchanged if `narrowing` is "none".

        HF32 has fp32's exponents, and never saturates. `site` is as in `round_to`.

        Example:
            >>> [float(Arithmetic(hf32_bits=bits).round_to_hf32(2049)) for bits in (10, 11)]
            [2050.0, 2049.0]
        """
        with jax.named_scope(site):
            return self._apply(_round_to_hf32.using(format="hf32"), x, site=site)

    def narrow(
        self, x: ArrayLike, dtype: DTypeLike, *, site: str = "narrow"
    ) -> Float[Array, "..."]:
        """`x` as a float16 or bfloat16 array, for storing. "none" casts as "ieee" does.

        JAX gives a 16-bit array a 16-bit gradient: to train through a rounding, use `round_to`.
        """
        return self._cast(_narrow, x, dtype, site)

    def widen(self, x: ArrayLike) -> Float[Array, "..."]:
        """`x` in the working type: exact from 16 bits, rounded to nearest from a wider type."""
        if not isinstance(x, jax.Array):
            x = np.asarray(float(x) if isinstance(x, int) else x)
        if not any(jnp.issubdtype(x.dtype, real) for real in (jnp.floating, jnp.integer, bool)):
            raise TypeError(f"operands must be real numbers; got {x.dtype}")
        is_narrow = x.dtype in guarded.NARROW_TYPES
        if isinstance(x, np.ndarray) and not is_narrow:
            x = x.astype(self.dtype)
        with jax.enable_x64(True):
            operand = x if isinstance(x, jax.core.Tracer) else guarded.hidden(x)
            if is_narrow:
                return _from_16_bits(self.dtype, operand)
            return lax.convert_element_type(operand, self.dtype)

    def _cast(self, cast: Operation, x: ArrayLike, dtype: DTypeLike, site: str) -> Array:
        name = guarded.narrow_type(dtype).name
        with jax.named_scope(site):
            return self._apply(cast.using(format=name, dtype=name), x, site=site)

    def _apply(self, operation: Operation, *operands: Any, site: str | None = None) -> Array:
        """Every rounding passes through here. `site` is given for a cast, which names its own."""
        return operation(self, *operands)


def as_arithmetic(arithmetic: Arithmetic) -> Arithmetic:
    if not isinstance(arithmetic, Arithmetic):
        raise TypeError(f"arithmetic must be an Arithmetic, such as EXACT; got {arithmetic!r}")
    return arithmetic


EXACT = Arithmetic()
"""The arithmetic of the golden results."""

FLOAT32 = Arithmetic(exp="native", div="native", mmad="native", narrowing="none")
"""The backend's own fp32 with no cast to 16 bits: fast, and the same algorithm."""

FLOAT64 = dataclasses.replace(FLOAT32, working_type="float64")
"""The same in float64, which leaves only the algorithm. It needs no global x64 flag."""


def working_types(arithmetic: Arithmetic) -> AbstractContextManager[Any]:
    """A context in which JAX's types follow `arithmetic` and not the global x64 flag."""
    wide = as_arithmetic(arithmetic).working_type == "float64"
    context: AbstractContextManager[Any] = jax.enable_x64(wide)
    return context


def sealed(function: Callable[P, R]) -> Callable[P, R]:
    """Names a function, before it is jitted, as one that `emulate` must run as it is."""
    function.__name__ = SEALED + function.__name__
    return function


def _straight_through(rounded: Function, unrounded: Function) -> Function:
    """`rounded(setting, *operands)`, with the derivative of `unrounded(*operands)`."""

    # JAX may trace these two long after the caller has left its own x64 context.
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def operation(setting: Any, *operands: Array) -> Array:
        with jax.enable_x64(True):
            return rounded(setting, *operands)

    @operation.defjvp
    def derivative(setting: Any, operands: Any, tangents: Any) -> tuple[Array, Array]:
        with jax.enable_x64(True):
            result = operation(setting, *operands)
            return result, jax.jvp(unrounded, operands, tangents)[1].astype(result.dtype)

    return operation


def _broadcast(*operands: Array) -> Sequence[Array]:
    shape = lax.broadcast_shapes(*(x.shape for x in operands))
    rank = len(shape)
    return [lax.broadcast_in_dim(x, shape, range(rank - x.ndim, rank)) for x in operands]


def _compiled(
    rounded: Function, unrounded: Function, align: Callable[..., Sequence[Array]] = _broadcast
) -> Function:
    """`rounded` for operands of any type and shape: they arrive widened, and aligned by `align`.

    It is jitted, so a second use on the same shapes costs no tracing or lowering.
    """
    differentiable = _straight_through(
        lambda setting, *operands: rounded(setting[0], *operands, **dict(setting[1])), unrounded
    )

    @functools.partial(jax.jit, static_argnums=0)
    @sealed
    def operation(setting: Any, *operands: Array) -> Array:
        return differentiable(setting, *align(*operands))

    def run(arithmetic: Arithmetic, *operands: Any, **options: Any) -> Array:
        setting = arithmetic, tuple(options.items())
        with jax.enable_x64(True):
            result: Array = operation(setting, *map(arithmetic.widen, operands))
        return result

    return run


def _basic(kind: str, unrounded: Function, method: str = "") -> Callable[[Function], Operation]:
    """States an operation that rounds once. Unless `method` says so, it is named as its method."""
    return lambda rounded: Operation(
        kind, _compiled(rounded, unrounded), unrounded, method or rounded.__name__[1:]
    )


def _composite(kind: str, unrounded: Function) -> Callable[[Function], Operation]:
    """States an operation that is made of others, and counts as one site."""

    def decorate(steps: Function) -> Operation:
        compiled = jax.jit(steps, static_argnums=0)

        def run(arithmetic: Arithmetic, *operands: Any) -> Array:
            with jax.enable_x64(True):
                result: Array = compiled(arithmetic, *map(arithmetic.widen, operands))
            return result

        return Operation(kind, run, unrounded, steps.__name__[1:], composite=True)

    return decorate


def _identity(x: Array) -> Array:
    return x


def _plain_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


_from_16_bits: Function = jax.jit(
    _straight_through(lambda dtype, x: guarded.from_16_bits(x).astype(dtype), _identity),
    static_argnums=0,
)


# The table of operations.


@_basic("add", jnp.add)
def _add(ar: Arithmetic, a: Array, b: Array) -> Array:
    if ar.working_type == "float64":
        return lax.add(a, b)
    return guarded.add(a, b, keep=ar.subnormals != "flush")


@_composite("sub", jnp.subtract)
def _sub(ar: Arithmetic, a: Array, b: Array) -> Array:
    return ar.add(a, lax.neg(b))


@_basic("mul", jnp.multiply)
def _mul(ar: Arithmetic, a: Array, b: Array) -> Array:
    if ar.working_type == "float64":
        return lax.mul(a, b)
    return guarded.mul(a, b, keep=ar.subnormals != "flush")


@_composite("axpy", _plain_multiply_add)
def _multiply_add(ar: Arithmetic, a: Array, b: Array, c: Array) -> Array:
    return ar._apply(_add, ar._apply(_mul, a, b), c)


@_basic("axpy", _plain_multiply_add, method="multiply_add")
def _fused_multiply_add(ar: Arithmetic, a: Array, b: Array, c: Array) -> Array:
    if ar.working_type == "float64":
        return a * b + c
    return guarded.fused_multiply_add(a, b, c, keep=ar.subnormals != "flush")


@_basic("div", jnp.divide)
def _divide(ar: Arithmetic, a: Array, b: Array) -> Array:
    if ar.div == "native":
        return lax.div(a, b)
    keep = ar.subnormals == "keep"
    if ar.div == "reciprocal":
        return guarded.mul(a, guarded.divide(lax.full_like(b, 1), b, keep=keep), keep=keep)
    return _off_by(ar.div, guarded.divide(a, b, keep=keep))


@_basic("exp", jnp.exp)
def _exponential(ar: Arithmetic, x: Array) -> Array:
    if ar.exp == "native":
        return guarded.pin(lax.exp(x))
    rounded = guarded.exp(x, keep=ar.subnormals == "keep")
    return lax.select(x == 0, rounded, _off_by(ar.exp, rounded))


def _off_by(rule: str, x: Array) -> Array:
    direction = {"ulp_up": 1, "ulp_down": -1}.get(rule)
    return guarded.step_ulp(x, direction) if direction else x


@_basic("sqrt", jnp.sqrt)
def _sqrt(ar: Arithmetic, x: Array) -> Array:
    if ar.working_type == "float64":
        return lax.sqrt(x)
    return guarded.sqrt(x, keep=ar.subnormals == "keep")


@_composite("leaky_relu", lambda x, slope: jnp.where(x < 0, x * slope, x))
def _leaky_relu(ar: Arithmetic, x: Array, slope: Array) -> Array:
    x, slope = _broadcast(x, slope)
    return lax.select(guarded.is_negative(x), ar._apply(_mul, x, slope), x)


@_composite("sum", lambda x: x.sum(-1))
def _tree_sum(ar: Arithmetic, x: Array) -> Array:
    x = jnp.moveaxis(x, -1, 0)
    if not len(x):
        return jnp.zeros(x.shape[1:], x.dtype)
    while len(x) > 1:
        paired = len(x) // 2 * 2
        sums = ar._apply(_add, *(lax.slice_in_dim(x, start, paired, 2) for start in (0, 1)))
        x = sums if paired == len(x) else jnp.concatenate([sums, x[paired:]])
    return x[0]


@_basic("narrow", _identity)
def _narrow(ar: Arithmetic, x: Array, dtype: str) -> Array:
    return guarded.to_16_bits(x, dtype, saturate=ar.narrowing == "saturate")


@_basic("round", _identity)
def _round_to(ar: Arithmetic, x: Array, dtype: str) -> Array:
    if ar.narrowing == "none":
        return x
    narrow = guarded.to_16_bits(x, dtype, saturate=ar.narrowing == "saturate")
    return guarded.from_16_bits(narrow).astype(x.dtype)


@_basic("hf32", _identity)
def _round_to_hf32(ar: Arithmetic, x: Array) -> Array:
    if ar.narrowing == "none":
        return x
    return guarded.to_hf32(x.astype(np.float32), ar.hf32_bits, ar.hf32_rounding).astype(x.dtype)


@functools.partial(_compiled, unrounded=mmad.native, align=mmad.batched)
def _mmad(ar: Arithmetic, c: Array, a: Array, b: Array, depth: int, fp16: bool) -> Array:
    if ar.mmad == "native":
        return mmad.native(c, a, b)
    keep = ar.subnormals != "flush"
    return mmad.ordered(ar.mmad, depth, c, a, b, keep=keep, exact_products=fp16)


@functools.partial(Operation, "mmad", unrounded=mmad.native, method="matmul_add")
def _matmul_add(ar: Arithmetic, c: Any, a: Any, b: Any, operands: str) -> Array:
    # Widening hides that operands were fp16, which allows a faster sum.
    fp16 = all(getattr(x, "dtype", None) == np.float16 for x in (a, b))
    return _mmad(ar, c, a, b, depth=mmad.STEP_DEPTHS[operands], fp16=fp16)
