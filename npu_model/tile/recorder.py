"""Records instructions, loops and blocks. The instruction families build on this."""

import contextlib
import dataclasses
import itertools
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from npu_model.arguments import whole_number
from npu_model.chips import Chip, get_chip
from npu_model.tile import isa
from npu_model.tile.index import Index, Int, Ints, checked_size, variables
from npu_model.tile.isa import Instruction
from npu_model.tile.tensor import Access, Buffer
from npu_model.tile.tree import (
    COLUMNS,
    GEOMETRY,
    Body,
    Call,
    Loop,
    Node,
    Operand,
    Run,
    Signal,
    Site,
    Term,
)

MAX_RECORDED = 2_000_000

_LANGUAGE_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_NO_OPERAND = (0,) * len(GEOMETRY)
_CUBE_MEMORIES = ("L1", "L0A", "L0B", "L0C", "BT")

QueueStates = frozenset[tuple[Hashable, Hashable]]


class Context(NamedTuple):
    """Where the next instruction goes, and how it is labelled."""

    group: int = 0
    unit: int | None = None  # None: whichever core of the group has the instruction's pipe
    stage: str = ""
    listed: bool = True
    runs: bool = True
    timed: bool = True
    part_of: str = ""
    in_routine: bool = False


def _user_line() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_LANGUAGE_FILES):
        frame = frame.f_back
    if frame is None:
        return ""
    # Two path parts tell files apart without naming the machine's folders.
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


class Recorder:
    def __init__(self, chip: Chip | str) -> None:
        self.chip = get_chip(chip)
        self._context = Context()
        self._sites: list[Site] = []
        self._values: list[list[int]] = []
        self._buffers: list[Buffer] = []
        self._streams: dict[int, list[Node]] = {}
        self._open: list[list[Node]] = []
        self._queue_states: dict[int, QueueStates] = {}
        self._blocks: dict[Hashable, tuple[Body, dict[str, int], QueueStates]] = {}
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Labels the calls inside it, for counts, estimates, findings and pictures."""
        with self._within(stage=str(name)):
            yield

    def repeat(self, count: Int, *, unroll: int = 1) -> Iterator[Int]:
        """Like `range(count)`, but the loop's body is recorded and kept as a loop.

        The index may enter addresses, sizes and inner counts. The Python body runs once, or once
        for each state that the queues pass through, so it must not `break`, branch on the index
        or carry Python values from one iteration to the next.

        Args:
            count: Iterations. It may depend on outer indices.
            unroll: Records this many iterations side by side, so that `index % unroll` is a
                plain number that can pick a buffer or a flag.
        """
        count = checked_size("count", count)
        unroll = whole_number("unroll", unroll, least=1)
        for (index,) in self._loop(count // unroll, None):
            yield from (index * unroll + step for step in range(unroll))
        yield from (count - count % unroll + step for step in range(count % unroll))

    def pieces(self, count: int, size: int) -> Iterator[tuple[Int, int]]:
        """Cuts `count` things into a `repeat` of `size` and a tail: each one's start and length."""
        whole, rest = divmod(
            whole_number("count", count, least=0), whole_number("size", size, least=1)
        )
        for index in self.repeat(whole):
            yield index * size, size
        if rest:
            yield count - rest, rest

    def each(
        self, rows: Iterable[Sequence[int]] | Ints, *, alike: bool = False
    ) -> Iterator[tuple[Int, ...]]:
        """Like `repeat`, over listed tuples of whole numbers, such as each tile's offsets.

        Args:
            rows: The tuples, or a 2-D array of them.
            alike: Says that the values change sizes too little to matter in time, so that
                `estimate` may extend the loop from its first iterations. Counts stay exact.
        """
        table = rows if isinstance(rows, np.ndarray) else np.array(list(rows), dtype=object)
        if not len(table):
            return
        whole = table.dtype.kind == "i" or all(isinstance(x, int | np.integer) for x in table.flat)
        if table.ndim != 2 or not whole:
            raise TypeError(f"rows must be equally long tuples of ints; got {table[0]!r} first")
        yield from self._loop(len(table), np.asarray(table, np.int64), alike)

    def call(self, block: Callable[..., None], *static: Hashable, **offsets: Int) -> None:
        """Runs `block(*static, **offsets)`, recording it once for each value of `static`.

        The offsets reach the block as indices, so calls that differ only in them share one
        recording. The block must get everything that varies through its arguments.
        """
        context = self._context._replace(group=0)
        key = (block, static, tuple(offsets), context, self._queues)
        try:
            known = key in self._blocks
        except TypeError:
            raise TypeError(
                f"positional arguments of call() must be hashable, and loop indices go by "
                f"keyword; got {static!r}"
            ) from None
        if not known:
            parameters = {name: next(self._numbers) for name in offsets}
            self._open.append([])
            block(*static, **{name: Index({v: 1}) for name, v in parameters.items()})
            body = self._seal(self._open.pop())
            if body.free - set(parameters.values()):
                raise ValueError("a block uses an outer loop's index; pass it to call() by keyword")
            self._blocks[key] = body, parameters, self._queues
        body, parameters, self._queues = self._blocks[key]
        self._nodes.append(Call({v: offsets[name] for name, v in parameters.items()}, body))

    def _loop(self, count: Int, table: Any, alike: bool = False) -> Iterator[tuple[Int, ...]]:
        """Records iterations until the queues are back in a state that they have been in."""
        names = [next(self._numbers) for _ in range(1 if table is None else table.shape[1])]
        states = [self._queues]
        bodies: list[Body] = []
        while states[-1] not in states[:-1] and (variables(count) or len(bodies) < count):
            nodes: list[Node] = []
            self._open.append(nodes)
            yield tuple(Index({name: 1}) for name in names)
            if self._open.pop() is not nodes:
                raise ValueError("an inner repeat() or each() was left early; remove the break")
            bodies.append(self._seal(nodes))
            states.append(self._queues)
            if isinstance(count, Index) and states[1] != states[0]:
                raise ValueError(
                    "a loop whose count depends on an index must leave its queues as it found them"
                )
        first = states.index(states[-1])
        period = len(bodies) - first
        if (first, period) == (0, 1):
            columns = [None] if table is None else list(table.T)
            bound = dict(zip(names, columns, strict=True))
            self._nodes.append(Loop(count, bound, bodies[0], alike))
            return
        assert isinstance(count, int)

        def once(iteration: int, body: Body) -> Call:
            values = [iteration] if table is None else table[iteration].tolist()
            return Call(dict(zip(names, values, strict=True)), body)

        self._nodes.extend(once(i, bodies[i]) for i in range(first))
        if period:
            rounds, rest = divmod(count - first, period)
            if rounds:
                cycle = self._cycle(bodies[first:], names, table, first, rounds)
                self._nodes.append(dataclasses.replace(cycle, alike=alike))
            self._nodes.extend(once(count - rest + i, bodies[first + i]) for i in range(rest))
            self._queues = states[first + rest]

    def _cycle(
        self, bodies: list[Body], names: list[int], table: Any, first: int, rounds: int
    ) -> Loop:
        """A loop whose every round runs `bodies` in turn, starting at iteration `first`."""
        period, calls = len(bodies), []
        bound: dict[int, Ints | None] = {}
        for step, body in enumerate(bodies):
            values: dict[int, Int] = {}
            for column, name in enumerate(names):
                variable = next(self._numbers)
                if table is None:
                    bound[variable] = None
                    values[name] = Index({variable: period}, first + step)
                else:
                    bound[variable] = table[first + step :: period, column][:rounds]
                    values[name] = Index({variable: 1})
            calls.append(Call(values, body))
        return Loop(rounds, bound, self._seal(calls))

    @property
    def _nodes(self) -> list[Node]:
        return self._open[-1] if self._open else self._streams.setdefault(self._context.group, [])

    @property
    def _queues(self) -> QueueStates:
        return self._queue_states.get(self._context.group, frozenset())

    @_queues.setter
    def _queues(self, states: QueueStates) -> None:
        self._queue_states[self._context.group] = states

    def _seal(self, nodes: Sequence[Node]) -> Body:
        return Body(nodes, self._sites, next(self._numbers))

    @contextlib.contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        outer = self._context
        self._context = outer._replace(**changes)
        try:
            yield
        finally:
            self._context = outer

    def _in_software(self, instruction: Instruction) -> bool:
        return instruction.name in self.chip["software_calls"]

    def _steps_of(self, instruction: Instruction) -> contextlib.AbstractContextManager[None]:
        """Calls inside it only give the cost and the flags of a call done in software."""
        return self._within(listed=False, runs=False, part_of=instruction.name)

    @property
    def _routing(self) -> bool:
        """Whether code for one unified core is being spread over a cube and a vector core."""
        return self._context.unit is None and not self.chip.unified

    def _unit_for(self, pipe: str, accesses: Iterable[Access | None] = ()) -> int:
        if not self._routing:
            return self._context.unit or isa.CUBE_UNIT
        on_cube = pipe in ("M", "MTE1", "FIX") or any(
            access and access.tensor.memory in _CUBE_MEMORIES for access in accesses
        )
        return isa.CUBE_UNIT if on_cube else isa.VECTOR_UNITS[0]

    def _marker(self, instruction: Instruction, pipe: str) -> None:
        """Counts as one call for the unlisted steps that follow it."""
        with self._within(runs=False, timed=False):
            self._emit(instruction, pipe=pipe)

    def _emit(
        self,
        instruction: Instruction,
        dst: Access | None = None,
        src0: Access | None = None,
        src1: Access | None = None,
        *,
        pipe: str | None = None,
        count: Int = -1,
        immediate: Int = 0,
        signal: Signal | None = None,
        drains: str | None = None,
    ) -> None:
        number, context, accesses = len(self._sites), self._context, (dst, src0, src1)
        if number >= MAX_RECORDED:
            raise ValueError(
                f"a program may record at most {MAX_RECORDED:,} instructions; write its long "
                "loops with repeat() or each(), which record their bodies once"
            )
        pipe = pipe or instruction.pipe or "S"
        fields: list[Int] = [count, immediate]
        for access in accesses:
            if access is None:
                fields += _NO_OPERAND
            else:
                fields += (access.tensor.offset_bytes + access.tensor.buffer.at, *access[1:])
        terms = [
            Term(number, column, variable, factor)
            for column, field in zip(COLUMNS, fields, strict=True)
            if isinstance(field, Index)
            for variable, factor in field.terms.items()
        ]
        try:
            values = [f.constant if isinstance(f, Index) else operator.index(f) for f in fields]
        except TypeError:
            wrong = next(f for f in fields if not isinstance(f, Index | int | np.integer))
            raise TypeError(
                f"{instruction.name} takes whole numbers for sizes and strides; got {wrong!r}"
            ) from None
        operands = tuple(a and Operand(a.tensor.buffer, a.tensor.dtype) for a in accesses)
        unit = self._unit_for(pipe, accesses)
        self._values.append(values)
        self._sites.append(
            Site(
                *(instruction, pipe, unit, context.stage, _user_line(), operands, signal, drains),
                *(context.listed, context.runs, context.timed),
                *(context.part_of, context.in_routine and pipe == "V" and dst is not None),
            )
        )
        nodes = self._nodes
        if nodes and isinstance(nodes[-1], Run) and nodes[-1].stop == number:
            nodes[-1].stop += 1
            nodes[-1].terms += terms
        else:
            nodes.append(Run(number, number + 1, terms))
