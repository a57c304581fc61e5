"""`diagnose`: whether a dump is rounding or a bug."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from npu_model.compare.metrics import nrmse
from npu_model.compare.standards import verdicts
from npu_model.diagnosis import causes
from npu_model.diagnosis.dumped import (
    DumpedArray,
    by_name,
    dumped_array,
    extent_of,
    place_of,
    wrong_indices,
)
from npu_model.diagnosis.report import BIT_EQUAL, BUG, ROUNDING, Diagnosis, Finding
from npu_model.diagnosis.runs import Runs
from npu_model.kernel import Inputs, Kernel, as_inputs, as_kernel, known_names
from npu_model.kernel.operands import check_size
from npu_model.numerics import EXACT, Arithmetic
from npu_model.progress import progress_bar

# Trying one fault advances the progress bar by 1, and each of the three other steps by this.
_STEP = 8


def diagnose(
    kernel: Kernel,
    inputs: Inputs,
    observed: Any,
    *,
    tiling: Any = None,
    arithmetic: Arithmetic = EXACT,
    resolution: Mapping[str, float] | None = None,
) -> Diagnosis:
    """Tells whether a kernel's results are the reference's, differ by rounding, or are wrong.

    Each span of 64 values is held against the error that the reference and other correct
    implementations make in that same place, on these inputs.

    Args:
        kernel: Such as `gdr_jax.KERNEL`.
        inputs: The reference's arguments, by name.
        observed: Outputs and intermediates by name, laid out as `intermediates` gives them, and
            masked (`numpy.ma`) where they were not dumped. Or the main output, or all as a tuple.
        tiling: The one that the dump was made with; None for the reference's default.
        arithmetic: The one under which "bit-equal" is meant.
        resolution: By name, how far dumped values may be from the kernel's: 5e-7 for DumpTensor.

    Returns:
        The verdict, with the place, the stage and the cause of a bug.

    Example:
        >>> from softmax_jax import KERNEL
        >>> inputs = KERNEL.cases["folded_bins"]()
        >>> y = np.array(KERNEL.reference(**inputs))
        >>> diagnose(KERNEL, inputs, {"y": y}).verdict
        'bit-equal'
        >>> y[1, 300] = y[1, 299]
        >>> found = diagnose(KERNEL, inputs, {"y": y})
        >>> found.verdict, found.place["index"], found.place["bin"], found.fault
        ('bug', (1, 300, 0), 2, None)
    """
    diagnoser = Diagnoser(kernel, inputs, tiling=tiling, arithmetic=arithmetic)
    return diagnoser.diagnose(observed, resolution=resolution)


class Diagnoser:
    """`diagnose` for several dumps of one call, which share the runs of the reference."""

    def __init__(
        self, kernel: Kernel, inputs: Inputs, *, tiling: Any = None, arithmetic: Arithmetic = EXACT
    ) -> None:
        if not isinstance(arithmetic, Arithmetic) or arithmetic.narrowing == "none":
            raise TypeError(f"arithmetic must be a chip's, such as EXACT; got {arithmetic!r}")
        inputs = dict(as_inputs(inputs))
        as_kernel(kernel).problem_of(inputs)
        check_size("inputs", sum(getattr(x, "size", 1) for x in inputs.values()))
        self.kernel, self.guide = kernel, kernel.guide(inputs, tiling, arithmetic)
        self._runs: dict[tuple[str, ...], Runs] = {}

    def runs_for(self, names: Sequence[str]) -> Runs:
        """The runs that give these outputs and intermediates."""
        kernel = self.kernel
        stages = tuple(n for n in known_names(kernel) if n in names and n not in kernel.outputs)
        return self._runs.setdefault(stages, Runs(kernel, self.guide, stages))

    def diagnose(
        self, observed: Any, *, resolution: Mapping[str, float] | None = None
    ) -> Diagnosis:
        given, known = self.guide.gather(by_name(self.kernel, observed)), known_names(self.kernel)
        if not (names := [name for name in known if name in given]):
            held = ", ".join(map(str, given)) or "nothing"
            raise ValueError(f"observed must hold some of {', '.join(known)}; got {held}")
        check_size("observed", sum(getattr(given[name], "size", 1) for name in names))
        steps = _checked_resolution(resolution, names)
        others = ", ".join(str(name) for name in given if name not in known)
        notes = [f"Neither outputs nor stages, so ignored: {others}."] * bool(others)
        total = 3 * _STEP + len(self.kernel.faults)
        with progress_bar("Diagnosing", total) as advance, np.errstate(all="ignore"):
            runs = self.runs_for(names)
            arrays = [dumped_array(name, given[name], steps[name], runs) for name in names]
            advance(_STEP)
            return _diagnosis(runs, arrays, notes, advance)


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
        if not fields.get("fault"):
            notes += causes.notes_on_an_unknown_fault(wrong, matches)
        elif outputs:
            notes += causes.notes_on_a_named_fault(outputs)
    notes += [*causes.notes_on_overflow(judged), *causes.notes_on_resolution(judged)]
    findings = {a.name: _finding(a, truth[a.name]) for a in judged}
    return Diagnosis(findings=findings, notes=tuple(notes), **fields)


def _standards(array: DumpedArray, truth: Any) -> Any:
    actual, benchmark = (x[array.judged] for x in (array.stored, array.reference))
    if (narrow := actual.astype(array.dtype)).itemsize < actual.itemsize:
        actual = narrow if np.array_equal(narrow, actual, equal_nan=True) else actual
    return verdicts(actual, truth[array.judged], benchmark=benchmark)


def _finding(array: DumpedArray, truth: Any) -> Finding:
    judged, right = array.judged, truth[array.judged]
    errors = [nrmse(x[judged], right) for x in (array.stored, array.reference)]
    counts = int(judged.sum()), array.differing
    if not array.differing:
        return Finding(BIT_EQUAL, *counts, 0, 0.0, *errors)
    scores = array.deviation.scores
    wrong = len(wrong_indices(array, scores > 1)) if array.is_wrong else 0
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
    return {"verdict": ROUNDING, "resembles": fault.name, "explanation": fault.description}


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
        fields |= {"also_fits": tuple(names[1:]), "stage": first.name if in_stage else fault.stage}
    else:
        fields |= causes.reading_fault(wrong, first.name)
    return fields
