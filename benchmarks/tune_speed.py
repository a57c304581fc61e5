"""How long `tune` takes over a large matmul's tilings, and what its budget loses."""

import argparse
import time

from timing import pin_to_one_core, print_table, processor_name

# The search's settings were chosen without the last two.
CASES = (
    (4096, 4096, 4096, "float16", "950PR"),
    (1000, 3000, 7168, "float16", "910B3"),
    (256, 256, 16384, "float16", "950PR"),
    (8192, 8192, 8192, "float16", "910B1"),
    (700, 1500, 2304, "bfloat16", "910B2"),
    (96, 5000, 3072, "float16", "950PR"),
    (500, 1400, 1800, "float16", "910B3"),
    (384, 1536, 2048, "bfloat16", "910B1"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--verify", action="store_true", help="also simulate every tiling: minutes for each case"
    )
    parser.add_argument("--case", type=int, action="append", choices=range(len(CASES)))
    options, rows = parser.parse_args(), []
    pin_to_one_core()

    import npu_model
    from streamk_jax import KERNEL, Problem

    for *sizes, dtype, chip in (CASES[case] for case in options.case or range(len(CASES))):
        problem, start = Problem(*sizes, dtype), time.process_time()
        found = npu_model.tune(KERNEL, problem, chip=chip)
        seconds, best_us = time.process_time() - start, found[0].time_us
        row = [" x ".join(map(str, sizes)), dtype, chip, found.ranked, found.simulated]
        row += [f"{seconds:.1f}", f"{best_us / found.default.time_us:.3f}"]
        if options.verify:
            (best,) = npu_model.tune(KERNEL, problem, chip=chip, top=1, exhaustive=True)
            row.append(f"{best_us / best.time_us:.3f}")
        rows.append(row)
    print(f"{processor_name()}, one core\n")
    header = ["m x n x k", "type", "chip", "ranked", "simulated", "CPU s", "winner / default"]
    print_table(header + ["winner / true best"] * options.verify, rows)


if __name__ == "__main__":
    main()
