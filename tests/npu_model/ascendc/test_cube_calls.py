"""The headers' loads, Mmad and Fixpipe against NumPy."""

import numpy as np
import pytest

from npu_model.ascendc.errors import KernelError, NotModelledError
from tests.npu_model.ascendc.snippets import Snippets, assert_starts_with

X = np.random.default_rng(0).integers(-4, 5, (65, 32)).astype(np.float32)
A, B, BIAS = X[:32], X[32:64], X[64]
C = A @ B.T
PROLOGUE = """
    LocalMemAllocator<Hardware::L1> l1;
    auto a1 = l1.Alloc<float>(1024), b1 = l1.Alloc<float>(1024), bias1 = l1.Alloc<float>(32);
    auto a = LocalMemAllocator<Hardware::L0A>().Alloc<float>(1024);
    auto b = LocalMemAllocator<Hardware::L0B>().Alloc<float>(1024);
    auto c = LocalMemAllocator<Hardware::L0C>().Alloc<float>(1024);
    LocalTensor<float> bias(TPosition::C2, 0, 32);
    auto sync = [] { PipeBarrier<PIPE_ALL>(); };
    MmadParams sizes(32, 32, 32, 0, false, true), onto(32, 32, 32, 0, false, false);
    FixpipeParamsV220 rows(32, 32, 32, 32, false);
    auto multiply = [&] { sync(); Mmad(c, a, b, sizes); sync(); };
    auto store = [&] { sync(); Fixpipe(gy, c, rows); };
    DataCopy(a1, gx, Nd2NzParams(1, 32, 32, 0, 32, 32, 1, 0));
    DataCopy(b1, gx[1024], Nd2NzParams(1, 32, 32, 0, 32, 32, 1, 0));
    DataCopy(bias1, gx[2048], 32);
    sync();
    DataCopy(bias, bias1, {1, 2, 0, 0});
"""
BEFORE = """
    for (int i = 0; i < 2; ++i) LoadData(a[512 * i], a1, LoadData2DParams(i, 4, 2, 0, 0, false, 0));
    LoadData(b, b1, LoadData2DParams(0, 8, 1, 0, 0, false, 0));
"""
IMAGE = "LoadData3DParamsV2<float> p; p.l1H = 4; p.l1W = 8; p.channelSize = 32;"

CASES = {
    "multiply(); store();": C,
    "Mmad(c, a, b, bias, onto); sync(); Mmad(c, a, b, onto); store();": 2 * C + BIAS,
    "Mmad(c, a, b, {32, 32, 32, 0, true, false}); store();": C + BIAS,
    "Fill(a, {1, 8, 0, 2.0f}); multiply(); store();": np.tile(2 * B.sum(1), 32),
    f"{IMAGE} p.mExtension = p.kExtension = 32; LoadData(b, b1, p); multiply(); store();": A @ B,
    """uint8_t pads[4] = {0, 0, 2, 0}; SetFmatrix(4, 8, pads, FmatrixMode::FMATRIX_LEFT);
    SetLoadDataPaddingValue(1.0f); LoadData3DParamsV2Pro p; p.channelSize = 32;
    p.extConfig = 32 << 16 | 32; LoadData(a, a1, p); multiply(); store();""": (
        np.r_[np.ones((16, 32)), A[:16]] @ B.T
    ),
    "multiply(); Fixpipe<float, float, CFG_NZ>(gy, c, FixpipeParamsV220(32, 32, 32, 64, true));": (
        np.maximum(np.r_[C[:, :16], C[:, 16:]], 0)
    ),
    """multiply();
    Fixpipe(gy.ReinterpretCast<half>(), c, {16, 32, 32, 16, false, F322F16, 0, 2, 2, 512, 0});""": (
        np.r_[C[:, :16], C[:, 16:]].astype(np.float16)
    ),
    """multiply(); SetFixpipeNz2ndFlag(1, 0, 0); SetFixpipePreQuantFlag(0x400040000000);
    DataCopyCO12DstParams p(32, 32, 32, 32, QF322B8_PRE, 0, false, true);
    DataCopy(gy.ReinterpretCast<int8_t>(), c, p);""": np.clip(2 * C, -128, 127).astype(np.int8),
}
REFUSED = {
    "multiply(); Fixpipe(gy.ReinterpretCast<half>(), c, rows);": "quantPre",
    "multiply(); rows.srcStride = 20; store();": "srcStride",
    "Mmad(c, a, b, bias, sizes);": "cmatrixInitVal",
    "LoadData(a, a1, LoadData2DParams(4, 2, 1, 0, 0, false, 1));": "addrMode",
    f"{IMAGE} SetLoadDataBoundary(1024); LoadData(a, a1, p);": "SetLoadDataBoundary",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    parts = {"prologue": PROLOGUE, "before": BEFORE, "row": 1024}
    folder = tmp_path_factory.mktemp("cube")
    return Snippets(folder, [*CASES, *REFUSED], chip="910B3", kind="cube", **parts)


@pytest.mark.slow
def test_values(kernel, subtests):
    for snippet, row in kernel.results(list(CASES), X).items():
        with subtests.test(snippet):
            assert_starts_with(row, CASES[snippet])


@pytest.mark.slow
@pytest.mark.parametrize("snippet", REFUSED, ids=REFUSED.values())
def test_what_is_not_modelled_is_refused(kernel, snippet):
    with pytest.raises((NotModelledError, KernelError), match=REFUSED[snippet]):
        kernel.launch([snippet], X)


PROLOGUE_310P = """
    LocalMemAllocator<> ub;
    auto a = ub.Alloc<float>(512), d = ub.Alloc<float>(1024), t = ub.Alloc<float>(512);
    auto c = LocalMemAllocator<Hardware::L0C>().Alloc<float>(1024);
    auto sync = [] { PipeBarrier<PIPE_ALL>(); };
    DataCopyEnhancedParams matrix{BlockMode::BLOCK_MODE_MATRIX};
    DataCopy(a, gx, 512);
"""
ROWS = X.reshape(-1, 16)
CASES_310P = {
    "BroadCastVecToMM(c, a, 2, 2, 2, 0); sync(); DataCopy(d, c, {1, 4, 0, 0}, matrix);": (
        np.repeat(ROWS[[0, 1, 3, 4]], 16, axis=0)
    ),
    """BroadCastVecToMM(c, a, 1, 3, 0, 0); sync(); matrix.isRelu = true;
    DataCopy(d.ReinterpretCast<half>(), c, {2, 1, 1, 0}, matrix);""": (
        np.repeat(np.maximum(ROWS[[0, 2]], 0), 16, axis=0).astype(np.float16)
    ),
    """Duplicate(t, 0, 256); ProposalConcat(t, a, 2, 4); RpSort16(t[256], t, 2);
    uint16_t lengths[4] = {16, 16};
    MrgSort4<float>(t, {t[256], t[384], t, t}, {lengths, false, 3, 1});
    ProposalExtract(d, t, 2, 4);""": -np.sort(-X[0]),
}


@pytest.mark.slow
def test_the_310ps_own_calls(tmp_path, subtests):
    parts = {"before": "Duplicate(d, -1.0f, 1024);", "after": "DataCopy(gy, d, 1024);", "row": 1024}
    kernel = Snippets(
        tmp_path, CASES_310P, chip="310P", kind="aicore", prologue=PROLOGUE_310P, **parts
    )
    for snippet, row in kernel.results(list(CASES_310P), X).items():
        with subtests.test(snippet):
            assert_starts_with(row, CASES_310P[snippet])
