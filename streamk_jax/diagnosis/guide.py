"""The matmuls' places and other correct forms, for `diagnose`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_model.kernel.guide import Arrays, Guide, Implementation, Values, native
from npu_model.numerics import Arithmetic
from streamk_jax.definition import Problem, batch_shape, fused_problem_of, problem_of
from streamk_jax.exact.api import plan_for
from streamk_jax.tiling.schedules import Schedule
from streamk_jax.tiling.tiles import SCHEDULERS
from streamk_jax.tiling.tuning import tilings

# Multiply-adds above which an exact run takes seconds, so that only the needed ones are made.
_LARGE = 2**30


class MatmulGuide(Guide):
    """Tiles are numbered row by row. A split tile's core is the one with its first partial."""

    unit_ulps = 0.0

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.inputs)

    @functools.cached_property
    def plan(self) -> Schedule:
        return plan_for(self.problem, self.tiling)

    @property
    def is_large(self) -> bool:
        return self.problem.batches * self.problem.m * self.problem.n * self.problem.k > _LARGE

    def order_allowance(self, name: str, truth: Values) -> Values | None:
        """The rms error of a serial sum of random terms."""
        a, b = (np.asarray(self.inputs[operand], np.float64) for operand in "ab")
        rows = np.linalg.norm(a.mT if self.problem.trans_a else a, axis=-1, keepdims=True)
        columns = np.linalg.norm(b.mT if self.problem.trans_b else b, axis=-2, keepdims=True)
        allowance = np.nan_to_num(0.3 * 2.0**-24 * rows * columns, posinf=0)
        weights = self.weights(name, truth, truth.dtype)
        return np.broadcast_to(allowance if weights is None else allowance * weights, truth.shape)

    def alternatives(self, run: Callable[..., Arrays]) -> dict[str, Implementation]:
        """The other schedulers. Without a split, a serial Mmad is the least accurate order."""
        own = self.plan.tiling
        found: dict[str, Implementation] = {}
        serial = dataclasses.replace(self.arithmetic, mmad="serial")
        unsplit = dataclasses.replace(
            own, scheduler="data_parallel", split_k=False, shuffle_k=False
        )
        if self.is_large and self.problem.result_dtype != "float32":
            # The cast hides the order of the sum, and the backend's own stands for all of them.
            return {}
        for tiling in (
            () if self.is_large else itertools.islice(tilings(self.problem), len(SCHEDULERS))
        ):
            if tiling != own:
                found[f"scheduler {tiling.scheduler}"] = functools.partial(run, tiling=tiling)
        found["one serial sum"] = functools.partial(run, tiling=unsplit, arithmetic=serial)
        if self.problem.result_dtype == "float32":
            # Small products are lost only if they come after a large one, so direction matters.
            found["one serial sum, backwards"] = lambda inputs: run(
                self._reversed(inputs), tiling=unsplit, arithmetic=serial
            )
        return found

    def _reversed(self, inputs: Arrays) -> Arrays:
        k_axes = {"a": -2 if self.problem.trans_a else -1, "b": -1 if self.problem.trans_b else -2}
        return {**inputs, **{name: np.flip(inputs[name], axis) for name, axis in k_axes.items()}}

    def variations(self) -> dict[str, Arrays]:
        found = {"native": native(self.arithmetic)}
        if self.problem.operands == "hf32":
            found["hf32"] = dataclasses.replace(found["native"], hf32_bits=10)
        return {name: {"arithmetic": arithmetic} for name, arithmetic in found.items()}

    def trial_arithmetic(self) -> Arithmetic:
        return native(self.arithmetic) if self.is_large else self.arithmetic

    def locate(self, name: str, index: tuple[Values, ...]) -> dict[str, Values]:
        plan, items = self.plan, self.plan.table
        *leading, row, column = index
        partial = leading.pop(0) if name == "partials" else np.zeros_like(row)
        batches = batch_shape(*(np.asarray(self.inputs[operand]) for operand in "ab"))
        batch = np.ravel_multi_index(leading, batches) if leading else np.zeros_like(row)
        mi, ni = row // plan.tiling.base_m, column // plan.tiling.base_n
        # A tile with fewer partials than the array has room for keeps its first core.
        cores = np.zeros(
            (plan.batches, *plan.grid, int(items.k_index.max(initial=0)) + 1), np.int64
        )
        first = items.k_index == 0
        cores[items.batch_index[first], items.mi[first], items.ni[first]] = items.core[first, None]
        cores[items.batch_index, items.mi, items.ni, items.k_index] = items.core
        place = {"batch": batch} if leading else {}
        place |= {"partial": partial} if name == "partials" else {}
        place |= {"row": row, "column": column, "tile": mi * plan.grid[1] + ni}
        return place | {"core": cores[batch, mi, ni, partial]}


class LeakyReluGuide(MatmulGuide):
    """The slope shrinks the errors of negative values, so they are judged more finely."""

    def weights(self, name: str, truth: Values, dtype: np.dtype[Any]) -> Values | None:
        slope = fused_problem_of(self.inputs).negative_slope
        if name not in ("activation", "y") or slope <= 0:
            return None
        sums = np.nan_to_num(np.where(truth < 0, truth / slope, truth), posinf=0, neginf=0)
        # A sum that is nearly 0 may be rounded to the other side.
        near = 0.02 * abs(sums).max(axis=-1, keepdims=True)
        return np.where(sums < -near, slope, 1.0)
