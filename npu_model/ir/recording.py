"""`Recording`: the inside of a `Program`, as the executor, the timer and the checker read it."""

import collections
import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from npu_model.chips import Chip
from npu_model.ir.arrays import Ints
from npu_model.ir.expansion import Expansion
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Body, Call, Column, Op, Streams, calls_in


@dataclasses.dataclass(eq=False, repr=False)
class Recording:
    """A program after its passes, with its calls numbered. It is not part of the public API."""

    name: str
    chip: Chip
    what_if: bool
    launches: int
    buffers: tuple[Buffer, ...]
    arguments: Mapping[str, tuple[int, float | None]]  # each one's register address and default
    fixed_inputs: Mapping[str, object]
    registers: npt.NDArray[np.uint8]  # their contents at launch
    streams: Streams
    # The rows of all tables made from it so far: its readers' work, whatever the machine.
    expanded_rows: int = dataclasses.field(default=0, init=False)

    @functools.cached_property
    def first_call(self) -> dict[Body, int]:
        """Where each body's own calls start in `calls`."""
        first: dict[Body, int] = {}
        pending, count = list(self.streams.values()), 0
        while pending:
            if (body := pending.pop()) not in first:
                first[body], count = count, count + len(body.calls)
                pending += (node.body for node in body.nested)
        return first

    @functools.cached_property
    def calls(self) -> list[Call]:
        return [call for body in self.first_call for call in body.calls]

    @functools.cached_property
    def ops(self) -> tuple[Op, ...]:
        """The distinct ones, in order of first use. Rolling or unrolling loops leaves them be."""
        return tuple(dict.fromkeys(call.op for call in calls_in(self.streams)))

    @functools.cached_property
    def op_of_call(self) -> npt.NDArray[np.int32]:
        numbers = {op: number for number, op in enumerate(self.ops)}
        return np.array([numbers[call.op] for call in self.calls], np.int32)

    @functools.cached_property
    def columns(self) -> Mapping[Column, Ints]:
        """The numbers of all calls, with every loop variable at 0, and 0 where a call has none."""
        columns: dict[Column, Ints] = collections.defaultdict(
            lambda: np.zeros(len(self.calls), np.int64)
        )
        layouts: dict[tuple[Column, ...], int] = {}
        layout_of_op = [layouts.setdefault(op.columns, len(layouts)) for op in self.ops]
        layout_of_call = np.array(layout_of_op, int)[self.op_of_call]
        for names, layout in layouts.items():
            calls = np.flatnonzero(layout_of_call == layout)
            numbers = np.array([self.calls[call].numbers for call in calls.tolist()], np.int64)
            for name, values in zip(names, numbers.T, strict=True):
                columns[name][calls] = values
        return columns

    @functools.cached_property
    def slots(self) -> range:
        """The operands of the call that has most."""
        return range(max((len(op.operands) for op in self.ops), default=0))

    @functools.cached_property
    def stages(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.stage for op in self.ops if op.listed))

    def extent_of(self, memory: str) -> int:
        return max((b.at + b.size_bytes for b in self.buffers if b.memory == memory), default=0)

    @functools.cached_property
    def clusters(self) -> tuple[tuple[int, ...], ...]:
        """The groups, gathered into sets that never signal one another."""
        if any(op.signal and op.signal.mode == 0 for op in self.ops):
            return (tuple(self.streams),)
        return tuple((group,) for group in self.streams)

    def batches(
        self, expansion: Expansion, rows: int, only: Container[int] | None = None
    ) -> list[tuple[int, ...]]:
        """Whole clusters, gathered into batches of at most about `rows` rows."""
        batches: list[tuple[int, ...]] = []
        filled = rows
        for cluster in self.clusters:
            if only is not None and cluster[0] not in only:
                continue
            size = self.size(expansion, cluster)
            if filled + size > rows or not batches:
                batches.append(())
                filled = 0
            batches[-1] += cluster
            filled += size
        return batches

    @functools.cached_property
    def whole(self) -> Expansion:
        """Measures the program with no loop shortened."""
        return Expansion()

    @functools.cached_property
    def prepared(self) -> dict[str, Any]:
        """What its readers have worked out and may use again, as jit keeps what it compiles."""
        return {}

    def size(self, expansion: Expansion, groups: Sequence[int] | None = None) -> int:
        chosen = self.streams if groups is None else groups
        return sum(expansion.size(self.streams[group]) for group in chosen)

    def require_size(
        self, expansion: Expansion, limit: int, action: str, *, whole: bool = False
    ) -> None:
        """Refuses a program that expands to more than `limit` rows, in all or in one cluster."""
        parts = [tuple(self.streams)] if whole else self.clusters
        rows = max((self.size(expansion, part) for part in parts), default=0)
        if rows > limit:
            scope = "" if whole else " on one core, or on cores that signal one another"
            raise ValueError(
                f"{self.name} is too large to {action}: it expands to {rows:,} instructions{scope}"
                f" and the limit is {limit:,}; use a smaller problem"
            )
