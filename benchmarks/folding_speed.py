"""How fast a flat list of calls is loaded, folded into loops and estimated."""

import argparse
import dataclasses

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    pin_to_one_core()

    import gdr_jax
    import softmax_jax
    import streamk_jax
    from npu_model import Program, estimate
    from npu_model.ir.folding import flattened, fold

    problems = {
        "delta rule": (gdr_jax, gdr_jax.Problem((1056,), 16, 16, 128, 128), "310P3"),
        "softmax": (softmax_jax, softmax_jax.Problem((28, 2**16, 128), 1, "float16"), "950PR"),
        "matmul": (streamk_jax, streamk_jax.Problem(4096, 4096, 8192, "float16"), "910B3"),
    }
    rows = []
    for name, (package, problem, chip) in problems.items():
        looped = package.build_program(problem, chip=chip)
        calls, found = flattened(looped.recording), {}

        def from_flat(looped=looped, calls=calls, found=found):
            found["recording"] = dataclasses.replace(looped.recording, streams=fold(calls))
            found["time_us"] = estimate(Program(found["recording"])).time_us

        def from_loops(package=package, problem=problem, chip=chip):
            estimate(package.build_program(problem, chip=chip))

        ms = minimum_cpu_ms({"flat": from_flat, "loops": from_loops}, rounds=options.rounds)
        rows.append(
            (
                name,
                f"{len(calls.op):,}",
                f"{len(found['recording'].calls):,}",
                f"{ms['flat'] / 1e3:.1f}",
                f"{ms['flat'] / ms['loops']:.0f}x",
                f"{found['time_us'] / estimate(looped).time_us:.4f}",
            )
        )
    print(f"{processor_name()}, one core\n")
    header = ("", "flat calls", "folded", "seconds", "against building", "modelled time / looped")
    print_table(header, rows)


if __name__ == "__main__":
    main()
