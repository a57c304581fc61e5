"""Several estimates or replays of one problem, side by side."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from npu_model.replaying import Replay
from npu_model.reports import Report, Section
from npu_model.sim.estimate import Estimate


@dataclasses.dataclass(frozen=True, repr=False)
class SideBySide(Report):
    estimates: Mapping[str, Estimate]

    def to_dict(self) -> dict[str, Any]:
        return {"variants": {name: each.to_dict() for name, each in self.estimates.items()}}

    def sections(self) -> list[Section]:
        estimates = list(self.estimates.values())
        stages = dict.fromkeys(stage for each in estimates for stage in each.stage_us)
        times = {
            stage or "-": [each.stage_us.get(stage, 0) for each in estimates] for stage in stages
        }
        times["launch"] = [each.launch_us for each in estimates]
        times["total"] = [each.time_us for each in estimates]
        rows = [
            (stage, *(f"{us:,.1f}" for us in row), f"{row[0] / row[-1]:,.2f}" if row[-1] else "-")
            for stage, row in times.items()
        ]
        first, names = estimates[0], list(self.estimates)
        title = f"Modelled us on the {first.chip.name}, on the critical path"
        summary = [
            (name, each.limiting_pipe, f"{each.program.counts().total():,}", each.caveat)
            for name, each in self.estimates.items()
        ]
        return [
            Section(title, ("stage", *names, "first / last"), rows),
            Section("Each variant", ("variant", "limiting pipe", "calls", "model"), summary),
        ]


@dataclasses.dataclass(frozen=True, repr=False)
class ReplaysSideBySide(Report):
    replays: Mapping[str, Replay]

    def to_dict(self) -> dict[str, Any]:
        return {"variants": {name: each.to_dict() for name, each in self.replays.items()}}

    def sections(self) -> list[Section]:
        rows = [
            (name, f"{each.nrmse:.2e}", f"{each.time_us:,.1f}", each.source)
            for name, each in self.replays.items()
        ]
        times = SideBySide({name: each.estimate for name, each in self.replays.items()})
        header = ("variant", "nrmse", "us", "outputs from")
        return [Section("Error against float64", header, rows), *times.sections()]
