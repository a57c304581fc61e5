"""`Diagnosis`: the verdict on a dump, and how it prints."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from npu_model.compare import Verdict
from npu_model.diagnosis.dumped import DumpedArray
from npu_model.reports import Report, Section, as_plain, fields_text

BIT_EQUAL, ROUNDING, BUG = "bit-equal", "rounding", "bug"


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
        stage: For a bug, the first wrong one of the dumped intermediates. If none is wrong, the
            stage at which `fault` arises, or else the first wrong output; but None if there are
            neither intermediates nor a fault to tell by.
        place: For a bug, the first wrong value: its `array`, its `index`, and the kernel's own
            words, such as `sequence`, `head`, `chunk`, `tile` and `core`.
        extent: Under the same words, all places in that array that are wrong, such as "0-2, 7".
        fault: The known fault that reproduces the outputs; None if none does.
        also_fits: Other faults that reproduce them as well.
        explanation: What `fault` is, or what `resembles` is.
        resembles: For rounding, another tiling or a harmless fault that reproduces the outputs.
        findings: By array.
        standards: The vendor's verdicts on each output, by name. They do not enter ours.
        notes: What was left out, and hints where no fault fits, such as a common factor.
    """

    kernel: str
    tiling: Any
    verdict: str
    stage: str | None = None
    place: Mapping[str, Any] | None = None
    extent: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fault: str | None = None
    also_fits: tuple[str, ...] = ()
    explanation: str | None = None
    resembles: str | None = None
    findings: Mapping[str, Finding]
    standards: Mapping[str, Mapping[str, Verdict]]
    notes: tuple[str, ...]
    _shown: DumpedArray

    @property
    def summary(self) -> str:
        """The verdict, the place and the cause, without the tables."""
        if self.verdict == BIT_EQUAL:
            return "Bit-equal: the dump has the reference's bits."
        if self.verdict == ROUNDING:
            cause = "Another tiling or arithmetic may give its very bits"
            if self.resembles:
                cause = ": ".join(
                    filter(None, [f"It resembles {self.resembles}", self.explanation])
                )
            return (
                f"Rounding: every error is one that a correct implementation could make.\n{cause}."
            )
        assert self.place is not None
        array, index, *words = self.place.items()
        where = ", ".join(f"{label} {number}" for label, number in words)
        lines = [f"Bug: {array[1]} first goes wrong at {list(index[1])}: {where}."]
        lines.append("All wrong places: " + "; ".join(map(" ".join, self.extent.items())) + ".")
        if self.stage in self.findings:
            lines.append(f"First wrong stage: {self.stage}.{self._consequences()}")
        if self.fault:
            lines.append(f"Fault: {self.fault}: {self.explanation}.")
            if self.stage not in self.findings:
                lines.append(f"It strikes at the stage {self.stage}, which is not in the dump.")
        else:
            lines.append("No known fault or calling slip explains the data.")
        if self.also_fits:
            lines.append(f"On these inputs it cannot be told from: {', '.join(self.also_fits)}.")
        return "\n".join(lines)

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
        tiling = "the reference's default" if self.tiling is None else fields_text(self.tiling)
        lines = [self.summary, *(f"Note: {x}" for x in self.notes), f"Assumed tiling: {tiling}"]
        sections = [
            Section("\n".join(lines)),
            Section(
                "By array. The score is the worst error over what rounding explains", header, rows
            ),
        ]
        for name, verdicts in self.standards.items():
            cells = [
                (standard, "pass" if verdict.passed else "FAIL", verdict.detail)
                for standard, verdict in verdicts.items()
                if verdict.passed is not None
            ]
            title = f"The vendor's standards on {name}, with the reference as the benchmark"
            sections.append(Section(title, ("standard", "verdict", "detail"), cells))
        return sections

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name != "_shown"}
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
