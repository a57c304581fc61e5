"""`Instruction`: one row of the instruction table, and the parts that a row is written with.

Recording, execution, timing, hazard checks and traces all read these rows, and know nothing else
about an instruction.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_model.isa.types import (
    DTYPES,
    FAMILIES,
    FLOAT32,
    FLOATS,
    REGISTERS,
    VECTOR_REGISTERS,
    DType,
)
from npu_model.numerics import Arithmetic

# What a call does with an operand. UPDATE reads the old value and writes the new one.
READ, WRITE, UPDATE = ROLES = "read", "write", "update"

# Which elements of the sources a result depends on.
LANES = "lanes"  # those in the same lane
REPEAT = "repeat"  # all those of its repeat
CALL = "call"  # all those of the call
MATRIX = "matrix"  # a row and a column of fractals, up to the number `k`
FLOWS = (LANES, REPEAT, CALL, MATRIX)

# How a source may share bytes with a destination.
IN_PLACE = "in place"  # if no repeat reads what another lane or an earlier repeat wrote
ACCUMULATOR = "accumulator"  # the same, or lane on lane where either has a repeat stride of 0
PERMUTED = "permuted"  # the same, or from one block on with the lanes of a repeat in any order
NEVER = "never"
OVERLAPS = (IN_PLACE, ACCUMULATOR, PERMUTED, NEVER)
ACCUMULATED = ("float16", "float32", "int32")  # for other types, ACCUMULATOR is IN_PLACE

ANY_TYPE = " ".join(dtype.name for dtype in DTYPES)
ELEMENT = 0  # as an alignment: the size of one element

Signature = tuple[DType, ...]  # the values of a row's type variables, T and then U


class Parameter(NamedTuple):
    """One operand of an instruction.

    Attributes:
        name: What messages call it.
        role: `READ`, `WRITE` or `UPDATE`.
        type: A type variable, "T" or "U", or the names of the types that it takes.
        memories: Where it may lie.
        alignment: Of its start, in bytes: `ELEMENT`, or None for that of its memory.
        aligned_repeats: Whether each of its repeats must start on that alignment too.
        unit_bytes: Each of its repeats must be a multiple of this.
        overlap: How a source may share bytes with a destination.
        masked: Whether a bit mask selects among its lanes.
        indirect: Whether it is read at addresses that are data. The meaning then gets a function
            from byte offsets to values.
    """

    name: str
    role: str = READ
    type: str = "T"
    memories: tuple[str, ...] = ("UB", VECTOR_REGISTERS)
    alignment: int | None = None
    aligned_repeats: bool = False
    unit_bytes: int = 1
    overlap: str = IN_PLACE
    masked: bool = True
    indirect: bool = False


def register(name: str, role: str = READ, type: str = "T") -> Parameter:
    """An operand in one of the scalar unit's registers."""
    return Parameter(name, role, type, (REGISTERS,), ELEMENT, masked=False)


class Limit(NamedTuple):
    """The values that one field of a call may have.

    With `in_bytes`, the bounds and the step are bytes, and the field counts elements of the
    call's widest type. With `advice`, a call outside the limit is still recorded and executed,
    and `check` reports it with that fix.
    """

    field: str
    least: int = 0
    most: int | None = None
    step: int = 1
    chips: tuple[str, ...] = FAMILIES
    in_bytes: bool = False
    advice: str = ""

    def allows(self, value: Any) -> Any:
        """For a number, or for each of an array of them."""
        below = True if self.most is None else value <= self.most
        return (value >= self.least) & below & (value % self.step == 0)

    def __str__(self) -> str:
        step = f"a multiple of {self.step} " * (self.step > 1)
        if self.most is None:
            if step and not self.least:
                return step.strip()
            return f"{step}{'of ' * bool(step)}at least {self.least}"
        return f"{step}from {self.least} to {self.most}"


class Mode(NamedTuple):
    """A setting of one core that lasts until it is changed, even into the next kernel.

    Attributes:
        name: What messages call it.
        reset: The call that puts it back.
        harmful: Whether leaving it set changes the next kernel's results. None for a value that
            every kernel sets before it uses it, and that so need not be put back.
        reset_by_init: The families on which InitSocState puts it back.
    """

    name: str
    reset: str
    harmful: bool | None
    reset_by_init: tuple[str, ...] = ("A2", "950")


@dataclasses.dataclass(frozen=True)
class VectorCost:
    """For each repeat, the chip's `{name}_16_cycles` or `_32_cycles`; then its `_latency_cycles`.

    With `banked`, a repeat is quicker when its operands avoid each other's banks of UB.
    With `operand`, a repeat is each 256 bytes that this operand passes over.
    """

    name: str
    banked: bool = False
    operand: int | None = None


@dataclasses.dataclass(frozen=True)
class CopyCost:
    """The rate of its path. To or from GM, each request also takes the constant `request`.

    With `merges`, rows that follow each other in GM share their requests. With `one_burst`, the
    whole call counts as one burst.
    """

    request: str = "request_cycles"
    merges: bool = True
    one_burst: bool = False


@dataclasses.dataclass(frozen=True)
class CubeCost:
    """For each fractal of each operand, the constant that `step(type of a, attributes)` names."""

    step: Callable[[DType, Mapping[str, Any]], str]


@dataclasses.dataclass(frozen=True)
class AccessCost:
    """A scalar read or write of memory. In GM it also pays its share of a cache line."""


@dataclasses.dataclass(frozen=True)
class FixedCost:
    """The constants for issuing it and for keeping its pipe, where it does either."""

    issue: str | None = None
    busy: str | None = None


Cost = VectorCost | CopyCost | CubeCost | AccessCost | FixedCost


class Context(NamedTuple):
    """What a meaning knows besides its sources.

    Attributes:
        arithmetic: How to round.
        dtype: The type of the first operand.
        attributes: The call's options, by name.
        numbers: The call's whole numbers that the row lists, by name, as int32.
        active: For each operand, which of its lanes are in use.
        position: Each lane's number within the call.
    """

    arithmetic: Arithmetic
    dtype: DType
    attributes: Mapping[str, Any]
    numbers: Mapping[str, Array]
    active: Sequence[Array]
    position: Array

    def stored(self, values: Array, dtype: DType | None = None) -> Array:
        """`values` as the destination would hold them. A float is rounded to nearest."""
        dtype = self.dtype if dtype is None else dtype
        if values.dtype != dtype and dtype in FLOATS and dtype != FLOAT32:
            return self.arithmetic.narrow(values, dtype)
        return values.astype(dtype)


class Partial(NamedTuple):
    """A result of which only the lanes `where` are written."""

    values: Array
    where: Array


# `meaning(context, *sources)` gives the result, or a tuple with one for each written operand.
# The sources are the operands that are read or updated, in order and in their own types. Each is
# one axis of lanes, padded to a power of two: any lanes for the flow LANES, one repeat for REPEAT
# and for operands with groups of lanes, and every repeat for CALL. A result may be shorter, and
# in a wider type. For MATRIX the sources are always the old sum, which may be zeros, and one
# fractal's depth of each factor, or several for floats, all as matrices.
Meaning = Callable[..., Any]


def is_float(values: Array) -> bool:
    return bool(jnp.issubdtype(values.dtype, jnp.floating))


def move(x: Context, source: Array) -> Array:
    """Keeps the bits between operands of one type, and the value between two types."""
    return x.arithmetic.widen(source) if source.dtype != x.dtype and is_float(source) else source


def everywhere(types: str) -> dict[str, str]:
    return dict.fromkeys(FAMILIES, types)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """One kind of call. Forms of a call that differ in their operands are rows of one name.

    Attributes:
        name: The vendor's name in snake case.
        pipe: Where it runs; None if its path or its flag decides.
        cost: Its cost rule.
        parameters: Its operands. The first is the destination by which its work is counted.
        types: For each family of chips that has it, the values of T, or of "T/U", that it takes.
        meaning: What it computes.
        limits: The ranges of its fields. A field that is not listed takes any count from 0.
        attributes: Its options, and the values that each takes.
        options_by_type: For a family and an entry of its `types` that lacks some of those values,
            the ones that it has.
        count_only: The types that it takes with a count, but not with a mask and repeats.
        numbers: The fields that its meaning reads.
        flow: Which elements of the sources a result depends on.
        keeps_bits: Whether it only rearranges values. Its meaning then gets unsigned integers.
        carries: Whether, for integers, a result's bit depends only on that bit and lower ones.
        signal: "set" or "wait", for the two halves of a flag.
        reserved_ub: For each family, the bytes at the end of UB that it takes for itself.
        mode: The setting that it changes.
        resets_modes: Whether it puts the core's settings back.
        flushes: Whether it writes the scalar unit's cache back to GM.
        register_op: What each repeat runs in a routine on the 950, if not an operation of its own
            name. "" stands for a call that is nothing but its loads and stores.
    """

    name: str
    pipe: str | None
    cost: Cost
    parameters: tuple[Parameter, ...] = ()
    types: Mapping[str, str] = dataclasses.field(default_factory=lambda: everywhere(""))
    meaning: Meaning | None = None
    limits: tuple[Limit, ...] = ()
    attributes: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    options_by_type: Mapping[tuple[str, str], Mapping[str, tuple[Any, ...]]] = dataclasses.field(
        default_factory=dict
    )
    count_only: str = ""
    numbers: tuple[str, ...] = ()
    flow: str = LANES
    keeps_bits: bool = False
    carries: bool = False
    signal: str | None = None
    reserved_ub: Mapping[str, int] = dataclasses.field(default_factory=dict)
    mode: Mode | None = None
    resets_modes: bool = False
    flushes: bool = False
    register_op: str | None = None

    def __repr__(self) -> str:
        return f"<Instruction {self.name}>"

    @property
    def reads_dst(self) -> bool:
        return any(parameter.role == UPDATE for parameter in self.parameters)

    @functools.cached_property
    def kept_fields(self) -> frozenset[str]:
        """Those that stay with a call even as plain numbers, for its meaning or for `check`."""
        return frozenset((*self.numbers, *(limit.field for limit in self.limits if limit.advice)))

    @functools.cached_property
    def signatures(self) -> dict[str, tuple[Signature, ...]]:
        """`types`, parsed."""
        return {
            family: tuple(tuple(map(np.dtype, each.split("/"))) for each in listed.split()) or ((),)
            for family, listed in self.types.items()
        }

    def signature(self, dtypes: Sequence[DType]) -> Signature:
        """What the operands' types make of T and U, or an error if no chip takes them."""
        bound: dict[str, DType] = {}
        for parameter, dtype in zip(self.parameters, dtypes, strict=True):
            if parameter.type not in ("T", "U"):
                if dtype.name not in parameter.type.split():
                    raise TypeError(
                        f"{self.name}'s {parameter.name} must be "
                        f"{' or '.join(parameter.type.split())}; got {dtype}"
                    )
            elif bound.setdefault(parameter.type, dtype) != dtype:
                raise TypeError(
                    f"{self.name} takes one type; got {bound[parameter.type]} and {dtype}, "
                    "so cast first"
                )
        found = tuple(bound[variable] for variable in sorted(bound))
        if not any(found in listed for listed in self.signatures.values()):
            known = dict.fromkeys(each for listed in self.signatures.values() for each in listed)
            raise TypeError(
                f"{self.name} does not take {signature_text(found)}; "
                f"it takes {', '.join(map(signature_text, known))}"
            )
        return found

    def limit(self, field: str, family: str, element_bytes: int) -> Limit:
        """The range of a field on one family of chips, in the field's own unit."""
        for limit in self.limits:
            if limit.field == field and family in limit.chips:
                if not limit.in_bytes:
                    return limit
                most = None if limit.most is None else limit.most // element_bytes
                least, step = -(-limit.least // element_bytes), limit.step // element_bytes
                return Limit(field, least, most, max(step, 1), advice=limit.advice)
        return Limit(field)


def signature_text(signature: Signature) -> str:
    """ "float16", or "float32 from float16" where the destination has a type of its own."""
    return " from ".join(dtype.name for dtype in signature)
