"""How fast npu_model builds, times, checks and executes the delta rule's program."""

import argparse

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    pin_to_one_core()

    import jax

    import gdr_jax
    import npu_model
    from gdr_jax.diagnosis.cases import random_inputs
    from npu_model.sim.timing import clocks
    from npu_model.sim.timing.timeline import Timer

    problem = gdr_jax.Problem((options.tokens,), options.heads, options.heads, 128, 128)
    inputs = random_inputs(problem)

    def build():
        return gdr_jax.build_program(problem, chip="310P3")

    program = build()
    calls = program.counts().total()
    timelines = list(Timer(program, program.chip, extend_loops=False).timelines())

    def scan():
        for timeline in timelines:
            clocks.scan(timeline.edges, timeline.weights)

    def plain_scan():
        times, timeline = [0.0] * 3, timelines[0]
        for (c, q, p, s), w in zip(timeline.edges.tolist(), timeline.weights.tolist(), strict=True):
            issued = max(times[c] + w[0], times[q] + w[1]) + w[4]
            left = max(issued, times[p] + w[2], times[s] + w[3]) + w[5]
            times += issued, left, max(left + w[6], times[p + 1] + w[2])

    timing = {
        "timing scan alone": scan,
        "build and estimate": lambda: npu_model.estimate(build()),
        "build and estimate, every loop expanded": lambda: npu_model.estimate(
            build(), extend_loops=False
        ),
        "build and check": lambda: npu_model.check(build()),
    }
    running = {
        "reference": lambda: jax.block_until_ready(gdr_jax.reference(**inputs)),
        "execute": lambda: npu_model.execute(program, inputs),
        "build and execute": lambda: npu_model.execute(build(), inputs),
    }
    ms = minimum_cpu_ms({"plain": plain_scan, **timing, **running}, rounds=options.rounds)
    rows = sum(len(timeline.table) for timeline in timelines)
    plain_ms = ms["plain"] * rows / len(timelines[0].table)

    print(f"{problem}\n{processor_name()}, one core, jax {jax.__version__}")
    print(f"{calls:,} calls; {rows:,} rows with the steps of calls done in software\n")
    print_table(
        ("", "seconds", "million calls a second", "speed against a plain Python scan"),
        [
            (
                name,
                f"{ms[name] / 1e3:.2f}",
                f"{calls / ms[name] / 1e3:.1f}",
                f"{plain_ms / ms[name]:.1f}x",
            )
            for name in timing
        ],
    )
    print()
    print_table(
        ("", "seconds", "time against the reference"),
        [(name, f"{ms[name] / 1e3:.2f}", f"{ms[name] / ms['reference']:.1f}x") for name in running],
    )


if __name__ == "__main__":
    main()
