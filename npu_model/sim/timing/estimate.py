"""`estimate`: a program's modelled time, and why it takes that long."""

import collections
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.chips.catalog import chip_text, with_l2
from npu_model.ir.program import Program, as_program
from npu_model.isa.types import PIPES, UNITS
from npu_model.reports import Report, Section, size_text, wrapped
from npu_model.sim.support import suitable_chip
from npu_model.sim.timing.advice import Advice, Figures, Work, advice_for, use_text, work_of
from npu_model.sim.timing.costs import Tally, constants_of, still_in_l2
from npu_model.sim.timing.ranges import Modelled
from npu_model.sim.timing.run import Run
from npu_model.sim.timing.sensitivity import Sensitivity, sensitivities
from npu_model.sim.timing.trace import save_trace

CROSS_CORE = "cross-core"
_PIPE_JOBS = {
    "S": "scalar work and issuing",
    "V": "vector",
    "M": "cube",
    "MTE1": "copies out of L1",
    "MTE2": "copies from GM",
    "MTE3": "copies out of UB",
    "FIX": "copies out of L0C",
}
_STAGES_SHOWN, _STEPS_SHOWN, _STEPS_IN_FULL = 4, 3, 12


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
        time_us: Device time, launch included.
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
    _path: Tally
    _modelled: Modelled

    @property
    def range(self) -> tuple[float, float]:
        """Microseconds between which about 80% of timings fell that a calibration had not seen."""
        return self._modelled.likely_range(self.chip)

    @property
    def caveat(self) -> str:
        """A label: "calibrated" or "uncalibrated", after "what-if, " if the program is a port."""
        return self._modelled.caveat(self.chip, what_if=self.program.what_if)

    @property
    def calibrated(self) -> bool:
        """Whether the chip was fitted to timings, and to kernels of this kind."""
        return self._modelled.is_calibrated(self.chip)

    @property
    def bandwidth_gb_per_s(self) -> float:
        """The bytes copied to and from GM, over the time. With L2's help it can pass the peak."""
        return self._work.size_bytes / self.time_us / 1e3 if self.time_us else 0.0

    @property
    def cube_use(self) -> float:
        """The share of the peak of all the chip's cubes that its products reach."""
        peak = self.chip.cube_cores * self.chip.clock_mhz * self.time_us
        return self._work.cube_cycles / peak if peak else 0.0

    @functools.cached_property
    def advice(self) -> tuple[Advice, ...]:
        """What limits the kernel. Each has a `limit`, such as "small copies", and a `text`."""
        return tuple(advice_for(self._figures, self._work))

    @property
    def _figures(self) -> Figures:
        return Figures._make(getattr(self, name) for name in Figures._fields)

    @functools.cached_property
    def _work(self) -> Work:
        return work_of(self.program, self.chip)

    @functools.cached_property
    def sensitivities(self) -> tuple[Sensitivity, ...]:
        """The rates and delays that matter most, in order. They are timed on first use."""
        return sensitivities(self.program, self.chip, self._path)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace for Perfetto or chrome://tracing. A large one is summarised."""
        save_trace(self.program, self.chip, path)

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["_path"], fields["_modelled"]
        use = {m: {"used_bytes": u, "capacity_bytes": c} for m, (u, c) in self.buffer_use.items()}
        return fields | {
            "program": self.program.name,
            "chip": self.chip.name,
            "what_if": self.program.what_if,
            "calibrated": self.calibrated,
            "l2": self.chip["l2_start"],
            "bandwidth_gb_per_s": self.bandwidth_gb_per_s,
            "cube_use": self.cube_use,
            "advice": [each._asdict() for each in self.advice],
            "range": self.range,
            "sensitivities": [each._asdict() for each in self.sensitivities],
            "critical_path": [step._asdict() for step in self.critical_path],
            "buffer_use": use,
        }

    def sections(self, full: bool = False) -> list[Section]:
        """The answer, then the tables: every row if `full`, and else what fits a screen."""
        limits = (f"- {x.limit[0].upper()}{x.limit[1:]}. {x.text}" for x in self.advice)
        cores = "Cores" if self.chip.unified else "Groups of a cube core and two vector cores"
        answer = [
            wrapped(*time_lines(self)),
            wrapped(*limits, indent="  "),
            use_text(self._figures),
            f"Launch: {self.launch_us:.1f} us. {cores} with work: {len(self.core_time_us)}.",
            buffers_text(self),
        ]
        head = [Section("\n".join(filter(None, answer))), self._pipes(full)]
        if full:
            return [*head, self._stages(), self._calls(_STEPS_IN_FULL), *self._memories()]
        return [*head, *self._longest_stages(), self._calls(_STEPS_SHOWN)]

    def _pipes(self, full: bool) -> Section:
        rows = [
            (pipe_text(pipe), f"{self.pipe_load.get(pipe, 0):.1%}", self._share(time))
            for pipe, time in self.critical_pipe_us.items()
            if full or time or self.pipe_load.get(pipe, 0) >= 0.0005
        ]
        title = (
            "Pipes of the slowest core. Its critical path is the chain of calls that sets the time"
        )
        return Section(title, ("pipe", "busy", "on the critical path"), rows)

    def _longest_stages(self) -> list[Section]:
        stages = sorted(self.stage_us.items(), key=lambda each: -each[1])
        shares = [f"{stage or '-'} {self._share(us)}" for stage, us in stages[:_STAGES_SHOWN]]
        more = f", and {len(stages) - len(shares)} more" * (len(stages) > len(shares))
        text = wrapped(f"Critical path by stage: {', '.join(shares)}{more}.")
        return [Section(text)] if len(stages) > 1 else []

    def _stages(self) -> Section:
        hits = {stage: f"{rate:.0%}" for stage, rate in self.stage_l2_hit_rate.items()}
        rows = [
            (stage or "-", f"{time:,.1f}", self._share(time), hits.get(stage, "-"))
            for stage, time in self.stage_us.items()
        ]
        return Section("Critical path by stage", ("stage", "us", "share", "L2 hits"), rows)

    def _calls(self, most: int) -> Section:
        rows = [
            (f"{step.call} at {step.line}", step.stage, step.pipe, self._share(step.time_us))
            for step in self.critical_path[:most]
        ]
        return Section(
            "Longest calls on the critical path", ("call", "stage", "pipe", "share"), rows
        )

    def _memories(self) -> list[Section]:
        buffers = [
            (memory, size_text(used), size_text(capacity), f"{used / capacity:.0%}")
            for memory, (used, capacity) in self.buffer_use.items()
        ]
        paths = [(path, size_text(size)) for path, size in self.bytes_per_path.items()]
        return [
            Section("Buffer use", ("memory", "used", "capacity", "share"), buffers),
            Section(f"Copies (L2 serves {self.l2_hit_rate:.0%} of reads)", ("path", "size"), paths),
        ]

    def _share(self, time_us: float) -> str:
        return f"{time_us / self.time_us if self.time_us else 0:.1%}"


def time_lines(result: Estimate) -> list[str]:
    """The time, how far to trust it, and the pipe that limits it."""
    return [
        f"Modelled time on the {chip_text(result.chip)}: {time_text(result)}.",
        caveat_text(result),
        f"Limiting pipe: {pipe_text(result.limiting_pipe)}.",
    ]


def time_text(result: Estimate) -> str:
    low, high = result.range
    return f"{result.time_us:,.1f} us (a real run is likely to take {low:,.1f} to {high:,.1f} us)"


def caveat_text(result: Estimate) -> str:
    return result._modelled.caveat_text(result.chip, what_if=result.program.what_if)


def buffers_text(result: Estimate) -> str:
    buffers = ", ".join(
        f"{memory} {used / capacity:.0%}" + f" ({size_text(used)})" * (memory in ("UB", "L1"))
        for memory, (used, capacity) in result.buffer_use.items()
        if used
    )
    return f"Buffer use: {buffers or 'none'}."


def pipe_text(pipe: str) -> str:
    return f"{pipe} ({_PIPE_JOBS[pipe]})" if pipe in _PIPE_JOBS else pipe


def estimate(
    program: Program,
    *,
    chip: Chip | str | None = None,
    extend_loops: bool = True,
    l2: str | None = None,
) -> Estimate:
    """Times a program from its instructions alone. Nothing is executed.

    Args:
        program: What to time.
        chip: Another chip of the program's family, or its chip with other constants.
        extend_loops: Whether to extend settled loops instead of expanding them, and to time cores
            with the same work once. The result is within 1% of the full scan.
        l2: What L2 holds at the launch: "cold" for nothing, "warm" in a loop on the same buffers,
            or "in_model" after a model's earlier operators. By default each input says.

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
    chip = with_l2(suitable_chip(as_program(program), chip), l2)
    run = Run(program, chip, extend_loops=extend_loops)
    steps, load = _explain(run) if run.slowest else ([], {})
    by_pipe, traffic = _totals(steps, "pipe", dict.fromkeys(load, 0.0)), run.profile.traffic
    found = float(still_in_l2(traffic.recent_bytes() / chip.capacity("L2"), constants_of(chip)))
    return Estimate(
        program=program,
        chip=chip,
        time_us=run.time_us,
        launch_us=run.launch_us,
        core_time_us=run.core_time_us,
        pipe_load=load,
        limiting_pipe=max(by_pipe, key=by_pipe.__getitem__, default="none"),
        critical_pipe_us=by_pipe,
        stage_us=_totals(steps, "stage", dict.fromkeys(program.stages, 0.0)),
        critical_path=tuple(steps),
        bytes_per_path={"->".join(path): round(n) for path, n in traffic.paths.items()},
        l2_hit_rate=traffic.hit_rate(None, found),
        stage_l2_hit_rate={stage: traffic.hit_rate(stage, found) for _, stage in traffic.read},
        buffer_use={m: (used, chip.capacity(m)) for m, used in program.buffer_use.items()},
        _path=run.path,
        _modelled=Modelled(run.time_us, run.scalar_share),
    )


def _explain(run: Run) -> tuple[list[PathStep], dict[str, float]]:
    assert run.slowest is not None
    (timeline, group), chip = run.slowest, run.chip
    table, ops = timeline.table, timeline.table.recording.ops
    cycles: dict[tuple[str, str, str, str], float] = collections.defaultdict(float)
    parts = zip(("S", None, None, CROSS_CORE), run.path_counts, timeline.costs, strict=True)
    for pipe, count, cost in parts:
        by_op = np.bincount(table.op, count * cost, len(ops))
        for number in np.flatnonzero(by_op):
            op = ops[number]
            cycles[op.stage, op.call, pipe or op.pipe, op.line] += float(by_op[number])
    steps = [PathStep(*key, value / chip.clock_mhz) for key, value in cycles.items()]

    rows = timeline.rows_of(group)
    unit, weight = table.core[rows] % UNITS, table.weight[rows]
    pipes = unit * len(PIPES) + table.pipe[rows]
    busy = np.bincount(pipes, timeline.costs.busy[rows] * weight, UNITS * len(PIPES))
    busy[:: len(PIPES)] += np.bincount(unit, timeline.costs.issue[rows] * weight, UNITS)
    busiest = busy.reshape(UNITS, -1).max(axis=0) / timeline.finishes()[group]
    load = dict(zip(PIPES, busiest.tolist(), strict=True))
    if chip.unified:
        del load["FIX"]
    return sorted(steps, key=lambda step: -step.time_us), load


def _totals(steps: list[PathStep], field: str, totals: dict[str, float]) -> dict[str, float]:
    for step in steps:
        key = getattr(step, field)
        totals[key] = totals.get(key, 0.0) + step.time_us
    return totals
