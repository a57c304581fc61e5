"""Checks and times the gated delta rule on this machine's GPU or TPU, beside the peers it finds.

The peers are flash-linear-attention (GPU), tokamax (TPU) and MaxText. Each rival's output and
gradients are first compared with the float32 recurrence. It exits with 1 if one of this library's
paths fails or is too far off. On a CPU the kernels are interpreted, so give a small --shape.
"""

import argparse
import functools
import os
import statistics
import sys
import timeit
from pathlib import Path

from timing import print_table

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory for torch
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import gdr_peers
import jax
import jax.numpy as jnp
import numpy as np
from gdr_rivals import PASSES, Case, Inputs, JaxRival, make_inputs, our_rule, torch_rival

from gdr_jax import recurrent_gated_delta_rule

KERNELS = {"gpu": ["pallas_gpu"], "tpu": ["pallas_tpu"], "cpu": ["pallas_gpu", "pallas_tpu"]}
# Relative rms errors. With precision="default", every product rounds its operands to bfloat16.
LIMITS = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 2e-5}
ONE_PASS_LIMIT = 3e-2
ROUNDS, ROUND_SECONDS = 7, 0.05


def our_rivals(dtype):
    """For each name, a function of the pass and the inputs that builds the rival, and its limit."""

    def build(**options):
        return functools.partial(JaxRival, functools.partial(our_rule, **options))

    found = {}
    for name in KERNELS[jax.default_backend()]:
        found[name] = build(implementation=name), LIMITS[dtype]
        fast = build(implementation=name, precision="default")
        found[f'{name}, precision="default"'] = fast, ONE_PASS_LIMIT
    return found | {"xla": (build(implementation="xla"), LIMITS[dtype])}


def peer_rivals():
    """The same for the peers that suit this device, at their own default settings."""

    def flash_linear_attention(which, inputs):
        return torch_rival(gdr_peers.load_flash_linear_attention(), which, inputs, "cuda")

    def tokamax(which, inputs):
        rule = gdr_peers.load_tokamax()
        return JaxRival(lambda *x: rule(*x[:5]), which, inputs)

    def maxtext(which, inputs):
        rule = gdr_peers.load_maxtext()
        return JaxRival(lambda *x: rule(*x[:5])[0], which, inputs)

    found = {"gpu": {"flash-linear-attention": flash_linear_attention}, "tpu": {"tokamax": tokamax}}
    builders = found.get(jax.default_backend(), {}) | {"MaxText": maxtext}
    return {name: (build, None) for name, build in builders.items()}


def checked_heads(x, case):
    """In float32, the first row's first and last key heads, which decay least and most."""
    x = np.asarray(x if isinstance(x, jax.Array) else x.float().cpu(), np.float32)[:1]
    group = x.shape[2] // case.key_heads
    return np.concatenate([x[:, :, :group], x[:, :, -group:]], axis=2)


def recurrence(inputs, case):
    """The right results for `checked_heads`. For all heads it would store too many states."""

    def rule(q, k, v, g, beta, _):
        return recurrent_gated_delta_rule(q, k, v, g=g, beta=beta)[0]

    *tokens, d_out = (jnp.asarray(checked_heads(x, case)) for x in (*inputs.tokens, inputs.d_out))
    return [np.asarray(x) for x in JaxRival(rule, PASSES[1], Inputs(tokens, d_out, None))()]


def worst_error(results, expected, case):
    pairs = zip((checked_heads(x, case) for x in results), expected, strict=False)
    return np.max([np.linalg.norm(x - right) / np.linalg.norm(right) for x, right in pairs])


def median_ms(rivals):
    """Each rival's median time over several rounds. They take turns."""
    once = {name: timeit.timeit(run, number=1) for name, run in rivals.items()}
    times = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, run in rivals.items():
            calls = max(1, round(ROUND_SECONDS / once[name]))
            times[name].append(timeit.timeit(functools.partial(run, calls), number=1) / calls)
    return {name: 1e3 * statistics.median(x) for name, x in times.items()}


def report(which, inputs, expected, case):
    """Prints one pass's table, and returns whether all of this library's paths were right."""
    rivals, errors, right = {}, {}, True
    for name, (build, limit) in (our_rivals(case.dtype) | peer_rivals()).items():
        try:
            run = build(which, inputs)
            errors[name] = worst_error(run(), expected, case)
            rivals[name] = run
        except Exception as error:  # A rival may be absent, or refuse this device or shape.
            print(f"{name} is left out: {type(error).__name__}: {str(error)[:300]}")
        if limit is not None and not errors.get(name, np.inf) <= limit:
            print(f"{name} FAILED: its error must be at most {limit}")
            right = False
    times = median_ms(rivals)
    first = next(iter(times.values()), None)
    rows = [[x, f"{t:.3f}", f"{t / first:.2f}", f"{errors[x]:.1e}"] for x, t in times.items()]
    print_table([which, "ms", "times the first", "worst error"], rows)
    print(flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--shape", nargs=5, type=int, default=[1, 8192, 16, 32, 128],
        metavar=("B", "T", "H", "Hv", "D"),
    )  # fmt: skip
    parser.add_argument("--dtype", choices=LIMITS, default="bfloat16")
    options = parser.parse_args()
    case = Case(*options.shape, options.dtype)
    print("B = {}, T = {}, {} key and {} value heads of {},".format(*options.shape), end=" ")
    print(f"{case.dtype}, on {jax.devices()[0].device_kind} with jax {jax.__version__}\n")
    inputs = make_inputs(case)
    expected = recurrence(inputs, case)
    verdicts = [report(which, inputs, expected, case) for which in PASSES]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
