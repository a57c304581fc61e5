"""How often `diagnose` and the vendor's standards call wrong dumps wrong, and right ones right."""

import argparse
import collections
import time

import numpy as np
from diagnosis_dumps import Subject, correct_variants, run, unlisted_faults
from timing import print_table, processor_name

import gdr_jax
import softmax_jax
import streamk_jax
from gdr_jax.diagnosis.cases import random_inputs
from npu_model import diagnose
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.kernel import named_outputs
from npu_model.progress import track
from streamk_jax import FusedProblem, Tiling

GDR, SOFTMAX = gdr_jax.KERNEL, softmax_jax.KERNEL
MATMUL, FUSED = streamk_jax.KERNEL, streamk_jax.FUSED_KERNEL
STANDARDS = ("mixed", "stat_rel_err", "cross_check_l1", "cann_bench", "cosine", "msprobe")
LEAST_EFFECT = 4

KEYS = ({}, {"key_correlation": 0.9, "decay": 0.005}, {"key_correlation": 0, "decay": (0.3, 8)})
LOGITS = ({}, {"spread": 0.5, "mean": -120}, {"spread": 5, "masked_rows": 130}, {"mean": 120})
SUBJECTS = [
    Subject(GDR, gdr_jax.Problem((150, 0, 70), 2, 12, 64, 40), KEYS),
    Subject(GDR, gdr_jax.Problem((192,), 1, 2, 128, 128), KEYS),
    Subject(GDR, gdr_jax.Problem((140,), 1, 1, 160, 96), KEYS),
    Subject(SOFTMAX, softmax_jax.Problem((2, 1500, 24), 1, "float16"), LOGITS),
    Subject(SOFTMAX, softmax_jax.Problem((1, 2900, 12), 1, "float32"), LOGITS),
    Subject(SOFTMAX, softmax_jax.Problem((3, 40000), -1, "bfloat16"), LOGITS),
    Subject(SOFTMAX, softmax_jax.Problem((90, 333), -1, "float16", "float32"), LOGITS),
    Subject(MATMUL, streamk_jax.Problem(72, 136, 4300, "float16", bias=True)),
    Subject(MATMUL, streamk_jax.Problem(40, 96, 2350, "float32", trans_b=True, bias=True)),
    Subject(
        MATMUL, streamk_jax.Problem(64, 64, 530, "bfloat16"), tiling=Tiling(4, 32, 32, 64, 530, 64)
    ),
    Subject(FUSED, FusedProblem(150, 88, 310, "float16", bias=True, cast_first=True)),
    Subject(FUSED, FusedProblem(56, 104, 4400, "float16", bias=True, out_dtype="float32")),
    Subject(
        FUSED,
        FusedProblem(32, 80, 150, "bfloat16", bias=True),
        tiling=Tiling(8, 32, 48, 32, 50, 64),
    ),
]


def effect(wrong, right, truth, along):
    """The fault's rms over the reference's rms error: in all, or in the worst row if more."""
    with np.errstate(all="ignore"):
        wrong, right = np.float64(wrong), np.float64(right)
        change = np.where((wrong == right) | np.isnan(right), 0, wrong - right) ** 2
        change, own = np.nan_to_num(change, nan=np.inf), np.nan_to_num(right - truth) ** 2
        by_row = change.sum(along) / own.sum(along) if wrong.shape[along] >= 32 else 0
        return np.sqrt(np.nanmax([0, change.sum() / own.sum(), *np.ravel(by_row)]))


def trials(subject, seed):
    """Each dump's group, name, effect and diagnosis."""
    kernel, tiling, inputs = subject.kernel, subject.tiling, subject.inputs(seed)
    diagnoser, rng = Diagnoser(kernel, inputs, tiling=tiling), np.random.default_rng(seed)
    right = run(kernel, inputs, tiling=tiling)
    truth = named_outputs(kernel, kernel.definition(**inputs))
    along = subject.problem.axis if kernel is SOFTMAX else -1
    groups = {
        "named": ((n, fault.outputs(inputs, tiling=tiling)) for n, fault in kernel.faults.items()),
        "unlisted": unlisted_faults(kernel, inputs, tiling, rng),
        "correct": correct_variants(kernel, inputs, tiling, rng),
    }
    for group, dumps in groups.items():
        for name, dump in dumps:
            size = max(effect(dump[n], right[n], truth[n], along) for n in right)
            yield (
                "faint" if name.startswith("faint") else group,
                name,
                size,
                diagnoser.diagnose(dump),
            )


def measure(subjects, seeds, verbose):
    counts, largest = collections.defaultdict(collections.Counter), collections.Counter()
    for subject, seed in track([(s, seed) for s in subjects for seed in seeds], "Cases"):
        for group, name, size, found in trials(subject, seed):
            kernel, is_bug = subject.kernel.name, found.verdict == "bug"
            if group == "named":
                largest[kernel, name] = max(largest[kernel, name], size)
            if group != "correct" and size <= LEAST_EFFECT:
                continue
            named = (found.fault, *found.also_fits)
            tally = {
                "dumps": 1,
                "diagnose": is_bug,
                "rightly named": name in named,
                "wrongly named": found.fault is not None and name not in named,
            } | {s: any(v[s].passed is False for v in found.standards.values()) for s in STANDARDS}
            counts[group, kernel].update(tally)
            unnamed = group == "named" and name not in named
            if is_bug == (group == "correct") or tally["wrongly named"] or (verbose and unnamed):
                score = max(finding.score for finding in found.findings.values())
                print(
                    f"{kernel} {subject.problem}, seed {seed}, {name}: effect {size:.3g}, "
                    f"score {score:.3g}, {found.verdict}, fault {found.fault}",
                    flush=True,
                )
    return counts, [key for key, size in largest.items() if size <= LEAST_EFFECT]


def report(counts, harmless):
    columns = ("diagnose", *STANDARDS, "rightly named", "wrongly named")
    rows = [
        (f"{group}: {kernel}", n["dumps"], *(f"{n[c] / n['dumps']:.1%}" for c in columns))
        for (group, kernel), n in sorted(counts.items())
    ]
    print(
        f"\nShare called wrong. Faults count if over {LEAST_EFFECT} times the kernel's own error."
    )
    print_table(("dumps", "count", *columns), rows)
    print("Never that large:", ", ".join(f"{name} ({kernel})" for kernel, name in harmless))


def time_a_large_dump():
    """From a cold start, which is the worst case: a bug that every known fault is tried on."""
    inputs = random_inputs(gdr_jax.Problem((2048,), 16, 16, 128, 128))
    out, state = (x.astype(np.float16) for x in GDR.definition(**inputs))
    out[1000, 5] = out[999, 5]
    wall, cpu = time.perf_counter(), time.process_time()
    found = diagnose(GDR, inputs, {"out": out, "final_state": state})
    print(found.summary)
    seconds = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    print(f"2,048 tokens and 16 heads: {seconds} on {processor_name()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="how many for each problem")
    parser.add_argument("--kernel", choices=sorted({s.kernel.name for s in SUBJECTS}))
    parser.add_argument("--verbose", action="store_true", help="also list faults left unnamed")
    parser.add_argument("--speed", action="store_true", help="time one large dump instead")
    options = parser.parse_args()
    if options.speed:
        return time_a_large_dump()
    subjects = [s for s in SUBJECTS if options.kernel in (None, s.kernel.name)]
    return report(*measure(subjects, range(1000, 1000 + options.seeds), options.verbose))


if __name__ == "__main__":
    main()
