"""`Launch` and `Run`: what running a source gives."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy.typing as npt

from npu_model.ascendc.spelling import by_function, in_ascendc, respelt, respelt_estimate
from npu_model.ir.program import Program
from npu_model.reports import Report, Section, wrapped
from npu_model.sim.hazards import check
from npu_model.sim.hazards.findings import Findings, Hazard
from npu_model.sim.timing.estimate import Estimate, estimate

_CORES = {
    "vector": "vector cores",
    "cube": "cube cores",
    "mix_1_1": "cube cores, each with one vector core",
    "mix_1_2": "cube cores, each with two vector cores",
}


class Observations(NamedTuple):
    """What was seen while a launch ran, and cannot be read off its program."""

    hazards: list[Hazard]
    unexecuted: list[Hazard]
    names: Mapping[tuple[str, str], str]
    notes: list[str]
    auto_sync: bool


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Launch(Report):
    """One run of a kernel. Its hazards and its time hold for the inputs that it was given.

    Attributes:
        name: The kernel's.
        block_dim: The number of blocks.
        kind: Its cores: "vector", "cube", "mix_1_1" or "mix_1_2".
        outputs: Each `empty` argument, and each array that the kernel wrote to, by parameter.
            Bytes that nothing wrote are all ones, which is NaN in a float.
        program: The calls that it made.
        approximate: The calls whose bits and times are only approximate.
    """

    name: str
    block_dim: int
    kind: str
    outputs: Mapping[str, npt.NDArray[Any]]
    program: Program
    approximate: tuple[str, ...]
    _seen: Observations

    @functools.cached_property
    def hazards(self) -> Findings:
        """What `check` finds, in AscendC's terms, and what was found as the kernel ran."""
        checked = check(self.program, auto_sync=self._seen.auto_sync)
        # A call that could not be executed has a finding of its own, unless `check` passed it over.
        reported = {call.line for hazard in checked.errors for call in hazard.calls}
        missed = [h for h in self._seen.unexecuted if h.calls[0].line not in reported]
        if any(hazard.kind == "over-capacity" and not hazard.calls for hazard in checked):
            missed = []  # They would name each call that uses the buffer which does not fit.
        real = (hazard for hazard in (*checked, *missed) if not self._is_the_models_own(hazard))
        found = [respelt(hazard, self._seen.names) for hazard in real]
        return Findings(map(by_function, [*self._seen.hazards, *found]), checked.coverage)

    def _is_the_models_own(self, hazard: Hazard) -> bool:
        """The 310P's Brcb takes the end of UB. Our library calls use it; the vendor's need not."""
        return hazard.kind == "over-capacity" and any(
            call.call == "brcb" and self._seen.names[call.call, call.line] != "Brcb"
            for call in hazard.calls
        )

    @functools.cached_property
    def estimate(self) -> Estimate:
        """`npu_model.estimate(program)` in AscendC's terms.

        Raises:
            ValueError: If the kernel would hang, or does not fit the chip.
        """
        try:
            return respelt_estimate(estimate(self.program), self._seen.names)
        except ValueError as error:
            raise ValueError(in_ascendc(str(error), {})) from None

    @property
    def notes(self) -> list[str]:
        """What a reader of its results should know."""
        listed = ", ".join(self.approximate)
        return [f"The bits and times of these calls are approximate: {listed}."] * bool(listed) + [
            *self._seen.notes
        ]

    def sections(self, full: bool = False) -> list[Section]:
        """The answer with the notes, the hazards, the time, and then the time's tables."""
        cores = "cores" if self.program.chip.unified else _CORES[self.kind]
        timed, errors = self._estimate_or_reason(), len(self.hazards.errors)
        time = "no modelled time" if isinstance(timed, str) else f"{timed.time_us:,.1f} us"
        head = wrapped(
            f"{self.name}<<<{self.block_dim}>>> on the {self.program.chip.name}'s {cores}: "
            f"{errors or 'no'} error{'s' * (errors != 1)}, {time}.",
            *(f"Note: {note}" for note in self.notes),
        )
        tables = [Section(wrapped(timed))] if isinstance(timed, str) else timed.sections(full)
        return [Section(head), Section(str(self.hazards)), *tables]

    def to_dict(self) -> dict[str, Any]:
        timed = self._estimate_or_reason()
        return {
            "kernel": self.name,
            "block_dim": self.block_dim,
            "kind": self.kind,
            "approximate": list(self.approximate),
            "notes": [*self.notes, timed] if isinstance(timed, str) else self.notes,
            **self.hazards.to_dict(),
            "estimate": None if isinstance(timed, str) else timed.to_dict(),
        }

    def _name_of(self, call: str, line: str) -> str:
        """What the author calls the program's `call` at this line."""
        return self._seen.names.get((call, line)) or call

    def _estimate_or_reason(self) -> Estimate | str:
        try:
            return self.estimate
        except ValueError as error:
            return f"No modelled time: {error}."


def with_notes(launch: Launch, notes: list[str]) -> Launch:
    seen = launch._seen
    return dataclasses.replace(launch, _seen=seen._replace(notes=[*notes, *seen.notes]))


class Run(NamedTuple):
    """A run of a program's own `main`."""

    exit_code: int
    launches: list[Launch]
