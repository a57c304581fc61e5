"""The headers' vector calls and copies against NumPy: each field must reach its own place."""

import numpy as np
import pytest

from npu_model.ascendc.errors import KernelError, NotModelledError
from tests.npu_model.ascendc.snippets import Snippets, assert_starts_with

X = np.random.default_rng(0).permutation(np.arange(-256, 256)).astype(np.float32) / 4
A, B, LANE = X[:256], X[256:], np.arange(256)
PROLOGUE = """
    LocalMemAllocator<> ub;
    auto a = ub.Alloc<float>(256), b = ub.Alloc<float>(256), d = ub.Alloc<float>(256);
    auto t = ub.Alloc<float>(512);
    auto bits = ub.Alloc<uint8_t>(64);
    auto di = d.ReinterpretCast<int32_t>(), ti = t.ReinterpretCast<int32_t>();
    auto dh = d.ReinterpretCast<half>(), th = t.ReinterpretCast<half>();
    auto tu = t.ReinterpretCast<uint32_t>();
    uint64_t odd[2] = {0xAAAAAAAAAAAAAAAA, 0}, kept = 0;
    auto sync = [] { PipeBarrier<PIPE_ALL>(); };
    DataCopy(a, gx, 256);
    DataCopy(b, gx[256], 256);
"""
BEFORE, AFTER = "Duplicate(d, -1.0f, 256);", "DataCopy(gy, d, 256);"


def where(condition, values):
    return np.where(condition, values, np.nan)


def blocks(values, *numbers):
    """Those 32-byte blocks; None is one that is left alone."""
    return np.concatenate([[np.nan] * 8 if n is None else values[8 * n :][:8] for n in numbers])


def ranked(values):
    """Sorted records: each score, then its index."""
    order = np.argsort(-values)
    return np.stack([values[order].view(np.int32), order.astype(np.int32)], axis=1)


COMMON = {
    "Sub(d, a, b, 70);": (A - B)[:70],
    "Sub(d, a, b, 16, 2, {2, 1, 3, 4, 5, 1});": (
        blocks(A, 0, None, 1, None, 5, None, 6) - blocks(B, 0, None, 3, None, 1, None, 4)
    ),
    "Muls(d, a, 2, odd, 2, {1, 1, 8, 16});": where(LANE[:128] % 2, 2 * np.r_[A[:64], A[128:192]]),
    "Muls(t, a, 1, odd, 1, {}); Muls<float, float, false>(d, a, 2, 0, 1, {});": (
        where(LANE[:64] % 2, 2 * A[:64])
    ),
    """SetMaskCount(); SetVectorMask<float, MaskMode::COUNTER>(100);
    Sub<float, false>(d, a, b, MASK_PLACEHOLDER, 300, {}); Muls<float, false>(d, d, 2.0f, 1);
    SetMaskNorm(); ResetMask();""": 2 * (A - B)[:100],
    "SetVectorMask<half>(100); Sub<float, false>(d, a, b, 0, 1, {}); ResetMask();": (A - B)[:64],
    """using Floats = const LocalTensor<float>&;
    void (*call)(Floats, Floats, Floats, uint64_t, uint8_t, const BinaryRepeatParams&) = Sub<float>;
    call(d, a, b, 64, 1, {});""": (A - B)[:64],
    "d = a - b;": A - B,
    "Duplicate(d, 3, 8, 2, 1, 2);": blocks(np.full(8, 3.0), 0, None, 0),
    "Cast(di, a, RoundMode::CAST_FLOOR, 100);": np.floor(A[:100]).astype(np.int32),
    """CompareScalar(bits, a, 1.0f, CMPMODE::GT, 128);
    Select(d, bits, b, 9.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 128);""": (
        np.where(A > 1, B, 9)[:128]
    ),
    "WholeReduceSum(d, a, 20, 3, 2, 1, 4);": [
        *(A[:20].sum(), np.nan, A[32:52].sum(), np.nan, A[64:84].sum())
    ],
    "DataCopy(d, gx, {2, 2, 1, 3});": blocks(X, 0, 1, None, None, None, 3, 4),
    "DataCopyPad(d, gx, {2, 12, 4, 1, 0}, {true, 2, 3, 7.0f});": np.r_[
        7, 7, X[:3], 7, 7, 7, [np.nan] * 8, 7, 7, X[4:7], 7, 7, 7
    ],
    "DataCopyPad(d, gx, {1, 12, 0, 0}, {true, 0, 5, 0x40000000});": np.r_[X[:3], [2.0] * 5],
    """sync(); DataCopyPad(gy, a, {2, 12, 1, 8, 0}); sync(); DataCopy(d, gy, 256);""": np.r_[
        A[:3], np.nan, np.nan, A[16:19]
    ],
}
FURTHER = {
    "Add(d, a, b, 64); Div(d, d, b, 64); Max(d, d, a, 64); Mul(d, d, b, 64); Min(d, d, a, 64);": (
        np.minimum(np.maximum((A[:64] + B[:64]) / B[:64], A[:64]) * B[:64], A[:64])
    ),
    "Adds(d, a, 1, 9); Maxs(d, d, -20, 9); Mins(d, d, 9, 9); LeakyRelu(d, d, 0.5f, 9);": (
        np.maximum(np.clip(A + 1, -20, 9), np.clip(A + 1, -20, 9) / 2)[:9]
    ),
    "Abs(d, a, 64); Sqrt(d, d, 64);": np.sqrt(abs(A[:64])),
    "Axpy(d, a, 2, 64); MulAddDst(d, a, b, 64); FusedMulAdd(d, a, b, 64);": (
        (2 * A - 1 + A * B) * A + B
    )[:64],
    "SubRelu(d, a, b, 64);": np.maximum(A - B, 0)[:64],
    "CreateVecIndex(di, 5, 40); ShiftLeft(di, di, 3, 40); ShiftRight(di, di, 1, 40);": (
        (5 + LANE[:40]).astype(np.int32) * 4
    ),
    "Copy(d, a, 16, 2, {2, 1, 4, 3});": blocks(A, 0, None, 1, None, 3, None, 4),
    "Cast(ti, a, RoundMode::CAST_ROUND, 64); SetDeqScale(half(0.5)); CastDeq(dh, ti, 64);": (
        np.trunc(A + np.sign(A) / 2)[:64].astype(np.float16) / 2
    ),
    "bits = a < b; Select(d, bits, a, b, SELMODE::VSEL_TENSOR_TENSOR_MODE, 64, 4, {});": (
        np.minimum(A, B)
    ),
    """Compare(a, b, CMPMODE::GE, 64, {}); GetCmpMask(bits); SetCmpMask(bits);
    Select<float, SELMODE::VSEL_CMPMASK_SPR>(d, a, b, 1, {});""": np.maximum(A, B)[:64],
    "bits = a < b; SetCmpMask(b); Select(d, bits, a, 2, {});": np.where(A < B, A, B[0])[:128],
    """bits = a > b; tu.SetValue(0, bits.GetPhyAddr()); SetCmpMask(tu);
    Select<float, SELMODE::VSEL_TENSOR_TENSOR_MODE>(d, a, b, 2, {});""": np.maximum(A, B)[:128],
    "BlockReduceMax(d, a, 2, 64, 1, 1, 16);": np.r_[A[:64], A[128:192]].reshape(-1, 8).max(1),
    "ReduceDataBlock<ReduceType::MIN>(d, a, 64, 2, 1, 1, 8);": A[:128].reshape(-1, 8).min(1),
    "PairReduceSum(d, a, 1, 64, 1, 1, 8);": A[:64].reshape(-1, 2).sum(1),
    "RepeatReduceSum(d, a, 2, 10, 0, 1, 1, 2);": [A[:10].sum(), A[16:26].sum()],
    "WholeReduceMin(d, a, 64, 1, 1, 1, 8, ReduceOrder::ORDER_INDEX_VALUE);": np.int32(
        [A[:64].argmin(), A[:64].min().view(np.int32)]
    ),
    "ReduceMax(d, a, t, 200, true);": np.int32([A[:200].max().view(np.int32), A[:200].argmax()]),
    "ReduceSum(d, a, t, 10, 3, 2);": [A[:48].reshape(3, 16)[:, :10].sum()],
    "ReduceSum(t, a, t, 200); Duplicate(t, 0, 8); Duplicate(d, GetAccVal<float>(), 1);": [
        A[:200].sum()
    ],
    "Brcb(d, a, 1, {2, 8});": where(LANE[:120] // 8 % 2 == 0, A[LANE[:120] // 16]),
    "CreateVecIndex(ti, 0, 20); Muls(ti, ti, 12, 20); Gather(d, a, tu, 8, 20);": A[2:62:3],
    "GatherMask(d, a, 4, false, 0, {1, 2, 8, 0}, kept); Duplicate(d[32], float(kept), 1);": np.r_[
        A[1:128:4], 32
    ],
    """Compares(bits, a, 0.0f, CMPMODE::LT, 128);
    GatherMask(d, a, bits, true, 100, {1, 1, 8, 8}, kept); Duplicate(d[104], float(kept), 1);""": (
        np.r_[A[:100][A[:100] < 0], [np.nan] * (104 - sum(A[:100] < 0)), sum(A[:100] < 0)]
    ),
    "Cast(th, a, RoundMode::CAST_NONE, 256); Transpose(dh, th);": (
        A.astype(np.float16).reshape(16, 16).T
    ),
    """auto work = t.ReinterpretCast<uint8_t>();
    Transpose(d, a, work, {1, 2, 2, 8, TransposeType::TRANSPOSE_NCHW2NHWC});""": (
        A[:32].reshape(2, 16).T
    ),
    """uint64_t to[16], from[16];
    for (int i = 0; i < 16; ++i) to[i] = d[8 * i].GetPhyAddr(), from[i] = a[16 * i].GetPhyAddr();
    TransDataTo5HD<float>(to, from, {false, false, 2, 16, 1});""": A.reshape(16, 16).T,
    "CreateVecIndex(ti, 0, 64); auto work = t[64]; Sort<float, true>(d, a, tu, work, 2);": (
        ranked(A[:64])
    ),
    """CreateVecIndex(ti, 0, 64); Sort32(t[64], a, tu, 2); uint16_t lengths[4] = {32, 32};
    MrgSort<float>(t[192], {t[64], t[128], t, t}, {lengths, false, 3, 1});
    Extract(d, tu, t[192], 2);""": -np.sort(-A[:64]),
    "DataCopy(d, gx, Nd2NzParams(1, 2, 16, 0, 24, 3, 1, 0));": blocks(X, 0, 3, None, 1, 4),
    """SliceInfo from[] = {{3, 20, 2, 1, 30}, {1, 3, 1, 1, 5}};
    SliceInfo to[] = {{0, 15, 0, 1, 16}, {0, 1, 0, 1, 2}}; DataCopy(d, gx, to, from, 2);""": (
        X[:150].reshape(5, 30)[1:4:2, np.r_[3:11, 13:21]]
    ),
    "SetPadValue(4.0f); DataCopyPad(d, gx, {1, 4, 0, 0, 0}, {false, 0, 7, 0});": [X[0], *[4] * 7],
    """SetAtomicMax<half>(); SetAtomicType<float>(); DataCopy(gy, a, 64); SetAtomicNone();
    sync(); DataCopy(d, gy, 256);""": np.maximum(A[:64], -1),
}
FINDINGS = {
    "Muls(d, a, 2, 64, 258, {});": "258",
    "DataCopyParams p(2, 1, 0, 0); p.srcStride = 65537; DataCopy(d, gx, p);": "65537",
    "DataCopy(d, gx, 12);": "drops the last 4 of 12",
    "Muls(d, a, 2, 100, 1, {});": "mask of 100",
}
REFUSED = {
    "Cast(di, a, RoundMode::CAST_HYBRID, 8);": "CAST_HYBRID",
    "Scatter(d, a, tu, 0, 8);": "Scatter",
    "UnaryRepeatParams p; p.strideSizeMode = true; Abs(d, a, 8, 1, p);": "strideSizeMode",
    "SetMaskCount(); SetVectorMask<float>(8); Abs<float, false>(d, a, 0, 1, {});": "COUNTER",
    "DataCopyPad(d, gx, {1, 6, 0, 0, 0}, {false, 0, 0, 0});": "splits an element",
    "GetAccVal<float>();": "sum register",
    "Compare(bits, a, b, CMPMODE::LT, 40);": "multiple of 64",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    parts = {"prologue": PROLOGUE, "before": BEFORE, "after": AFTER}
    snippets = [*COMMON, *FURTHER, *FINDINGS, *REFUSED]
    return Snippets(
        tmp_path_factory.mktemp("vector"), snippets, chip="910B3", kind="vector", **parts
    )


@pytest.mark.parametrize("cases", [COMMON, pytest.param(FURTHER, marks=pytest.mark.slow)])
def test_values(kernel, cases, subtests):
    for snippet, row in kernel.results(list(cases), X).items():
        with subtests.test(snippet):
            assert_starts_with(row, cases[snippet])


def test_a_value_that_would_be_cut_is_a_finding_at_its_line(kernel):
    found = [str(hazard) for hazard in kernel.launch(list(FINDINGS), X).hazards]
    assert len(found) == len(FINDINGS)
    for snippet, words in FINDINGS.items():
        assert any(words in each and kernel.place(snippet) in each for each in found), snippet


@pytest.mark.parametrize("snippet", REFUSED, ids=REFUSED.values())
def test_what_is_not_modelled_is_refused_at_its_line(kernel, snippet):
    with pytest.raises((NotModelledError, KernelError), match=REFUSED[snippet]) as refusal:
        kernel.launch([snippet], X)
    assert kernel.place(snippet) in str(refusal.value)
