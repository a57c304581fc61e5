"""`Program`: a finished recording, and what can be read off it without running it."""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.arguments import one_of
from npu_model.chips import Chip
from npu_model.tile.expansion import Expansion, keep_one
from npu_model.tile.index import Ints
from npu_model.tile.lowering import lowered_counts
from npu_model.tile.table import Table, core_name
from npu_model.tile.tensor import ALIGNMENT, Buffer
from npu_model.tile.tree import OPERANDS, Body, Site

MAX_LISTED = 2_000_000
MAX_COUNTED = 16_000_000


class ListedOperand(NamedTuple):
    """`at` is a byte address on chip, or a byte offset into a GM tensor."""

    buffer: str
    memory: str
    dtype: str
    at: int
    span: int
    repeats: int
    elements: int


class ListedCall(NamedTuple):
    """`pipe` is "SOURCE_TARGET" for a flag, and what is drained for a barrier."""

    core: str
    stage: str
    call: str
    pipe: str
    line: str
    reads_dst: bool
    dst: ListedOperand | None
    src0: ListedOperand | None
    src1: ListedOperand | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A kernel for one problem on one chip, with its loops kept as loops.

    `Builder.finish` makes one; `execute`, `estimate` and `check` take it. Its fields other than
    `name`, `chip` and `what_if` are internal.
    """

    name: str
    chip: Chip
    what_if: bool
    launches: int
    buffers: tuple[Buffer, ...]
    arguments: Mapping[str, tuple[int, float | None]]  # each one's register and default
    fixed_inputs: Mapping[str, object]
    registers: npt.NDArray[np.uint16]  # their contents at launch
    sites: tuple[Site, ...]
    values: Ints  # [column, site], with every loop variable at 0
    streams: Mapping[int, Body]

    def __repr__(self) -> str:
        return f"<Program {self.name!r} for the {self.chip.name}: {self.counts().total():,} calls>"

    @functools.cached_property
    def stages(self) -> tuple[str, ...]:
        """The stage labels, in order of first use."""
        return tuple(dict.fromkeys(site.stage for site in self.sites if site.listed))

    @property
    def buffer_use(self) -> dict[str, int]:
        """Bytes of each on-chip memory up to the end of its last buffer."""
        used = {memory: self.extent_of(memory) for memory in ALIGNMENT}
        return {memory: size for memory, size in used.items() if size or memory != "BT"}

    def extent_of(self, memory: str) -> int:
        return max((b.at + b.size_bytes for b in self.buffers if b.memory == memory), default=0)

    def counts(self, stage: str | None = None) -> collections.Counter[str]:
        """How often each call runs on all cores together, in one stage or in all."""
        if stage is not None:
            one_of("stage", stage, self.stages)
        counts: collections.Counter[str] = collections.Counter()
        for site, runs in zip(self.sites, self._site_runs.tolist(), strict=True):
            if runs and site.listed and stage in (None, site.stage):
                counts[site.instruction.name] += round(runs)
        return counts

    def lowered_counts(self) -> collections.Counter[str]:
        """What all cores run, below the level of calls.

        In the 950's routines: "routines", and each register "load", "store" and operation
        ("add", "exp", "dup", "reduce", ...). Between GM and UB: "dma_in" and "dma_out", each with
        its "_bursts" and "_bytes". Within UB: "ub_copies".
        """
        return lowered_counts(self.condensed())

    def listing(self) -> Iterator[ListedCall]:
        """Every call in program order, core by core, with the bytes that it touches."""
        self.require_size(self.whole, MAX_LISTED, "list", whole=True)
        table = Table(self, list(self.streams), Expansion())
        rows = np.flatnonzero(table.static(lambda site: site.listed))
        fields = [
            np.stack([g.at, g.span, g.repeats, g.elements], axis=1).tolist()
            for g in (table.geometry(operand, rows) for operand in OPERANDS)
        ]
        for row, *numbers in zip(rows, *fields, strict=True):
            site = table.site_at(row)
            operands = (
                o and ListedOperand(o.buffer.name, o.buffer.memory, o.dtype.name, *geometry)
                for o, geometry in zip(site.operands, numbers, strict=True)
            )
            pipe = site.drains or site.pipe
            if site.signal and not site.signal.crosses_cores:
                pipe = f"{site.signal.source}_{site.signal.target}"
            core, call = core_name(self.chip, table.core[row]), site.instruction
            yield ListedCall(
                core, site.stage, call.name, pipe, site.line, call.reads_dst, *operands
            )

    @functools.cached_property
    def clusters(self) -> tuple[tuple[int, ...], ...]:
        """The groups, gathered into sets that never signal one another."""
        if any(site.signal and site.signal.mode == 0 for site in self.sites):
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

    def condensed(self) -> Iterator[Table]:
        """Tables with one iteration of each uniform loop, whose weights give exact totals."""
        sizes = Expansion(keep_one)
        self.require_size(sizes, MAX_COUNTED, "count")
        for groups in self.batches(sizes, MAX_LISTED):
            yield Table(self, groups, Expansion(keep_one))

    @functools.cached_property
    def _site_runs(self) -> npt.NDArray[np.float64]:
        runs = np.zeros(len(self.sites))
        for table in self.condensed():
            runs += np.bincount(table.site, table.weight, len(self.sites))
        return runs
