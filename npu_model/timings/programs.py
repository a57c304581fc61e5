"""Finds the programs that stand for a row of a table."""

import collections
import dataclasses
import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.chips.catalog import checked_l2
from npu_model.files import PathLike
from npu_model.sim.support import suitable_chip
from npu_model.sim.timing.constants import ONE, places
from npu_model.sim.timing.run import Run
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, chip_named, with_vector_only_cores
from npu_model.timings.op_summary import not_modelled
from npu_model.timings.own_kernels import Build
from npu_model.timings.table import read_table

# The module that builds each operator's program. It is imported by name when a row needs it,
# because npu_model must not depend on a kernel package.
_BUILDERS = {
    **dict.fromkeys(("matmul", "matmul_act"), "streamk_jax.program.timed"),
    "softmax": "softmax_jax.program.timed",
    "gdr": "gdr_jax.program.timed",
    **dict.fromkeys(("add", "mul", "relu", "cast"), "npu_model.timings.simple_kernels"),
    "load": "npu_model.timings.load_kernel",
}
# A row that has none of these parameters is taken to be from the vendor's library.
_TILING_KEYS = {"tile_elems", "scalar_loop", "base_mnk", "base_mn", "l1_mnk", "core_mn"}
_L2_STARTS = {
    **dict.fromkeys(("", "unstated"), "declared"),
    **dict.fromkeys(("cold", "flushed"), "cold"),
    "warm": "warm",
    "in_model": "in_model",
}


class Part(NamedTuple):
    """A program whose time, times `weight`, is part of a row's. `launch` is as in `Run`."""

    program: Program
    weight: float
    launch: Mapping[str, float]

    def run(self, chip: Chip, pipes: tuple[str, ...] = ()) -> Run:
        return Run(self.program, chip, pipes=pipes, launch=self.launch)


def modelled(
    row: Measurement, chip: Chip | None = None, builders: Mapping[str, Build] | None = None
) -> tuple[Chip, tuple[Part, ...]]:
    """A row's chip, with L2 as the row found it, and its programs, the main one last.

    Raises ValueError or TypeError, with the reason, for a row that cannot be modelled.
    """
    own = (builders or {}).get(row.op.lower())
    if row.flaw and not (own and row.flaw == not_modelled(row.kernel)):
        raise ValueError(row.flaw)
    if not own and row.op not in _BUILDERS:
        raise ValueError(
            f"there is no program for {row.op!r}; there are {', '.join(_BUILDERS)}, and any "
            "kernel of your own that you name with --kernel"
        )
    chip, start = chip or chip_named(row.chip), _L2_STARTS[one_of("l2", row.l2, _L2_STARTS)]
    if start != "declared":
        chip = get_chip(chip, l2_start=start)
    if (row.cores or 0) > chip.vector_cores:
        chip = with_vector_only_cores(chip)
    parts = [Part(own(row, chip), 1, {})] if own else _parts(row, chip)
    if row.op == "softmax":
        chip = with_vector_only_cores(chip)
    return suitable_chip(parts[-1].program, chip), tuple(parts)


def _parts(row: Measurement, chip: Chip) -> list[Part]:
    rows, parts = [row], []
    if row.params.get("mean_with_k_and_n_swapped"):
        swapped = {"k": row.shape.get("n"), "n": row.shape.get("k")}
        rows.append(dataclasses.replace(row, shape=row.shape | swapped))
    builder = importlib.import_module(_BUILDERS[row.op])
    for each in rows:
        *before, main = builder.steps_of(each, chip) if hasattr(builder, "steps_of") else [each]
        # The launch of an earlier step stands for the barrier that follows it.
        for step, launch in (*((step, {}) for step in before), (main, _launch(main, chip))):
            program = importlib.import_module(_BUILDERS[step.op]).program_for(step, chip)
            parts.append(Part(program, 1 / len(rows), launch))
    return parts


def _launch(row: Measurement, chip: Chip) -> dict[str, float]:
    """A launch pays for the cores that its row states, even if the program leaves some idle."""
    kind = row.op.removesuffix("_act")
    most = chip.cube_cores if kind == "matmul" else chip.vector_cores
    launch: dict[str, float] = {"cores": min(row.cores, most)} if row.cores else {}
    if kind in ("load", "gdr") or _TILING_KEYS & row.params.keys():
        return launch
    return launch | {
        "cold_code": chip["l2_start"] in ("cold", "in_model"),
        "factor_at": places()["library_matmul_factor"] if kind == "matmul" else ONE,
    }


def rows_of(measurements: Iterable[Measurement] | PathLike, l2: str | None) -> list[Measurement]:
    """`l2` replaces what each row says."""
    if l2 is not None:
        l2 = checked_l2(l2)
        return [dataclasses.replace(row, l2=l2) for row in rows_of(measurements, None)]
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
