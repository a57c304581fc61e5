"""`Diagnosis`: the verdict on a dump, and how it prints."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from npu_model.compare import Verdict
from npu_model.compare.standards import default_standard
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.kernel import FunctionKernel
from npu_model.reports import Report, Section, as_plain, fields_text, wrapped

BIT_EQUAL, ROUNDING, BUG = "bit-equal", "rounding", "bug"
_CORES_SHOWN = 4


class Cause(NamedTuple):
    """An explanation that needs no list of a kernel's faults.

    Attributes:
        fault: Its name, if it reproduces the dump; None if only the errors' size fits.
        explanation: What it is.
        less_precise: As in `Diagnosis`.
        is_harmless: Whether its errors add so little to the usual ones that they are no bug.
    """

    fault: str | None
    explanation: str
    less_precise: bool = False
    is_harmless: bool = False


@dataclasses.dataclass(frozen=True)
class Finding:
    """One array's result.

    Attributes:
        verdict: As for the whole dump.
        judged: How many of its values were judged.
        differing: How many of those differ from the reference's in their bits.
        wrong: How many are beyond rounding.
        score: The error of its worst part, as a multiple of what rounding could explain there.
        nrmse: Its error against float64.
        reference_nrmse: The reference's.
    """

    verdict: str
    judged: int
    differing: int
    wrong: int
    score: float
    nrmse: float
    reference_nrmse: float


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Report):
    """Whether a dump is right, and if not, where and why it is wrong.

    Attributes:
        kernel: The kernel's name.
        tiling: The one that was given; None for the reference's default. Bits, tiles and cores
            are those of this tiling.
        verdict: "bit-equal", "rounding" or "bug".
        less_precise: Whether the kernel computes the right thing, but rounds it worse than the
            reference, as with a truncating cast or a 16-bit intermediate. With a "bug", False
            means that it is broken.
        stage: For a bug, the first wrong one of the dumped intermediates. If none is wrong, the
            stage at which `fault` arises, or else the first wrong output; but None if there are
            neither intermediates nor a fault to tell by.
        place: For a bug, the first wrong value: its `array`, its `index`, and the kernel's own
            words, such as `sequence`, `head`, `chunk`, `tile` and `core`.
        extent: Under the same words, all places in that array that are wrong, such as "0-2, 7".
        writer: For a bug, if a program was given: the `core`, `call` and `line` that last wrote
            that value to the program's `output`, which are None if nothing did; the `source`, with
            the `call` and `line` that made what it copied; and the `other_cores` that wrote it.
        fault: The known fault that reproduces the outputs; None if none does.
        also_fits: Other faults that reproduce them as well.
        explanation: What `fault` or `resembles` is, or why the kernel seems less precise.
        resembles: For rounding, another tiling or a harmless fault that reproduces the outputs.
        findings: By array.
        standards: The vendor's verdicts on each output, by name. They do not enter ours.
        notes: What was left out, and hints where no fault fits, such as a common factor.
    """

    kernel: str
    tiling: Any
    verdict: str
    less_precise: bool = False
    stage: str | None = None
    place: Mapping[str, Any] | None = None
    extent: Mapping[str, str] = dataclasses.field(default_factory=dict)
    writer: Mapping[str, Any] | None = None
    fault: str | None = None
    also_fits: tuple[str, ...] = ()
    explanation: str | None = None
    resembles: str | None = None
    findings: Mapping[str, Finding]
    standards: Mapping[str, Mapping[str, Verdict]]
    notes: tuple[str, ...]
    _shown: DumpedArray
    _all_standards: bool = False

    @property
    def summary(self) -> str:
        """The verdict, the place and the cause, without the tables."""
        if self.verdict == BIT_EQUAL:
            return "Bit-equal: the dump has the reference's bits."
        return "\n".join(self._rounding_lines() if self.verdict == ROUNDING else self._bug_lines())

    def _rounding_lines(self) -> Iterator[str]:
        if self.less_precise:
            yield "Rounding: the kernel is slightly less precise than the reference, but not wrong."
        else:
            yield "Rounding: every error is one that a correct implementation could make."
        if self.resembles:
            yield (
                ": ".join(filter(None, [f"It resembles {self.resembles}", self.explanation])) + "."
            )
        elif self.explanation:
            yield f"Likely cause: {self.explanation}."

    def _bug_lines(self) -> Iterator[str]:
        assert self.place is not None
        (_, name), (_, index), *words = self.place.items()
        where = ", ".join(f"{label} {number}" for label, number in words)
        place = (
            f"{name} first goes wrong at {list(index)}: {where}." if index else f"{name} is wrong."
        )
        if self.less_precise:
            yield "Bug, of precision only: the kernel is less precise, but it is not broken."
        yield place if self.less_precise else f"Bug: {place}"
        if self.extent:
            yield "All wrong places: " + "; ".join(map(" ".join, self.extent.items())) + "."
        if self.writer:
            yield from _writer_lines(self.writer)
        if self.stage in self.findings:
            yield f"First wrong stage: {self.stage}.{self._consequences()}"
        if self.fault:
            yield f"Fault: {self.fault}: {self.explanation}."
            if self.stage is not None and self.stage not in self.findings:
                yield f"It arises at the stage {self.stage}, which is not in the dump."
        elif self.explanation:
            yield f"Likely cause: {self.explanation}. A tiny slip in a formula can look the same."
        else:
            yield "No known fault explains the data."
        if self.also_fits:
            yield f"These faults fit as well on these inputs: {', '.join(self.also_fits)}."

    def _consequences(self) -> str:
        wrong = [name for name, found in self.findings.items() if found.wrong]
        others = [name for name in wrong if name != self.stage]
        if self.stage not in wrong or not others:
            return ""
        listed = " and ".join(filter(None, [", ".join(others[:-1]), others[-1]]))
        return f" The errors of {listed} may only follow from it."

    def sections(self) -> list[Section]:
        counts, errors = ("values", "not bit-equal", "wrong"), ("nrmse", "reference's nrmse")
        header = "array", "verdict", *counts, "score", *errors
        rows = [
            (
                name,
                found.verdict,
                *(f"{n:,}" for n in (found.judged, found.differing, found.wrong)),
                *(f"{x:.3g}" for x in (found.score, found.nrmse, found.reference_nrmse)),
            )
            for name, found in self.findings.items()
        ]
        lines = [*self.summary.splitlines(), *(f"Note: {x}" for x in self.notes)]
        if not isinstance(self._shown.runs.kernel, FunctionKernel):
            tiling = "the reference's default" if self.tiling is None else fields_text(self.tiling)
            lines.append(f"Assumed tiling: {tiling}")
        cells = [
            (
                name,
                standard,
                "pass" if verdicts[standard].passed else "FAIL",
                verdicts[standard].detail,
            )
            for name, verdicts in self.standards.items()
            for standard in (verdicts if self._all_standards else default_standard(verdicts))
            if verdicts[standard].passed is not None
        ]
        which = "standards" if self._all_standards else "default standard"
        return [
            Section(wrapped(*lines, indent="  ")),
            Section("By array. A score over 1 is more error than rounding explains.", header, rows),
            Section(
                f"The vendor's {which}, for information only.",
                ("array", "standard", "verdict", "detail"),
                cells,
                wraps=True,
            ),
        ]

    def with_all_standards(self) -> "Diagnosis":
        """The same diagnosis, which prints every vendor standard and not only the default."""
        return dataclasses.replace(self, _all_standards=True)

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return plain | {
            "tiling": as_plain(self.tiling),
            "findings": {name: dataclasses.asdict(found) for name, found in self.findings.items()},
            "standards": {
                name: {standard: verdict._asdict() for standard, verdict in verdicts.items()}
                for name, verdicts in self.standards.items()
            },
        }

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the error map of the first wrong array, or else of the first output.

        Args:
            path: A .png, .svg or .pdf file.
        """
        from npu_model.diagnosis.error_map import save_error_map

        save_error_map(self._shown, self.summary.splitlines()[0], path)


def _writer_lines(writer: Mapping[str, Any]) -> Iterator[str]:
    if writer["core"] is None:
        yield f"No call wrote that value of {writer['output']}."
        return
    yield f"It was written by {writer['core']}, with {writer['call']} at {writer['line']}."
    if source := writer["source"]:
        yield f"That call copied the result of {source['call']} at {source['line']}."
    if others := writer["other_cores"]:
        more = f" and {len(others) - _CORES_SHOWN} more" * (len(others) > _CORES_SHOWN)
        yield f"It was also written by {', '.join(others[:_CORES_SHOWN])}{more}."
