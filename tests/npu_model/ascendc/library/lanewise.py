"""Cases of the library calls that work element by element."""

import math

import numpy as np

from tests.npu_model.ascendc.library.harness import (
    CPP,
    F16,
    RNG,
    Case,
    first_columns,
    uniform,
    wide,
)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _gelu(x):
    return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))


def _faster_gelu_v2(x):
    return x * (
        np.sign(x) * (0.5 - 0.1444 * (np.minimum(abs(0.7071 * x), 1.769) - 1.769) ** 2) + 0.5
    )


_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -2.5, 1e-4, 3e4, -3e4]
_FINITE = [value for value in _SPECIAL if math.isfinite(value)]
# The reference, the range of the inputs, and whether the error is relative down to tiny results.
_UNARY = {
    "Acos": (np.arccos, 1, True),
    "Acosh": (np.arccosh, 50, True),
    "Asin": (np.arcsin, 1, True),
    "Asinh": (np.arcsinh, 50, True),
    "Atan": (np.arctan, 8, True),
    "Atanh": (np.arctanh, 0.98, True),
    "Ceil": (np.ceil, 99, True),
    "Cos": (np.cos, 6e4, False),
    "Cosh": (np.cosh, 9, True),
    "Erf": (np.vectorize(math.erf), 3, True),
    "Erfc": (np.vectorize(math.erfc), 3, True),
    "Floor": (np.floor, 99, True),
    "Frac": (lambda x: x - np.trunc(x), 99, True),
    "Log": (np.log, 99, True),
    "Log10": (np.log10, 99, True),
    "Log2": (np.log2, 99, True),
    "Sigmoid": (_sigmoid, 8, True),
    "Sign": (lambda x: np.sign(np.nan_to_num(x)), 2, True),
    "Sin": (np.sin, 6e4, False),
    "Sinh": (np.sinh, 4, True),
    "Tan": (np.tan, 1.5, True),
    "Tanh": (np.tanh, 4, False),
    "Trunc": (np.trunc, 99, True),
}


@np.errstate(all="ignore")
def lanewise_cases(dtype):
    """Each runs in the least temporary space that its host function asks for."""
    size, cases = np.dtype(dtype).itemsize, {}

    def add(name, sizes, call, given, expected, relative=False):
        code = f"{sizes}; auto tmp = c.only(c.least); {call}"
        result = first_columns(expected.astype(dtype), 200)
        if size == 2:  # The 310P's half has no infinity or NaN.
            result = np.ma.masked_invalid(result)
        cases[name] = Case(code, given, {"y": result}, floor=1e-30 if relative and size > 2 else 1)

    def sizes(name):
        return f"Get{name}MaxMinTmpSize(SHAPE(200), {size}, false, LEAST)"

    for name, (reference, bound, relative) in _UNARY.items():
        x = uniform(-bound, bound, 208, dtype)
        special = _FINITE[:-2] if name in ("Sin", "Cos", "Tan") else _SPECIAL
        x[: len(special)] = special
        add(name, sizes(name), f"{name}(y, x, tmp, 200)", {"x": x}, reference(wide(x)), relative)
    x, z = uniform(-4, 4, 208, dtype), uniform(-4, 4, 208, dtype)
    a, b, both = wide(x), wide(z), {"x": x, "z": z}
    gelu_sizes = f"GetGeluMaxMinTmpSize(SHAPE(200), {size}, LEAST)"
    for name, expected in (
        ("Gelu", _gelu(a)),
        ("FasterGelu", a * _sigmoid(1.702 * a)),
        ("FasterGeluV2", _faster_gelu_v2(a)),
    ):
        add(name, gelu_sizes, f"{name}(y, x, tmp, 200)", both, expected)
    for name, expected in (
        ("GeGLU", a * _gelu(b)),
        ("ReGlu", a * np.maximum(b, 0)),
        ("Fmod", np.fmod(a, b)),
    ):
        add(name, sizes(name), f"{name}(y, x, z, tmp, 200)", both, expected)
    kind = CPP[np.dtype(dtype).name]
    add("Exp", sizes("Exp"), f"Exp<{kind}, 12>(y, x, tmp, 200)", both, np.exp(a))
    add("ClampMin", sizes("Clamp"), "ClampMin(y, x, tmp, 1, 200)", both, np.maximum(a, 1))
    add("ClampMax", sizes("Clamp"), "ClampMax(y, x, tmp, 1, 200)", both, np.minimum(a, 1))
    add("Axpy", sizes("Axpy"), "Axpy(y, x, 2, tmp, 200)", both | {"y": z}, 2 * a + b)
    add("Silu", "c.least = 32", "Silu(y, x, 200)", both, a * _sigmoid(a))
    add("Swish", "c.least = 32", "Swish(y, x, 200, 2)", both, a * _sigmoid(2 * a))
    add("Sigmoid in place", sizes("Sigmoid"), "Sigmoid(y, y, tmp, 200)", {"y": x}, _sigmoid(a))
    swiglu_sizes = f"GetSwiGLUMaxMinTmpSize(SHAPE(200), {size}, LEAST, false)"
    add("SwiGLU", swiglu_sizes, "SwiGLU(y, x, z, 1.5f, tmp, 200)", both, a * b * _sigmoid(1.5 * b))
    ties = (np.arange(208) / 2 - 50).astype(dtype)
    round_sizes = f"GetRoundMaxMinTmpSize(c.platform, SHAPE(200), {size}, false, LEAST)"
    add("Round", round_sizes, "Round(y, x, tmp, 200)", {"x": ties}, np.rint(ties))
    x, z = x.copy(), z.copy()
    corners = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 2, -3]
    x[:121], z[:121] = (grid.ravel() for grid in np.meshgrid(corners, corners))
    power_sizes = f"GetPowerMaxMinTmpSize(SHAPE(200), SHAPE(200), false, {size}, false, LEAST)"
    for name, operands, expected in (
        ("Power", "x, z", wide(x) ** wide(z)),
        ("Power of a scalar", "2.5f, z", 2.5 ** wide(z)),
        ("Power by a scalar", "x, 3.0f", wide(x) ** 3),
    ):
        add(name, power_sizes, f"Power(y, {operands}, tmp, 200)", {"x": x, "z": z}, expected)
    return cases


def integer_cases():
    x, z = (RNG.integers(-9, 10, 64, np.int32) for _ in "xz")
    powers = np.where(z < 0, np.where(abs(x) == 1, x ** abs(z), 0), x ** abs(z))
    a, b = (RNG.integers(-(2**15), 2**15, 64, np.int16) for _ in "ab")
    steps = np.arange(150)
    return {
        "Power of integers": Case("Power(y, x, z)", {"x": x, "z": z}, {"y": powers}),
        "Power by a whole scalar": Case("Power(y, x, 5)", {"x": x}, {"y": x**5}),
        "Xor": Case("Xor(y, a, b)", {"a": a, "b": b}, {"y": a ^ b}),
        "Arange of integers": Case("Arange(y, -7, 3, 150)", {}, {"y": np.int32(3 * steps - 7)}),
        "Arange of half": Case("Arange(y, 1, 0.25, 150)", {}, {"y": F16(steps / 4 + 1)}),
    }
