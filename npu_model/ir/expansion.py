"""Unrolls a program's loops into a flat order of calls, all instances of a body at once."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import Floats, Ints, ragged_range
from npu_model.ir.index import evaluate
from npu_model.ir.tree import Block, Body, Loop

Bound = dict[int, Ints]  # each loop variable's value in each instance of a body

# The most iterations of a loop that settles to keep, or None for all.
Keep = Callable[[Loop], int | None]

# The most instances of one body to hold at once, so that even counting cannot exhaust memory.
MAX_INSTANCES = 50_000_000


def keep_all(_: Loop) -> None:
    return None


def keep_one(loop: Loop) -> int | None:
    return 1 if loop.uniform else None


def window_of(kept: Ints) -> Ints:
    """How many of a shortened loop's last iterations stand for the skipped ones."""
    return np.maximum(1, kept // 4)


class Placement(NamedTuple):
    """The rows of a call whose numbers depend on loop variables, and the variables there."""

    call: int
    rows: Ints
    bound: Bound


class Cuts(NamedTuple):
    """The shortened instances of one loop. Each ends just before row `ends[i]`."""

    loop: Loop
    starts: Ints
    ends: Ints
    kept: Ints
    skipped: Ints


class _Instances(NamedTuple):
    starts: Ints
    weights: Floats  # how many real instances each stands for
    bound: Bound


class Worklist:
    """Instances of bodies that are still to be visited, each as some columns and its variables.

    Iterating gives each body once, with all its instances, after every body that holds it.
    """

    def __init__(self) -> None:
        self._by_height: dict[int, dict[Body, list[tuple[Ints, Any, Bound]]]] = (
            collections.defaultdict(dict)
        )

    def add(self, body: Body, first: Ints, second: Ints | Floats, bound: Bound) -> None:
        self._by_height[body.height].setdefault(body, []).append((first, second, bound))

    def __iter__(self) -> Iterator[tuple[Body, Ints, Any, Bound]]:
        while self._by_height:
            for body, added in self._by_height.pop(max(self._by_height)).items():
                if len(added) == 1:
                    yield body, *added[0]
                    continue
                first, second, bounds = zip(*added, strict=True)
                bound = {v: np.concatenate([each[v] for each in bounds]) for v in body.free}
                yield body, np.concatenate(first), np.concatenate(second), bound


class Expansion:
    """Expands bodies under one rule for shortening loops.

    With `with_last`, a shortened loop's final kept iteration is the loop's real last one. With
    `keep_one`, which serves only for totals, a loop over listed sizes keeps one of each size.
    """

    def __init__(self, keep: Keep = keep_all, *, with_last: bool = False) -> None:
        self._keep, self._with_last = keep, with_last
        self._fixed_sizes: dict[Body, int] = {}
        self.placements: list[Placement] = []
        self.cuts: list[Cuts] = []  # a loop comes before the loops inside it

    def size(self, body: Body) -> int:
        """Rows in a body that has no free variable."""
        return int(self._sizes(body, {}, 1)[0])

    def place(
        self, bodies: Iterable[Body], first_call: Mapping[Body, int]
    ) -> tuple[npt.NDArray[np.int32], Floats]:
        """Lays bodies end to end. Returns each row's call, and how many rows it stands for."""
        pending, total = Worklist(), 0
        for body in bodies:
            pending.add(body, np.array([total]), np.ones(1), {})
            total += self.size(body)
        calls, weights = np.empty(total, np.int32), np.empty(total)
        for body, starts, weight, bound in pending:
            for part in body.parts:
                if isinstance(part, range):
                    rows, first = starts[:, None] + np.arange(len(part)), first_call[body]
                    calls[rows] = np.arange(first + part.start, first + part.stop)
                    weights[rows] = weight[:, None]
                    self.placements += [
                        Placement(first + n, starts + (n - part.start), bound)
                        for n in (part if bound else ())
                        if body.calls[n].terms
                    ]
                elif isinstance(part, Block):
                    pending.add(part.body, starts, weight, bound_in_block(part, bound, len(starts)))
                else:
                    pending.add(
                        part.body, *self._iterations(part, _Instances(starts, weight, bound))
                    )
                starts = starts + self._part_sizes(part, bound, len(starts))
        return calls, weights

    def _counts(self, loop: Loop, bound: Bound, instances: int) -> tuple[Ints, Ints]:
        """Each instance's real and kept iterations."""
        counts = np.maximum(evaluate(loop.count, bound, instances), 0)
        limit = self._keep(loop) if loop.settles else None
        if classes := self._classes(loop):
            limit = len(classes[0])
        return counts, counts if limit is None else np.minimum(counts, limit)

    def _classes(self, loop: Loop) -> tuple[Ints, Ints] | None:
        return loop.classes if self._keep is keep_one else None

    def _unrolled(self, loop: Loop, bound: Bound, instances: int) -> tuple[Ints, Ints, Bound]:
        """For each kept iteration: its instance, its place among the kept, and its variables."""
        counts, kept = self._counts(loop, bound, instances)
        owner, place = iterations_of(kept)
        iteration = classes[0][place] if (classes := self._classes(loop)) else place
        if self._with_last:
            iteration = np.where(place == kept[owner] - 1, counts[owner] - 1, place)
        return owner, place, bound_in_loop(loop, bound, owner, iteration)

    def _iterations(self, loop: Loop, outer: _Instances) -> _Instances:
        counts, kept = self._counts(loop, outer.bound, len(outer.starts))
        owner, place, bound = self._unrolled(loop, outer.bound, len(outer.starts))
        sizes = self._sizes(loop.body, bound, len(owner))
        before = np.cumsum(sizes) - sizes
        starts = outer.starts[owner] + before - before[np.arange(len(owner)) - place]
        weights = outer.weights[owner]
        if classes := self._classes(loop):
            weights = weights * classes[1][place]
        elif (cut := counts > kept).any():
            window, skipped = window_of(kept), counts - kept
            standing_in = place >= (kept - window)[owner]
            weights = weights * np.where(standing_in, (1 + skipped / window)[owner], 1)
            ends = (starts + sizes)[np.cumsum(kept)[cut] - 1]
            self.cuts.append(Cuts(loop, outer.starts[cut], ends, kept[cut], skipped[cut]))
        return _Instances(starts, weights, bound)

    def _sizes(self, body: Body, bound: Bound, instances: int) -> Ints:
        if not body.counting and instances:
            if body not in self._fixed_sizes:
                first = {variable: values[:1] for variable, values in bound.items()}
                each = (self._part_sizes(part, first, 1) for part in body.parts)
                size = sum(n if isinstance(n, int) else int(n[0]) for n in each)
                if size >= 2**62:
                    raise ValueError(f"a program may have at most 2**62 instructions; got {size}")
                self._fixed_sizes[body] = size
            return np.full(instances, self._fixed_sizes[body])
        sizes = np.zeros(instances, np.int64)
        for part in body.parts if instances else ():
            sizes += self._part_sizes(part, bound, instances)
        return sizes

    def _part_sizes(self, part: range | Loop | Block, bound: Bound, instances: int) -> Ints | int:
        """An int where that is at hand and holds for every instance."""
        if isinstance(part, range):
            return len(part)
        if isinstance(part, Block) and part.body in self._fixed_sizes:
            return self._fixed_sizes[part.body]
        if isinstance(part, Block):
            return self._sizes(part.body, bound_in_block(part, bound, instances), instances)
        if part.body.counting.isdisjoint(part.bound):
            any_value = {**bound, **dict.fromkeys(part.bound, np.zeros(instances, np.int64))}
            kept = self._counts(part, bound, instances)[1]
            return kept * self._sizes(part.body, any_value, instances)
        owner, _, inner = self._unrolled(part, bound, instances)
        sizes = self._sizes(part.body, inner, len(owner))
        return np.bincount(owner, sizes, instances).astype(np.int64)


def iterations_of(counts: Ints) -> tuple[Ints, Ints]:
    """For every iteration of some instances of a loop: its instance and its number."""
    if counts.sum() > MAX_INSTANCES:
        raise ValueError(
            f"a loop whose iterations differ in size or in flags may run at most "
            f"{MAX_INSTANCES:,} times; got {counts.sum():,}"
        )
    return ragged_range(counts)


def bound_in_loop(loop: Loop, bound: Bound, owner: Ints, iteration: Ints) -> Bound:
    inner = {v: bound[v][owner] for v in loop.body.free if v in bound}
    for variable, values in loop.bound.items():
        inner[variable] = iteration if values is None else values[iteration]
    return inner


def bound_in_block(block: Block, bound: Bound, instances: int) -> Bound:
    return {
        v: evaluate(block.bound[v], bound, instances) if v in block.bound else bound[v]
        for v in block.body.free
    }
