"""Fits the shipped chips to the published timings, and scores the fit on sources left out of it.

Simple rooflines are scored beside it. `--write` replaces the shipped constants with the result.
"""

import argparse
import functools
import itertools
import math
import os
from pathlib import Path

# The fit has several optima that are nearly as good, so its sums are kept the same in every run.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from scipy.optimize import minimize

import gdr_jax
from npu_model import estimate, get_chip, predict
from npu_model.chips.catalog import documented
from npu_model.files import atomic_writer
from npu_model.reports import Section, render
from npu_model.sim.timing.ranges import range_factors
from npu_model.timings.calibration import calibration_of
from npu_model.timings.measurement import chip_named
from npu_model.timings.prediction_report import errors_of
from npu_model.timings.table import read_table

ROOT = Path(__file__).parent.parent
TABLES = [ROOT / "tests/data/timings" / name for name in ("published.csv", "profiles.csv")]
SHIPPED = ROOT / "npu_model/chips/data/fitted.toml"
FAMILIES = {"A2": "910B3", "950": "950PR", "310P": "310P3"}
# The part numbers of the tables' "950PR-32" and "950PR-28".
TIMED_PARTS = ["950PR_9579", "950PR_9589"]
# Every third source in order of size. Their errors had no part in the choice of mechanisms.
SET_ASIDE = {
    *("msprof-analyze-gpt", "cann-bench-softmax", "asc-matmul"),
    *("catlass-tuning", "samples-softmax", "asc-guide"),
}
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
GROUPS = {
    "all": lambda row: True,
    "matmul": lambda row: kind(row) == "matmul",
    "elementwise and loads": lambda row: kind(row) == "elementwise",
    "softmax": lambda row: kind(row) == "softmax",
    "under 10 us": lambda row: row.time_us < 10,
    "inside a model": lambda row: row.l2 == "in_model",
    "310P": lambda row: family(row) == "310P",
    "asc-*": lambda row: row.source.startswith("asc-"),
    "set aside": lambda row: row.source in SET_ASIDE,
    "not set aside": lambda row: row.source not in SET_ASIDE,
}

chip_of = functools.cache(chip_named)


def family(row):
    return chip_of(row.chip).family


def kind(row):
    return "matmul" if "matmul" in row.op else "softmax" if row.op == "softmax" else "elementwise"


def fold_of(row):
    """The 310P has two sources, so there each kind of operator is left out in turn."""
    return row.op if family(row) == "310P" else row.source


def roofline_terms(row):
    """Microseconds at the cube's peak, and megabytes with each tensor moved once."""
    chip, shape = chip_of(row.chip), row.shape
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


def roofline(terms, start, efficiency, terabytes):
    cube, moved = np.transpose(terms)
    return start + np.maximum(cube / efficiency, moved / terabytes)


def plain_constants(row, start=1.5):
    return start, 1, 0.2048 if family(row) == "310P" else 1.6


def fitted_roofline(row, rows, cache):
    """Fitted to the row's family and kind of operator without its fold; plain if none is left."""
    if (key := (family(row), kind(row), fold_of(row))) not in cache:
        own = [r for r in rows if (family(r), kind(r)) == key[:2] and fold_of(r) != key[2]]
        terms, times = [roofline_terms(r) for r in own], [r.time_us for r in own]

        def loss(logs):
            return np.abs(np.log(roofline(terms, *np.exp(logs)) / times)).mean()

        logs, bounds = np.log(plain_constants(row)), [(-3, math.log(20)), (-4, 0), (-4, 3)]
        cache[key] = np.exp(
            minimize(loss, logs, method="Nelder-Mead", bounds=bounds).x if own else logs
        )
    return cache[key]


def rooflines(rows):
    cache = {}
    constants = {
        "1.5 us": plain_constants,
        "5 us": lambda row: plain_constants(row, 5),
        "own memory": lambda row: (1.5, 1, chip_of(row.chip)["memory_gb_per_s"] / 1e3),
        "fitted": lambda row: fitted_roofline(row, rows, cache),
    }
    return {
        f"roofline, {name}": {r.id: roofline(roofline_terms(r), *of(r)) / r.time_us for r in rows}
        for name, of in constants.items()
    }


def in_range(fits):
    """Whether each left-out row lies in a range that was made without its fold."""
    inside = {}
    for fit in fits:
        scored = list(zip(fit.rows, fit.estimates, strict=True))
        for fold in set(map(fold_of, fit.rows)):
            others = [(each, row.time_us) for row, each in scored if fold_of(row) != fold]
            chip = get_chip(fit.start, **range_factors(fit.start, *zip(*others, strict=True)))
            for row, each in (pair for pair in scored if fold_of(pair[0]) == fold):
                low, high = each.likely_range(chip)
                inside[row.id] = low <= row.time_us <= high
    return inside


def error_table(rows, methods, inside):
    lines = []
    for name, belongs in GROUPS.items():
        ids = [row.id for row in rows if belongs(row)]
        errors = (errors_of([ratios[i] for i in ids]) for ratios in methods.values())
        cells = [f"{100 * median:.1f} / {100 * high:.0f}" for median, high, _ in errors]
        lines.append((name, str(len(ids)), f"{np.mean([inside[i] for i in ids]):.0%}", *cells))
    header = ("group", "rows", "in range", *methods)
    return Section("Error in percent: median / 90th percentile", header, lines)


def misranked(rows, ratios):
    """Pairs of tilings of one problem that differ by 10% or more, and those in the wrong order."""

    def problem(row):
        work = row.shape, row.params.get("b_layout"), row.params.get("passes")
        return row.source, row.chip, row.op, row.dtype, work, row.op == "load" and row.kernel

    def is_described(row):
        return row.params.keys() - {"a_layout", "b_layout", "bias"}

    pairs = [
        (a, b)
        for a, b in itertools.permutations(rows, 2)
        if b.time_us >= 1.1 * a.time_us and problem(a) == problem(b)
        if is_described(a) or is_described(b)
    ]
    wrong = [(a.id, b.id) for a, b in pairs if ratios[a.id] * a.time_us >= ratios[b.id] * b.time_us]
    return f"{len(pairs) - len(wrong)} of {len(pairs)} pairs are ranked rightly. Wrong: {wrong}"


def fitted_values(fit):
    return {c.name: c.value for c in fit.chip.constants if c.basis == "fitted"}


def pipe_table(rows, fits):
    """Modelled over measured busy times. A measured copy pipe includes some of its waiting."""
    ratios = {}
    for row in (row for row in rows if row.pipes_us):
        chip = get_chip(chip_of(row.chip), **fitted_values(fits[family(row)]))
        (found,) = predict([row], chip=chip).rows
        group = "asc-*" if GROUPS["asc-*"](row) else f"{family(row)} {kind(row)}"
        for pipe in ("M", "V", "MTE1", "MTE2"):
            if found.pipes_us.get(pipe) and row.pipes_us[pipe] > 0.05 * row.time_us:
                ratios.setdefault((group, pipe), []).append(
                    found.pipes_us[pipe] / row.pipes_us[pipe]
                )
    lines = [
        (*key, str(len(own)), *(f"{x:.2f}" for x in np.quantile(own, [0, 0.5, 1])))
        for key, own in sorted(ratios.items())
    ]
    header = ("rows of", "pipe", "rows", "least", "median", "most")
    return Section("Pipes, fitted to all: modelled over measured", header, lines)


def delta_rule_table(chip):
    lines = []
    for sequences, heads, tokens, key_dim, value_dim, measured in DELTA_RULE:
        problem = gdr_jax.Problem((tokens,) * sequences, heads, heads, key_dim, value_dim)
        revisions = ("vector-only", "batched")
        found = [estimate(gdr_jax.build_program(problem, chip=chip, revision=r)) for r in revisions]
        held = all(each.range[0] <= 1e3 * measured <= each.range[1] for each in found)
        sizes = f"{sequences}, {heads}, {tokens}, {key_dim}, {value_dim}"
        times = (f"{each.time_us / 1e3:.2f}" for each in found)
        lines.append((sizes, f"{measured:.2f}", *times, "yes" if held else "no"))
    header = ("sequences, heads, tokens, Dk, Dv", "measured", *revisions, "in both ranges")
    return Section("The 310P's delta rule in ms, which is not fitted", header, lines)


def shipped_text(fits, rows):
    timed = sorted({chip_of(row.chip).name for row in rows}) + TIMED_PARTS
    lines = [
        "# Written by `python benchmarks/calibration.py --write`.",
        'source = "calibrate, on published timings"',
        f"timed = {timed}".replace("'", '"'),
    ]
    for name, fit in fits.items():
        lines += [f"\n[{name}]", *(f"{key} = {x}" for key, x in fitted_values(fit).items())]
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    write = parser.parse_args().write
    rows = [row for table in TABLES for row in read_table(table) if not row.op.startswith("gdr")]
    fits = {
        name: calibration_of(documented(chip), rows, fold_of=fold_of)
        for name, chip in FAMILIES.items()
    }

    def gathered(field):
        pairs = (zip(fit.rows, getattr(fit, field), strict=True) for fit in fits.values())
        return {row.id: ratio for row, ratio in itertools.chain(*pairs)}

    after = gathered("after")
    methods = {"left out": gathered("left_out"), **rooflines(rows), "fitted to all": after}
    far = {
        row.id: f"{after[row.id] - 1:+.0%}"
        for row in filter(GROUPS["asc-*"], rows)
        if abs(after[row.id] - 1) > 0.25
    }
    sections = [
        *(fit.sections(full=True)[-1] for fit in fits.values()),
        error_table(rows, methods, in_range(fits.values())),
        Section(f"Fitted to all, asc-* rows over 25%: {far}"),
        Section(f"Fitted to all, {misranked(rows, after)}"),
        pipe_table(rows, fits),
        delta_rule_table(fits["310P"].chip),
    ]
    print(render(sections))
    if write:
        with atomic_writer(SHIPPED) as file:
            file.write(shipped_text(fits, rows).encode())


if __name__ == "__main__":
    main()
