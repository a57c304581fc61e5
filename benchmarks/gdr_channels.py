"""Times per-channel decay against the scalar call and transformers' Kimi Linear. See README.md."""

import argparse
import functools
import inspect

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from gdr_rivals import PASSES, Case, JaxRival, make_inputs, our_rule, torch_rival  # noqa: E402

OURS = "per-channel decay"
# Far above the peer's rounding, far below a wrong call.
AGREEMENT = 1e-3


def by_channel(inputs):
    """In every head, -g goes from about 0.001 to about 40."""
    q, k, v, _, beta = inputs.tokens
    rates = np.geomspace(0.001, 40, k.shape[3])
    g = -rates * np.random.default_rng(1).uniform(0.5, 1.5, (*beta.shape, len(rates)))
    return inputs._replace(tokens=[q, k, v, jax.numpy.float32(g), beta])


def transformers_runs(which, inputs, chunk_sizes, expected):
    """Its torch version, unwrapped so that it cannot hand over to another kernel."""
    try:
        from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    except ImportError as error:
        print(f"transformers is left out ({error}); docs/figures.md says how to install it")
        return {}
    runs = {}
    for size in chunk_sizes:
        name = f"transformers, chunk {size}"
        rule = functools.partial(inspect.unwrap(chunk_kimi_delta_attention), chunk_size=size)
        runs[name] = torch_rival(rule, which, inputs)
        for actual, wanted in zip(runs[name](), expected, strict=True):
            error = np.linalg.norm(actual.numpy() - wanted) / np.linalg.norm(wanted)
            if not error < AGREEMENT:
                raise SystemExit(f"{name} and {OURS} differ by {error:.1e}: no fair comparison")
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--length", type=int, default=512, help="tokens (default 512)")
    parser.add_argument(
        "--chunks",
        type=int,
        nargs="*",
        default=[8, 16, 32],
        help="transformers'; none leaves it out",
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed turns (default 5)")
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    case = Case(length=options.length)
    print(f"{processor_name()}, core {CORE}, jax {jax.__version__}\n{case}\n")
    scalar = make_inputs(case)
    inputs = by_channel(scalar)
    for which in PASSES:
        runs = {OURS: JaxRival(our_rule, which, inputs)}
        runs["scalar decay"] = JaxRival(our_rule, which, scalar)
        if options.chunks:
            runs |= transformers_runs(which, inputs, options.chunks, jax.device_get(runs[OURS]()))
        times, rows = minimum_cpu_ms(runs, rounds=options.rounds), []
        for name, run in runs.items():
            memory = f"{run.temporary_mib:.1f}" if isinstance(run, JaxRival) else "-"
            rows.append([name, f"{times[name]:.1f}", f"{times[name] / times[OURS]:.2f}", memory])
        print_table([which, "CPU ms", "time ratio", "XLA temporaries, MiB"], rows)
        print(flush=True)


if __name__ == "__main__":
    main()
