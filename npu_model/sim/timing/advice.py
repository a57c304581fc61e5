"""What an estimate says about the kernel, in plain words: its use of the chip, and its limits."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.program import Program
from npu_model.ir.table import condensed
from npu_model.reports import size_text
from npu_model.sim.timing.costs import constants_of
from npu_model.sim.timing.features import Features, profile_of

_GM_PIPES = ("MTE2", "MTE3", "FIX")
# The vendor's manual: a copy needs about 16 KiB to reach the full rate, in rows of whole lines.
_SMALL_COPY_BYTES, _SHORT_REQUEST_BYTES, _MUCH_WASTE = 4096, 200, 0.25
_NEAR_PEAK, _EVEN, _BUSY, _SATURATED = 0.6, 0.8, 0.75, 0.9


class Advice(NamedTuple):
    """One thing that limits a kernel: its short name, and the evidence with what to try."""

    limit: str
    text: str


class Work(NamedTuple):
    """What all cores do together. Sizes are those of the copies to and from GM."""

    cube_cycles: float
    size_bytes: float
    copies: float
    requests: float
    wasted_bytes: float


class Figures(NamedTuple):
    """The attributes of an `Estimate` that the advice is worked out from."""

    program: Program
    chip: Chip
    time_us: float
    launch_us: float
    core_time_us: Mapping[str, float]
    critical_pipe_us: Mapping[str, float]
    pipe_load: Mapping[str, float]
    l2_hit_rate: float
    bandwidth_gb_per_s: float
    cube_use: float


def work_of(program: Program, chip: Chip) -> Work:
    profile, total = profile_of(program.recording, chip), np.zeros(len(Work._fields))
    for table in condensed(program.recording):
        classes, which = profile.classes(table)
        *columns, _, elements = classes.T
        f = Features._make(columns)
        size = elements * f.size * f.copies_gm
        cube = elements * f.steps * constants_of(chip).at(f.element_at)
        each = np.stack([cube, size, size > 0, size * f.requests, size * f.waste])
        total += each @ np.bincount(which, table.weight, len(classes))
    return Work._make(total.tolist())


def use_text(result: Figures) -> str:
    peak, parts = result.chip["memory_gb_per_s"], []
    if rate := result.bandwidth_gb_per_s:
        hits = f"; L2 serves {result.l2_hit_rate:.0%} of reads" * (result.l2_hit_rate >= 0.005)
        parts.append(
            f"GM traffic: {rate:,.0f} GB/s ({rate / peak:.0%} of the memory's peak{hits})."
        )
    if result.cube_use:
        parts.append(f"Cube use: {result.cube_use:.0%} of peak.")
    return " ".join(parts) or "It uses neither GM nor the cube."


def advice_for(result: Figures, work: Work) -> Iterator[Advice]:
    """The limits, in the order in which they are worth attacking."""
    if result.launch_us >= result.time_us / 2:
        share = result.launch_us / result.time_us if result.time_us else 1
        yield Advice("launch", f"It takes {share:.0%} of the time. Fuse the kernel with another.")
        return
    pipes = list(_of_pipes(result, work))
    # More cores, or more even ones, gain nothing once the memory is busy throughout.
    if [each.limit for each in pipes] != ["bandwidth"] or not _memory_is_busy(result):
        yield from _of_cores(result, work)
    yield from pipes


def _memory_is_busy(result: Figures) -> bool:
    traffic = profile_of(result.program.recording, result.chip).traffic
    moved = sum(traffic.read.values()) * (1 - result.l2_hit_rate) + traffic.dirty_bytes
    return bool(moved / result.time_us / 1e3 >= _NEAR_PEAK * result.chip["memory_gb_per_s"])


def _of_cores(result: Figures, work: Work) -> Iterator[Advice]:
    chip, times = result.chip, np.array(list(result.core_time_us.values())) - result.launch_us
    if times.mean() < _EVEN * times.max():
        yield Advice(
            "uneven cores",
            f"The slowest core works for {times.max():,.1f} us, and the average is "
            f"{times.mean():,.1f} us. Share the work more evenly.",
        )
    used = profile_of(result.program.recording, chip).launch.cores
    if used < _EVEN * (most := chip.cube_cores if work.cube_cycles else chip.vector_cores):
        yield Advice("idle cores", f"The work uses {used} of {most} cores. Cut it into more parts.")


def _of_pipes(result: Figures, work: Work) -> Iterator[Advice]:
    on_path, running = result.critical_pipe_us, result.time_us - result.launch_us
    loads = {pipe: load for pipe, load in result.pipe_load.items() if pipe != "S"}
    busiest, scalar = max(loads, key=loads.__getitem__), on_path["S"] / running
    if scalar >= 1 / 3:
        yield Advice(
            "scalar issue",
            f"Scalar work and the issuing of calls take {scalar:.0%} of the time. Give each call "
            "more repeats, and move GetValue and SetValue out of inner loops.",
        )
    if (waiting := on_path.get("cross-core", 0) / running) >= 0.25:
        yield Advice(
            "cross-core flags", f"Waiting takes {waiting:.0%} of the time. Send fewer flags."
        )
    copying = sum(on_path.get(pipe, 0) for pipe in _GM_PIPES) / running
    small = list(_of_copies(work)) if copying >= 1 / 3 and not _memory_is_busy(result) else []
    yield from small
    # Loads into L0 overlap the cube even in a kernel that fetches from GM in turn.
    in_turn = sum(load for pipe, load in loads.items() if pipe != "MTE1") <= 1.1
    most = f"the busiest one, {busiest}, works {loads[busiest]:.0%} of the time"
    if scalar < 0.5 and loads[busiest] < (_SATURATED if in_turn else _BUSY):
        if not in_turn:
            yield Advice(
                "partial overlap",
                f"The pipes often wait for one another, and {most}. Give every queue two buffers, "
                "and issue the next tile's loads before this tile's work.",
            )
        elif sum(load >= 0.03 for load in loads.values()) > 1 or copying >= 1 / 3:
            yield Advice(
                "missing double buffer",
                f"The pipes work one after another, and {most}. Work in several tiles, with two "
                "buffers in each queue and no barrier over all pipes.",
            )
        elif scalar < 1 / 3 and waiting < 0.25:
            yield Advice("latency", "Each call waits for the one before. Give each more repeats.")
    if small or (loads[busiest] < _BUSY and not _memory_is_busy(result)):
        return
    busy = f"Pipe {busiest} is busy {loads[busiest]:.0%} of the time"
    if busiest == "M":
        yield Advice("cube", f"{busy}. Only fewer or narrower products would be quicker.")
    elif busiest == "V":
        yield Advice("vector", f"{busy}. Use fewer passes, full masks or 16-bit types.")
    elif busiest == "MTE1":
        yield Advice("loads into L0", f"{busy}. Use larger tiles, or keep an operand in L0.")
    elif _memory_is_busy(result):
        yield Advice("bandwidth", "The memory is near its peak. Move fewer bytes, or fuse kernels.")
    else:
        yield Advice(
            "bandwidth",
            f"{busy}, at the rate of L2 or of the core's own port. Keep data on chip for longer.",
        )


def _of_copies(work: Work) -> Iterator[Advice]:
    if not work.copies:
        return
    each, request = work.size_bytes / work.copies, work.size_bytes / work.requests
    if request < _SHORT_REQUEST_BYTES:
        yield Advice(
            "small copies",
            f"The average copy moves {size_text(each)}, in pieces of {size_text(request)}. Aim "
            "for 16 KiB or more, in rows of at least 512 bytes.",
        )
    elif each < _SMALL_COPY_BYTES:
        # No request is longer than a line, so its size says nothing more about long rows.
        yield Advice(
            "small copies", f"The average copy moves {size_text(each)}. Aim for 16 KiB or more."
        )
    elif work.wasted_bytes > _MUCH_WASTE * work.size_bytes:
        yield Advice("unaligned rows", "Rows cross the 512-byte lines of GM. Pad the rows.")
