import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from npu_model import Measurement, calibrate, get_chip, predict, read_table
from npu_model.chips.catalog import documented
from npu_model.sim.timing.ranges import Modelled, range_factors
from npu_model.timings.calibration import calibration_of
from npu_model.timings.fitting import FARTHEST, fitted_names
from npu_model.timings.prediction_report import errors_of
from tests.datasets import ROOT, data_path

PUBLISHED = {row.id: row for row in read_table(data_path("timings/published.csv"))}
PROFILED = {row.id: row for row in read_table(data_path("timings/profiles.csv"))}


def timed_on(chip, rows):
    return [
        dataclasses.replace(each.row, time_us=each.time_us, pipes_us=each.pipes_us)
        for each in predict(rows, chip=chip).rows
    ]


def test_a_few_known_constants_are_recovered_from_a_few_rows():
    known = {"launch_us": 2.5, "launch_per_core_us": 0.05, "memory_share": 0.55}
    rows = [
        Measurement(op="add", dtype="f16", cores=cores, shape={"inputs": [[size], [size]]})
        for cores, size in ((1, 64), (2, 128), (16, 1024), (40, 2560), (40, 2**24), (40, 2**22))
    ]
    rows += [Measurement(op="load", dtype="f16", shape={"x": [n, 4096]}) for n in (4000, 20000)]
    found = calibration_of("910B3", timed_on(get_chip("910B3", **known), rows))
    assert errors_of(found.before)[0] > 0.2
    assert {name: found.chip[name] for name in known} == pytest.approx(known, rel=0.05)
    assert found.chip["nd2nz_request_cycles"] == get_chip("910B3")["nd2nz_request_cycles"]


@pytest.mark.slow
def test_every_fitted_constant_is_recovered_from_the_published_programs():
    start = get_chip("910B1")
    names = fitted_names(start)
    known = {
        name: start[name] * (0.8 if n % 2 or "share" in name else 1.2)
        for n, name in enumerate(names)
    }
    rows = [
        row
        for row in PUBLISHED.values()
        if row.chip in ("910B1", "A2-24", "A2-20") or row.id in ("p001", "p004", "p011", "p048")
    ]
    rows += [PROFILED[f"q{n:03}"] for n in (19, 22, 24, 62, 64, 67, 69, 77, 90, 148, 150, 153)]
    rows = [dataclasses.replace(row, chip="", source="") for row in rows]
    rows.append(
        Measurement(
            op="load", dtype="f16", shape={"x": [999, 4096]}, params={"tile": [64, 16], "passes": 9}
        )
    )
    found = calibrate(start, timed_on(get_chip(start, **known), rows))
    assert {name: found[name] for name in names} == pytest.approx(known, rel=0.05)


def launches(cores, factor=lambda n: 1, **fields):
    """Adds that are nearly all launch, timed on the shipped chip and scaled."""
    rows = [
        Measurement(op="add", dtype="f16", shape={"inputs": [[64]]}, cores=n, **fields)
        for n in cores
    ]
    rows = timed_on("910B3", rows)
    return [dataclasses.replace(row, time_us=row.time_us * factor(row.cores)) for row in rows]


def ratio_after_fitting(rows, row):
    return predict([row], chip=calibrate("910B3", rows)).rows[0].ratio


@pytest.mark.parametrize("factor", [0.5, 3])
@pytest.mark.parametrize("cores", [[2], [1, 8, 40]])
def test_a_few_rows_that_agree_move_a_chip_that_is_far_off(cores, factor):
    rows = launches(cores, lambda _: factor)
    assert ratio_after_fitting(rows, rows[-1]) == pytest.approx(1, rel=0.05)


def test_a_fit_that_does_not_carry_over_says_so():
    assert "worse than before" not in str(calibration_of("910B3", launches([1, 8], lambda _: 2)))
    assert "worse than before" in str(
        calibration_of("910B3", launches([7, 8], {7: 0.8, 8: 1.2}.get))
    )


def test_rows_of_one_program_count_as_one_in_the_fit():
    versions = [row for n in range(12) for row in launches([5], lambda _: 2, kernel=f"v{n}")]
    others = launches([2, 4, 6, 8])
    assert ratio_after_fitting(versions + others, others[1]) == pytest.approx(1, rel=0.1)


@pytest.mark.slow
def test_a_source_that_scatters_counts_for_less_than_one_that_does_not():
    steady = launches(range(3, 26, 2), source="steady")
    scattered = launches(range(2, 27), lambda n: 1.2 + 0.25 * (n % 5), source="other")
    assert ratio_after_fitting(steady + scattered, steady[4]) == pytest.approx(1, rel=0.1)
    pooled = [dataclasses.replace(row, source="") for row in steady + scattered]
    assert ratio_after_fitting(pooled, steady[4]) > 1.1


def test_each_size_of_kernel_gets_the_range_of_its_own_errors():
    estimates = [Modelled(time, 0) for time in (5, 500) for _ in range(40)]
    measured = [*5 * np.linspace(0.5, 2, 40), *500 * np.linspace(0.9, 1.1, 40)]
    chip = get_chip("310P3", **range_factors(get_chip("310P3"), estimates, measured))
    assert Modelled(1, 0).likely_range(chip) == pytest.approx((0.6, 1.9), abs=0.03)
    assert Modelled(1000, 0).likely_range(chip) == pytest.approx((912, 1088), abs=3)
    assert Modelled(1, 0.9).likely_range(chip) == (0.2, 7.5)
    assert range_factors(chip, estimates[:19], measured[:19]) == {}


def test_timings_of_scalar_bound_kernels_make_such_estimates_calibrated():
    rows = [
        Measurement(op="add", dtype="f16", shape={"inputs": [[n], [n]]}, params={"scalar_loop": 1})
        for n in range(640, 1000, 64)
    ]
    mine = calibrate("310P3", timed_on("310P3", rows))
    before, after = (predict(rows[:1], chip=chip).rows[0] for chip in ("310P3", mine))
    assert (before.caveat, after.caveat) == ("uncalibrated", "calibrated")
    assert after.range[1] < 1.1 * after.time_us


def test_rows_that_cannot_be_used_are_listed_with_their_reasons():
    untimed = dataclasses.replace(PUBLISHED["p049"], time_us=None)
    found = calibration_of(
        "910B3", [PUBLISHED[name] for name in ("p048", "p107", "p225")] + [untimed]
    )
    assert [row.id for row in found.rows] == ["p048"]
    reasons = " | ".join(reason for _, reason in found.skipped)
    assert all(words in reasons for words in ("950 family", "no program for", "no measured time"))
    with pytest.raises(ValueError, match=r"none of the 1 rows can calibrate.*950 family"):
        calibrate("910B3", [PUBLISHED["p107"]])


@pytest.mark.parametrize("name", ["910B3", "950PR", "310P3"])
def test_the_shipped_constants_are_fitted_and_near_the_documented_ones(name):
    chip, start = get_chip(name), documented(name)
    assert chip.calibrated
    assert not start.calibrated
    assert not get_chip("310P1").calibrated
    for constant in fitted_names(start):
        assert 1 / FARTHEST <= chip[constant] / start[constant] <= FARTHEST


@pytest.mark.slow
def test_the_shipped_constants_are_what_the_benchmark_fits():
    script = ROOT / "benchmarks" / "calibration.py"
    # AVX2 on every processor, since other sums can end the fit at another optimum.
    avx2 = {
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    }
    printed = subprocess.run(
        [sys.executable, script], env=os.environ | avx2, capture_output=True, text=True, check=True
    )
    for name in ("910B3", "950PR", "310P3"):
        table = printed.stdout.split(f"Constants of the {name}\n")[1].split("\n\n")[0]
        fitted = {line.split()[0]: float(line.split()[2]) for line in table.splitlines()[1:]}
        assert fitted == pytest.approx({key: get_chip(name)[key] for key in fitted}, rel=0.1)
    manual, scores = (ROOT / "docs/kernels/calibration.md").read_text().lower().replace("*", ""), {}
    for line in printed.stdout.split("90th percentile\n")[1].split("\n\n")[0].splitlines()[1:]:
        group, _, held, *cells = re.split(r"\s{2,}", line.strip())
        ours, *rooflines, _ = ([float(x) for x in cell.split("/")] for cell in cells)
        scores[group] = ours, np.min(rooflines, axis=0), float(held[:-1])
        stated = re.search(rf"\| {group.lower().rstrip('*')} \| \d+ \| ([\d.]+) / ", manual)[1]
        assert float(stated) == pytest.approx(ours[0], abs=1), "the manual is stale"
    targets = {"all": (18, 55), "matmul": (15, 45), "under 10 us": (20, 60), "310P": (20, 53)}
    for group, target in targets.items():
        ours, best_roofline, _ = scores[group]
        assert (np.round(ours) <= np.minimum(target, best_roofline)).all(), group
    assert 70 <= scores["all"][2] <= 90
    assert scores["asc-*"][0][0] < 10
    # All pairs of tilings are right. These set the library's ReLU against another kernel.
    assert "Wrong: [('q161', 'q162'), ('q164', 'q165'), ('q167', 'q168')]" in printed.stdout
    assert printed.stdout.count(" yes\n") == 6
