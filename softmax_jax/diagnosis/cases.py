"""Seeded inputs: ready cases, and those that test each path of a kernel of given sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from npu_model.arguments import whole_number
from npu_model.compare.metrics import float_info
from npu_model.kernel.operands import check_size
from softmax_jax.definition import Problem, check_problem
from softmax_jax.tiling.host import default_tiling
from softmax_jax.tiling.tiles import Tiling

# Odd lengths on both sides of each template's range, so that every one has a tail.
_LENGTHS = (13, 101, 1411, 5003, 70001)
_MOST_VALUES = 2**22


def random_inputs(
    problem: Problem, *, seed: int = 0, spread: float = 2.0, mean: float = 0.0, masked_rows: int = 0
) -> dict[str, Any]:
    """Normally distributed logits.

    Args:
        problem: The sizes and types.
        seed: The same seed gives the same array.
        spread: The standard deviation. A wide one makes y nearly one-hot, which hides errors
            in the sum.
        mean: The mean. It leaves the true y as it is.
        masked_rows: How many values at the start of the axis are -inf, as under left padding.

    Returns:
        A NumPy `x` and the static arguments, under the argument names of `softmax`.

    Example:
        >>> inputs = random_inputs(Problem((2, 300, 8), 1, "bfloat16"), seed=1)
        >>> inputs["x"].dtype.name, inputs["axis"]
        ('bfloat16', 1)
    """
    check_problem(problem)
    if not spread >= 0:
        raise ValueError(f"spread must be at least 0; got {spread}")
    x = np.random.default_rng(seed).normal(mean, spread, problem.sizes)
    x[:, : whole_number("masked_rows", masked_rows, least=0, most=problem.sizes[1])] = -np.inf
    inputs = {"x": x.reshape(problem.shape).astype(problem.x_dtype), "axis": problem.axis}
    options = {"out_dtype": problem.out_dtype, "batch_invariant": problem.batch_invariant}
    return inputs | {name: value for name, value in options.items() if value}


def _case(*sizes: Any, **options: Any) -> Callable[..., dict[str, Any]]:
    return functools.partial(random_inputs, Problem(*sizes), **options)


CASES: Mapping[str, Callable[..., dict[str, Any]]] = MappingProxyType(
    {
        "folded_bins": _case((2, 700, 40), 1, "float16"),
        "many_bins": _case((1, 4097, 16), 1, "float32"),
        "left_padded": _case((2, 700, 40), 1, "float16", masked_rows=200),
        "far_below_zero": _case((1, 300, 24), 1, "float32", mean=-200),
        "far_above_zero": _case((1, 256, 24), 1, "float32", mean=200),
        "short_columns": _case((3, 21, 70), 1, "bfloat16"),
        "attention_rows": _case((2, 48, 200), -1, "float16", "float32"),
        "vocabulary": _case((2, 50257), -1, "float32"),
        "few_classes": _case((200, 10), -1, "float32"),
    }
)
"""Functions that return inputs for `softmax`; each takes the options of `random_inputs`."""


def cases_for(problem: Problem, tiling: Tiling | None) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each case's name, what it covers, and its inputs. The types are always `problem`'s."""
    check_size("a case", math.prod(problem.shape))
    tiling, r = tiling or default_tiling(problem), problem.sizes[1]
    yield "typical", "normal logits", random_inputs(problem)
    yield "flat", "nearly equal logits, so any lost term shows", random_inputs(problem, spread=0.1)
    for side, mean in (("below", -200), ("above", 200)):
        why = "which exp cannot hold unless the true maximum is subtracted"
        yield f"far_{side}_zero", f"logits near {mean}, {why}", random_inputs(problem, mean=mean)
    inputs = random_inputs(problem, seed=1)
    _by_softmax(inputs, problem)[..., -1] = 100
    yield "late_maximum", "nearly all the weight on the last element", inputs
    masked = min(max(tiling.bin_size, r // 2), r - 1)
    inputs = random_inputs(problem, seed=2, masked_rows=masked)
    yield "left_padded", f"the first {masked} elements are -inf", inputs
    yield "special_values", "NaN, infinities and the type's extremes", _special(problem)
    yield from _other_lengths(problem)


def _by_softmax(inputs: dict[str, Any], problem: Problem) -> Any:
    """A view of x as [A1, A0, R]."""
    return inputs["x"].reshape(problem.sizes).swapaxes(1, 2)


def _special(problem: Problem) -> dict[str, Any]:
    inputs, largest = random_inputs(problem, seed=3), float_info(problem.x_dtype).max
    x, every = _by_softmax(inputs, problem), slice(None)
    changes = (0, -largest), (-1, largest), (0, np.inf), (-1, np.nan), (every, -np.inf), (every, 0)
    for softmax, (where, value) in zip(np.ndindex(x.shape[:2]), changes, strict=False):
        x[softmax][where] = value
    return inputs


def _other_lengths(problem: Problem) -> Iterator[tuple[str, str, dict[str, Any]]]:
    a0, seen = problem.sizes[2], set()
    for r in _LENGTHS:
        shape = (3, r) if a0 == 1 else (2, r, min(a0, 64) + 1)
        if math.prod(shape) > _MOST_VALUES:
            return
        other = dataclasses.replace(problem, shape=shape, axis=1)
        tiling = default_tiling(other)
        if (path := (tiling.template, tiling.bins > 1)) not in seen:
            seen.add(path)
            what = f"an odd shape, for which the vendor picks {tiling.template}"
            yield f"tails_{r}", what, random_inputs(other, seed=r, spread=1)
