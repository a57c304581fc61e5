"""Fits the shipped chips to the published timings, and scores the fit on sources left out of it.

Two rooflines are scored beside it. `--write` replaces the shipped constants with the result.
"""

import argparse
import itertools
import math
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import gdr_jax
from npu_model import estimate, predict
from npu_model.chips.catalog import documented
from npu_model.files import atomic_writer
from npu_model.reports import Section, render
from npu_model.sim.timing.ranges import likely_range, range_factors
from npu_model.timings.calibration import calibration_of
from npu_model.timings.fitting import SCORED_PIPES
from npu_model.timings.measurement import chip_named
from npu_model.timings.prediction import errors_of
from npu_model.timings.table import read_table

ROOT = Path(__file__).parent.parent
TABLE = ROOT / "tests/data/timings/published.csv"
SHIPPED = ROOT / "npu_model/chips/data/fitted.toml"
FITTED_FAMILIES = {"A2": "910B3", "950": "950PR"}
BYTES = {"f16": 2, "bf16": 2, "f32": 4, "hf32": 4}
# From the vendor's test of its 310P kernel: sequences, heads, tokens, Dk, Dv, and host ms.
DELTA_RULE = [
    (1, 8, 64, 64, 64, 1.242),
    (1, 16, 128, 128, 128, 7.241),
    (1, 1, 128, 128, 256, 3.616),
    (2, 8, 512, 128, 128, 25.145),
    (1, 16, 1024, 128, 128, 49.211),
    (1, 16, 2048, 128, 128, 97.188),
]


def kind(row):
    return "matmul" if "matmul" in row.op else "softmax" if row.op == "softmax" else "elementwise"


def roofline_terms(row):
    """Microseconds at the cube's peak, and megabytes with each tensor moved once."""
    chip, shape = chip_named(row.chip), row.shape
    size, out_size = BYTES[row.dtype], BYTES[row.out_dtype or row.dtype]
    if kind(row) == "matmul":
        m, k, n, batch = shape["m"], shape["k"], shape["n"], shape.get("b", 1)
        peak = min(row.cores or 99, chip.cube_cores) * 8192 * chip.clock_mhz
        slower = {"hf32": 2, "f32": 4}.get(row.dtype, 1)
        moved = batch * ((m + n) * k * size + m * n * out_size)
        return 2 * batch * m * k * n * slower / peak, moved / 1e6
    if row.op == "load":
        readers = row.cores if "every_core_reads_all" in row.params else 1
        return 0, math.prod(shape["x"]) * size * row.params.get("passes", 1) * readers / 1e6
    inputs, out = shape.get("inputs", [shape.get("x")]), shape.get("out", shape.get("x"))
    return 0, (sum(map(math.prod, inputs)) * size + math.prod(out) * out_size) / 1e6


def roofline(rows, start, efficiency, terabytes):
    cube, moved = np.array([roofline_terms(row) for row in rows]).T
    return (start + np.maximum(cube / efficiency, moved / terabytes)) / [r.time_us for r in rows]


def plain_constants(row):
    return 5, 1, 0.2048 if chip_named(row.chip).family == "310P" else 1.6


def fitted_roofline(row, rows, cache, *, leave_out):
    """Constants for each family and kind of operator, or the plain ones where no row is left."""
    key = chip_named(row.chip).family, kind(row), leave_out and row.source
    if key not in cache:
        own = [
            r
            for r in rows
            if (chip_named(r.chip).family, kind(r)) == key[:2] and r.source != key[2]
        ]

        def loss(logs):
            return np.abs(np.log(roofline(own, *np.exp(logs)))).mean()

        logs, bounds = np.log(plain_constants(row)), [(-3, math.log(20)), (-4, 0), (-4, 3)]
        cache[key] = np.exp(
            minimize(loss, logs, method="Nelder-Mead", bounds=bounds).x if own else logs
        )
    return roofline([row], *cache[key])[0]


def error_table(rows, methods):
    groups = {"all": rows} | {
        k: [r for r in rows if kind(r) == k] for k in dict.fromkeys(map(kind, rows))
    }
    groups["asc-*"] = [row for row in rows if row.source.startswith("asc-")]

    def cell(ratios, own):
        return "{:.1%} / {:.0%} / {:.0%}".format(*errors_of([ratios[row.id] for row in own]))

    lines = [
        (name, *(cell(ratios, own) for own in groups.values())) for name, ratios in methods.items()
    ]
    header = ("", *(f"{name} ({len(own)})" for name, own in groups.items()))
    return Section("Error: median / 90th percentile / worst", header, lines)


def coverage(fits, *, nested):
    """The share of left-out rows in their range. Nested, a row's source has no say in that."""
    inside = []
    for fit in fits:
        scored = list(zip(fit.rows, fit.left_out, fit.launch_shares, strict=True))
        for row, ratio, share in scored:
            others = [x[1:] for x in scored if not nested or x[0].source != row.source]
            chip = fit.chip.with_fitted(range_factors(*zip(*others, strict=True)), "this run")
            low, high = likely_range(chip, 1, share)
            inside.append(low <= 1 / ratio <= high)
    return np.mean(inside)


def misranked(rows, ratios):
    """Pairs of tilings of one problem that differ by 10% or more, and those in the wrong order."""

    def problem(row):
        work = row.shape, row.params.get("b_layout"), row.params.get("passes")
        return row.source, row.chip, row.op, row.dtype, work, row.op == "load" and row.kernel

    pairs = [
        (a, b)
        for a, b in itertools.permutations(rows, 2)
        if problem(a) == problem(b) and b.time_us >= 1.1 * a.time_us and (a.params or b.params)
    ]
    wrong = [(a.id, b.id) for a, b in pairs if ratios[a.id] * a.time_us >= ratios[b.id] * b.time_us]
    return f"{len(pairs) - len(wrong)} of {len(pairs)} pairs are ranked rightly. Wrong: {wrong}"


def pipe_errors(rows, chips):
    described = [row for row in rows if row.source.startswith("asc-") and row.pipes_us]
    errors = {}
    for row in described:
        named = chip_named(row.chip)
        fitted = {c.name: c.value for c in chips[named.family].constants if c.basis == "fitted"}
        (found,) = predict([row], chip=named.with_fitted(fitted, "this run")).rows
        for pipe in SCORED_PIPES:
            if found.pipes_us.get(pipe):
                errors[f"{row.id} {pipe}"] = found.pipes_us[pipe] / row.pipes_us[pipe]
    beyond = {name: f"{ratio - 1:+.0%}" for name, ratio in errors.items() if abs(ratio - 1) > 0.15}
    median, _, worst = errors_of(list(errors.values()))
    return (
        f"{len(errors)} M and V pipes: median {median:.1%}, worst {worst:.0%}; over 15%: {beyond}"
    )


def delta_rule_table():
    lines = []
    for sequences, heads, tokens, key_dim, value_dim, measured in DELTA_RULE:
        problem = gdr_jax.Problem((tokens,) * sequences, heads, heads, key_dim, value_dim)
        programs = (
            gdr_jax.build_program(problem, chip="310P3", revision=r)
            for r in ("vector-only", "batched")
        )
        times = (f"{estimate(program).time_us / 1e3:.2f}" for program in programs)
        lines.append(
            (f"{sequences}, {heads}, {tokens}, {key_dim}, {value_dim}", f"{measured:.2f}", *times)
        )
    header = ("sequences, heads, tokens, Dk, Dv", "measured", "vector-only", "batched")
    return Section("The 310P's delta rule in ms, unfitted", header, lines)


def shipped_text(fits):
    lines = [
        "# Written by `python benchmarks/calibration.py --write`.",
        'source = "calibrate, on published timings"',
    ]
    for family, fit in fits.items():
        fitted = (f"{c.name} = {c.value}" for c in fit.chip.constants if c.basis == "fitted")
        lines += [f"\n[{family}]", *fitted]
    pooled = [x for fit in fits.values() for x in zip(fit.left_out, fit.launch_shares, strict=True)]
    lines += ["\n# Not calibrated: it takes the range of all the others.", "[310P]"]
    ranges = range_factors(*zip(*pooled, strict=True))
    return "\n".join([*lines, *(f"{name} = {value:.4g}" for name, value in ranges.items()), ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    write = parser.parse_args().write
    rows = [row for row in read_table(TABLE) if not row.op.startswith("gdr")]
    fits = {
        family: calibration_of(documented(name), rows) for family, name in FITTED_FAMILIES.items()
    }
    chips = {family: fit.chip for family, fit in fits.items()} | {"310P": documented("310P3")}
    unfitted = {
        each.row.id: each.ratio
        for each in predict(
            [row for row in rows if row.chip.startswith("310P")], chip=chips["310P"]
        ).rows
    }

    def gathered(field):
        pairs = (zip(fit.rows, getattr(fit, field), strict=True) for fit in fits.values())
        return unfitted | {row.id: ratio for row, ratio in itertools.chain(*pairs)}

    left_out, cache = gathered("left_out"), {}
    methods = {
        "this model, source left out": left_out,
        "fitted roofline, source left out": {
            r.id: fitted_roofline(r, rows, cache, leave_out=True) for r in rows
        },
        "plain roofline": {row.id: roofline([row], *plain_constants(row))[0] for row in rows},
        "this model, before fitting": gathered("before"),
        "this model, fitted to all": gathered("after"),
        "fitted roofline, fitted to all": {
            r.id: fitted_roofline(r, rows, cache, leave_out=False) for r in rows
        },
    }
    after = methods["this model, fitted to all"]
    far = {
        r.id: f"{after[r.id] - 1:+.0%}"
        for r in rows
        if r.source.startswith("asc-") and abs(after[r.id] - 1) > 0.25
    }
    sections = [
        *(fit.sections()[0] for fit in fits.values()),
        error_table(rows, methods),
        Section(
            f"The ranges hold {coverage(fits.values(), nested=False):.0%} of left-out rows; ranges "
            f"made without a row's source hold {coverage(fits.values(), nested=True):.0%}."
        ),
        Section(f"Fitted to all, asc-* rows over 25%: {far}"),
        Section(pipe_errors(rows, chips)),
        Section(misranked(rows, after)),
        delta_rule_table(),
    ]
    print(render(sections))
    if write:
        with atomic_writer(SHIPPED) as file:
            file.write(shipped_text(fits).encode())


if __name__ == "__main__":
    main()
