"""Inputs that test a kernel of given sizes: each path, and the values that expose mistakes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdr_jax.cases import random_inputs
from gdr_jax.host import default_tiling
from gdr_jax.problem import Problem
from gdr_jax.tiling import CHUNK, Tiling, chunk_paths
from npu_model.kernel.operands import check_size


def cases_for(problem: Problem, tiling: Tiling | None) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each case's name, what it covers, and its inputs. Heads and widths are always `problem`'s."""
    by_token = 2 * problem.key_heads * problem.key_dim + problem.value_heads * (
        problem.value_dim + 2
    )
    state = problem.value_heads * problem.value_dim * problem.key_dim
    check_size("a case", sum(problem.lengths) * by_token + len(problem.lengths) * state)
    yield "typical", "keys with a mean cosine of 0.5; weak to strong decay", random_inputs(problem)
    yield (
        "correlated_keys",
        "nearly parallel keys and little decay, which strain the inverse",
        random_inputs(problem, seed=1, key_correlation=0.9, decay=0.002),
    )
    yield (
        "long_memory",
        "independent keys and a large state that hardly decays, so a lost state shows",
        random_inputs(problem, seed=2, key_correlation=0, decay=0.001, state_size=4),
    )
    if problem.has_g:
        yield (
            "strong_decay",
            "sums of g far below -100 within a chunk, where Exp underflows",
            random_inputs(problem, seed=3, decay=(3, 12)),
        )
    yield "special_values", "beta of 0, 1 and 1.9; zero, tiny and large rows", _special(problem)
    lengths = _lengths_for_each_path(problem, tiling or default_tiling(problem))
    yield (
        "tails",
        "packed sequences: an empty one, one token, full chunks, and a tail on each path",
        random_inputs(dataclasses.replace(problem, lengths=lengths), seed=5, decay=(0.002, 0.05)),
    )
    plain = dataclasses.replace(problem, lengths=(2 * CHUNK + 3,), has_g=not problem.has_g)
    name = "with_g" if plain.has_g else "without_g"
    yield (
        name,
        "the other path for g, from a zero state",
        random_inputs(plain, seed=6, state_size=0),
    )


def _lengths_for_each_path(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    tails = {chunk_paths(problem, tiling, rows): rows for rows in range(2, CHUNK)}
    return (CHUNK + 1, 0, 1, 2 * CHUNK, *sorted(tails.values()))


def _special(problem: Problem) -> dict[str, Any]:
    """No NaN or infinity: one would spread over its chunk and all later ones, and hide the rest."""
    inputs = random_inputs(problem, seed=4)
    for first, beta in enumerate((0, 1, 1.9)):
        inputs["beta"][first::7] = beta
    inputs["key"][3::11] = 0
    inputs["query"][4::13] = -0.0
    inputs["value"][5::17] *= np.float16(2**-16)
    inputs["value"][6::19] *= np.float16(200)
    if problem.has_g:
        inputs["g"][::5] = 0
        inputs["g"][40::97] = -200
    return inputs
