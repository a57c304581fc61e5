"""Uses of the AscendC library calls, each with NumPy's answer, and a kernel that runs many."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from npu_model import ascendc

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
_RNG = np.random.default_rng(0)
_CPP = {"float16": "half", "bfloat16": "bfloat16_t", "float32": "float", "bool": "bool"}
_TOLERANCE = {"float16": 2e-3, "bfloat16": 8e-3, "float32": 3e-6}

_HEAD = """
#include "kernel_operator.h"
#include "tiling/tiling_api.h"
using namespace AscendC;

struct Case {
    TPipe pipe;
    GM_ADDR in;
    GM_ADDR out;
    uint32_t most = 0, least = 0, used = 0;

    Case(GM_ADDR in, GM_ADDR out) : in(in), out(out) {}
    LocalTensor<uint8_t> bytes(uint32_t size) {
        TBuf<> buffer;
        pipe.InitBuffer(buffer, size);
        used += (size + 31) / 32 * 32;
        return buffer.Get<uint8_t>();
    }
    template <class T>
    LocalTensor<T> load(uint32_t at, uint32_t size) {
        GlobalTensor<uint8_t> source;
        source.SetGlobalBuffer(in + at);
        auto tensor = bytes(size);
        DataCopy(tensor, source, size);
        return tensor.ReinterpretCast<T>();
    }
    template <class T>
    void store(LocalTensor<T> tensor, uint32_t at, uint32_t size) {
        GlobalTensor<uint8_t> target;
        target.SetGlobalBuffer(out + at);
        DataCopy(target, tensor.template ReinterpretCast<uint8_t>(), size);
    }
    // A temporary buffer of this size, and no other free UB.
    LocalTensor<uint8_t> only(uint32_t size) {
        auto tensor = bytes(size);
        uint64_t ub;
        platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ub);
        bytes(ub - used - 8192);
        return tensor;
    }
    platform_ascendc::PlatformAscendC& platform =
        *platform_ascendc::PlatformAscendCManager::GetInstance();
};
#define SHAPE(...) ge::Shape(std::vector<int64_t>{__VA_ARGS__})
#define LEAST c.most, c.least
"""


class Case(NamedTuple):
    """`code` sees each array as a LocalTensor. Masked elements of a result are not compared."""

    code: str
    given: dict
    expected: dict
    slack: float = 1  # times the tolerance of the result's type
    floor: float = 1  # errors count relative to the expected size, or to this if that is smaller


def _padded(array):
    raw = np.ascontiguousarray(array).tobytes()
    return raw + bytes(-len(raw) % 32)


def run_cases(cases, chip, folder):
    """Returns the launch, and each case's results."""
    lines, data, places, end = [], bytearray(), {}, 0
    for name, case in cases.items():
        lines.append("{ Case c(in, out);")
        # Results start as zeros, unless they are inputs too.
        blank = {key: np.zeros(a.shape, a.dtype) for key, a in case.expected.items()}
        for key, array in (blank | case.given).items():
            raw, kind = _padded(array), _CPP.get(array.dtype.name, f"{array.dtype.name}_t")
            lines.append(f"auto {key} = c.load<{kind}>({len(data)}, {len(raw)});")
            data += raw
        lines += [_flag("MTE2_V"), _flag("MTE2_MTE3"), case.code + ";", _flag("V_MTE3")]
        for key, array in case.expected.items():
            places[name, key], size = end, len(_padded(array))
            lines.append(f"c.store({key}, {end}, {size});")
            end += size
        lines.append("}")
    source = folder / "cases.asc"
    body = "\n".join(lines)
    source.write_text(
        f"{_HEAD}__global__ __vector__ void cases(GM_ADDR in, GM_ADDR out) {{\n{body}\n}}\n"
    )
    launch = ascendc.load(source, chip=chip).launch(
        {"in": np.frombuffer(data, np.uint8), "out": ascendc.empty(end, np.uint8)}
    )
    raw = np.asarray(launch.outputs["out"]).tobytes()
    return launch, {
        name: {
            key: np.frombuffer(raw, a.dtype, a.size, places[name, key]).reshape(a.shape)
            for key, a in case.expected.items()
        }
        for name, case in cases.items()
    }


def _flag(event):
    return f"SetFlag<HardEvent::{event}>(0); WaitFlag<HardEvent::{event}>(0);"


def assert_agrees(case, results):
    for key, expected in case.expected.items():
        kept = ~np.ma.getmaskarray(expected)
        got, wanted = (np.asarray(a)[kept].astype(np.float64) for a in (results[key], expected))
        tolerance = case.slack * _TOLERANCE.get(expected.dtype.name, 0)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * case.floor, err_msg=key)


def uniform(low, high, shape, dtype=F32):
    return _RNG.uniform(low, high, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def first_columns(array, count):
    return np.ma.masked_array(
        array, np.broadcast_to(np.arange(array.shape[-1]) >= count, array.shape)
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
    kind = _CPP[np.dtype(dtype).name]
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
    x, z = (_RNG.integers(-9, 10, 64, np.int32) for _ in "xz")
    powers = np.where(z < 0, np.where(abs(x) == 1, x ** abs(z), 0), x ** abs(z))
    a, b = (_RNG.integers(-(2**15), 2**15, 64, np.int16) for _ in "ab")
    steps = np.arange(150)
    return {
        "Power of integers": Case("Power(y, x, z)", {"x": x, "z": z}, {"y": powers}),
        "Power by a whole scalar": Case("Power(y, x, 5)", {"x": x}, {"y": x**5}),
        "Xor": Case("Xor(y, a, b)", {"a": a, "b": b}, {"y": a ^ b}),
        "Arange of integers": Case("Arange(y, -7, 3, 150)", {}, {"y": np.int32(3 * steps - 7)}),
        "Arange of half": Case("Arange(y, 1, 0.25, 150)", {}, {"y": F16(steps / 4 + 1)}),
    }


def _blocks(column, dtype):
    return np.repeat(column, 32 // np.dtype(dtype).itemsize, axis=1).astype(dtype)


def softmax_cases(dtype, rows, pitch, columns):
    size, kind = np.dtype(dtype).itemsize, _CPP[np.dtype(dtype).name]
    x, g = uniform(-5, 5, (rows, pitch), dtype), uniform(-1, 1, (rows, pitch), dtype)
    a, dy = wide(x), wide(g)
    top = a[:, :columns].max(1, keepdims=True)
    total = np.exp(a - top)[:, :columns].sum(1, keepdims=True)
    p = np.exp(a - top) / total
    old_top, old_total = wide(uniform(3, 6, (rows, 1))), wide(uniform(1, 9, (rows, 1)))
    new_top = np.maximum(top, old_top)
    decay, e = np.exp(old_top - new_top), np.exp(a - new_top)
    new_total = decay * old_total + e[:, :columns].sum(1, keepdims=True)
    dot = (dy * a)[:, :columns].sum(1, keepdims=True)
    info, shape = (
        f"SoftMaxShapeInfo{{{rows}, {pitch}, {rows}, {columns}}}",
        f"SHAPE({rows}, {pitch})",
    )
    rest = f"c.only(GetSoftMaxMinTmpSize({shape}, {size}, false)), SoftMaxTiling(), {info}"
    flash = (
        f"c.only(GetSoftMaxFlashV2MinTmpSize({shape}, {size}, 4, true)), SoftMaxTiling(), {info}"
    )
    gradient = f"c.only(GetSoftMaxGradMinTmpSize({shape}, {size}, false, false)), SoftMaxTiling()"

    def out(values):
        return first_columns(values.astype(dtype), columns)

    statistics = {"sum": _blocks(total, F32), "top": _blocks(top, F32)}
    old = {"x": x, "sum": _blocks(old_total, F32), "top": _blocks(old_top, F32)}
    new = {"sum": _blocks(new_total, F32), "top": _blocks(new_top, F32)}
    compact = "static constexpr SoftmaxConfig config{true, 0, 0, SoftmaxMode(1)}"
    return {
        "SoftMax": Case(
            f"SoftMax<{kind}>(y, sum, top, x, {rest})", {"x": x}, {"y": out(p)} | statistics
        ),
        "SoftMax in place": Case(
            f"SoftMax(y, y, SoftMaxTiling(), {info})", {"y": x}, {"y": out(p)}
        ),
        "SimpleSoftMax": Case(
            f"SimpleSoftMax<{kind}>(y, sum, top, x, {rest})", {"x": x} | statistics, {"y": out(p)}
        ),
        "LogSoftMax": Case(
            f"LogSoftMax(y, sum, top, x, c.only(40000), LogSoftMaxTiling(), {info})",
            {"x": x},
            {"y": out(np.log10(p)), "sum": _blocks(total, dtype), "top": _blocks(top, dtype)},
        ),
        "SoftmaxFlashV2": Case(
            f"SoftmaxFlashV2<{kind}, true>(y, sum, top, x, decay, sum, top, {flash})",
            old,
            {"y": out(e), "decay": _blocks(decay, dtype)} | new,
        ),
        "SoftmaxFlashV2 without blocks": Case(
            f"{compact}; SoftmaxFlashV2<{kind}, true, false, false, false, config>"
            f"(y, sum, top, x, decay, sum, top, {flash})",
            {"x": x, "sum": F32(old_total), "top": F32(old_top)},
            {"y": out(e), "decay": decay.astype(dtype), "sum": F32(new_total), "top": F32(new_top)},
        ),
        "SoftmaxFlash": Case(
            f"SoftmaxFlash<{kind}>(y, sum, top, x, decay, sum, top, SoftMaxTiling(), true, {info})",
            old,
            {"y": out(e / new_total), "decay": _blocks(decay * old_total / new_total, dtype)} | new,
        ),
        "SoftmaxGrad": Case(
            f"SoftmaxGrad(y, g, x, {gradient}, false, {info})",
            {"x": x, "g": g},
            {"y": out((dy - dot) * a)},
            floor=100,
        ),
        "SoftmaxGradFront": Case(
            f"SoftmaxGradFront(y, g, x, {gradient}, {info})",
            {"x": x, "g": g},
            {"y": _blocks(dot, dtype)},
            floor=20,
        ),
    }


def masked_row_cases():
    result, top = uniform(0, 1, (3, 16)), F32([[1], [-np.inf], [2]])
    return {
        "AdjustSoftMaxRes": Case(
            "AdjustSoftMaxRes<float, float>(y, top, 0xff800000, 7, {3, 16, 3, 16})",
            {"y": result, "top": _blocks(top, F32)},
            {"y": np.where(np.isinf(top), F32(7), result)},
        )
    }


def shifted_softmax_cases():
    """With 512 columns, the parts whose means SoftmaxFlashV3 takes are plain eighths."""
    x = uniform(-1, 1, (8, 512), F16)
    old_mean, old_top, old_sum = (wide(uniform(0, high, (8, 1))) for high in (0.1, 3, 99))
    parts = wide(x).reshape(8, 8, 64)
    own = parts.mean((1, 2))[:, None]
    mean = (own + 2 * old_mean) / 3
    shifted = (parts - 15 * (own[:, None] - parts.mean(2, keepdims=True))).reshape(8, 512)
    shifted, previous = shifted + 15 * (own - mean), old_top + 15 * (old_mean - mean)
    top = np.maximum(shifted.max(1, keepdims=True), previous)
    y, decay = np.exp(shifted - top), np.exp(previous - top)
    statistics = {"mean": mean, "top": top, "sum": decay * old_sum + y.sum(1, keepdims=True)}
    old = {"mean": old_mean, "top": old_top, "sum": old_sum}
    return {
        "SoftmaxFlashV3": Case(
            "GetSoftMaxFlashV3MaxMinTmpSize(SHAPE(8, 512), 2, 4, LEAST, true);"
            "SoftmaxFlashV3<half, float, true>(y, mean, sum, top, x, decay, mean, sum, top, "
            "c.only(c.least), SoftMaxTiling(), {8, 512, 8, 512, 3, 8, 0.9375f})",
            {"x": x} | {key: _blocks(value, F32) for key, value in old.items()},
            {"y": F16(y), "decay": _blocks(decay, F16)}
            | {key: _blocks(value, F32) for key, value in statistics.items()},
        )
    }


def norm_cases(dtype, rows, pitch, columns):
    size, kind = np.dtype(dtype).itemsize, _CPP[np.dtype(dtype).name]
    x, g = (uniform(-3, 5, (rows, pitch), dtype) for _ in "xg")
    gamma, beta = (uniform(-2, 2, pitch, dtype) for _ in "gb")
    a, dy, given = wide(x), wide(g), {"x": x, "g": g, "gamma": gamma, "beta": beta}
    shape = f"SHAPE(1, {rows}, {pitch}, {columns})"

    def means(values):
        return values[:, :columns].mean(1, keepdims=True)

    def normalised(values):
        mean = means(values)
        variance = means((values - mean) ** 2)
        return (values - mean) / np.sqrt(variance + 0.125), mean, variance

    def out(values):
        return first_columns(values.astype(dtype), columns)

    def tiled(name, call):
        return (
            f"{name}Tiling t; Get{name}MaxMinTmpSize({shape}, {size}, false, LEAST);"
            f"Get{name}NDTilingInfo({shape}, c.least, {size}, false, t);"
            f"auto tmp = c.only(c.least); {name}({call})"
        )

    z, mean, variance = normalised(a)
    y, rstd = out(z * gamma + beta), F32(1 / np.sqrt(variance + 0.125))
    deep, deep_mean, deep_variance = normalised(2 * a + dy)
    scaled, stats = dy * gamma, {"mean": mean.astype(dtype), "variance": variance.astype(dtype)}
    dx = (scaled - means(scaled) - z * means(scaled * z)) * rstd
    sizes, shapes = (
        f"{{{rows}, {columns}, {pitch}}}",
        f"SHAPE(1, {rows}, {pitch}), SHAPE(1, {rows}, {columns})",
    )
    cases = {
        "LayerNorm": Case(
            tiled("LayerNorm", "y, mean, variance, x, gamma, beta, tmp, 0.125, t"),
            given,
            {"y": y} | stats,
        ),
        "LayerNorm with rstd": Case(
            f"LayerNorm<{kind}, {kind}>(y, mean, rstd, x, gamma, beta, 0.125, {sizes}, {{}})",
            given,
            {"y": y, "mean": F32(mean), "rstd": rstd},
        ),
        "Normalize": Case(
            f"GetNormalizeMaxMinTmpSize(SHAPE({rows}, {pitch}), {size}, {size}, 0, 1, 0, LEAST);"
            f"Normalize(y, rstd, mean, variance, x, gamma, beta, c.only(c.least), 0.125, {sizes})",
            given | {"mean": F32(mean), "variance": F32(variance)},
            {"y": y, "rstd": rstd},
        ),
        "RmsNorm": Case(
            f"RmsNormTiling t; GetRmsNormTilingInfo({shapes}, 0, {size}, t);"
            f"GetRmsNormMaxMinTmpSize({shape}, {size}, LEAST);"
            "RmsNorm(y, x, gamma, c.only(c.least), 0.125, t)",
            given,
            {"y": out(a / np.sqrt(means(a * a) + 0.125) * gamma)},
        ),
        "DeepNorm": Case(
            f"DeepNormTiling t; GetDeepNormTilingInfo({shapes}, 0, {size}, 0, 0, t);"
            f"GetDeepNormMaxMinTmpSize({shape}, {size}, 0, 0, LEAST);"
            "DeepNorm(y, mean, variance, x, g, beta, gamma, c.only(c.least), 2, 0.125, t)",
            given,
            {
                "y": out(deep * gamma + beta),
                "mean": deep_mean.astype(dtype),
                "variance": deep_variance.astype(dtype),
            },
        ),
        "LayerNormGrad": Case(
            tiled("LayerNormGrad", "y, z, g, x, variance, mean, gamma, tmp, 0.125, t"),
            given | stats,
            {"y": out(dx), "z": out(z)},
        ),
        "LayerNormGradBeta": Case(
            tiled("LayerNormGradBeta", "dgamma, dbeta, x, g, tmp, t"),
            given,
            {"dgamma": (a * dy).sum(0).astype(dtype), "dbeta": dy.sum(0).astype(dtype)},
            floor=10,
        ),
    }
    steps = "".join(
        f"WelfordUpdate(m, s, m, s, x[{i * pitch}], {{1, {pitch}, {pitch}, 1.0f / {i + 1}}});"
        for i in range(3)
    )
    cases["Welford"] = Case(
        f"{steps} WelfordFinalize(mean, variance, m, s, "
        f"{{3, {pitch}, 3, {pitch}, 0, 0, 1.0f / {pitch}, 1.0f / {3 * pitch}}})",
        {"x": x, "m": np.zeros(pitch, F32), "s": np.zeros(pitch, F32)},
        {"mean": F32([a[:3].mean()]), "variance": F32([a[:3].var()])},
    )
    return cases


def reduction_cases(dtype, rows, pitch, columns):
    size, kind = np.dtype(dtype).itemsize, _CPP[np.dtype(dtype).name]
    x = uniform(-1, 1, (rows, pitch), dtype)
    a, cases = wide(x), {}
    for name, reference in (("Sum", np.sum), ("Mean", np.mean), ("Max", np.max), ("Min", np.min)):
        for pattern, axis in (("AR", 1), ("RA", 0)):
            cases[f"Reduce{name} {pattern}"] = Case(
                f"uint32_t shape[] = {{{rows}, {columns}}};"
                f"GetReduce{name}MaxMinTmpSize(SHAPE({rows}, {columns}), ge::DT_FLOAT, "
                f"ReducePattern::{pattern}, true, false, LEAST);"
                f"Reduce{name}<{kind}, Pattern::Reduce::{pattern}>"
                "(y, x, c.only(c.least), shape, true)",
                {"x": x},
                {"y": reference(a[:, :columns], axis).astype(dtype)},
                floor=10 if name == "Sum" else 1,
            )
    sizes, kept = f"{{{rows}, {pitch}, {columns}}}", a[:, :columns]
    cases["Sum"] = Case(f"Sum(y, x, {sizes})", {"x": x}, {"y": kept.sum(1).astype(dtype)}, floor=10)
    cases["Mean"] = Case(
        f"GetMeanMaxMinTmpSize({columns}, {size}, 4, false, LEAST);"
        f"Mean<{kind}, float>(y, x, c.only(c.least), {sizes})",
        {"x": x},
        {"y": kept.mean(1).astype(dtype)},
    )
    for axis in (0, 1):
        sums = a.cumsum(axis).astype(dtype)
        cases[f"CumSum along {axis}"] = Case(
            f"static constexpr CumSumConfig config{{{axis}, false, true}};"
            f"GetCumSumMaxMinTmpSize(SHAPE({rows}, {pitch}), {size}, {axis}, false, LEAST);"
            f"CumSum<{kind}, config>(y, last, x, c.only(c.least), {{{rows}, {pitch}}})",
            {"x": x},
            {"y": sums, "last": sums[-1]},
            floor=3,
        )
    return cases


def top_k_cases():
    x, small = uniform(-9, 9, (3, 96)), uniform(-9, 9, (19, 32), F16)
    order = np.argsort(x[:, :90], kind="stable")[:, :8]
    places = np.int32(np.where([[False], [True], [False]], 90, order))
    best = np.argsort(-small, kind="stable")[:, :3]
    return {
        "TopK": Case(
            "GetTopKMaxMinTmpSize(c.platform, 96, 3, 0, 0, TopKMode::TOPK_NORMAL, 0, 4, LEAST);"
            "TopK<float, false, true>"
            "(y, at, x, {}, done, c.only(c.least), 5, {}, {3, 96, 90}, false)",
            {"x": x, "done": np.array([False, True, False])},
            {
                "y": first_columns(np.take_along_axis(x, order, 1), 5),
                "at": first_columns(places, 5),
            },
        ),
        "TopK of short rows": Case(
            "GetTopKMaxMinTmpSize(c.platform, 32, 19, 0, 1, TopKMode::TOPK_NSMALL, 1, 2, LEAST);"
            "TopK<half, true, false, false, TopKMode::TOPK_NSMALL>"
            "(y, at, x, given, {}, c.only(c.least), 3, TopkTiling(), {19, 32, 32})",
            {"x": small, "given": np.arange(19 * 32, dtype=np.int32)},
            {"y": np.take_along_axis(small, best, 1), "at": np.int32(best + 32 * np.c_[:19])},
        ),
    }


def broadcast_cases(dtype):
    kind, cases = _CPP.get(np.dtype(dtype).name, "int8_t"), {}
    for axis, source, target in (
        (0, (1, 96), (5, 96)),
        (1, (37, 1), (37, 160)),
        (1, (37, 1), (37, 5)),
        (1, (1, 1), (1, 300)),
    ):
        x = uniform(-99, 99, source, dtype)
        cases[f"Broadcast to {target}"] = Case(
            f"uint32_t to[] = {{{target[0]}, {target[1]}}}, from[] = {{{source[0]}, {source[1]}}};"
            f"GetBroadCastMaxMinTmpSize(c.platform, SHAPE{source}, SHAPE{target}, 4, false, LEAST);"
            f"Broadcast<{kind}, 2, {axis}>(y, x, to, from, c.only(c.least))",
            {"x": x},
            {"y": np.broadcast_to(x, target)},
            slack=0,
        )
    return cases


def layout_cases():
    x, y = uniform(-9, 9, (16, 13), F16), uniform(-9, 9, (5, 16))
    nz = uniform(-9, 9, (2, 3, 2, 16, 16), F16)
    tiled = "ConfusionTransposeTiling t; GetTransposeTilingInfo(SHAPE({}), 0, 2, 1, t);"
    return {
        "Pad": Case(
            "PadTiling t; PadTilingFunc(SHAPE(16, 13), SHAPE(16, 13), 0, 2, t);"
            "GetPadMaxMinTmpSize(SHAPE(16, 13), 2, LEAST);"
            "Pad(y, x, {1, 2, 7}, c.only(c.least), t)",
            {"x": x},
            {"y": np.pad(x, ((0, 0), (1, 2)), constant_values=7)},
            slack=0,
        ),
        "UnPad": Case(
            "UnPadTiling t; UnPadTilingFunc(SHAPE(5, 16), 0, 4, t); UnPad(y, x, {0, 3}, t)",
            {"x": y},
            {"y": y[:, :13]},
            slack=0,
        ),
        "Transpose of heads": Case(
            tiled.format("2, 3, 16, 32")
            + "Transpose(y, x, TransposeType::TRANSPOSE_NZ2ND_0213, t)",
            {"x": nz},
            {"y": nz.transpose(0, 3, 1, 2, 4)},
            slack=0,
        ),
        "Transpose of a matrix": Case(
            tiled.format("48, 64") + "Transpose(y, x, TransposeType::TRANSPOSE_ND2ND_ONLY, t)",
            {"x": nz},
            {"y": nz.reshape(48, 64).T},
            slack=0,
        ),
    }


def format_cases():
    plain = first_columns(uniform(-9, 9, (3, 20, 2, 16), F16), 15)
    channels = np.pad(plain.data[..., :15], ((0, 0), (0, 12), (0, 0), (0, 0)))
    split = channels.reshape(3, 2, 16, 2, 15)
    ncdhw, cases = ("NCDHW", "3, 20, 2, 3, 5", plain), {}
    for packed in (
        ("NDC1HWC0", "3, 2, 2, 3, 5, 16", split.transpose(0, 3, 1, 4, 2)),
        (
            "FRACTAL_Z_3D",
            "2, 2, 3, 5, 1, 16, 16",
            np.pad(split, ((0, 13), *[(0, 0)] * 4)).transpose(3, 1, 4, 0, 2),
        ),
    ):
        for (source, a, x), (target, b, y) in ((ncdhw, packed), (packed, ncdhw)):
            cases[f"TransData from {source} to {target}"] = Case(
                f"static constexpr TransDataConfig config{{DataFormat::{source}, "
                f"DataFormat::{target}}}; auto a = MakeLayout(MakeShape({a}), MakeStride());"
                f"auto b = MakeLayout(MakeShape({b}), MakeStride());"
                "TransData<config>(y, x, TransDataParams<decltype(a), decltype(b)>{a, b})",
                {"x": np.asarray(x)},
                {"y": y},
                slack=0,
            )
    return cases


def selection_cases(dtype):
    x, cases = uniform(-9, 9, (3, 64), dtype), {}
    for kind, width in ((np.bool_, 64), (np.int16, 96), (np.uint32, 64)):
        mask = _RNG.integers(0, 3, (3, width)).astype(kind)
        cases[f"Select by {kind.__name__}"] = Case(
            f"Select(y, x, 7, mask, c.bytes(768), SelectWithBytesMaskShapeInfo{{3, 64, {width}}});"
            f"Select(z, 7, x, mask, {{}}, SelectWithBytesMaskShapeInfo{{3, 64, {width}}})",
            {"x": x, "mask": mask},
            {"y": np.where(mask[:, :64], dtype(7), x), "z": np.where(mask[:, :64], x, dtype(7))},
            slack=0,
        )
    kept = _RNG.integers(0, 2, (3, 64), np.uint8)
    for name, mask in (("bytes", kept), ("bits", np.packbits(kept, 1, "little"))):
        cases[f"DropOut by {name}"] = Case(
            f"DropOut(y, x, mask, 0.5f, {{3, 64, {mask.shape[1]}}})",
            {"x": x, "mask": mask},
            {"y": x * kept * 2},
        )
    return cases


def quantisation_cases(dtype):
    """`dtype` is the type of AscendAntiQuant's and AscendDequant's results."""
    x, scale, offset = (
        uniform(-40, 40, (3, 64), F16),
        uniform(0, 4, 64, F16),
        uniform(-9, 9, 64, F16),
    )
    sums, factors = _RNG.integers(-9999, 9999, (5, 24), np.int32), uniform(0, 1, 24)
    words = factors.view(np.uint32).astype(np.uint64) | np.uint64(1 << 46)
    weights, kind = _RNG.integers(-8, 8, (64, 64), np.int8), _CPP[np.dtype(dtype).name]
    nibbles = (weights[:, ::2] & 15 | weights[:, 1::2] << 4).astype(np.int8)
    shift, gain = (uniform(-2, 2, (2, 64), dtype) for _ in "sg")
    plain = (wide(weights) + wide(shift).repeat(32, 0)) * wide(gain).repeat(32, 0)
    dequantised = np.pad(sums * factors, ((0, 0), (0, 8))).astype(dtype)

    def to_int8(values):
        return np.clip(np.rint(values), -128, 127).astype(np.int8)

    cases = {
        "AscendQuant": Case(
            "AscendQuant(y, x, 2.5f, 1.0f)", {"x": F32(x)}, {"y": to_int8(x * F16(2.5) + F16(1))}
        ),
        "AscendQuant by channel": Case(
            "AscendQuant(y, x, scale, offset)",
            {"x": x, "scale": scale, "offset": offset},
            {"y": to_int8(x * scale + offset)},
        ),
        "AscendDequant": Case(
            "AscendDequant(y, x, scale, {5, 24, 20})",
            {"x": sums, "scale": words if dtype == F16 else factors},
            {"y": first_columns(dequantised, 20)},
        ),
        "AscendDequant by a scalar": Case(
            "AscendDequant(y, x, 0.5f, {5, 24, 24})", {"x": sums}, {"y": F32(sums / 2)}
        ),
        "AscendAntiQuant": Case(
            f"AscendAntiQuant<int8_t, {kind}, false>(y, x, shift, gain, 64, {{2, 64, 2, 64}})",
            {"x": weights, "shift": shift, "gain": gain},
            {"y": plain.astype(dtype)},
        ),
        "AscendAntiQuant transposed": Case(
            f"AscendAntiQuant<int8_t, {kind}, true>(y, x, shift, gain, 64, {{64, 2, 64, 2}})",
            {"x": weights.T, "shift": shift.T, "gain": gain.T},
            {"y": plain.T.astype(dtype)},
        ),
    }
    if dtype == BF16:
        cases["AscendAntiQuant of int4"] = Case(
            "AscendAntiQuant<int4b_t, bfloat16_t, false>"
            "(y, x.ReinterpretCast<int4b_t>(), bfloat16_t(1), bfloat16_t(0.5), 64)",
            {"x": nibbles},
            {"y": ((weights + 1) / 2).astype(dtype)},
        )
    return cases
