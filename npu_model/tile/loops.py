"""Loops and blocks, whose bodies are recorded once however often they run."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npu_model.arguments import whole_number
from npu_model.ir.arrays import Ints
from npu_model.ir.index import Index, Int, checked_size, new_variable, variables
from npu_model.ir.tree import Block, Body, Loop, Node
from npu_model.tile.recorder import Recorder, States


class Loops(Recorder):
    @functools.cached_property
    def _blocks(self) -> dict[Hashable, tuple[Body, dict[str, int], States]]:
        return {}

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
        key = (block, static, tuple(offsets), context, self._states)
        try:
            known = key in self._blocks
        except TypeError:
            raise TypeError(
                f"positional arguments of call() must be hashable, and loop indices go by "
                f"keyword; got {static!r}"
            ) from None
        if not known:
            parameters = {name: new_variable() for name in offsets}
            self._open.append([])
            outer, self._in_block = self._in_block, True
            block(*static, **{name: Index({v: 1}) for name, v in parameters.items()})
            self._in_block = outer
            body = Body(self._open.pop())
            if body.free - set(parameters.values()):
                raise ValueError("a block uses an outer loop's index; pass it to call() by keyword")
            self._blocks[key] = body, parameters, self._states
        body, parameters, self._states = self._blocks[key]
        self._nodes.append(Block({v: offsets[name] for name, v in parameters.items()}, body))

    def _loop(self, count: Int, table: Any, alike: bool = False) -> Iterator[tuple[Int, ...]]:
        """Records iterations until the queues are back in a state that they have been in."""
        names = [new_variable() for _ in range(1 if table is None else table.shape[1])]
        states = [self._states]
        bodies: list[Body] = []
        while states[-1] not in states[:-1] and (variables(count) or len(bodies) < count):
            nodes: list[Node] = []
            self._open.append(nodes)
            yield tuple(Index({name: 1}) for name in names)
            if self._open.pop() is not nodes:
                raise ValueError("an inner repeat() or each() was left early; remove the break")
            bodies.append(Body(nodes))
            states.append(self._states)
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

        def once(iteration: int, body: Body) -> Block:
            values = [iteration] if table is None else table[iteration].tolist()
            return Block(dict(zip(names, values, strict=True)), body)

        self._nodes.extend(once(i, bodies[i]) for i in range(first))
        if period:
            rounds, rest = divmod(count - first, period)
            if rounds:
                cycle = _cycle(bodies[first:], names, table, first, rounds)
                self._nodes.append(dataclasses.replace(cycle, alike=alike))
            self._nodes.extend(once(count - rest + i, bodies[first + i]) for i in range(rest))
            self._states = states[first + rest]


def _cycle(bodies: list[Body], names: list[int], table: Any, first: int, rounds: int) -> Loop:
    """A loop whose every round runs `bodies` in turn, starting at iteration `first`."""
    period, blocks = len(bodies), []
    bound: dict[int, Ints | None] = {}
    for step, body in enumerate(bodies):
        values: dict[int, Int] = {}
        for column, name in enumerate(names):
            variable = new_variable()
            if table is None:
                bound[variable] = None
                values[name] = Index({variable: period}, first + step)
            else:
                bound[variable] = table[first + step :: period, column][:rounds]
                values[name] = Index({variable: 1})
        blocks.append(Block(values, body))
    return Loop(rounds, bound, Body(blocks))
