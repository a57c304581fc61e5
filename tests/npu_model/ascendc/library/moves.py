"""Cases of the library calls that rearrange, select or quantise."""

import numpy as np

from tests.npu_model.ascendc.library.harness import (
    BF16,
    CPP,
    F16,
    F32,
    RNG,
    Case,
    first_columns,
    uniform,
    wide,
)


def broadcast_cases(dtype):
    kind, cases = CPP.get(np.dtype(dtype).name, "int8_t"), {}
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
        mask = RNG.integers(0, 3, (3, width)).astype(kind)
        cases[f"Select by {kind.__name__}"] = Case(
            f"Select(y, x, 7, mask, c.bytes(768), SelectWithBytesMaskShapeInfo{{3, 64, {width}}});"
            f"Select(z, 7, x, mask, {{}}, SelectWithBytesMaskShapeInfo{{3, 64, {width}}})",
            {"x": x, "mask": mask},
            {"y": np.where(mask[:, :64], dtype(7), x), "z": np.where(mask[:, :64], x, dtype(7))},
            slack=0,
        )
    kept = RNG.integers(0, 2, (3, 64), np.uint8)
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
    sums, factors = RNG.integers(-9999, 9999, (5, 24), np.int32), uniform(0, 1, 24)
    words = factors.view(np.uint32).astype(np.uint64) | np.uint64(1 << 46)
    weights, kind = RNG.integers(-8, 8, (64, 64), np.int8), CPP[np.dtype(dtype).name]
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
