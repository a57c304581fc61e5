"""How often `diagnose` is right about plain functions, for which it has no list of faults."""

import argparse
import collections
import functools

import ml_dtypes
import numpy as np
from diagnosis_kernels import DEVELOPED_ON, HELD_OUT, Build
from timing import print_table

from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.progress import track

FP16, BF16, FP32 = np.float16, ml_dtypes.bfloat16, np.float32
# The type of the inputs and outputs, and the type that the function computes in.
TYPES = {
    "fp32": (FP32, FP32),
    "fp16, fp32 inside": (FP16, FP32),
    "bf16, fp32 inside": (BF16, FP32),
    "fp16": (FP16, FP16),
    "bf16": (BF16, BF16),
}
VARIANTS = ("serial sums", "reversed sums", "sums in lanes", "reciprocal", "exp an ulp up")
VARIANTS += ("plain", "exp by exp2")
# A bug counts if it changes the result by this many times a correct kernel's error.
LEAST_EFFECT = 4


def is_float(x):
    return x.dtype.kind not in "iub"


def run(subject, inputs, build, stored):
    """The kernel's results, with floats converted by `stored`."""
    wide = {name: x.astype(build.wide) if is_float(x) else x for name, x in inputs.items()}
    results = subject.kernel(build, **wide)
    listed = results if isinstance(results, tuple) else (results,)
    # A quantisation's scales stay in fp32.
    keeps = subject is DEVELOPED_ON["int8 quantisation"]
    return tuple((np.float32(x) if keeps else stored(x)) if is_float(x) else x for x in listed)


def truncated(dtype, x):
    near = x.astype(dtype)
    return (near.view(np.uint16) - (abs(near.astype(x.dtype)) > abs(x))).view(dtype)


def memory_bugs(results, rng):
    """What wrong copies and missing flags do to the first result, whatever the function."""
    first = results[0]
    at = int(rng.integers(32, first.size - 16)) if first.size > 64 else first.size // 2
    width = min(16, first.size // 4)
    changes = {
        "tail unwritten": (slice(-3, None), lambda x: 0),
        "stale block": (slice(at, at + width), lambda x: x[at - width : at]),
        "shifted block": (slice(at, at + width), lambda x: x[at - 1 : at + width - 1]),
    }
    for name, (where, change) in changes.items():
        flat = first.ravel().copy()
        flat[where] = change(first.ravel())
        yield name, (flat.reshape(first.shape), *results[1:])


def dumps(subject, inputs, dtype, inside, rng):
    """Each dump's group, name and arrays."""

    def built(build, stored=lambda x: x.astype(dtype)):
        return run(subject, inputs, build, stored)

    for name in (*VARIANTS, *subject.variants.split()):
        for steps in dict.fromkeys((FP32, inside)):
            yield "correct", f"{name}, {np.dtype(steps)} steps", built(Build(name, steps))
    yield "correct", "float64", built(Build(steps=np.float64, wide=np.float64))
    other = FP16 if dtype is FP32 else FP32
    yield "correct", f"{np.dtype(other)} output", built(Build(), lambda x: x.astype(other))
    for name in subject.bugs.split():
        yield "bug", name, built(Build(name, inside))
    for name, results in memory_bugs(built(Build(steps=inside)), rng):
        yield "bug", name, results
    if inside is FP32:
        yield "less precise", "16-bit steps", built(Build(steps=FP16 if dtype is FP32 else dtype))
        if dtype is not FP32:
            yield "less precise", "truncation", built(Build(), functools.partial(truncated, dtype))


def effect(dump, right, truth):
    """The change over a correct kernel's error, as rms: in all, or in the worst 64 values."""
    sizes = [0]
    for wrong, own, exact in zip(dump, right, truth, strict=True):
        wrong, own = np.float64(wrong).ravel(), np.float64(own).ravel()
        change, error = np.nan_to_num(wrong - own, nan=np.inf) ** 2, (own - exact.ravel()) ** 2
        parts = np.add.reduceat(np.stack([change, error]), np.arange(0, own.size, 64), axis=1)
        sizes += [change.sum() / error.sum(), *(parts[0] / np.maximum(parts[1], parts[1].mean()))]
    return np.sqrt(np.nanmax(sizes))


def trials(subject, dtype, inside, seed):
    """Each distinct dump's group, name and diagnosis."""
    rng = np.random.default_rng(seed)
    inputs = {n: x.astype(dtype) if is_float(x) else x for n, x in subject.inputs(rng).items()}
    diagnoser = Diagnoser(functools.partial(subject.function, lambda x: x.astype(inside)), inputs)
    truth = run(subject, inputs, Build(steps=np.float64, wide=np.float64), lambda x: x)
    right, seen = run(subject, inputs, Build(steps=inside), lambda x: x.astype(dtype)), set()
    for group, name, dump in dumps(subject, inputs, dtype, inside, rng):
        if (key := b"".join(x.tobytes() for x in dump)) not in seen:
            seen.add(key)
            is_faint = group == "bug" and effect(dump, right, truth) <= LEAST_EFFECT
            yield "faint" if is_faint else group, name, diagnoser.diagnose(dump)


def measure(subjects, types, seeds, verbose):
    counts = collections.defaultdict(collections.Counter)
    cases = [(name, kind, seed) for name in subjects for kind in types for seed in seeds]
    for function, kind, seed in track(cases, "Cases"):
        for group, name, found in trials(subjects[function], *TYPES[kind], seed):
            is_bug, said = found.verdict == "bug", found.less_precise
            outcome = "broken" if is_bug and not said else "less precise" if said else "right"
            for row in (function, "all"):
                counts[row].update([group, (group, outcome), *[(group, "called bug")] * is_bug])
            is_mistake = {"correct": is_bug, "bug": not is_bug, "less precise": outcome == "broken"}
            usual = {"correct": "right", "less precise": "less precise"}.get(group, "broken")
            if is_mistake.get(group) or (verbose and outcome != usual):
                score = max(finding.score for finding in found.findings.values())
                print(
                    f"{function}, {kind}, seed {seed}, {group}: {name}: {found.verdict}, "
                    f"score {score:.3g}, {found.explanation}",
                    flush=True,
                )
    return counts


def report(counts):
    columns = {
        "bugs caught": ("bug", "called bug"),
        "correct called bugs": ("correct", "called bug"),
        "faint bugs caught": ("faint", "called bug"),
        "less precise, and said so": ("less precise", "less precise"),
    }
    rows = [
        (name, *(f"{n[key]} of {n[key[0]]}" for key in columns.values()))
        for name, n in sorted(counts.items(), key=lambda item: item[0] == "all")
    ]
    print_table(("function", *columns), rows)
    total = counts["all"]
    print(f"Less precise kernels called broken: {total['less precise', 'broken']}")
    print(f"Less precise kernels called bugs: {total['less precise', 'called bug']}")
    print(f"Bugs called only less precise: {total['bug', 'less precise']}\n")


def main():
    sets = {"developed-on": DEVELOPED_ON, "held-out": HELD_OUT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=sets, action="append", help="by default, both")
    parser.add_argument("--types", choices=TYPES, action="append", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1000, 1001])
    parser.add_argument("--verbose", action="store_true", help="also list the lesser mistakes")
    options = parser.parse_args()
    with np.errstate(all="ignore"):
        for name in options.set or sets:
            print(f"The {name} functions")
            report(measure(sets[name], options.types or TYPES, options.seeds, options.verbose))


if __name__ == "__main__":
    main()
