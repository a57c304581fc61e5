"""Times the gated delta rule against MaxText and transformers. See README.md."""

import argparse
import os
import sys
import timeit

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

ALL_CORES = "--all-cores" in sys.argv or "--two-devices" in sys.argv
CORE = None if ALL_CORES else pin_to_one_core()

import gdr_rivals as rivals  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from gdr_rivals import PASSES, Case, JaxRival, make_inputs, our_rule  # noqa: E402

OURS = "gdr_jax"
CASES = {
    "main": Case(),
    "batch": Case(rows=8, length=512),
    "grouped": Case(length=1024, value_heads=32),
    "bf16": Case(dtype="bfloat16"),
    "packed": Case(packed=True),
    "decode": Case(length=1),
    "decode-batch": Case(rows=8, length=1, value_heads=32),
}
# Far above any rival's rounding, far below a wrong call.
AGREEMENT = {"float32": 1e-4, "bfloat16": 3e-2}


def minimum_ms(runs, rounds):
    """CPU time on one core, or wall time on all. Either way the rivals take turns."""
    if not ALL_CORES:
        return minimum_cpu_ms(runs, rounds=rounds)
    turns = [[timeit.timeit(run, number=1) for run in runs.values()] for _ in range(rounds + 1)]
    return dict(zip(runs, 1e3 * np.min(turns, axis=0), strict=True))


def fastest(runs, count):
    """The best few, so that one unlucky turn cannot cost a peer its best setting."""
    times = minimum_ms(runs, rounds=2)
    return {name: runs[name] for name in sorted(times, key=times.get)[:count]}


def add_peers(runs, case, builders):
    for peer, build in builders.items():
        try:
            found = build()
        except ImportError as error:
            print(f"{peer} is left out ({error}); docs/figures.md says how to install it")
            continue
        for name, run in found.items():
            for pair in zip(run(), runs[OURS](), strict=True):
                actual, wanted = (np.asarray(x).astype(np.float32) for x in pair)
                error = np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
                if not error < AGREEMENT[case.dtype]:
                    raise SystemExit(f"{name} and {OURS} differ by {error:.1e}: no fair comparison")
        runs |= found


def training_runs(case, which, chunk_sizes):
    inputs, is_main = make_inputs(case), case == Case(length=case.length)
    runs = {OURS: JaxRival(our_rule, which, inputs)}
    if case.packed:
        runs[f"{OURS}, unpacked"] = JaxRival(our_rule, which, inputs._replace(segment_ids=None))
    peers = {"MaxText": lambda: fastest(rivals.maxtext_rivals(which, inputs, chunk_sizes), 2)}
    if is_main:
        peers["transformers"] = lambda: {"transformers": rivals.transformers_rival(which, inputs)}
    add_peers(runs, case, peers)
    if is_main and which == "forward":
        runs["reference, bit-exact in fp16"] = rivals.reference_rival(inputs)
    return runs


def device_runs(case, which):
    """The heads on one CPU device, and shared between two. The inputs are in place beforehand."""
    inputs, heads = make_inputs(case), jax.P(None, None, "heads")

    def on_devices(count):
        mesh = jax.make_mesh((count,), ("heads",), devices=jax.devices()[:count])
        rule = jax.shard_map(our_rule, mesh=mesh, in_specs=(*[heads] * 5, jax.P()), out_specs=heads)
        tokens, d_out = jax.device_put(inputs[:2], jax.NamedSharding(mesh, heads))
        return JaxRival(rule, which, inputs._replace(tokens=tokens, d_out=d_out))

    runs = {OURS: on_devices(2)}
    add_peers(runs, case, {"one device": lambda: {f"{OURS} on one device": on_devices(1)}})
    return runs


def decoding_runs(case):
    inputs = make_inputs(case)
    runs = {OURS: rivals.decoder(rivals.our_step, inputs)}
    peers = {"MaxText": lambda: {"MaxText": rivals.decoder(rivals.maxtext_step, inputs)}}
    add_peers(runs, case, peers)
    return runs


def report(title, runs, rounds):
    times, rows = minimum_ms(runs, rounds), []
    for name, run in runs.items():
        memory = f"{run.temporary_mib:.1f}" if isinstance(run, JaxRival) else "-"
        rows.append([name, f"{times[name]:.1f}", f"{times[name] / times[OURS]:.2f}", memory])
    clock = "wall ms" if ALL_CORES else "CPU ms"
    print_table([title, clock, "time ratio", "XLA temporaries, MiB"], rows)
    print(
        f"load average {os.getloadavg()[0]:.1f}\n" if hasattr(os, "getloadavg") else "", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--case", action="append", choices=[*CASES, "all"], help="default: main")
    parser.add_argument("--all-cores", action="store_true", help="wall time, on an idle machine")
    parser.add_argument("--two-devices", action="store_true", help="wall time against one device")
    parser.add_argument("--length", type=int, help="tokens in a row, in place of the case's")
    parser.add_argument("--chunks", type=int, nargs="+", default=[8, 16, 32, 64], help="MaxText's")
    parser.add_argument("--rounds", type=int, default=7, help="timed turns (default 7)")
    parser.add_argument("--forward-only", action="store_true", help="skip forward + backward")
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    if options.two_devices:
        jax.config.update("jax_num_cpu_devices", 2)
    where = f"{os.cpu_count()} cores" if CORE is None else f"core {CORE}"
    print(f"{processor_name()}, {where}, jax {jax.__version__}\n")
    names = options.case or ["main"]
    for name in CASES if "all" in names else names:
        case = CASES[name]
        if case.length == 1 and options.two_devices:
            print(f"{name} is left out: --two-devices times the chunked call")
            continue
        if case.length == 1:
            print(case)
            report(f"{rivals.DECODED_TOKENS} tokens", decoding_runs(case), options.rounds)
            continue
        case = case._replace(length=options.length or case.length)
        print(case)
        for which in PASSES[:1] if options.forward_only else PASSES:
            if options.two_devices:
                report(f"{which}, two devices", device_runs(case, which), options.rounds)
            else:
                report(which, training_runs(case, which, options.chunks), options.rounds)


if __name__ == "__main__":
    main()
