"""Sends each form of call through the Builder once, with variables for its addresses and scalars.

So the Builder stays the one place where a call's operands and limits are defined. The result is a
template, which serves every call of that form.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.ascendc.errors import NotModelledError
from npu_model.ascendc.records import Form, ScalarArgument, TensorArgument
from npu_model.ascendc.sites import Site
from npu_model.chips import Chip
from npu_model.ir.index import Index, Int
from npu_model.ir.lowering import lower
from npu_model.ir.tensor import Buffer, Tensor, broadcast
from npu_model.ir.tree import Body, Call, Loop, Node, Signal, Term
from npu_model.isa import scalar, sync
from npu_model.isa.types import (
    CUBE_MEMORIES,
    CUBE_ONLY_PIPES,
    CUBE_UNIT,
    DTYPES,
    FLOATS,
    REGISTER_BYTES,
    REGISTERS,
    UNITS,
    DType,
    unsigned,
)
from npu_model.tile import Builder
from npu_model.tile.recorder import InRegister, Number, States

MAX_SCALARS_AT_ONCE = 2**19
# Where the calls' scalars lie, each as a register holds it. A scalar's variable is its place here.
SCALARS = Buffer("scalars", REGISTERS, MAX_SCALARS_AT_ONCE * REGISTER_BYTES)

_FIRST_SIGNAL = 100  # above the ids of cross-core flags
_UNCACHED = {"bypasses_cache": True}

# What these record depends on their addresses in more ways than by adding them.
_NEED_ADDRESSES = frozenset(
    {"gather", "gather_mask", "trans_data_to_5hd", "mrg_sort", "sort", "set_fix_pipe_config"}
)


class Conversion(NamedTuple):
    """One of a call's values is a scalar of the type `given`, and its register holds `wanted`."""

    value: int
    given: DType
    wanted: DType


class Template(NamedTuple):
    """What one form records on one kind of core, from one state of that core's settings.

    Attributes:
        calls: Their variables are places among the form's values.
        states: The settings afterwards.
        conversions: One for each scalar.
        results: The registers that hold what the call returns.
        is_dropped: Whether the core lacks the call's pipe, so that nothing happens.
    """

    calls: list[Call]
    states: States
    conversions: list[Conversion]
    results: list[Tensor]
    is_dropped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Variable(InRegister):
    argument: ScalarArgument


class TemplateBuilder(Builder):
    """A Builder that records one call at a time, and has the calls that only the headers make."""

    def __init__(self, chip: Chip, buffer_of: Callable[[TensorArgument], Buffer]) -> None:
        super().__init__(chip)
        self._buffer_of = buffer_of
        self._conversions: dict[int, Conversion] = {}
        self._read_values: dict[tuple[int | None, DType], Tensor] = {}

    @property
    def registers(self) -> bytearray:
        return self._registers

    @property
    def own_buffers(self) -> list[Buffer]:
        return self._buffers

    def template(
        self, form: Form, site: Site, unit: int, states: States, values: Sequence[int] | None
    ) -> Template | None:
        """With `values`, it serves only calls that have those. Returns None if it needs them."""
        if values is None and form.method in _NEED_ADDRESSES:
            return None
        if not self._has_memories(form, unit):
            return Template([], states, [], [], is_dropped=True)
        self._streams, self._states, self._conversions, self._recorded = {}, states, {}, 0
        try:
            arguments = {name: self._given(x, values) for name, x in form.arguments.items()}
            with self._within(unit=unit, stage=site.function):
                result = getattr(self, form.method)(**arguments)
        except (TypeError, ValueError):
            if values is None and form.values:
                return None
            raise
        nodes = lower({0: Body(self._nodes)}, self.chip)[0].nodes
        # While recording, a value's variable is negative, to keep it apart from those of loops.
        calls = [
            Call(op._replace(line=site.line), numbers, tuple(Term(c, ~v, f) for c, v, f in terms))
            for op, numbers, terms in _unrolled(nodes)
        ]
        if not all(self._has_pipe(unit, call) for call in calls):
            return Template([], states, [], [])
        returned = result if isinstance(result, tuple) else [result]
        results = [each._register for each in returned if isinstance(each, InRegister)]
        return Template(calls, self._states, list(self._conversions.values()), results)

    def read_element(self, element: Tensor, is_cached: bool) -> None:
        """The program has the value from its own copy, so one register serves for all."""
        key = self._context.unit, element.dtype
        if key not in self._read_values:
            self._read_values[key] = self._new_register(element.dtype)
        accesses = broadcast(self._read_values[key]), broadcast(element)
        self._record(scalar.GET_VALUE, *accesses, attributes=None if is_cached else _UNCACHED)

    def write_element(self, element: Tensor, value: Number, is_cached: bool = True) -> None:
        accesses = broadcast(element), broadcast(self._in_register(value, element.dtype))
        self._record(scalar.SET_VALUE, *accesses, attributes=None if is_cached else _UNCACHED)

    def queue_step(
        self,
        call: str,
        sets: bool,
        is_full: bool,
        slot: int = -1,
        source: str = "",
        target: str = "",
    ) -> None:
        """A queue's call, which may be "", and the half of a slot's flag that goes with it."""
        if call:
            self._record(getattr(sync, call.upper()))
        if slot >= 0:
            signal = Signal("full" if is_full else "released", slot, source, target)
            with self._within(listed=False, timed=bool(call), part_of=call):
                self._signal(sync.SET_FLAG if sets else sync.WAIT_FLAG, signal)

    def drain(self) -> None:
        """The barrier with which a TPipe ends."""
        with self._within(listed=False, timed=False):
            self._barrier("ALL")

    def post_signal(self, number: int) -> None:
        """A word in GM that one other core, of any group, polls for."""
        self.drain()
        self._record(sync.CROSS_CORE_SET_FLAG, pipe="MTE3", signal=_polled(number))

    def await_signal(self, number: int, sender: int) -> None:
        self.drain()
        signal, attributes = _polled(number), {"sender": divmod(sender, UNITS)}
        self._record(sync.CROSS_CORE_WAIT_FLAG, pipe="S", signal=signal, attributes=attributes)

    def clean_data_cache(self, in_gm: bool, entire: bool) -> None:
        anywhere = Tensor(Buffer("", "GM" if in_gm else "UB", 0), DTYPES[0])
        self.data_cache_clean_and_invalid(anywhere, entire=entire)

    def _given(self, argument: Any, values: Sequence[int] | None) -> Any:
        if isinstance(argument, TensorArgument):
            if argument.dtype is None:
                raise NotModelledError("a tensor of this type is not modelled")
            # A double can only be moved, and so goes as its bits.
            dtype = argument.dtype if argument.dtype in DTYPES else unsigned(argument.dtype)
            count: Int = Index({~argument.value: 1}) if values is None else values[argument.value]
            offset = count * dtype.itemsize + argument.odd_bytes
            return Tensor(self._buffer_of(argument), dtype, offset)
        if isinstance(argument, ScalarArgument) and values is None:
            return _Variable(Tensor(SCALARS, argument.dtype), argument)
        if isinstance(argument, ScalarArgument) and values is not None:
            number = np.array([values[argument.value]]).view(argument.dtype)[0]
            return int(number) if argument.dtype.kind in "iu" else float(number)
        if isinstance(argument, tuple):
            return tuple(self._given(each, values) for each in argument)
        return argument

    def _in_register(self, value: Number, dtype: DType) -> Tensor:
        if not isinstance(value, _Variable):
            return super()._in_register(value, dtype)
        given, place = value.argument
        new = Conversion(place, given, dtype)
        loses_nothing = given == dtype or (dtype in FLOATS and given.kind not in "iu")
        if self._conversions.setdefault(place, new) != new or not loses_nothing:
            raise TypeError("the Builder must judge this scalar by its value")
        return Tensor(SCALARS, dtype, Index({~place: REGISTER_BYTES}))

    def _has_memories(self, form: Form, unit: int) -> bool:
        memories = {self._buffer_of(tensor).memory for tensor in form.tensors} - {"GM"}
        if self.chip.unified or not memories:
            return True
        if unit == CUBE_UNIT:
            return not memories.isdisjoint(CUBE_MEMORIES) and memories != {"UB", "L1"}
        return memories in ({"UB"}, {"UB", "L1"})

    def _has_pipe(self, unit: int, call: Call) -> bool:
        lacking = {"V"} if unit == CUBE_UNIT else CUBE_ONLY_PIPES
        # For a copy or a flag across cores that the core cannot make, `check` gives the reason.
        return (
            self.chip.unified
            or call.op.pipe not in lacking
            or bool(call.op.operands or call.op.signal)
        )


def _polled(number: int) -> Signal:
    return Signal("polled", _FIRST_SIGNAL + number, mode=0)


def _unrolled(nodes: Iterable[Node]) -> Iterator[Call]:
    """The loops of a call's own steps have fixed counts, and at most a counter as a variable."""
    for node in nodes:
        if isinstance(node, Call):
            yield node
            continue
        assert isinstance(node, Loop)
        assert isinstance(node.count, int)
        calls = list(_unrolled(node.body.nodes))
        for turn in range(node.count):
            bound = {
                v: turn if listed is None else int(listed[turn]) for v, listed in node.bound.items()
            }
            yield from (_bound(call, bound) for call in calls)


def _bound(call: Call, bound: dict[int, int]) -> Call:
    numbers = list(call.numbers)
    for term in call.terms:
        numbers[call.op.columns.index(term.column)] += term.factor * bound.get(term.variable, 0)
    terms = tuple(term for term in call.terms if term.variable not in bound)
    return Call(call.op, tuple(numbers), terms)
