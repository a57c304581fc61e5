"""Seeded inputs: ready cases, and those that test each path of a kernel of given sizes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
import numpy as np

from npu_model.compare.metrics import float_info
from npu_model.kernel.operands import check_size
from streamk_jax.definition import FLAGS, FusedProblem, Problem, check_problem
from streamk_jax.tiling.host import default_tiling
from streamk_jax.tiling.tiles import Tiling

_SAMPLE = FusedProblem(512, 128, 128, "float16")


def random_inputs(problem: Problem, *, seed: int = 0) -> dict[str, Any]:
    """Normal operands and bias, scaled so that the sums are about 1 and half are negative.

    Args:
        problem: The sizes and types. A `FusedProblem` gives inputs for `matmul_leaky_relu`.
        seed: The same seed gives the same arrays.

    Returns:
        NumPy arrays and options under the argument names of `matmul`.

    Example:
        >>> inputs = random_inputs(Problem(2, 3, 40, "float16", trans_b=True))
        >>> inputs["b"].shape, inputs["trans_b"]
        ((3, 40), True)
    """
    check_problem(problem)
    normal = np.random.default_rng(seed).standard_normal
    m, n, k, dtype = problem.m, problem.n, problem.k, jnp.dtype(problem.dtype)
    leading = () if problem.batch is None else (problem.batch,)
    a = normal((*leading, k, m) if problem.trans_a else (*leading, m, k), np.float32)
    b = normal((*leading, n, k) if problem.trans_b else (*leading, k, n), np.float32)
    inputs: dict[str, Any] = {"a": a.astype(dtype), "b": (b * max(k, 1) ** -0.5).astype(dtype)}
    if problem.bias:
        inputs["bias"] = normal(n, np.float32)
    inputs |= {name: True for name in FLAGS if getattr(problem, name)}
    if problem.out_dtype != "same":
        inputs["out_dtype"] = problem.out_dtype
    if isinstance(problem, FusedProblem):
        inputs |= {"negative_slope": problem.negative_slope, "cast_first": problem.cast_first}
    return inputs


def _cases(**problems: Problem) -> Mapping[str, Callable[..., dict[str, Any]]]:
    return MappingProxyType(
        {name: functools.partial(random_inputs, problem) for name, problem in problems.items()}
    )


CASES = _cases(
    stream_k=Problem(120, 200, 4200, "float16", bias=True),
    ragged=Problem(301, 333, 203, "float16", bias=True),
    transposed=Problem(70, 90, 4100, "float16", trans_a=True, trans_b=True, out_dtype="float32"),
    batched=Problem(40, 72, 4100, "float16", bias=True, batch=3),
    hybrid=Problem(1280, 1792, 4096, "float16"),
    bfloat16=Problem(50, 70, 4100, "bfloat16", bias=True),
    float32=Problem(50, 70, 2100, "float32", bias=True),
    hf32=Problem(50, 70, 2100, "float32", hf32=True),
    long_float32=Problem(10, 20, 70000, "float32", bias=True),
)
"""Functions that return inputs for `matmul`; each takes a `seed`."""

FUSED_CASES = _cases(
    basic=dataclasses.replace(_SAMPLE, cast_first=True),
    advanced=dataclasses.replace(_SAMPLE, bias=True, out_dtype="float32"),
    ragged=FusedProblem(301, 333, 203, "float16", bias=True),
    one_row=FusedProblem(1, 200, 100, "float16", cast_first=True),
    stream_k=FusedProblem(120, 200, 4200, "float16", bias=True, negative_slope=0.01),
    bfloat16=FusedProblem(50, 70, 100, "bfloat16", cast_first=True),
)
"""The same for `matmul_leaky_relu`. The first two are the vendor's two samples."""


def cases_for(problem: Problem, tiling: Tiling | None) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each case's name, what it covers, and its inputs. Types and options stay `problem`'s."""
    operands, result = (problem.m + problem.n) * problem.k, problem.m * problem.n
    check_size("a case", problem.batches * max(operands, result))
    tiling = tiling or default_tiling(problem)
    yield "typical", "normal operands, with sums of about 1", random_inputs(problem)
    yield "integers", "-1, 0 and 1, so that every order of sums has the same bits", _signs(problem)
    yield "scaled", "rows and columns of very different sizes", _scaled(problem)
    if min(problem.batches, problem.m, problem.n, problem.k):
        yield "special_values", "NaN, infinity, overflow, subnormals and -0", _special(problem)
    others = {
        "tails": (
            "a short tile on each side, and a tail of K",
            tiling.base_m + 9,
            tiling.base_n + 3,
            203,
        ),
        "one_row": ("M = 1, so a second vector core has no work", 1, min(problem.n, 300), 100),
        "long_k": ("few tiles and a long K, which Stream-K splits", 70, 90, 8203),
    }
    for seed, (name, (what, m, n, k)) in enumerate(others.items(), 4):
        yield name, what, random_inputs(dataclasses.replace(problem, m=m, n=n, k=k), seed=seed)


def _lines(inputs: dict[str, Any], problem: Problem) -> tuple[Any, Any]:
    """Views of a as [..., M, K] and of b as [..., N, K]."""
    a, b = inputs["a"], inputs["b"]
    return a.mT if problem.trans_a else a, b if problem.trans_b else b.mT


def _signs(problem: Problem) -> dict[str, Any]:
    inputs, rng = random_inputs(problem), np.random.default_rng(1)
    for name in ("a", "b", "bias") if problem.bias else ("a", "b"):
        inputs[name][...] = rng.integers(-1, 2, inputs[name].shape)
    return inputs


def _scaled(problem: Problem) -> dict[str, Any]:
    inputs, rng = random_inputs(problem, seed=2), np.random.default_rng(2)
    for lines in _lines(inputs, problem):
        lines[...] = lines * 2.0 ** rng.integers(-5, 6, (lines.shape[-2], 1))
    return inputs


def _special(problem: Problem) -> dict[str, Any]:
    inputs = random_inputs(problem, seed=3)
    rows, info = _lines(inputs, problem)[0], float_info(inputs["a"].dtype)
    # A wider type's largest value would overflow the accumulator, at a point set by the order.
    large, every = min(float(info.max), 2.0**100), slice(None)
    changes = (every, -0.0), (every, info.tiny / 4), (every, large), (0, np.inf), (-1, np.nan)
    for row, (where, value) in zip(range(1, problem.m), changes, strict=False):
        rows[..., row, where] = value
    return inputs
