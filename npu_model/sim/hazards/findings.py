"""What the checker reports."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from npu_model.ir.table import CallTable, core_name
from npu_model.ir.tree import Op

ERROR, WARNING = "error", "warning"


class Location(NamedTuple):
    """One call of a program. `line` is its file and line number."""

    call: str
    line: str
    stage: str
    pipe: str
    core: str = ""

    @classmethod
    def of_op(cls, op: Op, core: str = "") -> "Location":
        return cls(op.call, op.line, op.stage, op.pipe, core)

    @classmethod
    def of_row(cls, table: CallTable, row: int | np.integer[Any]) -> "Location":
        return cls.of_op(table.op_at(row), core_name(table.recording.chip, table.core[row]))

    def __str__(self) -> str:
        details = (self.stage and f"stage {self.stage}", f"pipe {self.pipe}", self.core)
        return f"{self.call} at {self.line} ({', '.join(filter(None, details))})"


class Bytes(NamedTuple):
    """`start..stop`: addresses in an on-chip memory, or offsets into a GM tensor."""

    memory: str
    buffer: str
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.memory} bytes {self.start}..{self.stop} ({self.buffer})"


@dataclasses.dataclass(frozen=True)
class Hazard:
    """One finding, standing for all `count` like it on the same source lines.

    Attributes:
        kind: Such as "read-after-write" or "out-of-bounds". The manual lists them all.
        severity: "error" if it can change a result or stop the kernel, else "warning".
        message: What is wrong.
        fix: What would put it right, such as the flag to add.
        calls: The calls involved, the earlier first.
        bytes: The memory in question, for the first occurrence.
        count: Occurrences among the calls that were checked.
        other_stages: Where else it occurs, besides the stages of `calls`.
    """

    kind: str
    severity: str
    message: str
    fix: str
    calls: tuple[Location, ...] = ()
    bytes: Bytes | None = None
    count: int = 1
    other_stages: tuple[str, ...] = ()

    def __str__(self) -> str:
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        also = self.other_stages and f"also in {', '.join(self.other_stages)}"
        details = filter(None, [*self.calls, self.bytes, also, f"fix: {self.fix}"])
        head = f"{self.severity}: {self.kind}: {self.message}{times}"
        return "\n    ".join([head, *map(str, details)])

    def to_dict(self) -> dict[str, Any]:
        calls = [call._asdict() for call in self.calls]
        where = self.bytes and self.bytes._asdict()
        return vars(self) | {"calls": calls, "bytes": where, "other_stages": [*self.other_stages]}


class Findings(list[Hazard]):
    """A list of hazards, errors first. `coverage` says how much of the program was checked."""

    def __init__(self, hazards: Iterable[Hazard], coverage: str) -> None:
        alike: dict[object, Hazard] = {}
        for hazard in hazards:
            key = identity(hazard)
            alike[key] = _merged(alike[key], hazard) if key in alike else hazard
        super().__init__(sorted(alike.values(), key=_rank))
        self.coverage = coverage

    @property
    def errors(self) -> list[Hazard]:
        return [hazard for hazard in self if hazard.severity == ERROR]

    def __str__(self) -> str:
        totals = f"Errors: {len(self.errors)}. Warnings: {len(self) - len(self.errors)}."
        return "\n\n".join([*map(str, self), f"{totals} {self.coverage}"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "errors": len(self.errors),
            "warnings": len(self) - len(self.errors),
            "coverage": self.coverage,
            "hazards": [hazard.to_dict() for hazard in self],
        }


def identity(hazard: Hazard) -> object:
    """Equal for hazards that make one finding."""
    places = tuple((call.call, call.line) for call in hazard.calls) or hazard.message
    return hazard.kind, hazard.severity, hazard.fix, places


def _merged(first: Hazard, later: Hazard) -> Hazard:
    known = {"", *(call.stage for call in first.calls), *first.other_stages}
    new = dict.fromkeys(call.stage for call in later.calls if call.stage not in known)
    count, stages = first.count + later.count, (*first.other_stages, *new)
    return dataclasses.replace(first, count=count, other_stages=stages)


def _rank(hazard: Hazard) -> tuple[bool, bool]:
    """A race within one pipe comes late, as the flag that mends another race often mends it too."""
    pipes = {(call.core, call.pipe) for call in hazard.calls}
    return hazard.severity != ERROR, "-after-" in hazard.kind and len(pipes) == 1
