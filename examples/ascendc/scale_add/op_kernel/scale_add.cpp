// y = alpha * x + bias. The tiling key is 1 without a bias and 2 with one.
#include "kernel_operator.h"

using namespace AscendC;

template <class T>
__aicore__ inline LocalTensor<T> Load(TQue<TPosition::VECIN, 2>& queue, GlobalTensor<T> from,
                                      const DataCopyExtParams& copy) {
    LocalTensor<T> tile = queue.AllocTensor<T>();
    DataCopyPad(tile, from, copy, DataCopyPadExtParams<T>{false, 0, 0, 0});
    queue.EnQue(tile);
    return queue.DeQue<T>();
}

template <class T, bool kHasBias>
__aicore__ inline void ScaleAdd(GM_ADDR x, GM_ADDR bias, GM_ADDR y, const ScaleAddTiling& tiling) {
    GlobalTensor<T> xGm, biasGm, yGm;
    xGm.SetGlobalBuffer((__gm__ T*)x);
    biasGm.SetGlobalBuffer((__gm__ T*)bias);
    yGm.SetGlobalBuffer((__gm__ T*)y);

    TPipe pipe;
    TQue<TPosition::VECIN, 2> xQueue, biasQueue;
    TQue<TPosition::VECOUT, 2> yQueue;
    pipe.InitBuffer(xQueue, 2, tiling.perTile * sizeof(T));
    pipe.InitBuffer(biasQueue, 2, tiling.perTile * sizeof(T));
    pipe.InitBuffer(yQueue, 2, tiling.perTile * sizeof(T));

    uint32_t first = GetBlockIdx() * tiling.perCore;
    uint32_t end = Std::min(first + tiling.perCore, tiling.length);
    for (uint32_t at = first; at < end; at += tiling.perTile) {
        uint32_t count = Std::min(tiling.perTile, end - at);
        DataCopyExtParams copy{1, static_cast<uint32_t>(count * sizeof(T)), 0, 0, 0};

        LocalTensor<T> xTile = Load(xQueue, xGm[at], copy);
        LocalTensor<T> yTile = yQueue.AllocTensor<T>();
        Muls(yTile, xTile, static_cast<T>(tiling.alpha), count);
        xQueue.FreeTensor(xTile);
        if constexpr (kHasBias) {
            LocalTensor<T> biasTile = Load(biasQueue, biasGm[at], copy);
            PipeBarrier<PIPE_V>();
            Add(yTile, yTile, biasTile, count);
            biasQueue.FreeTensor(biasTile);
        }
        yQueue.EnQue(yTile);

        yTile = yQueue.DeQue<T>();
        DataCopyPad(yGm[at], yTile, copy);
        yQueue.FreeTensor(yTile);
    }
}

extern "C" __global__ __aicore__ void scale_add(GM_ADDR x, GM_ADDR bias, GM_ADDR y,
                                                GM_ADDR workspace, GM_ADDR tiling) {
    GET_TILING_DATA(tilingData, tiling);
    if (TILING_KEY_IS(1)) {
        ScaleAdd<DTYPE_X, false>(x, bias, y, tilingData);
    } else if (TILING_KEY_IS(2)) {
        ScaleAdd<DTYPE_X, true>(x, bias, y, tilingData);
    }
}
