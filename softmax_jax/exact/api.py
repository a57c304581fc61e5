"""`softmax`, and the checked call from which its stages are read."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.kernel.operands import as_operand, float_operand
from npu_model.kernel.routes import Route
from npu_model.kernel.stages import Call, Layout, Recorder, Results
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic, working_types
from softmax_jax.definition import Problem, mask_of, problem_of
from softmax_jax.exact.stages import STAGES, Settings, compute, output
from softmax_jax.tiling.host import DEFAULT_CHIP, check_tiling, default_tiling, within_max_rank
from softmax_jax.tiling.tiles import TEMPLATES, Tiling


def softmax(
    x: Float[ArrayLike, "*shape"],
    axis: int = -1,
    *,
    where: Bool[ArrayLike, "..."] | None = None,
    template: str = "auto",
    chip: Chip | str | None = None,
    out_dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "*shape"]:
    """The Ascend 950's SoftmaxV2, with every sum in the kernel's order.

    Along `axis`, in fp32: `e = exp(x - max(x));  y = e / sum(e)`.

    The bits equal those of the kernel's source run on a CPU with the same `arithmetic`. No chip
    was used to confirm that arithmetic, and "ara_online" rests on published formulas alone.
    Derivatives of any order follow `dy = y (dx - sum(y dx))` and keep only y (and `where`).

    -inf gives exactly 0. A softmax that holds NaN or +inf, or only -inf, is all NaN.

    Args:
        x: float32, float16 or bfloat16, of any rank. float64 is rounded to the working type.
        axis: The one axis to normalise. It is static.
        where: The elements to include; it broadcasts to x. The others give 0, even if all are
            left out, and their values do not matter.
        template: "auto" for the vendor's choice, or "ara_recompute", "ara_full_load",
            "ara_online", "ar_recompute", "ar_full_load" or "ar_small_r". The last three need a
            contiguous axis.
        chip: The chip, or its name, that the template and its bins are chosen for. None is a
            950 with 64 vector cores. It does not set `arithmetic`.
        out_dtype: None for x's type, or float32 for a float16 x.
        batch_invariant: Choose the template without regard to the number of rows.
        tiling: A tiling of this problem, in place of the vendor's.
        arithmetic: The hardware's choices. With `FLOAT32` or `FLOAT64`, y is unrounded and in
            their own type, unless `out_dtype` names a 16-bit one.

    Returns:
        y, shaped like x. An empty x gives an empty y.

    Raises:
        ValueError, TypeError: If the axis or a type is wrong, or the template does not fit UB.

    Example:
        >>> softmax(np.float16([2, 2, 200]), where=np.array([True, True, False])).tolist()
        [0.5, 0.5, 0.0]
    """
    problem = _problem(x, axis, where, out_dtype, batch_invariant)
    with working_types(arithmetic):
        y_dtype = _y_dtype(problem, out_dtype, arithmetic)
        one_of("template", template, ("auto", *TEMPLATES))
        if 0 in problem.shape:
            return jnp.zeros(problem.shape, y_dtype)
        tiling = _tiling(problem, template, chip, tiling)
        settings = Settings(problem.axis, tiling.template, tiling.bin_size, y_dtype)
        x = as_operand(float_operand("x", x), arithmetic)
        y: Array = output(arithmetic, settings, x, mask_of(where, problem.shape))
    return y


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SoftmaxCall(Call):
    """A call of `softmax`.

    For x collapsed to [A1, R, A0], max and sum are [A1, A0], exponentials [A1, R, A0], and bin_sums
    [A1, main bins, A0], where a template without bins has one. ARA Online has a sum for every bin,
    relative to the maximum so far; it makes them from x and not from the exponentials. A given max,
    exponentials or sum may also keep the axes of x.
    """

    problem: Problem
    tiling: Tiling
    y_dtype: np.dtype[Any]
    x: Any
    where: Any

    @property
    def stages(self) -> Collection[str]:
        return STAGES

    @property
    def settings(self) -> Settings:
        return Settings(self.problem.axis, self.tiling.template, self.tiling.bin_size, self.y_dtype)

    @functools.cached_property
    def values(self) -> Results:
        """Every stage, as later stages read it."""
        return self.replace(names=tuple(STAGES), recomputed=False).run()

    def layouts(self) -> Mapping[str, Layout]:
        (a1, r, a0), shape, axis = self.problem.sizes, self.problem.shape, self.problem.axis
        before, after, tiling = shape[:axis], shape[axis + 1 :], self.tiling
        sums = tiling.bins if tiling.template == "ara_online" else max(1, tiling.main_bins)
        reduced = Layout("A1, A0", (a1, a0), also=((*before, *after), (*before, 1, *after)))
        return {
            "max": reduced,
            "exponentials": Layout("A1, R, A0", (a1, r, a0), also=(shape,)),
            "bin_sums": Layout("A1, bins, A0", (a1, sums, a0)),
            "sum": reduced,
        }

    def compute(self, record: Recorder) -> Results:
        results: Results = compute(self.arithmetic, self.settings, self.x, self.where, record)
        return results


def make_call(
    x: Any,
    axis: int = -1,
    *,
    where: Any = None,
    template: str = "auto",
    chip: Chip | str | None = None,
    out_dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> SoftmaxCall:
    """Checks the arguments of `softmax`. An empty x has no tiling, and is refused."""
    problem = _problem(x, axis, where, out_dtype, batch_invariant)
    return SoftmaxCall(
        arithmetic=as_arithmetic(arithmetic),
        names=("y",),
        problem=problem,
        tiling=_tiling(problem, template, chip, tiling),
        y_dtype=_y_dtype(problem, out_dtype, arithmetic),
        x=as_operand(float_operand("x", x), arithmetic),
        where=mask_of(where, problem.shape),
    )


def _before_its_cast(arithmetic: Arithmetic, x: Array, axis: int, dtype: str, chip: Chip) -> Array:
    """y in the working type, for an `x` whose values have `dtype`."""
    like = np.broadcast_to(np.zeros((), jnp.dtype(dtype)), x.shape)
    tiling = _tiling(_problem(like, axis, None, None, False), "auto", chip, None)
    settings = Settings(axis, tiling.template, tiling.bin_size, arithmetic.dtype, casts=False)
    with working_types(arithmetic):
        y: Array = output(arithmetic, settings, x, None)
    return y


ROUTE = Route("softmax", _before_its_cast)


def _problem(x: Any, axis: int, where: Any, out_dtype: Any, batch_invariant: bool) -> Problem:
    options = {"out_dtype": out_dtype, "batch_invariant": batch_invariant}
    return problem_of({"x": x, "axis": axis, "where": where} | options)


def _y_dtype(problem: Problem, out_dtype: Any, arithmetic: Arithmetic) -> np.dtype[Any]:
    if arithmetic.narrowing == "none" and (out_dtype is None or problem.y_dtype.itemsize > 2):
        return arithmetic.dtype
    return problem.y_dtype


def _tiling(
    problem: Problem, template: str, chip: Chip | str | None, tiling: Tiling | None
) -> Tiling:
    problem = within_max_rank(problem)
    if tiling is None:
        return default_tiling(problem, DEFAULT_CHIP if chip is None else chip, template=template)
    check_tiling(problem, tiling, None if chip is None else get_chip(chip))
    if template not in ("auto", tiling.template):
        raise ValueError(
            f"template must be 'auto' or the tiling's {tiling.template!r}; got {template!r}"
        )
    return tiling
