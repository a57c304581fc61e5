"""Finds the program that stands for a row of a table."""

import collections
import dataclasses
import importlib
import os
from collections.abc import Iterable, Sequence

import numpy as np

from npu_model.chips import Chip
from npu_model.files import PathLike
from npu_model.sim.support import suitable_chip
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, chip_named
from npu_model.timings.table import read_table

# The module that builds each operator's program. It is imported by name when a row needs it,
# because npu_model must not depend on a kernel package.
_BUILDERS = {
    **dict.fromkeys(("matmul", "matmul_act"), "streamk_jax.program.timed"),
    "softmax": "softmax_jax.program.timed",
    "gdr": "gdr_jax.program.timed",
    **dict.fromkeys(("add", "mul", "relu", "cast", "load"), "npu_model.timings.simple_kernels"),
}


def modelled(row: Measurement, chip: Chip | None = None) -> tuple[Chip, tuple[Program, ...]]:
    """A row's chip, and the programs whose mean time is its time.

    Raises ValueError or TypeError, with the reason, for a row that cannot be modelled.
    """
    if row.flaw:
        raise ValueError(row.flaw)
    if row.op not in _BUILDERS:
        raise ValueError(f"there is no program for {row.op!r}; there are {', '.join(_BUILDERS)}")
    chip, rows = chip or chip_named(row.chip), [row]
    if row.params.get("mean_with_k_and_n_swapped"):
        swapped = {"k": row.shape.get("n"), "n": row.shape.get("k")}
        rows.append(dataclasses.replace(row, shape=row.shape | swapped))
    builder = importlib.import_module(_BUILDERS[row.op])
    programs = tuple(builder.program_for(each, chip) for each in rows)
    return suitable_chip(programs[0], chip), programs


def launched_cores(row: Measurement, chip: Chip) -> int:
    """A launch pays for the cores that its row states, even if the program leaves some idle."""
    most = chip.cube_cores if row.op.startswith("matmul") else chip.vector_cores
    return min(row.cores or 0, most)


def rows_of(measurements: Iterable[Measurement] | PathLike) -> list[Measurement]:
    if isinstance(measurements, str | os.PathLike):
        return read_table(measurements)
    rows = list(measurements) if isinstance(measurements, Iterable) else [measurements]
    for row in rows:
        if not isinstance(row, Measurement):
            raise TypeError(
                f"measurements must be a table's path or Measurements; got a {type(row).__name__}"
            )
    return rows


def launch_key(row: Measurement) -> str:
    """Equal for rows of the same launch, which a profile holds thousands of times."""
    pipes = dict.fromkeys(row.pipes_us, 0.0)
    return repr(dataclasses.replace(row, id="", time_us=row.time_us and 1.0, pipes_us=pipes))


def by_launch(rows: Iterable[Measurement]) -> list[list[Measurement]]:
    launches = collections.defaultdict(list)
    for row in rows:
        launches[launch_key(row)].append(row)
    return list(launches.values())


def median_of(rows: Sequence[Measurement]) -> Measurement:
    first = rows[0]
    pipes = {
        pipe: float(np.median([row.pipes_us[pipe] for row in rows])) for pipe in first.pipes_us
    }
    time_us = first.time_us and float(np.median([row.time_us or 0 for row in rows]))
    return dataclasses.replace(first, time_us=time_us, pipes_us=pipes)
