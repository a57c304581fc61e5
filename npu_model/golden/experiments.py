"""Small experiments, each of one instruction, whose results tell the arithmetics apart.

Each depends on only the fields that it is about, so a chip's owner may run any of them.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from npu_model.guide import Values
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import CHOICES

SIZE = 256
# Published formats keep 10 or 11 bits; at 22 the roundings differ only on ties.
_HF32_BITS = range(1, 23)


class Experiment(NamedTuple):
    """`instruction` says what to run on `inputs`; `model` gives its one result."""

    instruction: str
    inputs: dict[str, Values]
    model: Callable[..., Any]
    candidates: list[dict[str, Any]]
    result_type: str = "float32"


def _each(field: str) -> list[dict[str, Any]]:
    """The modelled choices. "native" and "none" describe no chip."""
    return [{field: choice} for choice in CHOICES[field] if choice not in ("native", "none")]


def _times_identity(arithmetic: Arithmetic, a: Values, b: Values) -> Any:
    # Step by step, so that the candidates share what is compiled.
    with jax.disable_jit():
        return arithmetic.round_to_hf32(a)


def experiments() -> dict[str, Experiment]:
    rng = np.random.default_rng(0)

    def uniform(low: float, high: float, *shape: int) -> Values:
        return rng.uniform(low, high, shape or SIZE).astype(np.float32)

    def spread(*shape: int) -> Values:
        """Values of many sizes, whose sums round at nearly every addition."""
        return np.asarray(uniform(-2, 2, *shape) * 2.0 ** rng.integers(-4, 5, shape), np.float16)

    factor, other = uniform(1, 2), uniform(1, 2)
    too_large = np.resize([7e4, -7e4, 65520, np.inf, -np.inf, np.nan, 65519, 1], SIZE)
    # Each value has one bit set below its kept ones, or two: ties and near-ties at every width.
    fractions = [(1 << bit) * odd & 0x7FFFFF for bit in range(23) for odd in (1, 3, 5, 7)]
    fractions += rng.integers(0, 2**23, SIZE - len(fractions)).tolist()
    ties = (1 + np.reshape(fractions, (16, 16)) * 2.0**-23).astype(np.float32)
    return {
        "mmad": Experiment(
            "Mmad into a fresh fp32 accumulator: y = a @ b, with M = N = 16 and K = 32",
            {"a": spread(16, 32), "b": spread(32, 16)},
            lambda ar, a, b: ar.matmul_add(0, a, b),
            _each("mmad"),
        ),
        "exp": Experiment(
            "Exp in fp32: y = exp(x)", {"x": uniform(-80, 80)}, Arithmetic.exponential, _each("exp")
        ),
        "div": Experiment(
            "Div in fp32: y = a / b",
            {"a": uniform(1, 2), "b": uniform(1, 2)},
            Arithmetic.divide,
            _each("div"),
        ),
        "fusion": Experiment(
            "MulAddDst in fp32, with c as the destination: y = a * b + c",
            {"a": factor, "b": other, "c": -factor * other},
            Arithmetic.multiply_add,
            [{"fused_multiply_add": fused} for fused in (False, True)],
        ),
        "saturation": Experiment(
            "Cast from fp32 to fp16, to nearest even: y = x",
            {"x": too_large.astype(np.float32)},
            lambda ar, x: ar.narrow(x, "float16"),
            _each("narrowing"),
            "float16",
        ),
        "subnormals": Experiment(
            "In fp32, Mul then Div: y is the 256 values of a * b, then the 256 of a / d",
            {
                "a": np.ldexp(np.float32(rng.integers(8, 16, SIZE)), -103),
                "b": np.full(SIZE, 2.0**-35, np.float32),
                "d": np.full(SIZE, 2.0**35, np.float32),
            },
            lambda ar, a, b, d: np.concatenate([ar.mul(a, b), ar.divide(a, d)]),
            _each("subnormals"),
        ),
        "hf32": Experiment(
            "Mmad on fp32 operands with HF32 on: y = a @ b, where b is the 16 x 16 identity",
            {"a": ties, "b": np.eye(16, dtype=np.float32)},
            _times_identity,
            [
                {"hf32_bits": n, **way}
                for n, way in itertools.product(_HF32_BITS, _each("hf32_rounding"))
            ],
        ),
    }
