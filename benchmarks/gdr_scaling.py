"""How the chunked call's time and memory for each token change from T = 2,048 to 32,768."""

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

from gdr_rivals import PASSES, Case, JaxRival, make_inputs, our_rule  # noqa: E402

LENGTHS = (2048, 8192, 32768)


def main():
    print(f"{processor_name()}, core {CORE}")
    inputs = {length: make_inputs(Case(length=length)) for length in LENGTHS}
    for which in PASSES:
        runs = {length: JaxRival(our_rule, which, inputs[length]) for length in LENGTHS}
        each_us = {n: 1e3 * ms / n for n, ms in minimum_cpu_ms(runs, rounds=4).items()}
        rows = [
            [n, f"{us:.1f}", f"{us / each_us[LENGTHS[0]]:.2f}", f"{runs[n].temporary_mib:.1f}"]
            for n, us in each_us.items()
        ]
        print()
        print_table([f"{which}: T", "CPU us a token", "time ratio", "XLA temporaries, MiB"], rows)


if __name__ == "__main__":
    main()
