"""`diagnose`: whether a dump is rounding or a bug."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from npu_model.ascendc.launch import Launch
from npu_model.compare.metrics import is_float, nrmse
from npu_model.compare.standards import verdicts
from npu_model.diagnosis import causes
from npu_model.diagnosis.dumped import (
    DumpedArray,
    by_name,
    checked_dump,
    extent_of,
    place_of,
    wrong_indices,
)
from npu_model.diagnosis.functions import FunctionArray, FunctionRuns
from npu_model.diagnosis.imprecision import cause_of, is_small
from npu_model.diagnosis.integers import IntegerArray
from npu_model.diagnosis.report import BIT_EQUAL, BUG, ROUNDING, Diagnosis, Finding
from npu_model.diagnosis.runs import Runs
from npu_model.diagnosis.writers import paired, with_writer
from npu_model.ir.program import Program, as_program
from npu_model.kernel import FunctionKernel, Inputs, Kernel, as_inputs, known_names
from npu_model.kernel.operands import check_size
from npu_model.kernel.sizes import check_dump
from npu_model.numerics import EXACT, Arithmetic
from npu_model.precision.functions import kernel_and_arithmetic
from npu_model.progress import progress_bar

# Trying one fault advances the progress bar by 1, and each of the three other steps by this.
_STEP = 8


def diagnose(
    kernel: Kernel | Callable[..., Any],
    inputs: Inputs,
    observed: Any,
    *,
    tiling: Any = None,
    arithmetic: Arithmetic = EXACT,
    resolution: Mapping[str, float] | None = None,
    program: Program | Launch | None = None,
) -> Diagnosis:
    """Tells whether a kernel's results are the reference's, differ by rounding, or are wrong.

    Each error is compared with those that correct implementations make in that same place, on
    these inputs.

    Args:
        kernel: A function written with `jax.numpy`, which is called as `kernel(**inputs)`, or a
            `Kernel` such as `gdr_jax.KERNEL`.
        inputs: Its arguments, by name.
        observed: The main output, all outputs as a tuple, or an `ascendc.Launch`. Or outputs and
            intermediates by name, laid out as `intermediates` gives them. Values that were not
            dumped may be masked (`numpy.ma`).
        tiling: The one that the dump was made with; None for the reference's default.
        arithmetic: The one under which "bit-equal" is meant.
        resolution: By name, how far dumped values may be from the kernel's: 5e-7 for DumpTensor.
        program: The program or launch that made the dump. The report then names the core and the
            source line that wrote the first wrong value.

    Returns:
        The verdict, with the place, the stage and the cause of a bug.

    Example:
        >>> x = np.float32([[1, 2, 5], [7, 10, 11]])
        >>> y = x * np.float32(1 / 3)
        >>> diagnose(lambda x: x / 3, {"x": x}, y).verdict
        'rounding'
        >>> y[1, 2] = y[1, 1]
        >>> found = diagnose(lambda x: x / 3, {"x": x}, y)
        >>> found.verdict, found.place["index"]
        ('bug', (1, 2))
    """
    diagnoser = Diagnoser(kernel, inputs, tiling=tiling, arithmetic=arithmetic)
    return diagnoser.diagnose(observed, resolution=resolution, program=program)


class Diagnoser:
    """`diagnose` for several dumps of one call, which share the runs of the reference."""

    def __init__(
        self,
        kernel: Kernel | Callable[..., Any],
        inputs: Inputs,
        *,
        tiling: Any = None,
        arithmetic: Arithmetic = EXACT,
    ) -> None:
        if not isinstance(arithmetic, Arithmetic) or arithmetic.narrowing == "none":
            raise TypeError(f"arithmetic must be a chip's, such as EXACT; got {arithmetic!r}")
        inputs = dict(as_inputs(inputs))
        check_size("inputs", sum(getattr(x, "size", 1) for x in jax.tree.leaves(inputs)))
        kernel, arithmetic = kernel_and_arithmetic(kernel, inputs, None, arithmetic)
        kernel.problem_of(inputs)
        self.kernel, self.guide = kernel, kernel.guide(inputs, tiling, arithmetic)
        self._runs: dict[tuple[str, ...], Runs] = {}

    def runs_for(self, names: Sequence[str]) -> Runs:
        """The runs that give these outputs and intermediates."""
        kernel = self.kernel
        stages = tuple(n for n in known_names(kernel) if n in names and n not in kernel.outputs)
        kind = FunctionRuns if isinstance(kernel, FunctionKernel) else Runs
        if stages not in self._runs:
            self._runs[stages] = kind(kernel, self.guide, stages)
        return self._runs[stages]

    def _outputs_of(self, launch: Launch) -> dict[str, Any]:
        """A launch's outputs under the reference's names, and in its shapes."""
        wanted, theirs = self.runs_for(()).reference, launch.outputs
        sizes = {name: x.size for name, x in theirs.items()}
        if not (pairs := paired(wanted, sizes, launch.name)):
            ours, held = (
                ", ".join(f"{name} {list(x.shape)}" for name, x in arrays.items())
                for arrays in (wanted, theirs)
            )
            raise ValueError(f"the launch must have an output like {ours}; got {held or 'none'}")
        return {name: theirs[own].ravel() for name, own in pairs.items()}

    def diagnose(
        self,
        observed: Any,
        *,
        resolution: Mapping[str, float] | None = None,
        program: Program | Launch | None = None,
    ) -> Diagnosis:
        if isinstance(observed, Launch):
            observed, program = self._outputs_of(observed), program or observed
        if program is not None and not isinstance(program, Launch):
            as_program(program)
        given, known = self.guide.gather(by_name(self.kernel, observed)), known_names(self.kernel)
        if not (names := [name for name in known if name in given]):
            held = ", ".join(map(str, given)) or "nothing"
            raise ValueError(f"observed must hold some of {', '.join(known)}; got {held}")
        check_dump(sum(getattr(given[name], "size", 1) for name in names))
        steps = _checked_resolution(resolution, names)
        others = ", ".join(str(name) for name in given if name not in known)
        notes = [f"Neither outputs nor stages, so ignored: {others}."] * bool(others)
        if isinstance(self.kernel, FunctionKernel) and len(names) < len(known):
            notes.append(
                f"Not in the dump, so not judged: {', '.join(n for n in known if n not in names)}."
            )
        total = 3 * _STEP + len(self.kernel.faults)
        with progress_bar("Diagnosing", total) as advance, np.errstate(all="ignore"):
            runs = self.runs_for(names)
            arrays = [_dumped_array(name, given[name], steps[name], runs) for name in names]
            advance(_STEP)
            found = _diagnosis(runs, arrays, notes, advance)
        return found if program is None else with_writer(found, program)


def _dumped_array(name: str, value: Any, resolution: float, runs: Runs) -> DumpedArray:
    stored, judged = checked_dump(name, value, runs)
    if isinstance(runs, FunctionRuns):
        return FunctionArray(name, stored, judged, resolution, runs)
    kind = DumpedArray if is_float(runs.reference[name].dtype) else IntegerArray
    return kind(name, stored, judged, resolution, runs)


def _checked_resolution(
    given: Mapping[str, float] | None, names: Sequence[str]
) -> dict[str, float]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"resolution must map names to numbers; got {given!r}")
    for name, step in (given or {}).items():
        if name not in names or not 0 <= step < math.inf:
            raise ValueError(
                f"resolution must give a number of at least 0 for some of {', '.join(names)}; "
                f"got {step} for {name!r}"
            )
    return dict.fromkeys(names, 0.0) | dict(given or {})


def _diagnosis(
    runs: Runs, arrays: list[DumpedArray], notes: list[str], advance: Callable[[float], None]
) -> Diagnosis:
    kernel = runs.kernel
    judged = [a for a in arrays if a.judged.any()]
    outputs = [a for a in judged if a.name in kernel.outputs]
    if not judged and any(a.stored.size for a in arrays):
        raise ValueError("observed has nothing to judge: its values are masked, or never written")
    truth = runs.of("truth")
    standards = {a.name: _standards(a, truth[a.name]) for a in outputs}
    advance(_STEP)
    fields: dict[str, Any] = {"verdict": BIT_EQUAL, "_shown": (outputs or judged or arrays)[0]}
    fields |= {"kernel": kernel.name, "tiling": runs.guide.tiling, "standards": standards}
    wrong = [a for a in judged if a.is_wrong]
    advance(_STEP)
    if any(a.differing for a in judged):
        matches = causes.Matches([], {})
        if any(a.differing for a in outputs):
            matches = causes.matching_faults(runs, outputs, advance)
        known = matches.of_all
        if not wrong and known and known[0].left_over == 0:
            # Another order of sums may err this much, but would not have a known fault's bits.
            wrong = [a for a in outputs if a.is_wrong_by_own_error()]
        fields |= _of_bug(runs, wrong, known) if wrong else _of_rounding(runs, outputs, known)
        if wrong and not fields.get("fault") and (cause := cause_of(wrong)):
            fields |= {"fault": cause.fault, "explanation": cause.explanation}
            fields |= {"less_precise": cause.less_precise}
            if cause.is_harmless:
                fields |= {"verdict": ROUNDING, "resembles": cause.fault, "fault": None}
                fields |= {"stage": None, "place": None, "extent": {}}
                wrong = []
        if not fields.get("fault"):
            notes += causes.notes_on_an_unknown_fault(wrong, matches)
        elif outputs:
            notes += causes.notes_on_a_named_fault(outputs)
    notes += [*causes.notes_on_overflow(judged), *causes.notes_on_resolution(judged)]
    findings = {a.name: _finding(a, truth[a.name], a in wrong) for a in judged}
    return Diagnosis(findings=findings, notes=tuple(notes), **fields)


def _standards(array: DumpedArray, truth: Any) -> Any:
    actual, benchmark = (x[array.judged] for x in (array.stored, array.reference))
    if (narrow := actual.astype(array.dtype)).itemsize < actual.itemsize:
        actual = narrow if np.array_equal(narrow, actual, equal_nan=True) else actual
    return verdicts(actual, truth[array.judged], benchmark=benchmark)


def _finding(array: DumpedArray, truth: Any, is_wrong: bool) -> Finding:
    judged, right = array.judged, truth[array.judged]
    errors = [nrmse(x[judged], right) for x in (array.stored, array.reference)]
    counts = int(judged.sum()), array.differing
    if not array.differing:
        return Finding(BIT_EQUAL, *counts, 0, 0.0, *errors)
    scores = array.deviation.scores
    wrong = int(array.wrong_values.sum()) if is_wrong else 0
    return Finding(BUG if wrong else ROUNDING, *counts, wrong, float(scores.max()), *errors)


def _of_rounding(
    runs: Runs, outputs: list[DumpedArray], matches: list[causes.Match]
) -> dict[str, Any]:
    alternative = (
        causes.matching_alternative(runs, outputs) if any(a.differing for a in outputs) else None
    )
    if alternative or not matches:
        return {"verdict": ROUNDING, "resembles": alternative}
    fault = runs.kernel.faults[matches[0].name]
    return {
        "verdict": ROUNDING,
        "resembles": fault.name,
        "explanation": fault.description,
        "less_precise": fault.less_precise,
    }


def _of_bug(runs: Runs, wrong: list[DumpedArray], matches: list[causes.Match]) -> dict[str, Any]:
    faults, order = runs.kernel.faults, known_names(runs.kernel)
    first, spoiled = causes.first_wrong(runs, wrong)
    in_stage = first.name in runs.stages

    # Faults that fit about as well as the best one are tied. A dumped stage breaks the tie.
    names = [m.name for m in matches if m.left_over <= 2 * matches[0].left_over]
    if in_stage:
        names = [n for n in names if faults[n].stage not in order[order.index(first.name) + 1 :]]
        names.sort(key=lambda name: faults[name].stage != first.name)
    fields: dict[str, Any] = {
        "verdict": BUG,
        "_shown": first,
        "stage": first.name if runs.stages else None,
        "place": place_of(first, int(wrong_indices(first, spoiled)[0])),
        "extent": extent_of(first, wrong_indices(first, first.deviation.scores > 1)),
    }
    if names:
        fault = faults[names[0]]
        fields |= {"fault": fault.name, "explanation": fault.description}
        fields |= {"less_precise": fault.less_precise and all(map(is_small, wrong))}
        fields |= {"also_fits": tuple(names[1:]), "stage": first.name if in_stage else fault.stage}
    else:
        fields |= causes.reading_fault(wrong, first.name)
    return fields
