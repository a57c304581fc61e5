"""The search for the best tilings: it simulates a small space whole, and a large one best first.

A large space takes two steps. Screening times a small sample of each tiling's work, which gives a
lower bound and a first guess. Then whole programs are simulated, the most promising first. In both
steps a regression forecasts the tilings that have not been timed from those that have.

The budgets count work, not seconds, so that every machine gives the same ranking. The unit is one
row of an instruction table, which takes about 2 microseconds to expand and time.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_model.chips import Chip
from npu_model.compare.metrics import Floats
from npu_model.ir.tree import Call, rewritten
from npu_model.kernel import Kernel, Misfit, Sample, version_of
from npu_model.progress import progress_bar, track
from npu_model.sim.timing.estimate import Estimate, estimate
from npu_model.tile import Program
from npu_model.tuning.ranking import Candidate, fields_of

SCREENING_WORK, SIMULATION_WORK = 1_100_000, 2_400_000
_WORK_OF_A_PROGRAM, _WORK_OF_A_RECORDED_CALL = 8000, 45
# The gain that the search hopes for from a field's untried value: in screening, and in simulation.
_SAMPLE_SPREAD, _SPREAD = 0.2, 0.08
# A tiling's forecast is raised by this share if simulating it would take the whole budget.
_COST_PENALTY = 0.1
# A forecast ranks above a simulated time only if it is ahead by this much.
_CLEAR_GAIN = 0.03

_RIDGE = 0.05
_FAR = 100.0


class Search:
    """The state of a search. Its dicts are keyed by a tiling's index in `tilings`."""

    def __init__(
        self, kernel: Kernel, problem: Any, chip: Chip, variant: str | None, tilings: Sequence[Any]
    ) -> None:
        self._kernel, self._problem, self._chip, self._tilings = kernel, problem, chip, tilings
        self._options = version_of(kernel, variant).program
        self._work: dict[int, float] = {}  # of each tiling that was simulated
        self._waiting = np.ones(len(tilings), bool)  # neither simulated nor refused
        self._sample_runs: dict[int, Estimate] = {}
        self.found: dict[int, Candidate] = {}
        self.misfits: list[Misfit] = []

    def simulate(self, index: int, *, strict: bool = False) -> None:
        tiling, self._waiting[index] = self._tilings[index], False
        try:
            run = estimate(self._build(self._problem, tiling))
        except ValueError as error:
            if strict:
                raise
            self._refuse(index, error)
        else:
            self._work[index] = _work_of(run)
            self.found[index] = Candidate(tiling, run.time_us, *_pipe_and_buffers(run), run)

    def simulate_all(self) -> None:
        for index in track(range(len(self.found), len(self._tilings)), "Simulating tilings"):
            self.simulate(index)

    def best_first(self, top: int, effort: float) -> None:
        """Simulates the likeliest tiling that could still reach the `top`, again and again."""
        floors_us, priors_us = self._screen(self._samples(), effort * SCREENING_WORK)
        forecast, budget = Forecast(self._tilings), effort * SIMULATION_WORK
        with progress_bar("Simulating the best", 1) as advance:
            while True:
                simulated_us = {index: found.time_us for index, found in self.found.items()}
                times_us, uncertainty = forecast.of(simulated_us, priors_us)
                best_us = sorted(simulated_us.values())
                in_contention = self._waiting & (floors_us < (best_us[top - 1 :] or [math.inf])[0])
                if not in_contention.any() or (best_us and sum(self._work.values()) >= budget):
                    break
                work, _ = forecast.of(self._work, np.ones(len(times_us)))
                optimistic_us = np.maximum(times_us * np.exp(-_SPREAD * uncertainty), floors_us)
                index = _argmin(optimistic_us * (1 + _COST_PENALTY * work / budget), in_contention)
                self.simulate(index)
                advance(self._work.get(index, 0) / min(budget, 1e9))
        for index in np.flatnonzero(self._waiting).tolist():
            time_us = _ranked_time(max(times_us[index], floors_us[index]), best_us)
            traits = _pipe_and_buffers(self._sample_runs.get(index))
            self.found[index] = Candidate(self._tilings[index], time_us, *traits)

    def _samples(self) -> dict[int, Sample]:
        assert self._kernel.sample is not None
        samples = {}
        for index, tiling in enumerate(track(self._tilings, "Listing tilings")):
            try:
                samples[index] = Sample(*self._kernel.sample(self._problem, self._chip, tiling))
            except ValueError as error:
                self._refuse(index, error)
        return samples

    def _screen(self, samples: dict[int, Sample], budget: float) -> tuple[Floats, Floats]:
        """Each tiling's lower bound and likely time. The bound is 0 if the budget ran out first."""
        floors_us, shares = np.zeros(len(self._tilings)), np.ones(len(self._tilings))
        sharing: dict[tuple[Any, Any], list[int]] = {}
        for index, sample in samples.items():
            sharing.setdefault(sample[:2], []).append(index)
            shares[index] = sample.busiest / sample.total if sample.total else 1
        waiting = np.isin(np.arange(len(shares)), list(samples))
        listed = (samples[i].tiling if i in samples else x for i, x in enumerate(self._tilings))
        forecast, spent = Forecast(list(listed)), 0.0
        known_us: dict[int, float] = {}  # one tiling for each sample
        serial_us: dict[int, float] = {}
        with progress_bar("Screening tilings", 1) as advance:
            while waiting.any() and (spent < budget or not known_us):
                times_us, uncertainty = forecast.of(known_us, shares)
                chosen = _argmin(times_us * np.exp(-_SAMPLE_SPREAD * uncertainty), waiting)
                waiting[alike := sharing[samples[chosen][:2]]] = False
                try:
                    run = estimate(with_inputs_in_l2(self._build(*samples[chosen][:2])))
                except ValueError as error:
                    for index in alike:
                        self._refuse(index, error)
                    continue
                for index in alike:
                    floors_us[index], serial_us[index] = screened(samples[index], run)
                    self._sample_runs[index] = run
                known_us[chosen], spent = serial_us[chosen], spent + _work_of(run)
                advance(max(_work_of(run) / budget, 1 / len(sharing)))
        times_us, _ = forecast.of(known_us, shares)
        times_us[list(serial_us)] = list(serial_us.values())
        return floors_us, times_us

    def _refuse(self, index: int, error: ValueError) -> None:
        self._waiting[index] = False
        self.misfits.append(Misfit(fields_of(self._tilings[index]), str(error)))

    def _build(self, problem: Any, tiling: Any) -> Program:
        return self._kernel.build_program(problem, chip=self._chip, tiling=tiling, **self._options)


def _work_of(run: Estimate) -> float:
    recording = run.program.recording
    return (
        _WORK_OF_A_PROGRAM
        + _WORK_OF_A_RECORDED_CALL * len(recording.calls)
        + recording.expanded_rows
    )


def _argmin(scores: Floats, among: NDArray[np.bool_]) -> int:
    """The index of the first lowest score, rounded so that machines agree on what is a tie."""
    return int(np.where(among, np.log(scores).round(9), np.inf).argmin())


def _ranked_time(forecast_us: float, simulated_us: Sequence[float]) -> float:
    """A forecast, raised to rank after the best simulated time and any not clearly slower."""
    near_us = (us for us in simulated_us if us * (1 - _CLEAR_GAIN) <= forecast_us)
    return max(float(forecast_us), math.nextafter(max(near_us, default=simulated_us[0]), math.inf))


def _pipe_and_buffers(run: Estimate | None) -> tuple[str | None, dict[str, tuple[int, int]]]:
    return (None, {}) if run is None else (run.limiting_pipe, dict(run.buffer_use))


class Screened(NamedTuple):
    """The least time that a tiling can take, and its time if each copy of the sample ran alone."""

    floor_us: float
    serial_us: float


def screened(sample: Sample, run: Estimate) -> Screened:
    """Scales the run of a sample up to the whole problem."""
    read = sum(size for path, size in run.bytes_per_path.items() if path.startswith("GM"))
    l2_us = sample.total * read / (1e3 * run.chip["l2_gb_per_s"])
    serial_us = sample.busiest * (run.time_us - run.launch_us)
    # The next copy of the sample may hide its stalls, but not the work of its busiest pipe.
    busy_us = serial_us * max(run.pipe_load.values(), default=0)
    return Screened(*(run.launch_us + max(us, l2_us) for us in (busy_us, serial_us)))


def with_inputs_in_l2(program: Program) -> Program:
    """Marks the inputs as warm. In the whole problem, other cores would have fetched them."""
    old = program.recording
    new = {b: dataclasses.replace(b, l2="warm") if b.role == "input" else b for b in old.buffers}

    def on_new_buffers(call: Call) -> list[Call]:
        operands = (o._replace(buffer=new.get(o.buffer, o.buffer)) for o in call.op.operands)
        return [call.changed(operands=tuple(operands))]

    streams = rewritten(old.streams, on_new_buffers)
    return Program(dataclasses.replace(old, buffers=tuple(new.values()), streams=streams))


class Forecast:
    """Forecasts a figure for all tilings from a few, by kernel ridge regression on logarithms.

    Two tilings are similar if the values of their fields are close.
    """

    def __init__(self, tilings: Sequence[Any]) -> None:
        fields = [fields_of(tiling) for tiling in tilings]
        names = dict.fromkeys(name for own in fields for name in own)
        columns = [_coordinates([own.get(name) for own in fields]) for name in names]
        self._coordinates = np.array(columns).reshape(len(names), len(tilings))
        self._similarity: dict[int, Floats] = {}

    def of(self, known: Mapping[int, float], priors: Floats) -> tuple[Floats, Floats]:
        """Each tiling's prior, corrected by what is known of similar ones, and its uncertainty.

        The uncertainty is about the square root of the number of its fields with an untried value.
        """
        seen = list(known)
        if not seen:
            return priors, np.zeros(len(priors))
        excess = np.log(np.array(list(known.values())) / priors[seen])
        alike = np.stack([self._similarity_to(index) for index in seen], axis=1)
        weights = alike @ np.linalg.inv(alike[seen] + _RIDGE * np.eye(len(seen)))
        uncertainty = np.sqrt(np.maximum(len(self._coordinates) - (weights * alike).sum(axis=1), 0))
        return priors * np.exp(excess.mean() + weights @ (excess - excess.mean())), uncertainty

    def _similarity_to(self, index: int) -> Floats:
        if index not in self._similarity:
            apart = np.abs(self._coordinates - self._coordinates[:, [index]])
            self._similarity[index] = np.exp(-apart).sum(axis=0)
        return self._similarity[index]


def _coordinates(values: Sequence[Any]) -> Floats:
    """One field's values on a line: sizes by their logarithms, and anything else far apart."""
    if all(isinstance(x, int | float | np.integer) and x > 0 for x in values):
        return np.log2(np.array(values, np.float64))
    ranks: dict[str, int] = {}
    return np.array([_FAR * ranks.setdefault(repr(x), len(ranks)) for x in values])
