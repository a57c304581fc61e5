"""Cases of the library calls that work along rows: softmax, norms and reductions."""

import numpy as np

from tests.npu_model.ascendc.library.harness import (
    CPP,
    F16,
    F32,
    Case,
    first_columns,
    uniform,
    wide,
)


def _blocks(column, dtype):
    return np.repeat(column, 32 // np.dtype(dtype).itemsize, axis=1).astype(dtype)


def softmax_cases(dtype, rows, pitch, columns):
    size, kind = np.dtype(dtype).itemsize, CPP[np.dtype(dtype).name]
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
    size, kind = np.dtype(dtype).itemsize, CPP[np.dtype(dtype).name]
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
    size, kind = np.dtype(dtype).itemsize, CPP[np.dtype(dtype).name]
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
