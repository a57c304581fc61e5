"""Seeded inputs: ready cases, and those that test each path of a kernel of given sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gdr_jax.definition import Problem, check_problem
from gdr_jax.exact.loop import value_counts
from gdr_jax.tiling.host import default_tiling
from gdr_jax.tiling.tiles import CHUNK, Tiling, chunk_paths
from npu_model.compare.metrics import Floats
from npu_model.kernel.operands import check_size
from npu_model.kernel.sizes import check_results

Shape = tuple[int, ...]

_VALUES_AT_ONCE = 2**18


def random_inputs(
    problem: Problem,
    *,
    seed: int = 0,
    key_correlation: float = 0.5,
    decay: float | tuple[float, float] = (0.002, 0.5),
    state_size: float = 0.1,
) -> dict[str, Any]:
    """Inputs like a trained layer's: unit queries and keys, normal values, beta in (0, 1).

    Args:
        problem: The sizes.
        seed: The same seed gives the same arrays.
        key_correlation: About the mean cosine between the keys of a head, from 0 to 1.
            Independent keys make A small, which hides errors in the inverse.
        decay: The mean of -g for each token; or that of the first and of the last head, with
            the heads between spaced geometrically. Strong decay hides errors in the state.
        state_size: The standard deviation of the initial state.

    Returns:
        NumPy arrays of the kernel's types under the argument names of `reference`. The scale
        is `Dk ** -0.5`.

    Example:
        >>> inputs = random_inputs(Problem((70, 5), 1, 2, 64, 32), seed=1)
        >>> inputs["initial_state"].shape
        (2, 2, 32, 64)
    """
    check_problem(problem)
    if not 0 <= key_correlation <= 1:
        raise ValueError(f"key_correlation must be from 0 to 1; got {key_correlation}")
    rates = _decay_rates(decay, problem.value_heads)
    rng = np.random.default_rng(seed)
    tokens, heads = sum(problem.lengths), problem.value_heads
    keys = tokens, problem.key_heads, problem.key_dim
    states = len(problem.lengths), heads, problem.value_dim, problem.key_dim
    query = _in_float16(keys, lambda _, shape: _unit(rng.standard_normal(shape)))
    own, shared = rng.standard_normal(keys), _unit(rng.standard_normal(keys[1:]))

    def key(rows: slice, _: Shape) -> Floats:
        return _unit(
            key_correlation**0.5 * shared + (1 - key_correlation) ** 0.5 * _unit(own[rows])
        )

    inputs: dict[str, Any] = {
        "query": query,
        "key": _in_float16(keys, key),
        "value": _in_float16(
            (tokens, heads, problem.value_dim), lambda _, shape: rng.standard_normal(shape)
        ),
        "beta": (1 / (1 + np.exp(-rng.standard_normal((tokens, heads))))).astype(np.float16),
        "initial_state": _in_float16(states, lambda _, shape: rng.normal(0, state_size, shape)),
    }
    inputs["actual_seq_lengths"] = np.array(problem.lengths, np.int32)
    if problem.has_g:
        inputs["g"] = (-rates * rng.uniform(0, 2, (tokens, heads))).astype(np.float32)
    return inputs | {"scale": np.array(problem.key_dim**-0.5, np.float32)}


def _in_float16(shape: Shape, make: Callable[[slice, Shape], Floats]) -> NDArray[np.float16]:
    """Calls `make` for a few rows at a time, since all of them in float64 could take gigabytes."""
    values = np.empty(shape, np.float16)
    step = max(_VALUES_AT_ONCE // math.prod(shape[1:]), 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        values[rows] = make(rows, values[rows].shape)
    return values


def _unit(x: Floats) -> Floats:
    unit: Floats = x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-30)
    return unit


def _decay_rates(decay: float | tuple[float, float], heads: int) -> Floats:
    ends = np.asarray(decay, np.float64)
    if ends.shape == () and ends >= 0:
        return np.full(heads, ends)
    if ends.shape == (2,) and (ends > 0).all():
        return np.geomspace(ends[0], ends[1], heads)
    raise ValueError(f"decay must be a rate of at least 0, or two positive rates; got {decay}")


def _case(*sizes: Any, **options: Any) -> Callable[..., dict[str, Any]]:
    return functools.partial(random_inputs, Problem(*sizes), **options)


CASES: Mapping[str, Callable[..., dict[str, Any]]] = MappingProxyType(
    {
        "correlated": _case((200,), 2, 4, 128, 128),
        "full_chunks": _case((128,), 1, 1, 128, 128, key_correlation=0),
        "strong_decay": _case((200,), 2, 4, 128, 128, decay=(1, 10)),
        "packed": _case((64, 0, 1, 77), 1, 2, 80, 48),
        "grouped_heads": _case((72,), 2, 6, 64, 64),
        "many_heads": _case((64,), 4, 16, 96, 16),
        "no_decay": _case((70,), 1, 1, 63, 144, False, state_size=0),
        "wide_keys": _case((130,), 1, 1, 144, 96),
    }
)
"""Functions that return inputs for `reference`; each takes the options of `random_inputs`."""


def cases_for(problem: Problem, tiling: Tiling | None) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each case's name, what it covers, and its inputs. Heads and widths are always `problem`'s."""
    by_token = 2 * problem.key_heads * problem.key_dim + problem.value_heads * (
        problem.value_dim + 2
    )
    state = problem.value_heads * problem.value_dim * problem.key_dim
    check_size("a case", sum(problem.lengths) * by_token + len(problem.lengths) * state)
    check_results(value_counts(problem))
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
