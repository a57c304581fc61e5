"""Writes a timeline as Chrome trace JSON, with the track names of the vendor's simulator."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_model.chips import Chip
from npu_model.files import atomic_writer
from npu_model.ir.arrays import Ints
from npu_model.ir.program import Program
from npu_model.isa.types import PIPES, UNITS
from npu_model.sim.timing.clocks import DONE, ISSUED, LEFT
from npu_model.sim.timing.timeline import Timeline, Timer

FORMAT_VERSION = 1
# A trace holds every instruction up to this many; then loops, and then stages, are summarised.
MAX_EVENTS = 300_000
TRACKS = {"S": "SCALAR", "V": "VECTOR", "M": "CUBE", "FIX": "FIXPIPE"}
STAGE_TRACK, SKIPPED_TRACK = "STAGE", "REPEATS"

_PROCESSES = ("cubecore", "veccore0", "veccore1")
_THREADS = (STAGE_TRACK, SKIPPED_TRACK, *(TRACKS.get(pipe, pipe) for pipe in PIPES))

Event = dict[str, Any]


def save_trace(program: Program, chip: Chip, path: str | os.PathLike[str]) -> None:
    whole = program.recording.size(program.recording.whole) <= MAX_EVENTS
    timer = Timer(program, chip, extend_loops=not whole)
    detailed = timer.rows <= MAX_EVENTS
    detail = "instructions" if whole else "shortened loops" if detailed else "stages"
    about = {"format_version": FORMAT_VERSION, "program": program.name, "chip": chip.name}
    head = json.dumps({"displayTimeUnit": "ns", "otherData": about | {"detail": detail}})
    with atomic_writer(path) as file:
        file.write(head[:-1].encode() + b', "traceEvents": [')
        separator = b"\n"
        for timeline in timer.timelines():
            for event in _events(timeline, chip, detailed=detailed):
                file.write(separator + json.dumps(event, separators=(",", ":")).encode())
                separator = b",\n"
        file.write(b"\n]}\n")


def stage_spans(timeline: Timeline, rows: Ints) -> Iterator[tuple[Ints, float, float]]:
    """Each unbroken run of one stage among a core's rows, from its first issue to the next's."""
    numbers: dict[str, int] = {}
    stage = timeline.table.static(lambda s: numbers.setdefault(s.stage, len(numbers)), int)[rows]
    firsts = np.flatnonzero(np.diff(stage, prepend=-1))
    begins = (timeline.time(ISSUED) - timeline.costs.issue)[rows[firsts]]
    ends = [*begins[1:], timeline.time(DONE)[rows].max()]
    yield from zip(np.split(rows, firsts[1:]), begins, ends, strict=True)


def _events(timeline: Timeline, chip: Chip, *, detailed: bool) -> Iterator[Event]:
    table, start, left = timeline.table, timeline.start, timeline.time(LEFT)

    def span(row: int, track: str, name: str, begin: float, end: float, **args: Any) -> Event:
        place = {"pid": int(table.core[row]) + 1, "tid": _THREADS.index(track) + 1}
        ts, dur = (round(float(c) / chip.clock_mhz, 6) for c in (begin, max(end - begin, 0)))
        return {"name": name, "ph": "X", **place, "ts": ts, "dur": dur, "args": args}

    for core in np.unique(table.core).tolist():
        yield from _names(core, chip)
        for rows, begin, end in stage_spans(timeline, np.flatnonzero(table.core == core)):
            if stage := table.op_at(rows[0]).stage:
                yield span(rows[0], STAGE_TRACK, stage, begin, end)
            busy = timeline.costs.busy[rows]
            for pipe in () if detailed else np.unique(table.pipe[rows[busy > 0]]):
                own = rows[(table.pipe[rows] == pipe) & (busy > 0)]
                work_us = float(timeline.costs.busy[own] @ table.weight[own]) / chip.clock_mhz
                track, name = _THREADS[2 + pipe], stage or "work"
                yield span(own[0], track, name, start[own[0]], left[own[-1]], busy_us=work_us)

    skips = timeline.skips
    for loop in np.flatnonzero(skips.cycles >= (0 if detailed else timeline.times.max() / 1000)):
        row = skips.ends[loop] - 1
        name, begin = f"{skips.skipped[loop]:,} more iterations", timeline.time(ISSUED)[row]
        yield span(row, SKIPPED_TRACK, name, begin, begin + skips.cycles[loop])

    # A wait holds its pipe from when it gets to the front of the queue.
    at_front = np.maximum(timeline.time(ISSUED), timeline.times[timeline.edges[:, 2]])
    begins = np.where(timeline.costs.busy > 0, start, at_front + timeline.weights[:, 2])
    for row in np.flatnonzero(table.static(lambda op: op.timed and detailed)).tolist():
        op = table.op_at(row)
        args = {"stage": op.stage, "line": op.line}
        if (signal := op.signal) and not signal.crosses_cores:
            args["detail"] = f"PIPE:{signal.source},TRIGGERPIPE:{signal.target},FLAGID:{signal.id}"
        name = op.call.upper() if op.signal or op.drains else op.call
        track = TRACKS.get(op.pipe, op.pipe)
        yield span(row, track, name, min(begins[row], left[row]), left[row], **args)


def _names(core: int, chip: Chip) -> Iterator[Event]:
    group, unit = divmod(core, UNITS)
    process = f"core{group}" if chip.unified else f"core{group}.{_PROCESSES[unit]}"
    yield {"name": "process_name", "ph": "M", "pid": core + 1, "args": {"name": process}}
    for thread, name in enumerate(_THREADS, start=1):
        yield {
            "name": "thread_name",
            "ph": "M",
            "pid": core + 1,
            "tid": thread,
            "args": {"name": name},
        }
