"""Checks the intermediates that a caller supplies in place of computed ones."""

from collections.abc import Mapping

from jaxtyping import Array, ArrayLike

from npu_model.kernel.operands import given_stages
from npu_model.numerics import Arithmetic
from softmax_jax.inputs import operand
from softmax_jax.problem import Problem
from softmax_jax.tiling import Tiling


def checked_given(
    given: Mapping[str, ArrayLike] | None, problem: Problem, tiling: Tiling, arithmetic: Arithmetic
) -> dict[str, Array]:
    """Each array in the working type and in its stage's layout."""
    a1, r, a0 = problem.sizes
    before, after = problem.shape[: problem.axis], problem.shape[problem.axis + 1 :]
    sums = tiling.bins if tiling.template == "ara_online" else max(1, tiling.main_bins)
    reduced = "A1, A0", (a1, a0), (*before, *after), (*before, 1, *after)
    layouts = {
        "max": reduced,
        "exponentials": ("A1, R, A0", (a1, r, a0), problem.shape),
        "bin_sums": ("A1, bins, A0", (a1, sums, a0)),
        "sum": reduced,
    }
    checked = {}
    for name, value in given_stages(given, layouts).items():
        axes, shape, *like_x = layouts[name]
        array = operand(f"given[{name!r}]", value, arithmetic)
        if array.shape not in (shape, *like_x):
            raise ValueError(f"given[{name!r}] must be [{axes}] = {shape}; got {array.shape}")
        checked[name] = arithmetic.widen(array.reshape(shape))
    return checked
