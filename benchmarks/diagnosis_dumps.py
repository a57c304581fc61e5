"""Dumps for the diagnosis benchmark: correct variants, and faults that are in no kernel's list.

Each function yields `(name, outputs)`.
"""

import dataclasses
import itertools

import jax
import numpy as np

import gdr_jax
import softmax_jax
import streamk_jax
from gdr_jax.exact.plan import VECTOR_ONLY
from npu_model import Arithmetic, get_chip, intermediates
from npu_model.kernel import named_outputs

F32 = np.float32


def run(kernel, inputs, **options):
    results = named_outputs(kernel, kernel.reference(**{**inputs, **options}))
    return {name: np.array(x) for name, x in results.items()}


def correct_variants(kernel, inputs, tiling, rng):
    right = run(kernel, inputs, tiling=tiling)
    family = {"gdr": _correct_gdr, "softmax": _correct_softmax}.get(kernel.name, _correct_matmul)
    for name, results in family(kernel, inputs, tiling, rng):
        named = named_outputs(kernel, results)
        yield name, {n: np.asarray(x).astype(right[n].dtype) for n, x in named.items()}
    truth = named_outputs(kernel, kernel.definition(**inputs))
    yield "float64, rounded", {n: x.astype(right[n].dtype) for n, x in truth.items()}


def _under(kernel, inputs, tiling, *changes):
    for fields in changes:
        name = ", ".join(f"{field}={value}" for field, value in fields.items())
        yield name, run(kernel, inputs, tiling=tiling, arithmetic=Arithmetic(**fields))


def _correct_gdr(kernel, inputs, tiling, rng):
    coarse = {"mmad": "serial", "exp": "ulp_up"}
    fused = {"mmad": "tree16", "exp": "ulp_down", "fused_multiply_add": True}
    yield from _under(kernel, inputs, tiling, coarse, fused)
    yield "vector unit only", run(kernel, inputs, tiling=tiling, variant=VECTOR_ONLY)
    yield "cube only", run(kernel, inputs, tiling=tiling, variant=gdr_jax.Variant(products="cube"))
    q, k, v, beta = (F32(inputs[name])[None] for name in ("query", "key", "value", "beta"))
    for call in (gdr_jax.chunk_gated_delta_rule, gdr_jax.recurrent_gated_delta_rule):
        out, state = call(
            q,
            k,
            v,
            g=inputs["g"][None] if "g" in inputs else None,
            beta=beta,
            scale=float(inputs.get("scale", 1)),
            initial_state=F32(inputs["initial_state"]),
            output_final_state=True,
            state_v_first=True,
            cu_seqlens=np.cumsum([0, *inputs["actual_seq_lengths"]]),
        )
        yield f"fp32 {call.__name__}", (out[0], state)


def _off_by_an_ulp(x, rng):
    moved = x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32) * (x > 2.0**-120)
    return moved.view(F32)


def _correct_softmax(kernel, inputs, tiling, rng):
    changes = {"exp": "ulp_up", "div": "ulp_down"}, {"exp": "ulp_down", "div": "reciprocal"}
    yield from _under(kernel, inputs, tiling, *changes, {"div": "ulp_up", "subnormals": "keep"})
    problem = kernel.problem_of(inputs)
    others = list(kernel.tilings(problem, get_chip(kernel.chip)))
    yield "other bins", run(kernel, inputs, tiling=others[-1])
    x = np.ascontiguousarray(np.moveaxis(F32(inputs["x"]), problem.axis, -1))
    shifted = x - x.max(-1, keepdims=True)
    e = np.exp(shifted)
    lanes = np.pad(e, [(0, 0)] * (e.ndim - 1) + [(0, -e.shape[-1] % 8)])
    noisy, base_two = _off_by_an_ulp(e, rng), np.exp2(shifted * F32(np.log2(np.e)))
    forms = {
        "fp32 jax.nn.softmax": jax.nn.softmax(x),
        "fp32, pairwise sum": e / e.sum(-1, keepdims=True),
        "fp32, running sum backwards": e / np.cumsum(e[..., ::-1], -1)[..., -1:],
        "fp32, eight running sums": e
        / np.cumsum(lanes.reshape(*e.shape[:-1], -1, 8), -2)[..., -1:, :].sum(-1),
        "fp32, exp2": base_two * (1 / base_two.sum(-1, keepdims=True)),
        "fp32, random ulps": _off_by_an_ulp(noisy / noisy.sum(-1, keepdims=True), rng),
    }
    for name, y in forms.items():
        yield name, np.moveaxis(np.asarray(y), -1, problem.axis)


def _correct_matmul(kernel, inputs, tiling, rng):
    yield from _under(kernel, inputs, tiling, {"mmad": "serial"}, {"mmad": "tree16"})
    problem = kernel.problem_of(inputs)
    *_, other = itertools.islice(kernel.tilings(problem, get_chip("910B3")), 8)
    yield "another chip's tiling", run(kernel, inputs, tiling=other)
    a, b, bias = F32(inputs["a"]), F32(inputs["b"]), inputs.get("bias", F32(0))
    a, b = a.mT if problem.trans_a else a, b.mT if problem.trans_b else b
    quarters = np.array_split(np.arange(problem.k), 4)
    sums = {
        "fp32 BLAS": a @ b + bias,
        "fp32, split in four": sum(a[..., k] @ b[..., k, :] for k in quarters) + bias,
        "fp32, running sum backwards": sum(
            a[..., k, None] * b[..., k, None, :] for k in reversed(range(problem.k))
        )
        + bias,
    }
    for name, d in sums.items():
        yield name, np.where(d >= 0, d, d * F32(inputs.get("negative_slope", 1)))


def unlisted_faults(kernel, inputs, tiling, rng):
    """Each spoils the main output alone."""
    main = kernel.outputs[0]
    right = run(kernel, inputs, tiling=tiling)
    truth = named_outputs(kernel, kernel.definition(**inputs))[main]
    own = {"gdr": _wrong_gdr, "softmax": _wrong_softmax}.get(kernel.name, _wrong_matmul)
    along = kernel.problem_of(inputs).axis if kernel.name == "softmax" else -1
    spoilt = _wrong_anywhere(right[main], truth, along, rng)
    for name, x in itertools.chain(spoilt, own(kernel, inputs, tiling, right[main], rng)):
        yield name, right | {main: np.asarray(x).astype(right[main].dtype)}


def _wrong_anywhere(right, truth, along, rng):
    def changed(edit):
        x = np.float64(right)
        edit(x, x.reshape(-1, x.shape[-1]))
        return x

    def stale_row(x, rows):
        row = rng.integers(len(rows))
        rows[row] = rows[row - 1]

    def shifted_tail(x, rows):
        start = (x.shape[-1] - 2) // 16 * 16
        rows[-3:, start:] = np.roll(rows[-3:, start:], 1, axis=-1)

    def lost_value(x, rows):
        x.flat[rng.integers(x.size)] = 0

    def stray_nan(x, rows):
        x.flat[rng.integers(x.size)] = np.nan

    def faint_row(x, rows):
        lines, true = (np.moveaxis(y, along, -1) for y in (x, truth))
        line = tuple(rng.integers(n) for n in lines.shape[:-1])
        own = np.sqrt(np.mean((lines[line] - true[line]) ** 2))
        lines[line] += rng.uniform(4, 8) * own * rng.standard_normal(lines.shape[-1])

    def faint_gain(x, rows):
        x *= 1 + rng.uniform(4, 8) * np.linalg.norm(x - truth) / np.linalg.norm(truth)

    for edit in (stale_row, shifted_tail, lost_value, stray_nan, faint_row, faint_gain):
        yield edit.__name__.replace("_", " "), changed(edit)


def _with(kernel, inputs, tiling, stage, edit):
    """The main output once `edit` has changed an intermediate."""
    x = np.array(intermediates(kernel, inputs, names=[stage], tiling=tiling)[stage])
    edit(x)
    main = kernel.outputs[0]
    return intermediates(kernel, inputs, names=[main], given={stage: x}, tiling=tiling)[main]


def _wrong_gdr(kernel, inputs, tiling, right, rng):
    token, head = (rng.integers(n) for n in inputs["beta"].shape)
    beta = inputs["beta"].copy()
    beta[token, head] = 0
    yield "one update lost", run(kernel, inputs | {"beta": beta}, tiling=tiling)["out"]
    key = inputs["key"].copy()
    key[token, :, -16:] = 0
    yield "one fractal of k lost", run(kernel, inputs | {"key": key}, tiling=tiling)["out"]


def _wrong_softmax(kernel, inputs, tiling, right, rng):
    def drop_a_bin(sums):
        sums[0, rng.integers(max(sums.shape[1] - 1, 1))] = 0

    yield "a dropped bin", _with(kernel, inputs, tiling, "bin_sums", drop_a_bin)
    yield "doubled", 2 * np.float64(right)
    yield "all zeros", np.zeros_like(right)


def _wrong_matmul(kernel, inputs, tiling, right, rng):
    def lose_a_partial(partials):
        partials[rng.integers(len(partials)), ..., :16, :16] = 0

    yield "a lost partial", _with(kernel, inputs, tiling, "partials", lose_a_partial)
    a = inputs["a"].copy()
    a[..., 0, rng.integers(a.shape[-1])] = 0
    yield "one product lost", run(kernel, inputs | {"a": a}, tiling=tiling)[kernel.outputs[0]]


@dataclasses.dataclass(frozen=True)
class Subject:
    """A problem, and the options of its `random_inputs`, which the seeds take in turn."""

    kernel: object
    problem: object
    options: tuple = ({},)
    tiling: object = None

    def inputs(self, seed):
        package = {"gdr": gdr_jax, "softmax": softmax_jax}.get(self.kernel.name, streamk_jax)
        options = self.options[seed % len(self.options)]
        return package.random_inputs(self.problem, seed=seed, **options)
