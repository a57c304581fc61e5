"""Turns the shared options into a kernel, its inputs, a problem and a tiling."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.cli.compile_cache import use_compile_cache
from npu_model.cli.overrides import parse_overrides
from npu_model.dumps.npz import load_npz
from npu_model.kernel import Kernel, version_of
from npu_model.reports import as_plain, fields_text
from npu_model.tile import Program

KERNELS = {"gdr": "gdr_jax:KERNEL"}


@dataclasses.dataclass(frozen=True)
class Job:
    kernel: Kernel
    chip: Chip
    inputs: dict[str, Any]
    problem: Any
    tiling: Any
    notes: list[str]

    def program(self, variant: str | None) -> Program:
        options = version_of(self.kernel, variant).program
        return self.kernel.build_program(
            self.problem, chip=self.chip, tiling=self.tiling, **options
        )

    @property
    def heading(self) -> str:
        return (
            f"{self.kernel.name}: {fields_text(self.problem)}\nTiling: {fields_text(self.tiling)}"
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel.name,
            "chip": self.chip.name,
            "problem": as_plain(self.problem),
            "tiling": as_plain(self.tiling),
        }


def prepare(
    kernel_name: str,
    chip_name: str,
    *,
    path: Path | None,
    case: str | None,
    tiling: Sequence[str] | None,
    sizes: Sequence[str] | None = None,
) -> Job:
    use_compile_cache()
    chip, kernel = get_chip(chip_name), load_kernel(kernel_name)
    inputs, notes = _inputs(kernel, path, case)
    problem = kernel.problem_of(inputs)
    if changes := parse_overrides("--size", sizes or (), problem, kernel.size_aliases):
        problem = dataclasses.replace(problem, **changes)
        notes = notes if path else []
    return Job(kernel, chip, inputs, problem, _tiling(kernel, problem, chip, tiling or ()), notes)


def load_kernel(name: str) -> Kernel:
    module_name, colon, attribute = KERNELS.get(name, name).rpartition(":")
    if not colon or not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise ValueError(
            f"unknown kernel {name!r}; use {', '.join(KERNELS)}, or module:NAME for your own, "
            "with the module named as in an import"
        )
    if name not in KERNELS and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ValueError(
            f"cannot import {module_name}: {error}; run from its folder, or put that on PYTHONPATH"
        ) from None
    kernel = getattr(module, attribute, None)
    if not isinstance(kernel, Kernel):
        came = "nothing of that name" if kernel is None else f"a {type(kernel).__name__}"
        raise TypeError(f"{name} must be an npu_model.Kernel; got {came}")
    return kernel


def _inputs(
    kernel: Kernel, path: Path | None, case: str | None
) -> tuple[dict[str, Any], list[str]]:
    if path is not None:
        if case is not None:
            raise ValueError("give --inputs or --case, not both")
        return kernel.complete_inputs(load_npz(path))
    if not kernel.cases:
        raise ValueError(f"{kernel.name} has no built-in case; give --inputs FILE")
    name = one_of("--case", case or next(iter(kernel.cases)), kernel.cases)
    return kernel.cases[name](), [f"Using the built-in case {name!r}."]


def _tiling(kernel: Kernel, problem: Any, chip: Chip, pairs: Sequence[str]) -> Any:
    tilings = iter(kernel.tilings(problem, chip))
    default = next(tilings)
    if not (changes := parse_overrides("--tiling", pairs, default)):
        return default
    # The kernel's own tiling with these fields has the rest, such as the cores, chosen to suit.
    for tiling in (default, *tilings):
        if changes.items() <= vars(tiling).items():
            return tiling
    return dataclasses.replace(default, **changes)
