"""Kernels that use the Matmul object, with NumPy's answers."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from npu_model import ascendc

F16, BF16, F32, I8, I32 = np.float16, ml_dtypes.bfloat16, np.float32, np.int8, np.int32
_CPP = {F16: "half", BF16: "bfloat16_t", F32: "float", I8: "int8_t", I32: "int32_t"}
_HOST = {F16: "FLOAT16", BF16: "BF16", F32: "FLOAT", I8: "INT8", I32: "INT32"}

_HEAD = """
#include "kernel_operator.h"
#include "lib/matmul_intf.h"
#include "tiling/tiling_api.h"
using namespace AscendC;
namespace host = matmul_tiling;

template <class T>
GlobalTensor<T> in_gm(GM_ADDR address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer((T*)address);
    return tensor;
}
template <class T>
LocalTensor<T> in_ub(uint32_t count) {
    TBuf<> buffer;
    GetTPipePtr()->InitBuffer(buffer, count * sizeof(T));
    return buffer.Get<T>();
}
template <HardEvent event>
void flag() {
    SetFlag<event>(0);
    WaitFlag<event>(0);
}
"""

# Each core takes its share, as the vendor's samples do.
WHOLE = """
int down = Ceil(t.M, t.singleCoreM), row = GetBlockIdx() % down * t.singleCoreM;
int column = GetBlockIdx() / down * t.singleCoreN;
if (GetBlockIdx() >= t.usedCoreNum) return;
mm.SetTail(std::min(t.singleCoreM, t.M - row), std::min(t.singleCoreN, t.N - column));
mm.SetTensorA(a[A::isTrans ? row : row * t.Ka], A::isTrans);
mm.SetTensorB(b[B::isTrans ? column * t.Kb : column], B::isTrans);
if (t.isBias) mm.SetBias(bias[column]);
mm.IterateAll(c[row * t.N + column]);
"""
SET = """
if (GetBlockIdx()) return;
mm.SetTensorA(a, A::isTrans);
mm.SetTensorB(b, B::isTrans);
if (t.isBias) mm.SetBias(bias);
"""


class Case(NamedTuple):
    """`code` sees the object `mm`, its tiling `t`, and the tensors a, b, bias, extra and c."""

    code: str = WHOLE
    shape: tuple = (70, 90, 100)  # m, n, k
    types: tuple = (F16, F32)  # of the factors, and of the result
    transposed: str = ""
    in_fractals: str = ""
    bias: type | None = None
    cores: int = 1
    mixed: bool = False
    positions: tuple = ("GM", "GM", "GM")
    layout: str = "NONE"
    batches: tuple = ()  # of A and of B
    tiling: str = "api.SetFixSplit(32, 64, 32);"
    config: str = ""  # statements on the MatmulConfig `c`
    more: str = ""  # further template arguments
    shared: str = ""
    int4: bool = False
    extra: object = None
    answer: object = None  # a function of a, b and their product, if that is not the result
    tolerance: float = 0


def to_fractals(matrix, width=None):
    width = width or 32 // matrix.itemsize
    return matrix.reshape(len(matrix), -1, width).transpose(1, 0, 2)


def _source_of(name, case):
    (m, n, k), (factor, result) = case.shape, case.types
    kinds = ["int4b_t" if case.int4 else _CPP[factor]] * 2 + [_CPP[result]]
    types = [
        f"using {x.upper()} = MatmulType<TPosition::{position}, "
        f"CubeFormat::{'NZ' if x in case.in_fractals else 'ND'}, {kind}, "
        f"{int(x in case.transposed)}, LayoutMode::{case.layout}, {int(x in case.shared)}>;"
        for x, position, kind in zip("abc", case.positions, kinds, strict=True)
    ]
    bias, host_type = _CPP[case.bias or F32], "INT4" if case.int4 else _HOST[factor]
    return f"""
namespace {name} {{
{" ".join(types)}
constexpr MatmulConfig config = [] {{ auto c = CFG_NORM; {case.config}; return c; }}();
__global__ {"__mix__(1, 2)" if case.mixed else "__cube__"} void kernel(
    GM_ADDR a_, GM_ADDR b_, GM_ADDR bias_, GM_ADDR extra, GM_ADDR c_) {{
    host::MultiCoreMatmulTiling api;
    api.SetDim({case.cores});
    api.SetAType(TPosition::GM, host::CubeFormat::ND, host::DataType::DT_{host_type});
    api.SetOrgShape({m}, {n}, {k});
    api.EnableBias({int(case.bias is not None)});
    {case.tiling}
    TCubeTiling t;
    if (api.GetTiling(t)) Trap();
    TPipe pipe;
    Matmul<A, B, C, MatmulType<TPosition::GM, CubeFormat::ND, {bias}>, config{case.more}> mm;
    REGIST_MATMUL_OBJ(&pipe, GetSysWorkSpacePtr(), mm, &t);
    auto a = in_gm<A::T>(a_), b = in_gm<B::T>(b_);
    auto bias = in_gm<{bias}>(bias_);
    auto c = in_gm<C::T>(c_);
    {case.code}
}}
}}
"""


def write_source(cases, folder, before=""):
    path = folder / "matmuls.asc"
    path.write_text(_HEAD + before + "".join(map(_source_of, cases, cases.values())))
    return path


def run_case(path, name, case, chip):
    """Returns the launch and the expected result. Small whole numbers make every sum exact."""
    (m, n, k), (factor, result), rng = case.shape, case.types, np.random.default_rng(0)
    a = rng.integers(-3, 4, (*case.batches[:1], m, k))
    b = rng.integers(-3, 4, (*case.batches[1:], k, n))
    count = max(case.batches, default=1)
    bias = rng.integers(-9, 9, (count, 1, n)) * (case.bias is not None)
    left, right = (x.repeat(count // len(x), 0) for x in (a.reshape(-1, m, k), b.reshape(-1, k, n)))
    product = left @ right + bias
    expected = (case.answer(a, b, product) if case.answer else product).astype(result)

    def stored(x, matrix):
        matrix = (matrix.swapaxes(-1, -2) if x in case.transposed else matrix).astype(factor)
        if case.int4:
            matrix = matrix[:, ::2] & 15 | matrix[:, 1::2] << 4
        if case.layout in ("BSNGD", "SBNGD"):
            matrix = matrix.swapaxes(0, 1)
        return np.ascontiguousarray(to_fractals(matrix) if x in case.in_fractals else matrix)

    arguments = {
        "a_": stored("a", a),
        "b_": stored("b", b),
        "bias_": bias.astype(case.bias or F32),
        "extra": case.extra,
        "c_": np.zeros(expected.shape, result),
    }
    blocks = -(-case.cores // (1 + (case.mixed and chip != "310P3")))
    return ascendc.load(path, f"{name}::kernel", chip=chip).launch(arguments, blocks), expected


def _tiles(product, rows, columns):
    """The tiles in the order in which Iterate makes them, each packed."""
    _, m, n = product.shape
    return product.reshape(m // rows, rows, n // columns, columns).transpose(2, 0, 1, 3)


def _upper_tiles(a, b, product):
    rows, columns = np.indices(product.shape[1:])
    return product * (rows // 32 <= columns // 64)


_SCALES = F32(0.5 ** (np.arange(90) % 3))
_MDL = "c = CFG_MDL"
_EVEN = (64, 128, 96)
_TO_UB = ("GM", "GM", "VECIN")
_TILE_BY_TILE = """
auto tile = in_ub<C::T>(32 * 64);
for (int i = 0; mm.Iterate<{sync}>(); ++i) {{
    mm.GetTensorC<{sync}>(tile, 0, true);
    {wait}
    Adds(tile, tile, C::T(1), 32 * 64);
    flag<HardEvent::V_MTE3>();
    DataCopy(c[i * 32 * 64], tile, 32 * 64);
    {free}
}}
"""
_FROM_UB = """
if (GetBlockIdx()) return;
auto left = in_ub<half>(64 * 96), right = in_ub<half>(96 * 128);
DataCopy(left, a, 64 * 96);
DataCopy(right, b, 96 * 128);
flag<HardEvent::MTE2_MTE3>();
mm.SetTensorA(left);
mm.SetTensorB(right);
auto result = in_ub<float>(64 * 128);
mm.IterateAll(result);
flag<HardEvent::V_MTE3>();
DataCopy(c, result, 64 * 128);
"""
CALLBACK = """
void copy_second_a(const LocalTensor<int8_t>& block, const void* a, int row, int column, int rows,
                   int columns, uint64_t pitch, uint64_t skipped) {
    auto source = in_gm<half>((GM_ADDR)a)[skipped + row * 32 * pitch + column * 32];
    DataCopy(block.ReinterpretCast<half>(), source,
             Nd2NzParams(1, rows, columns, 0, pitch, (rows + 15) / 16 * 16, 1, 0));
}
"""

# These run on every chip.
COMMON = {
    "plain": Case(bias=F32, shape=(70, 96, 100), cores=3),
    "transposed": Case(transposed="ab", config=_MDL, types=(F16, F16)),
    "fractals": Case(
        SET + "mm.IterateAll(c);",
        _EVEN,
        in_fractals="abc",
        answer=lambda a, b, c: to_fractals(c[0], 16),
    ),
    "one_row": Case(shape=(1, 40, 300), tiling=""),
    "bytes_by_rows": Case(types=(I8, I32), transposed="b", bias=I32),
    "to_ub": Case(
        SET + _TILE_BY_TILE.format(sync=1, wait="", free="flag<HardEvent::MTE3_V>();"),
        _EVEN,
        mixed=True,
        positions=_TO_UB,
        answer=lambda a, b, c: _tiles(c, 32, 64) + 1,
    ),
    "from_ub": Case(_FROM_UB, _EVEN, mixed=True, positions=("VECOUT", "VECOUT", "VECIN")),
    "added_twice": Case(
        SET + "mm.IterateAll(c, 1); mm.IterateAll(c, 1);", _EVEN, answer=lambda a, b, c: 2 * c
    ),
    "partial_sums": Case(
        """
        mm.SetSingleShape(32, 64, 50);
        for (int part : {0, 1}) {
            mm.SetTensorA(a[part * 50]);
            mm.SetTensorB(b[part * 50 * 64]);
            mm.SetBias(bias);
            mm.Iterate(part);
        }
        mm.GetTensorC(c);
        """,
        (32, 64, 100),
        bias=F32,
    ),
    "batches": Case(
        SET + "mm.IterateBatch(c, 2, 4, false);",
        (40, 48, 50),
        bias=F32,
        layout="NORMAL",
        batches=(2, 4),
        tiling="api.SetBatchInfoForNormal(2, 4, 40, 48, 50);",
    ),
}

A2 = {
    "mixed": Case(bias=F16, cores=4, mixed=True, types=(F16, F16), config=_MDL),
    "single": Case(types=(F32, F32), shape=(70, 90, 101), config=_MDL),
    "single_transposed": Case(types=(F32, F32), transposed="ab", shape=(70, 90, 101)),
    "brain": Case(types=(BF16, BF16), transposed="a", tiling=""),
    "bytes": Case(
        types=(I8, I32), transposed="a", config=_MDL, tiling="api.SetFixSplit(48, 48, 64);"
    ),
    "nibbles": Case(
        SET + "mm.IterateAll(c);",
        (40, 160, 192),
        (I8, I32),
        bias=I32,
        int4=True,
        tiling="api.SetFixSplit(32, 128, 128);",
    ),
    "one_scale": Case(
        "mm.SetQuantScalar(0x3f000000);" + WHOLE, types=(I8, F16), answer=lambda a, b, c: c / 2
    ),
    "scales": Case(
        "mm.SetQuantVector(in_gm<uint64_t>(extra));" + WHOLE,
        types=(I8, F16),
        extra=_SCALES.view(np.uint32).astype(np.uint64),
        answer=lambda a, b, c: c * _SCALES,
    ),
    "ahead": Case(
        SET
        + "mm.SetWorkspace(in_gm<float>(extra));"
        + _TILE_BY_TILE.format(
            sync=0, wait="mm.WaitGetTensorC();", free="flag<HardEvent::MTE3_MTE2>();"
        ),
        (192, 192, 32),
        mixed=True,
        positions=_TO_UB,
        extra=ascendc.empty(192 * 192, F32),
        answer=lambda a, b, c: _tiles(c, 32, 64) + 1,
    ),
    "each_step": Case(
        SET + "for (int i = 0; mm.Iterate(); ++i) mm.GetTensorC(c[i * 32 * 64], 0, true);",
        (32, 64, 96),
        config=f"{_MDL}; c.isPartialOutput = true",
        answer=lambda a, b, c: a.reshape(32, 3, 32).swapaxes(0, 1) @ b.reshape(3, 32, 64),
    ),
    "upper": Case(
        more=", MatmulCallBackFunc<>, Impl::Detail::TrianUpperMatmulPolicy", answer=_upper_tiles
    ),
    "called_back": Case(
        SET + "mm.SetUserDefInfo(100); mm.SetSelfDefineData(70 * 100); mm.IterateAll(c);",
        batches=(2, 1),
        more=", MatmulCallBackFunc<nullptr, copy_second_a>",
        answer=lambda a, b, c: c[1],
    ),
    "shared": Case(
        "mm.SetTensorA(a); mm.SetTensorB(b); mm.IterateAll(c, 1);", mixed=True, shared="ab"
    ),
    "from_l1": Case(
        """
        TSCM<TPosition::GM> queue;
        pipe.InitBuffer(queue, 1, 64 * 96 * 2);
        auto left = queue.AllocTensor<half>();
        DataCopy(left, a, 64 * 96);
        queue.EnQue(left);
        mm.SetTensorA(queue.DeQue<half>());
        mm.SetTensorB(b[64 * GetBlockIdx()]);
        mm.SetTail(64, 64);
        mm.IterateAll(c[64 * GetBlockIdx()]);
        queue.FreeTensor(left);
        """,
        _EVEN,
        in_fractals="a",
        mixed=True,
        positions=("TSCM", "GM", "GM"),
    ),
    "tiles_in_place": Case(
        SET
        + """
        auto result = in_ub<float>(64 * 128);
        while (mm.Iterate()) mm.GetTensorC(result);
        DataCopy(c, result, 64 * 128);
        """,
        _EVEN,
        mixed=True,
        positions=_TO_UB,
    ),
    "own_sums": Case(
        SET
        + """
        TQue<TPosition::CO1, 1> queue;
        pipe.InitBuffer(queue, 1, 32 * 128 * 4);
        auto sums = queue.AllocTensor<float>();
        for (int tile : {0, 1}) mm.Iterate(false, sums[tile * 32 * 64]);
        queue.EnQue(sums);
        Fixpipe(c, queue.DeQue<float>(), FixpipeParamsV220(128, 32, 32, 128, false));
        queue.FreeTensor(sums);
        """,
        (32, 128, 40),
        positions=("GM", "GM", "CO1"),
    ),
    "split_channels": Case(
        SET + "mm.IterateAll(c);",
        (64, 72, 40),
        in_fractals="c",
        config="c.isEnableChannelSplit = true",
        answer=lambda a, b, c: to_fractals(c[0], 8),
    ),
    "split_k": Case(
        """
        int first = GetBlockIdx() * t.singleCoreK;
        mm.SetTail(-1, -1, std::min(t.singleCoreK, t.Ka - first));
        mm.SetTensorA(a[first]);
        mm.SetTensorB(b[first * t.N]);
        mm.IterateAll(c, 1);
        """,
        (16, 32, 500),
        (I8, I32),
        cores=4,
        tiling="api.EnableMultiCoreSplitK(true);",
    ),
    "batches_on_the_cube": Case(
        SET + "mm.SetBatchNum(3, 1); mm.IterateBatch(c, 0, 0, 0);",
        (20, 24, 30),
        transposed="a",
        layout="NORMAL",
        batches=(3, 1),
    ),
    "batches_ahead": Case(
        SET
        + """
        auto result = in_ub<float>(2 * 16 * 32);
        mm.SetWorkspace(in_gm<float>(extra));
        mm.IterateNBatch<false>(2, 2, 2, false);
        for (int loop : {0, 1}) {
            mm.GetBatchTensorC<false>(result, 2, 2);
            DataCopy(c[loop * 2 * 16 * 32], result, 2 * 16 * 32);
            flag<HardEvent::MTE3_MTE2>();
        }
        """,
        (16, 32, 48),
        bias=F32,
        mixed=True,
        layout="NORMAL",
        batches=(4, 4),
        extra=ascendc.empty(4 * 16 * 32, F32),
    ),
    "two_objects": Case(
        SET
        + """
        mm.IterateAll(c);
        mm.End();
        MatmulImpl<A, B, C> other;
        t.baseM = 64, t.baseK = 16;
        other.Init(&t, &pipe);
        other.SetHF32(true);
        other.SetTensorA(a);
        other.SetTensorB(b);
        other.IterateAll(c, 1);
        """,
        types=(F32, F32),
        answer=lambda a, b, c: 2 * c,
    ),
    "heads": Case(
        SET + "mm.IterateBatch(c, 3, 3, false);",
        (40, 48, 32),
        transposed="b",
        mixed=True,
        layout="BSNGD",
        batches=(3, 3),
        tiling="api.SetALayout(1, 40, 1, 3, 32); api.SetBLayout(1, 48, 1, 3, 32);"
        "api.SetCLayout(1, 40, 1, 3, 48);",
        answer=lambda a, b, c: c.swapaxes(0, 1),
    ),
}
