"""`replay`: one kernel on one set of inputs, with its error and its modelled time."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from npu_model.chips import Chip, get_chip
from npu_model.compare.metrics import differing_values, nrmse
from npu_model.kernel import (
    Inputs,
    Kernel,
    as_inputs,
    as_kernel,
    counted_values,
    named_outputs,
    version_of,
)
from npu_model.kernel.sizes import check_memory, check_results
from npu_model.numerics import Arithmetic
from npu_model.numerics.sites import Changed, hardware_fields
from npu_model.precision import (
    ErrorBudget,
    error_budget,
    intermediates,
    rounding_sites,
    stage_errors,
)
from npu_model.progress import progress_bar
from npu_model.reports import Report, Section, as_plain, job_text, wrapped
from npu_model.sim.execute import executor
from npu_model.sim.timing.estimate import Estimate, buffers_text, estimate, time_lines

# Intermediates take about 50 bytes for each input value, so they are kept only up to this many.
MAX_VALUES_BY_STAGE = 2**25
# Small inputs can have large intermediates too. Each of those takes up to 20 bytes.
MAX_STAGE_VALUES = 2**27
MAX_VALUES = 2**28
# A little under what replays without intermediates were measured to take, for each value.
_BYTES_PER_INPUT, _BYTES_PER_RESULT = 4, 10
SITES_SHOWN, STAGES_SHOWN = 4, 9
# The quick budget covers only casts. It is used if it is this close to the measured error.
EXPLAINED_WITHIN = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Replay(Report):
    """A kernel's outputs, their error against its float64 definition, and its modelled time.

    Attributes:
        outputs: By name.
        output_nrmse: Each output's `rms(error) / rms(truth)`.
        stage_nrmse: The same for the reference's intermediates, against the algorithm in float64.
            Empty if the kernel has none, or they are too large to keep.
        estimate: The modelled run. Print it to see where the time goes.
        differing: If the program was executed: how many values of each output differ from the
            reference's in their bits. Otherwise None.
    """

    kernel: Kernel
    problem: Any
    tiling: Any
    arithmetic: Arithmetic
    outputs: Mapping[str, Array]
    output_nrmse: Mapping[str, float]
    stage_nrmse: Mapping[str, float]
    estimate: Estimate
    differing: Mapping[str, int] | None
    _arguments: Inputs  # the reference's, apart from the tiling and the arithmetic

    @property
    def nrmse(self) -> float:
        """The error of the main output."""
        return self.output_nrmse[self.kernel.outputs[0]]

    @property
    def time_us(self) -> float:
        return self.estimate.time_us

    @property
    def budget(self) -> ErrorBudget | None:
        """Where the main output's error comes from, worked out when first asked for.

        None if the output is not finite, the intermediates are too large, or JAX cannot
        differentiate the reference; the report then says which.
        """
        return None if isinstance(self._budget, str) else self._budget

    @functools.cached_property
    def _budget(self) -> ErrorBudget | str:
        if not math.isfinite(self.nrmse):
            return "the error is not finite"
        if not _keeps_stages(self.kernel, self.problem, self._arguments):
            return (
                f"the inputs hold over {MAX_VALUES_BY_STAGE:,} values, or the intermediates over "
                f"{MAX_STAGE_VALUES:,}"
            )
        options = {"tiling": self.tiling, "cotangents": 1, "arithmetic": self.arithmetic}
        try:
            quick = error_budget(self.kernel, self._arguments, casts_only=True, **options)
            if math.isclose(quick.nrmse, self.nrmse, rel_tol=EXPLAINED_WITHIN):
                return quick
            return error_budget(self.kernel, self._arguments, casts_only=False, **options)
        except (TypeError, ValueError, NotImplementedError) as error:
            # A reference need not be traceable to be replayed.
            return f"the reference cannot be differentiated ({str(error).splitlines()[0]})"

    def to_dict(self) -> dict[str, Any]:
        arithmetic = hardware_fields(self.arithmetic)
        if isinstance(self.arithmetic, Changed):
            arithmetic["changes"] = {site: str(change) for site, change in self.arithmetic.changes}
        return {
            "kernel": self.kernel.name,
            "chip": self.estimate.chip.name,
            "time_us": self.time_us,
            "nrmse": self.nrmse,
            "range": self.estimate.range,
            "what_if": self.estimate.program.what_if,
            "calibrated": self.estimate.calibrated,
            "problem": as_plain(self.problem),
            "tiling": as_plain(self.tiling),
            "arithmetic": arithmetic,
            "output_nrmse": dict(self.output_nrmse),
            "stage_nrmse": dict(self.stage_nrmse),
            "error_budget": self.budget and self.budget.to_dict(),
            "executed": self.differing is not None,
            "differing_from_reference": self.differing,
            "estimate": self.estimate.to_dict(),
        }

    def sections(self, full: bool = False) -> list[Section]:
        """The answer, then the tables: every row if `full`, and else what fits a screen."""
        outputs = ", ".join(f"{name} {error:.2e}" for name, error in self.output_nrmse.items())
        loads = [f"{pipe} {load:.0%}" for pipe, load in self.estimate.pipe_load.items()]
        error = wrapped(
            f"Error against float64, by output: {outputs} (nrmse: rms error / rms value).",
            f"Outputs are from {outputs_source(self)}.",
        )
        time = wrapped(
            *time_lines(self.estimate),
            f"Share of the time that each pipe is busy: {', '.join(loads) or 'none'}.",
            buffers_text(self.estimate),
        )
        if self.budget is None:
            causes = [Section(wrapped(f"No error budget: {self._budget}."))]
        else:
            causes = self.budget.sections(len(self.budget.shares) if full else SITES_SHOWN)
        job = job_text(self.estimate.program.name, self.problem, self.tiling)
        return [Section(error), Section(time), *causes, self._stages(full), Section(job)]

    def _stages(self, full: bool) -> Section:
        errors, title = self.stage_nrmse, "Error by stage of the algorithm"
        shown = list(errors)
        if not full and len(errors) > STAGES_SHOWN:
            shown = sorted(errors, key=lambda x: np.nan_to_num(errors[x], nan=np.inf))[
                -STAGES_SHOWN:
            ]
            title += f" (the {STAGES_SHOWN} largest of {len(errors)}, in running order)"
        rows = [(x, f"{errors[x]:.2e}", self.kernel.stages[x]) for x in errors if x in shown]
        return Section(title, ("stage", "nrmse", "what it is"), rows, wraps=True)


def outputs_source(result: Replay) -> str:
    """Where the outputs are from, in words."""
    if result.differing is None:
        return "the reference"
    count = sum(result.differing.values())
    verdict = f"{count:,} values differ from" if count else "bit-equal to"
    return f"the executed program ({verdict} the reference)"


def check_runnable(kernel: Kernel, inputs: Inputs, tiling: Any) -> None:
    """Raises if the reference and the definition would be too large to run."""
    if (values := sum(np.size(x) for x in inputs.values())) > MAX_VALUES:
        raise ValueError(
            f"inputs may hold at most {MAX_VALUES:,} values; got {values:,}: use a part of "
            "them, or use estimate, which needs sizes only"
        )
    check_results(counts := counted_values(kernel, inputs, tiling))
    check_memory("this run", _BYTES_PER_INPUT * values + _BYTES_PER_RESULT * counts.results)


def _keeps_stages(kernel: Kernel, problem: Any, inputs: Inputs) -> bool:
    values, stages = sum(np.size(x) for x in inputs.values()), kernel.value_counts(problem).stages
    return values <= MAX_VALUES_BY_STAGE and stages <= MAX_STAGE_VALUES


def replay(
    kernel: Kernel,
    inputs: Inputs,
    *,
    chip: Chip | str,
    tiling: Any = None,
    arithmetic: Arithmetic | None = None,
    variant: str | None = None,
    execute: bool = False,
) -> Replay:
    """Computes a kernel's outputs as a chip would, and models how long that takes.

    Args:
        kernel: Such as `gdr_jax.KERNEL`.
        inputs: The reference's arguments, by name.
        chip: A chip or its name.
        tiling: None for the kernel's default on that chip.
        arithmetic: None for the chip's own.
        variant: A key of `kernel.variants`.
        execute: Take the outputs from the executed program instead of the reference.

    Example:
        >>> from gdr_jax import KERNEL
        >>> result = replay(KERNEL, KERNEL.cases["correlated"](), chip="310P3")
        >>> 1e-4 < result.nrmse < 1e-3, result.estimate.limiting_pipe
        (True, 'S')
    """
    chip, version = get_chip(chip), version_of(as_kernel(kernel), variant)
    arithmetic = chip.arithmetic if arithmetic is None else arithmetic
    problem = kernel.problem_of(as_inputs(inputs))
    tiling = next(iter(kernel.tilings(problem, chip))) if tiling is None else tiling
    check_runnable(kernel, inputs, tiling)
    if isinstance(arithmetic, Changed):
        if execute:
            raise ValueError("execute=True takes no changed sites: only a reference names them")
        rounding_sites(kernel, inputs, tiling=tiling, variant=variant, arithmetic=arithmetic)
    program = kernel.build_program(problem, chip=chip, tiling=tiling, **version.program)
    executed = executor.execute(program, inputs, arithmetic=arithmetic) if execute else None
    timing = estimate(program)

    arguments, by_stage = {**inputs, **version.reference}, {}
    with progress_bar("Replaying", 3) as advance:
        if kernel.run_stages and _keeps_stages(kernel, problem, arguments):
            results: Any = intermediates(kernel, arguments, tiling=tiling, arithmetic=arithmetic)
            advance(1)
            by_stage = stage_errors(kernel, arguments, results, tiling)
        else:
            results = kernel.reference(**arguments, tiling=tiling, arithmetic=arithmetic)
        advance(1)
        truth = named_outputs(kernel, kernel.definition(**inputs))
    outputs, differing = named_outputs(kernel, results), None
    if executed is not None:
        differing = {name: differing_values(executed[name], x) for name, x in outputs.items()}
        outputs = named_outputs(kernel, executed)
    errors = {name: nrmse(x, truth[name]) for name, x in outputs.items()}
    found = outputs, errors, by_stage, timing, differing
    return Replay(kernel, problem, tiling, arithmetic, *found, arguments)
