"""The two kernels, with every rounding where they have it."""

from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from npu_model.numerics import EXACT, Arithmetic
from streamk_jax.stages import run_fused_stages, run_stages
from streamk_jax.tiling import Tiling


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
        b: Of the same type. The axes before the last two are a batch, and broadcast.
        bias: Any float type. All batches share it.
        tiling: None for `default_tiling` on a 950PR. It need not fit any chip's memories.
        out_dtype: One of the same three types; None for that of `a`.
        hf32: Round float32 operands to HF32 first, which is faster on a chip and less precise.
        trans_a: `a` is [..., K, M].
        trans_b: `b` is [..., N, K].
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
    return run_stages(
        a,
        b,
        bias=bias,
        tiling=tiling,
        out_dtype=out_dtype,
        hf32=hf32,
        trans_a=trans_a,
        trans_b=trans_b,
        arithmetic=arithmetic,
        names="c",
    )["c"]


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
    return run_fused_stages(
        a,
        b,
        bias=bias,
        negative_slope=negative_slope,
        cast_first=cast_first,
        tiling=tiling,
        out_dtype=out_dtype,
        hf32=hf32,
        trans_a=trans_a,
        trans_b=trans_b,
        arithmetic=arithmetic,
        names="y",
    )["y"]
