"""The two entry points: the kernel's output, and any of its intermediates."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.kernel.faults import Fault, find_mistake
from npu_model.kernel.operands import stage_names
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import working_types
from softmax_jax.derivative import output
from softmax_jax.given import checked_given
from softmax_jax.host import DEFAULT_CHIP, check_tiling, default_tiling, within_max_rank
from softmax_jax.inputs import mask_of, operand, problem_of
from softmax_jax.mistakes import MISTAKES, Call
from softmax_jax.problem import Problem
from softmax_jax.stages import STAGES, Settings, selected_stages
from softmax_jax.templates import TEMPLATES
from softmax_jax.tiling import Tiling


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
        settings = Settings(problem.axis, tiling.template, tiling.bin_size, y_dtype, arithmetic)
        y: Array = output(settings, operand("x", x, arithmetic), mask_of(where, problem.shape))
    return y


def run_stages(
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
    names: Iterable[str] | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    recomputed: bool = False,
    fault: str | Fault | None = None,
) -> dict[str, Array]:
    """Runs `softmax`, whose arguments it shares, and returns intermediates by name.

    They are in the working type, for x collapsed to [A1, R, A0]: max and sum are [A1, A0],
    exponentials [A1, R, A0], and bin_sums [A1, main bins, A0], where a template without bins has
    one. ARA Online has a sum for every bin, relative to the maximum so far; it makes them from x
    and not from the exponentials.

    Args:
        names: Keys of `KERNEL.stages`; None for all.
        given: Arrays in that layout, which later stages read in place of the named intermediates.
            max, exponentials and sum may also keep the axes of x.
        recomputed: Return a given intermediate as its stage computes it, not as given. With
            all of a dump given, one run then judges each stage on the dump's own inputs.
        fault: One of `KERNEL.faults`, or its name, to get that fault's wrong results.

    Returns:
        The arrays, in the order of `names`.

    Example:
        >>> run_stages(np.zeros((700, 2), np.float32), 0)["bin_sums"][0, :, 0].tolist()
        [256.0, 188.0, 128.0, 128.0]
    """
    problem = _problem(x, axis, where, out_dtype, batch_invariant)
    tiling = _tiling(problem, template, chip, tiling)
    wanted = stage_names(names, STAGES)
    with working_types(arithmetic):
        y_dtype = _y_dtype(problem, out_dtype, arithmetic)
        settings = Settings(problem.axis, tiling.template, tiling.bin_size, y_dtype, arithmetic)
        arrays = operand("x", x, arithmetic), mask_of(where, problem.shape)
        known = checked_given(given, problem, tiling, arithmetic)
        wrong = {}
        if fault is not None:
            mistake = find_mistake(fault, MISTAKES)
            right = known | selected_stages(settings, _others(known), *arrays, known)
            call = Call(problem, tiling, settings, *arrays, right)
            wrong = {mistake.stage: mistake.recipe(call)}
        results = (
            selected_stages(settings, tuple(sorted(set(wanted))), *arrays, wrong | known) | wrong
        )
    return {name: (results if recomputed else results | known)[name] for name in wanted}


def _others(known: Mapping[str, Array]) -> tuple[str, ...]:
    return tuple(sorted(STAGES.keys() - known.keys()))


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
