"""Fits a family's constants to timings.

A program's time is the longest of its paths. So each row keeps the critical paths that have been
found for it, the fit works on their tallies alone, and the rows are then timed again with the
fitted constants, until no row turns up a longer path.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import least_squares

from npu_model.chips import Chip, get_chip
from npu_model.ir.arrays import Floats
from npu_model.sim.timing.constants import places, vector_of
from npu_model.sim.timing.costs import Constants, Tally, constants_of, costs_of, total_us
from npu_model.sim.timing.features import Launch
from npu_model.timings.measurement import Measurement
from npu_model.timings.programs import Part

FITTED = (
    *("launch_us", "launch_per_core_us", "cube_launch_us"),
    *("library_per_core_us", "library_cube_us", "fetch_us", "library_matmul_factor"),
    *("model_hit_share", "model_l2_share", "model_write_back_share"),
    *("memory_share", "core_memory_bytes_per_cycle", "memory_latency_cycles"),
    *("memory_request_cycles", "l2_gb_per_s", "l2_request_cycles", "l2_dirty_share"),
    *("gm_copy_least_cycles", "gm_to_l1_latency_cycles"),
    *("nd2nz_request_cycles", "split_request_cycles", "misaligned_share", "shared_miss_share"),
    *("line_bytes_per_cycle", "mmad_latency_cycles", "register_work_share"),
)
FARTHEST = 10  # a constant stays within this factor of where it starts
# The pipes whose measured times are fitted. Those of the others include waiting.
SCORED_PIPES = ("M", "V")

# The prior's standard deviation of log(constant / start): for assumed constants, and for others.
_SPREAD = {True: 1.0, False: 0.5}
_SLACK = 1.02
# The noise estimate starts low. Otherwise the error of a poor starting chip would count as noise.
_FIRST_NOISE, _MIN_NOISE, _REFITS = 0.02, 1e-4, 6
# Of a constant's logarithm. A wide step sees past the corners where another limit takes over.
_STEP = 0.02


@dataclasses.dataclass
class TimedRow:
    """A measured row, with the critical paths that have been found for each of its parts."""

    row: Measurement
    chip: Chip
    parts: tuple[Part, ...]
    paths: dict[int, list[Tally]] = dataclasses.field(default_factory=dict)
    pipes: dict[str, Tally] = dataclasses.field(default_factory=dict)
    scalar_share: float = 0

    @property
    def measured_us(self) -> float:
        return self.row.time_us or 0.0

    def time_us(self, constants: Mapping[str, float]) -> float:
        """Times the programs with some constants replaced, and keeps their critical paths."""
        chip, total = get_chip(self.chip, **constants), 0.0
        known = len(self.parts) == 1 and "cold_code" not in self.parts[0].launch
        pipes = tuple(pipe for pipe in SCORED_PIPES if known and pipe in self.row.pipes_us)
        for number, part in enumerate(self.parts):
            run, now = part.run(chip, pipes), constants_of(chip)
            # A path through shortened loops was extrapolated under the constants of its own run.
            # Drop any that now claims to be longer than the true time, and the new one's equal.
            self.paths[number] = [run.path] + [
                path
                for path in self.paths.get(number, ())
                if path.time_us(now) <= _SLACK * run.time_us and not _is_alike(path, run.path)
            ]
            self.pipes = {p: tally for p in pipes if (tally := run.at_work(p)).counts.any()}
            total, self.scalar_share = total + part.weight * run.time_us, run.scalar_share
        return total


def _is_alike(a: Tally, b: Tally) -> bool:
    return np.array_equal(a.classes, b.classes) and np.allclose(a.counts, b.counts, rtol=1e-3)


class Surrogate:
    """The cases' times from their known paths, as a quick function of some constants."""

    def __init__(self, cases: Sequence[TimedRow], names: Sequence[str]) -> None:
        self._at = [places()[name] for name in names]
        self._vectors, chip = np.unique(
            [vector_of(case.chip) for case in cases], axis=0, return_inverse=True
        )
        # A target is a case's time, or that of one of its pipes: a weighted sum of longest paths.
        targets = [
            (
                n,
                case.measured_us,
                [(part.weight, case.paths[i]) for i, part in enumerate(case.parts)],
            )
            for n, case in enumerate(cases)
        ]
        targets += [
            (n, case.row.pipes_us[pipe], [(1, [tally])])
            for n, case in enumerate(cases)
            for pipe, tally in case.pipes.items()
            if case.row.pipes_us[pipe] > 0
        ]
        self.case = np.array([n for n, _, _ in targets])
        self.measured = np.array([time for _, time, _ in targets], np.float64)
        terms = [(n, *term) for n, *_, own in targets for term in own]
        self._first_term = _starts([len(own) for *_, own in targets])
        self._weight = np.array([weight for _, weight, _ in terms], np.float64)
        self._first_tally = _starts([len(paths) for *_, paths in terms])
        tallies = [tally for *_, paths in terms for tally in paths]
        self._start = self._vectors.shape[1] * chip[[n for n, _, paths in terms for _ in paths]]
        self._launch = Launch._make(np.array([tally.launch for tally in tallies], np.float64).T)
        # Each class of call is priced once for each chip, however many paths hold it.
        owner = np.repeat(np.arange(len(tallies)), [len(tally.counts) for tally in tallies])
        classes = np.concatenate([tally.classes for tally in tallies])
        self._classes, which = np.unique(
            np.column_stack([classes, self._start[owner]]), axis=0, return_inverse=True
        )
        self._counts = [
            sparse.csr_array((count, (owner, which)), (len(tallies), len(self._classes)))
            for count in np.concatenate([tally.counts for tally in tallies]).T
        ]

    def times(self, values: Floats) -> Floats:
        """[settings, targets], from the constants as [settings, names]."""
        vectors = np.repeat(self._vectors[None], len(values), axis=0)
        vectors[..., self._at] = values[:, None]
        constants = Constants(np, vectors.reshape(len(values), -1), self._start)
        of_class = constants._replace(start=self._classes[:, -1].astype(np.int64))
        costs = costs_of(self._classes[:, :-1], of_class)
        cycles = sum(counts @ cost.T for counts, cost in zip(self._counts, costs, strict=True))
        paths = total_us(np.transpose(cycles), self._launch, constants)
        longest = np.maximum.reduceat(paths, self._first_tally, axis=1)
        times: Floats = np.add.reduceat(longest * self._weight, self._first_term, axis=1)
        return times


def _starts(lengths: Sequence[int]) -> Sequence[int]:
    starts: list[int] = np.cumsum([0, *lengths[:-1]]).tolist()
    return starts


def fitted_names(chip: Chip) -> list[str]:
    # The 310P's kernels make many small vector calls, whose issue then sets their time.
    names = (*FITTED, "count_form_issue_cycles") if chip.unified else FITTED
    # The 950's only two timings of readers that share uncached lines disagree by a factor of two.
    unknown = "line_bytes_per_cycle" if chip.family == "950" else ""
    return [name for name in names if name in chip and chip[name] > 0 and name != unknown]


def fit(cases: Sequence[TimedRow], start: Chip) -> dict[str, float]:
    """The constants near those of `start` with the least relative error on the known paths."""
    names = fitted_names(start)
    prior = np.array([start[name] for name in names], np.float64)
    if not cases:
        return dict(zip(names, prior.tolist(), strict=True))
    basis = {constant.name: constant.basis for constant in start.constants}
    spread = np.array([_SPREAD[basis[name] == "assumed"] for name in names])
    surrogate, reach = Surrogate(cases, names), np.full(len(names), np.log(FARTHEST))
    most = np.array([1 if name.endswith("_share") else np.inf for name in names])
    highest = np.clip(np.log(most / prior), 1e-9, reach)

    def errors(shifts: Floats) -> Floats:
        return surrogate.times(prior * np.exp(shifts)) / surrogate.measured - 1

    # The noise is estimated for each source, apart for its total times and its pipes' times.
    kind = [(cases[c].row.source, n < len(cases)) for n, c in enumerate(surrogate.case)]
    # A source's rows with one modelled time, such as five versions of a kernel, count as one.
    alike = list(zip(kind, surrogate.times(prior[None])[0].round(9), strict=True))
    weight = 1 / _sum_by(alike, np.ones(len(kind)))
    # Rows of one source share much of their error, so n of them count as the root of n.
    weight /= np.sqrt(_sum_by(kind, weight))

    def residuals(shift: Floats, noise: Floats) -> Floats:
        # The squares of these are absolute errors, smoothed near 0, so outliers cannot dominate.
        (error,) = errors(shift[None])
        absolute = error / (error**2 + (noise / 3) ** 2) ** 0.25
        return np.concatenate([absolute * np.sqrt(2 * weight / noise), shift / spread])

    def slopes(shift: Floats, noise: Floats) -> Floats:
        steps = np.eye(len(names)) * _STEP
        every = errors(shift + np.concatenate([0 * steps[:1], steps, -steps]))
        squared, (above, below) = every[0] ** 2, np.split(every[1:], 2)
        smooth = squared + (noise / 3) ** 2
        scale = (smooth - squared / 2) / smooth**1.25 * np.sqrt(2 * weight / noise)
        return np.concatenate([((above - below) / (2 * _STEP) * scale).T, np.diag(1 / spread)])

    # The better the model fits, the less the starting values count.
    shift, noise = np.zeros(len(names)), np.full(len(kind), _FIRST_NOISE)
    for _ in range(_REFITS):
        shift = least_squares(
            residuals, shift, slopes, bounds=(-reach, highest), args=(noise,), ftol=1e-4
        ).x
        before, noise = noise, _scatter(np.abs(errors(shift[None])[0]), kind)
        if np.allclose(noise, before, rtol=0.2, atol=0):
            break
    # The last bits vary with BLAS, and would choose among equally long paths in the next round.
    values = np.minimum(prior * np.exp(shift), most)
    return {name: float(f"{value:.4g}") for name, value in zip(names, values, strict=True)}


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
