"""`estimate`: a program's modelled time, and why it takes that long."""

import collections
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.reports import Report, Section, size_text
from npu_model.sim.support import as_program
from npu_model.sim.timing import Timeline, Timer
from npu_model.sim.trace import save_trace
from npu_model.sim.twins import twins
from npu_model.tile import Program, isa

CROSS_CORE = "cross-core"
_STEPS_SHOWN = 8


class PathStep(NamedTuple):
    """The time that one source line's calls spend on the critical path."""

    stage: str
    call: str
    pipe: str
    line: str
    time_us: float


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(Report):
    """A modelled run. Loads and the critical path are those of the core that finishes last.

    Attributes:
        time_us: Device time, launch included. The model is not calibrated against any chip.
        launch_us: The part spent launching.
        core_time_us: When each core (on split chips, each cube core with its two) finishes.
        pipe_load: The share of that core's time for which each pipe is busy.
        limiting_pipe: The pipe with the most time on the critical path. Issuing counts as "S".
        critical_pipe_us: Time on the critical path by pipe; with the launch it adds up to the time.
        stage_us: The same by stage.
        critical_path: The same by source line, longest first.
        bytes_per_path: Bytes copied by all cores, under keys such as "GM->UB".
        l2_hit_rate: The share of bytes read from GM that L2 serves.
        stage_l2_hit_rate: The same for each stage that reads GM.
        buffer_use: Bytes used and available in each on-chip memory.
    """

    program: Program
    chip: Chip
    time_us: float
    launch_us: float
    core_time_us: Mapping[int, float]
    pipe_load: Mapping[str, float]
    limiting_pipe: str
    critical_pipe_us: Mapping[str, float]
    stage_us: Mapping[str, float]
    critical_path: tuple[PathStep, ...]
    bytes_per_path: Mapping[str, int]
    l2_hit_rate: float
    stage_l2_hit_rate: Mapping[str, float]
    buffer_use: Mapping[str, tuple[int, int]]

    @property
    def caveat(self) -> str:
        return "what-if, uncalibrated" if self.program.what_if else "uncalibrated"

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace for Perfetto or chrome://tracing. A large one is summarised."""
        save_trace(self.program, self.chip, path)

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        use = {m: {"used_bytes": u, "capacity_bytes": c} for m, (u, c) in self.buffer_use.items()}
        return fields | {
            "program": self.program.name,
            "chip": self.chip.name,
            "what_if": self.program.what_if,
            "calibrated": False,
            "critical_path": [step._asdict() for step in self.critical_path],
            "buffer_use": use,
        }

    def sections(self) -> list[Section]:
        headline = (
            f"Modelled time on the {self.chip.name}: {self.time_us:,.1f} us ({self.caveat})\n"
            f"Limiting pipe: {self.limiting_pipe}. Cores with work: {len(self.core_time_us)}. "
            f"Launch: {self.launch_us:.1f} us."
        )
        pipes = [
            (pipe, f"{self.pipe_load.get(pipe, 0):.1%}", self._share(time))
            for pipe, time in self.critical_pipe_us.items()
        ]
        hits = {stage: f"{rate:.0%}" for stage, rate in self.stage_l2_hit_rate.items()}
        stages = [
            (stage or "-", f"{time:,.1f}", self._share(time), hits.get(stage, "-"))
            for stage, time in self.stage_us.items()
        ]
        steps = [
            (f"{step.call} at {step.line}", step.stage, step.pipe, self._share(step.time_us))
            for step in self.critical_path[:_STEPS_SHOWN]
        ]
        buffers = [
            (memory, size_text(used), size_text(capacity), f"{used / capacity:.0%}")
            for memory, (used, capacity) in self.buffer_use.items()
        ]
        paths = [(path, size_text(size)) for path, size in self.bytes_per_path.items()]
        return [
            Section(headline),
            Section("Pipes of the slowest core", ("pipe", "load", "critical path"), pipes),
            Section("Critical path by stage", ("stage", "us", "share", "L2 hits"), stages),
            Section("Its longest calls", ("call", "stage", "pipe", "share"), steps),
            Section("Buffer use", ("memory", "used", "capacity", "share"), buffers),
            Section(f"Copies (L2 serves {self.l2_hit_rate:.0%} of reads)", ("path", "size"), paths),
        ]

    def _share(self, time_us: float) -> str:
        return f"{time_us / self.time_us if self.time_us else 0:.1%}"


def estimate(
    program: Program, *, chip: Chip | str | None = None, extend_loops: bool = True
) -> Estimate:
    """Times a program from its instructions alone. Nothing is executed.

    Args:
        program: What to time.
        chip: Another chip of the program's family, or its chip with other constants.
        extend_loops: Whether to extend settled loops instead of expanding them, and to time cores
            with the same work once. The result is within 1% of the full scan.

    Raises:
        ValueError: If the program would hang, does not fit the chip, or is too large to time.

    Example:
        >>> from npu_model.tile import Builder
        >>> b = Builder("310P3")
        >>> x = b.buffer("x", 8192, "float32")
        >>> for _ in b.repeat(10**6):
        ...     b.exp(x, x, 8192)
        >>> result = estimate(b.finish())
        >>> result.limiting_pipe, round(result.time_us * 1060 / 10**6)
        ('V', 256)
    """
    chip = _checked_chip(as_program(program), chip)
    timer = Timer(program, chip, extend_loops=extend_loops)
    cycles: dict[int, float] = {}
    twin = twins(program) if extend_loops else {group: group for group in program.streams}
    slowest = None
    for timeline in timer.timelines(only=set(twin.values())):
        finishes = {group: timeline.finish(group) for group in timeline.table.groups}
        last = max(finishes, key=finishes.__getitem__)
        if finishes[last] > max(cycles.values(), default=0):
            slowest = timeline, last
        cycles |= finishes
    launch_us = chip["launch_us"] + chip["launch_per_core_us"] * _cores_launched(program)
    launch_us *= program.launches
    steps, load = _explain(*slowest, chip) if slowest else ([], {})
    by_pipe = _totals(steps, "pipe", dict.fromkeys(load, 0.0))
    return Estimate(
        program=program,
        chip=chip,
        time_us=launch_us + max(cycles.values(), default=0) / chip.clock_mhz,
        launch_us=launch_us,
        core_time_us={group: launch_us + cycles[twin[group]] / chip.clock_mhz for group in twin},
        pipe_load=load,
        limiting_pipe=max(by_pipe, key=by_pipe.__getitem__, default="none"),
        critical_pipe_us=by_pipe,
        stage_us=_totals(steps, "stage", dict.fromkeys(program.stages, 0.0)),
        critical_path=tuple(steps),
        bytes_per_path={"->".join(path): round(n) for path, n in timer.traffic.paths.items()},
        l2_hit_rate=timer.traffic.hit_rate(),
        stage_l2_hit_rate={stage: timer.traffic.hit_rate(stage) for _, stage in timer.traffic.read},
        buffer_use={m: (used, chip.capacity(m)) for m, used in program.buffer_use.items()},
    )


def _checked_chip(program: Program, other: Chip | str | None) -> Chip:
    chip = program.chip if other is None else get_chip(other)
    if chip.family != program.chip.family:
        raise ValueError(
            f"chip must be of the {program.chip.family} family, whose paths the program uses; "
            f"got the {chip.name}: build the program for it"
        )
    for memory, used in program.buffer_use.items():
        if used > chip.capacity(memory):
            raise ValueError(
                f"{program.name} needs {used} bytes of {memory} and the {chip.name} has "
                f"{chip.capacity(memory)}; use smaller buffers"
            )
    groups = max(chip.cube_cores, -(-chip.vector_cores // (1 if chip.unified else 2)))
    if (needed := max(program.streams, default=-1) + 1) > groups:
        raise ValueError(
            f"{program.name} uses {needed} cores and the {chip.name} has {groups}; "
            "build the program for it"
        )
    return chip


def _cores_launched(program: Program) -> int:
    """A launch counts vector cores if it uses only those, else whole groups."""
    units = [u for body in program.streams.values() for u in {u for u, _ in body.pipe_rows}]
    return len(program.streams) if isa.CUBE_UNIT in units else len(units)


def _explain(timeline: Timeline, group: int, chip: Chip) -> tuple[list[PathStep], dict[str, float]]:
    table, sites = timeline.table, timeline.table.program.sites
    cycles: dict[tuple[str, str, str, str], float] = collections.defaultdict(float)
    for pipe, part in zip(("S", None, CROSS_CORE), timeline.critical_path(group), strict=True):
        by_site = np.bincount(table.site, part, len(sites))
        for number in np.flatnonzero(by_site):
            site = sites[number]
            cycles[site.stage, site.call, pipe or site.pipe, site.line] += float(by_site[number])
    steps = [PathStep(*key, value / chip.clock_mhz) for key, value in cycles.items()]

    rows = timeline.rows_of(group)
    unit, weight = table.core[rows] % isa.UNITS, table.weight[rows]
    lanes = unit * len(isa.PIPES) + table.pipe[rows]
    busy = np.bincount(lanes, timeline.costs.busy[rows] * weight, isa.UNITS * len(isa.PIPES))
    busy[:: len(isa.PIPES)] += np.bincount(unit, timeline.costs.issue[rows] * weight, isa.UNITS)
    busiest = busy.reshape(isa.UNITS, -1).max(axis=0) / timeline.finish(group)
    load = dict(zip(isa.PIPES, busiest.tolist(), strict=True))
    if chip.unified:
        del load["FIX"]
    return sorted(steps, key=lambda step: -step.time_us), load


def _totals(steps: list[PathStep], field: str, totals: dict[str, float]) -> dict[str, float]:
    for step in steps:
        key = getattr(step, field)
        totals[key] = totals.get(key, 0.0) + step.time_us
    return totals
