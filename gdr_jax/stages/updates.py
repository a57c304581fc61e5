"""The stages made of matrix products. Each has a cube form and a vector form.

On the cube a left operand is hi + residual and a right operand is plain fp16. The vector form
stays in fp32, and is the more accurate.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gdr_jax.stages.calling import stage
from gdr_jax.stages.products import Cube, axpy_product, row_dots
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.series import taylor_exp


@stage
def scores(
    kb: Float[Array, "C Dk"],
    qs: Float[Array, "C Dk"],
    k: Float[Array, "C Dk"],
    decay: Float[Array, "C C"],
    *,
    on_cube: bool = True,
    split: bool = True,
    arithmetic: Arithmetic = EXACT,
) -> tuple[Float[Array, "C C"], Float[Array, "C C"]]:
    """A and M: the products of each token's key and query with the earlier keys.

    `A = -(Kb K^T) * D` below the diagonal; `M = (Qs K^T) * D` on and below it.

    Args:
        kb: Kb, the keys times beta.
        qs: The queries times the scale.
        k: The keys.
        decay: D.
        on_cube: The cube form, or the vector form.
        split: Whether the cube's left operands keep their residuals.
        arithmetic: How to round.

    Returns:
        `(A, M)`, with +0 in their unused triangles.

    Example:
        >>> k = np.ones((2, 4))
        >>> [x.tolist() for x in scores(k / 2, k, k, np.ones((2, 2)))]
        [[[0.0, 0.0], [-2.0, 0.0]], [[4.0, 0.0], [4.0, 4.0]]]
    """
    # Rows never mix, so one product serves both.
    if on_cube:
        cube = Cube(arithmetic, split)
        parts = zip(cube.compensated(kb, "Kb"), cube.compensated(qs, "Qs"), strict=True)
        dots = cube.product(([jnp.concatenate(part) for part in parts], cube.plain(k.T, "K")))
    else:
        dots = row_dots(jnp.concatenate([kb, qs]), k, arithmetic)
    a, m = arithmetic.mul(dots.reshape(2, *decay.shape), decay)
    return jnp.tril(-a, -1), jnp.tril(m)


@stage
def corrected_keys(
    t: Float[Array, "C C"],
    kg: Float[Array, "C Dk"],
    *,
    on_cube: bool = True,
    split: bool = True,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "C Dk"]:
    """Kc, the keys with which the chunk reads the incoming state.

    `Kc = T Kg`.

    Args:
        t: T, with zeros above the diagonal.
        kg: Kg, the keys times beta and `exp(G)`.
        on_cube: The cube form, or the vector form.
        split: Whether the cube's left operands keep their residuals.
        arithmetic: How to round.

    Returns:
        Kc.

    Example:
        >>> kg = np.array([[2049.0]])
        >>> [corrected_keys(np.eye(1), kg, on_cube=cube).item() for cube in (True, False)]
        [2048.0, 2049.0]
    """
    if on_cube:
        cube = Cube(arithmetic, split)
        return cube.product((cube.compensated(t, "T"), cube.plain(kg, "Kg")))
    return axpy_product(t, kg, arithmetic, used=jnp.tri(len(t), dtype=bool))


@stage
def new_values(
    t: Float[Array, "C C"],
    vb: Float[Array, "C Dv"],
    kc: Float[Array, "C Dk"],
    state: Float[Array, "Dk Dv"],
    *,
    on_cube: bool = True,
    split: bool = True,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "C Dv"]:
    """Vn, what each token writes to the state.

    `Vn = T Vb - Kc S`. The cube sums both in one accumulator; the vector form subtracts last.

    Args:
        t: T, with zeros above the diagonal.
        vb: Vb, the values times beta.
        kc: Kc.
        state: S before this chunk.
        on_cube: The cube form, or the vector form.
        split: Whether the cube's left operands keep their residuals.
        arithmetic: How to round.

    Returns:
        Vn.

    Example:
        >>> one = np.ones((1, 1))
        >>> new_values(one, 5 * one, one, 2 * one).item()
        3.0
    """
    if on_cube:
        cube = Cube(arithmetic, split)
        return cube.product(
            (cube.compensated(t, "T"), cube.plain(vb, "Vb")),
            (cube.compensated(-kc, "Kc"), cube.plain(state, "S")),
        )
    written = axpy_product(t, vb, arithmetic, used=jnp.tri(len(t), dtype=bool))
    return arithmetic.sub(written, axpy_product(kc, state, arithmetic))


@stage
def chunk_output(
    q: Float[Array, "C Dk"],
    scale: Float[Array, ""] | float,
    e: Float[Array, "C"],
    state: Float[Array, "Dk Dv"],
    m: Float[Array, "C C"],
    vn: Float[Array, "C Dv"],
    *,
    on_cube: bool = True,
    split: bool = True,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "C Dv"]:
    """O, the chunk's output before it is rounded to fp16.

    `O = Qe S + M Vn`, where Qe is `Q (scale E)` on the cube and `(Q scale) E` otherwise.

    Args:
        q: The queries, not scaled.
        scale: The queries' factor.
        e: E, which is `exp(G)`.
        state: S before this chunk.
        m: M, with zeros above the diagonal.
        vn: Vn.
        on_cube: The cube form, or the vector form.
        split: Whether the cube's left operands keep their residuals.
        arithmetic: How to round.

    Returns:
        O.

    Example:
        >>> one = np.ones((1, 1))
        >>> chunk_output(one, 0.5, np.ones(1), 4 * one, one, 3 * one).item()
        5.0
    """
    if on_cube:
        cube = Cube(arithmetic, split)
        qe = arithmetic.mul(q, arithmetic.mul(scale, e)[:, None])
        return cube.product(
            (cube.compensated(qe, "Qe"), cube.plain(state, "S")),
            (cube.compensated(m, "M"), cube.plain(vn, "Vn")),
        )
    qe = arithmetic.mul(arithmetic.mul(q, scale), e[:, None])
    left = jnp.concatenate([qe, m], axis=1)
    used = jnp.tri(len(left), left.shape[1], k=len(state), dtype=bool)
    return axpy_product(left, jnp.concatenate([state, vn]), arithmetic, used=used)


@stage
def next_state(
    state: Float[Array, "Dk Dv"],
    k: Float[Array, "C Dk"],
    g_cumsum: Float[Array, "C"],
    e: Float[Array, "C"],
    vn: Float[Array, "C Dv"],
    *,
    on_cube: bool = True,
    split: bool = True,
    arithmetic: Arithmetic = EXACT,
) -> Float[Array, "Dk Dv"]:
    """S after the chunk.

    `S E[last] + (K w)^T Vn`, where `w = exp(G[last] - G)`. The cube form adds the finished
    product; the vector form adds token by token, and takes w from `taylor_exp`.

    Args:
        state: S before this chunk.
        k: The keys.
        g_cumsum: G.
        e: E, which is `exp(G)`.
        vn: Vn.
        on_cube: The cube form, or the vector form.
        split: Whether the cube's left operands keep their residuals.
        arithmetic: How to round.

    Returns:
        The new S.

    Example:
        >>> one = np.ones((1, 1))
        >>> next_state(4 * one, one, np.log([0.5]), np.array([0.5]), 3 * one).item()
        5.0
    """
    options = {"on_cube": on_cube, "split": split}
    return next_state_of_rows(state, k, g_cumsum, e, vn, len(k), **options, arithmetic=arithmetic)


@stage
def next_state_of_rows(
    state: Float[Array, "Dk Dv"],
    k: Float[Array, "C Dk"],
    g_cumsum: Float[Array, "C"],
    e: Float[Array, "C"],
    vn: Float[Array, "C Dv"],
    rows: Float[Array, ""] | float,
    *,
    on_cube: bool,
    split: bool,
    arithmetic: Arithmetic,
) -> Float[Array, "Dk Dv"]:
    """`next_state` where the first `rows` rows are tokens, and the rest is padding of zeros."""
    last = jnp.asarray(rows).astype(np.int32) - 1
    index = jnp.arange(len(k), dtype=np.int32)
    live = index <= last
    state = arithmetic.mul(state, e[last])
    remaining = jnp.where(live, arithmetic.sub(g_cumsum[last], g_cumsum), 0)
    # As on the diagonal of D, the gradient of G[last] - G[last] would round a small one away.
    remaining = jnp.where(index == last, lax.stop_gradient(remaining), remaining)
    if on_cube:
        cube = Cube(arithmetic, split)
        kw = arithmetic.mul(k.T, arithmetic.exponential(remaining))
        return arithmetic.add(
            state, cube.product((cube.compensated(kw, "Kw"), cube.plain(vn, "Vn")))
        )
    kw = arithmetic.mul(k.T, taylor_exp(remaining, arithmetic=arithmetic))
    return axpy_product(kw, vn, arithmetic, start=state, used=live[None])
