"""Writes a kernel's cases with their expected outputs, and judges the outputs added to them."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.chips import get_chip
from npu_model.diagnosis import Diagnosis
from npu_model.diagnosis.loading import load_observed
from npu_model.diagnosis.report import BIT_EQUAL, BUG, ROUNDING
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.files import PathLike, atomic_folder
from npu_model.golden import manifest
from npu_model.kernel import Kernel, as_kernel, named_outputs
from npu_model.numerics import Arithmetic
from npu_model.progress import progress_bar
from npu_model.reports import Report, Section, as_plain
from npu_model.testing import Case

KIND = "golden"
# For the progress bar. Cases are made one at a time to save memory, so their count is unknown.
_USUAL_CASES = 10


def write_cases(
    folder: PathLike, cases: Iterable[Case], *, file_format: str = "bin"
) -> dict[str, Any]:
    """Writes one kernel's cases into a new folder, whole or not at all.

    Args:
        folder: It must not exist, or be empty.
        cases: As `npu_model.testing.cases` gives them.
        file_format: "bin" or "npy".

    Returns:
        The manifest's entry for each case, by name.
    """
    one_of("file_format", file_format, manifest.FORMATS)
    entries, kernels = {}, set()
    with atomic_folder(folder) as draft, progress_bar("Writing", _USUAL_CASES) as advance:
        for case in cases:
            if manifest.safe_name(case.name) in entries:
                raise ValueError(f"cases must have different names; got {case.name!r} twice")
            entries[case.name] = _write_case(draft / case.name, case, file_format)
            kernels.add(case.kernel.name)
            advance(1)
        if len(kernels) != 1:
            raise ValueError(f"cases must be those of one kernel; got {sorted(kernels) or 'none'}")
        fields = {"kernel": kernels.pop(), "file_format": file_format, "cases": entries}
        manifest.write_manifest(draft, KIND, fields)
    return entries


def _write_case(folder: Path, case: Case, file_format: str) -> dict[str, Any]:
    kernel = case.kernel
    arrays = {name: x for name, x in case.inputs.items() if np.ndim(x)}
    results = kernel.reference(**case.inputs, tiling=case.tiling, arithmetic=case.arithmetic)
    (folder / "output").mkdir(parents=True)
    return {
        "covers": case.covers,
        "problem": as_plain(kernel.problem_of(case.inputs)),
        "tiling": as_plain(case.tiling),
        "arithmetic": as_plain(case.arithmetic),
        "arguments": {n: np.asarray(x).item() for n, x in case.inputs.items() if n not in arrays},
        "inputs": manifest.save_arrays(folder / "input", arrays, file_format),
        "outputs": manifest.save_arrays(
            folder / "golden", named_outputs(kernel, results), file_format
        ),
    }


@dataclasses.dataclass(frozen=True, repr=False)
class FolderDiagnosis(Report):
    """The diagnosis of each case that has outputs, and the names of those that have none."""

    cases: Mapping[str, Diagnosis]
    not_run: tuple[str, ...]

    @property
    def worst(self) -> Diagnosis:
        """The first case with the worst verdict."""
        return min(self.cases.values(), key=lambda d: (BUG, ROUNDING, BIT_EQUAL).index(d.verdict))

    @property
    def verdict(self) -> str:
        return self.worst.verdict

    def sections(self) -> list[Section]:
        rows = [(n, d.verdict, d.stage or "", d.fault or "") for n, d in self.cases.items()]
        rows += [(name, "no output", "", "") for name in self.not_run]
        table = Section(f"Verdict: {self.verdict}", ("case", "verdict", "stage", "fault"), rows)
        if len(self.cases) == 1:
            return [table, *self.worst.sections()]
        bugs = (Section(f"{n}\n{d.summary}") for n, d in self.cases.items() if d.verdict == BUG)
        return [table, *bugs]

    def to_dict(self) -> dict[str, Any]:
        cases = {name: found.to_dict() for name, found in self.cases.items()}
        return {"verdict": self.verdict, "cases": cases, "not_run": self.not_run}


def diagnose_folder(
    kernel: Kernel, folder: PathLike, *, case: str | None = None
) -> FolderDiagnosis:
    """Diagnoses what has been put in the `output` folder of each case, or of the one named."""
    listed = manifest.read_manifest(folder, KIND)
    if listed.get("kernel") != as_kernel(kernel).name:
        raise ValueError(f"{folder} holds cases of {listed.get('kernel')}, not of {kernel.name}")
    with manifest.reading_fields(folder):
        entries = {manifest.safe_name(name): entry for name, entry in listed["cases"].items()}
    names = list(entries) if case is None else [one_of("case", case, entries)]
    ready = [name for name in names if manifest.has_files(Path(folder, name, "output"))]
    if not ready:
        raise ValueError(
            f"{folder} has no outputs yet; put each in its case's output folder, such as "
            f"{Path(folder, *names[:1], 'output', kernel.outputs[0])}.bin"
        )
    found = {name: _diagnose_case(kernel, Path(folder), name, entries[name]) for name in ready}
    return FolderDiagnosis(found, tuple(name for name in names if name not in ready))


def _diagnose_case(kernel: Kernel, folder: Path, name: str, entry: Mapping[str, Any]) -> Diagnosis:
    with manifest.reading_fields(folder):
        forms: dict[str, dumps.Form] = manifest.forms_of(entry["inputs"])
        arguments, arithmetic = dict(entry["arguments"]), Arithmetic(**entry["arithmetic"])
    inputs = manifest.load_arrays(folder / name / "input", forms) | arguments
    with manifest.reading_fields(folder):
        if isinstance(tiling := entry["tiling"], dict):
            usual = next(iter(kernel.tilings(kernel.problem_of(inputs), get_chip(kernel.chip))))
            tiling = dataclasses.replace(usual, **tiling)
    diagnoser = Diagnoser(kernel, inputs, tiling=tiling, arithmetic=arithmetic)
    observed, resolution = load_observed(diagnoser, [folder / name / "output"])
    return diagnoser.diagnose(observed, resolution=resolution)
