"""Times the gated delta rule against MaxText and transformers on one core. See README.md."""

import argparse
import functools
import itertools

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from gdr_peers import load_maxtext, load_transformers  # noqa: E402

from gdr_jax import chunk_gated_delta_rule, reference  # noqa: E402

PASSES = ("forward", "forward + backward")
OURS = "chunk_gated_delta_rule"
MAXTEXT_SETTINGS = list(itertools.product((8, 16, 32, 64), ("solve", "block_doubling")))
AGREEMENT = 1e-4  # far above any rival's rounding, far below a wrong call


def make_inputs(length, heads, dim):
    """`(q, k, v, g, beta)` with decays from weak to strong over the heads, and a gradient of o."""
    random = np.random.default_rng(0)
    q, k, v, d_out = random.normal(size=(4, 1, length, heads, dim))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    a, b = random.normal(size=(2, 1, length, heads))
    g = -np.exp(np.linspace(-5, 1, heads)) * np.logaddexp(0, a)
    *inputs, d_out = (
        jnp.asarray(x, jnp.float32) for x in (q, k, v, g, 1 / (1 + np.exp(-b)), d_out)
    )
    return inputs, d_out


class JaxRival:
    """One pass of `rule(q, k, v, g, beta) -> o`, compiled. It returns o, then any gradients."""

    def __init__(self, rule, which, inputs, d_out):
        def run(inputs, d_out):
            if which == "forward":
                return [rule(*inputs)]
            out, pull_back = jax.vjp(rule, *inputs)
            return [out, *pull_back(d_out)]

        self.arguments = (inputs, d_out)
        self.compiled = jax.jit(run).lower(*self.arguments).compile()
        self.temporary_mib = self.compiled.memory_analysis().temp_size_in_bytes / 2**20

    def __call__(self):
        return jax.block_until_ready(self.compiled(*self.arguments))


def our_rule(q, k, v, g, beta, **options):
    return chunk_gated_delta_rule(q, k, v, g=g, beta=beta, **options)[0]


def packed_rival(which, inputs, d_out):
    """The same tokens as documents of 1 to 100 tokens, with traced boundaries."""
    length = d_out.shape[1]
    lengths = np.random.default_rng(1).integers(1, 101, length)
    ids = jnp.asarray(np.repeat(np.arange(1, length + 1), lengths)[None, :length])

    def rule(*inputs):
        return our_rule(*inputs, segment_ids=jax.lax.optimization_barrier(ids))

    return JaxRival(rule, which, inputs, d_out)


def tuned_maxtext(which, inputs, d_out):
    """The name and rival of MaxText's fastest setting for this pass."""
    chunked = functools.partial(load_maxtext(), compute_dtype=jnp.float32)

    def rule(size, inverse, *inputs):
        return chunked(*inputs, chunk_size=size, chunk_inverse=inverse)[0]

    rivals = {
        f"MaxText, tuned: chunk {size}, {inverse}": JaxRival(
            functools.partial(rule, size, inverse), which, inputs, d_out
        )
        for size, inverse in MAXTEXT_SETTINGS
    }
    times = minimum_cpu_ms(rivals, rounds=3)
    best = min(times, key=times.get)
    return best, rivals[best]


def transformers_rival(which, inputs, d_out):
    rule = load_transformers()
    import torch

    tensors = [torch.tensor(np.asarray(x), requires_grad=which != "forward") for x in inputs]
    weights = torch.tensor(np.asarray(d_out))

    def run():
        out = rule(*tensors)[0]
        gradients = torch.autograd.grad(out, tensors, weights) if out.requires_grad else ()
        return [out.detach(), *gradients]

    return "transformers", run


def reference_rival(inputs):
    """The bit-exact kernel reference, on fp16 inputs in the kernel's layout."""
    length, heads, dim = inputs[0].shape[1:]

    def rule(q, k, v, g, beta, state):
        return reference(
            q, k, v, beta=beta, initial_state=state, actual_seq_lengths=(length,), g=g,
            scale=dim**-0.5,
        )[0]  # fmt: skip

    q, k, v, _, beta = (x[0].astype(jnp.float16) for x in inputs)
    state = jnp.zeros((1, heads, dim, dim), jnp.float16)
    return JaxRival(rule, "forward", [q, k, v, inputs[3][0], beta, state], None)


def require_agreement(name, results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        error = np.linalg.norm(np.asarray(actual) - np.asarray(wanted)) / np.linalg.norm(wanted)
        if not error < AGREEMENT:
            raise SystemExit(f"{name} and {OURS} differ by {error:.1e}: no fair comparison")


def time_pass(which, inputs, d_out, rounds):
    rivals = {OURS: JaxRival(our_rule, which, inputs, d_out)}
    rivals["the same, packed documents"] = packed_rival(which, inputs, d_out)
    for peer, build in (("MaxText", tuned_maxtext), ("transformers", transformers_rival)):
        try:
            name, rival = build(which, inputs, d_out)
        except ImportError as error:
            print(f"{peer} is left out ({error}); benchmarks/README.md says how to install it")
            continue
        require_agreement(name, rival(), rivals[OURS]())
        rivals[name] = rival
    if which == "forward":
        rivals["reference, bit-exact in fp16"] = reference_rival(inputs)

    times = minimum_cpu_ms(rivals, rounds=rounds)
    rows = []
    for name, rival in rivals.items():
        memory = f"{rival.temporary_mib:.1f}" if isinstance(rival, JaxRival) else "-"
        rows.append([name, f"{times[name]:.1f}", f"{times[name] / times[OURS]:.2f}", memory])
    print_table([which, "CPU ms", "time ratio", "XLA temporaries, MiB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="tokens (default 2048)")
    parser.add_argument("--heads", type=int, default=16, help="heads (default 16)")
    parser.add_argument("--dim", type=int, default=128, help="Dk and Dv (default 128)")
    parser.add_argument("--rounds", type=int, default=7, help="timed turns (default 7)")
    parser.add_argument("--forward-only", action="store_true", help="skip forward + backward")
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    where = "not pinned" if CORE is None else f"core {CORE}"
    print(f"{processor_name()}, {where}, jax {jax.__version__}")
    print(f"T = {options.length}, {options.heads} heads of {options.dim}, fp32")
    inputs, d_out = make_inputs(options.length, options.heads, options.dim)
    for which in PASSES[:1] if options.forward_only else PASSES:
        print()
        time_pass(which, inputs, d_out, options.rounds)


if __name__ == "__main__":
    main()
