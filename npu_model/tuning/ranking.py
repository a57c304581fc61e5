"""What `tune` returns."""

import collections
import dataclasses
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from npu_model.chips import Chip
from npu_model.chips.catalog import chip_text
from npu_model.kernel import Kernel, Misfit
from npu_model.reports import (
    Report,
    Section,
    as_plain,
    counted,
    fields_text,
    first_items,
    job_text,
    wrapped,
)
from npu_model.sim.timing.estimate import Estimate, caveat_text, time_text

_MISFITS_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One tiling, and how it would run.

    Attributes:
        tiling: For `build_program` and the reference.
        time_us: The modelled time.
        limiting_pipe: The pipe with the most time on the critical path.
        buffer_use: Bytes used and available in each on-chip memory.
        estimate: The modelled run. None if `time_us` is only a forecast. The pipe and the buffers
            are then those of a sample of its work, or None and empty if not even that was timed.
        nrmse: The main output's error against float64, if `tune` was given inputs.
    """

    tiling: Any
    time_us: float
    limiting_pipe: str | None
    buffer_use: Mapping[str, tuple[int, int]]
    estimate: Estimate | None = dataclasses.field(default=None, repr=False, compare=False)
    nrmse: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "tiling": as_plain(self.tiling),
            "time_us": self.time_us,
            "range": self.estimate and self.estimate.range,
            "simulated": self.estimate is not None,
            "limiting_pipe": self.limiting_pipe,
            "buffer_use": {
                memory: {"used_bytes": used, "capacity_bytes": capacity}
                for memory, (used, capacity) in self.buffer_use.items()
            },
            "nrmse": self.nrmse,
        }


@dataclasses.dataclass(repr=False, eq=False)
class Ranking(Report, list[Candidate]):
    """The best candidates, fastest first: a list that prints as a table.

    Attributes:
        default: The kernel's default tiling, wherever it ranks. None for a list of your own.
        misfits: The choices that do not fit, each with the reason.
        ranked: How many tilings were compared.
        simulated: How many of them were simulated whole.
    """

    candidates: dataclasses.InitVar[Iterable[Candidate]]
    kernel: Kernel
    problem: Any
    chip: Chip
    default: Candidate | None
    misfits: Sequence[Misfit]
    ranked: int
    simulated: int

    def __post_init__(self, candidates: Iterable[Candidate]) -> None:
        self.extend(candidates)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel.name,
            "chip": self.chip.name,
            "problem": as_plain(self.problem),
            "candidates": [candidate.to_dict() for candidate in self],
            "default": self.default and self.default.to_dict(),
            "misfits": [{"choice": dict(choice), "reason": why} for choice, why in self.misfits],
            "ranked": self.ranked,
            "simulated": self.simulated,
        }

    def sections(self, full: bool = False) -> list[Section]:
        """The winner, then the tables. `full` adds each tiling's buffers, and every misfit."""
        job = Section(job_text(f"{self.kernel.name} on the {chip_text(self.chip)}", self.problem))
        if not self:
            return [Section("No tiling fits."), *self._misfits(True), job]
        return [Section(self._winner()), self._table(full), *self._misfits(full), job]

    def _winner(self) -> str:
        best = self[0]
        time = time_text(best.estimate) if best.estimate else f"{best.time_us:,.1f} us"
        lines = [f"Best: {time}."]
        if dataclasses.is_dataclass(best.tiling):
            # Kept on one line, however long, so that it can be pasted.
            lines.append(f"To use it: --tiling {shlex.quote(fields_text(best.tiling))}")
        caveat = caveat_text(best.estimate) if best.estimate else ""
        return "\n".join([*lines, wrapped(self._against_default(), caveat, self._searched())])

    def _against_default(self) -> str:
        if self.default is None:
            return ""
        if self.default.tiling == self[0].tiling:
            return "That is the default tiling."
        own, default = fields_of(self[0].tiling), fields_of(self.default.tiling)
        others = {name: value for name, value in default.items() if own.get(name) != value}
        return (
            f"The default tiling takes {self.default.time_us:,.1f} us. "
            f"It has {fields_text(others)} instead."
        )

    def _searched(self) -> str:
        text = f"The search ranked {counted(self.ranked, 'tiling')}"
        if self.simulated < self.ranked:
            text += f", and simulated {self.simulated:,} of them"
        forecasts = not all(candidate.estimate for candidate in self)
        return f"{text}.{' A time marked ~ is a forecast.' * forecasts}"

    def _table(self, full: bool) -> Section:
        choices = [fields_of(candidate.tiling) for candidate in self]
        shared = {k: v for k, v in choices[0].items() if all(c.get(k) == v for c in choices)}
        varying = list(dict.fromkeys(key for c in choices for key in c if key not in shared))
        memories = dict.fromkeys(m for c in self for m, (used, _) in c.buffer_use.items() if used)
        memories = memories if full else {}
        errors = ["nrmse"] * (self[0].nrmse is not None)
        rows = []
        for rank, (candidate, choice) in enumerate(zip(self, choices, strict=True), start=1):
            uses = (candidate.buffer_use.get(memory) for memory in memories)
            is_default = self.default is not None and candidate.tiling == self.default.tiling
            row = (
                str(rank),
                f"{candidate.time_us:,.1f}",
                *(f"{candidate.nrmse:.2e}" for _ in errors),
                candidate.limiting_pipe or "-",
                *(f"{use[0] / use[1]:.0%}" if use else "-" for use in uses),
                *(str(choice.get(key, "-")) for key in varying),
                "default" if is_default else "" if candidate.estimate else "~",
            )
            rows.append(row)
        title = f"Fastest first. All have {fields_text(shared)}" if shared else "Fastest first"
        return Section(
            wrapped(title, indent="  "),
            ("rank", "us", *errors, "pipe", *memories, *varying, ""),
            rows,
        )

    def _misfits(self, full: bool) -> list[Section]:
        """Those whose reasons differ only in their figures share a line."""
        kinds = collections.defaultdict(list)
        for misfit in self.misfits:
            kinds[re.sub(r"\b\d+\b", "", misfit.reason)].append(misfit)
        rows = [
            (
                fields_text(dict(first.choice)) + (f" and {len(more):,} like it" if more else ""),
                first.reason,
            )
            for first, *more in kinds.values()
        ]
        lines = first_items([f"- {x}: {why}" for x, why in rows], None if full else _MISFITS_SHOWN)
        return [Section(wrapped("What does not fit:", *lines, indent="  "))] if lines else []


def fields_of(tiling: Any) -> dict[str, Any]:
    if tiling is None:
        return {}
    plain = as_plain(tiling)
    return plain if isinstance(plain, dict) else {"tiling": tiling}
