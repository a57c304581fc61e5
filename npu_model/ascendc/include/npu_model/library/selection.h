// Select with a mask of bytes, and DropOut.
#pragma once

#include "npu_model/library/overloads.h"

namespace npu_model::library {

struct Masked {
    Operand dst, src, mask;
    int64_t rows, columns, mask_columns;
};

void select_by_bytes(const Masked& call, double scalar, bool scalar_first, const Operand& scratch);
void drop_out(const Masked& call, int mode, double kept_share, const Operand& scratch);

}  // namespace npu_model::library

namespace AscendC {

struct SelectWithBytesMaskShapeInfo {
    uint32_t firstAxis = 0, srcLastAxis = 0, maskLastAxis = 0;
};
struct DropOutShapeInfo {
    uint32_t firstAxis = 0, srcLastAxis = 0, maskLastAxis = 0;
};

#define NPU_MODEL_MASKED {dst, src, mask, info.firstAxis, info.srcLastAxis, info.maskLastAxis}
#define NPU_MODEL_SELECT(name, scalar_first, ...)                                             \
    template <class T, class U, bool isReuseMask = true>                                      \
    void name(npu_model::Local<T> dst, __VA_ARGS__, npu_model::Local<U> mask,                 \
              npu_model::Scratch scratch, const SelectWithBytesMaskShapeInfo& info) {         \
        npu_model::library::select_by_bytes(NPU_MODEL_MASKED, scalar, scalar_first, scratch); \
    }
NPU_MODEL_SELECT(Select, false, npu_model::Local<T> src, npu_model::Same<T> scalar)
NPU_MODEL_SELECT(Select, true, npu_model::Same<T> scalar, npu_model::Local<T> src)
NPU_MODEL_SELECT(SelectWithBytesMask, false, npu_model::Local<T> src, npu_model::Same<T> scalar)
NPU_MODEL_SELECT(SelectWithBytesMask, true, npu_model::Same<T> scalar, npu_model::Local<T> src)

NPU_MODEL_WITH_SCRATCH(DropOut, (class T, bool isInitBitMode = false, uint32_t dropOutMode = 0),
                       (npu_model::Local<T> dst, npu_model::Local<T> src,
                        npu_model::Local<uint8_t> mask),
                       (float keepProb, const DropOutShapeInfo& info),
                       npu_model::library::drop_out(NPU_MODEL_MASKED, dropOutMode, keepProb,
                                                    scratch))
#undef NPU_MODEL_SELECT
#undef NPU_MODEL_MASKED

}  // namespace AscendC
