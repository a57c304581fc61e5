"""A program as a tree: calls inside nested loops and blocks.

A `Call` is an `Op`, which says what is done and where the source asks for it, with the numbers
that say to which bytes. Only the numbers can depend on a loop's index.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.ir.arrays import Ints, distinct
from npu_model.ir.index import Index, Int, variables
from npu_model.ir.tensor import Access, Buffer, Tensor
from npu_model.isa.instruction import READ, CopyCost, Instruction
from npu_model.isa.sync import SET
from npu_model.isa.types import DType

# A call's numbers are named by (an operand's slot, one of GEOMETRY), or by a field's name.
Column = tuple[int, str] | str
GEOMETRY = ("at", "repeats", "lanes", "repeat_stride", "block", "block_stride", "lane_stride")
ELEMENTS = "elements"  # the count of a call that takes one


def is_shape(column: Column) -> bool:
    """Whether a number is a size or a stride, and so has a say in a call's cost."""
    return column == ELEMENTS or (isinstance(column, tuple) and column[1] != "at")


class Signal(NamedTuple):
    """One flag or counter, as its sender names it.

    Attributes:
        kind: "flag"; "full" or "free" for a queue's slot; "software" inside a call that the chip
            does in software; "cross" for a user's cross-core flag; "route ..." for one that
            routing adds; "polled" for a word in GM that the receiver watches.
        id: Its event id or flag id.
        source: Within a core, the pipe that sets it.
        target: Within a core, the pipe that waits.
        mode: Across cores, the vendor's mode; otherwise -1.
        sender: The unit that sets it. Routing fills this in, and `receivers`.
        receivers: Units of the sender's group; none if it goes to every group.
    """

    kind: str
    id: int
    source: str = ""
    target: str = ""
    mode: int = -1
    sender: int = -1
    receivers: tuple[int, ...] = ()

    @property
    def crosses_cores(self) -> bool:
        return self.mode >= 0


class Operand(NamedTuple):
    """What is left of an `Access` without its numbers."""

    buffer: Buffer
    dtype: DType
    group: int = 1
    exact: bool = True


class Op(NamedTuple):
    """What is the same in every run of a call.

    Attributes:
        instruction: Its row of the instruction table.
        pipe: Where it runs.
        unit: Which core of its group runs it; None until routing has decided.
        stage: The user's label.
        line: The file and line that recorded it.
        operands: One for each of the instruction's parameters.
        fields: The names of its numbers, apart from the operands' geometry.
        attributes: Its options, as pairs of a name and a value.
        mask: The lanes of each repeat that are in use, as bits; None for all of them.
        signal: For a set or a wait, the flag.
        drains: For a barrier, the pipe that it waits for, or "ALL".
        listed: Whether the user wrote it, so that it counts as a call.
        runs: Whether it changes memory.
        timed: Whether it takes time. A call that the chip does in software runs without being
            timed, and is followed by steps that are timed without running.
        part_of: For such a step, the call that it belongs to.
        in_routine: Whether it runs between the 950's vector registers.
    """

    instruction: Instruction
    pipe: str
    unit: int | None = None
    stage: str = ""
    line: str = ""
    operands: tuple[Operand, ...] = ()
    fields: tuple[str, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    mask: int | None = None
    signal: Signal | None = None
    drains: str | None = None
    listed: bool = True
    runs: bool = True
    timed: bool = True
    part_of: str = ""
    in_routine: bool = False

    @property
    def call(self) -> str:
        """The name of the call that the user wrote."""
        return self.part_of or self.instruction.name

    @property
    def columns(self) -> tuple[Column, ...]:
        """The names of its numbers, in order."""
        return _columns(self.fields, len(self.operands))

    @property
    def path(self) -> tuple[str, str] | None:
        """A copy's source and destination memories."""
        if not (isinstance(self.instruction.cost, CopyCost) and self.operands):
            return None
        return self.operands[1].buffer.memory, self.operands[0].buffer.memory

    @property
    def gm_slot(self) -> int | None:
        """Which of its operands lies in GM, if one does."""
        return next((n for n, o in enumerate(self.operands) if o.buffer.memory == "GM"), None)

    @property
    def element_bytes(self) -> int:
        """The size of its widest type, which sets the lanes of a repeat."""
        parameters = zip(self.instruction.parameters, self.operands, strict=False)
        return max((o.dtype.itemsize for p, o in parameters if p.type in ("T", "U")), default=1)

    @property
    def atomic(self) -> str | None:
        """How it combines with what GM holds, as one indivisible step: "add", "max" or "min"."""
        return dict(self.attributes).get("atomic")

    @property
    def bypasses_cache(self) -> bool:
        """Whether a scalar access of GM goes past the scalar unit's data cache."""
        return bool(dict(self.attributes).get("bypasses_cache"))

    def writes(self, slot: int) -> bool:
        return slot < len(self.operands) and self.instruction.parameters[slot].role != READ


@functools.cache
def _columns(fields: tuple[str, ...], operands: int) -> tuple[Column, ...]:
    return (*fields, *((slot, name) for slot in range(operands) for name in GEOMETRY))


class Term(NamedTuple):
    """The part of a number that changes with one loop variable."""

    column: Column
    variable: int
    factor: int


class Call(NamedTuple):
    """`numbers` has a value for each of `op.columns`, with every loop variable at 0."""

    op: Op
    numbers: tuple[int, ...] = ()
    terms: tuple[Term, ...] = ()

    def changed(self, **changes: Any) -> "Call":
        """The same numbers under a changed `Op`."""
        return Call(self.op._replace(**changes), self.numbers, self.terms)

    def number(self, column: Column) -> Int:
        constant = self.numbers[self.op.columns.index(column)]
        terms = {term.variable: term.factor for term in self.terms if term.column == column}
        return Index(terms, constant) if terms else constant

    def access(self, slot: int) -> Access:
        buffer, dtype, *rest = self.op.operands[slot]
        at, *shape = (self.number((slot, name)) for name in GEOMETRY)
        return Access._make([Tensor(buffer, dtype, at - buffer.at), *shape, *rest])


def call_of(op: Op, accesses: Sequence[Access], fields: Mapping[str, Int]) -> Call:
    """`op` on these operands, with these named numbers."""
    values: list[Any] = list(fields.values())
    for access in accesses:
        values += (access.tensor.offset_bytes + access.tensor.buffer.at, *access[1 : len(GEOMETRY)])
    operands = tuple(Operand(a.tensor.buffer, a.tensor.dtype, a.group, a.exact) for a in accesses)
    op, terms = op._replace(operands=operands, fields=tuple(fields)), []
    for place, value in enumerate(values):
        if isinstance(value, Index):
            terms += [Term(op.columns[place], *term) for term in value.terms.items()]
            values[place] = value.constant
    try:
        return Call(op, tuple(map(operator.index, values)), tuple(terms))
    except TypeError:
        wrong = next(value for value in values if not isinstance(value, int | np.integer))
        raise TypeError(
            f"{op.instruction.name} takes whole numbers for sizes and strides; got {wrong!r}"
        ) from None


@dataclasses.dataclass(eq=False)
class Loop:
    """`body` once for each of `count` iterations.

    `bound` gives each loop variable's values; None stands for the iteration's number. `alike`
    is the author's word that the iterations' sizes differ too little to matter in time.
    """

    count: Int
    bound: Mapping[int, Ints | None]
    body: "Body"
    alike: bool = False

    @property
    def uniform(self) -> bool:
        """Whether all iterations do the same work and leave the flags as they found them."""
        return self.body.balanced and self.body.sizing.isdisjoint(self.bound)

    @property
    def settles(self) -> bool:
        """Whether its first iterations tell how long the rest take."""
        same_calls = self.body.balanced and self.body.counting.isdisjoint(self.bound)
        return self.uniform or (self.alike and same_calls)

    @functools.cached_property
    def classes(self) -> tuple[Ints, Ints] | None:
        """If listed values set its sizes: one iteration of each size, and how many are like it."""
        tables = [self.bound[v] for v in sorted(self.body.sizing & self.bound.keys())]
        listed = [table for table in tables if table is not None]
        if not tables or len(listed) < len(tables):
            return None
        first, which = distinct(*listed[::-1])
        return first, np.bincount(which)


@dataclasses.dataclass(eq=False)
class Block:
    """`body` once, with its parameters set. Several blocks may share one body."""

    bound: Mapping[int, Int]
    body: "Body"


Node = Call | Loop | Block
Streams = Mapping[int, "Body"]  # the program of each group of cores


class Body:
    """A sequence of nodes, with summaries that spare its readers a walk.

    Attributes:
        calls: Its own calls, without those of the loops and blocks in it.
        parts: Its nodes, with each run of calls as a range of `calls`.
        height: Greater than that of any body inside it.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = tuple(nodes)
        self.calls: list[Call] = []
        self.parts: list[range | Loop | Block] = []
        self.nested: list[Loop | Block] = []
        start = 0
        for node in (*self.nodes, None):
            if isinstance(node, Call):
                self.calls.append(node)
                continue
            if start < len(self.calls):
                self.parts.append(range(start, start := len(self.calls)))
            if node:
                self.parts.append(node)
                self.nested.append(node)
        self.height: int = 1 + max((node.body.height for node in self.nested), default=0)

    @functools.cached_property
    def free(self) -> set[int]:
        """The variables that it uses and does not bind."""
        return self._variables("free", lambda call, column: True)

    @functools.cached_property
    def counting(self) -> set[int]:
        """Those that change a loop's count."""
        return self._variables("counting", lambda call, column: False)

    @functools.cached_property
    def sizing(self) -> set[int]:
        """Those that change that, or a call's sizes or strides."""
        return self._variables("sizing", lambda call, column: is_shape(column))

    @functools.cached_property
    def local(self) -> set[int]:
        """Those that change a loop's count or anything of an operand on chip."""

        def on_chip(call: Call, column: Column) -> bool:
            return isinstance(column, tuple) and call.op.operands[column[0]].buffer.memory != "GM"

        return self._variables("local", on_chip)

    def _variables(self, summary: str, matters: Callable[[Call, Column], bool]) -> set[int]:
        found = {t.variable for call in self.calls for t in call.terms if matters(call, t.column)}
        for node in self.nested:
            inner: set[int] = getattr(node.body, summary)
            found |= inner - node.bound.keys()
            if isinstance(node, Loop):
                found |= variables(node.count)
            else:
                found.update(*(variables(node.bound[v]) for v in inner & node.bound.keys()))
        return found

    @functools.cached_property
    def signals(self) -> collections.Counter[tuple[Signal, int | None]]:
        """Sets less waits, for each signal and receiver that it uses."""
        net: collections.Counter[tuple[Signal, int | None]] = collections.Counter()
        for op in (call.op for call in self.calls):
            if op.signal and op.instruction.signal == SET:
                for unit in op.signal.receivers:
                    net[op.signal, unit] += 1
            elif op.signal:
                net[op.signal, op.unit] -= 1
        return self._with_nested("signals", net)

    @functools.cached_property
    def pipe_calls(self) -> collections.Counter[tuple[int, str]]:
        """About how many calls each (unit, pipe) gets: a loop of varying count is taken once."""
        own = collections.Counter((call.op.unit or 0, call.op.pipe) for call in self.calls)
        return self._with_nested("pipe_calls", own)

    def _with_nested(self, summary: str, own: collections.Counter[Any]) -> collections.Counter[Any]:
        for node in self.nested:
            times = node.count if isinstance(node, Loop) and isinstance(node.count, int) else 1
            for key, count in getattr(node.body, summary).items():
                own[key] += count * times
        return own

    @functools.cached_property
    def balanced(self) -> bool:
        """Whether it leaves every flag as it found it."""
        return self._signals_are_exact and not any(self.signals.values())

    @functools.cached_property
    def _signals_are_exact(self) -> bool:
        return all(call.op.signal.receivers for call in self.calls if call.op.signal) and all(
            node.body.balanced
            if isinstance(node, Loop) and isinstance(node.count, Index)
            else node.body._signals_are_exact
            for node in self.nested
        )


def calls_in(streams: Streams) -> Iterator[Call]:
    """Every recorded call once, in the order in which each first appears."""
    seen: set[Body] = set()

    def walk(body: Body) -> Iterator[Call]:
        seen.add(body)
        for node in body.nodes:
            if isinstance(node, Call):
                yield node
            elif node.body not in seen:
                yield from walk(node.body)

    for body in streams.values():
        yield from walk(body)


def rewritten(streams: Streams, rewrite: Callable[[Call], Iterable[Node]]) -> Streams:
    """A pass: the same loops and blocks, with each call replaced by `rewrite(call)`."""

    @functools.cache
    def new_body(body: Body) -> Body:
        nodes: list[Node] = []
        for node in body.nodes:
            if isinstance(node, Call):
                nodes += rewrite(node)
            elif isinstance(node, Loop):
                nodes.append(Loop(node.count, node.bound, new_body(node.body), node.alike))
            else:
                nodes.append(Block(node.bound, new_body(node.body)))
        return Body(nodes)

    return {group: new_body(body) for group, body in streams.items()}
