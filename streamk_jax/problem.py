"""The sizes and types of one call: everything that a kernel's control flow depends on."""

import dataclasses
import math
import numbers
from typing import Any

from npu_model.arguments import whole_number
from npu_model.chips import Chip
from npu_model.kernel.operands import true_or_false, type_name

# Item maps index in int32.
MAX_SIZE = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Problem:
    """One product `[M, K] @ [K, N]`, or a batch of them.

    Attributes:
        m: Rows of the result. Any of the three sizes may be 0.
        n: Columns of the result.
        k: The length of each sum.
        dtype: The operands' type: float16, bfloat16 or float32. It is kept as its name.
        trans_a: A is stored as [K, M].
        trans_b: B is stored as [N, K].
        hf32: float32 operands are rounded to HF32. It has no effect on 16-bit ones.
        bias: There is a bias of N values, which all batches share.
        b_nz: B is stored in the NZ format. Only the tiling depends on it.
        batch: The number of products, or None for the operator that has no batch axis.
        out_dtype: The result's type, or "same" for that of the operands.

    Example:
        >>> Problem(64, 128, 3072, "bf16").result_dtype
        'bfloat16'
    """

    m: int
    n: int
    k: int
    dtype: str
    trans_a: bool = False
    trans_b: bool = False
    hf32: bool = False
    bias: bool = False
    b_nz: bool = False
    batch: int | None = None
    _: dataclasses.KW_ONLY
    out_dtype: str = "same"

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"dtype": type_name("dtype", self.dtype)}
        for name in ("m", "n", "k") if self.batch is None else ("m", "n", "k", "batch"):
            checked[name] = whole_number(name, getattr(self, name), least=0, most=MAX_SIZE)
        for name in ("trans_a", "trans_b", "hf32", "bias", "b_nz"):
            checked[name] = true_or_false(name, getattr(self, name))
        same = self.out_dtype is None or str(self.out_dtype) == "same"
        checked["out_dtype"] = "same" if same else type_name("out_dtype", self.out_dtype)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def result_dtype(self) -> str:
        """The name of the result's type."""
        return self.dtype if self.out_dtype == "same" else self.out_dtype

    @property
    def element_bytes(self) -> int:
        """Bytes in one value of A or B."""
        return 4 if self.dtype == "float32" else 2

    @property
    def batches(self) -> int:
        """The number of products: 1 if there is no batch axis."""
        return 1 if self.batch is None else self.batch

    @property
    def full_float32(self) -> bool:
        """Whether the cube multiplies all 24 bits of float32 operands."""
        return self.dtype == "float32" and not self.hf32

    @property
    def operands(self) -> str:
        """What the cube multiplies, as `Arithmetic.matmul_add` names it."""
        if self.dtype != "float32":
            return "16-bit"
        return "hf32" if self.hf32 else "float32"


@dataclasses.dataclass(frozen=True)
class FusedProblem(Problem):
    """A product followed by LeakyReLU.

    Attributes:
        negative_slope: The factor for negative values, before it is rounded to their type.
        cast_first: Cast the sum to the result's type and activate that, not the fp32 sum.
    """

    _: dataclasses.KW_ONLY
    negative_slope: float = 0.001
    cast_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        slope: Any = self.negative_slope
        if isinstance(slope, bool) or not isinstance(slope, numbers.Real):
            raise TypeError(f"negative_slope must be a number; got {slope!r}")
        if not math.isfinite(slope):
            raise ValueError(f"negative_slope must be finite; got {slope}")
        object.__setattr__(self, "negative_slope", float(slope))
        object.__setattr__(self, "cast_first", true_or_false("cast_first", self.cast_first))


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a streamk_jax.Problem; got {problem!r}")


def check_types(problem: Problem, chip: Chip) -> None:
    """Raises if the problem needs a type that the chip lacks."""
    if chip["bf16"] == "none" and "bfloat16" in (problem.dtype, problem.result_dtype):
        name = "dtype" if problem.dtype == "bfloat16" else "out_dtype"
        raise TypeError(f"{name} is bfloat16, which the {chip.name} lacks; use float16")
    if chip.family == "310P" and problem.dtype == "float32":
        raise TypeError(
            f"dtype is float32, but the {chip.name}'s cube has neither it nor HF32; use float16"
        )
