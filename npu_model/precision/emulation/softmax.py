"""Finds `e / sum(e)` with `e = exp(x - max(x))`, as `jax.nn.softmax` and most users write it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.extend
import numpy as np

from npu_model.precision.emulation.primitives import float_type

_PASSING = ("broadcast_in_dim", "reshape", "convert_element_type", "stop_gradient")


class Softmax(NamedTuple):
    x: Any
    axis: int


def softmax_ending_in(division: Any, producers: Mapping[Any, Any]) -> Softmax | None:
    """The softmax over one axis whose last equation this is, if there is one."""

    def made_by(atom: Any, name: str, through: tuple[str, ...] = ()) -> Any:
        while not isinstance(atom, jax.extend.core.Literal) and atom in producers:
            equation = producers[atom]
            if equation.primitive.name == name:
                return equation
            if equation.primitive.name == "max" and through and _is_lowest(equation.invars[0]):
                atom = equation.invars[1]
            elif equation.primitive.name in through:
                atom = equation.invars[0]
            else:
                break
        return None

    if division.primitive.name != "div" or not (exp := made_by(division.invars[0], "exp")):
        return None
    total, sub = made_by(division.invars[1], "reduce_sum", _PASSING), made_by(exp.invars[0], "sub")
    if not (total and sub and made_by(total.invars[0], "exp", ("convert_element_type",)) is exp):
        return None
    x, peak = sub.invars[0], made_by(sub.invars[1], "reduce_max", _PASSING)
    axes = tuple(total.params["axes"])
    if not peak or peak.invars[0] is not x or tuple(peak.params["axes"]) != axes or len(axes) != 1:
        return None
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.aval.shape))
    in_place = sub.invars[1].aval.shape == division.invars[1].aval.shape == kept
    is_scalar = x.aval.ndim == 1 and x.aval.shape == division.outvars[0].aval.shape
    has_type = float_type(x.aval) in ("float16", "bfloat16", "float32")
    return Softmax(x, axes[0]) if (in_place or is_scalar) and has_type and x.aval.size else None


def _is_lowest(atom: Any) -> bool:
    return isinstance(atom, jax.extend.core.Literal) and bool(np.all(atom.val == -np.inf))
