"""The kernel's matrix products: on the cube in fp16, and on the vector unit in fp32."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from npu_model.isa.types import FRACTAL, REPEAT_BYTES
from npu_model.numerics import EXACT, Arithmetic, mmad
from npu_model.numerics.arithmetic import as_arithmetic

LANES = REPEAT_BYTES // 4  # fp32 values in one vector repeat


def hi_lo_split(
    x: Float[Array, "..."], *, arithmetic: Arithmetic = EXACT
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Two fp16 values whose sum holds up to 22 bits of `x`.

    `hi = fp16(x);  lo = fp16(x - hi)`. The residual is not rescaled, so it is an fp16 subnormal
    once `|x|` is below 1/4, and holds fewer bits.

    Args:
        x: The values.
        arithmetic: How to round.

    Returns:
        `(hi, lo)`, in the working type.

    Example:
        >>> [float(part) for part in hi_lo_split(2049.0)]
        [2048.0, 1.0]
    """
    return _split(x, "x", as_arithmetic(arithmetic))


def _split(x: Array, site: str, arithmetic: Arithmetic) -> tuple[Array, Array]:
    hi = arithmetic.round_to(x, np.float16, site=f"{site}.hi")
    return hi, arithmetic.round_to(arithmetic.sub(x, hi), np.float16, site=f"{site}.lo")


@dataclasses.dataclass(frozen=True)
class Cube:
    """Products on the cube. An operand is the list of its fp16 parts."""

    arithmetic: Arithmetic
    split: bool

    def plain(self, x: Array, site: str) -> list[Array]:
        return [self.arithmetic.round_to(x, np.float16, site=site)]

    def compensated(self, x: Array, site: str) -> list[Array]:
        if self.split and self.arithmetic.narrowing != "none":
            return list(_split(x, site, self.arithmetic))
        return self.plain(x, f"{site}.hi")

    def product(self, *terms: tuple[Sequence[Array], Sequence[Array]]) -> Array:
        """The sum of the `left @ right` in `terms`, in one accumulator.

        Within a term the order is hi hi, lo hi, hi lo, lo lo. Mmads into one accumulator equal a
        single Mmad over their operands joined along K, which compiles to one loop.
        """
        total = jnp.zeros((), self.arithmetic.dtype)
        for left, right in terms:
            a = jnp.concatenate([_whole_fractals(part, -1) for part in left] * len(right), -1)
            # A repeat compiles to a vector loop, which a concatenation does not.
            parts = jnp.stack([_whole_fractals(part, -2) for part in right], -3)
            b = jnp.repeat(parts, len(left), -3).reshape(*a.mT.shape[:-1], parts.shape[-1])
            total = self.arithmetic.matmul_add(total, a, b)
        return total


def _whole_fractals(x: Array, axis: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % FRACTAL)
    return jnp.pad(x, widths) if widths[axis][1] else x


def axpy_product(
    a: Float[Array, "M K"],
    b: Float[Array, "K N"],
    arithmetic: Arithmetic,
    *,
    start: Float[Array, "M N"] | None = None,
    used: Bool[Array, "M K"] | None = None,
) -> Float[Array, "M N"]:
    """`start + a @ b` as one Axpy for each k, ascending, from +0 if there is no `start`.

    Entries of `a` that are not `used` are skipped, which differs from adding a zero: it keeps
    a -0 and lets no NaN of `b` in.
    """
    start = jnp.zeros((len(a), b.shape[1]), a.dtype) if start is None else start
    masks = () if used is None else (used,)
    return arithmetic.chain("axpy", _axpys, _masked_product, start, a, b, *masks)


def _masked_product(start: Array, a: Array, b: Array, used: Array | None = None) -> Array:
    return mmad.native(start, a if used is None else jnp.where(used, a, 0), b)


def _axpys(
    arithmetic: Arithmetic, start: Array, a: Array, b: Array, used: Array | None = None
) -> Array:
    def axpy(total: Array, term: tuple[Array, Array, Array | None]) -> tuple[Array, None]:
        column, row, wanted = term
        added = arithmetic.multiply_add(column[:, None], row, total)
        return added if wanted is None else jnp.where(wanted[:, None], added, total), None

    return lax.scan(axpy, start, (a.T, b, None if used is None else used.T))[0]


def row_dots(
    x: Float[Array, "M Dk"], y: Float[Array, "N Dk"], arithmetic: Arithmetic
) -> Float[Array, "M N"]:
    """`x @ y.T` from rounded products: a tree for each whole 64, then the rest one by one."""
    return arithmetic.chain("dot", _dots, _product_of_rows, x, y)


def _product_of_rows(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y.T, precision=lax.Precision.HIGHEST)


def _dots(arithmetic: Arithmetic, x: Array, y: Array) -> Array:
    def add_group(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        products = arithmetic.mul(group[0][:, :, None], group[1][:, None, :])
        return arithmetic.add(total, arithmetic.tree_sum(products, axis=0)), None

    total = jnp.zeros((len(x), len(y)), x.dtype)
    whole = x.shape[1] // LANES * LANES
    for columns, width in ((slice(whole), LANES), (slice(whole, None), 1)):
        if x[:, columns].size:
            x_groups, y_groups = (z[:, columns].T.reshape(-1, width, len(z)) for z in (x, y))
            total, _ = lax.scan(add_group, total, (x_groups, y_groups))
    return total
