"""How long `tune` takes over a large matmul's tilings, and what its time limit loses."""

import argparse
import math
import time

from timing import pin_to_one_core, print_table, processor_name

CASES = (
    (4096, 4096, 4096, "950PR"),
    (1000, 3000, 7168, "910B3"),
    (256, 256, 16384, "950PR"),
    (8192, 8192, 8192, "910B1"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verify", action="store_true", help="search again with no time limit")
    parser.add_argument("--case", type=int, action="append", choices=range(len(CASES)))
    options, rows = parser.parse_args(), []
    pin_to_one_core()

    import npu_model
    from streamk_jax import KERNEL, Problem

    for *sizes, chip in (CASES[case] for case in options.case or range(len(CASES))):
        problem, start = Problem(*sizes, "float16"), time.process_time()
        found = npu_model.tune(KERNEL, problem, chip=chip)
        seconds, best_us = time.process_time() - start, found[0].time_us
        row = [f"{'x'.join(map(str, sizes))}, {chip}", found.ranked, found.simulated]
        row += [f"{seconds:.1f}", f"{best_us / found.default.time_us:.3f}"]
        row.append(f"{best_us / found.floor_us:.3f}")
        if options.verify:
            whole = npu_model.tune(KERNEL, problem, chip=chip, top=1, seconds=math.inf)
            row.append(f"{best_us / whole[0].time_us:.3f}")
        rows.append(row)
    print(f"{processor_name()}, one core\n")
    header = ["m x n x k", "ranked", "simulated", "CPU s", "best / default", "best / floor"]
    print_table(header + ["best / true best"] * options.verify, rows)


if __name__ == "__main__":
    main()
