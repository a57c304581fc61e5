#pragma once

#include "kernel_operator.h"

template <class T>
__aicore__ inline AscendC::GlobalTensor<T> global(GM_ADDR address) {
    AscendC::GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer((__gm__ T*)address);
    return tensor;
}

template <AscendC::HardEvent kEvent>
__aicore__ inline void order() {
    auto id = GetTPipePtr()->FetchEventID(kEvent);
    AscendC::SetFlag<kEvent>(id);
    AscendC::WaitFlag<kEvent>(id);
}

template <class T>
__aicore__ inline void load_row(AscendC::LocalTensor<T> row, GM_ADDR from, int start, int count) {
    AscendC::DataCopy(row, global<T>(from)[start], count);  // the wrapped copy
}
