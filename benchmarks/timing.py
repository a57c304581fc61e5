"""Timing that holds up on a busy machine: one core, CPU time, rivals taking turns."""

import os
import platform
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def pin_to_one_core() -> int | None:
    """Confines this process to one core and returns it, or None where the system cannot.

    Call it before importing NumPy, JAX or torch, which size their thread pools on import.
    Under `taskset` it keeps to the cores given there.
    """
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    if not hasattr(os, "sched_setaffinity"):
        return None
    core = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {core})
    return core


def processor_name() -> str:
    """The CPU's model name, to print beside the figures."""
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def minimum_cpu_ms(
    rivals: Mapping[Name, Callable[[], object]], *, rounds: int = 5
) -> dict[Name, float]:
    """Each rival's least CPU time over `rounds` turns, after one untimed call.

    A rival must wait for its own result (`jax.block_until_ready`). Taking turns spreads any
    change in the machine's load over all of them.
    """
    for run in rivals.values():
        run()
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, run in rivals.items():
            start = time.process_time()
            run()
            best[name] = min(best[name], 1e3 * (time.process_time() - start))
    return best


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints a Markdown table with the first column to the left and the rest to the right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |")
