"""Which chunks a call has, and which of the kernel's paths each one takes.

These tables are made on the host and are arguments of the compiled loop, so the loop's size depends
on no count of tokens or sequences.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdr_jax.definition import Problem
from gdr_jax.tiling.tiles import CHUNK, Paths, Tiling, chunk_paths
from npu_model.arguments import one_of
from npu_model.kernel.operands import true_or_false, type_name
from npu_model.numerics.rounding import Rounding, as_rounding

_CHOICES = {
    "scan": ("auto", "hillis_steele", "serial"),
    "inverse": ("auto", "blocked", "rows"),
    "products": ("auto", "cube", "vector"),
    "state_every": ("chunk", "token"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """Which algorithm each chunk runs. The defaults are the kernel's.

    "auto" follows the kernel's conditions, which depend on the chunk's length and the tiling.
    Any other choice holds for every chunk, whether or not it would fit the chip.

    Attributes:
        scan: The prefix sum of g: "hillis_steele" or "serial".
        inverse: "blocked" (16, 32, 64, joined on the cube) or "rows" (substitution in fp32).
        products: "cube" (fp16 operands) or "vector" (row by row in fp32).
        split: Whether a left operand enters the cube as hi + residual, or as one fp16 value.
        state_type: The format in which the state is carried on: any that `round_to_format` takes,
            or a `Rounding`. A head's state is rounded as one [Dk, Dv] array.
        state_every: When it is carried on. "chunk" is the kernel. "token" is the plain recurrence
            in fp32, as in decoding, which has none of the other choices and no intermediates.

    Example:
        >>> Variant(split=False).products
        'auto'
    """

    scan: str = "auto"
    inverse: str = "auto"
    products: str = "auto"
    split: bool = True
    state_type: Any = "float32"
    state_every: str = "chunk"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            one_of(name, getattr(self, name), choices)
        object.__setattr__(self, "split", true_or_false("split", self.split))
        object.__setattr__(self, "state_type", _state_format(self.state_type))
        chunked = self.scan, self.inverse, self.products, self.split
        if self.state_every == "token" and chunked != ("auto", "auto", "auto", True):
            raise ValueError(
                "state_every='token' has no scan, inverse, products or split to choose"
            )


def _state_format(given: Any) -> str | Rounding:
    """A format's name if that says everything."""
    try:
        return type_name("state_type", given)
    except TypeError:
        rounding = as_rounding(given)
    if rounding.format is None:
        raise ValueError(f"state_type must have a format; got {given}")
    return str(rounding) if str(rounding) == rounding.format else rounding


def _overridden(paths: Paths, variant: Variant) -> Paths:
    """The paths under `variant` of a chunk for which the kernel would take `paths`."""
    return paths._replace(
        scan=paths.scan if variant.scan == "auto" else variant.scan == "hillis_steele",
        blocked=paths.blocked if variant.inverse == "auto" else variant.inverse == "blocked",
        cube=paths.cube if variant.products == "auto" else variant.products == "cube",
    )


VECTOR_ONLY = Variant(scan="serial", inverse="rows", products="vector")
"""The kernel's first revision, which did not use the cube."""


class Extent(NamedTuple):
    """Up to 64 tokens of one sequence. `start` counts from the first packed token."""

    sequence: int
    start: int
    rows: int


def chunks(lengths: Iterable[int]) -> list[Extent]:
    """The chunks of packed sequences, in the order of the intermediates' first axis.

    Example:
        >>> [tuple(chunk) for chunk in chunks([70, 0, 3])]
        [(0, 0, 64), (0, 64, 6), (2, 70, 3)]
    """
    found, begin = [], 0
    for sequence, length in enumerate(lengths):
        end = begin + int(length)
        found += [Extent(sequence, at, min(CHUNK, end - at)) for at in range(begin, end, CHUNK)]
        begin = end
    return found


class Steps(NamedTuple):
    """One entry for each chunk of each head, in the kernel's order: sequence, head, chunk."""

    chunk: Any
    head: Any
    item: Any  # sequence * Hv + head: whose state this step advances
    start: Any
    rows: Any
    first: Any  # whether the chunk begins its sequence
    paths: Paths


class Plan(NamedTuple):
    steps: Steps
    step_of: Any  # [chunk, head]: the position in `steps`
    chunk_of: Any  # [token]
    row_of: Any  # [token]


class FixedPaths(NamedTuple):
    """The path that all chunks take, or None where they differ. Unused paths are not compiled."""

    cube: bool | None
    blocked: bool | None
    scan: bool | None


def paths_by_rows(problem: Problem, tiling: Tiling, variant: Variant) -> list[Paths]:
    """The paths of a chunk of each length, from 0 to 64."""
    return [_overridden(chunk_paths(problem, tiling, rows), variant) for rows in range(CHUNK + 1)]


def make_plan(problem: Problem, by_rows: Sequence[Paths]) -> Plan:
    """The tables for `problem`, where a chunk of n rows takes `by_rows[n]`."""
    heads = problem.value_heads
    sequence, start, rows = np.array(chunks(problem.lengths), np.int32).reshape(-1, 3).T
    chunk, head = np.divmod(np.arange(len(rows) * heads, dtype=np.int32), heads)
    item = sequence[chunk] * heads + head
    order = np.argsort(item, kind="stable")
    chunk, head, item = chunk[order], head[order], item[order]
    paths = Paths(*np.array(by_rows)[rows[chunk]].T)
    steps = Steps(
        chunk, head, item, start[chunk], rows[chunk], np.diff(item, prepend=-1) > 0, paths
    )

    chunk_of = np.repeat(np.arange(len(rows), dtype=np.int32), rows)
    return Plan(
        steps,
        step_of=np.argsort(order).astype(np.int32).reshape(len(rows), heads),
        chunk_of=chunk_of,
        row_of=np.arange(len(chunk_of), dtype=np.int32) - start[chunk_of],
    )


def fixed_paths(plan: Plan) -> FixedPaths:
    return FixedPaths(*(_common(getattr(plan.steps.paths, name)) for name in FixedPaths._fields))


def _common(flags: Any) -> bool | None:
    return None if flags.any() and not flags.all() else bool(flags.any())
