"""The inputs and the compiled calls that the delta rule's benchmarks time."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gdr_peers import load_maxtext, load_transformers

from gdr_jax import chunk_gated_delta_rule, recurrent_gated_delta_rule, reference

PASSES = ("forward", "forward + backward")
DECODED_TOKENS = 200


class Case(NamedTuple):
    rows: int = 1
    length: int = 2048
    key_heads: int = 16
    value_heads: int = 16
    dim: int = 128
    dtype: str = "float32"
    packed: bool = False


class Inputs(NamedTuple):
    tokens: list  # q, k, v, g and beta
    d_out: jax.Array
    segment_ids: jax.Array | None


def make_inputs(case):
    """Decays go from weak to strong over the heads. Packed documents have 1 to 100 tokens."""
    random, size = np.random.default_rng(0), (2, case.rows, case.length)
    keys = random.standard_normal((*size, case.key_heads, case.dim), np.float32)
    q, k = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    v, d_out = random.standard_normal((*size, case.value_heads, case.dim), np.float32)
    a, b = random.standard_normal((*size, case.value_heads))
    g = -np.exp(np.linspace(-5, 1, case.value_heads)) * np.logaddexp(0, a)
    q, k, v, beta, d_out = (
        jnp.asarray(x, case.dtype) for x in (q, k, v, 1 / (1 + np.exp(-b)), d_out)
    )
    ids = np.repeat(np.arange(1, b[..., 0].size + 1), random.integers(1, 101, b[..., 0].size))
    ids = jnp.int32(ids[: b[..., 0].size].reshape(size[1:])) if case.packed else None
    return Inputs([q, k, v, jnp.float32(g), beta], d_out, ids)


class JaxRival:
    """One pass of `rule(q, k, v, g, beta, segment_ids) -> o`. It returns o, then any gradients."""

    def __init__(self, rule, which, inputs):
        def run(tokens, d_out, segment_ids):
            if which == "forward":
                return [rule(*tokens, segment_ids)]
            out, pull_back = jax.vjp(lambda *tokens: rule(*tokens, segment_ids), *tokens)
            return [out, *pull_back(d_out)]

        self.inputs = inputs
        self.compiled = jax.jit(run).lower(*inputs).compile()
        self.temporary_mib = self.compiled.memory_analysis().temp_size_in_bytes / 2**20

    def __call__(self, times=1):
        """Calls that follow each other without a wait hide the time of launching them."""
        for _ in range(times):
            results = self.compiled(*self.inputs)
        return jax.block_until_ready(results)


def our_rule(q, k, v, g, beta, segment_ids, **options):
    return chunk_gated_delta_rule(q, k, v, g=g, beta=beta, segment_ids=segment_ids, **options)[0]


def maxtext_rivals(which, inputs, chunk_sizes):
    """MaxText at each setting. 16-bit inputs are also tried with its 16-bit arithmetic."""
    chunked = load_maxtext()

    def rule(size, inverse, dtype, q, k, v, g, beta, segment_ids):
        options = {"chunk_size": size, "chunk_inverse": inverse, "compute_dtype": dtype}
        return chunked(q, k, v, g, beta, segment_ids=segment_ids, **options)[0]

    return {
        f"MaxText: chunk {size}, {inverse}, {dtype}": JaxRival(
            functools.partial(rule, size, inverse, dtype), which, inputs
        )
        for size, inverse in itertools.product(chunk_sizes, ("solve", "block_doubling"))
        for dtype in {"float32", inputs.d_out.dtype.name}
    }


def torch_rival(rule, which, inputs, device="cpu"):
    """As `JaxRival`, for a torch `rule(q, k, v, g, beta) -> (o, state)`."""
    import torch

    *tensors, weights = (
        torch.tensor(np.array(x, np.float32), dtype=getattr(torch, x.dtype.name), device=device)
        for x in (*inputs.tokens, inputs.d_out)
    )
    tensors = [x.requires_grad_(which != "forward") for x in tensors]

    def run(times=1):
        for _ in range(times):
            out = rule(*tensors)[0]
            gradients = torch.autograd.grad(out, tensors, weights) if out.requires_grad else ()
        if device != "cpu":
            torch.cuda.synchronize()
        return [out.detach(), *gradients]

    return run


def transformers_rival(which, inputs):
    return torch_rival(load_transformers(), which, inputs)


def reference_rival(inputs):
    """The bit-exact kernel reference, on fp16 inputs in the kernel's layout."""
    length, heads, dim = inputs.d_out.shape[1:]

    def rule(q, k, v, g, beta, state, _):
        return reference(
            q, k, v, beta=beta, initial_state=state, actual_seq_lengths=(length,), g=g,
            scale=dim**-0.5,
        )[0]  # fmt: skip

    q, k, v, _, beta = (x[0].astype(jnp.float16) for x in inputs.tokens)
    state = jnp.zeros((1, heads, dim, dim), jnp.float16)
    return JaxRival(rule, "forward", ([q, k, v, inputs.tokens[3][0], beta, state], None, None))


def our_step(state, q, k, v, g, beta):
    return recurrent_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True
    )


def maxtext_step(state, *token):
    return load_maxtext("jax_ar_gated_delta_rule")(*token, state, compute_dtype=jnp.float32)


def decoder(step, inputs):
    """`DECODED_TOKENS` calls of one token each, with the state donated from call to call."""
    rows, _, heads, dim = inputs.d_out.shape
    start = functools.partial(jnp.zeros, (rows, heads, dim, dim))
    compiled = jax.jit(step, donate_argnums=0).lower(start(), *inputs.tokens).compile()

    def run():
        state = start()
        for _ in range(DECODED_TOKENS):
            out, state = compiled(state, *inputs.tokens)
        return jax.block_until_ready([out, state])

    return run
