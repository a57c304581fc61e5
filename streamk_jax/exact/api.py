"""`matmul` and `matmul_leaky_relu`, and the checked call behind them."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.kernel.operands import as_array, as_operand, float_operand, true_or_false
from npu_model.kernel.stages import Call, Layout, Recorder, Results
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic
from streamk_jax.definition import (
    ARGUMENTS,
    FusedProblem,
    Problem,
    as_slope,
    batch_shape,
    problem_of,
)
from streamk_jax.exact.k_split import most_partials
from streamk_jax.exact.quantized import STORED_TYPES, quantized_matmul
from streamk_jax.exact.stages import FUSED_STAGES, STAGES, Settings, compute
from streamk_jax.tiling.host import DEFAULT_CHIP, default_tiling
from streamk_jax.tiling.schedules import Schedule, schedule
from streamk_jax.tiling.tiles import Tiling, check_tiling

# One finely split tile makes `partials` up to `cores` times as large as the whole result.
MAX_UNASKED_PARTIALS = 2**26


def matmul(
    a: Float[ArrayLike, "... M K"],
    b: Float[ArrayLike, "... K N"],
    *,
    bias: Float[ArrayLike, "N"] | None = None,
    tiling: Tiling | None = None,
    out_dtype: DTypeLike | None = None,
    hf32: bool = False,
    trans_a: bool = False,
    trans_b: bool = False,
    format: Any = None,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "... M N"]:
    """A matrix product, summed in the order that a tiling gives it on the chip.

    `c = cast(((P0 + P1) + P2) + ...)`, where each P is an fp32 accumulator over one item's range
    of k, and P0 starts from `bias`. A tile that is not split has only P0.

    The bits equal those of the vendor's source run on a CPU with the same `arithmetic`. No chip
    was used, and the order inside an Mmad is an assumption. Infinities and NaN follow IEEE 754,
    and K = 0 gives the bias. Derivatives, in both modes, are those of `a @ b + bias` in fp32.

    Args:
        a: float16, bfloat16 or float32. float64 is read as float32, except under `FLOAT64`.
            Also int8 or int4, with an int32 bias and result, or one of the 950's 8-bit floats,
            whose result is float32 by default.
        b: Of the same type. The axes before the last two are a batch, and broadcast. As in
            `numpy.matmul`, either operand may be a vector.
        bias: Any float type. All batches share it.
        tiling: None for `default_tiling` on `chip`. It must fit the chip only if one is given.
        out_dtype: One of the same three types; None for that of `a`.
        hf32: Round float32 operands to HF32 first, which is faster on a chip and less precise.
        trans_a: `a` is [..., K, M].
        trans_b: `b` is [..., N, K].
        format: Cast both operands to this first, with any blocks along K: "int8", "int4",
            "float8_e4m3fn", "float8_e5m2", "hifloat8" or an MX format, or a `Rounding` of one, or a
            dict of one for "a" and one for "b". Such a product has no tiling.
        chip: A chip or its name, which must have the types. None takes the tiling of a 950PR. It
            does not set `arithmetic`.
        arithmetic: The hardware's choices.

    Returns:
        `c`. `FLOAT32` and `FLOAT64` give unrounded values in their own type.

    Raises:
        ValueError, TypeError: If the arguments do not fit together, or the tiling loses work.

    Example:
        >>> import numpy as np
        >>> a, b = np.zeros((1, 48), np.float32), np.ones((48, 1), np.float32)
        >>> a[0, [0, 16, 24]] = 2**24, 1, 1
        >>> split = Tiling(cores=4, base_m=16, base_n=16, base_k=16, single_core_k=16, k_l1=16)
        >>> [int(matmul(a, b, tiling=tiling).item()) - 2**24 for tiling in (None, split)]
        [0, 2]
    """
    operands, added = _as_matrices(a, b, bias, trans_a, trans_b)
    options = {"out_dtype": out_dtype, "chip": None if chip is None else get_chip(chip), **operands}
    if format is None and not any(operands[x].dtype.name in STORED_TYPES for x in "ab"):
        c = make_call(**options, hf32=hf32, tiling=tiling, arithmetic=arithmetic).stage("c")
    elif tiling is not None or true_or_false("hf32", hf32):
        raise ValueError("a product of integers or 8- or 4-bit floats takes no tiling and no hf32")
    else:
        c = quantized_matmul(**options, format=format, arithmetic=as_arithmetic(arithmetic))
    return _without(c, added)


def matmul_leaky_relu(
    a: Float[ArrayLike, "... M K"],
    b: Float[ArrayLike, "... K N"],
    *,
    bias: Float[ArrayLike, "N"] | None = None,
    negative_slope: Float[ArrayLike, ""] = 0.001,
    cast_first: bool = False,
    tiling: Tiling | None = None,
    out_dtype: DTypeLike | None = None,
    hf32: bool = False,
    trans_a: bool = False,
    trans_b: bool = False,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "... M N"]:
    """`matmul` and LeakyReLU as one kernel. The activation follows the whole sum over K.

    With d the fp32 sum of `matmul` and `f(x) = x if x >= 0 else x * negative_slope`:
    `y = cast(f(d))`, or with `cast_first`, `y = cast(f(cast(d)))`.

    The vendor's hand-written kernel is `cast_first=True` on float16. Its kernel on the Matmul API
    is `out_dtype=float32` with a bias. The default, a late cast, is what frameworks do. The
    derivative of f is 1 at 0 and the rounded slope below; casts pass derivatives unchanged.

    Args:
        a: As in `matmul`, like every argument that is not listed here.
        b: Likewise.
        negative_slope: Rounded to float16 where f runs in float16, otherwise to float32.
        cast_first: Activate the cast sum. The chips have no bfloat16 LeakyRelu, so a bfloat16
            one is widened, activated in float32 and cast again.

    Returns:
        `y`, typed as `matmul`'s result is.

    Example:
        >>> import numpy as np
        >>> a, b = np.float16([[-3]]), np.float16([[1]])
        >>> [hex(matmul_leaky_relu(a, b, cast_first=first).view("uint16").item())
        ...  for first in (True, False)]
        ['0x9a26', '0x9a25']
    """
    operands, added = _as_matrices(a, b, bias, trans_a, trans_b)
    options = {"out_dtype": out_dtype, "hf32": hf32, "tiling": tiling, "chip": chip, **operands}
    call = make_call(**options, arithmetic=arithmetic).activated(negative_slope, cast_first)
    return _without(call.stage("y"), added)


def _as_matrices(
    a: Any, b: Any, bias: Any, trans_a: bool, trans_b: bool
) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The arguments with each vector as a matrix, and the axes that this adds to the result."""
    options, added = {"bias": bias, "trans_a": trans_a, "trans_b": trans_b}, []
    for name, value, axis in (("a", a, -2), ("b", b, -1)):
        if value is None:
            raise ValueError(f"{name} is required")
        options[name] = x = as_array(name, value)
        if x.ndim == 1:
            true_or_false(f"trans_{name}", options[f"trans_{name}"])
            options |= {name: x[None] if name == "a" else x[:, None], f"trans_{name}": False}
            added.append(axis)
    return options, tuple(added)


def _without(c: Array, axes: tuple[int, ...]) -> Array:
    return c.squeeze(axes) if axes else c


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MatmulCall(Call):
    """A call of either kernel.

    Each intermediate is [..., M, N]. `partials` has one more axis in front, as long as the most
    items that any tile has, and a tile with fewer is padded with zeros. It is returned unasked only
    if it has at most 2**26 values.
    """

    problem: Problem
    plan: Schedule
    a: Any
    b: Any
    bias: Any  # zeros if there is none
    slope: Any = 0.0
    cast_first: bool | None = None  # None if there is no activation

    @property
    def stages(self) -> Collection[str]:
        return STAGES if self.cast_first is None else FUSED_STAGES

    @property
    def usual_stages(self) -> Collection[str]:
        plan = self.plan
        fits = most_partials(plan) * plan.batches * plan.m * plan.n <= MAX_UNASKED_PARTIALS
        return [name for name in self.stages if fits or name != "partials"]

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return *batch_shape(self.a, self.b), self.problem.m, self.problem.n

    def layouts(self) -> Mapping[str, Layout]:
        *intermediates, _ = self.stages
        partials = Layout("partials, ..., M, N", (most_partials(self.plan), *self.shape))
        layouts = dict.fromkeys(intermediates, Layout("..., M, N", self.shape))
        return layouts | {"partials": partials}

    def compute(self, record: Recorder) -> Results:
        settings = Settings(self.problem, self.plan, self.cast_first)
        arrays = self.a, self.b, self.bias, self.slope
        results: Results = compute(self.arithmetic, settings, arrays, record)
        return results

    def activated(self, negative_slope: Any, cast_first: bool) -> "MatmulCall":
        """This product followed by LeakyReLU, whose arguments are checked."""
        slope = as_operand(as_slope(negative_slope), self.arithmetic)
        cast_first = true_or_false("cast_first", cast_first)
        return self.replace(names=("y",), slope=slope, cast_first=cast_first)


def make_call(
    a: Any,
    b: Any,
    *,
    tiling: Tiling | None = None,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
    **options: Any,
) -> MatmulCall:
    """Checks the arguments of `matmul`.

    Example:
        >>> ones, tiling = np.ones((40, 1), np.float16), Tiling(4, 16, 16, 16, 16, 16)
        >>> make_call(ones.T, ones, tiling=tiling).stage("partials").ravel().tolist()
        [16.0, 16.0, 8.0]
    """
    for name in options:
        one_of("each input", name, ARGUMENTS)
    problem = problem_of({"a": a, "b": b, **options})
    plan, arithmetic = plan_for(problem, tiling, chip), as_arithmetic(arithmetic)
    bias = options["bias"] if problem.bias else np.zeros(problem.n, np.float32)
    arrays = {
        name: as_operand(float_operand(name, x), arithmetic)
        for name, x in (("a", a), ("b", b), ("bias", bias))
    }
    return MatmulCall(arithmetic=arithmetic, names=("c",), problem=problem, plan=plan, **arrays)


def make_fused_call(
    a: Any,
    b: Any,
    *,
    negative_slope: Any = FusedProblem.negative_slope,
    cast_first: bool = False,
    **arguments: Any,
) -> MatmulCall:
    """Checks the arguments of `matmul_leaky_relu`."""
    return make_call(a, b, **arguments).activated(negative_slope, cast_first)


def plan_for(problem: Problem, tiling: Tiling | None, chip: Chip | str | None = None) -> Schedule:
    """The schedule that the references follow; without a tiling, the chip's or a 950's default."""
    if tiling is None:
        tiling = _default_tiling(problem, get_chip(DEFAULT_CHIP if chip is None else chip))
    elif chip is not None:
        check_tiling(problem, tiling, get_chip(chip))
    return schedule(problem.m, problem.n, problem.k, tiling=tiling, batch=problem.batch)


_default_tiling = functools.lru_cache(maxsize=128)(default_tiling)
