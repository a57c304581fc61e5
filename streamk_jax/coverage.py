"""Inputs that test a kernel of given sizes: each path, and the values that expose mistakes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_model.compare.metrics import float_info
from npu_model.kernel.operands import check_size
from streamk_jax.cases import random_inputs
from streamk_jax.defaults import default_tiling
from streamk_jax.problem import Problem
from streamk_jax.tiling import Tiling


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
