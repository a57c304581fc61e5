"""Softmax's places and other correct forms, for `diagnose`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_model.compare.metrics import ulp
from npu_model.kernel.guide import Arrays, Guide, Implementation, Values
from softmax_jax.definition import Problem, problem_of
from softmax_jax.tiling.host import default_tiling, tilings, within_max_rank
from softmax_jax.tiling.tiles import TEMPLATES, Tiling

_ONE_FOR_EACH_SOFTMAX = ("max", "sum")
_UNIT = 2.0**-24


def added_one_by_one(inputs: Arrays) -> dict[str, Values]:
    """fp32 softmax with a running sum, the least accurate order that is still correct."""
    problem = problem_of(inputs)
    where = True if inputs.get("where") is None else np.asarray(inputs["where"])
    x = np.where(where, np.asarray(inputs["x"], np.float32), -np.inf).reshape(problem.sizes)
    e = np.exp(x - x.max(axis=1, keepdims=True))
    total = np.cumsum(e, axis=1, dtype=np.float32)[:, -1]
    y = np.where(where, (e / total[:, None]).reshape(problem.shape), 0)
    return {"exponentials": e, "sum": total, "y": y.astype(problem.y_dtype)}


class SoftmaxGuide(Guide):
    """A row is one softmax, and every error is relative."""

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.inputs)

    @functools.cached_property
    def tiles(self) -> Tiling:
        tiling: Tiling = self.tiling or default_tiling(within_max_rank(self.problem))
        return tiling

    def gather(self, observed: Arrays) -> dict[str, Any]:
        """Intermediates may keep the axes of x."""
        a1, r, a0 = self.problem.sizes
        shapes = {"exponentials": (a1, r, a0), "max": (a1, a0), "sum": (a1, a0)}
        return {
            name: np.reshape(x, shapes[name])
            if name in shapes and np.size(x) == math.prod(shapes[name])
            else x
            for name, x in observed.items()
        }

    def as_rows(self, name: str, x: Values) -> Values:
        if name in _ONE_FOR_EACH_SOFTMAX:
            return x.reshape(1, 1, -1) if x.shape[1] == 1 else x[None]
        a1, _, a0 = self.problem.sizes
        return x.reshape(1, a1, -1) if a0 == 1 else x.reshape(a1, -1, a0).swapaxes(1, 2)

    def weights(self, name: str, truth: Values, dtype: np.dtype[Any]) -> Values | None:
        return np.maximum(ulp(truth, dtype), 2.0**-126)

    def order_allowance(self, name: str, truth: Values) -> Values | None:
        if name == "max":
            return None
        # Each of R additions errs by up to 0.42 units rms, and six deviations are allowed.
        units: Any = 0.0 if name == "exponentials" else 2.5 * self.problem.sizes[1] ** 0.5
        if name in ("exponentials", "y"):
            # Another form rounds another argument of exp, such as (x - max) log2(e).
            units = units + 2 * abs(np.log(np.fmax(truth, 2.0**-126)))
        allowance: Values = np.nan_to_num(truth) * units * _UNIT
        return allowance

    def alternatives(self, run: Callable[..., Arrays]) -> dict[str, Implementation]:
        found: dict[str, Implementation] = {"a running sum": added_one_by_one}
        usual = {t.template: t for t in reversed([*tilings(within_max_rank(self.problem))])}
        for name in TEMPLATES:
            if name in usual and usual[name] != self.tiles:
                found[f"template {name}"] = functools.partial(run, tiling=usual[name])
        return found

    def locate(self, name: str, index: tuple[Values, ...]) -> dict[str, Values]:
        tiling = self.tiles
        if name == "y":
            flat = np.ravel_multi_index(index, self.problem.shape or (1,))
            index = np.unravel_index(flat, self.problem.sizes)
        outer, *along, inner = index
        place = {"a1": outer, "a0": inner}
        if along and name != "bin_sums":
            place["r"] = along[0]
        if along:
            place["bin"] = along[0] if name == "bin_sums" else along[0] // tiling.bin_size
        # With R = 1 the tiling counts all elements along one axis.
        outer, inner = np.divmod(outer * self.problem.sizes[2] + inner, tiling.a0)
        if tiling.by_rows:
            tile = outer // tiling.tile_len
        else:
            tile = outer * tiling.tiles_across + inner // tiling.tile_len
        item = outer if tiling.template == "ar_full_load" else tile
        return place | {"tile": tile, "core": item // tiling.items_per_core}
