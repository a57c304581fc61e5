"""Judges a tiling from a small sample of its work, before the whole is simulated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.kernel import Sample
from npu_model.sim.estimate import Estimate, estimate
from npu_model.tile import Program
from npu_model.tile.expansion import Floats
from npu_model.tuning.ranking import fields_of

# A sample runs alone, so all its reads would miss L2. With these a miss costs no more than a hit.
_NO_MISSES = {
    "memory_gb_per_s": 1e9,
    "core_memory_bytes_per_cycle": 1e9,
    "memory_request_cycles": 0,
    "memory_latency_cycles": 0,
}
_RIDGE = 0.05
# How much a field's value that has not been tried is hoped to change the time.
_SPREAD = 0.08


class Screened(NamedTuple):
    """The least time that a tiling can take, and its time if each copy of the sample ran alone."""

    floor_us: float
    serial_us: float
    sample: Estimate


class Screen:
    """Times each distinct sample once. Tilings that differ in how they deal out work share one."""

    def __init__(self, build: Callable[[Any, Chip, Any], Program], chip: Chip) -> None:
        self._build, self._chip = build, get_chip(chip, **_NO_MISSES)
        self._timed: dict[tuple[Any, Any], Estimate] = {}

    def __call__(self, sample: Sample) -> Screened:
        if (key := (sample.problem, sample.tiling)) not in self._timed:
            self._timed[key] = estimate(self._build(sample.problem, self._chip, sample.tiling))
        run = self._timed[key]
        read = sum(size for path, size in run.bytes_per_path.items() if path.startswith("GM"))
        l2_us = sample.total * read / (1e3 * self._chip["l2_gb_per_s"])
        serial_us = sample.busiest * (run.time_us - run.launch_us)
        # The next copy of the sample may hide its stalls, but not the work of its busiest pipe.
        busy_us = serial_us * max(run.pipe_load.values(), default=0)
        floor_us, serial_us = (run.launch_us + max(us, l2_us) for us in (busy_us, serial_us))
        return Screened(floor_us, serial_us, run)


class Forecast:
    """Times for screened tilings: their samples', corrected by how like tilings came out.

    The correction is a ridge regression on which value each field of a tiling has.
    """

    def __init__(self, tilings: Sequence[Any], screened: Mapping[int, Screened]) -> None:
        columns: dict[tuple[str, str], int] = {}
        own = [
            [columns.setdefault((name, repr(x)), len(columns)) for name, x in fields_of(t).items()]
            for t in tilings
        ]
        self._traits = np.zeros((len(tilings), len(columns)))
        self.floors_us, self._serial_us = np.full((2, len(tilings)), np.inf)
        for index, each in screened.items():
            self._traits[index, own[index]] = 1
            self.floors_us[index], self._serial_us[index] = each.floor_us, each.serial_us

    def times_us(self, simulated_us: Mapping[int, float]) -> tuple[Floats, Floats]:
        """Each tiling's forecast, and a hopeful one: the less like those simulated, the lower."""
        seen = list(simulated_us)
        excess = np.log(np.array(list(simulated_us.values())) / self._serial_us[seen])
        alike = self._traits @ self._traits[seen].T
        weights = alike @ np.linalg.inv(alike[seen] + _RIDGE * np.eye(len(seen)))
        doubt = np.sqrt(np.maximum(self._traits.sum(axis=1) - (weights * alike).sum(axis=1), 0))
        likely_us = self._serial_us * np.exp(weights @ excess)
        hopeful_us = likely_us * np.exp(-_SPREAD * doubt)
        return np.maximum(likely_us, self.floors_us), np.maximum(hopeful_us, self.floors_us)
