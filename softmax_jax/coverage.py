"""Inputs that test a kernel of given sizes: each path, and the values that expose mistakes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_model.compare.metrics import float_info
from npu_model.kernel.operands import check_size
from softmax_jax.cases import random_inputs
from softmax_jax.host import default_tiling
from softmax_jax.problem import Problem
from softmax_jax.tiling import Tiling

# Odd lengths on both sides of each template's range, so that every one has a tail.
_LENGTHS = (13, 101, 1411, 5003, 70001)
_MOST_VALUES = 2**22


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
