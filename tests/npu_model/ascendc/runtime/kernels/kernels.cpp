// One file, so that the tests compile once. Tests find lines by their comments.
#include "wrappers.h"

using namespace AscendC;

class Scale {
public:
    __aicore__ void Init(TPipe& pipe, GM_ADDR x, GM_ADDR y, int tiles) {
        from.SetGlobalBuffer((__gm__ float*)x + GetBlockIdx() * tiles * 64);
        to.SetGlobalBuffer((__gm__ float*)y + GetBlockIdx() * tiles * 64);
        pipe.InitBuffer(inQueue, 2, 256);
        pipe.InitBuffer(outQueue, 2, 256);
    }
    __aicore__ void CopyIn(int tile) {
        LocalTensor<float> x = inQueue.AllocTensor<float>();
        DataCopy(x, from[tile * 64], 64);
        inQueue.EnQue(x);
    }
    __aicore__ void Compute(float factor) {
        LocalTensor<float> x = inQueue.DeQue<float>(), y = outQueue.AllocTensor<float>();
        Muls(y, x, factor, 64);
        outQueue.EnQue(y);
        inQueue.FreeTensor(x);
    }
    __aicore__ void CopyOut(int tile) {
        LocalTensor<float> y = outQueue.DeQue<float>();
        DataCopy(to[tile * 64], y, 64);
        outQueue.FreeTensor(y);
    }

private:
    GlobalTensor<float> from, to;
    TQue<TPosition::VECIN, 1> inQueue;
    TQue<TPosition::VECOUT, 1> outQueue;
};

// Tile t of each block is multiplied by factor + t.
extern "C" __global__ __aicore__ void scale(GM_ADDR x, GM_ADDR y, uint16_t tiles, float factor) {
    TPipe pipe;
    Scale kernel;
    kernel.Init(pipe, x, y, tiles);
    for (int tile = 0; tile < tiles; ++tile) {
        kernel.CopyIn(tile);
        kernel.Compute(factor + tile);
        kernel.CopyOut(tile);
    }
}

// Leaves out the flag that `skipped` numbers.
__global__ __vector__ void by_flags(GM_ADDR x, GM_ADDR y, int skipped) {
    TPipe pipe;
    TBuf<> rowBuffer, resultBuffer;
    pipe.InitBuffer(rowBuffer, 256);
    pipe.InitBuffer(resultBuffer, 256);
    LocalTensor<float> row = rowBuffer.Get<float>(), result = resultBuffer.Get<float>();
    for (int tile = 0; tile < 2; ++tile) {
        load_row(row, x, tile * 64, 64);  // loads
        if (skipped != 1) order<HardEvent::MTE2_V>();
        Muls(result, row, 2.0f, 64);  // computes
        if (skipped != 2) order<HardEvent::V_MTE2>();
        if (skipped != 3) order<HardEvent::V_MTE3>();
        DataCopy(global<float>(y)[tile * 64], result, 64);  // stores
        if (skipped != 4) order<HardEvent::MTE3_V>();
    }
    if (skipped == 5) WaitFlag<HardEvent::V_MTE3>(EVENT_ID1);  // waits for nothing
}

// Multiplies the rows that `picks` lists by `factor` until their first value is below 1.
__global__ __vector__ void shrink(GM_ADDR x, GM_ADDR picks, GM_ADDR y, float factor) {
    TPipe pipe;
    LocalTensor<float> row(TPosition::VECCALC, 0, 64);
    for (int n = 0; global<int32_t>(picks).GetValue(n) >= 0; ++n) {
        load_row(row, x, 64 * global<int32_t>(picks).GetValue(n), 64);
        order<HardEvent::MTE2_V>();
        while (row.GetValue(0) >= 1) Muls(row, row, factor, 64);
        order<HardEvent::V_MTE3>();
        DataCopy(global<float>(y)[64 * n], row, 64);
        order<HardEvent::MTE3_MTE2>();
    }
}

// Each row becomes the row before it times its own first value. The rows move through UB.
__global__ __vector__ void chain(GM_ADDR x, GM_ADDR y, int rows) {
    TPipe pipe;
    LocalMemAllocator<Hardware::UB> allocator;
    LocalTensor<float> all = allocator.Alloc<float>(8 * rows);
    load_row(all, x, 0, 8 * rows);
    order<HardEvent::MTE2_V>();
    for (int n = 1; n < rows; ++n) Muls(all[8 * n], all[8 * n - 8], all.GetValue(8 * n), 8);
    order<HardEvent::V_MTE3>();
    DataCopy(global<float>(y), all, 8 * rows);
}

// Each block doubles its row into the workspace, and then copies out the row of the next block.
__global__ __aicore__ void rotate(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, int how) {
    TPipe pipe;
    LocalTensor<float> row(TPosition::VECCALC, 0, 64);
    GlobalTensor<int32_t> words;
    LocalTensor<int32_t> scratch;
    int own = 64 * GetBlockIdx(), next = (own + 64) % (64 * GetBlockNum());
    load_row(row, x, own, 64);
    order<HardEvent::MTE2_V>();
    Muls(row, row, 2.0f, 64);
    order<HardEvent::V_MTE3>();
    DataCopy(global<float>(workspace)[own], row, 64);  // shares
    if (how == 0) SyncAll();
    if (how == 1) CrossCoreSetFlag<0, PIPE_MTE3>(3), CrossCoreWaitFlag(3);
    if (how == 2) PipeBarrier<PIPE_ALL>();
    if (how == 3 && GetBlockIdx()) SyncAll();  // meets without block 0
    if (how == 4) IBSet(words, scratch, GetBlockIdx(), 0), IBWait(words, scratch, next / 64, 0);
    if (how == 5) IBWait(words, scratch, 0, 0);  // waits for a signal
    if (how == 6) CrossCoreSetFlag<1, PIPE_MTE3>(3), CrossCoreWaitFlag(3);
    load_row(row, workspace, next, 64);
    order<HardEvent::MTE2_MTE3>();
    DataCopy(global<float>(y)[own], row, 64);
}

// The cube core multiplies two 16 x 16 matrices, and its vector cores each double a part.
__aicore__ void multiply_and_double(GM_ADDR a, GM_ADDR b, GM_ADDR c, bool signals) {
    TPipe pipe;
    GlobalTensor<float> product = global<float>(c)[GetBlockIdx() / GetTaskRation() * 256];
    if ASCEND_IS_AIC {
        LocalTensor<half> left(TPosition::A2, 0, 256), right(TPosition::B2, 0, 256);
        LocalTensor<float> sum(TPosition::CO1, 0, 256);
        LoadData(left, global<half>(a), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
        LoadData(right, global<half>(b), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
        order<HardEvent::MTE2_M>();
        MmadParams sizes;
        sizes.m = sizes.n = sizes.k = 16;
        Mmad(sum, left, right, sizes);
        order<HardEvent::M_FIX>();
        Fixpipe(product, sum, FixpipeParamsV220(16, 16, 16, 16, false));
        if (signals) CrossCoreSetFlag<2, PIPE_FIX>(1);
    }
    if constexpr (g_coreType == AIV) {
        int count = 256 / GetSubBlockNum(), start = count * GetSubBlockIdx();
        LocalTensor<float> part(TPosition::VECCALC, 0, count);
        CrossCoreWaitFlag(1);  // waits for the cube
        DataCopy(part, product[start], count);
        order<HardEvent::MTE2_V>();
        Muls(part, part, 2.0f, count);
        order<HardEvent::V_MTE3>();
        DataCopy(product[start], part, count);
    }
    if (signals) SyncAll<false>();
}

__global__ __mix__(1, 2) void mixed(GM_ADDR a, GM_ADDR b, GM_ADDR c, bool signals) {
    multiply_and_double(a, b, c, signals);
}

__aicore__ void one_to_one() { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_1); }

__global__ __aicore__ void paired(GM_ADDR a, GM_ADDR b, GM_ADDR c, bool signals) {
    one_to_one();
    multiply_and_double(a, b, c, signals);
}

// One block hands a row to the other, which polls a word of GM. `how` picks the calls or a fault.
__global__ __vector__ void polls(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, __gm__ int32_t* words,
                                 int writer, int how) {
    LocalTensor<float> row(TPosition::VECCALC, 0, 64);
    GlobalTensor<int32_t> word = global<int32_t>((GM_ADDR)words);
    auto clean = [&] { DataCacheCleanAndInvalid<int32_t, CacheLine::SINGLE_CACHE_LINE>(word); };
    if (GetBlockIdx() == writer) {
        load_row(row, x, 0, 64);
        order<HardEvent::MTE2_MTE3>();
        DataCopy(global<float>(workspace), row, 64);  // hands over
        if (how != 2) order<HardEvent::MTE3_S>();
        if (how == 1) return WriteGmByPassDCache(words, 7);
        return word.SetValue(0, 7), clean();  // says so
    }
    if (how == 4) word.GetValue(0);  // looks once
    while (how != 4) {
        if (how != 1 && how != 3) clean();
        if (how == 1 ? ReadGmByPassDCache(words) : word.GetValue(0)) break;  // polls
    }
    if (how == 1) WriteGmByPassDCache(words + 1, 8);
    load_row(row, workspace, 0, 64);
    order<HardEvent::MTE2_MTE3>();
    DataCopy(global<float>(y), row, 64);
}

__BLOCK_LOCAL__ int own_count = 10;

// Blocks take turns at adding a count of their own to one word.
__global__ __vector__ void in_order(GM_ADDR total) {
    GlobalTensor<int32_t> word = global<int32_t>(total);
    LocalTensor<int32_t> scratch;
    own_count += GetBlockIdx();
    InitDetermineComputeWorkspace(word, scratch);
    WaitPreBlock(word, scratch);
    DataCacheCleanAndInvalid<int32_t, CacheLine::SINGLE_CACHE_LINE>(word);
    word.SetValue(0, 100 * word.GetValue(0) + own_count);
    DataCacheCleanAndInvalid<int32_t, CacheLine::SINGLE_CACHE_LINE>(word);
    NotifyNextBlock(word, scratch);
}

struct Backwards {
    __aicore__ void InitBuffer(TQue<TPosition::VECIN, 1>& queue, uint32_t size) {
        queue.InitStartBufHandle(GetBufHandle(GetCurBufSize()), 2, size);
        for (int n : {0, 1}) queue.InitBufHandle(this, n, nullptr, GetCurAddr() + size * !n, size);
    }
    EXTERN_IMPL_BUFPOOL(Backwards, TPosition::VECCALC, 2);
};

__global__ __vector__ void own_pool(__gm__ uint32_t* addresses) {
    TPipe pipe;
    TBuf<> first;
    Backwards pool;
    TQue<TPosition::VECIN, 1> queue;
    pipe.InitBuffer(first, 32);
    pipe.InitBufPool(pool, 128);
    pool.InitBuffer(queue, 64);
    for (int n : {0, 1}) addresses[n] = queue.AllocTensor<half>().GetPhyAddr();
}

// The vendor's compiler orders the store with both calls, and so the two with each other.
__global__ __vector__ void stores(GM_ADDR y) {
    LocalTensor<float> row(TPosition::VECCALC, 0, 8);
    Duplicate(row, 1.0f, 8);
    row.SetValue(0, 2.0f);
    DataCopy(global<float>(y), row, 8);
}

// Reads 4 KiB, whatever the size of x, and stores the first 64 values.
__global__ __vector__ void overreads(GM_ADDR x, GM_ADDR y) {
    LocalTensor<float> row(TPosition::VECCALC, 0, 1024);
    load_row(row, x, 0, 1024);
    order<HardEvent::MTE2_MTE3>();
    DataCopy(global<float>(y), row, 64);
}

__global__ __vector__ void raw(__gm__ float* x, __gm__ float* y, __gm__ int32_t* counts) {
    TPipe pipe;
    LocalTensor<float> row(TPosition::VECCALC, 256, 64);
    load_row(row, (GM_ADDR)x, 0, 64);
    order<HardEvent::MTE2_V>();
    Muls(row, row, x[2], 64);
    __ubuf__ float* values = (__ubuf__ float*)row.GetPhyAddr();
    values[0] = values[63] + row(62);
    Muls(row, row, 2.0f, 64);
    row(1) = values[0];
    order<HardEvent::V_MTE3>();
    DataCopy(global<float>((GM_ADDR)y), row, 64);
    order<HardEvent::MTE3_S>();
    counts[0] = -1;
    counts[1] = -y[1];  // reads what the copy wrote
    counts[2] = (uint32_t)row.GetPhyAddr();
}

// Two pools share their bytes, and a reset TPipe starts again from address 0.
__global__ __vector__ void pools(GM_ADDR x, GM_ADDR y, __gm__ uint32_t* addresses) {
    TPipe pipe;
    TBuf<> first;
    TBufPool<TPosition::VECCALC> pool, sharing;
    TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> through[3];
    pipe.InitBuffer(first, 40);
    pipe.InitBufPool(pool, 512);
    pipe.InitBufPool(sharing, 512, pool);
    for (int n = 0; n < 3; ++n) {
        if (n == 0) pool.InitBuffer(through[n], 1, 256);
        if (n == 1) pool.Reset(), sharing.InitBuffer(through[n], 1, 256);
        if (n == 2) pipe.Reset(), pipe.InitBuffer(through[n], 1, 256);
        LocalTensor<float> row = through[n].AllocTensor<float>();
        addresses[n] = row.GetPhyAddr();
        load_row(row, x, 64 * n, 64);
        through[n].EnQue(row);
        row = through[n].DeQue<float>();
        DataCopy(global<float>(y)[64 * n], row, 64);
        through[n].FreeTensor(row);
    }
}

__global__ __vector__ void rounds(__gm__ float* x, __gm__ half* halves, __gm__ bfloat16_t* brains,
                                  __gm__ float* widened, int count) {
    for (int n = 0; n < count; ++n) {
        half rounded = x[n];
        halves[n] = rounded * rounded;
        brains[n] = x[n];
        widened[n] = rounded;
    }
}

__global__ __vector__ void idle() {}

__global__ __vector__ void prints(GM_ADDR x) {
    TPipe pipe;
    LocalTensor<float> row(TPosition::VECCALC, 64, 64);
    load_row(row, x, 0, 64);
    order<HardEvent::MTE2_V>();
    Muls(row, row, 2.0f, 64);
    printf("block %d of %s: %.2f, %d%%\n", GetBlockIdx(), "one", half(row.GetValue(3)), 1L << 40);
    uint32_t sizes[] = {2, 4};
    DumpTensor(row, 7, 8, ShapeInfo(2, sizes));
    DumpTensor(global<float>(x), 8, 3);
}

__global__ __vector__ void faulty(GM_ADDR x, GM_ADDR y, int fault) {
    TPipe pipe;
    TQue<TPosition::VECIN, 1> queue;
    pipe.InitBuffer(queue, 1, 256);
    LocalTensor<float> row = queue.AllocTensor<float>(), lost;
    GlobalTensor<float> in = global<float>(x);
    volatile int wide = 65536 + 8, zero = 0;
    if (fault == 0) DataCopy(row, in, DataCopyParams(1, wide, 0, 0));  // cut
    if (fault == 1) DataCopy(row, in[1 << 20], 64);                    // far outside
    if (fault == 2) DataCopy(row[8], in, 64);                          // past the buffer
    if (fault == 3) queue.EnQue(row), queue.EnQue(row);                // too deep
    LocalTensor<half> square(TPosition::A1, 0, 256);
    if (fault == 4) DataCopy(square, global<half>(x), 128);    // no cube
    if (fault == 5) Muls(row, row, row.GetValue(0), 64);       // never written
    if (fault == 10) queue.DeQue<float>();                     // empty queue
    if (fault == 11) queue.AllocTensor<float>();               // no free slot
    if (fault == 12) Muls(lost, row, 2.0f, 64);                // no memory
    if (fault == 13) DataCopy(row, global<float>(y), 64);      // null tensor
    if (fault == 14) *y = 1;                                   // null pointer
    if (fault == 15) x[1 << 20] = 1;                           // wild pointer
    if (fault == 16) wide = wide / zero;                       // division
    if (fault == 17) assert(zero == 1, "zero is %d\n", zero);  // assertion
    if (fault == 18) SetFlag<HardEvent::V_MTE3>(9);            // event id
    while (fault == 19) continue;                              // spins
    if (fault == 20) pipe.InitSpmBuffer(32);                   // refused
    while (fault == 21) PipeBarrier<PIPE_V>();                 // calls for ever
    while (fault == 22) Muls(row, row, row.GetValue(0), 64);   // reads for ever
}

namespace shapes {

struct Tiling {
    uint8_t small;
    struct {
        float scale;
        int64_t sizes[2];
    } inner;
};

template <int kTimes>
__global__ __aicore__ void fields(Tiling by_value, GM_ADDR behind, __gm__ float* y) {
    const Tiling both[] = {by_value, *reinterpret_cast<__gm__ Tiling*>(behind)};
    for (const Tiling& each : both) {
        *y++ = kTimes * (each.small + each.inner.scale * each.inner.sizes[1]);
    }
}

}  // namespace shapes
