"""Fits a family's constants to timings.

A program's time is the longest of its paths. So each row keeps the critical paths that have been
found for it, the fit works on their tallies alone, and the rows are then timed again with the
fitted constants, until no row turns up a longer path.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from npu_model.chips import Chip, get_chip
from npu_model.ir.arrays import Floats
from npu_model.sim.timing.constants import places, vector_of
from npu_model.sim.timing.costs import Constants, Tally, launch_us, priced
from npu_model.sim.timing.features import Launch
from npu_model.sim.timing.run import Run
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement
from npu_model.timings.programs import launched_cores

FITTED = (
    *("launch_us", "launch_per_core_us", "cube_launch_us", "fetch_us"),
    *("memory_share", "core_memory_bytes_per_cycle", "memory_latency_cycles"),
    *("memory_request_cycles", "l2_gb_per_s", "l2_request_cycles", "l2_dirty_share"),
    *("gm_copy_least_cycles", "gm_to_l1_latency_cycles", "nd2nz_request_cycles"),
    *("misaligned_share", "line_bytes_per_cycle", "mmad_latency_cycles", "register_work_share"),
)
FARTHEST = 10  # a constant stays within this factor of where it starts
# The pipes whose measured times are fitted. Those of the others include waiting.
SCORED_PIPES = ("M", "V")

# The prior's standard deviation of log(constant / start): for assumed constants, and for others.
_SPREAD = {True: 1.0, False: 0.5}
# Rows of one source share much of their error, so this many count as one independent sample.
_ROWS_PER_SAMPLE = 3
_SLACK = 1.02
# The noise estimate starts low. Otherwise the error of a poor starting chip would count as noise.
_FIRST_NOISE, _MIN_NOISE, _REFITS = 0.02, 1e-4, 6


@dataclasses.dataclass
class TimedRow:
    """A measured row, with what timing its program has shown so far."""

    row: Measurement
    chip: Chip
    program: Program
    paths: list[Tally] = dataclasses.field(default_factory=list)
    pipes: dict[str, Tally] = dataclasses.field(default_factory=dict)
    launch_share: float = 0

    @property
    def measured_us(self) -> float:
        return self.row.time_us or 0.0

    def time_us(self, constants: Mapping[str, float]) -> float:
        """Times the program with some constants replaced, and keeps its critical path."""
        described = [pipe for pipe in SCORED_PIPES if self.row.params and pipe in self.row.pipes_us]
        chip, launched = get_chip(self.chip, **constants), launched_cores(self.row, self.chip)
        run = Run(self.program, chip, pipes=tuple(described), launched=launched)
        # A path through shortened loops was extrapolated under the constants of its own run. Drop
        # any that now claims to be longer than the true time.
        now = Constants(np, vector_of(run.chip))
        self.paths = [path for path in self.paths if path.time_us(now) <= _SLACK * run.time_us]
        self.paths.append(run.path)
        self.launch_share = run.launch_us / run.time_us
        self.pipes = {
            pipe: tally for pipe in described if (tally := run.at_work(pipe)).counts.any()
        }
        return run.time_us


class Surrogate:
    """The cases' times from their known paths, as a quick function of some constants."""

    def __init__(self, cases: Sequence[TimedRow], names: Sequence[str]) -> None:
        self._at = [places()[name] for name in names]
        self._vectors = np.array([vector_of(case.chip) for case in cases])
        # A target is a case's time, or that of one of its pipes.
        targets = [(n, case.paths, case.measured_us) for n, case in enumerate(cases)]
        targets += [
            (n, [tally], case.row.pipes_us[pipe])
            for n, case in enumerate(cases)
            for pipe, tally in case.pipes.items()
            if case.row.pipes_us[pipe] > 0
        ]
        self.case = np.array([n for n, _, _ in targets])
        self.measured = np.array([time for _, _, time in targets], np.float64)
        tallies = [tally for _, own, _ in targets for tally in own]
        self._target = np.repeat(np.arange(len(targets)), [len(own) for _, own, _ in targets])
        self._tally = np.repeat(np.arange(len(tallies)), [len(t.counts) for t in tallies])
        self._classes = np.concatenate([tally.classes for tally in tallies])
        self._counts = np.concatenate([tally.counts for tally in tallies])
        self._launch = Launch._make(np.array([tally.launch for tally in tallies], np.float64).T)

    def times(self, values: Floats) -> Floats:
        self._vectors[:, self._at] = values
        start = self.case[self._target] * self._vectors.shape[1]
        by_tally = Constants(np, self._vectors.ravel(), start)
        cycles = priced(self._classes, self._counts, by_tally._replace(start=start[self._tally]))
        total = np.bincount(self._tally, cycles, len(start)) / by_tally.named("clock_mhz")
        longest = np.zeros(len(self.case))
        np.maximum.at(longest, self._target, total + launch_us(self._launch, by_tally))
        return longest


def fitted_names(chip: Chip) -> list[str]:
    # The 310P's kernels make many small vector calls, whose issue then sets their time.
    names = (*FITTED, "count_form_issue_cycles") if chip.unified else FITTED
    return [name for name in names if name in chip and chip[name] > 0]


def fit(cases: Sequence[TimedRow], start: Chip) -> dict[str, float]:
    """The constants near those of `start` with the least absolute log error on the known paths."""
    names = fitted_names(start)
    prior = np.array([start[name] for name in names], np.float64)
    if not cases:
        return dict(zip(names, prior.tolist(), strict=True))
    basis = {constant.name: constant.basis for constant in start.constants}
    spread = np.array([_SPREAD[basis[name] == "assumed"] for name in names])
    surrogate, reach = Surrogate(cases, names), np.full(len(names), np.log(FARTHEST))
    most = np.array([1 if name.endswith("_share") else np.inf for name in names])
    highest = np.clip(np.log(most / prior), 1e-9, reach)

    def errors(shift: Floats) -> Floats:
        return np.log(surrogate.times(prior * np.exp(shift)) / surrogate.measured)

    # The noise is estimated for each source, apart for its total times and its pipes' times.
    kind = [(cases[c].row.source, n < len(cases)) for n, c in enumerate(surrogate.case)]
    # A source's rows with one modelled time, such as five versions of a kernel, count as one.
    alike = list(zip(kind, surrogate.times(prior).round(9), strict=True))
    weight = 1 / (_ROWS_PER_SAMPLE * _sum_by(alike, np.ones(len(kind))))

    def residuals(shift: Floats, noise: Floats) -> Floats:
        # The squares of these are absolute errors, smoothed near 0, so outliers cannot dominate.
        error = errors(shift)
        absolute = error / (error**2 + (noise / 3) ** 2) ** 0.25
        return np.concatenate([absolute * np.sqrt(2 * weight / noise), shift / spread])

    # The better the model fits, the less the starting values count.
    shift, noise = np.zeros(len(names)), np.full(len(kind), _FIRST_NOISE)
    for _ in range(_REFITS):
        shift = least_squares(
            residuals, shift, bounds=(-reach, highest), args=(noise,), ftol=1e-5
        ).x
        before, noise = noise, _scatter(np.abs(errors(shift)), kind)
        if np.allclose(noise, before, rtol=0.2, atol=0):
            break
    return dict(zip(names, np.minimum(prior * np.exp(shift), most).tolist(), strict=True))


def _scatter(errors: Floats, kind: Sequence[Hashable]) -> Floats:
    """Each kind's mean error, pulled towards the overall mean by adding one average row."""
    total, rows = _sum_by(kind, errors), _sum_by(kind, np.ones(len(kind)))
    scatter: Floats = np.maximum((total + errors.mean()) / (rows + 1), _MIN_NOISE)
    return scatter


def _sum_by(keys: Sequence[Hashable], values: Floats) -> Floats:
    """For each value, the sum of those with the same key."""
    numbers: dict[Hashable, int] = {}
    group = [numbers.setdefault(key, len(numbers)) for key in keys]
    return np.bincount(group, values)[group].astype(np.float64)
